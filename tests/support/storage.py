"""Checks that every kind of storage must pass. Unit tests run them on a disk and in memory, integration tests on S3."""

import io
import random

import numpy as np
import pytest
from support.files import EXAMPLES, HEADER, RECORDS, build_csv, build_parquet

from shotcaller import storage
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool, read_queries
from shotcaller.storage import Location


def check_file_operations(root):
    directory = root / "a directory"
    nested = directory / "nested"
    assert (directory.exists(), directory.list_children()) == (False, [])
    nested.create_directory()
    original = directory / "a.gz"
    original.write_bytes(b"old")
    original.write_bytes(b"new")
    (nested / "copy.gz").copy_from(original)
    (directory / "b.bin").upload_file(io.BytesIO(b"uploaded"))

    assert (directory.is_directory(), original.is_directory(), original.exists()) == (True, False, True)
    assert [child.name for child in directory.list_children()] == ["a.gz", "b.bin", "nested"]
    assert [child.read_bytes() for child in directory.list_children(".gz", recursive=True)] == [b"new", b"new"]
    with (directory / "b.bin").open_stream(4) as stream:
        assert stream.read() == b"uploaded"
    assert Location.parse(str(original)) == original
    assert not (original / "child").exists()

    for _ in range(2):
        original.remove()
        assert not original.exists()
    with pytest.raises(FileNotFoundError):
        original.read_bytes()
    directory.remove()
    assert not (nested / "copy.gz").exists()


def check_range_reads(root, monkeypatch):
    content = random.Random(0).randbytes(5000)
    generator = np.random.default_rng(0)
    file = root / "file.gz"
    file.write_bytes(content)
    for max_gap, max_read in [(0, 10**6), (200, 10**6), (10**6, 700)]:
        monkeypatch.setattr(storage, "MAX_GAP_BYTES", {"local": max_gap, "remote": max_gap})
        monkeypatch.setattr(storage, "MAX_READ_BYTES", max_read)
        boundaries = np.sort(generator.choice(5001, 41, replace=False))
        is_requested = generator.random(40) < 0.6
        starts = boundaries[:-1][is_requested]
        ends = boundaries[1:][is_requested]
        expected = b"".join(content[start:end] for start, end in zip(starts, ends, strict=True))
        read_at = file.open_file().read_at  # the method alone must keep the file open
        assert storage.read_ranges(read_at, starts, ends, is_remote=file.is_remote) == expected


def check_shard_order(root):
    directory = root / "pool[1]"
    (directory / "more").create_directory()
    (directory / "a-9.csv").write_bytes(build_csv([HEADER, *EXAMPLES[:2]]))
    (directory / "a-10.csv").write_bytes(build_csv([HEADER[::-1], EXAMPLES[2][::-1]], delimiter=";"))
    (directory / "a-11.csv").write_bytes(b"")
    (directory / "more/b.parquet").write_bytes(build_parquet(RECORDS[3:]))
    for ignored_name in ("README.txt", "_SUCCESS", "._a-9.csv", "~$a.xlsx", "notes.md"):
        (directory / ignored_name).write_bytes(b"not data")
    for pattern, row_count in [("", 5), ("/**/*", 5), ("/*.csv", 3), ("/a-[0-9].csv", 2)]:
        pool = read_pool(f"{directory}{pattern}", Settings(shots=0))
        assert [(example.id, example.demonstration) for example in pool] == list(enumerate(EXAMPLES[:row_count]))
    assert len(read_queries(str(directory), Settings(limit=3), is_graded=True)) == 3
