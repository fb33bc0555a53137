"""Removes near-duplicates, of the query or of each other, from a retriever's candidates."""

from collections.abc import Sequence

from shotcaller.candidates import CandidateMask, Candidates, TopKRetriever
from shotcaller.data.example import Example
from shotcaller.data.near_duplicates import extract_shingles, is_near_duplicate
from shotcaller.data.pool import Pool

MAX_SEARCH_DEPTH = 1024  # rows of the retriever's ranking
DEPTH_GROWTH_FACTOR = 4


class DistinctRetriever:
    """Wraps `retriever`, and searches deeper in its ranking of `pool` until enough distinct candidates remain."""

    def __init__(self, retriever: TopKRetriever, pool: Pool) -> None:
        self._retriever = retriever
        self._pool = pool

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates | None]:
        """Return up to `top_k` distinct candidates that `mask` allows, for each of `queries`."""
        results: list[Candidates | None] = [None] * len(queries)
        pending = list(range(len(queries)))
        depth = top_k
        while pending:
            rankings = self._retriever.search([queries[index] for index in pending], depth, mask)
            incomplete = []
            for index, ranking in zip(pending, rankings, strict=True):
                if ranking is None:
                    continue
                candidates = self._remove_near_duplicates(queries[index], ranking, top_k)
                results[index] = candidates
                can_search_deeper = len(ranking) == depth and depth < MAX_SEARCH_DEPTH
                if len(candidates) < top_k and can_search_deeper:
                    incomplete.append(index)
            pending = incomplete
            depth = min(DEPTH_GROWTH_FACTOR * depth, MAX_SEARCH_DEPTH)
        return results

    def _remove_near_duplicates(self, query: Example, ranking: Candidates, top_k: int) -> Candidates:
        candidates: Candidates = {}
        seen_shingles = [extract_shingles(query.retrieval_text)]
        for pool_index, example in zip(ranking, self._pool.fetch_examples(list(ranking)), strict=True):
            if len(candidates) == top_k:
                break
            shingles = extract_shingles(example.retrieval_text)
            if not any(is_near_duplicate(shingles, other) for other in seen_shingles):
                candidates[pool_index] = ranking[pool_index]
                seen_shingles.append(shingles)
        return candidates
