"""The manifest and the partition files of a stage."""

from functools import partial
from pathlib import Path

import pyarrow as pa
import pytest

from shotcaller.errors import ShotcallerError
from shotcaller.execution.lease import acquire_lease
from shotcaller.execution.repair import remove_damaged_files
from shotcaller.execution.store import StageStore
from shotcaller.storage import Location


@pytest.fixture
def store(tmp_path):
    with acquire_lease(Location.parse(tmp_path)) as lease:
        yield StageStore(lease.target / "stage", lease)


def build_table(*indices):
    return pa.table({"row": pa.array(indices, pa.int64())})


def test_a_damaged_partition_is_named_and_is_pending_once_deleted(store):
    store.begin(row_count=2, partition_size=2)
    store.finalize_partition(range(2), [build_table(0, 1)])
    store.finish()
    path = store.get_partition_path(range(2))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ShotcallerError, match=f"{path.name} cannot be read"):
        store.read_rows([0])
    path.remove()
    assert not store.is_finished
    assert store.find_pending_partitions() == [range(2)]


def test_damage_anywhere_in_a_partition_is_found(store):
    store.begin(row_count=2, partition_size=2)
    store.finalize_partition(range(2), [build_table(0, 1)])
    assert not remove_damaged_files(store)
    path = Path(store.get_partition_path(range(2)).path)
    content = path.read_bytes()
    for offset in range(0, len(content), 3):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        # Only damage to the name of the checksum goes unnoticed, and it changes no row.
        assert remove_damaged_files(store) or offset - content.index(b"shotcaller-crc32:") in range(17)


def test_inputs_may_change_until_a_row_is_stored(store):
    store.update_manifest(inputs={"seed": 0})
    store.begin(row_count=2, partition_size=2)
    store.validate_inputs({"seed": 1})
    store.commit_table(range(2), build_table(0))
    with pytest.raises(ShotcallerError, match=r"differs in seed \(it has 0\)"):
        store.validate_inputs({"seed": 1})


def test_a_store_removes_only_the_files_that_it_wrote(store):
    foreign_names = ["_notes.txt", ".gitignore", "annotated.parquet"]
    store.begin(row_count=2, partition_size=2)
    for name in foreign_names:
        (store.directory / name).write_bytes(b"a user's file")
    store.finalize_partition(range(2), [build_table(0, 1)])
    store.finish()
    store.clear()
    assert {child.name for child in store.directory.list_children()} == {*foreign_names, "_stage.json"}


def test_a_job_that_lost_its_lease_changes_nothing(store):
    store.begin(row_count=2, partition_size=1)
    store.finalize_partition(range(1), [build_table(0)])
    store.lease.remove()
    partition = range(1, 2)
    changes = [
        store.clear,
        store.finish,
        partial(store.commit_table, partition, build_table(1)),
        partial(store.finalize_partition, partition, [build_table(1)]),
    ]
    for change in changes:
        with pytest.raises(ShotcallerError, match="is gone"):
            change()
    assert store.find_pending_partitions() == [partition]
    assert store.read_journal(partition) == []
    assert not store.manifest.is_finished
