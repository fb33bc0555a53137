"""Commits a partition's records from a background thread, so that computation and storage never wait for each other."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from shotcaller.execution.stage import Record, Worker
from shotcaller.execution.store import StageStore

COMMIT_INTERVAL_SECONDS = 5.0


class Journal:
    """The output of `worker` for `partition` so far, starting with the commits that `store` already holds.

    `on_commit` receives the number of input rows in each new commit.
    """

    def __init__(self, store: StageStore, partition: range, worker: Worker, on_commit: Callable[[int], None]) -> None:
        self.tables = store.read_journal(partition)
        self._store = store
        self._partition = partition
        self._worker = worker
        self._on_commit = on_commit
        self._buffer: deque[list[Record]] = deque()
        self._provisional_records: list[Record] = []
        self._commit_lock = threading.Lock()
        self._commit_error: Exception | None = None

    def append_records(self, records: list[Record]) -> None:
        """Buffer `records` for the next commit, or only for `finalize` if the worker does not consider them final."""
        if self._worker.is_final(records):
            self._buffer.append(records)
        else:
            self._provisional_records.extend(records)
        if self._commit_error:
            raise self._commit_error

    def commit(self) -> None:
        """Write the buffered records to storage."""
        with self._commit_lock:
            if records := self._drain_buffer():
                table = self._worker.build_table(records)
                self._store.commit_table(self._partition, table)
                self.tables.append(table)
                self._on_commit(count_rows(records))

    @contextmanager
    def commit_periodically(self, interval_seconds: float | None = None) -> Iterator[None]:
        """Commit every `interval_seconds` (by default `COMMIT_INTERVAL_SECONDS`), and when an exception is raised."""
        stop_event = threading.Event()
        arguments = (stop_event, interval_seconds or COMMIT_INTERVAL_SECONDS)
        thread = threading.Thread(target=self._commit_until, args=arguments, name="journal", daemon=True)
        thread.start()
        try:
            yield
        except BaseException:
            if not self._commit_error:
                self.commit()  # these rows may have been paid for
            raise
        finally:
            stop_event.set()
            thread.join()
        if self._commit_error:
            raise self._commit_error

    def finalize(self, fallback_tables: Sequence[pa.Table] = ()) -> None:
        """Write the partition's file. `fallback_tables` provide the rows that were never appended."""
        records = self._drain_buffer() + self._provisional_records
        new_tables = [self._worker.build_table(records)] if records else []
        self._store.finalize_partition(self._partition, [*self.tables, *new_tables, *fallback_tables])
        self._on_commit(count_rows(records))

    def _drain_buffer(self) -> list[Record]:
        records: list[Record] = []
        for _ in range(len(self._buffer)):  # the worker's thread may be appending more
            records.extend(self._buffer.popleft())
        return records

    def _commit_until(self, stop_event: threading.Event, interval_seconds: float) -> None:
        try:
            while not stop_event.wait(interval_seconds):
                self.commit()
        except Exception as error:
            self._commit_error = error


def count_rows(records: list[Record]) -> int:
    """Return the number of distinct input rows that `records` came from."""
    return len({record["row"] for record in records})
