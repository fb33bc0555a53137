"""The interfaces between the code that defines work (`Stage`, `Worker`) and the code that runs it (`Executor`)."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

import pyarrow as pa

if TYPE_CHECKING:
    from shotcaller.execution.store import StageStore
    from shotcaller.resources import WorkerRequirements, WorkerResources, WorkEstimate
    from shotcaller.runtime import ModelRuntime
    from shotcaller.storage import Location

type Record = dict[str, Any]
"""One output row. Its `row` key is the index of the input that it came from."""

type RowReader = Callable[[Sequence[int]], pa.Table]
"""A function that returns an earlier stage's output for ascending input indices, such as `StageStore.read_rows`."""


class Worker(ABC):
    """Computes the rows of one stage.

    A worker loads its model in its constructor, so that a crash during loading is not attributed to a row.
    """

    schema: pa.Schema

    @abstractmethod
    def process_batch(self, indices: Sequence[int]) -> Iterator[list[Record]]:
        """Yield the records of the inputs at `indices` as they become available, never splitting one input's."""

    def build_error_records(self, indices: Sequence[int], message: str) -> list[Record]:
        """Return the records of the inputs at `indices`, which cannot be processed for the reason `message`."""
        return [{"row": index, "error": message} for index in indices]

    def build_table(self, records: list[Record]) -> pa.Table:
        """Return the table to commit for `records`."""
        return pa.Table.from_pylist(records, self.schema)

    def is_final(self, records: list[Record]) -> bool:
        """Return whether the yielded `records` may be committed to the journal, and so never be computed again."""
        return True

    def prepare_retry(self, finished: pa.Table) -> list[int]:
        """Return the input indices to compute again, given the `finished` table of a partition.

        Only a stage with `retries_rows` calls this. The new records of an index replace all its finished ones.
        """
        return []


class StageStats(TypedDict, total=False):
    """What running a stage took. The keys are those of `stages` in summary.json."""

    seconds: float
    rows: int
    workers: int
    rows_by_node: dict[str, int]
    restarts: int
    working_seconds: float
    step_rows: int
    median_step_seconds: float
    memory: int
    gpu_memory: int
    tokens: int
    index: str
    shards: int


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A resumable computation over `estimate.row_count` inputs, whose output goes to `store`."""

    name: str
    store: StageStore
    create_worker: Callable[[ModelRuntime], Worker]  # must be picklable, unless `requirements` is None
    estimate: WorkEstimate
    requirements: WorkerRequirements | None  # None runs the stage in the driver process, with any executor
    batch_size: int | None = None  # by default from `estimate`, or a whole partition if `requirements` is None
    partition_size: int | None = None  # by default a multiple of the batch size
    title: str | None = None  # of the progress bar; by default `name`
    retries_rows: bool = False  # finished partitions are passed to `Worker.prepare_retry`
    releases_models: bool = False  # the models of earlier stages are unloaded first
    on_finished: Callable[[StageStats], None] | None = None  # called in the driver process


class Executor(Protocol):
    """Runs stages. Every executor writes the same files, so each can resume the work of another."""

    @property
    def is_local(self) -> bool:
        """Whether workers run in the caller's process."""

    def plan_workers(self, requirements: WorkerRequirements) -> WorkerResources:
        """Return the workers that a stage with `requirements` would get now, or raise if they cannot be provided."""

    def validate_shared_directory(self, directory: Location, option: str) -> None:
        """Raise if a worker cannot see `directory`, which is the value of the setting `option`."""

    def run_stages(self, stages: Sequence[Stage]) -> list[StageStats]:
        """Compute the missing partitions of `stages`, in order, reusing loaded models where possible."""
