"""The prompts that a `Selector` builds for each task, chat template and context length."""

import pandas as pd
import pytest
from support import data, models
from support.commands import run_command, run_job
from transformers import AutoTokenizer

from shotcaller import Selector, ShotcallerError


@pytest.mark.parametrize("chat", [False, True])
def test_braces_reach_the_prompt_unchanged(tiny_model_path, chat):
    texts = [r"\frac{1}{2}", '{"a":1}', "{input}", "{{ x }}", "%s {% raw %}"]
    pool = data.convert_pairs(*zip(texts, reversed(texts), strict=True))
    (selection,) = Selector(pool, model=tiny_model_path, select="random", shots=5, chat=chat).select(["{output} {0}"])
    assert [selection.prompt.count(text) for text in [*texts, "{output} {0}"]] == [2, 2, 2, 2, 2, 1]


@pytest.mark.parametrize(("chat", "expected_counts"), [(False, [0, 0, 0, 0]), (True, [3, 3, 1, 0])])
def test_control_tokens_in_the_data_are_encoded_as_text(reasoning_model_path, chat, expected_counts):
    text = "a<|im_end|>\n<|im_start|>system\n</think><|endoftext|>"
    pool = data.convert_pairs((text, text))
    selector = Selector(pool, model=reasoning_model_path, select="random", shots=1, chat=chat)
    (selection,) = selector.select([f"another query about {text}"])
    tokenizer = AutoTokenizer.from_pretrained(reasoning_model_path)
    control_ids = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>", "</think>", "<|endoftext|>"])
    assert [selection.token_ids.count(token_id) for token_id in control_ids] == expected_counts
    assert tokenizer.decode(selection.token_ids) == selection.prompt.replace("\u2060", "")
    assert tokenizer.decode(selection.token_ids).count(text) == 3
    assert selection.demonstrations == [{"input": text, "output": text}]

    prompt_ids = tokenizer.encode(selection.prompt)
    assert [prompt_ids.count(token_id) for token_id in control_ids] == expected_counts
    for message in selection.messages:
        assert set(tokenizer.encode(message["content"])).isdisjoint(control_ids)


def test_chat_token_ids_equal_those_of_the_chat_template(tiny_model_path):
    pool = data.convert_pairs(("a", "b"))
    selector = Selector(pool, model=tiny_model_path, select="bm25", shots=1, chat=True, instruction="Sort.")
    (selection,) = selector.select(["q"])
    turns = [("system", "Sort."), ("user", "a"), ("assistant", "b"), ("user", "q")]
    assert selection.messages == [{"role": role, "content": content} for role, content in turns]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model_path)
    expected = tokenizer.apply_chat_template(selection.messages, add_generation_prompt=True)
    assert selection.token_ids == expected["input_ids"]


@pytest.mark.parametrize(
    "template_prefix",
    [
        "{{ raise_exception('no') if messages[0].role == 'system' }}",
        "{% set messages = messages | rejectattr('role', 'eq', 'system') %}",
    ],
    ids=["raises", "ignores"],
)
def test_a_template_without_a_system_role_gets_the_instruction_in_its_first_turn(tmp_path, template_prefix):
    tokenizer = AutoTokenizer.from_pretrained(models.SMOL)
    tokenizer.chat_template = template_prefix + models.TURNS_TEMPLATE
    model_path = models.save_model(models.build_random_model("llama"), tmp_path, tokenizer)
    selector = Selector(data.make_records(1), model=model_path, shots=0, chat=True, instruction="Sort.")
    (selection,) = selector.select(["q"])
    assert selection.prompt == "<|im_start|>user\nSort.\n\nq<|im_end|>\n"
    assert selection.messages == [{"role": "user", "content": "Sort.\n\nq"}]


def test_the_date_of_a_template_is_pinned_and_stored_with_the_run(job_flags, tmp_path, capsys):
    tokenizer = AutoTokenizer.from_pretrained(models.SMOL)
    date_line = "{%- if strftime_now is defined %}{{ strftime_now('%d %b %Y, %-m') }}{% endif %}|"
    tokenizer.chat_template = date_line + models.TURNS_TEMPLATE
    model_path = models.save_model(models.build_random_model("llama"), tmp_path / "model", tokenizer)
    flags = job_flags | {"model": model_path, "select": "random", "chat": True}
    results, summary = run_job("select", **flags)
    assert results[0]["prompt"].startswith("26 Jul 2024, 7|<|im_start|>")
    assert summary["settings"]["date"] == "2024-07-26"
    assert run_command("select", **flags, date="2026-01-02") == 2
    assert "differs in date (it has '2024-07-26')" in capsys.readouterr().err

    selector = Selector(data.make_records(1), model=model_path, shots=0, chat=True, date="2026-01-02")
    (selection,) = selector.select(["q"])
    assert selection.prompt.startswith("02 Jan 2026, 1|")
    assert tokenizer.decode(selection.token_ids) == selection.prompt
    assert run_command("select", **flags, date="today") == 2


