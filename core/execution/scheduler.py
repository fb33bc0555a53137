"""Divides partitions into batches, isolates the rows that crash a worker, and collects a stage's statistics."""

import math
import random
import statistics
import time
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import batched, groupby
from typing import NamedTuple, Protocol

from shotcaller.errors import ShotcallerError, format_option
from shotcaller.execution.stage import StageStats

SPLIT_FACTOR = 16  # from its second crash on, a batch is split into this many
# A node can be lost at any time, so a poison row needs repeated crashes, some of them in a batch of its own.
POISON_CRASH_COUNT = 3
POISON_ISOLATED_CRASH_COUNT = 2
MAX_UNATTRIBUTED_CRASHES = 5  # consecutive crashes that no pending row explains
MAX_FAILED_STARTS_PER_WORKER = 3
CONTROL_SAMPLE_SIZE = 100
DEFAULT_CRASH_CAUSE = "most likely for lack of memory"


class WorkerCrashError(ShotcallerError):
    """Workers crash repeatedly, and no particular row is the cause."""


@dataclass(frozen=True)
class Batch:
    """The input rows at `indices`, for one call of `Worker.process_batch`."""

    indices: list[int]
    is_suspect: bool = False  # it has crashed before, so its output is committed at once, before the next crash
    is_control: bool = False  # it only tests whether the worker is healthy, and its output is discarded
    error: str | None = None  # its rows are not computed but stored with this message


class WorkerUsage(NamedTuple):
    """The node of a worker's process, and its peak memory use so far."""

    node_id: str
    memory_bytes: int
    gpu_memory_bytes: int


class StageProgress(NamedTuple):
    """How far the workers of a stage are."""

    has_started: bool
    completed_row_count: int  # the committed rows in the partitions that have been opened


class Scheduler(Protocol):
    """The methods of `BatchScheduler` that `process_partition` calls, directly or in another process."""

    def open_partition(self, partition: range, missing_indices: list[int]) -> None:
        """Schedule `missing_indices`, the rows of `partition` that are not committed."""

    def take_batch(self, partition: range, previous_seconds: float | None = None) -> Batch | None:
        """Return the next batch of `partition`, if any. The previous one took `previous_seconds`."""

    def record_exception(self, partition: range, description: str) -> None:
        """Record that the current batch of `partition` raised the exception `description`."""

    def record_commit(self, partition: range, row_count: int, usage: WorkerUsage) -> None:
        """Record that a worker with `usage` stored `row_count` rows of `partition`."""


@dataclass
class _PartitionState:
    missing_count: int
    completed_count: int = 0
    queue: deque[Batch] = field(default_factory=deque)
    current_batch: Batch | None = None
    crash_counts: Counter[int] = field(default_factory=Counter)
    isolated_crash_counts: Counter[int] = field(default_factory=Counter)
    crash_cause: str = DEFAULT_CRASH_CAUSE
    unattributed_crash_count: int = 0
    failed_control_indices: set[int] = field(default_factory=set)

    def record_crash(self, missing_count: int) -> None:
        """Attribute a crash, after which `missing_count` rows are uncommitted, to the batch that was running."""
        if missing_count != self.missing_count:  # there was progress since the previous crash
            self.missing_count = missing_count
            self.unattributed_crash_count = 0
            self.failed_control_indices.clear()
        batch = self.current_batch
        self.current_batch = None
        if batch and not batch.is_control and not batch.error:
            self.crash_counts.update(batch.indices)
            if len(batch.indices) == 1:
                self.isolated_crash_counts.update(batch.indices)
            return
        self.unattributed_crash_count += 1
        if batch:
            self.failed_control_indices.update(batch.indices)

    def is_poison(self, index: int) -> bool:
        """Return whether the row at `index` has crashed often enough to be considered the cause."""
        return (
            self.crash_counts[index] >= POISON_CRASH_COUNT
            and self.isolated_crash_counts[index] >= POISON_ISOLATED_CRASH_COUNT
        )


