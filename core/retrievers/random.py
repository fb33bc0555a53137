"""The `random` retriever."""

from collections.abc import Iterator, Sequence
from itertools import islice
from random import Random

import numpy as np

from shotcaller.candidates import CandidateMask, Candidates
from shotcaller.data.example import Example
from shotcaller.hashing import derive_seed
from shotcaller.retrievers.context import RetrieverContext


class RandomRetriever:
    """Draws examples uniformly. The draws depend only on the seed, the query's input and its group."""

    def __init__(self, context: RetrieverContext) -> None:
        self._seed = context.config.settings.seed

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates]:
        """Draw `top_k` examples that `mask` allows for each of `queries`. Every score is 0."""
        results: dict[tuple[str, str | None], Candidates] = {}
        for query in queries:
            if (query.input, query.group) not in results:
                results[query.input, query.group] = self._draw_candidates(query, top_k, mask)
        return [results[query.input, query.group].copy() for query in queries]

    def _draw_candidates(self, query: Example, top_k: int, mask: CandidateMask) -> Candidates:
        rng = Random(derive_seed(self._seed, query.input))
        excluded_indices = set(mask.get_excluded_group_indices(query).tolist())
        drawn_indices = _draw_without_replacement(mask.get_group_indices(query), rng)
        eligible_indices = (index for index in drawn_indices if index not in excluded_indices)
        return dict.fromkeys(islice(eligible_indices, min(top_k, mask.count_eligible(query))), 0.0)


def _draw_without_replacement(pool_indices: np.ndarray, rng: Random) -> Iterator[int]:
    """Yield `pool_indices` in random order, one draw at a time, so that a longer sample starts with a shorter one."""
    drawn_indices: set[int] = set()
    while len(drawn_indices) < len(pool_indices):
        index = int(pool_indices[rng.randrange(len(pool_indices))])
        if index not in drawn_indices:
            drawn_indices.add(index)
            yield index
