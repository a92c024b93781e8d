from functools import partial

import numpy as np
import pytest
from scipy import special, stats

import mdjax
from mdjax.evaluation.thresholds import compute_guarantee, compute_guaranteed_sensitivity, compute_min_lesion_count

TARGET = {"sensitivity": 0.9, "confidence": 0.95}


@pytest.mark.parametrize(("lesions", "rank"), [(5, 1), (29, 1), (45, 1), (46, 2), (60, 2), (61, 3), (100, 5)])
def test_threshold_rank_matches_tolerance_tables(lesions, rank):
    scores = np.random.default_rng(0).permutation(lesions) + 1
    assert mdjax.threshold_for_sensitivity(scores, sensitivity=0.9, confidence=0.95) == rank


def estimate_coverage(simulate, guarantee=0.9):
    """Returns the fraction of 2,000 simulated calibrations whose true sensitivity reaches `guarantee`."""
    rng = np.random.default_rng(0)
    return np.mean([simulate(rng, seed) >= guarantee for seed in range(2000)])


@pytest.mark.parametrize(("lesions", "rank"), [(10, 1), (29, 1), (61, 3), (200, 13)])
def test_guarantee_coverage_matches_beta_distribution(lesions, rank):
    def sensitivity(rng, seed):
        return 1 - compute_guarantee(rng.random(lesions), np.arange(lesions), seed=seed, **TARGET).threshold

    guarantee = compute_guaranteed_sensitivity(lesions, **TARGET)
    exact = stats.beta(rank, lesions + 1 - rank).cdf(1 - guarantee)
    assert exact >= 0.95 - 1e-9
    assert estimate_coverage(sensitivity, guarantee) == pytest.approx(exact, abs=0.015)


def test_guarantee_holds_for_correlated_images_only_if_grouped_by_lesion():
    def sensitivity(rng, seed, *, by_lesion):
        lesions = np.repeat(np.arange(61), rng.integers(1, 9, 61))
        probabilities = special.ndtr(0.96 * rng.normal(size=61)[lesions] + 0.28 * rng.normal(size=len(lesions)))
        ids = lesions if by_lesion else np.arange(len(lesions))
        return 1 - compute_guarantee(probabilities, ids, seed=seed, **TARGET).threshold

    assert 0.935 < estimate_coverage(partial(sensitivity, by_lesion=True)) < 0.97
    assert estimate_coverage(partial(sensitivity, by_lesion=False)) < 0.82


@pytest.mark.parametrize(
    "probability",
    [
        pytest.param(lambda z: special.expit((22 + 4 * z).astype(np.float32)), id="saturated at 1"),
        pytest.param(lambda z: special.expit((-85 + 4 * z).astype(np.float32)), id="saturated at 0"),
        pytest.param(lambda z: special.expit(z.round()).astype(np.float32), id="few values"),
        pytest.param(lambda z: np.where(z % 0.1 < 0.03, np.nan, special.expit(z)).astype(np.float32), id="no score"),
    ],
)
def test_guarantee_holds_with_ties_nan_and_rounding_differences(probability):
    new_scores = probability(special.ndtri((np.arange(2000) + 0.5) / 2000))
    rounded_probabilities = (new_scores * np.float32(1 - 1e-6)).astype(float)

    def sensitivity(rng, seed):
        threshold = compute_guarantee(probability(rng.normal(size=61)), np.arange(61), seed=seed, **TARGET).threshold
        return 1 - np.mean(rounded_probabilities < threshold)

    assert estimate_coverage(sensitivity) > 0.935


def test_guarantee_rejects_all_nan_scores():
    with pytest.raises(mdjax.InputError, match="NaN for every calibration melanoma"):
        compute_guarantee([np.nan, np.nan], ["a", "b"], seed=0, **TARGET)


@pytest.mark.parametrize(
    ("sensitivity", "confidence", "required_count"), [(0.9, 0.95, 29), (0.95, 0.95, 59), (0.99, 0.9, 230)]
)
def test_min_lesion_count_matches_wilks_sample_sizes(sensitivity, confidence, required_count):
    target = {"sensitivity": sensitivity, "confidence": confidence}
    assert compute_min_lesion_count(**target) == required_count
    assert (
        compute_guaranteed_sensitivity(required_count - 1, **target)
        < compute_guaranteed_sensitivity(required_count, **target)
        == sensitivity
    )


def test_guaranteed_sensitivity_drops_with_too_few_lesions():
    assert compute_guaranteed_sensitivity(29, sensitivity=0.9, confidence=0.95) == 0.9
    assert compute_guaranteed_sensitivity(10, sensitivity=0.9, confidence=0.95) == pytest.approx(
        stats.beta(10, 1).ppf(0.05)
    )


@pytest.mark.parametrize(("scores", "sensitivity"), [([], 0.9), ([0.1, np.nan], 0.9), ([0.1], 90)])
def test_threshold_rejects_invalid_input(scores, sensitivity):
    with pytest.raises(mdjax.InputError):
        mdjax.threshold_for_sensitivity(scores, sensitivity=sensitivity)
