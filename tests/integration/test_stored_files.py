"""Damaged files, a user's files in the output directory, and what a killed job leaves behind."""

import json
import shutil
import stat
from pathlib import Path

import pytest
from support import data
from support.commands import read_outputs, run_command, run_job
from support.openai_server import run_chat_server
from support.studies import run_study_command

from shotcaller import Selector, ShotcallerError, evaluate
from shotcaller.execution.lease import DirectoryLease, acquire_lease
from shotcaller.storage import Location

USER_TEXT = "a user's text"


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-20])


def zero_bytes(path):
    content = path.read_bytes()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(16) + content[middle + 16 :])


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


@pytest.fixture(scope="module")
def finished_flags(tmp_path_factory, tiny_model_path):
    directory = tmp_path_factory.mktemp("finished")
    flags = {
        "pool": data.write_csv(directory / "pool.csv", data.make_records(8)),
        "queries": data.write_csv(directory / "queries.csv", data.make_records(3, seed=1)),
        "out": directory / "out",
        "index": directory / "index",
        "model": tiny_model_path,
        "max_new_tokens": 1,
    }
    run_job("run", **flags)
    return flags


@pytest.fixture
def flags(finished_flags, tmp_path):
    """The flags of a copy of a finished run."""
    return finished_flags | {"out": shutil.copytree(finished_flags["out"], tmp_path / "out")}


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("results/part-*", zero_bytes),
        ("selections/part-*", truncate_file),
        ("results/_stage.json", truncate_file),
        ("selections/_stage.json", truncate_file),
        ("_shotcaller.json", truncate_file),
    ],
)
def test_a_damaged_file_is_named_and_recomputed(flags, capsys, pattern, damage):
    expected, _ = read_outputs(flags["out"])
    path = min(flags["out"].glob(pattern))
    damage(path)
    assert run_job("run", **flags)[0] == expected
    assert f"{path} is damaged" in capsys.readouterr().err
    assert path.exists()
    run_job("run", **flags)
    assert "is damaged" not in capsys.readouterr().err


def test_a_damaged_index_gives_the_same_selections(flags, tmp_path, capsys):
    index = shutil.copytree(flags["index"], tmp_path / "index")
    (part_path,) = index.glob("*/*.safetensors")
    zero_bytes(part_path)
    results, summary = run_job("run", **flags | {"index": index, "out": tmp_path / "second"})
    assert (results, summary["pool"]["encoded"]) == (read_outputs(flags["out"])[0], 8)
    assert f"{part_path} is damaged" in capsys.readouterr().err


def test_a_damaged_trained_retriever_is_trained_again(tiny_model_path, tmp_path, caplog):
    settings = {"model": tiny_model_path, "index": tmp_path, "select": "influence", "train_budget": 40}
    Selector(data.make_records(8), **settings)
    (path,) = tmp_path.glob("learned/*")
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    Selector(data.make_records(8), **settings)
    assert f"{path} is damaged" in caplog.text
    assert path.read_bytes()[-1] == content[-1]


