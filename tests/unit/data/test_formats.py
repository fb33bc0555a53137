"""File formats, dialects and encodings."""

import gzip
import json
import random
import re
from datetime import datetime

import openpyxl
import pytest
from support.files import (
    COMPRESSORS,
    EXAMPLES,
    FILES,
    HEADER,
    RECORDS,
    build_chat,
    build_csv,
    build_parquet,
    build_workbook,
    list_demonstrations,
)

from shotcaller import ShotcallerError
from shotcaller.config.settings import Settings
from shotcaller.config.sources import read_pool
from shotcaller.data.cells import MAX_CELL_LENGTH
from shotcaller.data.formats.text import MAX_LINE_LENGTH


def build_sharegpt_record(input_text, output):
    turns = [("system", "Be brief."), ("human", input_text), ("gpt", output)]
    return {"conversations": [{"from": role, "value": text} for role, text in turns]}


CHAT_RECORDS = [{"messages": build_chat(*example)} for example in EXAMPLES]
FILE_VARIANTS = {
    "bom.csv": b"\xef\xbb\xbf" + FILES["csv"],
    "windows.CSV": FILES["csv"].replace(b"two\n", b"two\r\n"),
    "blank.csv": b"\n" + FILES["csv"].replace(b"\r\n", b"\r\n,\r\n\r\n"),
    "semicolons.csv": build_csv([("Input ", " OUTPUT"), *EXAMPLES], delimiter=";"),
    "spaced.csv": FILES["csv"].replace(b",", b", ").replace(b"a,  b", b"a, b"),
    "spaced-header.csv": FILES["csv"].replace(b"input,output", b" Input , Output "),
    "titled.csv": b'"Tickets; all, so far\n\nExported,today\n' + FILES["csv"],
    "title-lists-columns.csv": b"Columns: n, output, input\n" + FILES["csv"],
    "separator-hint.csv": b"sep=;\n" + build_csv([HEADER, *EXAMPLES], delimiter=";"),
    "titled.tsv": b"Tickets\n" + FILES["tsv"],
    "concatenated.csv": build_csv([HEADER, *EXAMPLES[:2], HEADER, *EXAMPLES[2:]]),
    **{
        f"{encoding}.{extension}": ("\ufeff" + FILES[file_format].decode()).encode(encoding)
        for encoding in ("utf-16-le", "utf-16-be")
        for file_format, extension in [("csv", "csv"), ("tsv", "txt"), ("json", "json"), ("jsonl", "jsonl")]
    },
    "plain.xlsx": build_workbook(Sheet=[HEADER, *EXAMPLES]),
    "extra-cells.xlsx": build_workbook(Sheet=[HEADER, *[(*example, None, "note") for example in EXAMPLES]]),
    "two-sheets.xlsx": build_workbook(
        Notes=[("Hello",)],
        Data=[("Title",), (), (None, "Input", "Output "), *[(None, *example) for example in EXAMPLES]],
    ),
    "messages.jsonl": "\n".join(map(json.dumps, CHAT_RECORDS)),
    "messages.parquet": build_parquet(CHAT_RECORDS),
    "sharegpt.json": json.dumps([build_sharegpt_record(*example) for example in EXAMPLES]),
    "list.jsonl": json.dumps(RECORDS, indent=1),
    "lines.json": FILES["jsonl"],
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
}


@pytest.mark.parametrize("file_format", FILES)
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_every_format_preserves_text(read_file, file_format, compression):
    pool = read_file(f"pool.{file_format}{compression}", COMPRESSORS[compression](FILES[file_format]))
    assert list_demonstrations(pool) == EXAMPLES


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_common_file_variants(read_file, name):
    pool = read_file(name, FILE_VARIANTS[name])
    assert list_demonstrations(pool) == EXAMPLES
    assert [example.id for example in pool] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(("name", "delimiter"), [("pool.csv", ","), ("pool.tsv", "\t")])
def test_arbitrary_text_round_trips_through_delimited_files(read_file, seed, name, delimiter):
    generator = random.Random(seed)
    rows = [(str(index) + "".join(generator.choices(",;\"'\n\t \\a\u2028", k=6)), "x") for index in range(10)]
    assert list_demonstrations(read_file(name, build_csv([HEADER, *rows], delimiter=delimiter))) == rows


