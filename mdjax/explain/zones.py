"""Where a map's positive evidence lies: inside the lesion, on its border or on the skin."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy import ndimage

BORDER_HALF_WIDTH = 0.15
"""As a fraction of the radius of a disk with the lesion's area."""


class ZoneFractions(NamedTuple):
    """Fractions that sum to 1."""

    inside: float
    border: float
    skin: float


def compute_positive_fraction(
    values: Float[np.ndarray, "height width"], zone: Bool[np.ndarray, "height width"]
) -> float:
    """Returns the fraction of the positive `values` that lies in `zone`, or NaN if none is positive.

    >>> compute_positive_fraction(np.array([[3, 1, -8, np.nan]]), np.array([[False, True, True, True]]))
    0.25
    """
    positive = np.fmax(values, 0)
    return float(positive[zone].sum() / total) if (total := positive.sum()) else np.nan


def compute_zone_fractions(
    values: Float[np.ndarray, "height width"], mask: Bool[np.ndarray, "height width"]
) -> ZoneFractions:
    """Returns the fractions of the positive `values`. The border is a band on both sides of the contour of `mask`."""
    half_width = max(BORDER_HALF_WIDTH * np.sqrt(mask.sum() / np.pi), 1)
    has_contour = mask.any() and not mask.all()
    distances = ndimage.distance_transform_edt(mask) + ndimage.distance_transform_edt(~mask)
    border = (distances <= half_width) & has_contour
    return ZoneFractions(
        *(compute_positive_fraction(values, zone) for zone in (mask & ~border, border, ~mask & ~border))
    )
