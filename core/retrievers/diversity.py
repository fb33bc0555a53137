"""The base class of the retrievers that select a diverse subset of a query's nearest neighbors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from shotcaller.candidates import CandidateMask, Candidates
from shotcaller.data.example import Example
from shotcaller.retrievers.knn import KnnRetriever


class DiverseSubsetRetriever(KnnRetriever, ABC):
    """Finds the nearest neighbors of a query, and leaves the choice among them to `select_subset`."""

    @abstractmethod
    def count_neighbors(self, top_k: int) -> int:
        """Return the number of neighbors from which `top_k` examples are selected."""

    @abstractmethod
    def select_subset(self, relevance: np.ndarray, similarity: np.ndarray, size: int) -> dict[int, float]:
        """Return the scores of `size` neighbors by their positions, best first.

        `relevance` is the similarity of each neighbor to the query, and `similarity` that of each pair of neighbors.
        Both range from 0 to 1.
        """

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates]:
        """Select `top_k` diverse examples that `mask` allows for each of `queries`."""
        neighbor_lists = self.find_nearest(queries, self.count_neighbors(top_k), mask)
        return [self._rerank(neighbors, top_k) if neighbors else {} for neighbors in neighbor_lists]

    def _rerank(self, neighbors: Candidates, top_k: int) -> Candidates:
        pool_indices = list(neighbors)
        vectors = self.vector_search.get_vectors(pool_indices).double()
        relevance = (1 + np.array(list(neighbors.values()))) / 2
        similarity = (1 + (vectors @ vectors.T).cpu().numpy()) / 2
        subset = self.select_subset(relevance, similarity, min(top_k, len(pool_indices)))
        return {pool_indices[position]: score for position, score in subset.items()}
