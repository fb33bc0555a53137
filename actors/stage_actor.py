"""The Ray actor that runs the worker of any stage, and commits its output to storage.

This module imports little, so that every actor starts and receives a partition before the first has loaded its model.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict

import pyarrow as pa
import ray

from shotcaller.actors.home import restore_home
from shotcaller.actors.scheduler import RemoteScheduler
from shotcaller.errors import use_flag_names
from shotcaller.execution.partition import BatchFailedError, process_partition
from shotcaller.execution.scheduler import BatchScheduler
from shotcaller.execution.stage import Worker
from shotcaller.execution.store import StageStore
from shotcaller.imports import pause_garbage_collection
from shotcaller.runtime import ModelRuntime


class PartitionTask(TypedDict):
    """The rows from `start` to `stop` of the stage at `stage_index` in `ActorConfig.stages`."""

    stage_index: int
    start: int
    stop: int


@dataclass(frozen=True)
class RemoteStage:
    """The parts of a `Stage` that an actor needs before it creates the worker."""

    store: StageStore
    scheduler: RemoteScheduler
    retries_rows: bool


@dataclass(frozen=True)
class ActorConfig:
    """The consecutive `stages` that an actor runs, and the driver's process-wide settings."""

    stages: list[RemoteStage]
    # A reference to the list of each stage's `create_worker`, so that a node holds one copy of their arrays.
    worker_factories_ref: Any
    thread_count: int
    commit_interval_seconds: float
    uses_flag_names: bool


class StageActor:
    """Processes partitions of the stages in `config`, whose workers share one `ModelRuntime`."""

    def __init__(self, config: ActorConfig) -> None:
        restore_home()
        self._config = config
        self._runtime = ModelRuntime()
        self._stage_index = 0
        self._worker: Worker | None = None

    def __call__(self, tasks: pa.Table) -> pa.Table:
        """Process the `PartitionTask` in each row of `tasks`, a Ray Data batch, and return `tasks`."""
        self.process_tasks(tasks.to_pylist())
        return tasks

    def process_tasks(self, tasks: Sequence[PartitionTask]) -> None:
        """Process those of `tasks` that are not finished. Ray repeats the whole call after a crash."""
        with use_flag_names(self._config.uses_flag_names):
            for task in tasks:
                self._process_partition(task["stage_index"], range(task["start"], task["stop"]))

    def _process_partition(self, stage_index: int, partition: range) -> None:
        stage = self._config.stages[stage_index]
        if not stage.retries_rows and stage.store.get_partition_path(partition).exists():
            return
        try:
            process_partition(
                stage.store,
                partition,
                self._get_worker(stage_index),
                stage.scheduler,
                retries_rows=stage.retries_rows,
                node_id=ray.get_runtime_context().get_node_id(),
                commit_interval_seconds=self._config.commit_interval_seconds,
            )
        except BatchFailedError:
            # A process is unusable after a CUDA error, so Ray must replace it after any unexpected exception.
            os._exit(1)

    def _get_worker(self, stage_index: int) -> Worker:
        """Return the worker of `stage_index`. Ray would retry an error in the actor's constructor indefinitely."""
        if self._worker is None or stage_index != self._stage_index:
            self._worker = None  # frees its memory before the next one loads
            self._stage_index = stage_index
            stage = self._config.stages[stage_index]
            stage.scheduler.call_method(BatchScheduler.record_worker_starting)
            stage.store.confirm_lease()
            with pause_garbage_collection():
                _set_thread_count(self._config.thread_count)
                self._worker = self._worker_factories[stage_index](self._runtime)
            stage.scheduler.call_method(BatchScheduler.record_worker_ready)
        return self._worker

    @cached_property
    def _worker_factories(self) -> list[Callable[[ModelRuntime], Worker]]:
        return ray.get(self._config.worker_factories_ref)


def _set_thread_count(thread_count: int) -> None:
    """Give PyTorch `thread_count` threads. Ray's default is one, which needs no import of PyTorch."""
    if thread_count > 1 or os.environ.get("OMP_NUM_THREADS") != "1":
        import torch

        torch.set_num_threads(thread_count)
