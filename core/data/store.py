"""Examples in a file, fetched by index, so that no process holds the text of a whole pool."""

import copy
import hashlib
import json
import operator
import os
import tempfile
from abc import abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import count, starmap
from json.encoder import encode_basestring
from typing import Any, Self, overload

import numpy as np

from shotcaller.data.example import Example, ExampleId
from shotcaller.data.record_store import RecordReference, RecordStore, create_temporary_file
from shotcaller.errors import ShotcallerError, summarize_error
from shotcaller.hashing import hash_texts
from shotcaller.storage import Location, RangeReader, read_ranges

CHUNK_ROWS = 8192

# These two tuples are the stored format: the digests of pools and queries depend on their order.
HASHED_FIELDS = ("id", "input", "output", "group", "error", "match", "context")
# The fields that only grading reads are not hashed, so a run with another grader reuses the same selections.
STORED_FIELDS = (*HASHED_FIELDS, "gold", "record_json", "tool_call_content")
assert (*STORED_FIELDS, "kept_record") == Example._fields, "examples are stored and restored by position"


class ExampleSequence(Sequence[Example]):
    """A read-only sequence that loads its examples on request. A slice is a list."""

    @abstractmethod
    def fetch_examples(self, indices: Sequence[int] | np.ndarray) -> list[Example]:
        """Return the examples at `indices`, which may repeat and have any order, with as few reads as possible."""

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return self.fetch_examples(np.arange(*index.indices(len(self))))
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} examples")
        return self.fetch_examples([index % len(self)])[0]

    def __iter__(self) -> Iterator[Example]:
        for chunk in self.iter_chunks():
            yield from chunk

    def iter_chunks(self) -> Iterator[list[Example]]:
        """Yield all examples in order, in lists of at most `CHUNK_ROWS`."""
        for start in range(0, len(self), CHUNK_ROWS):
            yield self[start : start + CHUNK_ROWS]

    def to_public(self) -> ExampleSequence:
        """Return a lazy view of the examples as a user's retriever sees them."""
        return _PublicView(self)


class _PublicView(ExampleSequence):
    def __init__(self, examples: ExampleSequence) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return len(self._examples)

    def fetch_examples(self, indices: Sequence[int] | np.ndarray) -> list[Example]:
        return [example.to_public() for example in self._examples.fetch_examples(indices)]


