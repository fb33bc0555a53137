"""The `icl-grad` retriever."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from shotcaller.pipeline.prompting import PromptFitter
from shotcaller.retrievers.training.checkpoints import StateDict
from shotcaller.retrievers.training.ranking import (
    StaticRankingRetriever,
    build_ranking_state,
    design_experiment,
    split_budget_by_group,
)
from shotcaller.retrievers.training.scorer import TrainingPrompt, TrainingScorer

SUBSET_COUNT = 100
ANCHOR_COUNT = 5  # the subsets whose loss and gradient are computed; the losses of the others are extrapolated
FORWARD_PASSES_PER_GRADIENT = 3  # the cost that is charged to the budget


class IclGradRetriever(StaticRankingRetriever):
    """Ranks an example by how much it lowers the estimated validation loss of the random subsets that contain it."""

    @staticmethod
    def train(scorer: TrainingScorer) -> StateDict:
        """Estimate the loss of every subset on as many validation queries as the budget of `scorer` allows."""
        model = scorer.context.config.checkpoint.load_model()  # the engine's copy does not compute gradients
        effects: dict[int, float] = {}
        for group_indices, budget in split_budget_by_group(scorer):
            validation_count = budget // (ANCHOR_COUNT * FORWARD_PASSES_PER_GRADIENT)
            experiment = design_experiment(scorer, group_indices, validation_count, SUBSET_COUNT)
            if experiment is None:
                continue
            losses = [
                estimate_losses(model, scorer, query_index, experiment.subsets)
                for query_index in experiment.validation_indices
            ]
            subset_losses = np.nan_to_num(losses, nan=0, posinf=0, neginf=0).mean(axis=0)
            effects |= experiment.compute_effects(-subset_losses)
        return build_ranking_state(scorer, effects)


def estimate_losses(
    model: Any, scorer: TrainingScorer, query_index: int, subsets: Sequence[Sequence[int]]
) -> np.ndarray:
    """Estimate the loss of `model` on the example `query_index` of `scorer` after each of `subsets`.

    The estimate is the mean of the first-order expansions, in the input embeddings, around the first few subsets.
    """
    estimates = np.zeros(len(subsets))
    selections = scorer.build_selections([TrainingPrompt(query_index, subset) for subset in subsets])
    if any(selection.error for selection in selections):
        return estimates

    fitter = PromptFitter(scorer.context.config, scorer.context.runtime)
    embed_tokens = model.get_input_embeddings()
    prompt_embeddings = []
    answers = []
    for selection in selections:
        prompt_ids, answer_ids = fitter.split_answer(scorer.examples[query_index], np.array(selection.token_ids))
        prompt_embeddings.append(embed_tokens(torch.from_numpy(prompt_ids).long().to(model.device)))
        answers.append(answer_ids)

    anchors = prompt_embeddings[:ANCHOR_COUNT]
    for anchor, answer_ids in zip(anchors, answers, strict=False):
        loss, gradient = _compute_loss_and_gradient(model, anchor, torch.from_numpy(answer_ids).long().to(model.device))
        for subset_index, embeddings in enumerate(prompt_embeddings):
            # Prompts are aligned at their ends, so that the tokens of the query coincide.
            overlap = min(len(embeddings), len(anchor))
            difference = (embeddings[-overlap:] - anchor[-overlap:]).float()
            estimates[subset_index] += loss + float((gradient[-overlap:] * difference).sum())
    return estimates / len(anchors)


@torch.enable_grad()
def _compute_loss_and_gradient(model: Any, prompt_embeddings: Tensor, answer_ids: Tensor) -> tuple[float, Tensor]:
    """Return the mean loss on `answer_ids`, and its gradient with respect to `prompt_embeddings`."""
    prompt_embeddings = prompt_embeddings.detach().requires_grad_()
    inputs = torch.cat([prompt_embeddings, model.get_input_embeddings()(answer_ids[:-1])])[None]
    output = model(inputs_embeds=inputs, logits_to_keep=len(answer_ids), use_cache=False)
    logits = output.logits[0, -len(answer_ids) :]
    loss = cross_entropy(logits.float(), answer_ids.to(logits.device))
    (gradient,) = torch.autograd.grad(loss, prompt_embeddings)
    return loss.item(), gradient.float()
