from functools import partial

import jax
import numpy as np
import pytest
from scipy.stats import spearmanr

from mdjax.errors import InputError
from mdjax.explain.faithfulness import (
    compute_curve_area,
    compute_deletion_curve,
    compute_insertion_curve,
    compute_rank_correlation,
)
from tests.support.small_network import BASELINE, IMAGE, predict

ATTRIBUTION = np.random.default_rng(0).normal(size=(12, 16)).astype(np.float32)
ATTRIBUTION[0, :5] = np.nan


@pytest.mark.parametrize(
    ("curve", "start", "end"), [(compute_deletion_curve, IMAGE, BASELINE), (compute_insertion_curve, BASELINE, IMAGE)]
)
def test_curve_replaces_highest_pixels_first_and_nan_last(curve, start, end):
    order = sorted(
        np.ndindex(12, 16), key=lambda pixel: np.inf if np.isnan(ATTRIBUTION[pixel]) else -ATTRIBUTION[pixel]
    )
    expected = []
    for replaced_count in range(0, 193, 32):
        image = start.copy()
        for pixel in order[:replaced_count]:
            image[pixel] = end[pixel]
        expected.append(jax.jit(predict)(image)[2])
    run = partial(curve, predict, target=2, baseline=BASELINE, steps=6, chunk_size=4)
    np.testing.assert_allclose(run(IMAGE, ATTRIBUTION), expected, atol=1e-6)
    np.testing.assert_allclose(jax.jit(run)(IMAGE, ATTRIBUTION), expected, atol=1e-6)


def test_curve_area_uses_trapezoidal_rule():
    assert compute_curve_area(np.array([1.0, 0.5, 0.5])) == pytest.approx(0.625)


def test_rank_correlation_matches_scipy_with_ties_and_nan():
    other = np.round(ATTRIBUTION + np.random.default_rng(1).normal(size=ATTRIBUTION.shape))
    other[0, :5], other[5, 3:9] = 1, np.nan
    expected = spearmanr(ATTRIBUTION.ravel(), other.ravel(), nan_policy="omit").statistic
    assert jax.jit(compute_rank_correlation)(ATTRIBUTION, other) == pytest.approx(expected, abs=1e-6)


@pytest.mark.usefixtures("disable_type_checks")
def test_faithfulness_metrics_reject_invalid_arguments():
    with pytest.raises(InputError, match="attribution"):
        compute_deletion_curve(predict, IMAGE, ATTRIBUTION.T, target=0)
    with pytest.raises(InputError, match="steps"):
        compute_insertion_curve(predict, IMAGE, ATTRIBUTION, target=0, steps=0)