class ExampleStore(ExampleSequence):
    """All `examples` of the source called `name`, valid or not, in a temporary file. Memory holds 8 bytes for each.

    Each example is stored as a JSON list and a comma, so any concatenation of them parses in one call.
    IDs stay integers only if all of them are. Examples whose ID is None get -1, -2 and so on.
    `records`, once `examples` is exhausted, holds the record of each example at the same index.
    """

    def __init__(self, examples: Iterable[Example], name: str, records: RecordStore | None = None) -> None:
        self.name = name
        self.location: Location | None = None
        self.has_string_ids = False
        self.has_tool_calls = False
        self._content: np.ndarray | None = None
        self._records = records
        self._file = create_temporary_file(self)
        try:
            id_hashes = self._write_examples(examples)
            self._validate_unique_ids(id_hashes)
        except OSError as error:
            directory = tempfile.gettempdir()
            reason = summarize_error(error)
            raise OSError(f"{name} cannot be copied to {directory}, which TMPDIR sets ({reason})") from None

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_file", "_range_reader")}

    def fetch_examples(self, indices: Sequence[int] | np.ndarray) -> list[Example]:
        """Return the examples at `indices`, which may repeat and have any order, with as few reads as possible."""
        unique_indices, positions = np.unique(np.asarray(indices, np.int64), return_inverse=True)
        starts = self.offsets[unique_indices]
        ends = self.offsets[unique_indices + 1]
        is_remote = self.location is not None and self.location.is_remote
        content = read_ranges(self._range_reader, starts, ends, is_remote=is_remote)
        rows = json.loads(b"[%b]" % content.removesuffix(b","))
        if self._assigned_ids or self.has_string_ids:
            for index, values in zip(unique_indices.tolist(), rows, strict=True):
                values[0] = self._resolve_id(index, values[0])
        if self._records is not None:
            for index, values in zip(unique_indices.tolist(), rows, strict=True):
                omitted_nulls = [None] * (len(STORED_FIELDS) - len(values))
                values.extend((*omitted_nulls, RecordReference(self._records, index)))
        examples = list(starmap(Example, rows))
        return [examples[position] for position in positions.tolist()]

    def make_portable(self, location: Location | None = None) -> Self:
        """Return a copy that other processes can read after unpickling it.

        The copy reads from `location`, to which the file is uploaded. Without `location` it holds the file in an
        array, which Ray stores once per node.
        """
        portable = copy.copy(self)
        self._file.seek(0)
        if location:
            location.upload_file(self._file)
            portable.location = location
        else:
            portable._content = np.frombuffer(self._file.read(), np.uint8)
        return portable

    def _write_examples(self, examples: Iterable[Example]) -> np.ndarray:
        """Write `examples` to the file, set `offsets` and `digest`, and return the hash of each ID."""
        offsets = array("q", [0])
        content_hash = hashlib.blake2b()
        id_hashes = bytearray()
        negative_ids = set()
        indices_without_id: list[int] = []
        context_hashes: dict[str | None, int] = {}
        for index, example in enumerate(examples):
            line = _serialize_values(example[: len(HASHED_FIELDS)])
            content_hash.update(line)
            if example.context and context_hashes.setdefault(example.group, hash(example.context)) != hash(
                example.context
            ):
                # Prompts show a context that differs within its group. Runs that omitted it must not be resumed.
                content_hash.update(b"context")
            if example.tool_call_content is not None:
                self.has_tool_calls = True
                content_hash.update(_serialize_values((0, example.tool_call_content)))
            if example.gold is not None or example.record_json is not None or example.tool_call_content is not None:
                line = _serialize_values(example[: len(STORED_FIELDS)])
            offsets.append(offsets[-1] + self._file.write(line))
            if example.id is None:
                indices_without_id.append(index)
                id_hashes += hash_texts(str(index), "")  # two texts, so it differs from the hash of any ID
                continue
            self.has_string_ids |= isinstance(example.id, str)
            id_text = str(example.id)
            id_hashes += hash_texts(id_text)
            if id_text.startswith("-"):
                negative_ids.add(id_text)
        self._file.flush()
        if self._records is not None:
            self._records.flush()
        self.offsets = np.frombuffer(offsets, np.int64)
        self.digest = content_hash.hexdigest()
        unused_ids = (candidate for candidate in count(-1, -1) if str(candidate) not in negative_ids)
        self._assigned_ids = dict(zip(indices_without_id, unused_ids, strict=False))
        return np.frombuffer(id_hashes, "S16")

    def _validate_unique_ids(self, id_hashes: np.ndarray) -> None:
        is_duplicate = mark_duplicates(id_hashes)
        if is_duplicate.any():
            second = int(is_duplicate.argmax())
            first = int((id_hashes == id_hashes[second]).argmax())
            raise ShotcallerError(
                f"The id {self[second].id!r} is repeated in {self.name} (rows {first} and {second}, from 0)."
            )

    def _resolve_id(self, index: int, stored_id: ExampleId) -> ExampleId:
        example_id = self._assigned_ids.get(index, stored_id)
        return str(example_id) if self.has_string_ids else example_id

    @cached_property
    def _range_reader(self) -> RangeReader:
        content = self._content
        if content is not None:
            return lambda length, offset: content[offset : offset + length].tobytes()
        if self.location:
            return self.location.open_file().read_at
        return partial(os.pread, self._file.fileno())


def _serialize_values(values: tuple[Any, ...]) -> bytes:
    """Encode an ID and the texts after it as a JSON list and a comma, without the trailing nulls."""
    example_id, *texts = values
    while texts[-1] is None:
        texts.pop()
    encoded_id = example_id if type(example_id) is int else json.dumps(example_id)
    encoded_texts = ",".join(["null" if text is None else encode_basestring(text) for text in texts])
    return f"[{encoded_id},{encoded_texts}],".encode(errors="replace")


def mark_duplicates(hashes: np.ndarray) -> np.ndarray:
    """Return a mask of the 16-byte `hashes` that equal an earlier one."""
    # Sorting integers is several times faster than sorting bytes, and few hashes share their first 8 bytes.
    prefixes = hashes.view(np.uint64)[::2]
    sorted_prefixes = np.sort(prefixes)
    repeated_prefixes = sorted_prefixes[1:][sorted_prefixes[1:] == sorted_prefixes[:-1]]
    candidates = np.flatnonzero(np.isin(prefixes, repeated_prefixes))
    _, first_occurrences = np.unique(hashes[candidates], return_index=True)
    is_duplicate = np.zeros(len(hashes), bool)
    is_duplicate[candidates] = True
    is_duplicate[candidates[first_occurrences]] = False
    return is_duplicate
