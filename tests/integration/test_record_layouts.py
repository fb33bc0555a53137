"""Tool calls, system turns and the user's own records, through each interface."""

import json

import pandas as pd
import pytest
from support.commands import run_job
from support.files import build_chat
from support.openai_server import run_scripted_server
from support.servers import start_endpoint

from shotcaller import Selector, evaluate

CITIES = ["Oslo", "Lima", "Rome"]


def build_reply(city):
    function = {"name": "get_weather", "arguments": json.dumps({"city": city})}
    return {"role": "assistant", "content": None, "tool_calls": [{"id": "x", "type": "function", "function": function}]}


def write_chats(path, cities):
    records = [{"messages": [*build_chat(f"Weather in {city}"), build_reply(city)]} for city in cities]
    path.write_text("\n".join(map(json.dumps, records)))
    return path


@pytest.fixture
def settings(tiny_model_path):
    return {"model": tiny_model_path, "select": "bm25", "shots": 2}


def test_a_tool_call_stays_a_call_through_every_interface(tmp_path, settings):
    pool = write_chats(tmp_path / "pool.jsonl", CITIES)
    queries = write_chats(tmp_path / "queries.jsonl", ["Oslo now"])
    (selection,) = Selector(pool, chat=True, **settings).select(["Weather in Oslo now"])
    assert [message["role"] for message in selection.messages] == ["user", "assistant", "tool"] * 2 + ["user"]
    functions = [call["function"] for message in selection.messages for call in message.get("tool_calls", ())]
    assert functions == [build_reply(CITIES[index])["tool_calls"][0]["function"] for index in selection.demo_ids]
    assert 'assistant\n{"name": "get_weather", "arguments": {"city": "Oslo"}}<|im_end|>' in selection.prompt

    with start_endpoint(pool, {}, chat=True, **settings) as endpoint:
        assert endpoint.post({"query": "Weather in Oslo now"}).json()["messages"] == selection.messages

    sent_messages = []

    def handle_request(request):
        sent_messages.append(json.loads(request.body)["messages"])
        return 200, {"choices": [{"message": build_reply("Oslo now"), "finish_reason": "tool_calls"}]}

    flags = settings | {"out": tmp_path / "out", "generator": "large"}
    run_job("select", pool=pool, queries=queries, openai_batch=True, **flags)
    assert json.loads((tmp_path / "out" / "openai-batch.jsonl").read_text())["body"]["messages"] == selection.messages
    with run_scripted_server(handle_request) as url:
        evaluation = evaluate(pool, queries, base_url=url, progress=False, **flags)
    assert sent_messages == [selection.messages]
    (result,) = evaluation.results.to_pylist()
    assert result["correct"]
    assert result["messages"][1]["tool_calls"] == selection.messages[1]["tool_calls"]


def test_each_chat_is_shown_with_its_own_system_turn(settings):
    def build_record(language, *texts):
        return {"messages": [{"role": "system", "content": f"Translate to {language}"}, *build_chat(*texts)]}

    selector = Selector(
        [build_record("German", "a cat", "Katze"), build_record("French", "a dog", "chien")], **settings
    )
    (selection,) = selector.select([build_record("French", "one dog")])
    contents = [message["content"] for message in selection.messages]
    assert contents[contents.index("Katze") - 1] == "Translate to German\n\na cat"
    assert contents[-1] == "Translate to French\n\none dog"
    assert "Input: Translate to German\n\na cat\nOutput: Katze" in selection.prompt


@pytest.mark.parametrize("index", [[2, 0, 1], [7, 7, 5]])
def test_a_selection_has_the_records_of_a_reordered_data_frame(settings, index):
    frame = pd.DataFrame({"input": CITIES, "output": ["NO", "PE", "IT"], "note": ["n", None, "i"]}, index)
    (selection,) = Selector(frame, **settings | {"shots": 1}).select(["Lima today"])
    assert selection.records == [{"input": "Lima", "output": "PE", "note": None}]
    assert frame.iloc[selection.demo_ids]["input"].tolist() == ["Lima"]
