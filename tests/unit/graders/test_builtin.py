"""The grades of the built-in graders. Symbolic comparison needs a subprocess, so `math` has an integration test."""

import pytest
from support.replies import CORRECT, REPLY_CASES, SAMPLE_ANSWERS, UNANSWERED, WRONG, generate_wrapped_cases, grade_reply

from shotcaller.data.example import Example
from shotcaller.errors import ShotcallerError
from shotcaller.graders.base import NO_GOLD_ERROR
from shotcaller.graders.registry import ANSWER_FORMATS, create_grader


@pytest.mark.parametrize(
    ("grader_name", "gold", "reply", "expected"), [case for case in REPLY_CASES if case.grader_name != "math"]
)
def test_grades_a_reply(grader_name, gold, reply, expected):
    assert grade_reply(grader_name, gold, reply) == expected


def test_every_extracting_grader_has_sample_answers():
    assert set(SAMPLE_ANSWERS) == {name for name in ANSWER_FORMATS if create_grader(name).extracts_answer}


@pytest.mark.parametrize("grader_name", [name for name in SAMPLE_ANSWERS if name != "math"])
def test_text_around_the_answer_does_not_change_the_grade(grader_name):
    _, _, wrong_answers = SAMPLE_ANSWERS[grader_name]
    for case in generate_wrapped_cases(grader_name):
        assert grade_reply(grader_name, case.gold, case.reply, labels=wrong_answers) == case.expected, case.reply


@pytest.mark.parametrize(
    ("grader_name", "gold", "reply", "expected"),
    [
        ("number", "7", "3 + 4 = 7 apples, and then she", UNANSWERED),
        ("number", "7", "3 + 70 = 73, so the answer is 7", UNANSWERED),
        ("number", "7", "The answer is 7. Let us check it by", CORRECT),
        ("number", "7", " 7", CORRECT),
        ("choice", "B", "Consider (B), which", UNANSWERED),
        ("choice", "B", "B. Tornado, since the wind", CORRECT),
        ("math", "7", "First, $x$ is $7$. Next we", UNANSWERED),
    ],
)
def test_a_truncated_reply_counts_only_if_it_stated_its_answer(grader_name, gold, reply, expected):
    assert grade_reply(grader_name, gold, reply, finish_reason="length") == expected


@pytest.mark.parametrize(
    ("reply", "other_label", "expected"),
    [("MB.", "Mb", CORRECT), ("Mb", "Mb", WRONG), ("mb", "Mb", WRONG), ("mb", "GB", CORRECT)],
)
def test_case_matters_only_between_labels_that_differ_in_nothing_else(reply, other_label, expected):
    assert grade_reply("label", "MB", reply, labels=[other_label]) == expected


@pytest.mark.parametrize("reply", ["billing\nshipping", "billing, shipping", "Label: billing, or shipping"])
def test_two_labels_are_ambiguous(reply):
    assert grade_reply("label", "billing", reply, labels=["shipping"]) == UNANSWERED


def test_json_ignores_key_order_but_not_item_order_or_types():
    assert grade_reply("json", '{"a":1,"b":2}', '{"b": 2, "a": 1}') == CORRECT
    for reply in ("[2, 1]", '["1", 2]', "[true, 2]"):
        assert grade_reply("json", "[1, 2]", reply) == WRONG


@pytest.mark.parametrize(
    ("output", "is_correct", "is_close"),
    [
        ("14.464%", True, True),
        ("0.144641", True, True),
        ("14.5", False, True),
        ("0.2", False, False),
        ("0", False, False),
        ("no", False, False),
    ],
)
def test_finqa_reports_a_strict_and_a_relaxed_match(output, is_correct, is_close):
    grade = create_grader("finqa").grade_output(output, Example(0, "question", "0.14464"))
    assert (grade.is_correct, grade.is_close) == (is_correct, is_close)


def test_a_grade_has_the_stored_column_names():
    grade = create_grader("number").grade_output("It is 2.", Example(0, "question", gold='["1", "2.0"]'))
    expected = {"answer": "2", "gold": '["1", "2"]', "correct": True, "score": 1.0, "relaxed": None, "error": None}
    assert grade.to_columns() == expected


def test_a_query_without_a_gold_answer_is_an_error():
    grader = create_grader("number")
    query = Example(0, "question", "no number")
    assert not grader.can_grade(query)
    assert grader.grade_output("7", query).error == NO_GOLD_ERROR


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(ShotcallerError, match=r"`grader` .* no built-in 'numbr'; the nearest is 'number'"):
        create_grader("numbr")
