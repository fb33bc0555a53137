import numpy as np
import pytest
import torch

from shotcaller.embeddings import top_k as top_k_module


@pytest.mark.parametrize("seed", range(20))
def test_the_running_top_k_equals_a_stable_sort(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setitem(top_k_module.SCORES_PER_CHUNK, "cpu", int(rng.integers(1, 100)))
    monkeypatch.setattr(top_k_module, "BLOCK_SIZE", int(rng.integers(1, 6)))
    scores = rng.choice([-2.5, -1e-30, -0.0, 0.0, 1.0, 3e30], (4, 40)).astype(np.float32)
    pool_indices = np.sort(rng.choice(40, rng.integers(1, 40), replace=False))
    top_k = int(rng.integers(1, 12))
    exclusions = [rng.choice(40, rng.integers(0, 30), replace=False) for _ in range(3)]
    exclusions.append(exclusions[0])
    monkeypatch.setattr(top_k_module, "MAX_FLAT_EXCLUSIONS", 15)

    results = top_k_module.find_top_candidates(
        lambda chunk: torch.from_numpy(scores[:, pool_indices[chunk]]), pool_indices, exclusions, top_k
    )

    for candidates, query_scores, excluded_indices in zip(results, scores, exclusions, strict=True):
        eligible_items = [(index, query_scores[index]) for index in pool_indices if index not in excluded_indices]
        assert list(candidates.items()) == sorted(eligible_items, key=lambda item: -item[1])[:top_k]
