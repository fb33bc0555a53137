"""Looks up the cells of a record, and converts them to text."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from shotcaller.errors import InvalidRowError

MISSING = object()
RECORD_TYPES = (dict, Mapping)  # `isinstance` recognizes a dict several times faster than a Mapping
LIST_TYPES = (list, tuple, np.ndarray)
NAN_TYPES = (float, np.floating, np.datetime64, np.timedelta64)  # their null is not equal to itself
PANDAS_NULL_TYPE_NAMES = ("NAType", "NaTType")
MAX_CELL_LENGTH = 4_000_000  # characters, which fill a context of a million tokens
NESTING_ERROR = "nested too deeply (500 levels are safe)"  # the limit is Python's recursion limit


@dataclass(frozen=True)
class InvalidRecord:
    """The placeholder of a record that cannot be parsed, so that the following records keep their indices."""

    reason: str


class InvalidCell(str):
    """The reason why a cell has no value. It invalidates its record only if the cell is used."""


class VerbatimFloat(float):
    """A JSON number that converts to the `text` from which it was parsed, such as 1.10."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


class ClassIndex(int):
    """A class label of a data set. It is formatted as its `name`, and a template can still index a list with it."""

    name: str


class SparseStruct(dict[str, Any]):
    """An object that pandas stored as an Arrow struct. Its null fields, other rows' keys, are not formatted."""


def is_null(value: Any) -> bool:
    """Return whether `value` is None, `MISSING`, or a null of NumPy or pandas."""
    if isinstance(value, NAN_TYPES):
        return bool(value != value)
    return value is None or value is MISSING or type(value).__name__ in PANDAS_NULL_TYPE_NAMES


def remove_class_names(value: Any) -> Any:
    """Return `value` with a plain integer for each `ClassIndex`."""
    if isinstance(value, list):
        return [int(item) if isinstance(item, ClassIndex) else item for item in value]
    return int(value) if isinstance(value, ClassIndex) else value


def get_value(record: Any, path: str) -> Any:
    """Return the value at `path`, such as `a.b.0`, in the dicts and lists of `record`, or `MISSING`.

    A key that contains dots takes precedence. Case and surrounding whitespace are ignored if only one key then matches.
    """
    if isinstance(record, RECORD_TYPES):
        if path in record:
            return record[path]
        similar_keys = _find_similar_keys(tuple(record), path)
        if len(similar_keys) == 1:
            return record[similar_keys[0]]
    elif isinstance(record, LIST_TYPES) and path.isdecimal() and int(path) < len(record):
        return record[int(path)]
    first_key, dot, remaining_path = path.partition(".")
    return get_value(get_value(record, first_key), remaining_path) if dot else MISSING


def format_value(value: Any) -> str | None:
    """Return `value` as text, with booleans and containers as JSON. Return None if `is_null` holds.

    Raise `UnicodeError` if the text is not valid Unicode.
    """
    if is_null(value):
        return None
    if isinstance(value, ClassIndex):
        return value.name
    if isinstance(value, InvalidCell):
        raise InvalidRowError(value)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, (bool, np.bool_, *LIST_TYPES, Mapping)):
        value = _format_json(value)
    # Encoding detects a lone surrogate, which JSON can hold and no tokenizer accepts.
    return str(value).encode().decode()


def format_list_items(value: Any) -> list[str] | None:
    """Return the texts of the non-blank items of `value` if it is a list of scalars that has any, or else None."""
    if not isinstance(value, LIST_TYPES):
        return None
    if any(isinstance(item, (*LIST_TYPES, Mapping)) for item in value):
        return None
    return [text for text in map(format_value, value) if text and text.strip()] or None


def parse_string_list(text: str) -> list[str] | None:
    """Parse a non-empty list of strings as JSON or pandas writes it. Return None for any other `text`."""
    if not text.startswith(('["', "['")):
        return None
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            items = parse(text)
            if isinstance(items, list) and all(isinstance(item, str) for item in items):
                return items
    return None


def convert_for_json(value: Any) -> Any:
    """Convert a `value` whose type `json.dumps` does not support. This is its `default` hook."""
    if is_null(value):
        return None
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


@lru_cache(256)  # the records of a table all have the same keys
def _find_similar_keys(keys: tuple[Any, ...], name: str) -> list[Any]:
    return [key for key in keys if str(key).strip().casefold() == name.strip().casefold()]


def _format_json(value: Any) -> str:
    """Format `value` as `json.dumps` does, but keep the spelling of each `VerbatimFloat`."""
    # Plain loops use one stack frame per nesting level. A generator expression would use two.
    items = []
    if isinstance(value, Mapping):
        for key, item in value.items():
            if item is None and isinstance(value, SparseStruct):
                continue
            key_text = key if isinstance(key, str) else _format_json(key)
            items.append(f"{_format_json(key_text)}: {_format_json(item)}")
        return f"{{{', '.join(items)}}}"
    if isinstance(value, list | tuple):
        for item in value:
            items.append(_format_json(item))
        return f"[{', '.join(items)}]"
    if isinstance(value, VerbatimFloat):
        return value.text
    if isinstance(value, ClassIndex):
        value = value.name
    return json.dumps(value, ensure_ascii=False, default=convert_for_json)
