"""Sources that a Python program holds."""

from itertools import count

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from support.files import EXAMPLES, HEADER, RECORDS, list_demonstrations

from shotcaller import ShotcallerError
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.data.columns import ColumnMapping
from shotcaller.data.readers import read_examples

MAPPINGS = [ColumnMapping(("input",), "output")]


@pytest.mark.parametrize("build_source", [list, pa.Table.from_pylist, pd.DataFrame])
def test_tables_are_read_whole_or_up_to_a_limit(build_source):
    source = build_source(RECORDS)
    assert list_demonstrations(read_pool(source, Settings())) == EXAMPLES
    assert list_demonstrations(read_examples(source, MAPPINGS, limit=2)) == EXAMPLES[:2]


def test_a_polars_frame_is_read_with_its_float32_and_object_columns():
    polars = pytest.importorskip("polars")
    value = object()
    output = polars.Series([0.1, None], dtype=polars.Float32)
    frame = polars.DataFrame({"input": ["a", "b"], "output": output, "extra": [value, value]})
    examples = read_examples(frame, MAPPINGS, keep_records=True)
    assert list_demonstrations(examples) == [("a", "0.1"), ("b", "")]
    assert examples[0].record["extra"] is value


def test_a_limit_ends_an_infinite_source():
    records = (dict.fromkeys(HEADER, number) for number in count())
    assert len(read_examples(records, MAPPINGS, limit=3)) == 3


def test_errors_use_the_name_of_the_source():
    with pytest.raises(ShotcallerError, match="The query table has no rows"):
        read_examples([], MAPPINGS, name="The query table")
    with pytest.raises(ShotcallerError, match="not dict"):
        read_examples({"input": ["a"]}, MAPPINGS)


def test_float32_values_and_a_named_index():
    frame = pd.DataFrame({"input": ["a"], "output": pd.Series([0.1], dtype="float32")})
    assert list_demonstrations(read_pool(pa.Table.from_pandas(frame), Settings(shots=0))) == [("a", "0.1")]
    frame.index = pd.Index(["k"], name="key")
    pool = read_pool(frame, Settings(shots=0, id="key"))
    assert [(example.id, example.output) for example in pool] == [("k", "0.1")]


@pytest.mark.parametrize("null", [pd.NA, pd.NaT, np.float32("nan"), np.datetime64("NaT", "s")], ids=repr)
def test_a_null_of_pandas_or_numpy_in_a_dict_is_not_text(null):
    records = [{"input": null, "output": "a"}, {"input": "b", "output": null}, {"input": "c", "output": "d"}]
    assert list_demonstrations(read_pool(records, Settings(shots=0))) == [("c", "d")]


@pytest.mark.parametrize(
    ("outputs", "expected"),
    [
        ([1, 0, None], ["1", "0"]),
        ([1.0, 0.0], ["1.0", "0.0"]),
        ([1, None, 0.5], ["1.0", "0.5"]),
        ([{"x": 1}, {"y": [{"a": 1}, {"b": 2}]}], ['{"x": 1}', '{"y": [{"a": 1}, {"b": 2}]}']),
    ],
)
def test_parquet_from_pandas_is_read_like_its_data_frame(tmp_path, monkeypatch, outputs, expected):
    monkeypatch.setattr("shotcaller.data.formats.parquet.BATCH_ROWS", 1)
    frame = pd.DataFrame({"input": list("abc")[: len(outputs)], "output": outputs})
    frame.to_parquet(tmp_path / "pool.parquet")
    for source in (frame, tmp_path / "pool.parquet", pa.Table.from_pandas(frame)):
        assert [example.output for example in read_pool(source, Settings(shots=0))] == expected


def test_a_pandas_null_is_not_text():
    frame = pd.DataFrame({"input": ["a", "b", None], "output": [1, None, 3]})
    assert list_demonstrations(read_pool(frame, Settings(shots=1))) == [("a", "1")]
