"""Replies as models write them, with their expected outcomes, and helpers that grade them."""

# ruff: noqa: RUF001

import json
import random
from typing import NamedTuple

from shotcaller.data.example import Example
from shotcaller.graders.registry import create_grader

CORRECT = "correct"
WRONG = "wrong"
UNANSWERED = "unanswered"


class ReplyCase(NamedTuple):
    grader_name: str
    gold: str | list
    reply: str
    expected: str  # CORRECT, WRONG or UNANSWERED


def get_outcome(result):
    """Return `CORRECT`, `WRONG` or `UNANSWERED` for the result columns `result`, which must have no error."""
    assert result["error"] is None
    if result["correct"]:
        return CORRECT
    return UNANSWERED if result["answer"] is None else WRONG


def grade_reply(grader_name, gold, reply, finish_reason=None, labels=()):
    """Return the outcome of `reply`. `gold` may be a list of correct answers, and `labels` are other known labels."""
    if isinstance(gold, str):
        query = Example(0, "question", gold)
    else:
        query = Example(0, "question", gold=json.dumps([str(answer) for answer in gold]))
    grader = create_grader(grader_name).with_labels(Example(0, "", label) for label in labels)
    return get_outcome(grader.grade_output(reply, query, finish_reason).to_columns())


def build_cases(grader_name, gold, *, correct=(), wrong=(), unanswered=()):
    replies_by_outcome = {CORRECT: correct, WRONG: wrong, UNANSWERED: unanswered}
    return [
        ReplyCase(grader_name, gold, reply, expected)
        for expected, replies in replies_by_outcome.items()
        for reply in replies
    ]


