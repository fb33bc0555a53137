"""Task files and task dictionaries."""

import pytest
from support import data

from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.data.example import Example
from shotcaller.errors import ShotcallerError
from shotcaller.prompts.task_loader import load_task


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("instructions: x", "unknown key 'instructions'; the nearest is 'instruction'"),
        ("format: '{output} {input}'", "must hold {input} once"),
        ("input: {{ a }}", "not valid YAML"),
        ("format: {input}", "needs quotes"),
        ("input: '{{ a'", "template .* is not valid"),
        ("input: '{{ input }} {{ output }}'", "show each query its answer"),
        ("input: '{{ row[\"output\"].lower() }}'", "show each query its answer"),
        ("{input: '{{ qa }}', output: qa.a}", "show each query its answer"),
        ("{context: y, output: '{{ y | trim }}'}", "show each query its answer"),
        ("input: []", "empty column name"),
        ("chat: true\nchat: false", "'chat' twice"),
        ("match: output", "show each query its answer"),
        ("context: story", r"no column 'story' \(the task's context\)"),
        ("input: '{{ input.__class__ }}'", "template fails"),
        ("chat: maybe", "true or false"),
        ("max_new_tokens: 0", "at least 1"),
        ("frame: one", "two texts"),
        ("layouts: text", "must be a list"),
        ("layouts: [{inputs: a}]", "nearest is 'input'"),
        ("extends: task.yaml", "extends itself"),
        ("", "key: value"),
    ],
)
def test_an_invalid_task_file_is_rejected(tmp_path, text, message):
    path = tmp_path / "task.yaml"
    path.write_text(text)
    with pytest.raises(ShotcallerError, match=message):
        read_pool(data.make_records(3), Settings(task=str(path)))


def test_a_dictionary_gives_the_same_task_as_a_file(tmp_path):
    path = tmp_path / "task.yaml"
    path.write_text(
        """
        extends: gsm8k
        input: [title, body]
        names: {0: no, 1.5: 7, true: yes}
        format: "Q: {input}\\nA: {output}"
        frame: [before, after]
        chat: false
        stop: END
        max_new_tokens: 9
        grader: label
        """
    )
    dictionary = {
        "extends": "gsm8k",
        "input": ("title", "body"),
        "names": {0: "no", 1.5: 7, True: "yes"},
        "format": "Q: {input}\nA: {output}",
        "frame": ("before", "after"),
        "chat": False,
        "stop": "END",
        "max_new_tokens": 9,
        "grader": "label",
        "instruction": None,
    }
    assert load_task(dictionary) == load_task(path)


def test_paths_in_a_dictionary_start_at_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "base.yaml").write_text("instruction: Count.")
    (tmp_path / "scoring.py").write_text("def score_answer(output, row):\n    return 0.5")
    monkeypatch.chdir(tmp_path)
    task = load_task({"extends": "base.yaml", "grader": "scoring.py:score_answer"})
    assert task.instruction == "Count."
    assert task.grader.grade_output("a", Example(0)).score == 0.5


def test_the_grader_of_a_dictionary_may_be_a_function():
    task = load_task({"grader": lambda output, row: output == "a"})
    assert task.grader.grade_output("a", Example(0)).is_correct


@pytest.mark.parametrize(
    ("dictionary", "message"),
    [
        ({"instructions": "x"}, "`task` has the unknown key 'instructions'; the nearest is 'instruction'"),
        ({1: "x"}, "unknown key '1'"),
        ({"format": "{output} {input}"}, "`format` in `task` must hold {input} once"),
        ({"chat": "maybe"}, "true or false"),
        ({"max_new_tokens": 0}, "at least 1, got 0"),
        ({"max_new_tokens": 2.5}, "whole number"),
        ({"stop": [""]}, "empty string"),
        ({"frame": "one"}, "two texts"),
        ({"layouts": object()}, "must be a list"),
        ({"layouts": [{"inputs": "a"}]}, "nearest is 'input'"),
        ({"instruction": len}, "`instruction` in `task` must be text"),
        ({"grader": ["text"]}, "`grader` in `task` must be text"),
        ({"extends": "absent.yaml"}, "does not exist"),
    ],
)
def test_an_invalid_dictionary_is_rejected(dictionary, message):
    with pytest.raises(ShotcallerError, match=message):
        load_task(dictionary)


def test_a_name_that_is_too_long_for_a_path_is_an_unknown_preset():
    with pytest.raises(ShotcallerError, match="no task file or preset"):
        load_task("a" * 5000)
