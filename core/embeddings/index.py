"""Stores raw float32 embeddings under the content hash of the texts that were encoded.

Nothing that depends on the rest of the pool is stored, so an updated index equals a rebuilt one.
"""

import json
import logging
import math
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import compress
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy

from shotcaller.errors import DamagedFileError, ShotcallerError, format_option, summarize_error
from shotcaller.hashing import hash_values
from shotcaller.iteration import map_in_threads
from shotcaller.storage import MAX_CONCURRENT_READS, Location, read_ranges

INDEX_FORMAT = 2
VECTOR_TENSOR_NAMES = ("demonstrations", "inputs")  # stored names, one for each text of an example
MISSING = -1  # the slot of an example that the index does not contain
HASH_BYTES = 16
HASH_DTYPE = f"S{HASH_BYTES}"
HEADER_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header
MAX_HEADER_BYTES = 2**16
CHECKSUM_SUFFIX = ".checksums"  # the tensor with this suffix has a checksum for each row of the tensor without it
CHECKSUM_DTYPE = "<u4"
ITEM_BYTES = {"U8": 1, "U32": 4, "F32": 4, "F64": 8}
# Parts of up to this total size are verified before a job starts. Larger ones are only verified as their rows are read.
MAX_PREVERIFIED_BYTES = 2**30
VERIFICATION_CHUNK_BYTES = 2**23

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class IndexPart:
    """One safetensors file of an index. It is read by byte ranges, so a worker fetches only the rows that it needs.

    Every read verifies the checksums of its rows. A damaged part deletes its file and raises `DamagedFileError`.
    """

    location: Location
    row_count: int
    vectors_per_row: int
    width: int
    tensor_offsets: dict[str, int]

    @classmethod
    def from_location(cls, location: Location) -> Self:
        """Read and validate the header of the file at `location`."""
        try:
            with location.open_file() as file:
                header_length = int.from_bytes(file.read(HEADER_LENGTH_BYTES), "little")
                header = json.loads(file.read(min(header_length, MAX_HEADER_BYTES)))
                file_size = file.size()
            return cls._from_header(location, header, HEADER_LENGTH_BYTES + header_length, file_size)
        except ShotcallerError:
            raise
        except ValueError, KeyError, TypeError, AttributeError:
            raise _remove_damaged_part(location) from None

    @classmethod
    def _from_header(cls, location: Location, header: dict[str, Any], data_start: int, file_size: int) -> Self:
        stored_format = int(header.pop("__metadata__")["format"])
        if stored_format != INDEX_FORMAT:
            raise ShotcallerError(
                f"{location} has index format {stored_format}, not {INDEX_FORMAT}: upgrade shotcaller."
            )
        expected_size = data_start + max(tensor["data_offsets"][1] for tensor in header.values())
        if file_size != expected_size:
            raise ValueError(f"expected {expected_size} bytes, got {file_size}")
        for name, tensor in header.items():
            start, stop = tensor["data_offsets"]
            if stop - start != ITEM_BYTES[tensor["dtype"]] * math.prod(tensor["shape"]):
                raise ValueError(f"the shape of {name} does not match its size")
        vectors_per_row, width = header["sums"]["shape"]
        if missing_names := set(VECTOR_TENSOR_NAMES[:vectors_per_row]) - header.keys():
            raise ValueError(f"the tensors {missing_names} are missing")
        tensor_offsets = {name: data_start + tensor["data_offsets"][0] for name, tensor in header.items()}
        return cls(location, header["hashes"]["shape"][0], vectors_per_row, width, tensor_offsets)

    @property
    def vector_bytes(self) -> int:
        """The total size of the embeddings."""
        return self.row_count * self.vectors_per_row * self.width * ITEM_BYTES["F32"]

    def verify_vectors(self) -> None:
        """Read all embeddings and their sums, and raise `DamagedFileError` if they differ from what was written."""
        rows = np.arange(self.row_count)
        chunks = np.array_split(rows, 1 + self.vector_bytes // VERIFICATION_CHUNK_BYTES)
        for text_index, stored_sums in enumerate(self._read_sums()):
            has_checksums = VECTOR_TENSOR_NAMES[text_index] + CHECKSUM_SUFFIX in self.tensor_offsets
            sums = np.zeros(self.width)
            for chunk in chunks:
                vectors = self.read_vectors(chunk, text_index)
                if not has_checksums:
                    sums += vectors.sum(axis=0, dtype=np.float64)
            # An earlier release wrote no checksums, but its sums show any damage that exceeds their rounding error.
            if not has_checksums and not np.allclose(sums, stored_sums, rtol=1e-9, atol=1e-7):
                raise _remove_damaged_part(self.location)

    def read_hashes(self) -> np.ndarray:
        """Return the content hash of every row."""
        return self._read_rows("hashes", np.arange(self.row_count), HASH_DTYPE, ())

    def read_vectors(self, rows: np.ndarray, text_index: int = 0) -> np.ndarray:
        """Return the embeddings of the text `text_index` of `rows`, which must be ascending and distinct."""
        return self._read_rows(VECTOR_TENSOR_NAMES[text_index], rows, "<f4", (self.width,))

    def compute_sums(self, rows: np.ndarray) -> np.ndarray:
        """Return the float64 sums of the embeddings of `rows`, which may repeat, as [vectors_per_row, width]."""
        weights = np.bincount(rows, minlength=self.row_count)
        sums = np.zeros((self.vectors_per_row, self.width))
        # If most rows occur exactly once, correcting the stored sums reads less than adding up `rows`.
        if np.count_nonzero(weights - 1) < np.count_nonzero(weights):
            sums = self._read_sums()
            weights = weights - 1
        weighted_rows = np.flatnonzero(weights)
        row_weights = weights[weighted_rows].astype(np.float64)
        return sums + [row_weights @ self.read_vectors(weighted_rows, index) for index in range(self.vectors_per_row)]

    def _read_sums(self) -> np.ndarray:
        return self._read_rows("sums", np.arange(self.vectors_per_row), "<f8", (self.width,))

    def _read_rows(self, tensor_name: str, rows: np.ndarray, dtype: str, row_shape: tuple[int, ...]) -> np.ndarray:
        if not len(rows):
            return np.empty((0, *row_shape), dtype)
        with self.location.open_file() as file:

            def read_tensor(name: str, item_dtype: str, item_count: int) -> np.ndarray:
                row_bytes = np.dtype(item_dtype).itemsize * item_count
                starts = self.tensor_offsets[name] + rows * row_bytes
                content = read_ranges(file.read_at, starts, starts + row_bytes, is_remote=self.location.is_remote)
                if len(content) != len(rows) * row_bytes:
                    raise _remove_damaged_part(self.location)
                return np.frombuffer(content, item_dtype)

            values = read_tensor(tensor_name, dtype, math.prod(row_shape)).reshape(-1, *row_shape)
            if tensor_name + CHECKSUM_SUFFIX in self.tensor_offsets:
                stored_checksums = read_tensor(tensor_name + CHECKSUM_SUFFIX, CHECKSUM_DTYPE, 1)
                is_intact = np.array_equal(_compute_checksums(values, rows), stored_checksums)
            else:
                is_intact = dtype == HASH_DTYPE or bool(np.isfinite(values).all())
        if not is_intact:
            raise _remove_damaged_part(self.location)
        return values


class PartLookup(NamedTuple):
    """The requested examples that one part contains."""

    part: IndexPart
    positions: np.ndarray  # in the request
    rows: np.ndarray  # in the part

    def read_vectors(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `positions` and the first embedding of each of `rows`."""
        distinct_rows, inverse = np.unique(self.rows, return_inverse=True)
        return self.positions, self.part.read_vectors(distinct_rows)[inverse]

    def compute_sums(self) -> np.ndarray:
        """Return the sums of the embeddings of `rows`."""
        return self.part.compute_sums(self.rows)


@dataclass(frozen=True)
class StoredEmbeddings:
    """Locates the examples of one pool in an index.

    `slots` has, for each pool index, a row number in the concatenation of `parts`, or `MISSING`.
    """

    parts: list[IndexPart]
    slots: np.ndarray

    @property
    def missing_indices(self) -> np.ndarray:
        """The pool indices of the examples that the index does not contain."""
        return np.flatnonzero(self.slots == MISSING)

    @property
    def width(self) -> int:
        """The number of dimensions of an embedding."""
        return self.parts[0].width

    def select_subset(self, keep_mask: np.ndarray) -> Self:
        """Return the embeddings of the examples for which `keep_mask` is true."""
        return replace(self, slots=self.slots[keep_mask])

    def read_vectors(self, pool_indices: np.ndarray) -> np.ndarray:
        """Return the first embedding of each example at `pool_indices`."""
        vectors = np.empty((len(pool_indices), self.width), np.float32)
        for positions, part_vectors in self.iter_vectors(pool_indices):
            vectors[positions] = part_vectors
        return vectors

    def iter_vectors(self, pool_indices: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, one part at a time, some positions in `pool_indices` and the first embedding of each."""
        return map_in_threads(PartLookup.read_vectors, self.group_by_part(pool_indices))

    def compute_sums(self, pool_indices: np.ndarray) -> np.ndarray:
        """Return the sums of the embeddings at `pool_indices`, as [vectors_per_row, width].

        The sums are float64, so the order of addition has no effect once they are rounded to float32.
        """
        return reduce(np.add, map_in_threads(PartLookup.compute_sums, self.group_by_part(pool_indices)))

    def group_by_part(self, pool_indices: np.ndarray) -> Iterator[PartLookup]:
        """Yield a lookup for each part that contains an example at `pool_indices`."""
        slots = self.slots[pool_indices]
        slot_order = slots.argsort(kind="stable")
        boundaries = slots.searchsorted(self._part_starts, sorter=slot_order)
        for part_index in np.flatnonzero(np.diff(boundaries)):
            positions = slot_order[boundaries[part_index] : boundaries[part_index + 1]]
            yield PartLookup(self.parts[part_index], positions, slots[positions] - self._part_starts[part_index])

    @cached_property
    def _part_starts(self) -> np.ndarray:
        return np.cumsum([0, *(part.row_count for part in self.parts)])


class EmbeddingIndex:
    """The embeddings under `root` that have the same `key`, which holds all that they depend on except the text.

    Parts are immutable, so concurrent writers can share an index.
    """

    def __init__(self, root: Location, key: dict[str, Any]) -> None:
        self.key = key
        self.directory = root / hash_values(key)

    def find_embeddings(self, hashes: np.ndarray, *, verifies_vectors: bool = False) -> StoredEmbeddings:
        """Locate the examples that have the content `hashes`. The rows of a damaged part count as missing.

        With `verifies_vectors`, the parts that hold the examples are read completely, unless they exceed
        `MAX_PREVERIFIED_BYTES`.
        """
        with _translate_write_errors(self.directory, NotADirectoryError):
            locations = self.directory.list_children(".safetensors")
        parts = list(filter(None, map_in_threads(_open_part, locations, MAX_CONCURRENT_READS)))
        while True:
            stored = self._match_hashes(parts, hashes)
            if not verifies_vectors or sum(part.vector_bytes for part in stored.parts) > MAX_PREVERIFIED_BYTES:
                return stored
            damaged_parts = list(compress(stored.parts, map_in_threads(_is_damaged, stored.parts)))
            if not damaged_parts:
                return stored
            parts = [part for part in parts if part not in damaged_parts]

    def _match_hashes(self, parts: list[IndexPart], hashes: np.ndarray) -> StoredEmbeddings:
        """Locate `hashes` in `parts`. Few are read at a time, so memory grows with the pool and not with the index."""
        hash_order = hashes.argsort(kind="stable")
        sorted_hashes = hashes[hash_order]
        sorted_slots = np.full(len(hashes), MISSING)
        used_parts = []
        part_start = 0
        hashes_by_part = map_in_threads(_read_intact_hashes, parts, MAX_CONCURRENT_READS)
        for part, part_hashes in zip(parts, hashes_by_part, strict=True):
            positions = sorted_hashes.searchsorted(part_hashes).clip(max=len(hashes) - 1)
            rows = np.flatnonzero((sorted_hashes[positions] == part_hashes) & (sorted_slots[positions] == MISSING))
            if len(rows):
                sorted_slots[positions[rows]] = part_start + rows
                used_parts.append(part)
                part_start += part.row_count

        # Examples in different groups can have the same text. They share the slot of the first.
        is_first = np.r_[True, sorted_hashes[1:] != sorted_hashes[:-1]]
        first_positions = np.maximum.accumulate(np.arange(len(hashes)) * is_first)
        slots = np.empty_like(sorted_slots)
        slots[hash_order] = sorted_slots[first_positions]
        return StoredEmbeddings(used_parts, slots)

    def create_directory(self) -> None:
        """Create the directory of the index, so that an unwritable one is reported before any work starts."""
        with _translate_write_errors(self.directory):
            self.directory.create_directory()

    def add_embeddings(self, hashes: np.ndarray, vectors: np.ndarray) -> None:
        """Write a new part for the examples with `hashes`. `vectors` is [rows, vectors_per_row, width]."""
        tensors: dict[str, Any] = {
            "hashes": hashes.view(np.uint8).reshape(-1, HASH_BYTES),
            "sums": vectors.sum(axis=0, dtype=np.float64),
        }
        for text_index in range(vectors.shape[1]):
            tensors[VECTOR_TENSOR_NAMES[text_index]] = np.ascontiguousarray(vectors[:, text_index])
        for name, tensor in list(tensors.items()):
            tensors[name + CHECKSUM_SUFFIX] = _compute_checksums(tensor, np.arange(len(tensor)))
        content = safetensors.numpy.save(tensors, {"format": str(INDEX_FORMAT), "key": json.dumps(self.key)})
        write_index_file(self.directory / f"{uuid.uuid4().hex}.safetensors", content)


def write_index_file(location: Location, content: bytes) -> None:
    """Write `content` to `location`, which is under the index root, and create its directory if necessary."""
    with _translate_write_errors(location.parent):
        location.parent.create_directory()
        location.write_bytes(content)


def _compute_checksums(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the sum, modulo 2**32, of the 32-bit words of each of `values` and of its 1-based number in `rows`.

    Unlike a CRC, this is vectorized over the rows and runs at the speed of memory.
    """
    words = values.reshape(len(rows), -1).view(CHECKSUM_DTYPE)
    return words.sum(axis=1, dtype=np.uint32) + (rows + 1).astype(np.uint32)


def _remove_damaged_part(location: Location) -> DamagedFileError:
    """Delete the part at `location`, so that its rows are encoded again, and return the error that reports it."""
    try:
        location.remove()
    except OSError as error:
        raise ShotcallerError(
            f"The index file {location} is damaged and cannot be deleted ({summarize_error(error)}): "
            f"delete it, or set {format_option('index')}."
        ) from None
    return DamagedFileError(f"The index file {location} is damaged and was deleted: run again to encode its rows.")


@contextmanager
def _skip_damaged_part(location: Location) -> Iterator[None]:
    with suppress(FileNotFoundError):  # another job has deleted it
        try:
            yield
        except DamagedFileError:
            logger.warning("The index file %s is damaged: deleted it, and encoding its rows again.", location)


def _open_part(location: Location) -> IndexPart | None:
    with _skip_damaged_part(location):
        return IndexPart.from_location(location)
    return None


def _read_intact_hashes(part: IndexPart) -> np.ndarray:
    with _skip_damaged_part(part.location):
        return part.read_hashes()
    return np.empty(0, HASH_DTYPE)


def _is_damaged(part: IndexPart) -> bool:
    with _skip_damaged_part(part.location):
        part.verify_vectors()
        return False
    return True


@contextmanager
def _translate_write_errors(directory: Location, error_type: type[OSError] = OSError) -> Iterator[None]:
    try:
        yield
    except error_type as error:
        raise ShotcallerError(
            f"The index {directory} cannot be written ({summarize_error(error)}): set {format_option('index')}."
        ) from None
