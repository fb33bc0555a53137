"""The command line, on a real Ray."""

import ipaddress
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from support import data, models
from support.commands import SHOTCALLER, build_arguments, read_outputs, run_job
from support.components import write_components

from shotcaller.actors.home import REAL_HOME_VARIABLE
from shotcaller.jobs.ray_executor.session import start_ray_session

SAMPLE_FLAGS = {
    "pool": "sample:tickets-pool.csv",
    "queries": "sample:tickets-queries.csv",
    "input": "ticket",
    "output": "queue",
}
PROGRESS_BAR_PATTERN = r"(encode grads|select|generate) *: +\d+%\|[^|]+\| \d+/\d+ \[[\d:<?]+(, first batch)?\] *"

requires_vllm = pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")


def watch_descendants(process):
    """Wait for `process`, and return its descendants, their listening addresses, and the HOME of Ray's GCS server."""
    descendants = set()
    addresses = set()
    home_directories = set()
    while process.poll() is None:
        with suppress(psutil.Error):
            descendants.update(process.children(recursive=True))
        for descendant in descendants:
            with suppress(psutil.Error):
                for connection in descendant.net_connections():
                    if connection.status == psutil.CONN_LISTEN:
                        addresses.add(connection.laddr.ip.removeprefix("::ffff:"))
                if descendant.name() == "gcs_server":
                    home_directories.add(descendant.environ()["HOME"])
        time.sleep(1)
    return descendants, addresses, home_directories


def test_a_job_on_a_real_model_is_correct_quiet_and_confined_to_loopback(tmp_path):
    flags = {**SAMPLE_FLAGS, "executor": "ray", "limit": 6, "out": tmp_path / "out", "index": tmp_path / "index"}
    # Every task takes longer than this timeout, which must not end a healthy job.
    environment = os.environ | {"RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S": "1"}
    log_path = tmp_path / "log"
    with log_path.open("w") as log:
        process = psutil.Popen([SHOTCALLER, *build_arguments("run", **flags)], stdout=log, stderr=log, env=environment)
        descendants, addresses, home_directories = watch_descendants(process)
    lines = [line for line in log_path.read_text().splitlines() if line]
    assert process.returncode == 0, lines
    row_names = [line[:16].strip() for line in lines if not re.fullmatch(PROGRESS_BAR_PATTERN, line)]
    assert row_names == ["exact match", "failed", "cut off", "demonstrations", "pool", "time", "results"], lines
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
    assert len(home_directories - {os.environ["HOME"]}) == 1
    _, survivors = psutil.wait_procs(descendants, timeout=20)
    assert not [survivor for survivor in survivors if survivor.status() != psutil.STATUS_ZOMBIE]

    results, summary = read_outputs(flags["out"])
    model, tokenizer = models.load_reference_model(models.SMOL)
    for row in results:
        token_ids = models.generate_reference_tokens(model, tokenizer.encode(row["prompt"]), row["output_tokens"])
        assert row["output"] == tokenizer.decode(token_ids).split("\n")[0]
        assert row["correct"] == (row["output"].strip() == row["gold"])
    assert summary["exact_match"] == sum(row["correct"] for row in results) / 6 > 0
    assert summary["distinct_demonstrations"] == len({demo_id for row in results for demo_id in row["demo_ids"]})
    assert set(summary["seconds"]) == {"encode", "select", "generate"}
    assert summary["executor"] == "ray"


def test_a_job_configures_a_private_ray(monkeypatch, tmp_path):
    """Checks the environment that Ray would start in, without starting it."""

    def check_environment(address, **options):
        home_directory = Path(os.environ["HOME"])
        assert home_directory != tmp_path
        assert (home_directory / "ray_bootstrap_config.yaml").exists()
        assert os.environ[REAL_HOME_VARIABLE] == str(tmp_path)
        assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
        raise InterruptedError

    monkeypatch.setattr("ray.init", check_environment)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_USAGE_STATS_ENABLED"):
        monkeypatch.delenv(name)
    with pytest.raises(InterruptedError), start_ray_session():
        pass
    assert os.environ["HOME"] == str(tmp_path)
    assert list(tmp_path.iterdir()) == []
    # Ray reads some of those variables when it is imported, so the job must not have imported it yet.
    script = "import sys, shotcaller.jobs.job, shotcaller.jobs.ray_executor.executor; sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_two_workers_with_component_files_give_the_local_results(job_flags, tmp_path):
    _, component_flags = write_components(tmp_path)
    invalid_queries = data.convert_pairs(("word " * 600, "red"), ("no gold", ""))
    data.write_csv(tmp_path / "queries.csv", [*data.make_records(3, seed=1), *invalid_queries])
    flags = job_flags | component_flags | {"order": "first", "batch_size": 1}
    ray_results, ray_summary = run_job("compare", **flags, workers=2)
    local_flags = flags | {"out": tmp_path / "local", "index": tmp_path / "local-index"}
    local_results, local_summary = run_job("compare", **local_flags)
    assert (ray_summary["executor"], local_summary["executor"]) == ("ray", "local")
    assert ray_summary["stages"]["select"]["workers"] == 2
    assert ray_summary["failed"] == 2
    for column in ("id", "method", "demo_ids", "prompt", "token_ids", "output", "gold", "correct", "error"):
        assert [row[column] for row in ray_results] == [row[column] for row in local_results], column


@requires_vllm
def test_a_thinking_run_on_vllm(job_flags, reasoning_model_path, tmp_path):
    data.write_csv(tmp_path / "queries.csv", data.convert_pairs(("6 x 7", "<think>so</think> 42"), ("1 + 1", "2")))
    flags = job_flags | {"model": reasoning_model_path, "engine": "vllm"}
    results, summary = run_job("run", **flags, shots=0, thinking=True, stop="\\n")
    assert [(row["output"], row["answer"]) for row in results] == [("<think>\n well</think>\n\n42", "42")] * 2
    assert (summary["exact_match"], summary["cut_off"]) == (0.5, 0)


@requires_vllm
@pytest.mark.parametrize("flags", [{"order": "first"}, {"chat": True, "stop": "zzz", "max_new_tokens": 24}], ids=str)
def test_vllm_equals_transformers_in_float32(tmp_path, flags):
    outputs = {}
    for engine in ("transformers", "vllm"):
        results, _ = run_job(
            "run", **SAMPLE_FLAGS, **flags, select="bm25", dtype="float32", engine=engine, out=tmp_path / engine
        )
        outputs[engine] = [(row["token_ids"], row["output"], row["finish"]) for row in results]
    assert outputs["vllm"] == outputs["transformers"]
