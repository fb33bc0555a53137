"""Confidence intervals and paired tests, over queries whose scores lie between 0 and 1."""

import math
from collections.abc import Sequence

import numpy as np

Z_95 = 1.959964  # the normal quantile of a two-sided 95% interval
RESAMPLE_COUNT = 20_000


def compute_wilson_interval(correct_count: float, total_count: int) -> tuple[float, float]:
    """Return Wilson's 95% interval for `correct_count` successes in `total_count` trials.

    Unlike the normal interval, it is not empty at 0% or 100%. For fractional scores it is conservative.
    """
    wrong_count = max(0, total_count - correct_count)
    center = (correct_count + Z_95**2 / 2) / (total_count + Z_95**2)
    half_width = Z_95 * math.sqrt(correct_count * wrong_count / total_count + Z_95**2 / 4) / (total_count + Z_95**2)
    lower = center - half_width if correct_count else 0.0
    upper = center + half_width if correct_count < total_count else 1.0
    return lower, upper


def compute_standard_error(differences: np.ndarray, pseudo_count: int = 1) -> float:
    """Return the standard error of the mean of `differences`.

    `pseudo_count` unobserved wins or losses are added to the variance, so that a few ties do not give an error of 0.
    """
    return math.sqrt(differences.var() * len(differences) + pseudo_count) / len(differences)


def compute_paired_interval(differences: np.ndarray, pseudo_count: int = 1) -> tuple[float, float]:
    """Return the 95% interval of the mean of `differences`. See `compute_standard_error` for `pseudo_count`."""
    mean = float(differences.mean())
    half_width = Z_95 * compute_standard_error(differences, pseudo_count)
    return mean - half_width, mean + half_width


def compute_sign_flip_p_value(differences: np.ndarray) -> float:
    """Return the two-sided p-value of the mean of `differences`, by a sign-flip permutation test.

    For scores of 0 and 1, this is McNemar's exact test.
    """
    hundredths = np.rint(100 * differences).astype(np.int64)
    # Differences of equal magnitude are flipped together, by drawing how many of them are positive.
    magnitudes, counts = np.unique(np.abs(hundredths), return_counts=True)
    positive_counts = np.random.default_rng(0).binomial(counts, 0.5, (RESAMPLE_COUNT, len(counts)))
    resampled_sums = (2 * positive_counts - counts) @ magnitudes
    extreme_count = int((np.abs(resampled_sums) >= abs(hundredths.sum())).sum())
    return (1 + extreme_count) / (1 + RESAMPLE_COUNT)


def apply_holm_correction(p_values: Sequence[float]) -> list[float]:
    """Return `p_values`, in the same order, adjusted for multiple testing by Holm's step-down method."""
    order = np.argsort(p_values)
    multipliers = np.arange(len(order), 0, -1)
    adjusted = np.maximum.accumulate(np.array(p_values)[order] * multipliers).clip(max=1)
    return adjusted[order.argsort()].tolist()
