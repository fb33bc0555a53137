"""Invalid rows are skipped and reported. Invalid files raise an error that names the cause."""

import gzip
import json

import pytest
from support.files import FILES

from shotcaller import ShotcallerError
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.errors import use_flag_names

# The layout of `DataFrame.to_json()` with its default orientation.
COLUMN_ORIENTED_JSON = json.dumps({"input": {"0": "a", "1": "b"}, "output": {"0": "c", "1": "d"}})


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("p.csv", "input,output\na,1\nb,\nc,3", "its answer is empty"),
        ("p.csv", "input,output\na,1\nb\nc,3", "its answer is empty"),
        ("p.csv", "input,output\na,1\nb,b,2\nc,3", "line 3 has 3 cells"),
        ("p.csv", "input,output,\na,1,\nb,b,2\nc,3", "line 3 has 3 cells"),
        ("p.csv", 'input,output\na,1\n"b" b,2\nc,3', "line 3 has a quote"),
        *[
            ("p.jsonl", f'{{"input":"a","output":1}}\n{line}\n{{"input":"c","output":3}}', reason)
            for line, reason in [
                ('{"input":null,"output":2}', "'input' is missing"),
                ('{"input":"b","output":NaN}', "its answer is empty"),
                ('{"input":"\\ud83d","output":2}', "not valid Unicode"),
                ('{"input":"b",', "line 2 is not valid JSON"),
                ("[1]", "not a record"),
            ]
        ],
    ],
)
def test_an_invalid_row_is_reported_and_the_others_keep_their_ids(read_file, name, content, reason):
    pool = read_file(name, content)
    assert [(example.id, *example.demonstration) for example in pool] == [(0, "a", "1"), (2, "c", "3")]
    assert reason in pool.describe_skipped()


@pytest.mark.parametrize(
    ("name", "content", "settings", "message"),
    [
        ("p.csv", "input,label\na,b", {"output": "answer"}, r"p\.csv has no column 'answer'.*'input', 'label'"),
        ("p.json", '[{"q": {"stem": 1}}]', {}, "its columns are 'q.stem'"),
        ("p.csv", "n,input,output\nx7,a,b\nx7,c,d", {"id": "n"}, "'x7' is repeated"),
        ("p.csv", "n,input,output\n,a,b", {"id": "n"}, "has no id"),
        ("p.csv", "input,output\na,b", {"group": "customer"}, "no column 'customer'"),
        ("p.csv", "input,output,output\na,b,c", {}, "two columns named 'output'"),
        ("p.csv", 'input,output\n"a,b\nc,d\n', {}, "quote on line 2"),
        ("p.csv", "input,output\n", {}, "has no rows"),
        ("p.csv", "", {}, "has no rows"),
        ("p.csv", "input,output\na,", {}, "no usable row"),
        ("p.csv.gz", gzip.compress(FILES["csv"], mtime=0)[:-9], {}, "cannot be read"),
        ("p.csv.zst", "text", {}, "cannot be read"),
        ("p.json", '[{"input": ', {}, "line 1 is not valid JSON"),
        ("p.json", COLUMN_ORIENTED_JSON, {}, "not one list of records"),
        ("p.csv", "Report\nask,reply\na,b", {}, "its columns are 'ask', 'reply'"),
        ("p.csv", "input,output\né,a\n".encode() + b"\xe9,b", {}, "line 3 is not text"),
        ("p.csv", b"input,output\n\xe9,a\n" + "é,b".encode(), {}, "line 2 is not text"),
        ("p.csv", "input,output\na,b\nc,d\noutput,input\ne,f", {}, "line 4 has the header's names in another order"),
        ("p.xlsx", "text", {}, "not a workbook"),
        ("p.json", "[" * 100_000, {}, "nested too deeply"),
        ("p.parquet", "text", {}, "cannot be read"),
        ("p.doc", "", {}, "no known file extension"),
    ],
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_an_invalid_file_raises_an_error_that_names_the_cause(read_file, name, content, settings, message):
    with pytest.raises(ShotcallerError, match=message):
        read_file(name, content, **settings)


@pytest.mark.parametrize(("uses_flags", "option"), [(True, "--output"), (False, "`output`")])
def test_a_missing_column_names_its_setting_as_the_caller_spells_it(read_file, uses_flags, option):
    with use_flag_names(uses_flags), pytest.raises(ShotcallerError, match=rf"no column 'answer' \({option}\)"):
        read_file("pool.csv", FILES["csv"], output="answer")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-0.csv", "test-0.csv"], r"splits \(test-0.csv, train-0.csv\): name the files"),
        (["data.csv", "TestSet.csv"], "several splits"),
        (["a.csv", "b.xls"], r"b\.xls has no known file extension: exclude it with a glob"),
        (["a.csv", "headless.txt"], r"headless\.txt has no column 'input'"),
        (["a.csv", "other.json"], r"other\.json has no column 'input'"),
        (["notes.md"], "no data file"),
    ],
)
def test_an_ambiguous_directory_is_rejected(tmp_path, names, message):
    for name in names:
        (tmp_path / name).write_bytes(FILES["csv"] if name.endswith("csv") else b'{"version": 1}')
    with pytest.raises(ShotcallerError, match=message):
        read_pool(tmp_path, Settings())
