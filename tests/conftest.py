import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

# Before Ray or vLLM is imported: stay on loopback, report nothing, and keep out of the real home directory.
TEMPORARY_HOME = Path(tempfile.mkdtemp(dir="/tmp"))
(TEMPORARY_HOME / "ray_bootstrap_config.yaml").write_text("{}")
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
for name in ("RAY_ADDRESS", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "OPENAI_API_KEY", "SHOTCALLER_TOKEN"):
    os.environ.pop(name, None)
os.environ.update(
    HOME=str(TEMPORARY_HOME),
    XDG_CACHE_HOME=str(TEMPORARY_HOME / "cache"),
    RAY_TMPDIR=str(TEMPORARY_HOME),
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_LOOPBACK_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    NUMBA_DISABLE_JIT="1",  # compiling UMAP takes longer than all that the tests give it to do
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    LITELLM_LOCAL_MODEL_COST_MAP="True",
    OPENAI_BASE_URL="http://127.0.0.1:1",
    AWS_ENDPOINT_URL="http://127.0.0.1:1",  # until a test starts its own S3 server
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    CUDA_VISIBLE_DEVICES=os.environ.get("SHOTCALLER_TEST_GPU", ""),
)

import pytest  # noqa: E402
from support import data  # noqa: E402


def pytest_unconfigure():
    shutil.rmtree(TEMPORARY_HOME, ignore_errors=True)


@pytest.fixture(scope="session")
def tiny_model_path(tmp_path_factory):
    """The directory of a small random Llama with SmolLM2's tokenizer."""
    from support import models

    return models.save_model(models.build_random_model("llama", vocab_size=49152), tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reasoning_model_path(tmp_path_factory):
    """The directory of a model that answers 42 after reasoning that contains a newline, and then continues."""
    from support import models

    pieces = ["@", "<think>", "\n", " well", "</think>", "\n\n", "4", "2", "\n ", " more", "<|im_end|>"]
    return models.save_scripted_model(pieces, tmp_path_factory.mktemp("reasoning"), models.THINKING_TEMPLATE)


@pytest.fixture
def job_flags(tmp_path, tiny_model_path):
    """The flags of a job with 12 pool rows and 7 queries."""
    return {
        "pool": data.write_csv(tmp_path / "pool.csv", data.make_records(12)),
        "queries": data.write_csv(tmp_path / "queries.csv", data.make_records(7, seed=1)),
        "out": tmp_path / "out",
        "index": tmp_path / "index",
        "model": tiny_model_path,
    }


@pytest.fixture(scope="session")
def s3_client():
    """A client of moto's S3 server, which runs on loopback."""
    import boto3

    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert server.poll() is None
                time.sleep(0.1)
            os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
            yield boto3.client("s3")
        finally:
            server.kill()


@pytest.fixture
def bucket(s3_client):
    from shotcaller.storage import Location

    name = uuid.uuid4().hex
    s3_client.create_bucket(Bucket=name)
    return Location.parse(f"s3://{name}")


@pytest.fixture
def forbid_model_loading(monkeypatch):
    """Fail the test if weights are loaded or Ray is started."""
    monkeypatch.setattr(
        "shotcaller.engine.checkpoint.Checkpoint.load_model", lambda self: pytest.fail("weights were loaded")
    )
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
