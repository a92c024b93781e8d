"""ROC curves of several runs, averaged by threshold: the committee paper, section 4.5."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

Points = Float[np.ndarray, " points"]


class RunScores(NamedTuple):
    """One run's scores, on examples of both classes."""

    melanoma: Bool[np.ndarray, " n"]
    scores: Float[np.ndarray, " n"]


class MeanCurve(NamedTuple):
    """An ROC curve from (0, 0) to (1, 1). A score at or above the threshold is positive.

    The field names are the columns of `figure4.csv`. A spread is the population standard deviation over runs.
    """

    threshold: Points
    false_positive_rate: Points
    sensitivity: Points
    false_positive_spread: Points
    sensitivity_spread: Points

    @property
    def balanced_accuracy(self) -> Points:
        return (self.sensitivity + 1 - self.false_positive_rate) / 2

    def find_sensitivity_index(self, sensitivity: float) -> int:
        """Returns the index of the highest threshold whose mean sensitivity is at least `sensitivity`."""
        return int(np.argmax(self.sensitivity >= sensitivity - 1e-12))  # A mean of equal rates can round down.


def average_by_threshold(runs: Sequence[RunScores]) -> MeanCurve:
    """Returns the unweighted mean of the runs' rates at every distinct score.

    If the runs' scores have different scales, the mean curve lies below theirs, since ROC curves are concave.
    """
    thresholds = np.unique(np.concatenate([[np.inf], *(run.scores for run in runs)]))[::-1]

    def compute_positive_rates(scores: np.ndarray) -> Points:
        return 1 - np.searchsorted(np.sort(scores), thresholds) / len(scores)

    false_rates = np.stack([compute_positive_rates(run.scores[~run.melanoma]) for run in runs])
    true_rates = np.stack([compute_positive_rates(run.scores[run.melanoma]) for run in runs])
    return MeanCurve(
        thresholds, false_rates.mean(axis=0), true_rates.mean(axis=0), false_rates.std(axis=0), true_rates.std(axis=0)
    )
