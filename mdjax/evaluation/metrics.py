"""Classification and segmentation metrics, as functions of per-image weights.

A `Statistic` evaluates many weight vectors at once, which makes the bootstrap fast. The point estimate has weights of
1. Most metrics are the weighted mean of an outcome: one value per image, NaN where the image is excluded. An undefined
metric, such as the AUC without melanomas, is NaN in a statistic's result and None in a point estimate.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

CALIBRATION_BINS = 10
JACCARD_THRESHOLD = 0.65

Labels = Bool[np.ndarray, " n"]
Values = Float[np.ndarray, " n"]
Weights = Float[np.ndarray, "... n"]
Metrics = dict[str, Float[np.ndarray, "..."]]
Statistic = Callable[[Weights], Metrics]


def compute_point_estimates(statistic: Statistic, image_count: int) -> dict[str, float | None]:
    """Evaluates `statistic` with a weight of 1 for every image."""
    return _to_optional_floats(statistic(np.ones(image_count)))


def compute_ranking_metrics(melanoma: Labels, scores: Values) -> dict[str, float | None]:
    """Returns the AUC and the other metrics of `_compute_roc_metrics`, which are None unless both classes occur.

    >>> compute_ranking_metrics(np.array([False, False, True, True]), np.array([0.1, 0.6, 0.4, 0.9]))["auc"]
    0.75
    """
    melanoma, scores = np.asarray(melanoma, bool), np.asarray(scores, float)
    if melanoma.all() or not melanoma.any():
        return _to_optional_floats(_compute_roc_metrics(*np.full((2, 2), np.nan)))
    return compute_point_estimates(create_ranking_statistic(melanoma, scores), len(scores))


def compute_diagnosis_metrics(labels: np.ndarray, predictions: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """Returns the metrics of the evidence paper's Table II. Classes that do not occur in `labels` are omitted."""
    is_correct, class_metrics = np.asarray(labels == predictions), {}
    for name in classes:
        if label_count := int(np.sum(labels == name)):
            correct_count, predicted_count = int(np.sum(is_correct[labels == name])), int(np.sum(predictions == name))
            class_metrics[name] = {
                "precision": correct_count / max(predicted_count, 1),
                "recall": correct_count / label_count,
                "f1": 2 * correct_count / (label_count + predicted_count),
                "images": label_count,
            }
    recalls = [metrics["recall"] for metrics in class_metrics.values()]
    return {
        "accuracy": float(is_correct.mean()) if is_correct.size else None,
        "balanced_accuracy": float(np.mean(recalls)) if recalls else None,
        "classes": class_metrics,
    }


def compute_iou(first: Bool[np.ndarray, "height width"], second: Bool[np.ndarray, "height width"]) -> float:
    """Returns the intersection over union of two masks, or 1 if both are empty."""
    union = np.count_nonzero(first | second)
    return float(np.count_nonzero(first & second) / union) if union else 1.0


def compute_mask_metrics(ious: Values) -> dict[str, float | None]:
    """Returns the means of `compute_mask_outcomes`. The IoU of an image without a reference mask is NaN."""
    return compute_point_estimates(create_mean_statistic(compute_mask_outcomes(ious)), len(ious))


def compute_decision_outcomes(melanoma: Labels, is_referred: Labels) -> dict[str, Values]:
    """Returns, for each rate, whether the decision is correct. Predictive values hold at this data's prevalence."""
    denominators = {
        "sensitivity": melanoma,
        "specificity": ~melanoma,
        "positive_predictive_value": is_referred,
        "negative_predictive_value": ~is_referred,
    }
    return {name: np.where(is_included, melanoma == is_referred, np.nan) for name, is_included in denominators.items()}


def compute_probability_outcomes(melanoma: Labels, probabilities: Values) -> dict[str, Values]:
    """Returns each image's Brier score and log loss."""
    likelihoods = np.where(melanoma, probabilities, 1 - probabilities)
    return {"brier_score": (1 - likelihoods) ** 2, "log_loss": -np.log(likelihoods.clip(np.finfo(float).eps))}


