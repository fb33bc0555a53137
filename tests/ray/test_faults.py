"""SIGKILL of an actor, a node and the driver in every stage, compared with an uninterrupted local run."""

import os
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import clusters, data
from support.commands import SHOTCALLER, build_arguments, read_outputs, run_command, run_job
from support.faults import IMPORT_PATH_ENVIRONMENT, FaultInjector

from shotcaller import Selector
from shotcaller.jobs.ray_executor.session import start_ray_session
from shotcaller.storage import Location

POOL_SIZE = 24
QUERY_COUNT = 20
ROW_COUNTS = {"encode": POOL_SIZE, "select": QUERY_COUNT, "generate": QUERY_COUNT}
PAUSE_INDEX = 10  # with 2 rows per batch, this follows complete partitions and part of another
WORKER_NODE = {"num_cpus": 1}


@pytest.fixture(scope="module")
def input_flags(tiny_model_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    return {
        "pool": data.write_csv(directory / "pool.csv", data.make_records(POOL_SIZE)),
        "queries": data.write_csv(directory / "queries.csv", data.make_records(QUERY_COUNT, seed=1)),
        "model": tiny_model_path,
        "order": "first",
        "batch_size": 2,
    }


@pytest.fixture(scope="module")
def expected_results(input_flags, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")
    results, _ = run_job("run", **input_flags, executor="local", out=directory / "out", index=directory / "index")
    assert [row["id"] for row in results] == list(range(QUERY_COUNT))
    return results


@pytest.fixture
def flags(input_flags, tmp_path):
    return input_flags | {"executor": "ray", "out": tmp_path / "out", "index": tmp_path / "index"}


@pytest.fixture
def injector(tmp_path):
    injector = FaultInjector(tmp_path)
    with injector.serve_workers():
        yield injector


def run_with_faults(injector, flags, stage_names, kill_worker):
    """Run a job in this process, and call `kill_worker(process_id, node_id)` once in each of `stage_names`."""
    injector.pause_at_row(stage_names, PAUSE_INDEX)
    job_ended = threading.Event()

    def kill_paused_workers():
        for _ in stage_names:
            kill_worker(*injector.wait_for_paused_worker(lambda: not job_ended.is_set()))

    with injector.patch_executors(), ThreadPoolExecutor(1) as thread:
        killing = thread.submit(kill_paused_workers)
        try:
            outputs = run_job("run", **flags)
        finally:
            job_ended.set()
    killing.result()
    return outputs


def assert_no_row_was_recomputed(injector, row_counts):
    assert {stage_name: injector.count_computed_rows(stage_name) for stage_name in row_counts} == row_counts


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


class TestActorCrashes:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def ray_session(cls):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("PYTHONPATH", IMPORT_PATH_ENVIRONMENT["PYTHONPATH"])
            monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1}')  # actors with one thread do not import PyTorch
            with start_ray_session():
                yield

    def test_an_actor_is_killed_in_each_stage_of_a_sharded_job(self, injector, flags, expected_results):
        row_counts = ROW_COUNTS | {"aim": QUERY_COUNT, "search": 3 * QUERY_COUNT}
        flags["index_memory"] = 8 * 4 * 66 / 2**30  # 8 of the 24 rows
        results, summary = run_with_faults(
            injector, flags, row_counts, lambda process_id, _: os.kill(process_id, signal.SIGKILL)
        )
        assert results == [row | {"scores": pytest.approx(row["scores"], rel=1e-5)} for row in expected_results]
        assert {name: stats["restarts"] for name, stats in summary["stages"].items()} == dict.fromkeys(row_counts, 1)
        assert_no_row_was_recomputed(injector, row_counts)

    def test_a_row_that_kills_its_worker_becomes_an_error_row(self, injector, flags):
        # This leaves an index of all other pool rows, as an earlier run would.
        Selector(data.make_records(POOL_SIZE)[1:], model=flags["model"], index=flags["index"])
        for stage_name, index in {"encode": 0, "select": 0, "generate": 1}.items():
            injector.crash_at_row(stage_name, index)
        with injector.patch_executors():
            results, summary = run_job("run", **flags | {"limit": 3, "batch_size": 1})
        assert ["its worker died on it" in (row["error"] or "") for row in results] == [True, True, False]
        assert summary["failed"] == 2
        assert results[1]["correct"] is False
        assert results[1]["prompt"] is not None
        (skipped_row,) = summary["pool"]["skipped_rows"]
        assert (skipped_row["id"], summary["pool"]["rows"]) == (0, POOL_SIZE - 1)
        assert "its worker died on it" in skipped_row["error"]


def test_a_node_is_killed_in_each_stage(injector, flags, expected_results, monkeypatch):
    with clusters.start_cluster([{"num_cpus": 0}, WORKER_NODE], environment=IMPORT_PATH_ENVIRONMENT) as cluster:

        def replace_node(_, node_id):
            cluster.kill_node(node_id)
            cluster.add_node(WORKER_NODE)

        cluster.configure_driver(monkeypatch)
        results, _ = run_with_faults(injector, flags, ROW_COUNTS, replace_node)
    assert results == expected_results
    assert_no_row_was_recomputed(injector, ROW_COUNTS)


def test_the_driver_is_killed_in_each_stage_with_every_file_in_s3(injector, flags, expected_results, bucket):
    flags |= {"out": bucket / "out", "index": bucket / "index"}
    for name in ("pool", "queries"):
        remote_file = bucket / f"{name}.csv"
        remote_file.write_bytes(Location.parse(flags[name]).read_bytes())
        flags[name] = remote_file
    injector.pause_at_row(ROW_COUNTS, PAUSE_INDEX)
    for _ in ROW_COUNTS:
        with injector.start_driver(build_arguments("run", **flags)) as driver:
            process_id, _ = injector.wait_for_paused_worker(lambda driver=driver: driver.poll() is None)
            worker = psutil.Process(process_id)
            ray_processes = psutil.Process(driver.pid).children(recursive=True)
            driver.kill()
        try:
            assert not (bucket / "out" / "summary.json").exists()
            clusters.assert_process_exits(worker)
        finally:
            clusters.kill_processes(ray_processes)  # Ray's agents would take a minute to exit
    with injector.patch_executors():
        assert run_command("run", **flags | {"executor": "local"}) == 0
    assert read_outputs(str(bucket / "out"))[0] == expected_results
    assert_no_row_was_recomputed(injector, ROW_COUNTS)
    assert not (bucket / "out" / "_claims").list_children()


def test_a_terminated_run_keeps_its_settings_and_select_leaves_its_work(injector, flags, capsys):
    flags |= {"select": "bm25", "order": "ranked"}
    output_directory = flags["out"]
    injector.pause_at_row(["generate"], PAUSE_INDEX)
    with injector.start_driver(build_arguments("run", **flags)) as driver:
        injector.wait_for_paused_worker(lambda: driver.poll() is None)
        while '"finished": true' not in (output_directory / "selections" / "_stage.json").read_text():
            assert driver.poll() is None
            time.sleep(0.1)
        assert run_command("run", **flags) == 2
        assert "Another job" in capsys.readouterr().err
    assert driver.returncode == 130
    assert not list((output_directory / "_claims").iterdir())

    stored_files = read_files(output_directory)
    assert run_command("run", **flags, temperature=1) == 2
    assert "differs in temperature" in capsys.readouterr().err
    assert run_command("select", **flags) == 0
    assert capsys.readouterr().out.endswith("selections\n")
    assert read_files(output_directory) == stored_files


def test_ctrl_c_ends_a_job_without_a_traceback(flags):
    command = [SHOTCALLER, *build_arguments("run", **flags)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as driver:
        assert driver.stderr.readline() == "\n"
        assert driver.stderr.read(6) == "encode"
        os.killpg(driver.pid, signal.SIGINT)  # as a terminal does
        error_output = driver.stderr.read()
    assert driver.returncode == 130, error_output
    assert "Traceback" not in error_output
    assert error_output.endswith("shotcaller: Interrupted; the same command resumes the job.\n")
    assert not list(flags["out"].glob("_claims/*/owner.json"))


def test_a_private_ray_is_silent_about_crashes_and_leaves_no_hung_worker(capfd):
    with start_ray_session():
        import ray

        with pytest.raises(ray.exceptions.WorkerCrashedError):
            ray.get(ray.remote(max_retries=0)(lambda: os._exit(1)).remote())
        worker = psutil.Process(ray.get(ray.remote(lambda: os.getpid()).remote()))
        worker.suspend()
    clusters.assert_process_exits(worker)
    assert "raylet" not in "".join(capfd.readouterr())
