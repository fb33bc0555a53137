"""Distributes partitions over a pool of actors with Ray Data."""

import logging
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray.data
from ray.data._internal.execution.execution_callback import ExecutionCallback

from shotcaller.actors.stage_actor import ActorConfig, PartitionTask, StageActor
from shotcaller.jobs.ray_executor.cluster import POLL_INTERVAL_SECONDS, build_ray_options
from shotcaller.resources import WorkerResources

# Ray Data pickles the classes of its callbacks, so a class holds only the key of its function.
_poll_functions: dict[str, Callable[[], None]] = {}


class _PollingCallback(ExecutionCallback):
    """Calls a function from Ray Data's scheduling loop, where an exception cancels the execution."""

    poll_key = ""
    _next_poll_time = 0.0

    def on_execution_step(self, executor: Any) -> None:
        poll = _poll_functions.get(self.poll_key)
        if poll and time.monotonic() >= self._next_poll_time:
            self._next_poll_time = time.monotonic() + POLL_INTERVAL_SECONDS
            poll()


def process_in_actor_pool(
    config: ActorConfig, tasks: list[PartitionTask], resources: WorkerResources, poll: Callable[[], None]
) -> None:
    """Process `tasks` in `resources.worker_count` actors, and call `poll` periodically, which may raise to cancel."""
    poll_key = uuid.uuid4().hex
    ray_data_logger = logging.getLogger("ray.data")
    previous_level = ray_data_logger.level
    _poll_functions[poll_key] = poll
    try:
        ray_data_logger.setLevel(logging.CRITICAL)
        dataset = ray.data.from_items(tasks, override_num_blocks=len(tasks))
        _configure_context(dataset.context, poll_key)
        dataset.map_batches(
            StageActor,
            fn_constructor_args=(config,),
            batch_size=1,
            batch_format="pyarrow",
            # Work begins with the first actor, and the others join as the cluster finds resources for them.
            compute=ray.data.ActorPoolStrategy(
                min_size=1,
                initial_size=resources.worker_count,
                max_size=resources.worker_count,
                max_tasks_in_flight_per_actor=1,
            ),
            **build_ray_options(resources),
        ).materialize()
    finally:
        ray_data_logger.setLevel(previous_level)
        del _poll_functions[poll_key]


def _configure_context(context: Any, poll_key: str) -> None:
    """Configure `context`, a dataset's copy of the `DataContext`, so that the caller's datasets are unaffected."""
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.raise_original_map_exception = True
    # One task can run for hours. `CapacityMonitor` detects a cluster that cannot run the job.
    context.execution_no_progress_timeout_s = -1
    # By default the pool shrinks when half of its actors are idle for a moment, and grows only when tasks queue on
    # its actors. They never do here, so a pool that has shrunk would stay small until the end of the stage.
    context.autoscaling_config = replace(
        context.autoscaling_config, actor_pool_util_downscaling_threshold=0, actor_pool_util_upscaling_threshold=1
    )
    callback_class = type("PollingCallback", (_PollingCallback,), {"poll_key": poll_key})
    context.custom_execution_callback_classes = [*context.custom_execution_callback_classes, callback_class]
