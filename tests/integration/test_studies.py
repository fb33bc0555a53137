"""Each study from its flags to its files, on the local executor."""

import subprocess
import sys
from pathlib import Path

import pytest
from support import data
from support.commands import run_job
from support.studies import run_study, run_study_command

from shotcaller.studies import masks


def test_proofs_hold_exactly_where_their_conditions_do(tmp_path):
    rows, _ = run_study("theorem", out=tmp_path / "theorem", width=8)
    assert [float(row["never_falls"]) == 1 for row in rows] == [row["networks"] == "scalar weights" for row in rows]
    rows, _ = run_study("convergence", out=tmp_path / "convergence")
    assert [float(row["after"]) < 0.01 for row in rows] == [True, False, False, False]
    assert run_study_command("theorem", out=tmp_path / "convergence") == 2


@pytest.mark.parametrize(
    ("name", "flags", "column", "expected"),
    [
        ("layers", {"values": "0,-1"}, "layer", ["0", "2"]),
        ("ablations", {}, "without", ["nothing", "similarity", "information"]),
        ("shots", {"values": "2,0"}, "shots", ["0", "2"]),
        ("baselines", {"select": "bm25"}, "select", ["bm25", "zero-shot"]),
        ("search", {"values": 3, "shots": 2, "order": "first,exhaustive", "criterion": "ideal"}, "orders", ["3", "6"]),
        ("importance", {"values": "1,2", "probes": 1}, "prompts", ["7", "7"]),
        ("clusters", {"shots": 4, "limit": 2}, "queries", ["2"]),
    ],
)
def test_study_writes_table_and_figures(job_flags, name, flags, column, expected):
    records = [record | {"output": f"a{index}"} for index, record in enumerate(data.make_records(12))]
    data.write_csv(Path(job_flags["pool"]), records)
    rows, _ = run_study(name, **job_flags, **flags, max_new_tokens=1)
    assert [row[column] for row in rows] == expected


def test_mechanism_studies_classify_queries_by_one_shot_correctness(job_flags, tmp_path):
    # The gold answer of every odd query is set to what the model generates after one demonstration.
    del job_flags["out"]
    flags = job_flags | {"max_new_tokens": 1}
    results, _ = run_job("run", **flags, out=tmp_path / "run", select="random", shots=1)
    queries = data.make_records(7, seed=1)
    for index, query in enumerate(queries):
        query["output"] = results[index]["output"] if index % 2 else "never"
    data.write_csv(Path(flags["queries"]), queries)

    (row,), records = run_study("relevance", **flags, out=tmp_path / "relevance")
    assert [record["correct"] for record in records] == [index % 2 == 1 for index in range(7)]
    assert row["auc_relevance"]

    (row,), records = run_study("flow", **flags, out=tmp_path / "flow", probes=1)
    assert all(record["effective"] == record["row"] % 2 for record in records)
    assert int(row["effective"]) > 0
    assert all(len(record["flow"]) == len(record["accumulated"]) == 3 for record in records)


def test_masks_trains_every_variant(tmp_path):
    text_path = tmp_path / "text.txt"
    text_path.write_text("one two three four five\n" * 50)
    rows, _ = run_study("masks", out=tmp_path / "out", text=text_path, width=24, depth=2, steps=3, limit=1, probes=1)
    assert [(row["encoding"], row["causal"] == "True") for row in rows] == masks.VARIANTS


def test_rerun_without_explicit_max_new_tokens_is_rejected(job_flags, capsys):
    flags = job_flags | {"shots": 1, "limit": 1}
    run_study("attention", **flags, max_new_tokens=77)
    assert run_study_command("attention", **flags) == 2
    assert "(it has 77)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("layer", {}, "the nearest is 'layers'"),
        ("layers", {}, "needs --pool"),
        ("grads-table-2", {}, "--data"),
        ("masks", {}, "--text"),
        ("shots", {"values": "a"}, "--values takes integers"),
    ],
)
def test_invalid_arguments_are_rejected(tmp_path, capsys, forbid_model_loading, name, flags, message):
    assert run_study_command(name, out=tmp_path, **flags) == 2
    assert message in capsys.readouterr().err


def test_jobs_do_not_import_studies():
    script = "import sys, shotcaller.jobs.cli, shotcaller.jobs.job; sys.exit('shotcaller.studies' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
