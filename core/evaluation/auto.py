"""`--select auto`: chooses a retriever, then an order, by successive elimination on rows held out of the pool."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shotcaller.candidates import CandidateMask
from shotcaller.config.resolved import ResolvedConfig
from shotcaller.config.settings import AUTO
from shotcaller.config.variants import MethodVariant
from shotcaller.data.near_duplicates import MinHashSignatures
from shotcaller.embeddings.pool_index import PoolIndex
from shotcaller.errors import ShotcallerError, format_option
from shotcaller.evaluation.evaluator import SelectionEvaluator
from shotcaller.evaluation.multi_method import MultiMethodPipeline
from shotcaller.evaluation.statistics import compute_paired_interval, compute_standard_error, compute_wilson_interval
from shotcaller.execution.stage import Record
from shotcaller.generators.base import UNAVAILABLE
from shotcaller.generators.registry import create_generator
from shotcaller.hashing import derive_seed
from shotcaller.runtime import ModelRuntime

ROUND_SIZE = 24  # rows between two eliminations
FOLD_COUNT = 5
MAX_FOLD_SIZE = 10 * ROUND_SIZE
RETRIEVER_BUDGET_FRACTION = 0.75  # if there is also a phase for orders
ELIMINATION_Z = 1.28  # a variant is eliminated at 90% confidence
MIN_IMPROVEMENT = 0.03  # the lead that a variant must be able to reach over one that is preferred to it

type Evidence = dict[str, Any]
"""The chosen variant and the standings of each phase, as stored under `auto` in summary.json."""


class SuccessiveElimination:
    """Resolves `config.auto_variant`, with held-out rows of the pool as queries. It never sees the job's queries."""

    def __init__(self, config: ResolvedConfig, runtime: ModelRuntime, pool_index: PoolIndex) -> None:
        assert config.auto_variant is not None
        self._config = config
        self._runtime = runtime
        self._pool_index = pool_index
        self._pool = pool_index.pool
        self._auto_variant = config.auto_variant
        self._generator = None if config.settings.labels else create_generator(config, runtime, self._pool)
        random_generator = np.random.default_rng(derive_seed(self._auto_variant.seed, AUTO))
        self._shuffled_indices = random_generator.permutation(len(self._pool))
        self._fold_size = min(math.ceil(len(self._pool) / FOLD_COUNT), MAX_FOLD_SIZE)
        self._scores: dict[MethodVariant, list[float]] = {}  # each list covers a prefix of `_shuffled_indices`
        self._prompt_count = 0  # generated or scored so far
        self._sample_result: Record | None = None  # the first without an error, shown if every variant scores 0
        # Only the current fold and pipeline are kept, since each holds fitted retrievers.
        self._fold_cache: dict[int, PoolIndex] = {}
        self._pipeline_cache: dict[tuple[int, tuple[MethodVariant, ...]], MultiMethodPipeline] = {}

    def run_phases(self) -> Evidence:
        """Choose among the retrievers, then among the orders unless one is set, and return the evidence."""
        settings = self._config.settings
        chooses_order = self._auto_variant.order == AUTO
        retriever_budget = settings.budget * RETRIEVER_BUDGET_FRACTION if chooses_order else settings.budget
        standings = {}
        winner, standings["selectors"] = self._run_phase(
            self._auto_variant.get_retriever_contenders(), retriever_budget
        )
        if not self._scores[winner]:
            raise ShotcallerError(
                f"{format_option('budget', settings.budget)} is too small to try each selector once: raise it."
            )
        self._validate_scores()
        if chooses_order:
            contenders = winner.get_order_contenders(settings, has_labels=bool(self._config.classes))
            winner, standings["orders"] = self._run_phase(contenders, settings.budget)
        return {
            **winner.choice,
            "name": winner.name,
            "prompts": self._prompt_count,
            "budget": settings.budget,
            "heats": standings,
        }

    def _run_phase(self, variants: list[MethodVariant], budget: float) -> tuple[MethodVariant, list[Evidence]]:
        """Return the winner of `variants`, which are in order of preference, and the standing of each."""
        for variant in variants:
            self._scores.setdefault(variant, [])
        survivors = variants.copy()
        row_count = 0
        while len(survivors) > 1:
            round_size = self._compute_round_size(survivors, row_count, budget)
            if round_size < 1:
                break
            self._score_variants(survivors, row_count, row_count + round_size)
            row_count += round_size
            if row_count >= ROUND_SIZE:
                self._validate_scores()
                survivors = self._eliminate_variants(survivors, row_count)
        winner = self._choose_winner(survivors, row_count)
        if not row_count:
            return winner, []
        return winner, [self._build_standing(variant, winner, survivors, row_count) for variant in variants]

    def _compute_round_size(self, variants: list[MethodVariant], row_count: int, budget: float) -> int:
        """Return how many rows to score after the first `row_count`, within `budget`, the pool and the fold."""
        prompts_per_row = sum(self._count_max_prompts(variant) for variant in variants)
        affordable_count = int((budget - self._prompt_count) // prompts_per_row)
        remaining_in_fold = self._fold_size - row_count % self._fold_size
        return min(ROUND_SIZE, affordable_count, len(self._pool) - row_count, remaining_in_fold)

    def _count_max_prompts(self, variant: MethodVariant) -> int:
        """Return the most prompts that `variant` takes for a row: one to generate, and those that it searches."""
        config = self._config.apply_variant(variant)
        return 1 + config.count_permutations(self._pool) if config.settings.searches_orders else 1

    def _eliminate_variants(self, variants: list[MethodVariant], row_count: int) -> list[MethodVariant]:
        """Return those of `variants` that no surviving rival beats. The least preferred is tested first."""
        survivors = variants.copy()
        for variant in reversed(variants):
            rank = survivors.index(variant)
            trails_earlier = any(
                self._compute_max_lead(variant, rival, row_count) < MIN_IMPROVEMENT for rival in survivors[:rank]
            )
            trails_later = any(self._compute_max_lead(variant, rival, row_count) < 0 for rival in survivors[rank + 1 :])
            if trails_earlier or trails_later:
                survivors.remove(variant)
        return survivors

    def _compute_max_lead(self, variant: MethodVariant, rival: MethodVariant, row_count: int) -> float:
        """Return the upper confidence bound of the mean lead of `variant` over `rival`."""
        differences = self._compute_differences(variant, rival, row_count)
        return float(differences.mean() + ELIMINATION_Z * compute_standard_error(differences))

    def _choose_winner(self, variants: list[MethodVariant], row_count: int) -> MethodVariant:
        """Return the first of `variants` that is within one standard error of the leader."""
        leader = max(variants, key=lambda variant: sum(self._scores[variant][:row_count]))
        for variant in variants:
            deficits = self._compute_differences(leader, variant, row_count)
            if not len(deficits) or deficits.mean() <= compute_standard_error(deficits):
                return variant
        return leader

    def _compute_differences(self, variant: MethodVariant, rival: MethodVariant, row_count: int) -> np.ndarray:
        """Return the score of `variant` minus that of `rival`, on up to `row_count` rows that both have."""
        shared_count = min(row_count, len(self._scores[variant]), len(self._scores[rival]))
        return np.subtract(self._scores[variant][:shared_count], self._scores[rival][:shared_count])

    def _build_standing(
        self, variant: MethodVariant, winner: MethodVariant, survivors: list[MethodVariant], row_count: int
    ) -> Evidence:
        scores = self._scores[variant][:row_count]
        differences = self._compute_differences(variant, winner, row_count)
        is_winner = variant == winner
        return {
            "method": variant.name,
            "rows": len(scores),
            "score": sum(scores) / len(scores),
            "interval": compute_wilson_interval(sum(scores), len(scores)),
            "difference": None if is_winner else float(differences.mean()),
            "difference_interval": None if is_winner else compute_paired_interval(differences),
            "dropped": variant not in survivors,
        }

    def _validate_scores(self) -> None:
        """Raise if every score is 0, since there is then no evidence to choose by."""
        if any(any(scores) for scores in self._scores.values()):
            return
        assert self._sample_result is not None
        row_count = max(len(scores) for scores in self._scores.values())
        output = self._sample_result["output"]
        gold = self._sample_result["gold"]
        raise ShotcallerError(
            f"{format_option('select', AUTO)} names no winner: every method scores 0 on {row_count} pool rows "
            f"({self._prompt_count:,} prompts). One reply is {output!r:.300}, and its gold is {gold!r:.300}: "
            f"check the model, {format_option('grader')} ({self._config.task.grader.name}) and "
            f"{format_option('max_new_tokens')} ({self._config.max_new_tokens})."
        )

    def _score_variants(self, variants: Sequence[MethodVariant], start: int, stop: int) -> None:
        """Score `variants` on the held-out rows from `start` to `stop`, except those scored in an earlier phase."""
        unscored_variants = tuple(variant for variant in variants if len(self._scores[variant]) < stop)
        if not unscored_variants:
            return
        pipeline = self._get_pipeline(start // self._fold_size, unscored_variants)
        results = self._evaluate_rows(pipeline, self._shuffled_indices[start:stop])
        _validate_results(results, is_first_round=start == 0)
        if self._sample_result is None:
            self._sample_result = next(result for result in results if not result["error"])
        for variant_index, variant in enumerate(unscored_variants):
            self._scores[variant][start:] = [result["score"] for result in results if result["arm"] == variant_index]

    def _evaluate_rows(self, pipeline: MultiMethodPipeline, pool_indices: np.ndarray) -> list[Record]:
        """Return the results of `pipeline` for the pool rows at `pool_indices`, in order, and count the prompts."""
        queries = self._pool.fetch_examples(pool_indices)
        previous_searched_count = pipeline.searched_prompt_count
        pairs = [
            (record, query)
            for query, records in zip(queries, pipeline.select_examples(queries), strict=True)
            for record in records
        ]
        evaluator = SelectionEvaluator(pipeline.config, self._runtime, self._generator)
        finished_results = list(evaluator.evaluate_selections(pairs))
        self._prompt_count += pipeline.searched_prompt_count - previous_searched_count
        self._prompt_count += len({tuple(result["token_ids"]) for result in finished_results})
        return [record for record, _ in pairs]

    def _get_pipeline(self, fold: int, variants: tuple[MethodVariant, ...]) -> MultiMethodPipeline:
        """Return a pipeline for `variants` over the pool without the rows of `fold`."""
        if fold not in self._fold_cache:
            self._fold_cache = {fold: self._exclude_fold(fold)}
        if (fold, variants) not in self._pipeline_cache:
            self._pipeline_cache.clear()
            config = replace(self._config.replace_settings(likelihood=False), variants=list(variants), seed_count=None)
            self._pipeline_cache[fold, variants] = MultiMethodPipeline(config, self._runtime, self._fold_cache[fold])
        return self._pipeline_cache[fold, variants]

    def _exclude_fold(self, fold: int) -> PoolIndex:
        """Return the pool without the rows of `fold`, their copies and near-duplicates, which reveal their answers."""
        held_out_indices = self._shuffled_indices[fold * self._fold_size : (fold + 1) * self._fold_size]
        held_out_examples = self._pool.fetch_examples(held_out_indices)
        held_out_signatures = MinHashSignatures([example.retrieval_text for example in held_out_examples])
        duplicate_masks = []
        for chunk in self._pool.iter_chunks():
            signatures = MinHashSignatures([example.retrieval_text for example in chunk])
            duplicate_masks.append(signatures.mark_near_duplicates([held_out_signatures]))
        is_copy = CandidateMask(self._pool).mark_copies(held_out_examples)  # each row is a copy of itself
        keep_mask = ~(np.concatenate(duplicate_masks) | is_copy)
        if keep_mask.sum() < self._config.settings.shots:
            raise ShotcallerError(
                f"Nearly all inputs in {self._pool.name} are near-copies of each other, so none can be held out for "
                f"{format_option('select', AUTO)}: move the text that they share to {format_option('instruction')}, "
                "or set the task's `match`."
            )
        return self._pool_index.subset(keep_mask)


def _validate_results(results: list[Record], *, is_first_round: bool) -> None:
    """Raise if `results` cannot be used as scores."""
    option = format_option("select", AUTO)
    for result in results:
        if result["finish"] == UNAVAILABLE:  # counted as wrong, a transient failure could decide the winner
            raise ShotcallerError(f"{option} has to start again, since {result['error']}.")
    if is_first_round and all(result["error"] for result in results):
        raise ShotcallerError(f"{option} cannot score the pool's rows; in the first, {results[0]['error']}.")
