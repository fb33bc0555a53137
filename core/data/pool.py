"""The pool: the usable demonstrations, indexed by group and by input."""

import copy
import hashlib
import zlib
from array import array
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Self

import numpy as np

from shotcaller.data.copies import hash_chat_inputs, hash_input
from shotcaller.data.example import Example
from shotcaller.data.store import ExampleSequence, ExampleStore, mark_duplicates
from shotcaller.errors import ShotcallerError, escape_control_characters
from shotcaller.hashing import hash_texts, hash_values
from shotcaller.storage import Location

MAX_LISTED_SKIPS = 1000
MAX_DESCRIBED_SKIPS = 3


class Pool(ExampleSequence):
    """The examples of `store` in their order, without the invalid ones and exact duplicates.

    Retrievers identify an example by its index in this sequence. Memory holds a few numbers for each example, and the
    text stays in `store`.
    """

    def __init__(self, store: ExampleStore) -> None:
        self.store = store
        self.name = store.name
        self.skipped_count = 0
        self.skipped_examples: list[Example] = []  # at most MAX_LISTED_SKIPS, each with its `error`
        self.group_codes: dict[str | None, int] = {}
        store_indices = array("I")
        example_groups = array("I")
        answer_hashes = array("I")
        input_hashes = bytearray()
        content_hashes = bytearray()
        turn_hashes = bytearray()
        turn_store_indices = array("I")
        for store_index, example in enumerate(store):
            if example.error or example.output is None:
                self.skipped_count += 1
                if self.skipped_count <= MAX_LISTED_SKIPS:
                    self.skipped_examples.append(example._replace(error=example.error or "its answer is empty"))
                continue
            store_indices.append(store_index)
            example_groups.append(self.group_codes.setdefault(example.group, len(self.group_codes)))
            answer_hashes.append(zlib.crc32((example.gold or example.output).strip().encode()))
            input_hashes += hash_input(example.input)
            for turn_hash in hash_chat_inputs(example.input):
                turn_hashes += turn_hash
                turn_store_indices.append(store_index)
            content_hashes += hash_texts(example.group or "", example.input.strip(), example.output.strip())
        self.store_indices = np.frombuffer(store_indices, np.uint32)
        self._example_groups = np.frombuffer(example_groups, np.uint32)
        self._answer_hashes = np.frombuffer(answer_hashes, np.uint32)
        self._input_hashes = np.frombuffer(input_hashes, np.uint64)
        self._turn_hashes = np.frombuffer(turn_hashes, np.uint64)
        self._turn_store_indices = np.frombuffer(turn_store_indices, np.uint32)
        is_duplicate = mark_duplicates(np.frombuffer(content_hashes, "S16"))
        self.duplicate_count = int(is_duplicate.sum())
        self._apply_mask(~is_duplicate)

    def __len__(self) -> int:
        return len(self.store_indices)

    @property
    def digest(self) -> str:
        """A hash of the store's content and of which examples this pool uses."""
        return hash_values(self.store.digest, hashlib.blake2b(self.store_indices.data).hexdigest())

    def fetch_examples(self, indices: Sequence[int] | np.ndarray) -> list[Example]:
        """Return the examples at `indices`, which may repeat and have any order, with as few reads as possible."""
        return self.store.fetch_examples(self.store_indices[np.asarray(indices, np.int64)])

    def get_byte_sizes(self) -> np.ndarray:
        """Return the stored size of each example, which exceeds the UTF-8 size of its input and answer."""
        return np.diff(self.store.offsets)[self.store_indices]

    def get_group_range(self, group: str | None) -> range:
        """Return the positions of `group` in `indices_by_group`. The range is empty if the pool lacks the group."""
        code = self.group_codes.get(group)
        if code is None:
            return range(0)
        return range(self._group_starts[code], self._group_starts[code + 1])

    def get_group_indices(self, group: str | None) -> np.ndarray:
        """Return the ascending indices of the examples in `group`."""
        positions = self.get_group_range(group)
        return self.indices_by_group[positions.start : positions.stop]

    def find_copies(self, query: Example) -> np.ndarray:
        """Return the ascending indices of the copies of `query`, in any group and with any answer.

        The result is a view of a lookup table, so its cost does not depend on the number of copies. Do not modify it.
        """
        input_hash = np.frombuffer(hash_input(query.input), np.uint64)[0]
        start = self._copy_hashes.searchsorted(input_hash, "left")
        stop = self._copy_hashes.searchsorted(input_hash, "right")
        return self._copy_indices[start:stop]

    def find_copies_in_group(self, query: Example) -> np.ndarray:
        """Return the ascending indices of the copies of `query` that have its group."""
        copy_indices = self.find_copies(query)
        if query.group not in self.group_codes:
            return copy_indices[:0]
        if len(self.group_codes) == 1:
            return copy_indices
        return copy_indices[self._example_groups[copy_indices] == self.group_codes[query.group]]

    def count_conflicts(self) -> int:
        """Count the examples whose input has a different answer in another example of the same group."""
        order = np.lexsort((self._answer_hashes, self._example_groups, self._input_hashes))
        inputs = self._input_hashes[order]
        groups = self._example_groups[order]
        answers = self._answer_hashes[order]
        # Each run has one input and group, and sorted answers: they conflict if the first differs from the last.
        starts_run = np.r_[True, (inputs[1:] != inputs[:-1]) | (groups[1:] != groups[:-1])]
        starts = np.flatnonzero(starts_run)
        stops = np.r_[starts[1:], len(order)]
        has_conflict = answers[starts] != answers[stops - 1]
        return int((stops - starts)[has_conflict].sum())

    def select_subset(self, mask: np.ndarray) -> Self:
        """Return a pool of the examples for which `mask` is true."""
        subset = copy.copy(self)
        subset._apply_mask(mask)
        return subset

    def sample_subset(self, size: int, seed: int) -> Self:
        """Return a pool of `size` random examples. With the same `seed`, a larger sample contains a smaller one."""
        return self.select_subset(np.random.default_rng(seed).permutation(len(self)) < size)

    def exclude_examples(self, errors: Mapping[int, str]) -> Self:
        """Return a pool that skips the examples in `errors`, which maps an index to the reason."""
        if not errors:
            return self
        listed_indices = list(islice(errors, MAX_LISTED_SKIPS))
        excluded = [
            example._replace(error=errors[index])
            for index, example in zip(listed_indices, self.fetch_examples(listed_indices), strict=True)
        ]
        subset = copy.copy(self)
        subset.skipped_examples = (excluded + self.skipped_examples)[:MAX_LISTED_SKIPS]
        subset.skipped_count += len(errors)
        subset._apply_mask(np.isin(np.arange(len(self)), list(errors), invert=True))
        return subset

    def make_portable(self, location: Location | None = None) -> Self:
        """Return a copy that other processes can read, from `location` if one is given and otherwise from memory."""
        portable = copy.copy(self)
        portable.store = self.store.make_portable(location)
        return portable

    def describe_skipped(self) -> str:
        """Return a sentence with the number of skipped examples and the first few reasons."""
        reasons = [f"row {example.id}: {example.error}" for example in self.skipped_examples[:MAX_DESCRIBED_SKIPS]]
        if self.skipped_count > MAX_DESCRIBED_SKIPS:
            reasons.append("...")
        description = f"Left out {self.skipped_count:,} of the rows in {self.name} ({'; '.join(reasons)})."
        return escape_control_characters(description)

    def _apply_mask(self, mask: np.ndarray) -> None:
        """Keep only the examples for which `mask` is true, and rebuild the lookup tables."""
        self.store_indices = self.store_indices[mask]
        self._example_groups = self._example_groups[mask]
        self._answer_hashes = self._answer_hashes[mask]
        self._input_hashes = self._input_hashes[mask]
        if not len(self):
            reason = f": in the first, {self.skipped_examples[0].error}" if self.skipped_examples else ""
            raise ShotcallerError(f"{self.name} has no usable row{reason}.")
        group_sizes = np.bincount(self._example_groups, minlength=len(self.group_codes))
        self.max_group_size = int(group_sizes.max())
        self._group_starts = np.r_[0, group_sizes.cumsum()]
        self.indices_by_group = self._example_groups.argsort(kind="stable")  # ascending within each group
        self._build_copy_table()

    def _build_copy_table(self) -> None:
        """Sort the distinct pairs of an input's hash and the index of an example that shows that input."""
        hashes = self._input_hashes
        indices = np.arange(len(self))
        if len(self._turn_hashes):
            is_kept = np.isin(self._turn_store_indices, self.store_indices)
            hashes = np.r_[hashes, self._turn_hashes[is_kept]]
            indices = np.r_[indices, self.store_indices.searchsorted(self._turn_store_indices[is_kept])]
        order = np.lexsort((indices, hashes))
        hashes = hashes[order]
        indices = indices[order]
        is_distinct = np.r_[True, (hashes[1:] != hashes[:-1]) | (indices[1:] != indices[:-1])]
        self._copy_hashes = hashes[is_distinct]
        self._copy_indices = indices[is_distinct].astype(np.int32)
