"""Which pool rows are copies of a query, and which files of a pool hold the queries."""

import numpy as np
import pytest
from support import data

from shotcaller import ShotcallerError
from shotcaller.config.settings import Settings
from shotcaller.config.sources import load_pool
from shotcaller.data.chats import extract_input
from shotcaller.data.copies import hash_input
from shotcaller.data.example import Example


def build_chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.mark.parametrize(
    ("text", "other_text"),
    [
        ("What's my PIN?", "What\u2019s my pin"),
        ("What's my PIN?", "What's my PIN?\u200b"),
        ("What's my PIN?", "\ufeffwhats my\u00a0P\u00adIN ?!"),
        ("My top-up isn't working.", "My top up isnt working"),
        ("It was reverted.  Why?", "It was reverted, why\u2026"),
        ("Question: Why?\nAnswer:", "Question: why\nAnswer:"),
        ('He said "no."', "He said \u201cno\u201d"),
        ("2 + 2", "\uff12\uff0b\uff12"),
        ("5 - 3", "5\u22123"),
        ("caf\u00e9 \ufb01le", "CAFE\u0301 file"),
        ("你好\uff0c世界\u3002", "你好, 世界"),
        ("\u00bfQué es?", "qué es"),
    ],
)
def test_texts_are_copies(text, other_text):
    assert hash_input(text) == hash_input(other_text)


@pytest.mark.parametrize(
    "texts",
    [
        ["2+2", "2-2", "2*2", "22", "2 2", "2.2", "2,2", "2\u00b2"],
        ["C", "C++", "C#"],
        ["1", "-1", ".1", "1%", "$1", "1!"],
        ["x-y", "xy", "x!=y", "x=y", "!x", "x"],
        ["f'(x)", "f(x)"],
        ["?", "!", "...", ". . .", ".- ...", ".- ."],
        ["si", "s\u00ed"],
        ["great \U0001f600", "great \U0001f620", "great :)", "great :("],
    ],
)
def test_texts_are_distinct(texts):
    assert len(set(map(hash_input, texts))) == len(texts)


def test_a_chat_is_a_copy_of_each_query_that_it_answers():
    chats = [
        build_chat("Q0", "A0"),
        build_chat("Q1?", "A1", "Q2", "A2", "Why?", "A3"),
        build_chat("Q1?", "A1", "Q2", "A2", "Why?", "A3"),
        build_chat("Q4", "A4", "Q4", "A5", "Why?", "A6"),
    ]
    pool = load_pool([{"messages": chat} for chat in chats], Settings())

    def find_copies(pool, *texts):
        return pool.find_copies(Example(0, extract_input(build_chat(*texts)))).tolist()

    assert find_copies(pool, "q1") == find_copies(pool, "Q2") == find_copies(pool, "Q1", "A1", "Q2") == [1]
    assert find_copies(pool, "Q1", "A1", "Q2", "A2", "why") == [1]
    assert find_copies(pool, "Q4") == [2]
    assert find_copies(pool, "A1") == find_copies(pool, "Q5", "A5", "Why?") == []
    subset = pool.select_subset(np.array([True, False, True]))
    assert (find_copies(subset, "Q1"), find_copies(subset, "Q4")) == ([], [1])


def test_copies_stay_in_the_pool():
    records = data.convert_pairs(("Why?", "a"), ("why", "a"), ("Why? ", "a"))
    assert [example.id for example in load_pool(records, Settings())] == [0, 1]


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    data.write_csv(tmp_path / "data/train.csv", data.convert_pairs(("train", "a")))
    test_path = tmp_path / "data/test.csv"
    data.write_csv(test_path, data.convert_pairs(("test", "b")))
    (tmp_path / "symbolic.csv").symlink_to(test_path)
    (tmp_path / "hard.csv").hardlink_to(test_path)
    (tmp_path / "alias").symlink_to(tmp_path / "data")


def read_inputs(pool_path, query_path):
    return [example.input for example in load_pool(pool_path, Settings(), query_source=query_path)]


@pytest.mark.usefixtures("data_directory")
@pytest.mark.parametrize("pool_path", ["data/*.csv", "data", "data/**", "alias/*.csv"])
@pytest.mark.parametrize("query_path", ["data/test.csv", "data/te*", "alias/test.csv", "symbolic.csv", "hard.csv"])
def test_a_glob_or_a_directory_excludes_the_files_of_the_queries(pool_path, query_path, caplog):
    assert read_inputs(pool_path, query_path) == ["train"]
    assert "test.csv out of the pool, because it holds the queries" in caplog.text


@pytest.mark.usefixtures("data_directory")
def test_only_an_explicit_pool_may_consist_of_the_queries():
    assert read_inputs("data/test.csv", "symbolic.csv") == ["test"]
    assert read_inputs("data/*.csv", "data/*.csv") == ["test", "train"]
    with pytest.raises(ShotcallerError, match="matches only the files of the queries"):
        read_inputs("data/te*", "data/test.csv")
