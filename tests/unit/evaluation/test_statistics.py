"""The intervals and tests of a comparison."""

import numpy as np
import pytest
from scipy.stats import binomtest

from shotcaller.evaluation.statistics import (
    apply_holm_correction,
    compute_paired_interval,
    compute_sign_flip_p_value,
    compute_wilson_interval,
)


@pytest.mark.parametrize(("win_count", "loss_count"), [(9, 2), (30, 24), (0, 0), (1, 6)])
def test_sign_flip_test_equals_mcnemars_exact_test(win_count, loss_count):
    discordant_count = win_count + loss_count
    expected = binomtest(win_count, discordant_count).pvalue if discordant_count else 1
    differences = np.array([1] * win_count + [-1] * loss_count + [0] * 50)
    assert compute_sign_flip_p_value(differences) == pytest.approx(expected, abs=0.01)


def test_holm_correction_steps_down():
    assert apply_holm_correction([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_wilson_interval_matches_reference_values():
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert compute_wilson_interval(20, 20)[1] == 1


def test_paired_interval_has_its_nominal_coverage():
    samples = np.random.default_rng(0).choice([1, 0, -1], (2000, 60), p=[0.12, 0.84, 0.04])
    true_mean = 0.08
    intervals = [compute_paired_interval(differences) for differences in samples]
    coverage = np.mean([lower <= true_mean <= upper for lower, upper in intervals])
    assert 0.94 < coverage < 0.99
