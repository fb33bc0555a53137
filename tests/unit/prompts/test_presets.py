"""The columns that each preset reads."""

import json

import pytest
from support import data

from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool, read_queries
from shotcaller.errors import ShotcallerError
from shotcaller.prompts.task_loader import PRESET_PATHS, load_task

COLUMNAR_CHOICES = {"question": "Wet?", "choices": {"text": ["sand", "rain"], "label": ["1", "2"]}}
NESTED_CHOICES = {
    "question": {"stem": "Wet?", "choices": [{"text": "sand", "label": "A"}, {"text": "rain", "label": "B"}]}
}
FLATTENED_CHOICES = {
    "instruction": "Choose: Wet?\n\nAnswer1: sand Answer2: rain\n\nAnswer format: answer1",
    "answer": "answer2",
}
REPORT_PAGE = {"pre_text": ["Up", "top."], "table": [["", "2020"], ["sales", "4"]], "post_text": ["End."]}
REPORT_TEXTS = "Up top.\n | 2020\nsales | 4\nEnd.\nQuestion: Half?", "divide(4, 2)\nThe answer is 2.0", "2"
OPTIONS_RECORD = {"question": "Wet?", "options": ["sand", "rain", "N/A"], "answer": "B"}
LETTERED_QUESTION = "Wet?\n(A) sand\n(B) rain"

# For each preset: the expected input, output and gold, then a record in each layout. A string is a line of text.
PRESET_CASES = {
    "plain": [("a", "b", "b"), {"input": "a", "output": "b"}],
    "reverse": [("a b", "b a", "b a"), {"input": "a b", "output": "b a"}],
    "repeat": [("a a", "a", "a"), {"input": "a a", "output": "a"}],
    "gsm8k": [("1+1", "So\n#### 2", "2"), {"question": "1+1", "answer": "So\n#### 2"}],
    "math": [
        ("x", r"So $\boxed{2}$.", "2"),
        {"problem": "x", "solution": r"So $\boxed{2}$."},
        {"reward_model": {"ground_truth": {"question": "x", "solution": r"So $\boxed{2}$."}}},
    ],
    "arc-challenge": [
        (LETTERED_QUESTION, "B", "B"),
        COLUMNAR_CHOICES | {"answerKey": "2"},
        NESTED_CHOICES | {"answerKey": "B"},
        FLATTENED_CHOICES,
    ],
    "commonsense-qa": [
        ("Wet? (A) sand (B) rain", "B", "B"),
        COLUMNAR_CHOICES | {"answerKey": "B"},
        NESTED_CHOICES | {"answerKey": "B"},
    ],
    "mmlu-pro": [
        (LETTERED_QUESTION, "The answer is (B).", "B"),
        OPTIONS_RECORD,
        OPTIONS_RECORD | {"cot_content": ""},
        OPTIONS_RECORD | {"cot_content": "A: The answer is (B)."},
    ],
    "amazon-review": [("Fine", "4", "4"), {"reviewText": "Fine", "overall": 4.0}, {"text": "Fine", "rating": 4}],
    "finqa": [
        REPORT_TEXTS,
        REPORT_PAGE | {"qa": {"question": "Half?", "program": "divide(4, 2)", "exe_ans": 2.0}},
        REPORT_PAGE | {"question": "Half?", "program": "divide(4, 2)", "answer": 2.0},
        REPORT_PAGE | {"question": "Half?", "program_re": "divide(4, 2)", "answer": "", "final_result": "2.0"},
    ],
    "sst2": [
        ("a joy", "positive", "positive"),
        "1 a joy",
        {"sentence": "a joy", "label": 1},
        {"text": "a joy", "label": "positive"},
    ],
    "sst2-symbolic": [("a bore", "x y z", "x y z"), "0 a bore", {"sentence": "a bore", "label": 0}],
    "language-id": [("Hoi", "Dutch", "dutch"), {"labels": "nl", "text": "Hoi"}],
    "language-id-symbolic": [
        ("Hoi", *[load_task("language-id-symbolic").label_names["nl"]] * 2),
        {"labels": "nl", "text": "Hoi"},
    ],
    "addsub": [
        ("1 + 2 ?", "3", "3"),
        {"sQuestion": "1 + 2 ? ", "lSolutions": ["3"]},
        {"input": "1 + 2 ?", "output_answer": "3"},
    ],
    "trec": [("Who: me ?", "human", "human"), "HUM:ind Who: me ?", {"text": "Who: me ?", "coarse_label": 3}],
    "banking77": [
        ("Where?", "card_arrival", "card arrival"),
        {"text": "Where?", "category": "card_arrival"},
        {"text": "Where?", "label": 11},
    ],
}


@pytest.mark.parametrize("preset", PRESET_PATHS)
def test_each_layout_of_a_preset_gives_the_same_example(preset, tmp_path):
    expected, *records = PRESET_CASES[preset]
    grader = load_task(preset).grader
    for record in records:
        if isinstance(record, str):
            path = tmp_path / "rows.txt"
            path.write_text(record)
        else:
            path = tmp_path / "rows.jsonl"
            path.write_text(json.dumps(record))
        (example,) = read_pool(path, Settings(task=preset, shots=1))
        assert (*example.demonstration, *grader.extract_golds(example)) == expected


@pytest.mark.parametrize(("preset", "input_columns"), [("mmlu-pro", "question,cot_content"), ("trec", "line")])
def test_the_input_setting_cannot_name_a_column_that_the_answer_comes_from(preset, input_columns):
    with pytest.raises(ShotcallerError, match="show each query its answer"):
        read_pool(data.make_records(3), Settings(task=preset, input=input_columns))


@pytest.mark.parametrize("preset", ["trec", "sst2"])
def test_a_line_without_a_label_is_all_input(preset, tmp_path):
    path = tmp_path / "queries.txt"
    path.write_text("10 reasons: why ?")
    queries = read_queries(str(path), Settings(task=preset), is_graded=False)
    assert [query.input for query in queries] == ["10 reasons: why ?"]


def test_symbolic_labels_are_distinct():
    assert len(set(load_task("language-id-symbolic").label_names.values())) == 20
