"""Runs stages in the caller's process and thread."""

import os
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING

from shotcaller.errors import ShotcallerError
from shotcaller.execution.layout import begin_stage, end_stage
from shotcaller.execution.partition import BatchFailedError, build_worker_error, process_partition
from shotcaller.execution.progress import create_stage_bar
from shotcaller.execution.scheduler import BatchScheduler, WorkerCrashError
from shotcaller.execution.stage import Stage, StageStats, Worker
from shotcaller.resources import WorkerRequirements, WorkerResources
from shotcaller.storage import Location

if TYPE_CHECKING:
    from shotcaller.runtime import ModelRuntime


class LocalExecutor:
    """An `Executor` with one worker, which uses the models of `runtime`.

    It isolates a row that raises an exception, but not one that kills the process. It prints nothing unless
    `shows_progress` is true.
    """

    def __init__(self, runtime: ModelRuntime, *, shows_progress: bool = True) -> None:
        self.runtime = runtime
        self.shows_progress = shows_progress

    @property
    def is_local(self) -> bool:
        """Always true: the worker runs in the caller's process."""
        return True

    def plan_workers(self, requirements: WorkerRequirements) -> WorkerResources:
        """Return a single worker that reserves nothing, whatever the `requirements`."""
        return WorkerResources(cpus=0, gpus=0, thread_count=os.process_cpu_count() or 1, worker_count=1)

    def validate_shared_directory(self, directory: Location, option: str) -> None:
        """Accept any `directory`, because the worker sees the same files as the caller."""

    def run_stages(self, stages: Sequence[Stage]) -> list[StageStats]:
        """Compute the missing partitions of `stages`, in order."""
        all_stats = []
        for stage in stages:
            stats = self._run_stage(stage)
            end_stage(stage, stats)
            all_stats.append(stats)
        return all_stats

    def _run_stage(self, stage: Stage) -> StageStats:
        start_time = time.monotonic()
        partitions, scheduler = begin_stage(stage, worker_count=1)
        if partitions:
            self._process_partitions(stage, partitions, scheduler)
        seconds = time.monotonic() - start_time
        stats = scheduler.build_stats(start_time)
        if stage.requirements is None:
            return StageStats(seconds=seconds, working_seconds=seconds, rows=stats["rows"], workers=1)
        return stats if partitions else StageStats(seconds=seconds)

    def _process_partitions(self, stage: Stage, partitions: list[range], scheduler: BatchScheduler) -> None:
        completed_count = stage.estimate.row_count - sum(map(len, partitions))
        with create_stage_bar(stage, completed_count, is_visible=self.shows_progress) as bar:
            worker = self._create_worker(stage)

            def show_progress(partition_row_count: int) -> None:
                bar.set_position(completed_count + partition_row_count)

            for partition in partitions:
                self._process_with_retries(stage, partition, worker, scheduler, show_progress)
                completed_count += len(partition)

    def _create_worker(self, stage: Stage) -> Worker:
        uses_model = stage.requirements is not None
        with self.runtime.model_lock if uses_model else nullcontext():
            if stage.releases_models:
                self.runtime.release_models()
            try:
                return stage.create_worker(self.runtime)
            except ShotcallerError, OSError:
                raise
            except Exception as error:
                raise build_worker_error(error) from error

    def _process_with_retries(
        self,
        stage: Stage,
        partition: range,
        worker: Worker,
        scheduler: BatchScheduler,
        on_progress: Callable[[int], None],
    ) -> None:
        """Process `partition` until it is finalized or `scheduler` concludes that `worker` fails on any row."""
        uses_model = stage.requirements is not None
        last_exception = None
        while True:
            try:
                process_partition(
                    stage.store,
                    partition,
                    worker,
                    scheduler,
                    retries_rows=stage.retries_rows,
                    batch_lock=self.runtime.model_lock if uses_model else None,
                    on_progress=on_progress,
                )
                return
            except BatchFailedError as error:
                last_exception = error.__cause__
                _release_frames(last_exception)
            except WorkerCrashError as error:
                # One row can break the whole process, as a CUDA error does. Ray can isolate it on the next attempt.
                if uses_model and stage.store.lease:
                    stage.store.lease.mark_crashed()
                raise error from last_exception


def _release_frames(error: BaseException | None) -> None:
    """Free the local variables in the traceback of `error`, whose tensors could make the next attempt fail too."""
    if error:
        traceback.clear_frames(error.__traceback__)