@pytest.mark.parametrize("seed", range(30))
def test_encoding_is_detected_from_few_characters_at_any_position(read_file, seed):
    generator = random.Random(seed)
    code_points = [generator.choice([generator.randrange(0xA1, 0x3000), 0x1F60A, 0x4E0A]) for _ in range(3)]
    unicode_text = "".join(map(chr, code_points))
    western_text = generator.choice(["café", "€5", "Ça été déjà", "it\u2019s “so”", "£3 ± 2°", "Größe"])
    for text, encoding in [(unicode_text, "utf-8"), (unicode_text, "utf-16"), (western_text, "cp1252")]:
        ascii_rows = [(str(index), "a") for index in range(generator.choice([0, 3000]))]
        rows = [*ascii_rows, (f"x{text}", "b")]
        content = build_csv([HEADER, *rows]).decode().encode(encoding)
        assert list_demonstrations(read_file("pool.csv", content)) == rows


def test_unbalanced_quotes_in_a_tsv_are_text(read_file):
    pool = read_file("pool.tsv", 'input\toutput\n"Well," he said\ta\n"open\tb\nplain\tc\n')
    assert list_demonstrations(pool) == [('"Well," he said', "a"), ('"open', "b"), ("plain", "c")]
    pool = read_file("pool.tsv", 'input\toutput\n"open\ta\nplain\tb\nclose"\tc\nfooter')
    assert list_demonstrations(pool) == [('"open', "a"), ("plain", "b"), ('close"', "c")]


@pytest.mark.parametrize(
    "lines",
    [
        ['"Great bike,pos', "bad seat,neg", 'wheel is 26",neutral'],
        ['"Great bike,good', 'wheel is 26",neutral'],
        ['"Great bike;pos', "bad, old seat;neg", 'wheel is 26";neutral'],
    ],
)
def test_rows_that_stray_quotes_join_are_reported(read_file, lines):
    delimiter = ";" if ";" in lines[0] else ","
    pool = read_file("pool.csv", "\n".join([f"input{delimiter}output", f"fine{delimiter}good", *lines]))
    assert list_demonstrations(pool) == [("fine", "good")]
    assert f"lines 3 to {len(lines) + 2} look like rows that stray quotes have joined" in pool.describe_skipped()


def test_a_multiline_cell_with_delimiters_is_kept(read_file, caplog):
    rows = [("Hi Bob,\nwell, thanks\nAnn", "a"), ("It costs 1,000\nor 2,000\neuros", "b")]
    assert list_demonstrations(read_file("pool.csv", build_csv([HEADER, *rows]))) == rows
    assert not caplog.messages
    rows = [("SELECT x,y\nFROM t", "a")]
    assert list_demonstrations(read_file("pool.csv", build_csv([HEADER, *rows]))) == rows
    assert "lines 2 to 3 look like rows" in caplog.text


def test_control_characters_are_escaped_in_messages(read_file):
    pool = read_file("pool.csv", "id,input,output\n\x1b[2J\x9b,a,\nb,b,b", id="id")
    assert r"row \x1b[2J\x9b: its answer is empty" in pool.describe_skipped()
    with pytest.raises(ShotcallerError, match=r"\\x1b\[2J\.csv has no rows"):
        read_file("\x1b[2J.csv", "")


def test_json_values_are_formatted_as_json(read_file):
    values = ["1.10", "0", "true", '{"a": ["é", 1.50]}']
    lines = [f'{{"input": "q", "output": {value}}}' for value in values]
    assert [example.output for example in read_file("pool.jsonl", "\n".join(lines))] == values


def test_worksheet_cells_have_their_displayed_text(read_file):
    cells_by_text = {
        "7": 7,
        "007": (7, "000"),
        "1.10": (1.1, "0.00"),
        "0.125": (0.125, "0.00"),
        "0.3": 0.1 + 0.2,
        "TRUE": True,
        "15%": (0.15, "0%"),
        "-1,200": (-1200, "#,##0"),
        "2024-01-31": datetime(2024, 1, 31),
        "a\nb": "a_x000D_\nb",
    }
    content = build_workbook(Sheet=[HEADER, *enumerate(cells_by_text.values())])
    assert [example.output for example in read_file("pool.xlsx", content)] == list(cells_by_text)


