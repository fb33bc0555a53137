"""The loop over one partition, which every executor runs."""

import resource
import sys
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import pyarrow as pa

from shotcaller.errors import ShotcallerError, describe_exception
from shotcaller.execution.journal import Journal, count_rows
from shotcaller.execution.scheduler import Batch, Scheduler, WorkerUsage
from shotcaller.execution.stage import Record, Worker
from shotcaller.execution.store import StageStore

LOCAL_NODE_ID = "local"


class BatchFailedError(Exception):
    """A worker raised an unexpected exception, the `__cause__` of this one. The partition must be processed again."""


def process_partition(
    store: StageStore,
    partition: range,
    worker: Worker,
    scheduler: Scheduler,
    *,
    retries_rows: bool = False,
    node_id: str = LOCAL_NODE_ID,
    commit_interval_seconds: float | None = None,
    batch_lock: AbstractContextManager[Any] | None = None,
    on_progress: Callable[[int], None] = lambda _: None,
) -> None:
    """Compute the rows of `partition` that `store` lacks, in the batches that `scheduler` gives, and finalize it.

    With `retries_rows`, `worker` chooses the rows of an already finalized partition to compute again. `batch_lock` is
    held during each batch. `on_progress` receives the number of the partition's rows that are computed so far.

    `ShotcallerError` and `OSError` propagate. Any other exception of `worker` becomes `BatchFailedError`, and counts
    as a crash when the partition is processed again. In either case the finished rows are committed first.
    """

    def record_commit(row_count: int) -> None:
        scheduler.record_commit(partition, row_count, _measure_usage(node_id))

    journal = Journal(store, partition, worker, record_commit)
    required_indices: Iterable[int] = partition
    finished_tables = []
    if retries_rows and store.get_partition_path(partition).exists():
        finished_tables.append(store.read_rows(partition))
        required_indices = sorted(set(worker.prepare_retry(finished_tables[0])))
    missing_indices = find_missing_rows(journal.tables, required_indices)
    completed_count = len(partition) - len(missing_indices)
    on_progress(completed_count)
    if not missing_indices and not journal.tables:
        return

    scheduler.open_partition(partition, missing_indices)
    batch_seconds = None
    with journal.commit_periodically(commit_interval_seconds):
        while batch := scheduler.take_batch(partition, batch_seconds):
            start_time = time.perf_counter()
            with batch_lock or nullcontext(), closing(_compute_batch(worker, batch, partition, scheduler)) as outputs:
                for records in outputs:
                    journal.append_records(records)
                    completed_count += count_rows(records)
                    on_progress(completed_count)
            batch_seconds = time.perf_counter() - start_time
            if batch.is_suspect:
                journal.commit()
    journal.finalize(finished_tables)


def find_missing_rows(tables: Sequence[pa.Table], indices: Iterable[int]) -> list[int]:
    """Return those of `indices` that are in the `row` column of none of `tables`."""
    stored_indices = {index for table in tables for index in table["row"].to_pylist()}
    return [index for index in indices if index not in stored_indices]


def build_worker_error(error: BaseException) -> ShotcallerError:
    """Return the error to report for an unexpected `error` that occurred outside a batch, such as during loading."""
    return ShotcallerError(f"A worker failed: {describe_exception(error)}.")


def _compute_batch(worker: Worker, batch: Batch, partition: range, scheduler: Scheduler) -> Generator[list[Record]]:
    """Yield the records to store for `batch`."""
    try:
        if batch.error:
            yield worker.build_error_records(batch.indices, batch.error)
        elif batch.is_control:
            _discard_outputs(worker.process_batch(batch.indices))
        else:
            yield from worker.process_batch(batch.indices)
    except ShotcallerError, OSError:
        raise
    except Exception as error:
        scheduler.record_exception(partition, describe_exception(error))
        raise BatchFailedError from error


def _discard_outputs(outputs: Iterator[list[Record]]) -> None:
    for _ in outputs:
        pass


def _measure_usage(node_id: str) -> WorkerUsage:
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    memory_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
    # A worker without a model never imports PyTorch, and another thread may be in the middle of importing it.
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    gpu_memory_bytes = 0
    if cuda and cuda.is_initialized():
        gpu_memory_bytes = sum(cuda.max_memory_allocated(index) for index in range(cuda.device_count()))
    return WorkerUsage(node_id, memory_bytes, gpu_memory_bytes)
