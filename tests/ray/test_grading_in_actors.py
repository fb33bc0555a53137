"""Grading inside a Ray actor, and regrading what it stored."""

from pathlib import Path

from support import data, models
from support.commands import run_job


def test_math_is_graded_in_an_actor_and_regrading_loads_no_model(job_flags, tmp_path, request):
    model_path = models.save_scripted_model([":", "1", "/", "2", "<|im_end|>"], tmp_path / "model")
    data.write_csv(Path(job_flags["queries"]), data.convert_pairs(("a", "0.5"), ("b", "9^{9^{9^{9}}}"), ("c", "1/2")))
    flags = job_flags | {"model": model_path, "shots": 0, "executor": "ray"}
    results, _ = run_job("run", **flags, grader="math")
    assert [result["correct"] for result in results] == [True, False, True]

    request.getfixturevalue("forbid_model_loading")
    results, summary = run_job("run", **flags, grader="text")
    assert [result["output"] for result in results] == ["1/2"] * 3
    assert [result["correct"] for result in results] == [False, False, True]
    assert summary["settings"]["grader"] == "text"

    grader_path = tmp_path / "grader.py"
    for correct_inputs in ("a", "abc"):
        grader_path.write_text(f"def score(output, row):\n    return row['input'] in {correct_inputs!r}")
        _, summary = run_job("run", **flags, grader=f"{grader_path}:score")
        assert summary["correct"] == len(correct_inputs)
