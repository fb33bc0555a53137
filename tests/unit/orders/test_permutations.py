import itertools
import random

import pytest

from shotcaller.orders.permutations import ORDERS, SEARCHES, count_permutations


@pytest.mark.parametrize("seed", range(30))
def test_each_order_builds_the_documented_permutations(seed):
    generator = random.Random(seed)
    candidates = generator.sample(range(100), generator.randint(1, 6))
    shots = generator.randint(1, len(candidates))
    built = {name: build_order(candidates, shots, seed) for name, build_order in ORDERS.items()}
    for name, permutations in built.items():
        assert len(set(permutations)) == len(permutations) == count_permutations(name, len(candidates), shots)
        assert set(permutations) <= set(itertools.permutations(candidates, shots))
    assert built["ranked"] == [tuple(candidates[:shots][::-1])]
    assert set(built["random"][0]) == set(candidates[:shots])
    assert [permutation[0] for permutation in built["first"]] == candidates
    if shots > 1:
        endpoints = {(permutation[0], permutation[-1]) for permutation in built["first-last"]}
        assert endpoints == set(itertools.permutations(candidates, 2))

    # Another ranking of the same candidates gives the same prefixes, except for the ranked prompt of `sampled`.
    for name, build_order in SEARCHES.items():
        reranked = set(build_order(candidates[::-1], shots, seed))
        assert len(reranked - set(built[name])) <= (1 if name == "sampled" else 0)
