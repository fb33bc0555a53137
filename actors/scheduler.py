"""Keeps the `BatchScheduler` of each stage in a Ray actor, where it outlives crashed workers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate

import ray

from shotcaller.execution.scheduler import Batch, BatchScheduler, WorkerUsage


class SchedulerActor:
    """Holds the schedulers of all stages of a job, so that they cost one process."""

    def __init__(self) -> None:
        self._schedulers: list[BatchScheduler] = []

    def add_scheduler(self, scheduler: BatchScheduler) -> int:
        """Store `scheduler` and return its index."""
        self._schedulers.append(scheduler)
        return len(self._schedulers) - 1

    def call_method(self, scheduler_index: int, method_name: str, *args: Any, **kwargs: Any) -> Any:
        """Call `method_name` of the scheduler at `scheduler_index`, and return the result."""
        return getattr(self._schedulers[scheduler_index], method_name)(*args, **kwargs)


@dataclass(frozen=True)
class RemoteScheduler:
    """A picklable `Scheduler` that forwards to the `BatchScheduler` at `index` in the `SchedulerActor` `actor`.

    Every call is synchronous, because a crash can be attributed only to a batch that the scheduler has recorded.
    """

    actor: Any
    index: int

    def call_method[**P, R](
        self, method: Callable[Concatenate[BatchScheduler, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Call `method` of `BatchScheduler` in the actor, and raise its exceptions unwrapped."""
        try:
            return ray.get(self.actor.call_method.remote(self.index, method.__name__, *args, **kwargs))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None

    def open_partition(self, partition: range, missing_indices: list[int]) -> None:
        """Schedule `missing_indices`, the rows of `partition` that are not committed."""
        self.call_method(BatchScheduler.open_partition, partition, missing_indices)

    def take_batch(self, partition: range, previous_seconds: float | None = None) -> Batch | None:
        """Return the next batch of `partition`, if any. The previous one took `previous_seconds`."""
        return self.call_method(BatchScheduler.take_batch, partition, previous_seconds)

    def record_exception(self, partition: range, description: str) -> None:
        """Record that the current batch of `partition` raised the exception `description`."""
        self.call_method(BatchScheduler.record_exception, partition, description)

    def record_commit(self, partition: range, row_count: int, usage: WorkerUsage) -> None:
        """Record that a worker with `usage` stored `row_count` rows of `partition`."""
        self.call_method(BatchScheduler.record_commit, partition, row_count, usage)
