"""The values of `order`.

An order takes the pool indices of the candidates, best first, the number of shots and a seed. It returns the
permutations to try. If two permutations have the same cost, the earlier one is chosen.
"""

import itertools
import math
import random
from collections.abc import Callable, Sequence

from shotcaller.hashing import derive_seed

SAMPLED_PERMUTATION_COUNT = 10
# The number of prompt positions over which a search tries every candidate. 100! exceeds any limit.
SEARCHED_POSITION_COUNTS = {"first": 1, "first-last": 2, "exhaustive": 100}

type Permutation = tuple[int, ...]
"""Pool indices, in prompt order."""

type Order = Callable[[Sequence[int], int, int], list[Permutation]]


def build_ranked_order(candidates: Sequence[int], shots: int, seed: int) -> list[Permutation]:
    """Return the best `shots` of `candidates`, with the best one next to the query."""
    return [tuple(reversed(candidates[:shots]))]


def build_random_order(candidates: Sequence[int], shots: int, seed: int) -> list[Permutation]:
    """Return the best `shots` of `candidates`, shuffled with `seed`."""
    return [tuple(_shuffle_indices(candidates[:shots], seed))]


def enumerate_first(candidates: Sequence[int], shots: int, seed: int) -> list[Permutation]:
    """Return one permutation that starts with each of `candidates`. The other positions are drawn with `seed`."""
    return [(first, *_draw_others(candidates, first, seed)[: shots - 1]) for first in candidates]


def enumerate_first_last(candidates: Sequence[int], shots: int, seed: int) -> list[Permutation]:
    """Return one permutation for each pair of `candidates` as its first and last demonstration."""
    if shots == 1:
        return enumerate_first(candidates, shots, seed)
    permutations = []
    for first in candidates:
        # One draw serves every last demonstration, so that the prompts share prefixes.
        others = _draw_others(candidates, first, seed)[: shots - 1]
        for last in candidates:
            if last != first:
                middle = [index for index in others if index != last][: shots - 2]
                permutations.append((first, *middle, last))
    return permutations


def enumerate_all(candidates: Sequence[int], shots: int, seed: int) -> list[Permutation]:
    """Return every permutation of `shots` of `candidates`."""
    return list(itertools.permutations(candidates, shots))


def sample_permutations(candidates: Sequence[int], shots: int, seed: int) -> list[Permutation]:
    """Return the ranked permutation of `candidates` and distinct random ones, as the MDL baseline does."""
    permutations = dict.fromkeys(build_ranked_order(candidates, shots, seed))
    expected_count = count_permutations("sampled", len(candidates), shots)
    draw_index = 0
    while len(permutations) < expected_count:
        shuffled = _shuffle_indices(candidates, derive_seed(seed, draw_index))
        permutations[tuple(shuffled[:shots])] = None
        draw_index += 1
    return list(permutations)


SEARCHES: dict[str, Order] = {
    "first": enumerate_first,
    "first-last": enumerate_first_last,
    "exhaustive": enumerate_all,
    "sampled": sample_permutations,
}
ORDERS: dict[str, Order] = {"ranked": build_ranked_order, "random": build_random_order, **SEARCHES}


def build_permutations(
    order: str, criterion: str, candidates: Sequence[int], shots: int, seed: int
) -> list[Permutation]:
    """Return the permutations of `candidates` that `order` and `criterion` try.

    A vote starts with the ranked permutation, which is chosen if the candidates all have the same label.
    """
    permutations = ORDERS[order](candidates, shots, seed)
    if criterion == "vote":
        return list(dict.fromkeys(build_ranked_order(candidates, shots, seed) + permutations))
    return permutations


def count_permutations(order: str, candidate_count: int, shots: int) -> int:
    """Return the number of permutations that `order` builds for `shots` of `candidate_count` candidates."""
    if order == "sampled":
        return min(SAMPLED_PERMUTATION_COUNT, math.perm(candidate_count, min(shots, SAMPLED_PERMUTATION_COUNT)))
    return math.perm(candidate_count, min(shots, SEARCHED_POSITION_COUNTS.get(order, 0)))


def is_order_seeded(order: str, shots: int) -> bool:
    """Return whether the permutations that `order` builds for `shots` depend on the seed."""
    return order == "sampled" or (order != "ranked" and shots > SEARCHED_POSITION_COUNTS.get(order, 1))


def _draw_others(candidates: Sequence[int], first: int, seed: int) -> list[int]:
    return _shuffle_indices([index for index in candidates if index != first], derive_seed(seed, first))


def _shuffle_indices(indices: Sequence[int], seed: int) -> list[int]:
    """Shuffle `indices` regardless of their ranks, so that queries with the same candidates share prefixes."""
    indices = sorted(indices)
    return random.Random(derive_seed(seed, indices)).sample(indices, len(indices))
