"""The stored output of stages.

A stage's rows are divided into fixed partitions. A worker commits the finished rows of a partition to a journal every
few seconds, and finally merges the journal into the partition's Parquet file. That file has a fixed name and merging
drops duplicates, so a row is stored once however often it is computed.
"""

import json
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shotcaller.errors import DamagedFileError, ShotcallerError, format_option, summarize_error
from shotcaller.execution.lease import DirectoryLease
from shotcaller.execution.manifest import StageManifest, validate_format, validate_same_inputs
from shotcaller.hashing import CHECKSUM_PLACEHOLDER, embed_checksum
from shotcaller.iteration import map_in_threads
from shotcaller.storage import Location

STAGE_DIRECTORY_NAMES = ("race", "selections", "results", "records")  # a study writes "records"
PARTITION_FILE_PATTERN = re.compile(r"part-\d{12}\.parquet")
SCRATCH_STAGE_NAMES = ("_targets", "_found")
SCRATCH_PATTERN = re.compile("|".join(["_journal", *SCRATCH_STAGE_NAMES, r"\.[0-9a-f]{32}\.partial"]))
ROW_GROUP_SIZE = 1024  # the smallest part of a partition that a later stage can read


class StageStore:
    """The manifest, journal and partition files of one stage, in `directory`.

    It confirms `lease` before every change, and is read-only without one. It removes only files that it wrote.
    """

    def __init__(self, directory: Location, lease: DirectoryLease | None = None) -> None:
        self.directory = directory
        self.lease = lease
        # Parquet dataset readers ignore names that start with an underscore.
        self.manifest_path = directory / "_stage.json"
        self._journal_directory = directory / "_journal"

    @cached_property
    def manifest(self) -> StageManifest:
        """The stage's manifest, which is empty until the first call of `update_manifest`."""
        if all(child.name.startswith(".") for child in self.directory.list_children()):
            return StageManifest()
        try:
            stored_values = json.loads(self.manifest_path.read_bytes())
            version = stored_values["format"]
        except ValueError, KeyError, TypeError:
            raise DamagedFileError(f"{self.manifest_path} is damaged: run the job that wrote it again.") from None
        except FileNotFoundError:
            raise ShotcallerError(
                f"{self.directory} is not a readable part of a run: choose another {format_option('out')}."
            ) from None
        validate_format(self.directory, version)
        return StageManifest.from_stored(stored_values)

    @property
    def has_damaged_manifest(self) -> bool:
        """Whether the manifest file exists but cannot be parsed."""
        try:
            _ = self.manifest
        except DamagedFileError:
            return True
        return False

    @property
    def has_work(self) -> bool:
        """Whether any computed row is stored."""
        return not self.manifest.is_empty and bool(self.list_data_files())

    @property
    def has_answers(self) -> bool:
        """Whether graded outputs are stored, as opposed to a copy of the selections or only failed requests."""
        return self.has_work and self.manifest.is_graded and not self.manifest.all_requests_failed

    @property
    def is_finished(self) -> bool:
        """Whether `finish` was called and every partition file still exists."""
        return self.manifest.is_finished and not self.find_pending_partitions()

    @property
    def partitions(self) -> list[range]:
        """The input indices of each partition."""
        row_count = self.manifest.row_count
        if not row_count:
            return []
        size = self.manifest.partition_size
        return [range(start, min(start + size, row_count)) for start in range(0, row_count, size)]

    @property
    def column_names(self) -> list[str]:
        """The columns of the partition files."""
        with _open_parquet(self.get_partition_path(self.partitions[0])) as file:
            return file.schema_arrow.names

    def confirm_lease(self) -> None:
        """Raise `ShotcallerError` if this job may no longer write the store."""
        assert self.lease, f"the store in {self.directory} has no lease and is read-only"
        self.lease.confirm()

    def validate_inputs(self, inputs: Mapping[str, Any]) -> None:
        """Raise `ShotcallerError` if the stored rows were computed from anything other than `inputs`."""
        if self.has_work:
            validate_same_inputs(self.directory.parent, self.manifest.inputs, inputs)

    def update_manifest(self, **attributes: Any) -> None:
        """Store `attributes` of `StageManifest`. Store the inputs before any row, so that no row lacks them."""
        self._write_manifest(self.manifest.with_changes(**attributes))

    def copy_manifest(self, source: StageStore) -> None:
        """Store every value of the manifest of `source`, and mark this stage as unfinished."""
        merged = StageManifest.from_stored(self.manifest.stored_values | source.manifest.stored_values)
        self._write_manifest(merged.with_changes(is_finished=False))

    def begin(self, row_count: int, partition_size: int) -> None:
        """Divide `row_count` rows into partitions of `partition_size`, unless existing partitions hold rows."""
        partition_files = self._list_matching(PARTITION_FILE_PATTERN)
        if partition_files or self._journal_directory.list_children(".parquet", recursive=True):
            self.update_manifest(is_finished=False)
        else:
            self.update_manifest(is_finished=False, row_count=row_count, partition_size=partition_size)
        self._journal_directory.create_directory()

    def finish(self, **attributes: Any) -> None:
        """Mark the stage as finished, store `attributes` of `StageManifest`, and delete the scratch files."""
        self.update_manifest(is_finished=True, **attributes)
        for child in self._list_matching(SCRATCH_PATTERN):
            child.remove()

    def clear(self) -> None:
        """Delete all rows. The manifest remains, because it alone identifies the directory as part of a run."""
        for file in self.list_data_files():
            self.confirm_lease()
            file.remove()

    def reset_manifest(self) -> None:
        """Delete all rows and scratch files, and replace the manifest with one that records no inputs."""
        self.clear()
        for child in self._list_matching(SCRATCH_PATTERN):
            child.remove()
        self._write_manifest(StageManifest().with_changes())

    def list_data_files(self) -> list[Location]:
        """Return the Parquet files of the partitions, the journal and the scratch stages."""
        files = self._list_matching(PARTITION_FILE_PATTERN)
        for child in self._list_matching(SCRATCH_PATTERN):
            if child.is_directory():
                files.extend(child.list_children(".parquet", recursive=True))
        return files

    def get_partition_path(self, partition: range) -> Location:
        """Return the file of `partition`, which exists once the partition is finalized."""
        return self.directory / f"part-{partition.start:012}.parquet"

    def find_pending_partitions(self) -> list[range]:
        """Return the partitions that are not finalized."""
        children = set(self.directory.list_children())
        return [partition for partition in self.partitions if self.get_partition_path(partition) not in children]

    def read_journal(self, partition: range) -> list[pa.Table]:
        """Return the tables that were committed to the journal of `partition`."""
        files = self._get_journal_path(partition).list_children(".parquet")
        return list(map_in_threads(_read_parquet, files))

    def commit_table(self, partition: range, table: pa.Table) -> None:
        """Add `table` to the journal of `partition`."""
        self.confirm_lease()
        journal_path = self._get_journal_path(partition)
        journal_path.create_directory()
        _write_parquet(journal_path / f"{uuid.uuid4().hex}.parquet", table.schema, [table])

    def finalize_partition(self, partition: range, tables: Sequence[pa.Table]) -> None:
        """Write the file of `partition` and delete its journal. A row comes from the first of `tables` that has it."""
        is_covered = np.zeros(len(partition), bool)
        unique_tables = []
        for table in tables:
            offsets = table["row"].to_numpy() - partition.start
            is_duplicate = is_covered[offsets]
            unique_tables.append(table.filter(~is_duplicate) if is_duplicate.any() else table)
            is_covered[offsets] = True
        assert is_covered.all(), f"{partition} cannot be finalized with missing rows"
        merged = pa.concat_tables(unique_tables)
        group_indices = (merged["row"].to_numpy() - partition.start) // ROW_GROUP_SIZE
        # Each row group is sorted separately, because sorting joins a text column into one array of at most 2 GiB.
        row_groups = (merged.filter(group_indices == index).sort_by("row") for index in np.unique(group_indices))
        self.confirm_lease()
        _write_parquet(self.get_partition_path(partition), merged.schema, row_groups)
        self._get_journal_path(partition).remove()

    def copy_partition(self, source: StageStore, partition: range) -> None:
        """Copy the file of `partition` from `source`."""
        self.confirm_lease()
        self.get_partition_path(partition).copy_from(source.get_partition_path(partition))

    def read_rows(self, indices: Sequence[int]) -> pa.Table:
        """Return the records of the inputs at `indices`, which must be ascending and in finalized partitions."""
        size = self.manifest.partition_size
        groups = [np.fromiter(group, np.int64) for _, group in groupby(indices, lambda index: index // size)]
        return pa.concat_tables(map_in_threads(self._read_partition_rows, groups))

    def read_tables(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        """Yield the table of each partition, with only `columns` if they are given."""
        paths = map(self.get_partition_path, self.partitions)
        return map_in_threads(lambda path: _read_parquet(path, columns), paths)

    def _read_partition_rows(self, indices: np.ndarray) -> pa.Table:
        size = self.manifest.partition_size
        start = indices[0] // size * size
        with _open_parquet(self.get_partition_path(range(start, start + size))) as file:
            row_column = file.schema.names.index("row")
            overlapping_groups = []
            for group_index in range(file.num_row_groups):
                statistics = file.metadata.row_group(group_index).column(row_column).statistics
                if statistics.max >= indices[0] and statistics.min <= indices[-1]:
                    overlapping_groups.append(group_index)
            table = file.read_row_groups(overlapping_groups)
        return table.filter(np.isin(table["row"].to_numpy(), indices))

    def _write_manifest(self, manifest: StageManifest) -> None:
        self.confirm_lease()
        self.directory.create_directory()
        self.manifest_path.write_bytes(json.dumps(manifest.stored_values, indent=2).encode())
        self.manifest = manifest

    def _get_journal_path(self, partition: range) -> Location:
        return self._journal_directory / str(partition.start)

    def _list_matching(self, pattern: re.Pattern[str]) -> list[Location]:
        return [child for child in self.directory.list_children() if pattern.fullmatch(child.name)]


class RunStore:
    """The stage stores of the run in `directory`, all protected by `lease`. Without one they are read-only."""

    def __init__(self, directory: Location, lease: DirectoryLease | None = None) -> None:
        self.directory = directory
        self._lease = lease
        self._stage_stores: dict[str, StageStore] = {}
        self.selections = self.get_stage("selections")
        self.results = self.get_stage("results")
        self.race = self.get_stage("race")

    @property
    def lease(self) -> DirectoryLease:
        """The lease that protects the run."""
        assert self._lease, f"the run in {self.directory} has no lease and is read-only"
        return self._lease

    def list_stages(self) -> list[StageStore]:
        """Return the stores that have a manifest file, in the order of `STAGE_DIRECTORY_NAMES`."""
        stores = map(self.get_stage, STAGE_DIRECTORY_NAMES)
        return [store for store in stores if store.manifest_path.exists()]

    def get_stage(self, name: str) -> StageStore:
        """Return the store of the stage `name`, whose output outlives the job."""
        if name not in self._stage_stores:
            self._stage_stores[name] = StageStore(self.directory / name, self._lease)
        return self._stage_stores[name]

    def get_scratch_stage(self, name: str) -> StageStore:
        """Return a store called `name` that is deleted when the lease is released."""
        return StageStore(self.lease.directory / name, self.lease)


@contextmanager
def _open_parquet(location: Location) -> Iterator[pq.ParquetFile]:
    with location.open_file() as file:
        try:
            yield pq.ParquetFile(file, page_checksum_verification=True)
        except (OSError, pa.ArrowException) as error:
            raise ShotcallerError(
                f"{location} cannot be read ({summarize_error(error)}): run the job again, which checks its files."
            ) from None


def _read_parquet(location: Location, columns: list[str] | None = None) -> pa.Table:
    with _open_parquet(location) as file:
        return file.read(columns)


def _write_parquet(location: Location, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    buffer = pa.BufferOutputStream()
    with pq.ParquetWriter(buffer, schema, write_page_checksum=True) as writer:
        for table in tables:
            writer.write_table(table, ROW_GROUP_SIZE)
        # Page checksums cover neither the page headers nor the footer.
        writer.add_key_value_metadata({"checksum": CHECKSUM_PLACEHOLDER})
    location.write_bytes(embed_checksum(buffer.getvalue().to_pybytes()))
