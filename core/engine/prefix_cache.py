"""The keys and values of shared prefixes, stored so that later batches need not compute them."""

from bisect import bisect
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from shotcaller.engine.batching import Branch, TreeBatch
from shotcaller.prompts.tokenizer import TokenIds, count_common_prefix


class PrefixCache:
    """The KV cache of `tree`. `layers` maps a layer to its keys and values, and a slot is a flat index of `tree`.

    The cache is immutable, so no result depends on the calls that preceded it.
    """

    def __init__(self, tree: TreeBatch, layers: dict[int, tuple[Tensor, Tensor]]) -> None:
        self.layers = layers
        self.token_count = tree.token_count
        # A tree's branches are in descending order, and bisection needs ascending order.
        self._prefixes = [branch.token_ids for branch in reversed(tree.branches)]
        self._prefix_slots = tree.paths[::-1]
        self._sort_keys = [prefix.tobytes() for prefix in self._prefixes]

    def assign_slots(self, branches: Sequence[Branch], first_output_positions: Sequence[int]) -> None:
        """Set the `cache_slots` of each of `branches`.

        A branch's slots end before its entry in `first_output_positions`, because a token whose output is read has to
        be computed.
        """
        previous_cached_count = 0
        for branch, first_output_position in zip(branches, first_output_positions, strict=True):
            branch.cache_slots = self._find_slots(branch.token_ids)[:first_output_position]
            cached_count = len(branch.cache_slots)
            if cached_count < min(previous_cached_count, branch.shared_length):
                # This branch must compute a token that the previous one takes from the cache, so they cannot share it.
                branch.shared_length = cached_count
            previous_cached_count = cached_count

    def _find_slots(self, token_ids: TokenIds) -> np.ndarray:
        """Return the slots of the longest cached prefix of `token_ids`, which is one of its neighbours when sorted."""
        insertion_index = bisect(self._sort_keys, token_ids.tobytes())
        neighbours = slice(max(insertion_index - 1, 0), insertion_index + 1)
        matches = (
            slots[: count_common_prefix(prefix, token_ids)]
            for prefix, slots in zip(self._prefixes[neighbours], self._prefix_slots[neighbours], strict=True)
        )
        return max(matches, key=len)