STRUCTURED_CASES = [
    *build_cases(
        "json",
        '{"city": "Oslo", "days": [1, 2]}',
        correct=[
            '{\n  "days": [\n    1,\n    2\n  ],\n  "city": "Oslo"\n}',
            '```json\n{"city": "Oslo", "days": [1, 2]}\n```',
            'Here is the JSON you asked for.\n\n{"city": "Oslo",\n "days": [1, 2]}',
            'Answer: {"city": "Oslo", "days": [1, 2]}',
            '{"city": "Oslo", "days": [1, 2]}\n\nI left out {} and [3], see [1].',
            'I get {"city": "Oslo", "days": [1, 2]} for that.',
            '```\n{"city": "Rome"}\n```\nSorry, it should be:\n```json\n{"city": "Oslo", "days": [1, 2]}\n```',
        ],
        wrong=['{"result": {"city": "Oslo", "days": [1, 2]}}'],
        unanswered=[
            '{"result": {"city": "Oslo", "days": [1, 2]}',
            '{"result": {"city": "Oslo", "days": [1, 2]}, oops}',
            'Either {"city": "Oslo", "days": [1, 2]} or {"city": "Rome"}.',
        ],
    ),
    *build_cases("json", '{"text": "The answer is 5. Ok"}', correct=['Sure:\n{"text": "The answer is 5. Ok"}\nDone.']),
    *build_cases(
        "text",
        "SELECT a FROM t",
        correct=["```sql\nSELECT a FROM t\n```", "\n```\nSELECT a FROM t\n```\n", "\n\nSELECT a FROM t"],
        wrong=["select a from t", "Here:\n```sql\nSELECT a FROM t\n```", "SELECT a FROM t\nWHERE b"],
    ),
]
REASONING_CASES = build_cases(
    "number",
    "9",
    correct=[
        "[THINK]Maybe the answer is 7. No.[/THINK]9",
        "<|channel|>analysis<|message|>The answer is 7.<|end|><|start|>assistant<|channel|>final<|message|>9<|return|>",
        "analysisThe answer is 7.assistantfinal9",
        "<|channel>thought\nThe answer is 7.<channel|>9",
        "The answer is 7.\nInput: no\n</think>\n\n9",
        "Let me see. <think>The answer is 7.</think> It is 9.",
    ],
    unanswered=["[THINK]Maybe 9, or", "<|channel|>analysis<|message|>It is 9", "<|channel>thought\n9", "<think>9"],
)
NUMBER_CASES = [
    *build_cases("number", "3,5", correct=["3.5", "3,5", "３．５", "7/2", "3½"], wrong=["9,5", "5"]),
    *build_cases(
        "number",
        "5",
        correct=["€5", "- 5", "It is 5, not 6.", "5 apples (2 + 3)", "It is 5 because 2 + 3 makes it."],
        wrong=["–5", "-€5", "€-5", "−5", "negative 5", "0.5", "5k"],
        unanswered=["3:5", "1,2,5", "2^5", r"\sqrt{5}", r"5\pi", "4-5", "v1.5", "It is not 5.", "1/2/5"],
    ),
    *build_cases("number", "2400", correct=["2 400 euros", "2\u202f400", "2'400", "Rs. 2,400"]),
    *build_cases("number", "1250.5", correct=["1.250,50", "1,250.50", "1 250,5"]),
    *build_cases("number", "125000", correct=["1,25,000", "12.5万"]),
    *build_cases("number", "42", correct=["৪২", "٤٢", "答案是42。", '{"answer": 42}']),
    *build_cases(
        "number",
        "41",
        correct=[
            "The answer is 50 - 9 = 41.",
            "The answer is 60 - 19, which is 41",
            "The answer is 41. This answer is correct because 50 - 9 gives it.",
            "The answer is 41, which is 9 less than 50.",
            "The answer is 41 = 50 - 9.",
            "The answer is that she keeps 41 of them.",
            "So she keeps **41 apples** after 2 days.",
            "If the answer is 40, one is left over. So she keeps 41.",
        ],
    ),
    *build_cases("number", "56", correct=["We need the answer: 18 + 38\nSo the answer (in dollars) is 56."]),
    *build_cases("number", "14", correct=[r"It is $\boxed{14}$. I put it in \boxed{} as asked."]),
    *build_cases("number", "36", correct=["36 cm^2.", "36 kg of CO2.", "36 m²", r"\boxed{36 \text{ cm}^{2}}"]),
    *build_cases("number", "30000", correct=["3 x 10^4", r"$3 \times 10^{4}$", "3×10⁴", "3e4"]),
    *build_cases("number", "2500000", correct=["2.5 million", "The answer is $2.5 million."]),
    *build_cases("number", "2.5", correct=["2 1/2", r"\boxed{2\frac{1}{2}}", "The answer is 5/2 or 2.5."]),
    *build_cases(
        "number",
        "12",
        correct=["The answer is 12 hours or 720 minutes."],
        unanswered=[
            "The answer is 12 or 13.",
            "The answer is 13 or maybe 12.",
            "It is between 11 and 12.",
            r"It is \boxed{11} or \boxed{12}.",
            "The answer is 12 apples or 13 apples.",
        ],
    ),
    *build_cases("finqa", "2.5", correct=["The answer is $2.5 million."]),
    *build_cases(
        "rating",
        "4",
        correct=[
            "On a scale of 1 to 5, I give it 4.",
            "Rating (1-5): 4",
            "**Rating:** 4/5",
            "Four stars.",
            "On a scale from 1 to 5, where 5 is best, it is a 4.",
        ],
        unanswered=[
            "Rating: 4-5",
            "On a scale of 1 to 10, I give it 4.",
            "3 or 4 stars",
            "Rate it from 1 to 5.",
            "1. This review is not rated.",
        ],
    ),
]
MATH_CASES = [
    *build_cases(
        "math", "41", correct=["The answer is **41** apples.", "The answer is 50 - 9 = 41.", "So $x$ is $41$."]
    ),
    *build_cases("math", "56", correct=[r"So far \boxed{18}. That omits a term." + "\nFinal answer: $56$"]),
    *build_cases("math", "14", correct=[r"It is $\boxed{14}$. I put it in \boxed{} as asked."]),
    *build_cases("math", "7", correct=[r"So $n = \boxed{7}$. We can check our answer: $7 \cdot 13 = 91$."]),
    *build_cases("math", "12", unanswered=["The answer is 12 or 13."]),
    *build_cases(
        "math",
        r"The roots are $\boxed{2}$ and $\boxed{-6}$.",
        correct=[r"\boxed{-6, 2}", r"$x = \boxed{-6}$ or $x = \boxed{2}$", "The answers are $2$ and $-6$."],
        wrong=[r"\boxed{9} and \boxed{-6}", r"\boxed{-6}"],
    ),
    *build_cases("math", r"One is $\boxed{45}$. Then the third is $\boxed{75}$.", correct=["75"], wrong=["45, 75"]),
]
LABEL_CASES = [
    *build_cases(
        "label",
        "billing",
        correct=[
            "**Answer:**\nbilling",
            "**billing** - it mentions a fee",
            "billing\n\nThis answer is based on the fee.",
            "It asks about a fee.\nLabel: billing",
            "It asks about a fee.\nQueue: Billing",
            "The category of this ticket is most likely billing, since it mentions a fee.",
            "This ticket is about billing because it is not a delivery.",
            "Answer: shipping\nWait, no. Final answer: billing",
        ],
        wrong=["not billing", "billing\nNo, wait. Answer: refund"],
        unanswered=["billing or shipping", "The answer is billing or shipping.", "I do not think that it is billing."],
    ),
    *build_cases("label", "caf\u00e9", correct=["Cafe\u0301"]),
    *build_cases("label", "iade", correct=["İade"]),
    *build_cases("label", "正面", correct=["正面。", "答案：正面"]),
    *build_cases("label", "U.S. news - other", correct=["The answer is U.S. news - other."], wrong=["U.S. news"]),
]
CHOICE_CASES = [
    *build_cases(
        "choice",
        "C",
        correct=[
            "Answer: c",
            r"Answer: \(C\)",
            "<answer>C</answer>",
            "### Final Answer\nC",
            "答案是C",
            "Answer：C",
            "（C）",
            "It is not (A), so it must be (C).",
            "(A) is wrong. (C) fits.",
            'The answer is (C). I end with "The answer is (X)", where X is the letter.',
        ],
        wrong=["The answer is A and C."],
        unanswered=["It is not (C).", "The answer is (A) fog or (C) hail.", "(C) is incorrect."],
    ),
    *build_cases("choice", "D", correct=[r"So far \boxed{B}. That ignores friction." + "\nFinal answer: D"]),
    *build_cases(
        "choice",
        "B",
        correct=[r"$\boxed{E = \frac{1}{2} C V^2}$." + "\n\n**Answer: B**", "Only that gas is inert.\n\nB"],
        unanswered=[r"$\boxed{B = \mu_0 n I}$"],
    ),
    *build_cases("choice", "BD", correct=["BD", "The answer is D and B.", "Answer: (B), (D)"], wrong=["B"]),
    *build_cases("choice", "A, C", correct=["AC", "Answer: C, A"], wrong=["A"]),
    *build_cases("choice", "B D", correct=["B D", r"\boxed{DB}"], wrong=["The answer is B."]),
    *build_cases("choice", "M", correct=["M", "The answer is (M)."], wrong=["K"]),
]
MULTIPLE_GOLD_CASES = [
    *build_cases("text", ["Mumbai", "Bombay"], correct=["Mumbai", "Bombay"], wrong=["Delhi"]),
    *build_cases("label", ["Mumbai", "Bombay"], correct=["mumbai.", "The answer is Bombay."], wrong=["Delhi"]),
    *build_cases("number", [1900, 1901], correct=["1900", "In 1901."], wrong=["1902"]),
]
PROSE_CASES = [
    *build_cases(
        "number",
        "64",
        correct=[
            "The answer is 60. Wait, I forgot the 4 extra glasses. So it should be 64.",
            "**Answer: 64**\n\n(If every glass is discounted, then the answer is 48.)",
            "The intuitive answer is 60, but it actually costs 64.",
            '{"answer": 64, "confidence": 0.95}',
            "She makes $64 a day.\n\n**Check:** 9 + 3 + 4 = 16",
            "$64. She has 32 eggs and sells each for $2.",
            "32 * $2 = $64.\n\nSo he makes $64 a week by renting it out for $2 an hour.",
            "He pays $64 for 5 kg.",
            "Answer: 32 eggs are sold.\n32 * 2 = 64",
            "32 eggs are sold. That makes 32 * 2 = 64.",
            "The answer is 60. If we add the tax, the final answer is 64.",
            "She makes $64. Let me know if I made a mistake, as I cannot calculate taxes.",
            "The change was 64 from 2016 to 2017 [1].",
        ],
        wrong=["The answer is 64 and a half.", "It is $64M."],
        unanswered=[
            "The answer is more than 64.",
            "I cannot determine the price of the 64 shirts.",
            "The answer is 64 hours and 30 minutes.",
            "The answer is 64 squared.",
            "He is 5'64.",
        ],
    ),
    *build_cases("number", "0.6666666666666666", correct=["2/3"], wrong=["0.6666667"]),
    *build_cases("finqa", "-94", correct=["Answer: $(94) million"]),
    *build_cases(
        "rating",
        "4",
        correct=["4 of 5 stars", "★★★★☆", "4 stars rather than 5 stars", "Overall: 4/5\nValue rating: 3/5"],
        unanswered=["This is not a 4-star review.", "It broke after 4 days.", "4 and a half stars"],
    ),
    *build_cases(
        "choice",
        "C",
        correct=["C is the correct answer.", "I would go with C.", "The answer is B. Wait, no, it's C.", "故选C。"],
        wrong=["Answer:\n- C. Iron\n- D. Copper"],
        unanswered=["Option (C) cannot be right.", "The answer is C (or D, depending on the reading)."],
    ),
    *build_cases(
        "label", "positive", correct=['{"sentiment": "positive"}', "This is a positive review.", "Positive 😊"]
    ),
    *build_cases("json", '{"text": "use <think> and </think>"}', correct=['{"text":"use <think> and </think>"}']),
    *build_cases(
        "math",
        "14",
        correct=[
            "Therefore, $x = 14.$",
            "The maximum is $14$ when $x$ is $7$.",
            "So the remainder when $45$ is divided by 31 is 14.",
            "We expand it.\n$f(-2) = 20 - 6$\n$f(-2) = 14$",
            "So there are 14 divisors of $n$.",
            "The answer is 14 because $x = 7$.",
            r"\boxed{14 \text{ cm}^2}",
        ],
        wrong=[r"\boxed{14m}", r"\boxed{14 \text{ million}}"],
        unanswered=["The answer is not $14$."],
    ),
    *build_cases("math", r"2\sqrt{3}", correct=["The answer is 2√3."]),
    *build_cases("math", "2, -6", correct=[r"\boxed{2} \quad \text{and} \quad \boxed{-6}", "Answer: x = 2 or x = -6"]),
    *build_cases(
        "math",
        r"1.6 \times 10^{-19}",
        correct=[r"\boxed{16 \cdot 10^{-20}}"],
        wrong=[r"\boxed{3.2 \cdot 10^{-19}}", "0"],
    ),
    *build_cases("math", "east", correct=[r"\boxed{\text{East}}"], wrong=["seat"]),
    *build_cases("math", "4:30", wrong=[r"\boxed{2:15}"]),
    *build_cases("math", "52_8", wrong=[r"\boxed{52_6}"]),
]
REPLY_CASES = [
    *PROSE_CASES,
    *STRUCTURED_CASES,
    *REASONING_CASES,
    *NUMBER_CASES,
    *MATH_CASES,
    *LABEL_CASES,
    *CHOICE_CASES,
    *MULTIPLE_GOLD_CASES,
]

