"""The answer that each built-in format extracts from a reply."""

import random

import pytest
from babel.numbers import format_decimal

from shotcaller.graders.registry import ANSWER_FORMATS


@pytest.mark.parametrize(
    ("grader_name", "reply", "expected"),
    [
        ("number", "The answer to the question is 12, since 3 * 4", "12"),
        ("number", "The answer is 3. No, the final answer: 5 of 9", "5"),
        ("number", "as an answer in hours: 90 / 9 = 10\nA: 10", "10"),
        ("number", "2e-05", "0.00002"),
        ("number", r"\boxed{12\,500}", "12500"),
        ("number", "1 000", "1000"),
        ("number", "\uff11\uff12", "12"),
        ("choice", " B", "B"),
        ("choice", "(c) drought", "C"),
        ("choice", "**D**. Tornado", "D"),
        ("choice", "The answer is (A). Wait, the correct answer here is **J**.", "J"),
        ("choice", "Answer: A because it is cold", "A"),
        ("choice", "The answer is I.", "I"),
        ("choice", r"So \boxed{\text{C}}", "C"),
        ("choice", "It must be (E), the last", "E"),
        ("choice", "I think it rains", None),
        ("choice", "A dog barks", None),
        ("choice", "The answer is I don't know", None),
        ("choice", "The answer is Because", None),
        ("choice", "The answer is A or B", None),
        ("choice", "Neither (A) nor (B)", None),
        ("choice", "(A) fog\n(B) rain\n(C) hail", None),
        ("choice", "Vitamin C helps", None),
        ("rating", "4.0", "4"),
        ("rating", "After 3 weeks I give it 4 out of 5 stars", "4"),
        ("rating", "2/5", "2"),
        ("rating", "I used 2 bottles. Rating: 5", "5"),
        ("rating", r"1 or 2? \boxed{2}", "2"),
        ("rating", "4.5 stars", None),
        ("rating", "Rating: 4/10", None),
        ("rating", "3 or 4", None),
        ("rating", "7", None),
        ("label", ' "Card_Lost".\nIt says so.', "card lost"),
        ("label", "The answer is: **positive**", "positive"),
        ("label", "C++", "c++"),
        ("label", "not positive", "not positive"),
        ("json", 'Here:\n```json\n{"b": 1.0, "a": [true]}\n```', '{"a": [true], "b": 1}'),
        ("json", '{"a": 1', None),
        ("finqa", "divide(3, 20)\nThe answer is 15.5%", "0.155"),
        ("finqa", "greater(3, 2)\nThe answer is Yes.", "yes"),
        ("finqa", "No change, so 5%", "0.05"),
        ("math", r"\boxed{3}, or rather \boxed{\frac{1}{\sqrt{2}}}.", r"\frac{1}{\sqrt{2}}"),
        ("math", r"\boxed{\{1, 2\}}", r"\{1, 2\}"),
        ("math", r"The final answer is $2\sqrt{3}$. I hope", r"2\sqrt{3}"),
        ("math", r"\boxed{3} and \boxed{\frac{1}{", None),
        ("math", "We add 3 and\nget 5", None),
    ],
)
def test_extracts_the_answer(grader_name, reply, expected):
    assert ANSWER_FORMATS[grader_name].extract_answer(reply) == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("$18.00", "18"),
        ("18.", "18"),
        ("18.5", "18.5"),
        ("-18", "-18"),
        ("-$18", "-18"),
        ("180", "180"),
        ("1,000", "1000"),
        (r"\boxed{1{,}000} in 3 days", "1000"),
        ("It is 7, I think, yes", "7"),
        ("2*3=6\n\n#### 6\n\nQuestion: 9+9", "6"),
        ("The answer to this is 12, after 3 days", "12"),
        ("#### Step 1\nSo 20-5", None),
        ("Answer: She has 16 eggs.\n9 * 2 = $18.", "18"),
        ("**Answer:**\n1. She has 16 eggs\n2. She makes $18", "18"),
        ("Answer: $18\nbecause of 9 * 2", "18"),
        ("#### 18\nThe answer is right, as 9*2 shows", "18"),
        ("about .50", "0.5"),
        ("The answer is 1/2", "0.5"),
        (r"\boxed{-\frac{6}{4}}", "-1.5"),
        ("3/0", None),
        ("", None),
    ],
)
def test_extracts_the_final_number(reply, expected):
    assert ANSWER_FORMATS["number"].extract_answer(reply) == expected


@pytest.mark.parametrize("locale", ["en", "en_IN", "de", "fr", "de_CH", "ru"])
def test_parses_a_localized_number_whole(locale):
    generator = random.Random(locale)
    for _ in range(200):
        sign = generator.choice(["", "-"])
        integer_part = generator.randrange(1, 10 ** generator.randint(1, 9))
        value = f"{sign}{integer_part}.{generator.randrange(10)}5"
        reply = f"That makes {format_decimal(value, locale=locale)} in total."
        assert ANSWER_FORMATS["number"].extract_answer(reply) == value, reply


@pytest.mark.parametrize("grader_name", ANSWER_FORMATS)
def test_random_text_gives_no_answer_or_one_that_equals_itself(grader_name):
    pieces = [*'{}()$%\\.,-/" \n*:', "answer is", "\\boxed{", "####", "```", "A", "1", "5", "9" * 400, "1e999", "stars"]
    generator = random.Random(0)
    answer_format = ANSWER_FORMATS[grader_name]
    for _ in range(2000):
        reply = "".join(generator.choices(pieces, k=generator.randint(0, 8)))
        answer = answer_format.extract_answer(reply)
        assert answer is None or (answer and answer_format.is_equal(answer, answer))
    assert answer_format.extract_answer("") is None
