"""The local executor, and with it the partition loop that all executors share."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pytest
from support.workers import build_stage, read_records

from shotcaller.errors import ShotcallerError
from shotcaller.execution.lease import acquire_lease
from shotcaller.execution.local import LocalExecutor
from shotcaller.execution.manifest import StageManifest
from shotcaller.execution.scheduler import WorkerCrashError
from shotcaller.execution.stage import Worker
from shotcaller.execution.store import RunStore
from shotcaller.runtime import ModelRuntime
from shotcaller.storage import Location


@pytest.fixture(params=["disk", "memory"])
def directory(request, tmp_path):
    return Location.parse(tmp_path) if request.param == "disk" else Location.create_in_memory()


@pytest.fixture
def run_store(directory):
    with acquire_lease(directory) as lease:
        yield RunStore(directory, lease)


@pytest.fixture
def executor():
    return LocalExecutor(ModelRuntime(), shows_progress=False)


def is_locked_by_another_thread(lock):
    def try_lock():
        if not lock.acquire(blocking=False):
            return True
        lock.release()
        return False

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(try_lock).result()


def test_stages_run_silently_in_any_thread_and_are_not_repeated(run_store, executor, capfd):
    reported_stats = []
    stage = build_stage(run_store, "select", 17, max_batch_size=2, on_finished=reported_stats.append)
    with ThreadPoolExecutor(1) as thread:
        (stats,) = thread.submit(executor.run_stages, [stage]).result()
    assert [record["batch"] for record in read_records(stage)][-3:] == [[14, 15], [14, 15], [16]]
    assert stage.store.manifest.partition_size == 4
    assert (stats["rows"], stats["workers"], stats["step_rows"], stats["restarts"]) == (17, 1, 2, 0)
    assert reported_stats == [stats]
    assert list(executor.run_stages([replace(stage, create_worker=pytest.fail)])[0]) == ["seconds"]
    assert capfd.readouterr() == ("", "")


def test_the_progress_bar_has_the_title(run_store, capsys):
    LocalExecutor(ModelRuntime()).run_stages([build_stage(run_store, "encode", 3, title="encode grads")])
    last_line = capsys.readouterr().err.split("\r")[-1]
    assert last_line.startswith("encode grads") and "3/3" in last_line


@pytest.mark.parametrize("error", [ShotcallerError("Invalid."), OSError("No space left"), KeyboardInterrupt()])
def test_an_expected_error_propagates_and_finished_rows_are_kept(run_store, executor, error):
    with pytest.raises(type(error)) as caught:
        executor.run_stages([build_stage(run_store, "generate", 4, {2: error}, max_batch_size=4)])
    assert caught.value is error
    stage = build_stage(run_store, "generate", 4, max_batch_size=4)
    assert executor.run_stages([stage])[0]["rows"] == 2
    assert [record["batch"] for record in read_records(stage)] == [[0, 1, 2, 3]] * 2 + [[2, 3]] * 2


def test_an_unexpected_exception_fails_only_its_row(run_store, executor):
    stage = build_stage(run_store, "select", 40, {13: IndexError("out of range")}, max_batch_size=8)
    executor.run_stages([stage])
    errors = {record["row"]: record["error"] for record in read_records(stage) if record["error"]}
    assert errors == {13: "its worker died on it again and again, with IndexError: out of range"}


def test_failing_on_every_row_chains_the_exception_and_marks_the_lease(directory, executor):
    error = RuntimeError("CUDA error")
    with acquire_lease(directory) as lease:
        assert not lease.follows_crash
        stage = build_stage(RunStore(directory, lease), "select", 5, dict.fromkeys(range(5), error))
        with pytest.raises(WorkerCrashError, match="whatever the row, with RuntimeError: CUDA error") as caught:
            executor.run_stages([stage])
    assert caught.value.__cause__ is error
    for expected in (True, False):
        with acquire_lease(directory) as lease:
            assert lease.follows_crash == expected


def test_an_exception_during_loading_is_not_retried(run_store, executor):
    with pytest.raises(ShotcallerError, match="A worker failed: ZeroDivisionError"):
        executor.run_stages([build_stage(run_store, "select", 1, create_worker=lambda _: 1 / 0)])


def test_only_stages_with_requirements_hold_the_model_lock(run_store, executor):
    lock_states = []
    actions = {0: lambda: lock_states.append(is_locked_by_another_thread(executor.runtime.model_lock))}
    stages = [
        build_stage(run_store, "select", 1, actions),
        build_stage(run_store, "grade", 1, actions, requirements=None),
    ]
    executor.run_stages(stages)
    assert lock_states == [True, False]
    assert not is_locked_by_another_thread(executor.runtime.model_lock)


def test_models_are_released_only_for_a_stage_that_asks(run_store, executor, monkeypatch):
    events = []
    monkeypatch.setattr(executor.runtime, "release_models", lambda: events.append("release"))
    actions = {0: lambda: events.append("batch")}
    executor.run_stages(
        [build_stage(run_store, "select", 1, actions), build_stage(run_store, "vllm", 1, actions, releases_models=True)]
    )
    assert events == ["batch", "release", "batch"]


@pytest.mark.parametrize("is_disk_full", [False, True])
def test_rows_are_committed_while_a_batch_runs(run_store, executor, monkeypatch, is_disk_full):
    monkeypatch.setattr("shotcaller.execution.journal.COMMIT_INTERVAL_SECONDS", 0.001)
    commit_event = threading.Event()
    stage = build_stage(run_store, "generate", 2, {1: lambda: commit_event.wait(60)}, max_batch_size=2)
    commit_table = stage.store.commit_table

    def observe_commit(partition, table):
        commit_event.set()
        if is_disk_full:
            raise OSError("No space left on device")
        commit_table(partition, table)

    monkeypatch.setattr(stage.store, "commit_table", observe_commit)
    if is_disk_full:
        with pytest.raises(OSError, match="No space"):
            executor.run_stages([stage])
    else:
        assert executor.run_stages([stage])[0]["rows"] == 2
    assert commit_event.is_set()


class RequestWorker(Worker):
    """Answers with `answers[row]`, where None means that the row must be retried. A missing row interrupts it."""

    schema = pa.schema({"row": pa.int64(), "answer": pa.string()})

    def __init__(self, answers):
        self.answers = answers
        self.batches = []

    def process_batch(self, indices):
        self.batches.append(list(indices))
        for index in indices:
            if index not in self.answers:
                raise KeyboardInterrupt
            yield [{"row": index, "answer": self.answers[index]}]

    def is_final(self, records):
        return records[0]["answer"] is not None

    def prepare_retry(self, finished):
        return [record["row"] for record in finished.to_pylist() if record["answer"] is None]


def test_a_driver_stage_retries_only_the_rows_that_are_not_final(run_store, executor):
    stage = build_stage(run_store, "generate", 4, requirements=None, partition_size=4, retries_rows=True)

    def run_attempt(answers):
        worker = RequestWorker(answers)
        (stats,) = executor.run_stages([replace(stage, create_worker=lambda _: worker)])
        assert set(stats) == {"seconds", "working_seconds", "rows", "workers"}
        assert stats["rows"] == sum(map(len, worker.batches))
        return worker.batches

    with pytest.raises(KeyboardInterrupt):
        run_attempt({0: "a", 1: None})
    assert run_attempt({1: None, 2: None, 3: "d"}) == [[1, 2, 3]]
    with pytest.raises(KeyboardInterrupt):
        run_attempt({1: "b"})
    assert run_attempt({2: "c"}) == [[2]]
    assert run_attempt({}) == []
    assert [record["answer"] for record in read_records(stage)] == ["a", "b", "c", "d"]


def test_a_manifest_keeps_its_stored_keys_and_unknown_ones():
    manifest = StageManifest.from_stored({"format": 3, "unit": 4, "from_a_later_version": 1})
    changed = manifest.with_changes(all_requests_failed=True, auto_evidence=None)
    assert changed.stored_values == {"format": 3, "unit": 4, "from_a_later_version": 1, "in_vain": True, "auto": None}
    assert (changed.partition_size, changed.all_requests_failed, changed.is_finished) == (4, True, False)
