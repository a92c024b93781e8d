import numpy as np
import pytest
from sklearn.metrics import roc_curve

from mdjax.experiments.roc_curves import RunScores, average_by_threshold


def sample_run(seed, count=60, shift=0.0):
    rng = np.random.default_rng(seed)
    melanoma = np.arange(count) % 3 == 0
    return RunScores(melanoma, rng.normal(1.5 * melanoma).round(1) + shift)


@pytest.mark.parametrize("seed", range(3))
def test_mean_curve_of_one_run_matches_sklearn(seed):
    curve = average_by_threshold([sample_run(seed)])
    expected = roc_curve(*sample_run(seed), drop_intermediate=False)
    np.testing.assert_allclose([curve.false_positive_rate, curve.sensitivity, curve.threshold], expected, atol=1e-12)


def test_mean_curve_weights_runs_equally():
    runs = [sample_run(seed, count=30 * (seed + 1)) for seed in range(4)]
    for threshold, *actual in zip(*average_by_threshold(runs), strict=True):
        false_rates = [np.mean(run.scores[~run.melanoma] >= threshold) for run in runs]
        true_rates = [np.mean(run.scores[run.melanoma] >= threshold) for run in runs]
        assert actual == pytest.approx(
            [np.mean(false_rates), np.mean(true_rates), np.std(false_rates), np.std(true_rates)]
        )


def test_mean_curve_degrades_with_different_score_scales():
    melanoma = np.array([False, True])
    curve = average_by_threshold([RunScores(melanoma, np.array([0, 1])), RunScores(melanoma, np.array([2, 3]))])
    assert curve.balanced_accuracy.max() == 0.75
    assert curve.false_positive_rate[curve.find_sensitivity_index(0.9)] == 0.5


@pytest.mark.parametrize("count", range(1, 26))
def test_sensitivity_index_tolerates_rounding_of_mean(count):
    curve = average_by_threshold([RunScores(np.arange(20) >= 10, np.arange(20.0))] * count)
    assert curve.threshold[curve.find_sensitivity_index(0.9)] == 11
