"""Follows stages from the driver, while actors run them."""

from collections import deque
from dataclasses import dataclass

from shotcaller.actors.scheduler import RemoteScheduler
from shotcaller.execution.layout import end_stage
from shotcaller.execution.progress import ProgressBar, create_stage_bar
from shotcaller.execution.scheduler import BatchScheduler
from shotcaller.execution.stage import Stage, StageStats


@dataclass(frozen=True)
class ScheduledStage:
    """A `stage` whose `partitions` are to be processed in the batches that `scheduler` gives."""

    stage: Stage
    partitions: list[range]
    scheduler: RemoteScheduler

    @property
    def stored_row_count(self) -> int:
        """The number of rows in the other partitions, which an earlier job finished."""
        return self.stage.estimate.row_count - sum(map(len, self.partitions))


class ProgressTracker:
    """Shows a bar for each of the consecutive `stages`, and calls its `on_finished` when it ends.

    `start_time` is the `time.monotonic` at which the first started. The schedulers are on this machine and share it.
    """

    def __init__(self, stages: list[ScheduledStage], start_time: float, *, shows_progress: bool) -> None:
        self.stats: list[StageStats] = []
        self._unfinished_stages = deque(stages)
        self._start_time = start_time
        self._shows_progress = shows_progress
        self._bar = self._create_bar()

    def update_progress(self) -> None:
        """Finish the stages that a later one has replaced, and advance the bar of the current one."""
        while self._has_later_stage_started():
            self._finish_stage()
        self._update_bar()

    def finish_stages(self) -> None:
        """Finish all remaining stages, after the actors have processed every partition."""
        while self._unfinished_stages:
            self._finish_stage()

    def close(self) -> None:
        """Close the current bar."""
        self._bar.close()

    def _has_later_stage_started(self) -> bool:
        later_stages = list(self._unfinished_stages)[1:]
        return any(stage.scheduler.call_method(BatchScheduler.get_progress).has_started for stage in later_stages)

    def _create_bar(self) -> ProgressBar:
        current = self._unfinished_stages[0]
        is_visible = self._shows_progress and bool(current.partitions)
        return create_stage_bar(current.stage, current.stored_row_count, is_visible=is_visible)

    def _update_bar(self) -> None:
        current = self._unfinished_stages[0]
        progress = current.scheduler.call_method(BatchScheduler.get_progress)
        self._bar.set_position(current.stored_row_count + progress.completed_row_count)

    def _finish_stage(self) -> None:
        self._update_bar()
        self._bar.close()
        finished = self._unfinished_stages.popleft()
        stats = finished.scheduler.call_method(BatchScheduler.build_stats, self._start_time)
        self._start_time += stats["seconds"]
        if not finished.partitions:
            stats = StageStats(seconds=stats["seconds"])
        self.stats.append(stats)
        end_stage(finished.stage, stats)
        if self._unfinished_stages:
            self._bar = self._create_bar()
