"""95% intervals by cluster bootstrap. Images of one lesion are correlated, so they are resampled together."""

from collections.abc import Mapping

import numpy as np
import scipy
from jaxtyping import Float
from numpy.typing import ArrayLike

from mdjax.evaluation.metrics import Metrics, Statistic, Values

REPLICATE_COUNT = 1000
TAIL_PROBABILITY = 0.025
MIN_BOOTSTRAP_LESIONS = 10
_WEIGHTS_PER_CHUNK = 2**18  # Small enough for the CPU cache.

Interval = list[float] | None


def bootstrap_metrics(
    statistic: Statistic, lesions: ArrayLike, *, seed: int, replicate_count: int = REPLICATE_COUNT
) -> Metrics:
    """Returns each metric's bootstrap replicates. A replicate weights an image by how often its lesion was sampled."""
    lesion_ids, lesion_indices = np.unique(np.asarray(lesions), return_inverse=True)
    rng, lesion_count = np.random.default_rng(seed), len(lesion_ids)
    chunk_size = max(1, _WEIGHTS_PER_CHUNK // len(lesion_indices))

    def sample_weights(size: int) -> np.ndarray:
        samples = rng.integers(lesion_count, size=(size, lesion_count)) + lesion_count * np.arange(size)[:, None]
        return (
            np.bincount(samples.ravel(), minlength=samples.size).reshape(samples.shape).astype(float)[:, lesion_indices]
        )

    chunks = [
        statistic(sample_weights(min(chunk_size, replicate_count - start)))
        for start in range(0, replicate_count, chunk_size)
    ]
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def compute_percentile_interval(replicates: Float[np.ndarray, " replicates"]) -> Interval:
    """Returns the 95% interval, ignoring NaN. Constant replicates do not estimate the error, and give None."""
    replicates = replicates[~np.isnan(replicates)]
    if not replicates.size or np.ptp(replicates) < 1e-12:
        return None
    return np.quantile(replicates, [TAIL_PROBABILITY, 1 - TAIL_PROBABILITY]).tolist()


def compute_proportion_interval(
    replicates: Float[np.ndarray, " replicates"], outcomes: Values, lesions: ArrayLike
) -> Interval:
    """Returns the 95% interval for the mean of `outcomes`, which are 0, 1, or NaN for an excluded image.

    The bootstrap is too narrow if either outcome is rare: without a miss in the data, no replicate has one. If either
    outcome has fewer than `MIN_BOOTSTRAP_LESIONS` lesions, the interval is widened to include the Clopper-Pearson
    interval, with one trial per lesion.
    """
    lesions, is_included, interval = np.asarray(lesions), ~np.isnan(outcomes), compute_percentile_interval(replicates)
    if (
        not is_included.any()
        or min(len(set(lesions[outcomes == outcome])) for outcome in (0, 1)) >= MIN_BOOTSTRAP_LESIONS
    ):
        return interval
    return merge_intervals(
        interval, _compute_clopper_pearson(outcomes[is_included].mean(), len(set(lesions[is_included])))
    )


def compute_mean_proportion_interval(
    replicates: Metrics, outcomes: Mapping[str, Values], lesions: ArrayLike
) -> Interval:
    """Returns the 95% interval for the unweighted mean of proportions over disjoint groups, such as class recalls.

    The groups' errors add in quadrature. That is too narrow for groups of very few lesions, so the interval is then
    widened to include the Clopper-Pearson interval for the effective number of trials.
    """
    lesions, proportions = np.asarray(lesions), np.array([np.nanmean(values) for values in outcomes.values()])
    intervals = np.array(
        [
            compute_proportion_interval(replicates[name], values, lesions) or [np.nan] * 2
            for name, values in outcomes.items()
        ]
    )
    lower_error, upper_error = np.sqrt(np.nansum((intervals - proportions[:, None]) ** 2, axis=0)) / len(proportions)
    interval = [float(proportions.mean() - lower_error), float(proportions.mean() + upper_error)]
    lesion_counts = np.array([len(set(lesions[~np.isnan(values)])) for values in outcomes.values()])
    if lesion_counts.min() >= MIN_BOOTSTRAP_LESIONS:
        return interval
    effective_trials = len(proportions) ** 2 / np.sum(1 / lesion_counts)
    return merge_intervals(interval, _compute_clopper_pearson(proportions.mean(), effective_trials))


def _compute_clopper_pearson(proportion: float, trials: float) -> list[float]:
    successes = trials * proportion
    low = scipy.special.betaincinv(successes, trials - successes + 1, TAIL_PROBABILITY) if successes else 0
    high = (
        scipy.special.betaincinv(successes + 1, trials - successes, 1 - TAIL_PROBABILITY) if successes < trials else 1
    )
    return [float(low), float(high)]


def merge_intervals(*intervals: Interval) -> Interval:
    """Returns the smallest interval that contains all `intervals`."""
    bounds = [bound for interval in intervals for bound in interval or ()]
    return [min(bounds), max(bounds)] if bounds else None
