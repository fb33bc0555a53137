"""The `cone` retriever: the nearest neighbors after which the model assigns the query the highest likelihood."""

from collections.abc import Sequence

import numpy as np

from shotcaller.candidates import CandidateMask, Candidates, merge_candidates
from shotcaller.data.example import Example
from shotcaller.pipeline.costs import PermutationScorer
from shotcaller.pipeline.prompting import PromptFitter
from shotcaller.pipeline.query_state import QueryState
from shotcaller.retrievers.context import RetrieverContext
from shotcaller.retrievers.knn import KnnRetriever


class ConeRetriever(KnnRetriever):
    """Reranks the nearest neighbors of a query by the model's loss on a one-shot prompt with each."""

    def __init__(self, context: RetrieverContext) -> None:
        super().__init__(context)
        self.context = context
        self._neighbor_count = context.config.settings.retriever_spec.scored_candidate_count
        self._fitter = PromptFitter(context.config, context.runtime)
        self._scorer = PermutationScorer(context.config, context.runtime)

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates | None]:
        """Return the `top_k` neighbors with the lowest loss that `mask` allows for each of `queries`."""
        neighbor_lists = self.find_nearest(queries, max(self._neighbor_count, top_k), mask)
        states = [self._build_state(query, neighbors) for query, neighbors in zip(queries, neighbor_lists, strict=True)]
        all_losses = self.compute_losses(states)
        return [_rank_by_loss(state, losses, top_k) for state, losses in zip(states, all_losses, strict=True)]

    def compute_losses(self, states: Sequence[QueryState]) -> list[np.ndarray]:
        """Return, for each of `states`, the loss on the query's tokens in each of its prompts."""
        return self._scorer.compute_query_losses(states, None)

    def _build_state(self, query: Example, neighbors: Candidates) -> QueryState:
        """Return a state with a one-shot prompt for each of `neighbors` that fits the context."""
        examples = dict(zip(neighbors, self.context.pool.fetch_examples(list(neighbors)), strict=True))
        state = QueryState(query, None, neighbors, examples)
        prompts, lengths = self._fitter.tokenize_prompts([(state, (index,)) for index in neighbors])
        fitting_prompts = {
            (index,): token_ids
            for index, token_ids, length in zip(neighbors, prompts, lengths, strict=True)
            if length <= self.context.config.prompt_budget
        }
        state.permutations = list(fitting_prompts)
        state.prompt_ids = list(fitting_prompts.values())
        return state


def _rank_by_loss(state: QueryState, losses: np.ndarray, top_k: int) -> Candidates | None:
    if not np.isfinite(losses).all():
        return None
    scores = {index: -loss for (index,), loss in zip(state.permutations, losses.tolist(), strict=True)}
    return merge_candidates([scores], top_k)
