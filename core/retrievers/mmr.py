"""The `mmr` retriever: maximal marginal relevance over the whole pool."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shotcaller.candidates import CandidateMask, Candidates, exclude_selected
from shotcaller.data.example import Example
from shotcaller.retrievers.knn import KnnRetriever

RELEVANCE_WEIGHT = 0.5  # λ


class MmrRetriever(KnnRetriever):
    """Greedily selects examples that are similar to the query and dissimilar to those already selected."""

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates]:
        """Select `top_k` examples that `mask` allows for each of `queries`, with one search of the pool for each."""
        filters = mask.get_filters(queries)
        # [1 + selected examples, queries, width]: the query's embedding, then those of its selected examples.
        reference_vectors = self.encoder.encode_queries(queries)[None]
        selected: list[Candidates] = [{} for _ in queries]
        for _ in range(top_k):
            additions = self.vector_search.search(
                reference_vectors, exclude_selected(filters, selected), 1, _compute_marginal_relevance
            )
            if not any(additions):
                break
            for candidates, addition in zip(selected, additions, strict=True):
                candidates.update(addition)
            # A query that has run out of examples gets index 0 as a placeholder.
            added_vectors = self.vector_search.get_vectors([next(iter(addition), 0) for addition in additions])
            reference_vectors = torch.cat([reference_vectors, added_vectors[None]])
        return selected


def _compute_marginal_relevance(cosines: Tensor) -> Tensor:
    redundancy = cosines[1:].amax(0) if len(cosines) > 1 else 0
    return RELEVANCE_WEIGHT * cosines[0] - (1 - RELEVANCE_WEIGHT) * redundancy
