"""Searches the embeddings of a pool of any size, one shard at a time.

A shard is a range of `Pool.indices_by_group`, so the examples of a group are one contiguous slice of it.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shotcaller.candidates import CandidateFilter, Candidates, merge_candidates
from shotcaller.data.pool import Pool
from shotcaller.embeddings.top_k import find_top_candidates
from shotcaller.iteration import group_indices_by_key

FLOAT32_BYTES = 4


def count_shards(row_count: int, row_bytes: int, memory_bytes: float) -> int:
    """Return the number of shards at which `row_count` rows of `row_bytes` bytes fit in `memory_bytes`."""
    max_shard_size = max(1, int(memory_bytes) // row_bytes)
    return -(-row_count // max_shard_size)


def split_into_shards(row_count: int, shard_count: int) -> list[range]:
    """Split `row_count` rows into `shard_count` consecutive ranges of nearly equal size."""
    boundaries = [row_count * number // shard_count for number in range(shard_count + 1)]
    return [range(start, stop) for start, stop in pairwise(boundaries)]


class ShardedSearch[Shard]:
    """Searches the `shard_ranges` of `pool`, group by group, and merges the results.

    `load_shard` reads the examples at some pool indices into memory. A single shard is loaded once and stays resident.
    Several shards are loaded in turn for each search, so only one is in memory at a time.
    """

    def __init__(self, pool: Pool, load_shard: Callable[[np.ndarray], Shard], shard_ranges: Sequence[range]) -> None:
        self._pool = pool
        self._load_shard = load_shard
        self._shard_ranges = shard_ranges
        self.resident_shard = self._load_range(shard_ranges[0]) if len(shard_ranges) == 1 else None

    def search(
        self,
        filters: Sequence[CandidateFilter],
        top_k: int,
        search_rows: Callable[[Shard, slice, list[int]], list[Candidates]],
    ) -> list[Candidates]:
        """Return the `top_k` best candidates of each query, given the queries' `filters`.

        `search_rows(shard, rows, batch_indices)` returns the candidates, among one group's `rows` of `shard`, of the
        queries at `batch_indices`.
        """
        results: list[Candidates] = [{} for _ in filters]
        batch_indices_by_group = group_indices_by_key(candidate_filter.group for candidate_filter in filters)
        for shard_range in self._shard_ranges:
            group_ranges = self._intersect_groups(shard_range, list(batch_indices_by_group))
            if not group_ranges:
                continue
            shard, shard_start = self._get_shard(shard_range, list(group_ranges.values()))
            for group, group_range in group_ranges.items():
                batch_indices = batch_indices_by_group[group]
                rows = slice(group_range.start - shard_start, group_range.stop - shard_start)
                for index, candidates in zip(batch_indices, search_rows(shard, rows, batch_indices), strict=True):
                    previous = results[index]
                    results[index] = merge_candidates([previous, candidates], top_k) if previous else candidates
            del shard  # frees its memory before the next one is loaded
        return results

    def _intersect_groups(self, shard_range: range, groups: list[str | None]) -> dict[str | None, range]:
        """Return the part of `shard_range` that belongs to each of `groups`, if it is not empty."""
        intersections = {}
        for group in groups:
            group_range = self._pool.get_group_range(group)
            intersection = range(max(group_range.start, shard_range.start), min(group_range.stop, shard_range.stop))
            if intersection:
                intersections[group] = intersection
        return intersections

    def _get_shard(self, shard_range: range, group_ranges: list[range]) -> tuple[Shard, int]:
        """Return a shard that covers `group_ranges`, which lie in `shard_range`, and the start of its range."""
        if self.resident_shard is not None:
            return self.resident_shard, shard_range.start
        start = min(group_range.start for group_range in group_ranges)
        stop = max(group_range.stop for group_range in group_ranges)
        return self._load_range(range(start, stop)), start

    def _load_range(self, row_range: range) -> Shard:
        return self._load_shard(self._pool.indices_by_group[row_range.start : row_range.stop])


class _VectorShard(NamedTuple):
    pool_indices: np.ndarray
    vectors: Tensor


class InnerProductSearch:
    """Ranks the examples of `pool` by the inner products of their vectors with query vectors.

    `load_vectors` maps pool indices to vectors of `width` dimensions. At most `memory_bytes` of them are held at once.
    """

    def __init__(
        self, pool: Pool, load_vectors: Callable[[np.ndarray], Tensor], width: int, memory_bytes: float
    ) -> None:
        self._load_vectors = load_vectors
        shard_count = count_shards(len(pool), FLOAT32_BYTES * width, memory_bytes)
        self._sharded_search = ShardedSearch(
            pool,
            lambda pool_indices: _VectorShard(pool_indices, load_vectors(pool_indices)),
            split_into_shards(len(pool), shard_count),
        )
        self._row_by_pool_index = pool.indices_by_group.argsort()

    def get_vectors(self, pool_indices: Sequence[int]) -> Tensor:
        """Return the vectors of the examples at `pool_indices`, from memory if they are resident."""
        shard = self._sharded_search.resident_shard
        if shard is None:
            return self._load_vectors(np.array(pool_indices))
        return shard.vectors[self._row_by_pool_index[pool_indices]]

    def search(
        self,
        query_vectors: Tensor,
        filters: Sequence[CandidateFilter],
        top_k: int,
        combine_products: Callable[[Tensor], Tensor] | None = None,
    ) -> list[Candidates]:
        """Return the `top_k` best candidates that `filters` allow for each row of `query_vectors`.

        With `combine_products`, a query has several vectors: `query_vectors` is [vectors, queries, width], and the
        function reduces [vectors, queries, examples] inner products to [queries, examples] scores.
        """
        stacked_vectors = query_vectors if combine_products else query_vectors[None]

        def search_rows(shard: _VectorShard, rows: slice, batch_indices: list[int]) -> list[Candidates]:
            batch_vectors = stacked_vectors[:, batch_indices]
            example_vectors = shard.vectors[rows]

            def compute_scores(chunk: slice) -> Tensor:
                products = batch_vectors @ example_vectors[chunk].T
                return combine_products(products) if combine_products else products[0]

            excluded_indices = [filters[index].excluded_indices for index in batch_indices]
            return find_top_candidates(
                compute_scores, shard.pool_indices[rows], excluded_indices, top_k, example_vectors.device
            )

        return self._sharded_search.search(filters, top_k, search_rows)
