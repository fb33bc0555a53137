"""`shotcaller grade`, which grades outputs that were generated elsewhere."""

import json

from support import data
from support.commands import read_outputs
from support.replies import CORRECT, UNANSWERED, get_outcome

from shotcaller.jobs.cli import main


def run_grade(path, output_directory, *flags, prediction_column="reply"):
    """Run `shotcaller grade` on the file `path`, and return the exit code."""
    return main(["grade", str(path), "--prediction", prediction_column, "--out", str(output_directory), *flags])


def grade_pairs(directory, pairs, *flags):
    """Grade the (reply, gold) `pairs`, and return the result rows and the summary."""
    path = data.write_csv(directory / "replies.csv", [{"reply": reply, "gold": gold} for reply, gold in pairs])
    assert run_grade(path, directory / "out", "--gold", "gold", *flags) == 0
    return read_outputs(directory / "out")


def test_grades_outputs_as_models_write_them(tmp_path, forbid_model_loading):
    cases = [
        ("$18.00", "18", True),
        ("18.", "18", True),
        ("18.5", "18", False),
        ("-18", "18", False),
        ("180", "18", False),
        ("1,000", "#### 1000", True),
        (r"\boxed{1{,}000}", "1000", True),
        ("It is 7, I think, yes", "7", True),
        ("", "7", False),
        ("<think>It is 7", "7", False),
        ("So 9.\nQuestion: hm</think>\n7", "7", True),
        ("2*3=6\n\n#### 6\n\nQuestion: 9+9", "6", True),
        ("It is 6\n\nQuestion: 9+9", "6", True),
        ("7", "", False),
    ]
    results, summary = grade_pairs(tmp_path, [(reply, gold) for reply, gold, _ in cases], "--task", "gsm8k")
    expected = [(reply, is_correct) for reply, _, is_correct in cases]
    assert [(result["output"], result["correct"]) for result in results] == expected
    assert (summary["queries"], summary["correct"], summary["unanswered"], summary["failed"]) == (14, 8, 2, 1)


def test_reads_the_finish_reason_and_ends_an_output_at_the_next_demonstration(tmp_path):
    records = [
        {"reply": "3 + 4 = 7 apples, and", "output": "7", "finish_reason": "length"},
        {"reply": "3 + 4 = 7 apples, and", "output": "7", "finish_reason": "stop"},
        {"reply": " 7\n9 + 9 → The answer is 18", "output": "7"},
        {"reply": "7", "output": "7", "finish_reason": "abort"},
    ]
    path = tmp_path / "outputs.jsonl"
    path.write_text("\n".join(json.dumps(record) for record in records))
    assert run_grade(path, tmp_path / "out", "--gold", "output", "--task", "addsub") == 0
    (*results, aborted_result), _ = read_outputs(tmp_path / "out")
    assert [get_outcome(result) for result in results] == [UNANSWERED, CORRECT, CORRECT]
    assert (aborted_result["correct"], aborted_result["error"]) == (False, "its finish reason is 'abort'")


def test_a_custom_grader_receives_the_row_and_an_exception_fails_only_that_row(tmp_path):
    source = "def score_distance(output, row):\n    return 1 - abs(float(output) - float(row['gold']))"
    (tmp_path / "scoring.py").write_text(source)
    (tmp_path / "task.yaml").write_text("grader: scoring.py:score_distance")
    pairs = [("1", "1"), ("1.5", "1"), ("x", "1"), ("9", "1")]
    results, summary = grade_pairs(tmp_path, pairs, "--task", str(tmp_path / "task.yaml"))
    scores = [(result["score"], result["correct"]) for result in results]
    assert scores == [(1, True), (0.5, False), (0, False), (0, False)]
    assert "ValueError" in results[2]["error"]
    assert "returned -7.0" in results[3]["error"]
    assert (summary["score"], summary["exact_match"], summary["failed"]) == (0.375, 0.25, 2)

    _, regraded_summary = grade_pairs(tmp_path, pairs, "--grader", "number")
    assert regraded_summary["score"] == 0.25


def test_rejects_another_file_a_missing_column_and_a_list_of_predictions(tmp_path, capsys):
    grade_pairs(tmp_path, [("1", "1")])
    path = tmp_path / "other.json"
    path.write_text(json.dumps([{"reply": "a", "output": "a"}]))
    assert run_grade(path, tmp_path / "out") == 2
    assert "differs in graded file" in capsys.readouterr().err

    assert run_grade(path, tmp_path / "new", prediction_column="replies") == 2
    assert "no column 'replies' (--prediction)" in capsys.readouterr().err

    path.write_text(json.dumps([{"reply": ["a", "b"], "output": "a"}]))
    assert run_grade(path, tmp_path / "new") == 2
    assert "--prediction reply.0" in capsys.readouterr().err
