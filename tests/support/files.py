"""The same five examples in every file format, and builders of file contents."""

import bz2
import csv
import gzip
import io
import json
import lzma
from itertools import cycle

import pyarrow as pa
import pyarrow.parquet as pq

HEADER = ("input", "output")
EXAMPLES = [("a, b", "0"), ('say "hi"', "007"), ("two\nlines", "NA"), ("=1+1", "null"), ("é\t中", "1.10")]
RECORDS = [dict(zip(HEADER, example, strict=True)) for example in EXAMPLES]


def build_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode()


def build_parquet(records):
    buffer = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), buffer)
    return buffer.getvalue()


def build_workbook(**sheets):
    """Return an .xlsx file with the rows of `sheets`. A cell is a value, or a tuple of a value and a number format."""
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row_number, row in enumerate(rows, 1):
            for column_number, content in enumerate(row, 1):
                value, number_format = content if isinstance(content, tuple) else (content, None)
                cell = sheet.cell(row_number, column_number, value)
                if number_format:
                    cell.number_format = number_format
                if isinstance(value, str):
                    cell.data_type = "s"  # or "=1+1" would be a formula
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def build_chat(*texts):
    """Return OpenAI messages with `texts` as alternating turns of the user and the assistant."""
    roles = cycle(["user", "assistant"])
    return [{"role": role, "content": text} for text, role in zip(texts, roles, strict=False)]


def list_demonstrations(examples):
    return [example.demonstration for example in examples]


FILES = {
    "csv": build_csv([HEADER, *EXAMPLES]),
    "tsv": build_csv([HEADER, *EXAMPLES], delimiter="\t"),
    "json": json.dumps(RECORDS).encode(),
    "jsonl": "\n".join(map(json.dumps, RECORDS)).encode(),
    "parquet": build_parquet(RECORDS),
}
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
