"""Locations and jobs on an S3 server, and on a substitute for Google Cloud Storage."""

from collections import Counter
from datetime import timedelta
from urllib.parse import urlsplit

import pytest
from pyarrow import fs
from support import storage
from support.commands import read_outputs, run_command, run_job
from support.object_stores import GCS_BUCKET, ThrottlingHandler, run_gcs_server, run_server

from shotcaller import storage as storage_module
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.storage import Location


def use_filesystem(monkeypatch, filesystem):
    """Make every remote location use `filesystem`."""
    connect = storage_module._connect_filesystem
    monkeypatch.setattr(
        storage_module, "_connect_filesystem", lambda uri: filesystem if uri[:3] in ("s3:", "gs:") else connect(uri)
    )


@pytest.fixture
def gcs_bucket(monkeypatch):
    with run_gcs_server() as port:
        filesystem = fs.GcsFileSystem(
            anonymous=True,
            scheme="http",
            endpoint_override=f"127.0.0.1:{port}",
            retry_time_limit=timedelta(seconds=2),
        )
        use_filesystem(monkeypatch, filesystem)
        yield Location.parse(f"gs://{GCS_BUCKET}")


@pytest.fixture(params=["bucket", "gcs_bucket"])
def root(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy(s3_client):
    upstream_port = urlsplit(s3_client.meta.endpoint_url).port
    with run_server(ThrottlingHandler, upstream_port=upstream_port, methods=[], is_throttled=lambda _: False) as server:
        server.endpoint = f"127.0.0.1:{server.server_port}"
        yield server


@pytest.fixture
def disable_retry_delays(proxy, monkeypatch):
    """Connect through `proxy` without PyArrow's own retries, and shorten those of shotcaller."""
    filesystem = fs.S3FileSystem(
        scheme="http",
        endpoint_override=proxy.endpoint,
        allow_delayed_open=True,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
    )
    use_filesystem(monkeypatch, filesystem)
    monkeypatch.setattr(storage_module, "INITIAL_RETRY_DELAY_SECONDS", 0.001)


def test_file_operations(root):
    storage.check_file_operations(root)


def test_range_reads_equal_slices(root, monkeypatch):
    storage.check_range_reads(root, monkeypatch)


def test_shards_are_concatenated_in_numeric_order(root):
    storage.check_shard_order(root)


def test_a_glob_finds_the_files_of_directories_without_markers(root):

    for name in ("a", "b"):
        (root / f"data/{name}/pool.csv").write_bytes(f"input,output\n{name},x\n".encode())
    assert [example.input for example in read_pool(f"{root}/data/*/pool.csv", Settings(shots=0))] == ["a", "b"]


def test_a_job_on_google_cloud_storage_runs_and_resumes(gcs_bucket, job_flags):
    flags = job_flags | {"out": str(gcs_bucket / "out"), "index": str(gcs_bucket / "index")}
    expected, _ = run_job("select", **flags)
    for stage_name in ("results", "selections"):
        (gcs_bucket / f"out/{stage_name}").list_children(".parquet")[0].remove()
    results, summary = run_job("select", **flags)
    assert (results, summary["pool"]["encoded"]) == (expected, 0)
    assert not (gcs_bucket / "out/_claims").list_children()


def test_writing_an_object_takes_one_request(bucket, proxy):
    file = Location.parse(f"{bucket}/file?scheme=http&endpoint_override={proxy.endpoint}")
    file.write_bytes(b"content")
    assert proxy.methods == ["PUT"]
    assert (bucket / "file").read_bytes() == b"content"


def test_a_job_outlasts_the_throttling_of_every_type_of_request(bucket, proxy, disable_retry_delays, job_flags, capsys):
    request_counts = Counter()

    def is_throttled(method):
        request_counts[method] += 1
        return request_counts[method] % 7 == 1

    (bucket / "pool.csv").write_bytes(Location.parse(job_flags["pool"]).read_bytes())
    proxy.is_throttled = is_throttled
    flags = job_flags | {name: str(bucket / name) for name in ("out", "index")} | {"pool": str(bucket / "pool.csv")}
    assert run_command("select", **flags) == 0
    assert "Retrying for up to 180 s" in capsys.readouterr().err
    proxy.is_throttled = lambda _: False
    assert read_outputs(flags["out"])[0] == run_job("select", **job_flags)[0]


def test_throttling_beyond_the_timeout_reports_its_cause(bucket, proxy, disable_retry_delays, monkeypatch):
    monkeypatch.setattr(storage_module, "RETRY_TIMEOUT_SECONDS", 0.05)
    proxy.is_throttled = lambda _: True
    with pytest.raises(OSError, match="SLOW_DOWN"):
        (bucket / "file").write_bytes(b"content")
