import numpy as np
import pytest
import torch
from support.retrieval import build_grouped_pool

from shotcaller.candidates import CandidateFilter
from shotcaller.embeddings.search import InnerProductSearch, count_shards, split_into_shards

POOL_SIZE = 40
WIDTH = 3


def build_search(groups, vectors, max_shard_size):
    """Return a search of `vectors`, and the list to which it appends the pool indices of each load."""
    pool = build_grouped_pool([f"text {index}" for index in range(len(groups))], groups)
    loads = []

    def load_vectors(pool_indices):
        loads.append(pool_indices.tolist())
        return vectors[pool_indices]

    return InnerProductSearch(pool, load_vectors, WIDTH, memory_bytes=max_shard_size * WIDTH * 4), loads


@pytest.mark.parametrize("max_shard_size", [1, 7, 39, POOL_SIZE])
@pytest.mark.parametrize("seed", range(4))
def test_a_sharded_search_equals_a_stable_sort(seed, max_shard_size):
    rng = np.random.default_rng(seed)
    groups = rng.choice(list("abc"), POOL_SIZE).tolist()
    # Small integers give exact products and many ties.
    vectors, query_vectors = torch.from_numpy(rng.integers(-2, 3, (POOL_SIZE + 6, WIDTH))).float().split(POOL_SIZE)
    filters = [CandidateFilter(group, rng.choice(POOL_SIZE, 8)) for group in "acdbac"]
    search, loads = build_search(groups, vectors, max_shard_size)

    results = search.search(query_vectors, filters, 5)

    for candidates, scores, query_filter in zip(results, (query_vectors @ vectors.T).tolist(), filters, strict=True):
        eligible_items = [
            (index, score)
            for index, score in enumerate(scores)
            if groups[index] == query_filter.group and index not in query_filter.excluded_indices
        ]
        assert list(candidates.items()) == sorted(eligible_items, key=lambda item: -item[1])[:5]
    assert max(map(len, loads)) <= max_shard_size
    assert torch.equal(search.get_vectors([9]), vectors[[9]])


def test_a_pool_that_fits_in_memory_is_loaded_once():
    search, loads = build_search("abab", torch.ones(4, WIDTH), max_shard_size=4)
    search.search(torch.ones(1, WIDTH), [CandidateFilter("a", np.arange(0))], 1)
    search.get_vectors([1, 2])
    assert loads == [[0, 2, 1, 3]]


def test_a_larger_pool_loads_only_the_groups_of_the_queries():
    search, loads = build_search("abcabcabc", torch.ones(9, WIDTH), max_shard_size=5)
    search.search(torch.ones(1, WIDTH), [CandidateFilter("b", np.arange(0))], 1)
    assert loads == [[1], [4, 7]]


def test_shards_cover_the_rows_evenly():
    assert count_shards(10, row_bytes=4, memory_bytes=17) == 3
    assert count_shards(10, row_bytes=4, memory_bytes=0) == 10
    assert split_into_shards(10, 3) == [range(3), range(3, 6), range(6, 10)]
