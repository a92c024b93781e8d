"""Thresholds with a distribution-free sensitivity guarantee, from an order statistic of the calibration melanomas."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from mdjax.errors import InputError

ROUNDING_MARGIN = 1e-5
"""Trees and saturated sigmoids give many lesions one probability, whose last bits vary with the device and the batch.
A threshold exactly at that value could miss all of them, so it is lowered by this fraction."""


class Guarantee(NamedTuple):
    threshold: float
    calibration_lesions: int
    promised_sensitivity: float


def compute_guarantee(
    melanoma_probabilities: ArrayLike, lesions: ArrayLike, *, seed: int, sensitivity: float, confidence: float
) -> Guarantee:
    """Returns the threshold and its sensitivity guarantee, from one random image of each calibration melanoma.

    Ties and `cannot_assess` only increase sensitivity. An image with an empty mask counts with its probability, and
    one whose probability is NaN counts as 1, since it is referred at any threshold.
    """
    probabilities = np.asarray(melanoma_probabilities, float)[_sample_one_per_lesion(lesions, seed=seed)]
    if np.isnan(probabilities).all():
        raise InputError("Cannot set a threshold: the model's probability is NaN for every calibration melanoma.")
    target = {"sensitivity": sensitivity, "confidence": confidence}
    threshold = threshold_for_sensitivity(np.nan_to_num(probabilities, nan=1), **target)
    return Guarantee(
        threshold * (1 - ROUNDING_MARGIN),
        len(probabilities),
        compute_guaranteed_sensitivity(len(probabilities), **target),
    )


def threshold_for_sensitivity(
    melanoma_scores: ArrayLike, *, sensitivity: float = 0.9, confidence: float = 0.95
) -> float:
    """Returns the highest threshold that reaches `sensitivity` on new melanomas with probability `confidence`.

    Refer if score >= threshold. Pass one score per melanoma lesion, from lesions that nothing was fitted on. With too
    few lesions the result is the lowest score, and `compute_guaranteed_sensitivity` gives its weaker guarantee.

    >>> threshold_for_sensitivity(range(100))
    4.0
    >>> threshold_for_sensitivity(range(100), sensitivity=0.95)
    1.0
    """
    scores = np.asarray(melanoma_scores, float)
    if scores.ndim != 1 or not scores.size or not np.isfinite(scores).all():
        raise InputError(
            "melanoma_scores must be a non-empty 1-D array of finite values; "
            f"got shape {scores.shape} with {np.sum(~np.isfinite(scores))} non-finite values."
        )
    return float(np.sort(scores)[max(_compute_rank(scores.size, sensitivity, confidence), 1) - 1])


def compute_guaranteed_sensitivity(lesion_count: int, *, sensitivity: float, confidence: float) -> float:
    """Returns `sensitivity`, or the lower value that the minimum of too few scores guarantees at `confidence`."""
    return (
        sensitivity if _compute_rank(lesion_count, sensitivity, confidence) else (1 - confidence) ** (1 / lesion_count)
    )


def compute_min_lesion_count(*, sensitivity: float, confidence: float) -> int:
    """Returns the minimum number of melanoma lesions that guarantees `sensitivity` at `confidence`."""
    return math.ceil(math.log(1 - confidence) / math.log(sensitivity))


def _sample_one_per_lesion(lesions: ArrayLike, *, seed: int) -> np.ndarray:
    """Returns the index of one random image per lesion, since images of one lesion are correlated."""
    order = np.random.default_rng(seed).permutation(np.size(lesions))
    return order[np.unique(np.asarray(lesions)[order], return_index=True)[1]]


def _compute_rank(count: int, sensitivity: float, confidence: float) -> int:
    """Returns the largest k with P(Binomial(count, 1 - sensitivity) < k) <= 1 - confidence."""
    if not (0 < sensitivity < 1 and 0 < confidence < 1):
        raise InputError(f"sensitivity and confidence must lie between 0 and 1; got {sensitivity} and {confidence}.")
    return int(np.sum(special.bdtr(np.arange(count), count, 1 - sensitivity) <= 1 - confidence))
