"""Keeps the user's records, with all their columns, so that a selection can return them."""

import json
import os
import tempfile
import weakref
from array import array
from collections.abc import Mapping
from dataclasses import dataclass
from types import NoneType
from typing import IO, Any

from shotcaller.data.cells import ClassIndex, InvalidCell, SparseStruct, VerbatimFloat

# Only these exact types survive JSON unchanged. A VerbatimFloat or a ClassIndex becomes the plain number.
JSON_SCALAR_TYPES = frozenset({str, float, VerbatimFloat, ClassIndex, bool, NoneType})


def create_temporary_file(owner: object) -> IO[bytes]:
    """Create a nameless temporary file that is closed when `owner` is garbage-collected."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    # Closing the buffered file would flush it, which fails a second time on a full disk.
    weakref.finalize(owner, file.raw.close)
    return file


class RecordStore:
    """Records by index.

    Values that JSON represents exactly go to a temporary file. All others, such as dates, bytes and arbitrary
    objects, stay in memory, so every value keeps its type. Pickling the store copies all records.
    """

    def __init__(self) -> None:
        self._file = create_temporary_file(self)
        self._offsets = array("q", [0])
        self._in_memory_values: dict[int, dict[Any, Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        self._file.seek(0)
        return {"content": self._file.read(), "offsets": self._offsets, "in_memory_values": self._in_memory_values}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._file = create_temporary_file(self)
        self._file.write(state["content"])
        self._file.flush()
        self._offsets = state["offsets"]
        self._in_memory_values = state["in_memory_values"]

    def append_record(self, record: Mapping[Any, Any]) -> None:
        """Store `record` at the next index."""
        # A list of pairs keeps the column order and the type of a column name that is a number.
        json_items = []
        in_memory_values = {}
        for column, value in record.items():
            if isinstance(value, InvalidCell):
                value = None
            if not _is_exact_in_json(column):
                in_memory_values[column] = value
            elif _is_exact_in_json(value):
                json_items.append((column, value))
            else:
                json_items.append((column, None))
                in_memory_values[column] = value
        if in_memory_values:
            self._in_memory_values[len(self._offsets) - 1] = in_memory_values
        byte_count = self._file.write(json.dumps(json_items).encode())
        self._offsets.append(self._offsets[-1] + byte_count)

    def flush(self) -> None:
        """Make the appended records readable."""
        self._file.flush()

    def load_record(self, index: int) -> dict[str, Any]:
        """Return a new dict with the columns of the record at `index`."""
        start, end = self._offsets[index : index + 2]
        json_items = json.loads(os.pread(self._file.fileno(), end - start, start))
        return dict(json_items) | self._in_memory_values.get(index, {})


@dataclass(frozen=True, slots=True, repr=False)
class RecordReference:
    """The address of one record, so that an example loads it only on request."""

    store: RecordStore
    index: int

    def __repr__(self) -> str:
        return f"<record {self.index}>"

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling one example must not copy the whole store, so another process receives None.
        return NoneType, ()

    def load_record(self) -> dict[str, Any]:
        """Return a new dict with the columns of the record."""
        return self.store.load_record(self.index)


def _is_exact_in_json(value: Any, max_depth: int = 50) -> bool:
    """Return whether `value` survives JSON unchanged. `max_depth` also ends the recursion on a cyclic value."""
    value_type = type(value)
    if value_type in JSON_SCALAR_TYPES:
        return True
    if value_type is int:
        return value.bit_length() <= 64  # Python limits the digits of an integer that it converts to text
    if not max_depth:
        return False
    if value_type is list:
        return all(_is_exact_in_json(item, max_depth - 1) for item in value)
    if value_type in (dict, SparseStruct):
        return all(type(key) is str and _is_exact_in_json(item, max_depth - 1) for key, item in value.items())
    return False