def test_damaged_paid_answers_are_not_requested_again_without_consent(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_API_KEY", "key")
    with run_chat_server() as server:
        flags |= {"out": tmp_path / "hosted", "select": "bm25", "generator": "large", "base_url": server.base_url}
        expected, _ = run_job("run", **flags)
        for name in ("_stage.json", "part-000000000000.parquet"):
            path = flags["out"] / "results" / name
            content = path.read_bytes()
            truncate_file(path)
            assert run_command("run", **flags) == 2
            assert str(path) in capsys.readouterr().err.splitlines()[-1]
            assert path.read_bytes() == content[:-20]
            path.write_bytes(content)
        assert len(server.request_bodies) == 3
        path.unlink()
        assert run_job("run", **flags)[0] == expected


def test_a_damaged_lease_expires(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("shotcaller.execution.lease.HEARTBEAT_TIMEOUT_SECONDS", 0.01)
    monkeypatch.setattr("shotcaller.execution.lease.HEARTBEAT_INTERVAL_SECONDS", 0.04)
    damaged_lease = DirectoryLease(Location.parse(tmp_path) / "_claims" / ("0" * 32))
    damaged_lease.directory.create_directory()
    damaged_lease.owner_file.write_bytes(b'{"host": "a')
    with acquire_lease(damaged_lease.target):
        assert f"{damaged_lease.owner_file} is damaged" in caplog.text


def test_the_pool_of_a_killed_index_job_is_private_and_is_removed(flags, tmp_path, monkeypatch):
    monkeypatch.setattr("shotcaller.execution.lease.HEARTBEAT_TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr("shotcaller.execution.lease.HEARTBEAT_INTERVAL_SECONDS", 0.02)
    index = shutil.copytree(flags["index"], tmp_path / "index")
    killed_lease = DirectoryLease(Location.parse(index) / "_jobs/killed/_claims" / ("0" * 32))
    Path(killed_lease.directory.path).mkdir(0o755, parents=True)
    killed_lease.owner_file.write_bytes(json.dumps({"host": "another machine", "pid": 1}).encode())
    with acquire_lease(Location.parse(index) / "_jobs/running") as running_lease:
        for lease in (killed_lease, running_lease):
            with Path(flags["pool"]).open("rb") as pool_file:
                (lease.directory / "pool.rows").upload_file(pool_file)
        assert stat.S_IMODE(Path(killed_lease.directory.path, "pool.rows").stat().st_mode) == 0o600
        run_job("index", pool=flags["pool"], model=flags["model"], index=index)
        assert [str(path.parent) for path in index.rglob("pool.rows")] == [running_lease.directory.path]


@pytest.mark.parametrize(
    ("command", "changes", "name"),
    [
        ("compare", {"select": "bm25,random"}, "report.html"),
        ("run", {"select": "auto"}, "auto.yaml"),
        ("select", {"openai_batch": True, "generator": "large"}, "openai-batch.jsonl"),
        ("select", {"openai_batch": True, "generator": "large"}, "openai-batch-2.jsonl"),
        ("scale", {"executor": "local"}, "scale.csv"),
        ("scale", {"executor": "local"}, "scale.png"),
        ("scale", {"executor": "local"}, "runs/pool-60-shots-3-of-6-workers-all/latency.json"),
    ],
)
def test_a_users_file_is_refused_before_any_work(job_flags, forbid_model_loading, capsys, command, changes, name):
    data.write_csv(Path(job_flags["pool"]), data.make_records(60))
    path = job_flags["out"] / name
    path.parent.mkdir(parents=True)
    path.write_text(USER_TEXT)
    assert run_command(command, **job_flags, **changes) == 2
    assert f"{path} exists and is not part of a run" in capsys.readouterr().err
    assert path.read_text() == USER_TEXT
    assert not list(job_flags["out"].rglob("*.parquet"))


@pytest.mark.parametrize("name", ["data.json", "convergence.png"])
def test_a_study_refuses_a_users_file(tmp_path, capsys, name):
    (tmp_path / name).write_text(USER_TEXT)
    assert run_study_command("convergence", out=tmp_path) == 2
    assert f"{name} exists" in capsys.readouterr().err
    assert [path.read_text() for path in list_files(tmp_path)] == [USER_TEXT]


def test_a_file_that_the_user_added_or_edited_later_is_refused(flags, tmp_path, capsys):
    summary_path = flags["out"] / "summary.json"
    summary_path.write_text(USER_TEXT)
    with pytest.raises(ShotcallerError, match=r"summary\.json has changed"):
        evaluate(**flags)
    assert summary_path.read_text() == USER_TEXT

    flags |= {"out": tmp_path / "batch", "select": "bm25", "generator": "large", "openai_batch": True}
    run_job("select", **flags)
    run_job("select", **flags)
    (flags["out"] / "openai-batch-2.jsonl").write_text(USER_TEXT)
    assert run_command("select", **flags) == 2
    assert (flags["out"] / "openai-batch-2.jsonl").read_text() == USER_TEXT
