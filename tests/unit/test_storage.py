"""Locations on a disk and in memory."""

import pytest
from support import storage

from shotcaller import ShotcallerError
from shotcaller.storage import Location


@pytest.fixture(params=["disk", "memory"])
def root(request, tmp_path):
    return Location.parse(tmp_path) if request.param == "disk" else Location.create_in_memory()


def test_file_operations(root):
    storage.check_file_operations(root)


def test_range_reads_equal_slices(root, monkeypatch):
    storage.check_range_reads(root, monkeypatch)


def test_shards_are_concatenated_in_numeric_order(root):
    storage.check_shard_order(root)


def test_in_memory_directories_are_separate_and_removable():
    first = Location.create_in_memory()
    second = Location.create_in_memory()
    (first / "file").write_bytes(b"content")
    assert (first.is_in_memory, first.is_remote, first.is_on_disk) == (True, False, False)
    assert (second.is_directory(), second.list_children()) == (True, [])
    first.remove()
    assert not first.exists()


def test_a_user_cannot_name_an_in_memory_directory():
    with pytest.raises(ShotcallerError, match="memory:// is not a storage scheme"):
        Location.parse("memory://results")
