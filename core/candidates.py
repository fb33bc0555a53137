"""Defines which pool examples a query may be shown, and the interface that retrieves them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from shotcaller.data.copies import hash_input
from shotcaller.data.example import Example
from shotcaller.data.pool import Pool

type Candidates = dict[int, float]
"""The retrieval score of each candidate by its pool index, best first."""


class CandidateFilter(NamedTuple):
    """The eligibility rule of one query, in a form that can be stored and applied without the query's text."""

    group: str | None
    excluded_indices: np.ndarray


class CandidateMask:
    """Decides which examples of `pool` are eligible for a query: those of its group that are not copies of it.

    A copy shows the input of the query, as `data.copies` defines it, so it would reveal the answer.
    """

    def __init__(self, pool: Pool) -> None:
        self.pool = pool

    def has_candidates(self, query: Example) -> bool:
        """Return whether the pool has any example in the group of `query`."""
        return bool(self.pool.get_group_range(query.group))

    def get_group_indices(self, query: Example) -> np.ndarray:
        """Return the ascending pool indices of the group of `query`, including its copies."""
        return self.pool.get_group_indices(query.group)

    def get_excluded_indices(self, query: Example) -> np.ndarray:
        """Return the ascending pool indices of the copies of `query`, in all groups."""
        return self.pool.find_copies(query)

    def get_excluded_group_indices(self, query: Example) -> np.ndarray:
        """Return the ascending pool indices of the copies of `query` in its own group."""
        return self.pool.find_copies_in_group(query)

    def count_copies(self, query: Example) -> int:
        """Return the number of copies of `query` in its own group."""
        return len(self.get_excluded_group_indices(query))

    def count_eligible(self, query: Example) -> int:
        """Return the number of examples that are eligible for `query`."""
        return len(self.pool.get_group_range(query.group)) - self.count_copies(query)

    def mark_copies(self, queries: Iterable[Example]) -> np.ndarray:
        """Return a boolean mask of the examples that are a copy of any of `queries`, in all groups."""
        is_copy = np.zeros(len(self.pool), bool)
        for query in queries:
            is_copy[self.get_excluded_indices(query)] = True
        return is_copy

    def get_eligible_indices(self, query: Example) -> np.ndarray:
        """Return the ascending pool indices of the examples that are eligible for `query`."""
        group_indices = self.get_group_indices(query)
        return np.delete(group_indices, group_indices.searchsorted(self.get_excluded_group_indices(query)))

    def get_filters(self, queries: Iterable[Example]) -> list[CandidateFilter]:
        """Return the eligibility rule of each of `queries`, for a search that masks a matrix of scores.

        Queries with the same copies share one array of them, so a search can process it once.
        """
        arrays_by_hash: dict[bytes, np.ndarray] = {}
        filters = []
        for query in queries:
            excluded_indices = arrays_by_hash.setdefault(hash_input(query.input), self.get_excluded_indices(query))
            filters.append(CandidateFilter(query.group, excluded_indices))
        return filters

    def filter_ranking(self, query: Example, pool_indices: np.ndarray, top_k: int) -> list[int]:
        """Return the first `top_k` of `pool_indices`, which belong to the group of `query`, that are eligible."""
        excluded_indices = self.get_excluded_group_indices(query)
        leading_indices = pool_indices[: top_k + len(excluded_indices)]
        return leading_indices[np.isin(leading_indices, excluded_indices, invert=True)][:top_k].tolist()


class TopKRetriever(Protocol):
    """The interface through which the selection pipeline calls every retriever."""

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> Sequence[Candidates | None]:
        """Return up to `top_k` candidates that `mask` allows for each of `queries`.

        The result is None for a query on which the model failed.
        """


def exclude_selected(filters: Sequence[CandidateFilter], selected: Sequence[Candidates]) -> list[CandidateFilter]:
    """Return copies of `filters` that also exclude each query's `selected` examples, for a greedy search.

    Queries that share an array and have selected the same examples share the extended array too.
    """
    arrays_by_key: dict[tuple[int, ...], np.ndarray] = {}
    extended_filters = []
    for (group, excluded_indices), candidates in zip(filters, selected, strict=True):
        key = (id(excluded_indices), *candidates)
        if key not in arrays_by_key:
            arrays_by_key[key] = np.concatenate([excluded_indices, np.fromiter(candidates, np.int32)])
        extended_filters.append(CandidateFilter(group, arrays_by_key[key]))
    return extended_filters


def merge_candidates(candidate_lists: Iterable[Candidates], top_k: int) -> Candidates:
    """Return the `top_k` best of the disjoint `candidate_lists`. A tie goes to the lower pool index."""
    items = [item for candidates in candidate_lists for item in candidates.items()]
    items.sort(key=lambda item: (-item[1], item[0]))
    return dict(items[:top_k])
