"""The Ray executor on one shared private Ray, with workers that load no model."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from support.faults import IMPORT_PATH_ENVIRONMENT
from support.workers import build_stage, kill_own_process, read_records, wait_for_file

from shotcaller.config.settings import Settings
from shotcaller.engine.hardware import Hardware
from shotcaller.errors import ConfigError, ShotcallerError, format_option, use_flag_names
from shotcaller.execution.lease import acquire_lease
from shotcaller.execution.local import LocalExecutor
from shotcaller.execution.store import RunStore
from shotcaller.jobs.ray_executor.executor import RayExecutor
from shotcaller.jobs.ray_executor.session import is_ray_initialized, start_ray_session
from shotcaller.resources import WorkerRequirements
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location


@pytest.fixture(scope="module")
def executor():
    """An executor in a session that it did not start. Ray is told that it has GPUs, but nothing runs on one."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1, "GPU": 4}')
        monkeypatch.setenv("PYTHONPATH", IMPORT_PATH_ENVIRONMENT["PYTHONPATH"])
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        with start_ray_session():
            with RayExecutor(Settings(), ModelRuntime()) as executor:
                executor.hardware = Hardware("cuda", 2**34)
                yield executor
            assert is_ray_initialized()
    assert not is_ray_initialized()


@pytest.fixture
def run_store(tmp_path):
    directory = Location.parse(tmp_path)
    with acquire_lease(directory) as lease:
        yield RunStore(directory, lease)


def test_a_pool_of_actors_keeps_row_order_and_isolates_an_exception(executor, run_store, tmp_path):
    last_row_file = tmp_path / "last-row"
    actions = {
        0: partial(wait_for_file, last_row_file),  # so the other actor processes the other rows first
        2: RuntimeError("CUDA error: an illegal memory access"),
        3: last_row_file.touch,
    }
    stage = build_stage(run_store, "select", 4, actions, requirements=WorkerRequirements(gpus=2))
    (stats,) = executor.run_stages([stage])
    records = read_records(stage)
    assert [record["row"] for record in records] == [0, 1, 2, 3]
    assert "illegal memory access" in records.pop(2)["error"]
    assert {record["error"] for record in records} == {None}
    assert {record["gpus"] for record in records} == {"0,1", "2,3"}
    assert {record["home"] for record in records} == {os.environ["HOME"]}
    assert (stats["workers"], stats["restarts"]) == (2, 3)


def test_an_error_in_a_pool_of_actors_reaches_the_caller(executor, run_store):
    actions = {0: ShotcallerError("Raised by the worker.")}
    stage = build_stage(run_store, "select", 2, actions, requirements=WorkerRequirements(gpus=2))
    with pytest.raises(ShotcallerError, match=r"^Raised by the worker\.$"):
        executor.run_stages([stage])


def test_an_error_while_polling_cancels_a_pool_of_actors(executor, run_store, tmp_path, monkeypatch):
    def fail_polling(tracker):
        raise ShotcallerError("Raised by the driver.")

    monkeypatch.setattr("shotcaller.jobs.ray_executor.progress.ProgressTracker.update_progress", fail_polling)
    actions = {0: partial(wait_for_file, tmp_path / "absent")}
    stage = build_stage(run_store, "select", 2, actions, requirements=WorkerRequirements(gpus=2))
    with pytest.raises(ShotcallerError, match=r"^Raised by the driver\.$"):
        executor.run_stages([stage])


def test_one_actor_runs_consecutive_stages_from_any_thread(executor, run_store):
    finished_names = []

    def build_reporting_stage(name, **fields):
        return build_stage(run_store, name, 2, on_finished=lambda _: finished_names.append(name), **fields)

    stages = [
        build_reporting_stage("select"),
        build_reporting_stage("generate"),
        build_reporting_stage("vllm", releases_models=True),
        build_reporting_stage("grade", requirements=None),
    ]
    with ThreadPoolExecutor(1) as thread:
        all_stats = thread.submit(executor.run_stages, stages).result()
    select, generate, vllm, grade = (read_records(stage)[0] for stage in stages)
    assert (select["process_id"], select["runtime_id"]) == (generate["process_id"], generate["runtime_id"])
    assert vllm["process_id"] not in (generate["process_id"], os.getpid())
    assert grade["process_id"] == os.getpid()
    assert finished_names == [stage.name for stage in stages]
    assert [stats["rows"] for stats in all_stats] == [2] * 4
    assert [list(stats) for stats in executor.run_stages(stages[:2])] == [["seconds"]] * 2


def test_a_failure_to_load_names_flags_and_finishes_the_earlier_stage(executor, run_store):
    def reject_shots(runtime):
        raise ConfigError("shots", f"conflicts with {format_option('context')}")

    reported_stats = []
    stages = [
        build_stage(run_store, "select", 1, on_finished=reported_stats.append),
        build_stage(run_store, "generate", 1, create_worker=reject_shots),
    ]
    with use_flag_names(), pytest.raises(ConfigError, match=r"^--shots conflicts with --context\.$"):
        executor.run_stages(stages)
    assert [stats["rows"] for stats in reported_stats] == [1]


def test_a_row_that_kills_its_process_is_isolated(executor, run_store):
    stage = build_stage(run_store, "select", 2, {0: kill_own_process})
    executor.run_stages([stage])
    errors = [record["error"] for record in read_records(stage)]
    assert errors == ["its worker died on it again and again, most likely for lack of memory", None]


def test_each_executor_resumes_the_other_with_the_same_batches_and_files(executor, run_store):
    local_executor = LocalExecutor(ModelRuntime())
    build_numbered_stage = partial(build_stage, run_store, row_count=24, max_batch_size=3)

    def describe_output(stage):
        directory = Path(stage.store.directory.path)
        file_names = sorted(path.name for path in directory.rglob("*"))
        manifest = json.loads((directory / "_stage.json").read_text())
        return file_names, manifest, [record["batch"] for record in read_records(stage)]

    reference_stage = build_numbered_stage("reference")
    (reference_stats,) = local_executor.run_stages([reference_stage])
    for name, first, second in [("to-local", executor, local_executor), ("to-ray", local_executor, executor)]:
        with pytest.raises(OSError, match="No space"):
            first.run_stages([build_numbered_stage(name, actions={9: OSError("No space left on device")})])
        stage = build_numbered_stage(name)
        (stats,) = second.run_stages([stage])
        assert stats["rows"] == 24 - 9
        assert list(stats) == list(reference_stats)
        assert describe_output(stage) == describe_output(reference_stage)
