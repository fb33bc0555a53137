"""Lays token sequences out in batches: as a packed prefix tree, or as padded rows.

A row is the index of a sequence in the caller's list. A flat index is the index of a token in a flattened batch.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

import numpy as np

from shotcaller.prompts.tokenizer import TokenIds, count_common_prefix

MAX_PADDING_FRACTION = 0.2
NOT_CACHED = -1  # The cache slot of a token that has to be computed.
_EMPTY = np.empty(0, np.int64)


@dataclass
class Branch:
    """A sequence that no other sequence extends. Its prefixes are read from it at no extra cost."""

    token_ids: TokenIds
    shared_length: int  # The number of leading tokens that it has in common with the previous branch.
    rows: list[int]  # The sequences that equal it or are a prefix of it.
    cache_slots: np.ndarray = field(default_factory=lambda: _EMPTY)  # Of its leading tokens, in a `PrefixCache`.
    output_count: int = 0  # The number of positions whose outputs are read.

    def count_computed_tokens(self, shared_length: int) -> int:
        """Return the number of tokens to compute if an earlier branch provides the first `shared_length`."""
        return len(self.token_ids) - max(shared_length, len(self.cache_slots))

    @property
    def computed_token_count(self) -> int:
        """The number of tokens to compute if the previous branch is in the same batch."""
        return self.count_computed_tokens(self.shared_length)


@dataclass
class Batch:
    """The branches of one forward pass. `paths[i]` holds the flat index of each token of `branches[i]`."""

    branches: list[Branch] = field(default_factory=list)
    paths: list[np.ndarray] = field(default_factory=list)
    cost: float = 0

    @property
    def rows(self) -> list[int]:
        """The rows of all branches, in order."""
        return [row for branch in self.branches for row in branch.rows]

    def get_row_paths(self, sequences: Sequence[TokenIds]) -> list[np.ndarray]:
        """Return the flat indices of the tokens of each of `rows`, which index `sequences`."""
        return [
            path[: len(sequences[row])]
            for branch, path in zip(self.branches, self.paths, strict=True)
            for row in branch.rows
        ]


@dataclass
class TreeBatch(Batch):
    """A prefix tree in depth-first order. Branch i adds the flat indices from `offsets[i]` to `offsets[i + 1]`."""

    offsets: list[int] = field(default_factory=lambda: [0])
    computed_token_count: int = 0

    @property
    def token_count(self) -> int:
        """The number of tokens in the tree, both computed and cached."""
        return self.offsets[-1]

    def add_branch(self, branch: Branch) -> None:
        """Append `branch`, which shares its first `shared_length` tokens with the last branch."""
        shared_path = self.paths[-1][: branch.shared_length] if self.paths else _EMPTY
        start = self.token_count
        end = start + len(branch.token_ids) - len(shared_path)
        self.offsets.append(end)
        self.paths.append(np.concatenate([shared_path, np.arange(start, end)]))
        self.branches.append(branch)
        self.computed_token_count += branch.count_computed_tokens(len(shared_path))

    @property
    def token_ids(self) -> np.ndarray:
        """The token at each flat index."""
        return self._columns[0]

    @property
    def position_ids(self) -> np.ndarray:
        """The position, within its sequence, of the token at each flat index."""
        return self._columns[1]

    @property
    def cache_slots(self) -> np.ndarray:
        """The cache slot of the token at each flat index, or `NOT_CACHED`."""
        return self._columns[2]

    @cached_property
    def computed_indices(self) -> np.ndarray:
        """The flat indices of the tokens that are not cached."""
        return np.flatnonzero(self.cache_slots == NOT_CACHED)

    @cached_property
    def _columns(self) -> np.ndarray:
        columns = np.full((3, self.token_count), NOT_CACHED)
        token_ids, position_ids, cache_slots = columns
        for branch, (start, end) in zip(self.branches, pairwise(self.offsets), strict=True):
            first_position = len(branch.token_ids) - (end - start)
            token_ids[start:end] = branch.token_ids[first_position:]
            position_ids[start:end] = np.arange(first_position, len(branch.token_ids))
            branch_slots = branch.cache_slots[first_position:]
            cache_slots[start : start + len(branch_slots)] = branch_slots
        return columns


@dataclass(frozen=True)
class CostModel:
    """The memory that the parts of a tree need, in units of one computed token."""

    key_cost: float = 0  # One key on a branch's path, if attention gathers all paths.
    pair_cost: float = 0  # One computed token attending to one key on its path.
    output_cost: float = 0  # One position whose output is read.

    def compute_branch_cost(self, branch: Branch, shared_length: int) -> float:
        """Return the cost of adding `branch` to a tree that already holds its first `shared_length` tokens."""
        length = len(branch.token_ids)
        computed_count = branch.count_computed_tokens(shared_length)
        output_count = min(branch.output_count, computed_count + 1)
        return computed_count * (1 + length * self.pair_cost) + length * self.key_cost + output_count * self.output_cost


def find_branches(sequences: Sequence[TokenIds], rows: Sequence[int]) -> list[Branch]:
    """Return the branches of the prefix tree of those `sequences` that `rows` selects, in depth-first order."""
    branches: list[Branch] = []
    previous_ids = _EMPTY
    # In descending order, a sequence directly follows the sequences that extend it.
    for row in sorted(rows, key=lambda row: sequences[row].tobytes(), reverse=True):
        token_ids = sequences[row]
        shared_length = count_common_prefix(token_ids, previous_ids)
        if shared_length == len(token_ids):
            branches[-1].rows.append(row)
        else:
            branches.append(Branch(token_ids, shared_length, [row]))
        previous_ids = token_ids
    return branches


def pack_tree_batches(
    branches: Sequence[Branch], max_cost: float, cost_model: CostModel, target_tokens: float = np.inf
) -> Iterator[TreeBatch]:
    """Split `branches` into trees that compute about `target_tokens` tokens each.

    A tree costs at most `max_cost` under `cost_model`, unless it has only one branch.
    """
    tree = TreeBatch()
    for branch in branches:
        if tree.branches:
            is_full = tree.computed_token_count + branch.computed_token_count / 2 > target_tokens
            if is_full or tree.cost + cost_model.compute_branch_cost(branch, branch.shared_length) > max_cost:
                yield tree
                tree = TreeBatch()
        shared_length = branch.shared_length if tree.branches else 0
        tree.cost += cost_model.compute_branch_cost(branch, shared_length)
        tree.add_branch(branch)
    if tree.branches:
        yield tree


def pack_padded_batches(
    branches: Sequence[Branch],
    max_cost: float,
    compute_row_cost: Callable[[int], float],
    max_padding_fraction: float = MAX_PADDING_FRACTION,
) -> Iterator[Batch]:
    """Split `branches`, longest first, into batches that are padded to their longest branch.

    `compute_row_cost` maps a padded length to the cost of one branch. A batch costs at most `max_cost`, unless it has
    only one branch, and padding makes up at most `max_padding_fraction` of any branch's cost.
    """
    batch = Batch()
    padded_length = 0
    for branch in sorted(branches, key=lambda branch: -len(branch.token_ids)):
        length = len(branch.token_ids)
        if batch.branches:
            padded_cost = compute_row_cost(padded_length)
            has_excess_padding = compute_row_cost(length) < (1 - max_padding_fraction) * padded_cost
            if has_excess_padding or batch.cost + padded_cost > max_cost:
                yield batch
                batch = Batch()
        if not batch.branches:
            padded_length = length
        batch.paths.append(len(batch.branches) * padded_length + np.arange(length))
        batch.branches.append(branch)
        batch.cost += compute_row_cost(padded_length)
    if batch.branches:
        yield batch
