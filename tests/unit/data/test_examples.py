"""Pools as sequences, their digests, and the records that they keep."""

import math
import pickle
import threading
from collections.abc import Sequence
from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import pytest
from support.files import FILES, RECORDS

from shotcaller.data import store
from shotcaller.data.columns import ColumnMapping
from shotcaller.data.example import Example
from shotcaller.data.pool import Pool
from shotcaller.data.readers import read_examples

MAPPING = ColumnMapping(("input",), "output")


def build_pool(source, mapping=MAPPING, **options):
    return Pool(read_examples(source, [mapping], **options))


@pytest.mark.parametrize("keep_records", [False, True])
def test_a_pool_is_a_sequence(monkeypatch, keep_records):
    monkeypatch.setattr(store, "CHUNK_ROWS", 2)
    pool = build_pool([RECORDS[0], RECORDS[0], {"input": "no answer"}, *RECORDS[1:]], keep_records=keep_records)
    examples = list(pool)
    assert isinstance(pool, Sequence)
    assert [example.id for example in examples] == [0, 3, 4, 5, 6]
    assert [len(chunk) for chunk in pool.iter_chunks()] == [2, 2, 1]
    for index in (0, 4, -1, -5, np.int64(2), slice(1, 3), slice(None, None, -2), slice(4, 1), slice(-2, 99)):
        assert pool[index] == examples[index]
    assert pool.index(examples[3]) == 3
    for index in (5, -6):
        with pytest.raises(IndexError):
            pool[index]


def test_the_public_view_has_the_retrieval_text_and_hides_a_querys_answer():
    pool = build_pool([{"input": "shown", "output": "a", "key": "compared"}], replace(MAPPING, match="key"))
    assert [(example.input, example.output) for example in pool.to_public()] == [("compared", "a")]
    query = Example(7, "shown", "a", "group", match="compared", gold="a", record_json='{"output": "a"}')
    assert query.to_public(is_query=True) == Example(7, "compared", group="group")


def test_digests_are_stable():
    """Stored runs hold these digests, so a change would stop them from resuming."""
    mapping = ColumnMapping(("input",), "output", "id", "group", "match", "context", "gold")
    record = {"id": "é", "input": 'a"\n', "output": 1, "group": "g", "match": "m", "context": "c", "gold": "x"}
    pool = build_pool([record, record | {"id": 2, "input": None}, "not a record"], mapping)
    assert pool.digest == "ce0f2abe93ce7b568010641ae824baba"


@pytest.mark.parametrize("stores_record_json", [False, True])
def test_keeping_records_changes_nothing_else(stores_record_json):
    records = [record | {"unused": index} for index, record in enumerate([*RECORDS, RECORDS[0]])]
    mapping = replace(MAPPING, stores_record_json=stores_record_json)
    plain_pool = build_pool(records, mapping)
    pool = build_pool(records, mapping, keep_records=True)
    assert (pool.digest, pool.duplicate_count) == (plain_pool.digest, 1)
    assert pool.get_byte_sizes().tolist() == plain_pool.get_byte_sizes().tolist()
    assert [example._replace(kept_record=None) for example in pool] == list(plain_pool)
    assert [example.record for example in pool] == records[:5]
    assert plain_pool[0].record == (records[0] if stores_record_json else None)


def test_a_kept_record_preserves_values_of_any_type():
    cycle = []
    cycle.append(cycle)
    values = [date(2024, 1, 31), b"\xff", np.arange(2), np.float64(1), (1, 2), {1: "a"}, threading.Lock(), cycle]
    record = {"nan": math.nan, **dict(enumerate(values)), "input": "a", "output": "b", "text": "\ud83d"}
    kept_record = build_pool([record, 7], keep_records=True)[0].record
    assert list(kept_record) == list(record)
    assert all(kept_record[column] is value for column, value in enumerate(values))
    assert math.isnan(kept_record["nan"])
    assert kept_record["text"] == "\ud83d"


def test_records_are_kept_from_files_and_data_frames(tmp_path):
    (tmp_path / "pool.csv").write_bytes(FILES["csv"])
    assert [example.record for example in build_pool(tmp_path / "pool.csv", keep_records=True)] == RECORDS
    records = [
        {"input": "a", "output": "b", "day": date(2024, 1, 31), "blob": b"\xff", "lock": threading.Lock()},
        {"input": "c", "output": "d", "day": None, "blob": None, "lock": None},
    ]
    assert [example.record for example in build_pool(pd.DataFrame(records), keep_records=True)] == records


def test_a_pickled_pool_has_its_records_and_a_pickled_example_does_not():
    pool = build_pool(RECORDS, keep_records=True).make_portable()
    assert pool[1].record == RECORDS[1]
    assert pickle.loads(pickle.dumps(pool))[1].record == RECORDS[1]
    example = pickle.loads(pickle.dumps(pool[1]))
    assert (example.input, example.record) == (RECORDS[1]["input"], None)
