"""Answers a query with the most likely label of a closed set: the answers that its group has in the pool."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from shotcaller.engine.limits import MAX_LABELS
from shotcaller.errors import ShotcallerError, format_option
from shotcaller.prompts.tokenizer import TokenIds, count_common_prefix

if TYPE_CHECKING:
    from shotcaller.data.pool import Pool
    from shotcaller.engine.engine import Engine
    from shotcaller.engine.prefix_cache import PrefixCache
    from shotcaller.prompts.builder import PromptBuilder

# Labels with at most this many tokens in total are scored in the same forward pass as their prompt, without pruning.
MAX_UNPRUNED_TOKENS = 32
# The number of prompt-label pairs at which a chunk of prompts ends.
PAIR_BATCH_SIZE = 16_384

# A label, and the probability that the model generates exactly that label.
type LabelChoice = tuple[str, float]


class LabelSet:
    """The distinct answers of each group of `pool`, tokenised as `prompt_builder` shows them in a demonstration."""

    def __init__(self, pool: Pool, prompt_builder: PromptBuilder) -> None:
        self.labels_by_group = _collect_labels(pool)
        all_labels = list(dict.fromkeys(label for labels in self.labels_by_group.values() for label in labels))
        self.merged_token_count, continuations = prompt_builder.encode_continuations(all_labels)
        self.continuation_ids = dict(zip(all_labels, continuations, strict=True))
        self.max_label_length = max(map(len, continuations))
        self._common_prefix_length = min(
            count_common_prefix(continuations[0], continuation) for continuation in continuations
        )

    def trim_prompt(self, prompt: TokenIds) -> TokenIds:
        """Remove the final tokens of `prompt` that merge with a label's first token."""
        return prompt[: len(prompt) - self.merged_token_count]

    def choose_labels(
        self,
        engine: Engine,
        prompts: Sequence[TokenIds],
        groups: Sequence[str | None],
        prefix_cache: PrefixCache | None = None,
    ) -> list[LabelChoice | None]:
        """Return the most likely label after each of `prompts`, among the labels of its entry in `groups`.

        The choice is None if `engine` cannot score the prompt. Ties go to the label that occurs first in the pool.
        Tokens that are in `prefix_cache` are not recomputed.
        """
        prompts = [self.trim_prompt(prompt) for prompt in prompts]
        labels = [self.labels_by_group[group] for group in groups]
        choices: list[LabelChoice | None] = [None] * len(prompts)
        for indices in _chunk_prompts(prompts, labels, engine.max_cached_tokens):
            chunk_prompts = [prompts[index] for index in indices]
            continuations = [[self.continuation_ids[label] for label in labels[index]] for index in indices]
            chunk_scores = self._score_labels(engine, chunk_prompts, continuations, prefix_cache)
            for index, scores in zip(indices, chunk_scores, strict=True):
                best_index = int(scores.argmax())  # This is the first NaN, if there is one.
                if np.isfinite(scores[best_index]):
                    choices[index] = (labels[index][best_index], math.exp(scores[best_index]))
        return choices

    def _score_labels(
        self,
        engine: Engine,
        prompts: list[TokenIds],
        continuations: list[list[TokenIds]],
        prefix_cache: PrefixCache | None,
    ) -> list[np.ndarray]:
        """Return the log probability of each label of each prompt, or minus infinity for a label that cannot win."""
        scores = [np.full(len(labels), -np.inf) for labels in continuations]
        candidate_masks = [np.ones(len(labels), bool) for labels in continuations]

        def score_into(outputs: list[np.ndarray], masks: list[np.ndarray], max_length: int | None = None) -> None:
            pairs = [(row, label) for row, mask in enumerate(masks) for label in np.flatnonzero(mask).tolist()]
            if not pairs:
                return
            pair_prompts = [prompts[row] for row, _ in pairs]
            pair_continuations = [continuations[row][label][:max_length] for row, label in pairs]
            log_likelihoods = engine.compute_log_likelihood(pair_prompts, pair_continuations, prefix_cache)
            for (row, label), log_likelihood in zip(pairs, log_likelihoods.tolist(), strict=True):
                outputs[row][label] = log_likelihood

        has_long_labels = any(sum(map(len, labels)) > MAX_UNPRUNED_TOKENS for labels in continuations)
        if engine.supports_prefix_cache and has_long_labels:
            # Branch and bound: the log probability of a label's first tokens is an upper bound of its score. Each round
            # scores the labels with the highest bound in full, and drops those whose bound is below the best score.
            prefix_cache = engine.build_prefix_cache(prompts, prefix_cache)
            bounds = [row_scores.copy() for row_scores in scores]
            for bound_length in (self._common_prefix_length + 1, self._common_prefix_length + 3):
                score_into(bounds, candidate_masks, bound_length)
                score_into(scores, list(map(_mark_best_candidates, candidate_masks, bounds, scores, strict=True)))
                candidate_masks = list(map(_mark_remaining_candidates, candidate_masks, bounds, scores, strict=True))
        score_into(scores, candidate_masks)
        return scores


def _collect_labels(pool: Pool) -> dict[str | None, list[str]]:
    """Return the distinct answers of each group of `pool`, in order of first occurrence."""
    labels_by_group: dict[str | None, dict[str, None]] = defaultdict(dict)
    for example in pool:
        group_labels = labels_by_group[example.group]
        group_labels[example.answer] = None
        if len(group_labels) > MAX_LABELS:
            group_clause = "" if example.group is None else f" in the group {example.group!r}"
            raise ShotcallerError(
                f"{pool.name} has over {MAX_LABELS:,} distinct answers{group_clause}: leave {format_option('labels')} "
                "off, and use a criterion other than vote or mdl."
            )
    return {group: list(labels) for group, labels in labels_by_group.items()}


def _mark_best_candidates(is_candidate: np.ndarray, bounds: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Mark the candidates with the highest bound, unless it is below the best of `scores`."""
    threshold = bounds.max(initial=scores.max(), where=is_candidate)
    # The negated comparison also marks every candidate if a value is NaN, so that the NaN reaches the scores.
    return is_candidate & ~(bounds < threshold)


def _mark_remaining_candidates(is_candidate: np.ndarray, bounds: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Mark the candidates that have no score yet and whose bound reaches the best of `scores`."""
    return is_candidate & (scores == -np.inf) & (bounds >= scores.max())


def _chunk_prompts(
    prompts: Sequence[TokenIds], labels: Sequence[list[str]], max_cached_tokens: int
) -> Iterator[list[int]]:
    """Yield the indices of `prompts` in chunks that share prefixes and fit in one prefix cache."""
    indices: list[int] = []
    token_count = 0
    pair_count = 0
    for index in sorted(range(len(prompts)), key=lambda index: prompts[index].tobytes()):
        prompt = prompts[index]
        shared_length = count_common_prefix(prompt, prompts[indices[-1]]) if indices else 0
        exceeds_cache = token_count + len(prompt) - shared_length > max_cached_tokens
        if indices and (exceeds_cache or pair_count >= PAIR_BATCH_SIZE):
            yield indices
            indices = []
            token_count = 0
            pair_count = 0
            shared_length = 0
        indices.append(index)
        token_count += len(prompt) - shared_length
        pair_count += len(labels[index])
    if indices:
        yield indices
