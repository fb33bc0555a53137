"""What a released commit stored still opens, and its selections are reproduced."""

import json
import shutil
from pathlib import Path

import pytest
from fixtures import record
from support.commands import read_outputs

from shotcaller import Selector
from shotcaller.jobs import resume
from shotcaller.jobs.cli import main

RELEASE_DIRECTORY = Path(__file__).parents[1] / "fixtures" / "902f42b"
RECORDED = json.loads((RELEASE_DIRECTORY / "selections.json").read_text())


@pytest.fixture(autouse=True)
def release_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASE_DIRECTORY, tmp_path / "release"))


@pytest.fixture(scope="module")
def model_settings(tmp_path_factory):
    return {"model": record.save_model(tmp_path_factory.mktemp("model")), "index": tmp_path_factory.mktemp("index")}


def assert_selections_equal(selector, name):
    for actual, expected in zip(record.summarize_selections(selector), RECORDED[name], strict=True):
        assert (actual["demo_ids"], actual["label"]) == (expected["demo_ids"], expected["label"])
        assert actual["scores"] == pytest.approx(expected["scores"], abs=2e-3, rel=2e-3)
        assert actual["entropy"] == pytest.approx(expected["entropy"], abs=2e-3)


def list_index_files():
    return sorted(Path("index").rglob("*.safetensors"))


@pytest.mark.parametrize("variant", record.VARIANTS, ids=lambda variant: "-".join(map(str, variant.values())))
def test_selections_equal_the_recorded_ones(model_settings, variant):
    assert_selections_equal(Selector("pool.csv", **model_settings, **variant), json.dumps(variant))


def test_the_index_and_the_learned_selector_are_reused():
    stored_files = list_index_files()
    selections = Selector("pool.csv", index="index", chat=True).select(record.read_queries())
    assert [selection.demo_ids for selection in selections] == [row["demo_ids"] for row in read_outputs("run")[0]]
    assert_selections_equal(Selector("pool.csv", **record.LEARNED_SETTINGS), "learned")
    assert list_index_files() == stored_files


def test_the_config_opens():
    assert_selections_equal(Selector("pool.csv", config="config.yaml"), "config")


@pytest.mark.parametrize("name", record.COMMANDS)
def test_a_finished_run_opens_whole_and_still_rejects_other_inputs(name, forbid_model_loading, capsys, monkeypatch):
    compared = []
    validate_same_inputs = resume.validate_same_inputs

    def record_check(directory, stored, current):
        compared.append((stored, current))
        validate_same_inputs(directory, stored, current)

    monkeypatch.setattr(resume, "validate_same_inputs", record_check)
    stored_results, _ = read_outputs(name)
    assert main(record.COMMANDS[name]) == 0
    assert read_outputs(name)[0] == stored_results

    # The resume check compares only the inputs that both sides name, so none of the stored names may be lost.
    for stored, current in compared:
        assert stored.keys() - current.keys() <= {"the rows that could be encoded"}
    assert compared

    changes = {"shots": ["--shots", "2"], "temperature": ["--temperature", "1"], "queries": ["--limit", "3"]}
    changes["prompt format"] = ["--instruction", "Name the queue."]
    for stored_input, flags in changes.items():
        assert main([*record.COMMANDS[name], *flags]) == 2
        assert stored_input in capsys.readouterr().err.splitlines()[-1]