class BatchScheduler(Scheduler):
    """Hands out batches of `batch_size` rows to the `worker_count` workers of the stage `stage_name`.

    It must outlive the workers: a partition that is opened again has lost its worker. Before a row is stored as
    failed, one of `control_indices` must succeed, which shows that the worker does not crash on every row.
    """

    def __init__(self, stage_name: str, batch_size: int, worker_count: int, control_indices: range) -> None:
        self.stage_name = stage_name
        self.batch_size = batch_size
        self.worker_count = worker_count
        self.control_indices = control_indices
        self._has_started = False
        self.restart_count = 0
        self._last_commit_time = 0.0
        self._first_open_time = 0.0
        self._partitions: dict[int, _PartitionState] = {}
        self._starting_count = 0
        self._row_counts_by_node: Counter[str] = Counter()
        self._batch_seconds: list[float] = []
        self._peak_memory_bytes = 0
        self._peak_gpu_memory_bytes = 0

    def record_worker_starting(self) -> None:
        """Record that a worker is about to load, and raise `WorkerCrashError` if too many never became ready."""
        self._has_started = True
        self._starting_count += 1
        if self._starting_count > MAX_FAILED_STARTS_PER_WORKER * self.worker_count:
            raise self._build_crash_error(f"while they start, {DEFAULT_CRASH_CAUSE}")

    def record_worker_ready(self) -> None:
        """Record that a worker has loaded."""
        self._starting_count = 0

    def open_partition(self, partition: range, missing_indices: list[int]) -> None:
        """Schedule `missing_indices` of `partition`, or raise `WorkerCrashError` if workers crash on any row."""
        if not self._partitions:
            self._first_open_time = time.monotonic()
        if state := self._partitions.get(partition.start):
            self.restart_count += 1
            state.record_crash(len(missing_indices))
        else:
            state = _PartitionState(len(missing_indices))
            self._partitions[partition.start] = state
        state.completed_count = len(partition) - len(missing_indices)
        state.queue = self._build_queue(state, missing_indices)

    def take_batch(self, partition: range, previous_seconds: float | None = None) -> Batch | None:
        """Return the next batch of `partition`, if any. The previous one took `previous_seconds`."""
        state = self._partitions[partition.start]
        if state.current_batch and previous_seconds is not None:
            self._batch_seconds.append(previous_seconds)
        state.current_batch = state.queue.popleft() if state.queue else None
        return state.current_batch

    def record_exception(self, partition: range, description: str) -> None:
        """Record that the current batch of `partition` raised the exception `description`."""
        self._partitions[partition.start].crash_cause = f"with {description}"

    def record_commit(self, partition: range, row_count: int, usage: WorkerUsage) -> None:
        """Record that a worker with `usage` stored `row_count` rows of `partition`."""
        self._partitions[partition.start].completed_count += row_count
        self._row_counts_by_node[usage.node_id] += row_count
        self._peak_memory_bytes = max(self._peak_memory_bytes, usage.memory_bytes)
        self._peak_gpu_memory_bytes = max(self._peak_gpu_memory_bytes, usage.gpu_memory_bytes)
        self._last_commit_time = time.monotonic()

    def get_progress(self) -> StageProgress:
        """Return how far the workers are."""
        completed_row_count = sum(state.completed_count for state in self._partitions.values())
        return StageProgress(self._has_started, completed_row_count)

    def build_stats(self, start_time: float) -> StageStats:
        """Return the statistics of the stage, which started at `start_time` of this machine's `time.monotonic`."""
        return StageStats(
            seconds=max(self._last_commit_time - start_time, 0),
            rows=self._row_counts_by_node.total(),
            workers=self.worker_count,
            rows_by_node=dict(self._row_counts_by_node),
            restarts=self.restart_count,
            working_seconds=max(self._last_commit_time - self._first_open_time, 0),
            step_rows=self.batch_size,
            median_step_seconds=statistics.median(self._batch_seconds or [0]),
            memory=self._peak_memory_bytes,
            gpu_memory=self._peak_gpu_memory_bytes,
        )

    def _build_queue(self, state: _PartitionState, missing_indices: list[int]) -> deque[Batch]:
        if state.unattributed_crash_count >= MAX_UNATTRIBUTED_CRASHES:
            raise self._build_crash_error(f"whatever the row, {state.crash_cause}")
        queue: deque[Batch] = deque()
        if poison_indices := sorted(filter(state.is_poison, missing_indices)):
            error = f"its worker died on it again and again, {state.crash_cause}"
            queue.append(Batch([self._choose_control_index(state)], is_control=True))
            queue.append(Batch(poison_indices, is_suspect=True, error=error))
        other_indices = (index for index in missing_indices if not state.is_poison(index))
        for crash_count, group in groupby(other_indices, lambda index: state.crash_counts[index]):
            indices = list(group)
            for batch_indices in batched(indices, self._get_batch_size(crash_count, len(indices)), strict=False):
                queue.append(Batch(list(batch_indices), is_suspect=crash_count > 0))
        return queue

    def _get_batch_size(self, crash_count: int, row_count: int) -> int:
        """Return the batch size for `row_count` consecutive rows that have each been in `crash_count` crashes."""
        if crash_count <= 1:
            return self.batch_size
        reduced_size = max(1, self.batch_size // SPLIT_FACTOR ** (crash_count - 1))
        return min(reduced_size, math.ceil(row_count / SPLIT_FACTOR))

    def _choose_control_index(self, state: _PartitionState) -> int:
        sample_size = min(len(self.control_indices), CONTROL_SAMPLE_SIZE)
        for index in random.Random(state.unattributed_crash_count).sample(self.control_indices, sample_size):
            if not state.isolated_crash_counts[index] and index not in state.failed_control_indices:
                return index
        raise self._build_crash_error(f"whatever the row, {state.crash_cause}")

    def _build_crash_error(self, circumstances: str) -> WorkerCrashError:
        return WorkerCrashError(
            f"The {self.stage_name} workers keep dying {circumstances}: use fewer {format_option('workers')}, a lower "
            f"{format_option('context')} or {format_option('index_memory')}, "
            f"or more {format_option('gpus_per_worker')}."
        )
