"""The criteria that use the model. Each gives every permutation of every query a cost, and the lowest is chosen."""

from collections.abc import Sequence

import numpy as np
import torch

from shotcaller.config.resolved import ResolvedConfig
from shotcaller.engine.engine import compute_logit_entropy
from shotcaller.engine.prefix_cache import PrefixCache
from shotcaller.pipeline.query_state import QueryState
from shotcaller.prompts.tokenizer import TokenIds, count_common_prefix
from shotcaller.runtime import ModelRuntime

type Costs = list[np.ndarray]
"""For each query, the cost of each of its permutations."""

type ContinuationPair = tuple[TokenIds, TokenIds]
"""A prompt and the continuation whose likelihood is computed."""


class PermutationScorer:
    """Computes the costs of the permutations in query states, with the selecting model of `config`."""

    def __init__(self, config: ResolvedConfig, runtime: ModelRuntime) -> None:
        self._config = config
        self._runtime = runtime

    def compute_costs(self, states: Sequence[QueryState], prefix_cache: PrefixCache | None) -> Costs:
        """Return the costs of `states` under the configured criterion."""
        cost_functions = {
            "entropy": self.compute_entropies,
            "vote": self.compute_vote_costs,
            "mdl": self.compute_label_entropies,
            "cone": self.compute_query_losses,
        }
        return cost_functions[self._config.settings.criterion](states, prefix_cache)

    def count_scored_prompts(self, states: Sequence[QueryState]) -> int:
        """Return the number of prompts that `compute_costs` passes to the model for `states`."""
        if self._config.settings.criterion == "vote":
            states = [state for state in states if get_vote_labels(state)]
        return sum(len(state.prompt_ids) for state in states)

    def compute_entropies(self, states: Sequence[QueryState], prefix_cache: PrefixCache | None) -> Costs:
        """Return the entropy of the first token at which answers can differ, after each prompt of `states`."""
        answer_prefix = np.array(self._config.answer_prefix_ids, np.int32)
        sequences = [np.concatenate([prompt_ids, answer_prefix]) for state in states for prompt_ids in state.prompt_ids]
        entropies = self._runtime.get_engine(self._config.checkpoint).compute_entropy(sequences, prefix_cache)
        return _split_array(entropies.cpu().numpy(), [len(state.prompt_ids) for state in states])

    def compute_query_losses(self, states: Sequence[QueryState], prefix_cache: PrefixCache | None) -> Costs:
        """Return the summed loss on the query's tokens in each prompt of `states` (ConE)."""
        pairs = [
            [(prompt_ids[:start], prompt_ids[start:]) for prompt_ids, start in self._find_query_starts(state)]
            for state in states
        ]
        return [-likelihoods for likelihoods in self._compute_likelihoods(pairs, prefix_cache)]

    def compute_label_entropies(self, states: Sequence[QueryState], prefix_cache: PrefixCache | None) -> Costs:
        """Return the entropy over labels of the mean loss on the query followed by the label, for `states` (MDL)."""
        labels = self._config.labels
        assert labels
        costs = []
        for state in states:  # one at a time, since it has a sequence for each permutation and each label
            pairs = []
            for prompt_ids, start in self._find_query_starts(state):
                query_ids = labels.trim_prompt(prompt_ids)[start:]
                for label in labels.labels_by_group[state.query.group]:
                    pairs.append((prompt_ids[:start], np.concatenate([query_ids, labels.continuation_ids[label]])))
            (likelihoods,) = self._compute_likelihoods([pairs], prefix_cache)
            mean_likelihoods = torch.from_numpy(likelihoods / [len(continuation) for _, continuation in pairs])
            costs.append(compute_logit_entropy(mean_likelihoods.view(len(state.prompt_ids), -1)).numpy())
        return costs

    def compute_vote_costs(self, states: Sequence[QueryState], prefix_cache: PrefixCache | None) -> Costs:
        """Return 1 minus the probability that each prompt of `states` gives to the label with the highest total."""
        labels = self._config.labels
        assert labels
        pairs = []
        for state in states:
            continuations = [labels.continuation_ids[label] for label in get_vote_labels(state)]
            prompts = map(labels.trim_prompt, state.prompt_ids)
            pairs.append([(prompt_ids, continuation) for prompt_ids in prompts for continuation in continuations])
        costs = []
        for state, likelihoods in zip(states, self._compute_likelihoods(pairs, prefix_cache), strict=True):
            prompt_count = len(state.prompt_ids)
            logits = torch.from_numpy(likelihoods if len(likelihoods) else np.zeros(prompt_count))
            probabilities = logits.view(prompt_count, -1).softmax(1)
            winner = probabilities.sum(0).argmax()
            costs.append((1 - probabilities[:, winner]).numpy())
        return costs

    def _find_query_starts(self, state: QueryState) -> list[tuple[TokenIds, int]]:
        """Return each prompt, and the index at which it differs from the same prompt with an empty query."""
        parts = []
        for permutation in state.permutations:
            demonstrations, input_text, context = state.get_prompt_parts(permutation, self._config.task.instruction)
            parts.append((demonstrations, input_text.removesuffix(state.query.input), context))
        empty_prompts = self._runtime.get_prompt_builder(self._config).encode_prompts(parts)
        starts = []
        for prompt_ids, empty_ids in zip(state.prompt_ids, empty_prompts, strict=True):
            start = min(count_common_prefix(prompt_ids, empty_ids), len(prompt_ids) - 1)
            starts.append((prompt_ids, max(1, start)))
        return starts

    def _compute_likelihoods(
        self, pairs_by_query: Sequence[Sequence[ContinuationPair]], prefix_cache: PrefixCache | None
    ) -> Costs:
        prompts = [prompt_ids for pairs in pairs_by_query for prompt_ids, _ in pairs]
        continuations = [continuation for pairs in pairs_by_query for _, continuation in pairs]
        likelihoods = np.zeros(0)
        if prompts:
            engine = self._runtime.get_engine(self._config.checkpoint)
            likelihoods = engine.compute_log_likelihood(prompts, continuations, prefix_cache).cpu().numpy()
        return _split_array(likelihoods.astype(np.float64), [len(pairs) for pairs in pairs_by_query])


def get_vote_labels(state: QueryState) -> list[str]:
    """Return the distinct labels of the candidates of `state`, or none if there is only one and so no vote."""
    labels = list(dict.fromkeys(state.examples[index].answer for index in state.kept_indices))
    return labels if len(labels) > 1 else []


def _split_array(values: np.ndarray, sizes: list[int]) -> Costs:
    return np.split(values, np.cumsum(sizes[:-1], dtype=int))
