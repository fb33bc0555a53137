"""Computes the statistics of a comparison from its stored results."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import stdev
from typing import Any

import numpy as np

from shotcaller.config.variants import REGRESSION, MethodVariant
from shotcaller.evaluation.statistics import (
    apply_holm_correction,
    compute_paired_interval,
    compute_sign_flip_p_value,
    compute_wilson_interval,
)
from shotcaller.execution.manifest import RUN_FORMAT
from shotcaller.execution.store import StageStore
from shotcaller.iteration import group_indices_by_key
from shotcaller.jobs.reports.summary import OUTCOME_COLUMNS, Summary, classify_outcomes, get_first_error, summarize_job
from shotcaller.orders.criteria import BOUNDS

COST_COLUMNS = ("select_tokens", "select_microseconds", "prompt_tokens", "output_tokens")

type MethodSummary = dict[str, Any]
"""One entry of `methods` in summary.json."""


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The statistics of each method. A method is a variant with all of its seeds."""

    methods: list[MethodSummary]  # by descending mean score
    scores: np.ndarray  # [methods, queries], averaged over the seeds
    best_method: str | None  # None if every method scores 0 or is a bound
    first_error: str | None


@dataclass(frozen=True, kw_only=True)
class _VariantResults:
    """The stored results, by seeded variant."""

    scores: np.ndarray  # [variants, queries]
    likelihoods: np.ndarray | None  # [variants, queries], or None without `likelihood`
    totals: dict[str, np.ndarray]  # [variants], for `correct`, each cost and each outcome
    first_error: str | None


def compare_methods(results: StageStore) -> Comparison:
    """Return the statistics of the finished comparison `results`, with each method paired against the best."""
    variants = [MethodVariant.from_manifest(stored) for stored in results.manifest.variants]
    variant_results = _read_variant_results(results, len(variants))
    seed_groups = list(group_indices_by_key(variant.name for variant in variants).values())
    seed_groups.sort(key=lambda indices: -variant_results.scores[indices].mean(dtype=float))
    methods = [_summarize_method(variants[indices[0]], variant_results, indices) for indices in seed_groups]
    scores = _average_seeds(variant_results.scores, seed_groups)

    contender_indices = [
        index for index, method in enumerate(methods) if not method["bound"] and method["method"] != REGRESSION
    ]
    best_method = None
    if contender_indices:
        best_index = contender_indices[0]
        _add_paired_tests(methods, scores, best_index)
        if methods[best_index]["mean"]:
            best_method = methods[best_index]["method"]
    if variant_results.likelihoods is not None:
        likelihoods = _average_seeds(variant_results.likelihoods, seed_groups)
        _add_likelihoods([methods[index] for index in contender_indices], likelihoods[contender_indices])
    return Comparison(methods=methods, scores=scores, best_method=best_method, first_error=variant_results.first_error)


def summarize_comparison(results: StageStore, comparison: Comparison) -> Summary:
    """Return the summary of `results`, whose statistics are `comparison`."""
    return {
        "format": RUN_FORMAT,
        "queries": results.manifest.row_count,
        "failed": min(method["failed"] for method in comparison.methods),
        "first_error": comparison.first_error,
        "seeds": results.manifest.seed_count,
        "best": comparison.best_method,
        "methods": comparison.methods,
        **summarize_job(results),
    }


def _read_variant_results(results: StageStore, variant_count: int) -> _VariantResults:
    scores = np.zeros((variant_count, results.manifest.row_count), np.float32)
    columns = ["arm", "row", "correct", *OUTCOME_COLUMNS, *COST_COLUMNS]
    likelihoods = None
    if results.manifest.settings["likelihood"]:
        likelihoods = np.zeros_like(scores)
        columns.append("gold_likelihood")
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(variant_count))
    first_error = None
    for table in results.read_tables(columns):
        first_error = first_error or get_first_error(table)
        variant_indices = table["arm"].to_numpy()
        row_indices = table["row"].to_numpy()
        scores[variant_indices, row_indices] = table["score"].to_numpy()
        if likelihoods is not None:
            likelihoods[variant_indices, row_indices] = table["gold_likelihood"].to_numpy()
        summed_columns = {name: table[name].to_numpy() for name in ("correct", *COST_COLUMNS)}
        for name, values in (summed_columns | classify_outcomes(table)).items():
            totals[name] += np.bincount(variant_indices, weights=values, minlength=variant_count)
    return _VariantResults(scores=scores, likelihoods=likelihoods, totals=totals, first_error=first_error)


def _average_seeds(values: np.ndarray, seed_groups: list[list[int]]) -> np.ndarray:
    """Reduce `values` from [variants, queries] to [methods, queries]. `seed_groups` lists each method's variants."""
    return np.stack([values[indices].mean(axis=0, dtype=float) for indices in seed_groups])


def _summarize_method(variant: MethodVariant, results: _VariantResults, seed_indices: list[int]) -> MethodSummary:
    """Return the statistics of `variant`, whose seeds are the variants at `seed_indices` of `results`."""
    scores = results.scores[seed_indices]
    query_count = scores.shape[1]
    mean_score = float(scores.mean(dtype=float))
    seed_means = scores.mean(axis=1, dtype=float).tolist()
    totals = {name: values[seed_indices].tolist() for name, values in results.totals.items()}
    return {
        "method": variant.name,
        **variant.choice,
        **({} if variant.shots is None else {"shots": variant.shots}),
        "bound": variant.criterion in BOUNDS,
        "mean": mean_score,
        "exact_match": sum(totals["correct"]) / scores.size,
        "by_seed": seed_means,
        "deviation": stdev(seed_means) if len(seed_means) > 1 else None,
        "interval": compute_wilson_interval(mean_score * query_count, query_count),
        "difference": None,
        "difference_interval": None,
        "p": None,
        **{outcome: int(max(totals[outcome])) for outcome in ("failed", "unanswered", "refused")},
        "cost": {name: sum(totals[name]) / scores.size for name in COST_COLUMNS},
    }


def _add_paired_tests(methods: list[MethodSummary], scores: np.ndarray, best_index: int) -> None:
    """Add to each of `methods` that is not a bound its paired difference from the one at `best_index`."""
    indices = [index for index, method in enumerate(methods) if index != best_index and not method["bound"]]
    differences = scores[indices] - scores[best_index]
    p_values = apply_holm_correction([compute_sign_flip_p_value(row) for row in differences])
    for index, method_differences, p_value in zip(indices, differences, p_values, strict=True):
        methods[index]["difference"] = float(method_differences.mean())
        methods[index]["difference_interval"] = compute_paired_interval(method_differences)
        methods[index]["p"] = p_value


def _add_likelihoods(methods: list[MethodSummary], likelihoods: np.ndarray) -> None:
    """Add to `methods` their mean gold likelihood, and its paired difference from the highest.

    Only the queries for which every row of `likelihoods` has a value are counted.
    """
    likelihoods = likelihoods[:, np.isfinite(likelihoods).all(axis=0)]
    if not likelihoods.size:
        return
    best_likelihoods = likelihoods[likelihoods.mean(axis=1).argmax()]
    for method, method_likelihoods in zip(methods, likelihoods, strict=True):
        differences = method_likelihoods - best_likelihoods
        interval = compute_paired_interval(differences, pseudo_count=0) if differences.any() else None
        method["gold_likelihood"] = float(method_likelihoods.mean())
        method["gold_likelihood_difference_interval"] = interval
