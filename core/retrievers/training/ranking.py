"""The base of `influence` and `icl-grad`, which rank the pool once, by evaluating random subsets of it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

import numpy as np
import torch

from shotcaller.candidates import CandidateMask, Candidates
from shotcaller.data.example import Example
from shotcaller.data.near_duplicates import MinHashSignatures
from shotcaller.iteration import group_indices_by_key
from shotcaller.retrievers.context import RetrieverContext
from shotcaller.retrievers.training.checkpoints import StateDict, TrainedRetriever, load_or_train
from shotcaller.retrievers.training.scorer import TrainingScorer

SUBSETS_PER_CANDIDATE = 5  # on average; a larger pool is sampled down to reach it
EXAMPLES_PER_VALIDATION_QUERY = 4  # at least
INDICES_TENSOR = "places"  # stored names
SCORES_TENSOR = "scores"


class StaticRankingRetriever(TrainedRetriever):
    """Gives every query the best examples of one ranking. An example that training did not evaluate scores 0."""

    def __init__(self, context: RetrieverContext) -> None:
        state = load_or_train(context.config, context.runtime, context.pool_index)
        pool = context.pool
        self.scores = np.zeros(len(pool))
        self.scores[state[INDICES_TENSOR].cpu().numpy()] = state[SCORES_TENSOR].cpu().numpy()
        self._rankings = {}
        for group in pool.group_codes:
            group_indices = pool.get_group_indices(group)
            self._rankings[group] = group_indices[(-self.scores[group_indices]).argsort(kind="stable")]

    def search(self, queries: Sequence[Example], top_k: int, mask: CandidateMask) -> list[Candidates]:
        """Return the `top_k` highest-ranked examples that `mask` allows for each of `queries`."""
        results = []
        for query in queries:
            ranking = self._rankings.get(query.group, np.arange(0))
            results.append({index: float(self.scores[index]) for index in mask.filter_ranking(query, ranking, top_k)})
        return results


@dataclass(frozen=True)
class SubsetExperiment:
    """Validation queries, and subsets of demonstrations to evaluate on them, all from one group."""

    validation_indices: list[int]
    subsets: list[list[int]]

    def compute_effects(self, subset_results: np.ndarray) -> dict[int, float]:
        """Return, for each example, the mean of the `subset_results` with it minus the mean of those without it."""
        effects = {}
        for index in sorted(set(chain.from_iterable(self.subsets))):
            is_included = np.array([index in subset for subset in self.subsets])
            if not is_included.all():
                effects[index] = subset_results[is_included].mean() - subset_results[~is_included].mean()
        return effects


def design_experiment(
    scorer: TrainingScorer, group_indices: np.ndarray, max_validation_count: int, subset_count: int
) -> SubsetExperiment | None:
    """Draw up to `max_validation_count` queries and `subset_count` subsets from `group_indices`.

    Copies and near-duplicates of the validation queries are never demonstrations. Return None if the group is too
    small.
    """
    validation_count = min(max_validation_count, len(group_indices) // EXAMPLES_PER_VALIDATION_QUERY)
    validation_indices, other_indices = np.split(scorer.rng.permutation(group_indices), [validation_count])
    if not validation_count or not subset_count:
        return None

    validation_signatures = _compute_signatures(scorer, validation_indices)
    is_near_duplicate = _compute_signatures(scorer, other_indices).mark_near_duplicates([validation_signatures])
    is_copy = scorer.mask.mark_copies(scorer.examples[index] for index in validation_indices)[other_indices]
    max_candidate_count = max(2 * scorer.shots, subset_count * scorer.shots // SUBSETS_PER_CANDIDATE)
    candidate_indices = other_indices[~(is_near_duplicate | is_copy)][:max_candidate_count].tolist()
    if len(candidate_indices) <= scorer.shots:
        return None
    subsets = [_draw_subset(scorer, candidate_indices) for _ in range(subset_count)]
    return SubsetExperiment(validation_indices.tolist(), subsets)


def split_budget_by_group(scorer: TrainingScorer) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the indices of each group of `scorer`, and the share of the budget that is proportional to its size."""
    pool = scorer.context.pool
    for group in pool.group_codes:
        group_indices = pool.get_group_indices(group)
        yield group_indices, scorer.budget * len(group_indices) // len(pool)


def build_ranking_state(scorer: TrainingScorer, effects: dict[int, float]) -> StateDict:
    """Return the state to store for `effects`, whose keys are indices into the examples of `scorer`."""
    return {
        INDICES_TENSOR: torch.from_numpy(scorer.original_indices[list(effects)]),
        SCORES_TENSOR: torch.tensor(list(effects.values())),
    }


def _compute_signatures(scorer: TrainingScorer, indices: np.ndarray) -> MinHashSignatures:
    return MinHashSignatures([scorer.examples[index].retrieval_text for index in indices])


def _draw_subset(scorer: TrainingScorer, candidate_indices: list[int]) -> list[int]:
    """Draw the demonstrations of one prompt from `candidate_indices`, in random order, with balanced class labels."""
    shuffled_indices = scorer.rng.permutation(candidate_indices).tolist()
    has_classes = bool(scorer.context.config.classes)
    labels = (scorer.examples[index].output if has_classes else None for index in shuffled_indices)
    round_robin = chain.from_iterable(zip_longest(*group_indices_by_key(labels).values()))
    positions = islice((position for position in round_robin if position is not None), scorer.shots)
    return scorer.rng.permutation([shuffled_indices[position] for position in positions]).tolist()