# For each grader that extracts an answer: a gold, then answers that are correct and wrong.
SAMPLE_ANSWERS = {
    "number": ("1250.5", ["1,250.50", "$1250.5", "2501/2"], ["-1250.5", "250.5"]),
    "finqa": ("0.155", ["15.5%", "0.155"], ["15.5", "yes"]),
    "rating": ("4", ["4", "4 stars", "4/5"], ["5", "2 stars"]),
    "choice": ("C", ["C", "(C)"], ["A", "(I)", "BC"]),
    "label": ("card_lost", ["card_lost", "Card lost"], ["card_found"]),
    "json": ('{"a": [1, "b"]}', ['{"a":[1.0,"b"]}'], ['{"a": [1]}', '[1, "b"]']),
    "math": (r"\frac{1}{2}", [r"\frac{1}{2}", "0.5"], [r"\frac{1}{3}", "2"]),
}
EMPHASES = ["{}", "**{}**", "*{}*", "`{}`", "__{}__"]
WRAPPERS = [
    "{}",
    "{}.",
    "Answer: {}",
    "**Answer:** {}",
    "The answer is {}.",
    "So the final answer is:\n\n{}",
    "### Final Answer\n{}",
    "<answer>{}</answer>",
    "```\n{}\n```",
]
PREAMBLES = ["", "Sure!", "Let me work through this.", "I checked all 3 examples first.", "<think>Answer: 7</think>"]
REMARKS = ["", "I hope this helps!", "This answer is based on the 2 examples.", "Let me know if the answer is unclear."]


def generate_wrapped_cases(grader_name, count=400):
    """Yield `count` cases that state a sample answer with random emphasis, wrapping, preamble and closing remark."""
    generator = random.Random(grader_name)
    gold, correct_answers, wrong_answers = SAMPLE_ANSWERS[grader_name]
    for _ in range(count):
        answer = generator.choice(correct_answers + wrong_answers)
        statement = generator.choice(WRAPPERS).format(generator.choice(EMPHASES).format(answer))
        separator = generator.choice(["\n", "\n\n"])
        reply = separator.join([generator.choice(PREAMBLES), statement, generator.choice(REMARKS)])
        yield ReplyCase(grader_name, gold, reply, CORRECT if answer in correct_answers else WRONG)
