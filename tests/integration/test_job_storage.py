"""What a job stores, on a disk and on an S3 server, and how it fails when storage does."""

import json
import resource
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import data
from support.files import COMPRESSORS, EXAMPLES, FILES, list_demonstrations

from shotcaller import Selector, ShotcallerError
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.execution.lease import DirectoryLease, acquire_lease
from shotcaller.execution.store import StageStore
from shotcaller.storage import Location

EXIT_WHILE_HOLDING_LEASE = """
import os, sys
from shotcaller.execution.lease import acquire_lease
from shotcaller.storage import Location
with acquire_lease(Location(sys.argv[1])):
    os._exit(0)
"""


@pytest.fixture(params=["disk", "s3"])
def directory(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket") / "a directory"
    return Location.parse(tmp_path)


@contextmanager
def limit_file_size(max_bytes):
    """Imitate a full disk: the kernel fails any write that would make a file larger than `max_bytes`."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def build_table(*indices):
    return pa.table({"row": pa.array(indices, pa.int64())})


@pytest.mark.parametrize(
    ("file_format", "compression"), [("csv", ""), ("tsv", ".gz"), ("parquet", ""), ("json", ".zst")]
)
def test_a_pool_is_read_from_s3(bucket, file_format, compression):
    file = bucket / f"pool.{file_format}{compression}"
    file.write_bytes(COMPRESSORS[compression](FILES[file_format]))
    assert list_demonstrations(read_pool(str(file), Settings())) == EXAMPLES


def test_an_index_in_s3_gives_the_same_selections(tiny_model_path, bucket):
    pool = data.make_records(20)
    queries = data.make_inputs(5)
    remote_index = str(bucket / "index")
    Selector(pool[:15], model=tiny_model_path, index=remote_index)
    actual = Selector(pool[3:], model=tiny_model_path, index=remote_index).select(queries)
    expected = Selector(pool[3:], model=tiny_model_path).select(queries)
    assert [selection.demo_ids for selection in actual] == [selection.demo_ids for selection in expected]


@pytest.mark.parametrize(
    ("uri", "message"), [("s3://key:secret@bucket/x", "in the environment"), ("ftp://host/x", "not a storage")]
)
def test_an_invalid_uri_is_rejected_without_being_quoted(uri, message):
    with pytest.raises(ShotcallerError, match=message) as error_info:
        Location.parse(uri)
    assert "secret" not in str(error_info.value)


def test_a_missing_bucket_is_named(bucket):
    missing_directory = Location.parse("s3://absent/out")
    with pytest.raises(ShotcallerError, match="absent/out cannot be written"), acquire_lease(missing_directory):
        pass


def test_a_full_disk_leaves_the_old_file_and_no_other(tmp_path):
    file = Location.parse(tmp_path / "file")
    file.write_bytes(b"old")
    with limit_file_size(100), pytest.raises(OSError):
        file.write_bytes(bytes(1000))
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("file", b"old")]


def test_a_full_disk_leaves_an_index_that_the_next_attempt_completes(tiny_model_path, tmp_path):
    pool = data.make_records(30)
    queries = data.make_inputs(5)
    with limit_file_size(8000), pytest.raises(ShotcallerError, match="cannot be written"):
        Selector(pool, model=tiny_model_path, index=tmp_path / "index")
    resumed = Selector(pool, model=tiny_model_path, index=tmp_path / "index").select(queries)
    assert resumed == Selector(pool, model=tiny_model_path, index=tmp_path / "clean").select(queries)


def test_a_full_temporary_directory_is_named():
    with limit_file_size(100), pytest.raises(OSError, match="TMPDIR"):
        read_pool(data.make_records(30), Settings())


def test_rows_that_were_committed_twice_are_stored_once_and_in_order(directory):
    with acquire_lease(directory) as lease:
        store = StageStore(directory / "stage", lease)
        store.begin(row_count=7, partition_size=4)
        first, second = store.partitions
        # Under a bound, a query has several records.
        for indices in [(2, 2), (0,), (0, 2, 2, 3)]:
            store.commit_table(first, build_table(*indices))

        resumed = StageStore(directory / "stage", lease)
        resumed.begin(row_count=7, partition_size=2)
        assert resumed.find_pending_partitions() == [first, second]
        resumed.finalize_partition(second, [build_table(6, 4, 5)])
        resumed.finalize_partition(first, [*resumed.read_journal(first), build_table(1)])
        resumed.finish()
    stored = pq.read_table(store.directory.path, filesystem=directory.filesystem)
    assert stored["row"].to_pylist() == [0, 1, 2, 2, 3, 4, 5, 6]
    assert resumed.read_rows([2, 3, 5])["row"].to_pylist() == [2, 2, 3, 5]
    assert len(store.directory.list_children()) == 3


def test_exactly_one_of_several_simultaneous_jobs_acquires_the_lease(directory):
    errors = []

    def contend_for_lease(_):
        try:
            with acquire_lease(directory):
                deadline = time.monotonic() + 30
                while len(errors) < 3 and time.monotonic() < deadline:
                    time.sleep(0.1)
                return "acquired"
        except ShotcallerError as error:
            errors.append(error)
            return str(error).split(" is ")[0]

    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(contend_for_lease, range(4))) == ["Another job"] * 3 + ["acquired"]


def test_the_lease_of_a_killed_job_is_taken_without_waiting(tmp_path, monkeypatch):
    subprocess.run([sys.executable, "-c", EXIT_WHILE_HOLDING_LEASE, tmp_path], check=True)
    (abandoned_lease,) = (tmp_path / "_claims").iterdir()
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("the job waited"))
    with acquire_lease(Location.parse(tmp_path)) as lease:
        assert not abandoned_lease.exists()
        assert lease.follows_crash


def test_a_remote_lease_without_a_heartbeat_is_taken_and_its_holder_is_fenced_off(directory, monkeypatch):
    monkeypatch.setattr("shotcaller.execution.lease.HEARTBEAT_TIMEOUT_SECONDS", 0.5)
    stalled = DirectoryLease(directory / "_claims" / ("0" * 32))
    stalled.directory.create_directory()
    stalled.owner_file.write_bytes(json.dumps({"host": "another machine", "pid": 1}).encode())
    stalled.confirm()
    with acquire_lease(directory), pytest.raises(ShotcallerError, match="another job took"):
        stalled.confirm()
