"""A user's components, given to the command line as FILE.py:NAME."""

import pytest
from support import data
from support.commands import run_command, run_job
from support.components import write_components

from shotcaller import Selector, ShotcallerError


def test_a_run_uses_a_retriever_a_generator_and_a_grader_from_a_file(job_flags, tmp_path, forbid_model_loading):
    path, flags = write_components(tmp_path)
    del flags["encoder"]
    results, summary = run_job("run", **job_flags | flags | {"select": f"{path}:ShortestFirst"})
    pool = data.make_records(12)
    shortest_indices = sorted(range(12), key=lambda index: len(pool[index]["input"]))[:3]
    for row, query in zip(results, data.make_records(7, seed=1), strict=True):
        assert set(row["demo_ids"]) == set(shortest_indices)
        assert row["output"] == pool[row["demo_ids"][-1]]["output"]
        assert row["correct"] == (row["output"][0] == query["output"][0])
    assert summary["executor"] == "local"
    assert summary["settings"]["generator"] == flags["generator"]


def test_an_encoder_from_a_file_fills_the_index_once(job_flags, tmp_path, forbid_model_loading):
    _, flags = write_components(tmp_path)
    flags = job_flags | {"select": "knn", "encoder": flags["encoder"], "shots": 1}
    pool = data.make_records(12)
    reversed_inputs = [{"input": " ".join(reversed(record["input"].split()))} for record in pool[:3]]
    data.write_csv(tmp_path / "queries.csv", reversed_inputs)
    results, summary = run_job("select", **flags)
    assert [row["demo_ids"] for row in results] == [[0], [1], [2]]
    assert summary["pool"]["encoded"] == 12
    _, summary = run_job("select", **flags | {"out": tmp_path / "second"})
    assert summary["pool"]["encoded"] == 0


@pytest.mark.parametrize(
    ("option", "name", "changed_input"),
    [
        ("select", "ShortestFirst", "the retriever's code"),
        ("encoder", "count_words", "the encoder's code"),
        ("generator", "copy_last_answer", "the generator's code"),
    ],
)
def test_a_run_is_not_resumed_with_an_edited_component(job_flags, tmp_path, capsys, option, name, changed_input):
    path, _ = write_components(tmp_path)
    flags = job_flags | {"select": "knn" if option == "encoder" else "bm25", "limit": 2, option: f"{path}:{name}"}
    run_job("run", **flags)
    run_job("run", **flags)
    assert "already holds this run" in capsys.readouterr().err
    path.write_text(path.read_text() + "\nEDITED = True\n")
    assert run_command("run", **flags) == 2
    assert f"differs in {changed_input}" in capsys.readouterr().err


@pytest.mark.parametrize(("body", "message"), [("raise KeyError('key')", "KeyError"), ("return [None] * 7", "None")])
def test_a_generator_that_never_answered_may_be_corrected(job_flags, tmp_path, capsys, body, message):
    path = tmp_path / "generator.py"
    flags = job_flags | {"select": "bm25", "generator": f"{path}:generate_answers"}
    path.write_text(f"def generate_answers(selections):\n    {body}\n")
    assert run_command("run", **flags) == 2
    assert message in capsys.readouterr().err
    path.write_text("def generate_answers(selections):\n    return ['red'] * len(selections)\n")
    results, _ = run_job("run", **flags)
    assert [row["output"] for row in results] == ["red"] * 7


def test_only_the_components_that_an_operation_uses_are_executed(job_flags, tmp_path, capsys):
    (tmp_path / "unused.py").write_text("raise RuntimeError('executed')")
    (tmp_path / "task.yaml").write_text("grader: unused.py:score")
    config_path = tmp_path / "config.yaml"
    config_path.write_text("task: task.yaml\ngenerator: unused.py:generate\nencoder: unused.py:encode\nselect: bm25")
    flags = job_flags | {"config": config_path}
    settings = {"config": config_path, "model": flags["model"]}
    assert Selector(flags["pool"], **settings, grader=f"{tmp_path}/unused.py:other").select(["q"])[0].prompt
    run_job("select", **flags)
    index_flags = {name: flags[name] for name in ("pool", "index", "model", "config")}
    run_job("index", **index_flags, select="grads")

    assert run_command("run", **flags) == 2
    assert "unused.py:generate cannot be loaded (RuntimeError: executed)" in capsys.readouterr().err
    assert run_command("run", **flags, generator=flags["model"]) == 2
    assert "unused.py:score cannot be loaded (RuntimeError: executed)" in capsys.readouterr().err
    with pytest.raises(ShotcallerError, match="encode'` cannot be loaded"):
        Selector(flags["pool"], **settings, select="knn")


def test_a_grader_that_never_returns_fails_only_its_row(job_flags, tmp_path):
    path, flags = write_components(tmp_path)
    first_input = data.make_records(7, seed=1)[0]["input"]
    source = f"\ndef score_or_hang(output, row):\n    while row['input'] == {first_input!r}: pass\n    return True\n"
    path.write_text(path.read_text() + source)
    flags = job_flags | {"select": "bm25", "generator": flags["generator"], "grader": f"{path}:score_or_hang"}
    results, summary = run_job("run", **flags, grader_timeout=0.5)
    assert results[0]["error"] == "the grader timed out after 0.5 s (--grader-timeout)"
    assert (summary["failed"], summary["correct"]) == (1, 6)
