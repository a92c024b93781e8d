import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats
from sklearn.calibration import calibration_curve
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, precision_recall_fscore_support, roc_auc_score

from mdjax.evaluation.calibration import fit_platt, shift_prevalence
from mdjax.evaluation.metrics import (
    compute_diagnosis_metrics,
    compute_iou,
    compute_mask_metrics,
    compute_ranking_metrics,
)
from mdjax.evaluation.percentiles import compute_percentile, create_percentile_table
from mdjax.evaluation.summary import compute_balanced_accuracy_interval, compute_metrics
from mdjax.training.losses import compute_balancing_weights, compute_biased_cross_entropy


def test_platt_matches_logistic_regression_and_preserves_order():
    rng = np.random.default_rng(0)
    scores = rng.normal(0, 3, 5000)
    melanoma = rng.random(5000) < special.expit(0.5 * scores - 2)
    reference = LogisticRegression(alpha=1e-9).fit(scores[:, None], melanoma)
    np.testing.assert_allclose(fit_platt(scores, melanoma), [reference.coef_[0, 0], reference.intercept_[0]], rtol=0.02)
    assert fit_platt(-scores, melanoma)[0] > 0


def sample_binormal_scores(rng, count, prevalence):
    """Samples scores whose true log odds of melanoma are 2 * score + logit(prevalence)."""
    melanoma = rng.random(count) < prevalence
    return rng.normal(np.where(melanoma, 1.0, -1.0)), melanoma


def test_platt_corrects_class_weights_and_biased_loss():
    rng = np.random.default_rng(0)
    (train, labels), (validation, melanoma) = (
        sample_binormal_scores(rng, 5000, 0.1),
        sample_binormal_scores(rng, 50000, 0.1),
    )
    weights, loss = (
        compute_balancing_weights(labels),
        jax.vmap(partial(compute_biased_cross_entropy, bias=10, melanoma=1)),
    )

    @jax.jit
    @jax.value_and_grad
    def objective(coefficients):
        return (
            weights * loss((coefficients[0] * train + coefficients[1])[:, None] * np.arange(2)[None], 1 * labels)
        ).mean()

    coefficients = optimize.minimize(objective, [1.0, 0.0], jac=True).x
    grid = np.linspace(-2, 3, 21)
    ground_truth, raw = special.expit(2 * grid + special.logit(0.1)), np.polyval(coefficients, grid)
    assert np.abs(special.expit(raw) - ground_truth).max() > 0.7
    platt = fit_platt(np.polyval(coefficients, validation), melanoma)
    np.testing.assert_allclose(special.expit(np.polyval(platt, raw)), ground_truth, atol=0.02)


def test_shift_prevalence_recovers_true_log_odds():
    scores, melanoma = sample_binormal_scores(np.random.default_rng(0), 20000, 0.5)
    platt = shift_prevalence(fit_platt(scores, melanoma), before=melanoma.mean(), after=0.02)
    np.testing.assert_allclose(platt, [2, special.logit(0.02)], atol=0.06)


def test_percentiles_match_minority_oversampling():
    rng = np.random.default_rng(0)
    melanoma = np.arange(500) < 100
    scores, new_scores = rng.normal(melanoma * 2.0), np.array([-9, 0, 1, 2.5, 9])
    balanced = np.concatenate([scores[~melanoma], np.tile(scores[melanoma], 4)])
    expected = stats.percentileofscore(balanced, new_scores)
    np.testing.assert_allclose(
        compute_percentile(new_scores, create_percentile_table(scores, melanoma)), expected, atol=0.1
    )


def create_table(melanoma, probabilities=0.5, is_referred=True):
    decisions = np.where(np.broadcast_to(is_referred, len(melanoma)), "refer", "melanoma_unlikely")
    columns = {"melanoma": melanoma, "melanoma_probability": probabilities, "decision": decisions}
    return pd.DataFrame(columns).assign(iou=np.nan, flags="")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_ranking_metrics_reject_non_finite_scores(value):
    with pytest.raises(ValueError, match="1 non-finite values among 3"):
        compute_ranking_metrics(np.array([True, False, True]), np.array([0.9, 0.1, value]))


