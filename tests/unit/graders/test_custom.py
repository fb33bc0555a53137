"""Graders that call a user's function."""

import pickle

import numpy as np
import pytest

from shotcaller.data.example import Example
from shotcaller.errors import ShotcallerError
from shotcaller.graders.registry import create_grader

QUERY = Example(0, "question", "4", record_json='{"accepted": ["4", "four"]}')


def score_answer(output, row):
    return output in row["accepted"]


def test_a_function_receives_the_reply_and_the_record():
    grader = create_grader(score_answer)
    grade = grader.grade_output("<think>3</think>four", QUERY)
    assert (grade.is_correct, grade.answer, grade.gold) == (True, "four", "4")
    assert not grader.grade_output("3", QUERY).is_correct
    assert grader.is_custom
    assert grader.can_grade(Example(0, "no gold"))


def test_a_grader_from_a_file_works_after_pickling_without_the_file(tmp_path):
    path = tmp_path / "scoring.py"
    path.write_text("def score_answer(output, row):\n    return output in row['accepted']")
    pickled_grader = pickle.dumps(create_grader("scoring.py:score_answer", tmp_path))
    path.unlink()
    grader = pickle.loads(pickled_grader)
    assert grader.name == "scoring.py:score_answer"
    assert grader.grade_output("four", QUERY).is_correct


@pytest.mark.parametrize(("output", "finish_reason"), [(None, None), ("4", "refused"), ("<think>4", "length")])
def test_the_function_is_not_called_without_a_reply(output, finish_reason):
    grade = create_grader(lambda output, row: True).grade_output(output, QUERY, finish_reason)
    assert (grade.score, grade.error) == (0, None)


@pytest.mark.parametrize(("score", "expected"), [(True, 1), (0.25, 0.25), (np.float32(0.5), 0.5), (np.True_, 1)])
def test_a_score_is_converted_to_a_float(score, expected):
    assert create_grader(lambda output, row: score).grade_output("4", QUERY).score == expected


@pytest.mark.parametrize("score", [None, "1", 2, float("nan")])
def test_an_invalid_score_is_an_error_of_that_grade(score):
    grade = create_grader(lambda output, row: score).grade_output("4", QUERY)
    assert grade.score == 0
    assert f"it returned {score!r}" in grade.error


@pytest.mark.parametrize(
    ("source", "message"),
    [("math:pi", "`grader='math:pi'` cannot be loaded .* not a function"), (7, "`grader` .* got 7")],
)
def test_a_value_that_is_not_callable_is_rejected(source, message):
    with pytest.raises(ShotcallerError, match=message):
        create_grader(source).load_function()
