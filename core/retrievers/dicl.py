"""The `dicl` retriever: maximal marginal relevance among the nearest neighbors."""

import numpy as np

from shotcaller.retrievers.diversity import DiverseSubsetRetriever
from shotcaller.retrievers.mmr import RELEVANCE_WEIGHT

NEIGHBORS_PER_CANDIDATE = 3


class DiclRetriever(DiverseSubsetRetriever):
    """Greedily selects neighbors that are similar to the query and dissimilar to those already selected."""

    def count_neighbors(self, top_k: int) -> int:
        """Return a fixed multiple of `top_k`."""
        return NEIGHBORS_PER_CANDIDATE * top_k

    def select_subset(self, relevance: np.ndarray, similarity: np.ndarray, size: int) -> dict[int, float]:
        """Select `size` neighbors, each scored by its `relevance` minus its highest `similarity` to an earlier one."""
        selected: dict[int, float] = {}
        while len(selected) < size:
            redundancy = similarity[list(selected)].max(0, initial=0)
            scores = RELEVANCE_WEIGHT * relevance - (1 - RELEVANCE_WEIGHT) * redundancy
            scores[list(selected)] = -np.inf
            selected[int(scores.argmax())] = float(scores.max())
        return selected
