"""The JSON and JSON Lines readers. A number keeps its spelling."""

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from shotcaller.data.cells import NESTING_ERROR, InvalidRecord, VerbatimFloat
from shotcaller.data.formats.text import SourceFile

parse_json = json.JSONDecoder(parse_float=VerbatimFloat).decode


def read_json_lines(file: SourceFile) -> Iterable[Any]:
    """Return the records of `file`, which holds JSON Lines or, despite its extension, one JSON list."""
    first_line = next(file.iter_nonblank_lines(), "")
    return read_json(file) if first_line.lstrip().startswith("[") else _parse_lines(file)


def read_json(file: SourceFile) -> Iterable[Any]:
    """Return the records of `file`, which holds a list, an object with one list, one record, or JSON Lines."""
    file.max_line_length = sys.maxsize - 1  # a whole list may be on one line
    first_lines = list(islice(file.iter_nonblank_lines(), 2))
    if not first_lines:
        return []
    if len(first_lines) == 2 and _is_json_container(first_lines[0]):
        return _parse_lines(file)  # `datasets` and pandas write JSON Lines with the extension .json
    try:
        document = parse_json("".join(file.iter_lines()))
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno} is not valid JSON ({error.msg}, at column {error.colno})") from None
    return _extract_records(document)


def _is_json_container(text: str) -> bool:
    try:
        return isinstance(parse_json(text), dict | list)
    except json.JSONDecodeError:
        return False


def _extract_records(document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    values = document.values() if isinstance(document, dict) else []
    record_lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(record_lists) == 1:
        return record_lists[0]
    if values and all(isinstance(value, list | dict) for value in values):
        raise ValueError('it holds columns, splits or rows by key, not one list of records (pandas: orient="records")')
    return [document]


def _parse_lines(file: SourceFile) -> Iterator[Any]:
    for line_number, line in enumerate(file.iter_lines(), 1):
        if not line.strip():
            continue
        try:
            yield parse_json(line)
        except ValueError as error:
            # The only ValueError without `msg` is Python's limit on the digits of an integer.
            reason = getattr(error, "msg", "a number is too long")
            yield InvalidRecord(f"line {line_number} is not valid JSON ({reason})")
        except RecursionError:
            yield InvalidRecord(f"line {line_number} is {NESTING_ERROR}")
