"""Instructions, system turns, weights and tool calls in records."""

import json

import pandas as pd
import pytest
from support.files import build_chat, list_demonstrations

from shotcaller.config.settings import Settings
from shotcaller.config.sources import build_column_mappings, parse_queries, read_pool
from shotcaller.data.example import Example, build_prompt_parts
from shotcaller.prompts.task import Task

ALPACA_RECORDS = [
    {"instruction": "Translate to French", "input": "cat", "output": "chat"},
    {"instruction": "Name a colour", "input": "", "output": "red"},
    {"instruction": "Name a fruit", "output": "fig"},
    {"instruction": None, "input": "2+2", "output": "4"},
]
ALPACA_INPUTS = ["Translate to French\n\ncat", "Name a colour", "Name a fruit", "2+2"]
FUNCTION = {"name": "get_weather", "arguments": '{"unit":"C","city":"Łódź"}'}
CALL_TEXT = '{"name": "get_weather", "arguments": {"city": "Łódź", "unit": "C"}}'


def read_inputs(source, **settings):
    return [example.input for example in read_pool(source, Settings(shots=0, **settings))]


def read_replies(*replies):
    records = [
        {"messages": [*build_chat(str(index)), {"role": "assistant"} | reply]} for index, reply in enumerate(replies)
    ]
    return read_pool(records, Settings(shots=0))


def test_an_instruction_column_precedes_the_input_of_pool_rows_and_queries():
    assert read_inputs(ALPACA_RECORDS) == ALPACA_INPUTS
    assert read_inputs([{"Instruction": "Name a fruit", "output": "fig"}]) == ["Name a fruit"]
    mappings = build_column_mappings(Settings(), Task(), has_answers=False)
    assert [query.input for query in parse_queries([*ALPACA_RECORDS, "dog"], mappings)] == [*ALPACA_INPUTS, "dog"]


@pytest.mark.parametrize(
    "settings", [{"input": "input"}, {"output": "instruction"}, {"task": {"context": "instruction"}}]
)
def test_settings_that_name_the_columns_disable_the_instruction_column(settings):
    assert read_inputs(ALPACA_RECORDS[:1], **settings) == ["cat"]


@pytest.mark.parametrize(
    ("contexts", "query_context", "instruction", "expected"),
    [
        (["FR", "FR"], "FR", "", (["a", "a"], "q", "FR")),
        (["FR", "DE"], "FR", "", (["FR\n\na", "DE\n\na"], "FR\n\nq", "")),
        (["DE", ""], "FR", "", (["DE\n\na", "a"], "FR\n\nq", "")),
        (["FR", "DE"], None, "", (["FR\n\na", "DE\n\na"], "q", "")),
        (["FR", "FR"], None, "", (["a", "a"], "q", "FR")),
        (["FR", "FR"], None, "FR", (["a", "a"], "q", "")),
        ([None, ""], "FR", "", (["a", "a"], "q", "FR")),
        ([], "FR", "", ([], "q", "FR")),
    ],
)
def test_each_row_is_shown_with_its_own_context(contexts, query_context, instruction, expected):
    examples = [Example(0, "a", "b", context=context) for context in contexts]
    demonstrations, *query_parts = build_prompt_parts(examples, Example(1, "q", context=query_context), instruction)
    assert ([input_text for input_text, _ in demonstrations], *query_parts) == expected


def test_a_reply_with_zero_weight_or_an_invalid_call_is_reported():
    pool = read_replies(
        {"content": "rude", "weight": 0},
        {"content": "polite", "weight": 1},
        {"function_call": {"name": "f", "arguments": "{oops"}},
        {"tool_calls": [{"id": "x"}]},
    )
    assert list_demonstrations(pool) == [("1", "polite")]
    for reason in ("the weight 0", "not valid JSON", "with no name"):
        assert reason in pool.describe_skipped()


@pytest.mark.parametrize(
    ("reply", "content"),
    [
        ({"content": None, "tool_calls": [{"id": "x", "type": "function", "function": FUNCTION}]}, ""),
        ({"tool_calls": [{"function": FUNCTION | {"arguments": {"unit": "C", "city": "Łódź"}}}]}, ""),
        ({"content": "One moment.", "function_call": FUNCTION, "tool_calls": None}, "One moment."),
        ({"role": "function_call", "value": json.dumps(FUNCTION)}, ""),
    ],
)
def test_a_tool_call_is_the_answer_and_stays_a_call_in_messages(reply, content):
    (example,) = read_replies(reply)
    assert example.output == CALL_TEXT
    _, answer, result, _ = Task().build_messages([example.demonstration], "query")
    (call,) = answer["tool_calls"]
    assert (answer["content"], call["type"], call["function"]["name"]) == (content, "function", "get_weather")
    assert json.loads(call["function"]["arguments"]) == json.loads(FUNCTION["arguments"])
    assert (result["role"], result["tool_call_id"]) == ("tool", call["id"])


def test_text_that_spells_a_call_stays_text():
    for pool in (
        read_replies({"content": CALL_TEXT}),
        read_pool([{"input": "a", "output": CALL_TEXT}], Settings(shots=0)),
    ):
        assert Task().build_messages(list_demonstrations(pool), "query")[1] == {
            "role": "assistant",
            "content": CALL_TEXT,
        }


def test_earlier_calls_and_their_results_are_part_of_the_input():
    turns = [
        *build_chat("Weather?"),
        {"role": "assistant", "function_call": FUNCTION},
        {"role": "function", "content": "20"},
        {"role": "assistant", "content": "Warm"},
    ]
    pool = read_pool([{"messages": turns}], Settings(shots=0))
    assert list_demonstrations(pool) == [(f"user: Weather?\nassistant: {CALL_TEXT}\ntool: 20", "Warm")]


def test_parallel_calls_in_parquet_keep_their_own_arguments(tmp_path):
    calls = [{"name": "f", "arguments": {"x": 1}}, {"name": "g", "arguments": {"y": 2}}]
    reply = {"role": "assistant", "tool_calls": [{"function": call} for call in calls]}
    pd.DataFrame({"messages": [[*build_chat("Both"), reply]]}).to_parquet(tmp_path / "pool.parquet")
    for source in (tmp_path / "pool.parquet", pd.DataFrame({"messages": [[*build_chat("Both"), reply]]})):
        (example,) = read_pool(source, Settings(shots=0))
        assert example.output == json.dumps(calls)
    messages = Task().build_messages([example.demonstration] * 2, "query")
    assert len({message["tool_call_id"] for message in messages if message["role"] == "tool"}) == 4
