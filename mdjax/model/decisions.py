"""The decision rule, in the array library of the scores: NumPy for `predict`, or JAX for an exported program."""

from typing import Any

import numpy as np

from mdjax.model.metadata import ModelMetadata, OtherCancerThreshold
from mdjax.model.pipeline import Scores

DECISIONS = ("melanoma_unlikely", "refer", "cannot_assess")
"""By decision code. Only 0 clears an image."""
OTHER_CANCER_FLAG = "other_cancer"
OTHER_CANCER_REASON = "It may be a basal or squamous cell carcinoma, or an actinic keratosis."


def compute_decision_codes(card: ModelMetadata, scores: Scores) -> Any:
    """Returns the index in `DECISIONS` of each image. `scores.is_assessable` must include the checks of the image."""
    xp = scores.probability.__array_namespace__()
    is_other_cancer = detect_other_cancer(scores.other_cancer_probability, card.other_cancers)
    is_cleared = (scores.probability < _round_up_to_float32(card.threshold)) & ~is_other_cancer
    return xp.where(scores.is_assessable, xp.where(is_cleared, 0, 1), 2)


def detect_other_cancer(probability: Any, other_cancers: OtherCancerThreshold | None) -> Any:
    """Returns whether each `probability` of another cancer reaches its threshold, if there is one."""
    return probability >= (other_cancers.threshold if other_cancers else np.inf)


def _round_up_to_float32(threshold: float) -> np.float32:
    """A float32 is below the result exactly if it is below `threshold`."""
    nearest = np.float32(threshold)
    return np.nextafter(nearest, np.float32(np.inf)) if float(nearest) < threshold else nearest
