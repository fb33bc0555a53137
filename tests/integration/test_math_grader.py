"""The `math` grader, which compares expressions in a subprocess."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from support.replies import CORRECT, REPLY_CASES, WRONG, generate_wrapped_cases, grade_reply

from shotcaller.graders import symbolic


def test_comparison_is_symbolic_and_times_out_outside_the_main_thread(monkeypatch):
    monkeypatch.setattr(symbolic, "TIMEOUT_SECONDS", 2)
    cases = [
        (r"\boxed{\sqrt{12}}", r"2\sqrt{3}", CORRECT),
        (r"\boxed{2}", r"2\sqrt{3}", WRONG),
        (r"\boxed{9^{9^{9^{9}}}}", "1", WRONG),
        (r"\boxed{0.5}", r"So it is $\boxed{\dfrac12}$.", CORRECT),
        (r"\boxed{3} then \boxed{5}", r"\{3, 5\}", WRONG),
    ]
    with ThreadPoolExecutor(1) as executor:
        for reply, gold, expected in cases:
            assert executor.submit(grade_reply, "math", gold, reply).result() == expected, reply


@pytest.mark.parametrize(
    ("grader_name", "gold", "reply", "expected"), [case for case in REPLY_CASES if case.grader_name == "math"]
)
def test_grades_a_reply(grader_name, gold, reply, expected):
    assert grade_reply(grader_name, gold, reply) == expected


def test_text_around_the_answer_does_not_change_the_grade():
    for case in generate_wrapped_cases("math"):
        assert grade_reply("math", case.gold, case.reply) == case.expected, case.reply
