"""No job shows a query its own answer, through a copy in the pool, its own file, or a run of an earlier version."""

import json

import pytest
from support import data
from support.commands import read_outputs, run_command, run_job

import shotcaller
from shotcaller.candidates import CandidateMask
from shotcaller.config.settings import Settings
from shotcaller.config.sources import load_pool
from shotcaller.data.copies import COPY_VERSION_KEY
from shotcaller.data.example import Example

POOL = data.convert_pairs(("What's my PIN?", "red"), ("Where is my card?", "blue"), ("Is my pin safe?", "grey"))


def answer_red(prompts):
    return ["red"] * len(prompts)


@pytest.fixture
def flags(tmp_path, tiny_model_path):
    (tmp_path / "data").mkdir()
    return {
        "pool": data.write_csv(tmp_path / "data/train.csv", POOL),
        "queries": data.write_csv(tmp_path / "data/test.csv", data.convert_pairs(("What\u2019s my pin", "red"))),
        "out": tmp_path / "out",
        "model": tiny_model_path,
        "select": "bm25",
        "order": "ranked",
        "shots": 1,
    }


def test_jobs_exclude_copies_and_the_file_of_the_queries(flags, tmp_path, capsys, caplog):
    flags["pool"] = tmp_path / "data/*.csv"
    (row,), summary = run_job("select", **flags)
    assert (row["demo_ids"], row["copies"]) == ([2], 1)
    assert (summary["pool"]["rows"], summary["queries_with_copies"], summary["queries_with_near_copies"]) == (3, 1, 1)
    assert "test.csv out of the pool" in capsys.readouterr().err + caplog.text

    del flags["out"]
    flags |= {"pool": tmp_path / "data", "generator": answer_red, "progress": False}
    assert shotcaller.evaluate(**flags).results["demo_ids"].to_pylist() == [[2]]
    assert shotcaller.compare(**flags).summary["pool"]["rows"] == 3


def store_as_version_1(flags, monkeypatch, is_finished):
    with monkeypatch.context() as patch:
        patch.setattr("shotcaller.data.copies.normalize_input", lambda text: " ".join(text.casefold().split()))
        run_job("select", **flags)
    for manifest_path in flags["out"].glob("*/_stage.json"):
        manifest = json.loads(manifest_path.read_text())
        del manifest["inputs"][COPY_VERSION_KEY]
        manifest_path.write_text(json.dumps(manifest | {"finished": is_finished}))


def test_a_finished_run_of_version_1_opens_and_reports_its_leak(flags, monkeypatch, capsys, caplog):
    store_as_version_1(flags, monkeypatch, is_finished=True)
    (row,), _ = run_job("select", **flags)
    assert row["demo_ids"] == [0]
    assert "The prompts of 1 of the queries show such a copy" in capsys.readouterr().err + caplog.text


def test_an_unfinished_run_of_version_1_resumes_only_if_its_copies_are_unchanged(flags, monkeypatch, capsys, tmp_path):
    store_as_version_1(flags, monkeypatch, is_finished=False)
    stored_files = {path: path.read_bytes() for path in flags["out"].glob("[rs]*/*.*")}
    assert run_command("select", **flags) == 2
    assert "such copies of 1 of the queries, so the run cannot be resumed" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in stored_files} == stored_files

    data.write_csv(tmp_path / "data/test.csv", data.convert_pairs(("what's my  PIN?", "red")))
    flags["out"] = tmp_path / "unaffected"
    store_as_version_1(flags, monkeypatch, is_finished=False)
    assert run_command("select", **flags) == 0
    assert read_outputs(flags["out"])[0][0]["demo_ids"] == [2]


def test_equal_queries_share_one_view_of_their_copies():
    pool = load_pool([{"input": "same", "output": str(index)} for index in range(3000)], Settings())
    filters = CandidateMask(pool).get_filters([Example(index, "same") for index in range(3000)])
    assert len({id(query_filter.excluded_indices) for query_filter in filters}) == 1
    assert not filters[0].excluded_indices.flags.owndata
