"""The `influence` retriever."""

from shotcaller.retrievers.training.checkpoints import StateDict
from shotcaller.retrievers.training.ranking import (
    EXAMPLES_PER_VALIDATION_QUERY,
    StaticRankingRetriever,
    build_ranking_state,
    design_experiment,
    split_budget_by_group,
)
from shotcaller.retrievers.training.scorer import TrainingPrompt, TrainingScorer

SUBSETS_PER_VALIDATION_QUERY = 5


class InfluenceRetriever(StaticRankingRetriever):
    """Ranks an example by how much it raises the validation score of the random subsets that contain it."""

    @staticmethod
    def train(scorer: TrainingScorer) -> StateDict:
        """Score every subset on every validation query, within the budget of `scorer`."""
        effects: dict[int, float] = {}
        for group_indices, budget in split_budget_by_group(scorer):
            affordable_count = round((budget / SUBSETS_PER_VALIDATION_QUERY) ** 0.5)
            validation_count = max(1, min(affordable_count, len(group_indices) // EXAMPLES_PER_VALIDATION_QUERY))
            experiment = design_experiment(scorer, group_indices, validation_count, budget // validation_count)
            if experiment is None:
                continue
            prompts = [
                TrainingPrompt(query_index, subset)
                for subset in experiment.subsets
                for query_index in experiment.validation_indices
            ]
            subset_scores = scorer.score_prompts(prompts).reshape(len(experiment.subsets), -1).mean(axis=1)
            effects |= experiment.compute_effects(subset_scores)
        return build_ranking_state(scorer, effects)
