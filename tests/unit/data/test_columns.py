"""Column paths, IDs and chats."""

import re

from support.files import build_chat, build_parquet, list_demonstrations

from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool


def test_nested_fields_and_several_inputs(read_file):
    records = [{"q": {"stem": "Why?", "hints": [hint]}, "a.b": "c"} for hint in ("Think.", "")]
    pool = read_file("pool.parquet", build_parquet(records), input="q.stem,q.hints.0", output="a.b")
    assert list_demonstrations(pool) == [("q.stem: Why?\nq.hints.0: Think.", "c"), ("q.stem: Why?", "c")]


def test_ids_keep_their_type(read_file):
    assert read_file("pool.csv", "n,input,output\n007,a,b", id="n")[0].id == "007"
    assert read_file("pool.json", '[{"n": 7, "input": "a", "output": "b"}]', id="n")[0].id == 7
    pool = read_file("pool.jsonl", '{broken\n{"n": 7, "input": "a", "output": "b"}', id="n")
    assert (pool[0].id, pool.skipped_examples[0].id) == (7, -1)


def test_a_chat_keeps_its_earlier_turns_and_its_system_turn_is_the_context():
    chats = [
        [{"role": "system", "content": "Be brief."}, *build_chat("a", "b", "c", "d")],
        build_chat([{"type": "text", "text": "Look"}], "e"),
        build_chat([{"type": "image_url"}], "f"),
        build_chat("g"),
    ]
    pool = read_pool([{"messages": chat} for chat in chats], Settings(shots=0))
    assert [(*example.demonstration, example.context) for example in pool] == [
        ("user: a\nassistant: b\nuser: c", "d", "Be brief."),
        ("Look", "e", ""),
    ]
    assert re.search("row 2: .* image or an object; row 3: its answer is empty", pool.describe_skipped())
