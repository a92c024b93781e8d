"""All metrics of a table of predictions, with their confidence intervals.

The table is a `predictions.csv`: one row per image, with `lesion`, `melanoma`, `melanoma_probability`, `decision`,
`flags` and `iou`. Without `melanoma`, only the masks are evaluated.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mdjax.evaluation import metrics
from mdjax.evaluation.bootstrap import (
    Interval,
    bootstrap_metrics,
    compute_mean_proportion_interval,
    compute_percentile_interval,
    compute_proportion_interval,
    merge_intervals,
)
from mdjax.evaluation.metrics import Labels, Metrics, Statistic, Values, Weights
from mdjax.evaluation.ood_detection import REJECTION_REASONS


def is_referred(table: pd.DataFrame) -> Labels:
    """Returns which images are referred. `cannot_assess` counts as referred."""
    return (table["decision"] != "melanoma_unlikely").to_numpy(bool)


def is_missed(table: pd.DataFrame) -> Labels:
    """Returns which images are melanomas that were not referred."""
    return table["melanoma"].to_numpy(bool) & ~is_referred(table)


def get_ranking_scores(table: pd.DataFrame) -> Values:
    """Returns the melanoma probabilities. NaN becomes 1, since such an image is referred at any threshold."""
    return np.nan_to_num(_get_probabilities(table), nan=1)


def summarize_predictions(table: pd.DataFrame, *, seed: int = 0) -> dict[str, Any]:
    """Returns the counts, the metrics, the rejection counts by reason (`declined`) and the 95% `intervals`."""
    values = compute_metrics(table)
    flags = table["flags"].astype(str).str.split().explode()
    rejection_counts = {
        reason: int(count) for reason, count in flags[flags.isin(REJECTION_REASONS)].value_counts().items()
    }
    return (
        count_examples(table)
        | values
        | {"declined": rejection_counts, "intervals": _compute_intervals(table, values, seed)}
    )


def count_examples(table: pd.DataFrame) -> dict[str, int]:
    """Returns the numbers of images, lesions, reference masks, melanomas and rejected images."""
    row_counts = {"images": len(table), "lesions": table["lesion"].nunique(), "masks": table["iou"].count()}
    if "melanoma" in table:
        melanoma = table["melanoma"].to_numpy(bool)
        row_counts["melanomas"], row_counts["melanoma_lesions"] = melanoma.sum(), table["lesion"][melanoma].nunique()
        row_counts["cannot_assess"] = (table["decision"] == "cannot_assess").sum()
    return {name: int(count) for name, count in row_counts.items()}


def compute_metrics(table: pd.DataFrame) -> dict[str, float | None]:
    """Returns the point estimates of `create_table_statistic`, and the count of `missed` melanoma images."""
    estimates = metrics.compute_point_estimates(create_table_statistic(table), len(table))
    return estimates | {"missed": int(is_missed(table).sum())} if "melanoma" in table else estimates


def create_table_statistic(table: pd.DataFrame) -> Statistic:
    """Returns all metrics of `table` as a function of per-image weights."""
    outcomes = _compute_binary_outcomes(table) | metrics.compute_mask_outcomes(table["iou"].to_numpy(float))
    if "melanoma" not in table:
        return metrics.create_mean_statistic(outcomes)
    melanoma, probabilities = table["melanoma"].to_numpy(bool), _get_probabilities(table)
    outcomes |= metrics.compute_probability_outcomes(melanoma, probabilities)
    compute_means = metrics.create_mean_statistic(outcomes)
    compute_ranking = metrics.create_ranking_statistic(melanoma, get_ranking_scores(table))
    compute_calibration = metrics.create_calibration_statistic(melanoma, probabilities)

    def statistic(weights: Weights) -> Metrics:
        values = compute_ranking(weights) | compute_means(weights) | compute_calibration(weights)
        return values | {"balanced_accuracy": (values["sensitivity"] + values["specificity"]) / 2}

    return statistic


def summarize_diagnoses(
    labels: np.ndarray, predictions: np.ndarray, lesions: np.ndarray, *, seed: int, classes: Sequence[str] = ()
) -> dict[str, Any]:
    """Returns `compute_diagnosis_metrics` with the intervals of both accuracies. `classes` sets the classes' order."""
    is_correct = 1.0 * (labels == predictions)
    replicates = bootstrap_metrics(metrics.create_mean_statistic({"accuracy": is_correct}), lesions, seed=seed)
    intervals = {
        "accuracy": compute_proportion_interval(replicates["accuracy"], is_correct, lesions),
        "balanced_accuracy": compute_balanced_accuracy_interval(labels, predictions, lesions, seed=seed),
    }
    classes = classes or np.unique(labels).tolist()
    return metrics.compute_diagnosis_metrics(labels, predictions, classes) | {"intervals": intervals}


def compute_balanced_accuracy_interval(
    labels: np.ndarray, predictions: np.ndarray, lesions: np.ndarray, *, seed: int
) -> Interval:
    """Returns the 95% interval of the mean recall over the classes in `labels`. Classes with few lesions widen it."""
    recalls = {name: np.where(labels == name, predictions == name, np.nan) for name in np.unique(labels)}
    return compute_mean_proportion_interval(
        bootstrap_metrics(metrics.create_mean_statistic(recalls), lesions, seed=seed), recalls, lesions
    )


def _compute_intervals(table: pd.DataFrame, values: dict[str, Any], seed: int) -> dict[str, Interval]:
    lesions, outcomes = table["lesion"].to_numpy(), _compute_binary_outcomes(table)
    replicates = bootstrap_metrics(create_table_statistic(table), lesions, seed=seed)
    intervals = {name: compute_percentile_interval(replicates[name]) for name in replicates}
    intervals |= {name: compute_proportion_interval(replicates[name], outcomes[name], lesions) for name in outcomes}
    if values.get("balanced_accuracy") is not None:
        recalls = {name: outcomes[name] for name in ("sensitivity", "specificity")}
        combined = compute_mean_proportion_interval(replicates, recalls, lesions)
        intervals["balanced_accuracy"] = merge_intervals(intervals["balanced_accuracy"], combined)
    return intervals


def _compute_binary_outcomes(table: pd.DataFrame) -> dict[str, Values]:
    """Returns the outcomes that are 0 or 1, whose means are proportions."""
    outcomes = {"empty_mask_rate": 1.0 * _has_empty_mask(table)}
    if "melanoma" in table:
        outcomes |= metrics.compute_decision_outcomes(table["melanoma"].to_numpy(bool), is_referred(table))
    return outcomes


def _get_probabilities(table: pd.DataFrame) -> Values:
    return table["melanoma_probability"].to_numpy(float)


def _has_empty_mask(table: pd.DataFrame) -> Labels:
    return table["flags"].astype(str).str.contains("empty_mask", na=False).to_numpy(bool)
