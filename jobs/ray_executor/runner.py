"""Starts the actors for a group of stages, and waits for them."""

from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from shotcaller.actors.scheduler import RemoteScheduler, SchedulerActor
from shotcaller.actors.stage_actor import ActorConfig, PartitionTask, RemoteStage, StageActor
from shotcaller.errors import ShotcallerError, is_using_flag_names
from shotcaller.execution import journal
from shotcaller.execution.layout import StageLayout
from shotcaller.execution.stage import Stage, StageStats
from shotcaller.imports import pause_garbage_collection
from shotcaller.jobs.ray_executor.cluster import (
    CapacityMonitor,
    Cluster,
    build_ray_options,
    translate_ray_errors,
    wait_for_result,
)
from shotcaller.jobs.ray_executor.progress import ProgressTracker, ScheduledStage
from shotcaller.resources import WorkerResources, parse_nodes


class StageRunner:
    """Runs stages on the connected Ray, which is `cluster` or, if that is None, a single machine."""

    def __init__(self, cluster: Cluster | None, *, shows_progress: bool) -> None:
        self._cluster = cluster
        self._shows_progress = shows_progress
        # On the driver's node, the schedulers live as long as the job does.
        driver_node = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._scheduler_actor = ray.remote(num_cpus=0, scheduling_strategy=driver_node)(SchedulerActor).remote()

    def close(self) -> None:
        """Stop the scheduler actor."""
        ray.kill(self._scheduler_actor)

    def run_stages(
        self, stages: list[Stage], layouts: list[StageLayout], resources: WorkerResources, start_time: float
    ) -> list[StageStats]:
        """Process the `layouts` of `stages`, which began at `start_time`, in actors with `resources`."""
        worker_count = max(layout.scheduler.worker_count for layout in layouts)
        resources = replace(
            resources, worker_count=worker_count, thread_count=self._limit_threads(resources.thread_count, worker_count)
        )
        with translate_ray_errors():
            scheduled_stages = list(map(self._schedule_stage, stages, layouts, strict=True))
            with closing(ProgressTracker(scheduled_stages, start_time, shows_progress=self._shows_progress)) as tracker:
                try:
                    self._process_stages(scheduled_stages, resources, tracker)
                except Exception:
                    with suppress(ShotcallerError, OSError, ray.exceptions.RayError):
                        tracker.update_progress()  # finishes the stages before the one that failed
                    raise
                tracker.finish_stages()
        return tracker.stats

    def _schedule_stage(self, stage: Stage, layout: StageLayout) -> ScheduledStage:
        scheduler_index = ray.get(self._scheduler_actor.add_scheduler.remote(layout.scheduler))
        return ScheduledStage(stage, layout.partitions, RemoteScheduler(self._scheduler_actor, scheduler_index))

    def _process_stages(
        self, stages: list[ScheduledStage], resources: WorkerResources, tracker: ProgressTracker
    ) -> None:
        config = _build_actor_config(stages, resources.thread_count)
        tasks = [
            PartitionTask(stage_index=stage_index, start=partition.start, stop=partition.stop)
            for stage_index, stage in enumerate(stages)
            for partition in stage.partitions
        ]
        monitor = CapacityMonitor(self._cluster, resources) if self._cluster else None

        def poll() -> None:
            tracker.update_progress()
            if monitor:
                monitor.validate_capacity()

        # On a cluster, or with a separate generator such as vLLM, one worker runs under Ray Data too.
        loads_separate_generator = any(entry.stage.releases_models for entry in stages)
        if resources.worker_count == 1 and not self._cluster and not loads_separate_generator:
            _process_in_single_actor(config, tasks, resources, poll)
            return
        with pause_garbage_collection():
            from shotcaller.jobs.ray_executor.actor_pool import process_in_actor_pool

        process_in_actor_pool(config, tasks, resources, poll)

    def _limit_threads(self, thread_count: int, worker_count: int) -> int:
        if self._cluster:
            return thread_count
        # In a container, PyTorch counts all of the machine's cores, and Ray only those that it may use.
        cpu_count = sum(node.cpus for node in parse_nodes(ray.nodes()))
        return max(1, min(thread_count, cpu_count // worker_count))


def _build_actor_config(stages: list[ScheduledStage], thread_count: int) -> ActorConfig:
    return ActorConfig(
        stages=[RemoteStage(entry.stage.store, entry.scheduler, entry.stage.retries_rows) for entry in stages],
        # As one object, the factories share the arguments that they have in common.
        worker_factories_ref=ray.put([entry.stage.create_worker for entry in stages]),
        thread_count=thread_count,
        commit_interval_seconds=journal.COMMIT_INTERVAL_SECONDS,
        uses_flag_names=is_using_flag_names(),
    )


def _process_in_single_actor(
    config: ActorConfig, tasks: list[PartitionTask], resources: WorkerResources, poll: Callable[[], None]
) -> None:
    """Process all `tasks` in one call of one actor, which Ray repeats after a crash.

    There is nothing to distribute, and Ray Data's scheduling loop and helper actors would take CPU time from the model.
    """
    actor_class = ray.remote(**build_ray_options(resources), max_restarts=-1, max_task_retries=-1)
    actor = actor_class(StageActor).remote(config)
    try:
        wait_for_result(actor.process_tasks.remote(tasks), poll)
    finally:
        ray.kill(actor)
