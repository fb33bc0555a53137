"""Finds the damaged files of a stage before a job resumes it, and deletes them so that their rows are recomputed."""

import json
import logging
from contextlib import suppress
from itertools import compress

import pyarrow as pa
import pyarrow.parquet as pq

from shotcaller.errors import DamagedFileError
from shotcaller.execution.store import SCRATCH_STAGE_NAMES, StageStore
from shotcaller.hashing import verify_checksum
from shotcaller.iteration import map_in_threads
from shotcaller.storage import Location

PAID_RESULT_COLUMN = "whole_output"  # only the results of a server or of a user's generator have this column

logger = logging.getLogger(__name__)


def repair_manifest(store: StageStore, *, is_paid: bool = False) -> bool:
    """Reset `store` if its manifest is damaged, since the inputs of its rows are then unknown. Return whether it was.

    Raise `DamagedFileError` instead if it holds a generator's answers, or if `is_paid` and it holds any row.
    """
    if not store.has_damaged_manifest:
        return False
    if any(is_paid or _has_paid_results(file) for file in store.list_data_files()):
        raise DamagedFileError(
            f"{store.manifest_path} is damaged, so its answers cannot be matched to this job: restore it, or move "
            f"{store.directory} elsewhere to request them again."
        )
    logger.warning("%s is damaged: recomputing the rows in %s.", store.manifest_path, store.directory)
    store.reset_manifest()
    return True


def remove_damaged_files(store: StageStore, *, is_paid: bool = False) -> bool:
    """Delete the damaged data files of `store`, and return whether there were any.

    If `is_paid`, recomputing a row may cost money, so raise `DamagedFileError` instead.
    """
    if store.manifest.is_empty:
        return False
    _remove_damaged_scratch_stages(store)
    files = store.list_data_files()
    damaged_files = list(compress(files, map_in_threads(_is_damaged, files)))
    if damaged_files and is_paid:
        raise DamagedFileError(
            f"Stored answers of the generator are damaged in {', '.join(map(str, damaged_files))}: restore each file, "
            "or delete it to request its answers again."
        )
    for file in damaged_files:
        logger.warning("%s is damaged: deleting it, and recomputing its rows.", file)
        store.confirm_lease()
        file.remove()
    return bool(damaged_files)


def _remove_damaged_scratch_stages(store: StageStore) -> None:
    """Delete each scratch stage of `store` that has a damaged manifest or tensor file."""
    for name in SCRATCH_STAGE_NAMES:
        directory = store.directory / name
        files = [file for file in directory.list_children() if file.name.endswith((".json", ".safetensors"))]
        if damaged_file := next(filter(_is_damaged, files), None):
            logger.warning("%s is damaged: recomputing the rows in %s.", damaged_file, directory)
            store.confirm_lease()
            directory.remove()


def _is_damaged(file: Location) -> bool:
    content = file.read_bytes()  # an error here is one of the storage, and says nothing about the content
    is_intact = verify_checksum(content)
    if is_intact is not None:
        return not is_intact
    try:
        if file.name.endswith(".json"):
            json.loads(content)
        elif file.name.endswith(".parquet"):
            # An earlier release wrote only page checksums.
            parquet_file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
            table = parquet_file.read()
            table.validate(full=True)
            return len(table) != parquet_file.metadata.num_rows
    except OSError, ValueError, pa.ArrowException:
        return True
    return False


def _has_paid_results(file: Location) -> bool:
    content = file.read_bytes()
    with suppress(OSError, ValueError, pa.ArrowException):
        return PAID_RESULT_COLUMN in pq.read_schema(pa.BufferReader(content)).names
    return False