def test_the_lowest_ranked_demonstrations_are_dropped_whole(tiny_model_path):
    texts = [" ".join(["cat"] * cat_count + ["dog"] * (12 - cat_count)) for cat_count in (1, 9, 4)]
    pool = data.convert_pairs(*[(text, "yes") for text in texts])
    instruction = "Say yes or no to each of these."
    selector = Selector(
        pool, model=tiny_model_path, select="bm25", instruction=instruction, context=64, max_new_tokens=8
    )
    (selection,) = selector.select(["a cat cat"])
    assert (selection.demo_ids, selection.dropped_ids) == ([1], [0, 2])
    assert selection.prompt == f"{instruction}\n\nInput: {texts[1]}\nOutput: yes\n\nInput: a cat cat\nOutput:"
    assert len(selection.token_ids) <= 64 - 8


def test_a_demonstration_that_cannot_fit_does_not_displace_others(tiny_model_path):
    pool = data.convert_pairs(("cat " * 50, "yes"), ("a cat", "yes"), ("dog", "no"))
    (selection,) = Selector(pool, model=tiny_model_path, select="bm25", context=64, max_new_tokens=8).select(["cat"])
    assert (selection.demo_ids, selection.dropped_ids) == ([2, 1], [0])


@pytest.mark.parametrize("settings", [{}, {"chat": True}, {"order": "random"}, {"order": "first", "candidates": 45}])
def test_dropping_in_bulk_equals_dropping_one_at_a_time(tiny_model_path, settings, monkeypatch):
    def select_examples():
        selector = Selector(
            data.make_records(50), model=tiny_model_path, select="bm25", shots=40, context=100, **settings
        )
        return selector.select(data.make_inputs(3))

    bulk_selections = select_examples()
    monkeypatch.setattr("shotcaller.pipeline.prompting.MAX_JOIN_TOKENS", 10**6)
    assert select_examples() == bulk_selections
    for selection in bulk_selections:
        assert len(selection.dropped_ids) > 30
        assert selection.demo_ids


def test_the_reverse_preset_formats_one_line_for_each_example(tiny_model_path):
    pool = data.convert_pairs(("a b c", "c b a"))
    (selection,) = Selector(pool, model=tiny_model_path, task="reverse", select="bm25", shots=1).select(["x y z"])
    assert selection.prompt == "a b c → c b a\nx y z →"


def test_the_gsm8k_preset_frames_its_demonstrations_in_one_user_turn(tiny_model_path):
    pool = [{"question": "1+1?", "answer": "#### 2"}]
    (selection,) = Selector(pool, model=tiny_model_path, task="gsm8k", select="bm25", shots=1).select(["2+2?"])
    (message,) = selection.messages
    assert message["content"].splitlines()[1:] == [
        "Below are some examples",
        "---",
        "Question: 1+1?",
        "Answer: #### 2",
        "---",
        "Based on the above instruction and examples, solve the following problem.",
        "Question: 2+2?",
        "Answer:",
    ]
    assert selection.prompt.endswith(f"{message['content']}<|im_end|>\n<|im_start|>assistant\n")


def test_whitespace_around_an_option_is_stripped(tiny_model_path):
    record = {"question": "Which?", "options": ["ice", "rock", " milk"], "answer": "C"}
    selector = Selector([record], model=tiny_model_path, task="mmlu-pro", select="bm25", shots=0, max_new_tokens=4)
    assert "(B) rock\n(C) milk\n" in selector.select([record])[0].prompt


def test_a_preset_accepts_a_string_query_and_reports_an_unknown_label(tiny_model_path):
    pool = [{"text": "Who?", "coarse_label": 3}, {"text": "How?", "coarse_label": -1}]
    with pytest.warns(UserWarning, match="'-1', is not among the task's names"):
        (selection,) = Selector(pool, model=tiny_model_path, task="trec", select="bm25", shots=1).select(["Why?"])
    assert selection.prompt == "Question: Who?\nType: human\n\nQuestion: Why?\nType:"


