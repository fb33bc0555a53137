import math

import numpy as np
import pytest
from support.data import make_token_tree

from shotcaller.engine.batching import CostModel, find_branches, pack_tree_batches


@pytest.mark.parametrize("seed", range(20))
def test_a_tree_holds_each_distinct_prefix_once(seed):
    sequences = make_token_tree(seed, vocabulary_size=3)
    prefixes = {tuple(sequence[:end]) for sequence in sequences for end in range(1, len(sequence) + 1)}

    (tree,) = pack_tree_batches(find_branches(sequences, range(len(sequences))), math.inf, CostModel())

    assert len(tree.token_ids) == len(prefixes)
    assert sorted(tree.rows) == list(range(len(sequences)))
    for branch, path in zip(tree.branches, tree.paths, strict=True):
        assert tree.position_ids[path].tolist() == list(range(len(path)))
        for row in branch.rows:
            assert tree.token_ids[path[: len(sequences[row])]].tolist() == sequences[row].tolist()


def test_gathered_keys_count_against_the_budget():
    sequences = [np.array([7] * 4000 + [last_token], np.int32) for last_token in range(600)]

    trees = list(pack_tree_batches(find_branches(sequences, range(600)), 8000, CostModel(key_cost=0.03)))

    assert all(tree.token_count + 0.03 * sum(map(len, tree.paths)) <= 8000 for tree in trees)
    assert len(trees) == 19