def compute_mask_outcomes(ious: Values) -> dict[str, Values]:
    """Returns each image's IoU, Dice score, and ISIC's thresholded Jaccard index, which is 0 below an IoU of 0.65."""
    thresholded_ious = np.where(ious < JACCARD_THRESHOLD, 0, ious)
    return {"iou": ious, "dice": 2 * ious / (1 + ious), "thresholded_jaccard": thresholded_ious}


def create_mean_statistic(outcomes: Mapping[str, Values]) -> Statistic:
    """Returns the weighted mean of each outcome, ignoring NaN.

    >>> create_mean_statistic({"error": np.array([1, 0, np.nan])})(np.array([[1.0, 1, 1], [1, 3, 0]]))
    {'error': array([0.5 , 0.25])}
    """
    columns = np.stack(list(outcomes.values()), axis=-1)
    values, is_included = np.nan_to_num(columns), 1.0 * ~np.isnan(columns)
    return lambda weights: dict(zip(outcomes, _divide(weights @ values, weights @ is_included).T, strict=True))


def create_calibration_statistic(melanoma: Labels, probabilities: Values) -> Statistic:
    """Returns the expected calibration error over `CALIBRATION_BINS` bins of equal width, ignoring NaN."""
    bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], probabilities)
    residuals = np.eye(CALIBRATION_BINS)[bins] * np.nan_to_num(melanoma - probabilities)[:, None]
    has_score = 1.0 * ~np.isnan(probabilities)
    return lambda weights: {
        "expected_calibration_error": _divide(np.abs(weights @ residuals).sum(axis=-1), weights @ has_score)
    }


def create_ranking_statistic(melanoma: Labels, scores: Values) -> Statistic:
    """Returns the metrics of the weighted ROC curve. The scores are sorted once for all weight vectors."""
    if non_finite_count := np.sum(~np.isfinite(scores)):
        raise ValueError(f"scores must be finite; got {non_finite_count} non-finite values among {len(scores)}.")
    order = np.argsort(-scores, kind="stable")
    step_ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))  # Tied scores form one step of the curve.

    def compute_rates(weights: Weights, is_member: Labels) -> np.ndarray:
        cumulative = np.insert(weights[..., order[is_member]].cumsum(axis=-1), 0, 0, axis=-1)
        return _divide(cumulative[..., np.insert(is_member.cumsum()[step_ends], 0, 0)], cumulative[..., -1:])

    is_positive = melanoma[order]
    return lambda weights: _compute_roc_metrics(
        compute_rates(weights, ~is_positive), compute_rates(weights, is_positive)
    )


def _compute_roc_metrics(
    false_positive_rates: Float[np.ndarray, "... points"], true_positive_rates: Float[np.ndarray, "... points"]
) -> Metrics:
    """Returns the metrics of ROC curves that run from (0, 0) to (1, 1).

    The AUC above 80% sensitivity is ISIC 2019's: the whole area under the curve to the right of the point where it
    reaches 80%. The false positive rate at 10% misses is the committee paper's operating point. Its threshold is
    selected on the evaluated examples, so it carries no guarantee.
    """
    widths, starts, ends = np.diff(false_positive_rates), true_positive_rates[..., :-1], true_positive_rates[..., 1:]
    areas = widths * (starts + ends) / 2

    def take_at_sensitivity(sensitivity: float, *arrays: np.ndarray) -> list[np.ndarray]:
        step_index = np.argmax(ends >= sensitivity, axis=-1, keepdims=True)
        return [np.take_along_axis(array, step_index, axis=-1)[..., 0] for array in arrays]

    width, low, high = take_at_sensitivity(0.8, widths, starts, ends)
    crossing_area = width * (high - 0.8) / (high - low) * (high + 0.8) / 2
    auc, (rate,) = areas.sum(axis=-1), take_at_sensitivity(0.9, false_positive_rates[..., 1:])
    return {
        "auc": auc,
        "auc_above_80_percent_sensitivity": crossing_area + areas.sum(axis=-1, where=starts >= 0.8),
        "false_positive_rate_at_10_percent_misses": np.where(np.isnan(auc), np.nan, rate),
    }


def _divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divides without a warning for 0 / 0."""
    with np.errstate(invalid="ignore"):
        return numerator / denominator


def _to_optional_floats(metrics: Metrics) -> dict[str, float | None]:
    return {name: None if np.isnan(value) else float(value) for name, value in metrics.items()}