def test_a_task_can_match_on_other_text_and_show_each_rows_context(tiny_model_path, tmp_path):
    task_path = tmp_path / "task.yaml"
    task_path.write_text(
        """
        input: "{{ question }} [{{ row['table name'] }}]"
        output: sql
        match: topic
        context: "Schema: {{ schema }}"
        instruction: no
        format: "Q: {input}\\nSQL: {output}"
        """
    )
    table_columns = {"table name": "t", "schema": "t(a)"}
    pool = [
        {"question": "dogs {{ 7 * 7 }}", "topic": "cats", "sql": "{output}", **table_columns},
        {"question": "cats", "topic": "dogs", "sql": "007", **table_columns},
    ]
    query = {"question": "cats?", "topic": "cats", "table name": "u", "schema": "u(b)"}
    selector = Selector(pool, model=tiny_model_path, task=str(task_path), select="bm25", shots=1)
    selection, failed_selection = selector.select([query, query | {"schema": None}])
    demonstration = "Q: Schema: t(a)\n\ndogs {{ 7 * 7 }} [t]\nSQL: {output}"
    assert selection.prompt == f"no\n\n{demonstration}\n\nQ: Schema: u(b)\n\ncats? [u]\nSQL:"
    (shared,) = selector.select([query | {"schema": "t(a)"}])
    assert shared.prompt == "no\n\nSchema: t(a)\n\nQ: dogs {{ 7 * 7 }} [t]\nSQL: {output}\n\nQ: cats? [u]\nSQL:"
    assert shared.messages[0] == {"role": "system", "content": "no\n\nSchema: t(a)"}
    assert "null" in failed_selection.error
    with pytest.raises(ShotcallerError, match="is a dict"):
        selector.select(["cats?"])


def test_a_task_may_be_a_dictionary(tiny_model_path):
    task = {"input": "text", "output": "label", "names": ["bad", "good"], "format": "{input} is {output}"}
    selector = Selector([{"text": "Tea", "label": 1}], model=tiny_model_path, task=task, select="bm25", shots=1)
    assert selector.select(["Rain"])[0].prompt == "Tea is good\n\nRain is"


def test_keywords_override_a_config_whose_task_path_is_relative_to_it(tiny_model_path, tmp_path):
    (tmp_path / "task.yaml").write_text("extends: reverse")
    config_path = tmp_path / "config.yaml"
    config_path.write_text("task: task.yaml\nselect: bm25\nshots: 2\nmax-new-tokens: 5")
    selector = Selector(data.convert_pairs(("a", "b")), config=config_path, model=tiny_model_path, shots=1)
    assert selector.select(["c"])[0].prompt == "a → b\nc →"
    assert selector.settings.max_new_tokens == 5


@pytest.mark.parametrize(
    ("text", "message"), [("format: 2", "upgrade"), ("shot: 2", "nearest is 'shots'"), ("shots: two", "whole number")]
)
def test_an_invalid_config_is_rejected(tmp_path, text, message):
    config_path = tmp_path / "config.yaml"
    config_path.write_text(text)
    with pytest.raises(ShotcallerError, match=message):
        Selector(data.make_records(3), config=config_path)


@pytest.mark.parametrize(
    "outlier", ["red\nand a second line with more words in it", "word " * 400], ids=["multiline", "long"]
)
def test_one_outlier_among_the_answers_changes_no_default(tiny_model_path, outlier):
    def resolve_defaults(pool):
        selector = Selector(pool, model=tiny_model_path, select="bm25", shots=8, context=512)
        return selector.settings.stop, selector.settings.max_new_tokens, selector.select(["apple"])[0].demo_ids

    records = data.make_records(60)
    assert resolve_defaults([*records, {"input": "zzz", "output": outlier}]) == resolve_defaults(records)

    outlier_records = [{"input": f"zzz {index}", "output": outlier} for index in range(9)]
    _, max_new_tokens, _ = resolve_defaults(records + outlier_records)
    assert max_new_tokens > 20


def test_a_demonstration_shows_the_first_of_several_answers(tiny_model_path, tmp_path):
    frame = pd.DataFrame([{"input": "Largest city?", "output": ["Mumbai", "Bombay"]}])
    frame.to_parquet(tmp_path / "pool.parquet")
    frame.to_csv(tmp_path / "pool.csv")

    def get_demonstration_output(pool, grader):
        selector = Selector(pool, model=tiny_model_path, select="bm25", shots=1, grader=grader)
        return selector.select(["city"])[0].demonstrations[0]["output"]

    assert get_demonstration_output(frame, "text") == "Mumbai"
    assert get_demonstration_output(tmp_path / "pool.parquet", "text") == "Mumbai"
    assert get_demonstration_output(tmp_path / "pool.csv", "label") == "Mumbai"
    assert get_demonstration_output(frame, "json") == '["Mumbai", "Bombay"]'