def test_a_formula_without_a_saved_value_invalidates_its_row(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [("input", "output", "unused"), ("a", "1", "=A2"), ("=A2", "=B2"), (), ("c", "3")]:
        workbook.active.append(row)
    workbook.save(tmp_path / "pool.xlsx")
    pool = read_pool(tmp_path / "pool.xlsx", Settings(shots=0), keep_records=True)
    assert [(example.id, example.input) for example in pool] == [(0, "a"), (2, "c")]
    assert "formula in A3 has no saved value" in pool.describe_skipped()
    assert pool[0].record == {"input": "a", "output": "1", "unused": None}


def read_sheet(tmp_path, rows, merged_ranges=(), hidden_rows=(), **settings):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    for row_number in hidden_rows:
        workbook.active.row_dimensions[row_number].hidden = True
    workbook.save(tmp_path / "pool.xlsx")
    return read_pool(tmp_path / "pool.xlsx", Settings(shots=0, **settings))


def test_an_error_cell_invalidates_its_row_if_it_is_used(tmp_path):
    pool = read_sheet(tmp_path, [(*HEADER, "unused"), ("a", "#N/A"), ("#REF!", "b"), ("c", "d", "#DIV/0!")])
    assert list_demonstrations(pool) == [("c", "d")]
    assert re.search("B2 holds the error #N/A.*A3 holds the error #REF!", pool.describe_skipped())


def test_a_merged_cell_belongs_to_each_of_its_rows(tmp_path):
    rows = [("Title",), ("question", "output", "passage"), ("q1", "1", "P"), ("q2", "2"), (), ("q3", "3"), ("q4", "4")]
    pool = read_sheet(tmp_path, rows, ["A1:C1", "C3:D6", "A4:A5", "B4:B5"], [3], input="passage,question")
    assert [example.input for example in pool] == [
        "passage: P\nquestion: q2",
        "passage: P\nquestion: q3",
        "question: q4",
    ]
    assert pool.duplicate_count == pool.skipped_count == 0


def test_hidden_rows_are_omitted_and_counted(tmp_path, caplog):
    pool = read_sheet(tmp_path, [HEADER, ("a", "1"), ("b", "2"), ("c", "3")], hidden_rows=[3, 9])
    assert list_demonstrations(pool) == [("a", "1"), ("c", "3")]
    assert "Left out 1 hidden" in caplog.text


def test_one_of_several_matching_sheets_must_be_named(read_file, tmp_path):
    content = build_workbook(Train=[HEADER, ("a", "b")], Test=[HEADER, ("c", "d")])
    with pytest.raises(ShotcallerError, match=r"'Train', 'Test'.*add #Train"):
        read_file("pool.xlsx", content)
    assert list_demonstrations(read_pool(f"{tmp_path}/pool.xlsx#Test", Settings(shots=0))) == [("c", "d")]
    with pytest.raises(ShotcallerError, match="no sheet 'Dev'"):
        read_pool(f"{tmp_path}/pool.xlsx#Dev", Settings(shots=0))


def test_exceeding_a_limit_invalidates_the_row_or_the_file(read_file):
    lines = [json.dumps({"input": "x" * length, "output": "a"}) for length in (MAX_CELL_LENGTH, MAX_CELL_LENGTH + 1)]
    lines += [f'{{"input": {"[" * depth}{"]" * depth}, "output": "a"}}' for depth in (500, 100_000)]
    pool = read_file("pool.jsonl", "\n".join(lines))
    assert [example.id for example in pool] == [0, 2]
    assert re.search("row 1: .* the limit is 4,000,000; row 3: line 4 is nested too deeply", pool.describe_skipped())
    with pytest.raises(ShotcallerError, match="line 2 is longer than the limit"):
        read_file("pool.csv.gz", gzip.compress(b"input,output\n" + b"x" * (MAX_LINE_LENGTH + 1), 1))