def test_metrics_match_worked_example():
    melanoma, scores = np.arange(14) < 10, np.array([9, 9, 9, 9, 9, 9, 9, 9, 5, 1, 6, 4, 3, 0.0])
    assert compute_ranking_metrics(melanoma, scores) == {
        "auc": pytest.approx(36 / 40),
        "auc_above_80_percent_sensitivity": pytest.approx(36 / 40),  # The curve starts at 80%.
        "false_positive_rate_at_10_percent_misses": 0.25,
    }
    expected = {
        "sensitivity": 0.9,
        "specificity": 0.5,
        "balanced_accuracy": 0.7,
        "positive_predictive_value": 9 / 11,
        "negative_predictive_value": 2 / 3,
        "missed": 1,
    }
    actual = compute_metrics(create_table(melanoma, is_referred=scores >= 4))
    assert {name: actual[name] for name in expected} == pytest.approx(expected)
    assert compute_metrics(create_table(melanoma, is_referred=scores >= 0))["negative_predictive_value"] is None
    assert compute_ranking_metrics(melanoma[:10], scores[:10])["auc"] is None
    iou = compute_iou(np.array([[1, 1, 1, 0]], bool), np.array([[0, 1, 1, 1]], bool))
    assert compute_mask_metrics(np.array([iou, np.nan])) == {
        "iou": 0.5,
        "dice": pytest.approx(2 / 3),
        "thresholded_jaccard": 0,
    }
    assert compute_mask_metrics(np.array([0.649, 0.65, 0.85]))["thresholded_jaccard"] == pytest.approx(0.5)


def test_balanced_accuracy_omits_absent_classes():
    ground_truth, predicted = np.random.default_rng(0).choice(["MEL", "NV", "DF"], (2, 50))
    result = compute_diagnosis_metrics(ground_truth, predicted, ["MEL", "NV", "BCC", "DF"])
    assert result["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(ground_truth, predicted))


def test_class_metrics_match_sklearn():
    rng, classes = np.random.default_rng(0), ["MEL", "NV", "DF"]
    labels, predictions = rng.choice(classes, 50), rng.choice(["MEL", "NV", "BCC"], 50)
    result = compute_diagnosis_metrics(labels, predictions, [*classes, "BCC"])
    expected = precision_recall_fscore_support(labels, predictions, labels=classes, average=None, zero_division=0)
    np.testing.assert_allclose(pd.DataFrame(result["classes"]).loc[["precision", "recall", "f1", "images"]], expected)
    assert list(result["classes"]) == classes and result["accuracy"] == np.mean(labels == predictions)


@pytest.mark.parametrize("images_per_lesion", [1, 3])
def test_mean_recall_interval_is_binomial_regardless_of_images_per_lesion(images_per_lesion):
    sizes, recalls = np.array([100, 400]), np.array([0.7, 0.9])
    ground_truth, predicted = np.repeat(["MEL", "NV"], sizes), np.repeat(["MEL", "NV", "MEL"], [70, 390, 40])
    interval = compute_balanced_accuracy_interval(
        *(np.repeat(array, images_per_lesion) for array in (ground_truth, predicted, np.arange(500))), seed=0
    )
    error = np.sqrt(np.sum(recalls * (1 - recalls) / sizes)) / 2
    np.testing.assert_allclose(interval, stats.norm.interval(0.95, recalls.mean(), error), atol=0.006)


@pytest.mark.parametrize("seed", range(5))
def test_partial_auc_matches_numerical_integration(seed):
    scores, melanoma = sample_binormal_scores(np.random.default_rng(seed), 150, 0.3)
    scores = scores.round(seed % 3)  # Ties form diagonal segments.
    # Jittering the ties approximates the diagonal segments, so a plain Riemann sum gives the area.
    jittered_scores = (scores[:, None] + np.linspace(0, 1e-3, 400)).ravel()
    positives, negatives = np.sort(jittered_scores[melanoma.repeat(400)]), jittered_scores[~melanoma.repeat(400)]
    sensitivities = 1 - np.searchsorted(positives, negatives) / len(positives)
    actual = compute_ranking_metrics(melanoma, scores)
    assert actual["auc"] == pytest.approx(roc_auc_score(melanoma, scores))
    expected = np.mean(sensitivities * (sensitivities >= 0.8 - 1e-9))
    assert actual["auc_above_80_percent_sensitivity"] == pytest.approx(expected, abs=1e-3)


def test_calibration_metrics_match_definitions_and_ignore_nan():
    rng = np.random.default_rng(0)
    probabilities = rng.random(400)
    melanoma = rng.random(400) < probabilities**2
    melanoma_fractions, means = calibration_curve(melanoma, probabilities, n_bins=10, strategy="uniform")
    expected = {
        "brier_score": np.mean((probabilities - melanoma) ** 2),
        "log_loss": -stats.bernoulli.logpmf(melanoma, probabilities).mean(),
        "expected_calibration_error": np.average(
            np.abs(melanoma_fractions - means), weights=np.histogram(probabilities, 10, (0, 1))[0]
        ),
    }
    actual = compute_metrics(create_table(np.append(melanoma, True), np.append(probabilities, np.nan)))
    assert {name: actual[name] for name in expected} == pytest.approx(expected)


@pytest.mark.slow
def test_metrics_import_neither_sklearn_nor_scipy_stats():
    script = (
        "import sys, mdjax.evaluation.challenges, mdjax.evaluation.metrics, mdjax.evaluation.thresholds\n"
        "assert not {'sklearn', 'scipy.stats', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
