"""An evidence map with the measurements that tell it from noise."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from mdjax.explain.evidence import compute_log2_odds_ratio
from mdjax.explain.marginals import Marginals
from mdjax.explain.windows import sum_over_windows

MIN_EXACT_AGREEMENT = 0.7
"""The map then correlates with the exact one at about 0.8, as a pixel averages several windows."""
MIN_SPLIT_HALF_AGREEMENT = 0.74
"""By the Spearman-Brown formula, two maps of all the samples then correlate at 0.85."""
NEGLIGIBLE_BITS = 1e-4
"""Values that differ by less agree, though rounding makes their correlation arbitrary."""
_MIN_DISTINCT_VALUE_COUNT = 10

_sum_over_windows = jax.jit(sum_over_windows, static_argnums=(2, 3))


class Agreement(NamedTuple):
    """Pearson correlations. The fields are keys of `evidence.json`."""

    exact: float | None
    """Over the recomputed windows, between the exact evidence and its held-out estimate. None for an exact map."""
    split_half: float | None
    """Over the pixels, between the maps of the even and the odd samples. None if there is one sample."""

    @property
    def is_exact_low(self) -> bool:
        return self.exact is not None and self.exact < MIN_EXACT_AGREEMENT

    @property
    def is_split_half_low(self) -> bool:
        return self.split_half is not None and self.split_half < MIN_SPLIT_HALF_AGREEMENT

    @property
    def is_reliable(self) -> bool:
        return not (self.is_exact_low or self.is_split_half_low)


class CheckedEvidence(NamedTuple):
    """Mean bits per window, for all classes."""

    maps: Float[np.ndarray, "3 height width classes"]
    """Of all samples, the even ones and the odd ones. NaN outside the region."""
    spot_checks: Float[np.ndarray, "2 checks classes"]
    """The exact evidence of single samples, and its held-out estimate. Empty for an exact map."""

    @property
    def bits(self) -> Float[np.ndarray, "height width classes"]:
        return self.maps[0]

    def measure_agreement(self, target: int) -> Agreement:
        return Agreement(
            compute_agreement(*self.spot_checks[..., target]), compute_agreement(*self.maps[1:, ..., target])
        )


def compute_checked_evidence(
    marginals: Marginals,
    corners: Int[np.ndarray, "windows 2"],
    is_swept: Bool[np.ndarray, " windows"],
    shape: Sequence[int],
    *,
    window: int,
    num_train: int,
) -> CheckedEvidence:
    """Applies the paper's formula to `marginals`, which are those of `corners[is_swept]`. Other windows count as 0.

    Its arrays cover all `corners`, so that a new selection of them compiles nothing.
    """
    clean, swept_means, spot_checks = marginals
    means = np.tile(clean, (3, len(corners), 1))
    means[:, is_swept] = swept_means
    bits = np.asarray(compute_log2_odds_ratio(clean, means, num_train)).swapaxes(0, 1)
    total = np.asarray(_sum_over_windows(bits, corners, tuple(shape[:2]), window))
    visits = np.asarray(_sum_over_windows(np.ones(len(corners), np.float32), corners, tuple(shape[:2]), window))
    maps = np.moveaxis(total / visits[..., None, None], 2, 0)
    if np.isnan(swept_means[2]).all():
        maps[2] = np.nan
    if spot_checks is None:
        return CheckedEvidence(maps, np.zeros((2, 0, len(clean)), np.float32))
    return CheckedEvidence(maps, np.asarray(compute_log2_odds_ratio(clean, spot_checks, num_train)))


def compute_agreement(bits: np.ndarray, other_bits: np.ndarray) -> float | None:
    """Returns Pearson's correlation where neither is NaN: 1 if they are equal, and None if there is no such value.

    With few distinct values, as in a region inside one window, it is the uncentered concordance 2 a.b / (a.a + b.b).

    >>> compute_agreement(np.arange(20.0), -np.arange(20.0)), compute_agreement(np.full(20, 1.0), np.full(20, 2.0))
    (-1.0, 0.8)
    """
    is_evaluated = ~np.isnan(bits + other_bits)
    if not is_evaluated.any():
        return None
    bits, other_bits = bits[is_evaluated], other_bits[is_evaluated]
    if np.abs(bits - other_bits).max() < NEGLIGIBLE_BITS:
        return 1.0
    if min(len(np.unique(bits)), len(np.unique(other_bits))) < _MIN_DISTINCT_VALUE_COUNT:
        return round(float(2 * bits @ other_bits / (bits @ bits + other_bits @ other_bits)), 3)
    return round(float(np.corrcoef(bits, other_bits)[0, 1]), 3)
