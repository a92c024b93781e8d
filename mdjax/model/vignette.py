"""Detects the black vignette of a dermoscope, or the black frame of a slide.

The functions compute in the array library of their input: NumPy, which compiles nothing, or JAX, also under `jit`.
"""

import operator
from functools import reduce
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Float

from mdjax.views.clinical import ImageArray

BinaryMask = Bool[Array | np.ndarray, "height width"]
Probabilities = Float[Array | np.ndarray, "height width"]

BLACK_THRESHOLD = 50
"""All channels of a vignette are below this value."""
_RADIUS_TOLERANCE = 0.06
_FLIPS = [np.s_[:, :], np.s_[::-1, :], np.s_[:, ::-1], np.s_[::-1, ::-1]]


def detect_vignette(image: ImageArray) -> BinaryMask:
    """Returns the mask of the vignette in a downsampled image in 0..255.

    Darkness alone is no evidence, as a melanoma can be black and extend past the image's edge. A vignette grows from
    the corners, and either has an elliptical boundary or is the same in three corners. A lesion that touches it
    violates both conditions.

    >>> image = np.pad(np.full((16, 16, 3), 200), [(2, 2), (2, 2), (0, 0)])
    >>> int(detect_vignette(image).sum()) == 20 * 20 - 16 * 16
    True
    """
    xp, (height, width) = image.__array_namespace__(), image.shape[:2]
    is_black = xp.maximum(xp.maximum(image[..., 0], image[..., 1]), image[..., 2]) < BLACK_THRESHOLD
    # Some cameras leave a bright line along an edge.
    margin = min(height, width) // 50
    interior = is_black[margin : height - margin, margin : width - margin]
    has_black_corners = sum(interior[flip][0, 0].astype(int) for flip in _FLIPS) >= 2
    if xp is np and not has_black_corners:
        return np.zeros_like(is_black)
    is_passable = is_black | xp.pad(interior, margin, mode="edge")
    corners = reduce(operator.or_, (_grow_from_top_left(is_passable[flip])[flip] for flip in _FLIPS))
    # A black region that reaches the center is a lesion, whose boundary with any vignette is unknown.
    reaches_center = corners[tuple(slice(3 * size // 8, 5 * size // 8 + 1) for size in (height, width))].any()
    symmetric_corners = sum(corners[flip].astype(np.uint8) for flip in _FLIPS) >= 3
    vignette = xp.where(_has_elliptical_boundary(corners), corners, symmetric_corners)
    return vignette & is_black & has_black_corners & ~reaches_center


def remove_vignette(image: ImageArray, probabilities: Probabilities, margin: int) -> Probabilities:
    """Returns `probabilities` with 0 in the vignette of `image`, and within `margin` pixels of its gray boundary."""
    xp, vignette = image.__array_namespace__(), detect_vignette(image)
    if xp is np and not vignette.any():
        return probabilities
    padded, (height, width), offsets = xp.pad(vignette, margin), vignette.shape, range(2 * margin + 1)
    dilated = reduce(operator.or_, (padded[offset : offset + height] for offset in offsets))
    dilated = reduce(operator.or_, (dilated[:, offset : offset + width] for offset in offsets))
    return xp.where(dilated, 0, probabilities)


def _grow_from_top_left(mask: BinaryMask) -> BinaryMask:
    """Returns the pixels whose whole rectangle from the top left corner lies in `mask`."""
    xp, width = mask.__array_namespace__(), mask.shape[1]
    run_lengths = xp.where(mask.all(axis=1), width, mask.argmin(axis=1))
    return xp.arange(width)[None] < xp.minimum.accumulate(run_lengths)[:, None]


def _has_elliptical_boundary(mask: BinaryMask) -> Any:
    """Returns whether the boundary is an axis-aligned ellipse around the center, as a circle is after resizing."""
    xp, (height, width) = mask.__array_namespace__(), mask.shape
    is_boundary = (mask[1:, 1:] != mask[:-1, 1:]) | (mask[1:, 1:] != mask[1:, :-1])
    # The boundary of a region that grows from one corner is monotonic, so it has at most height + width pixels.
    rows, columns = np.nonzero(is_boundary) if xp is np else xp.nonzero(is_boundary, size=4 * (height + width))
    point_count = is_boundary.sum()
    y, x = 2 * (rows + 1) / height - 1, 2 * (columns + 1) / width - 1
    # (1 - ellipticity) y² + (1 + ellipticity) x² = a y + b x + radius², with a row of zeros for each padding point.
    equations = xp.stack([y**2 - x**2, y, x, xp.ones_like(x), y**2 + x**2], axis=1)
    equations *= (xp.arange(len(rows)) < point_count)[:, None]
    features, targets = equations[:, :4], equations[:, 4]
    # A short arc fits many ellipses, so a ridge penalty prefers a circle.
    penalty = np.eye(4, 5) * [1e-3, 0, 0, 0, 0] * point_count
    coefficients = _solve_normal_equations(features.T @ equations + penalty)
    ellipticity, squared_radius = coefficients[0], coefficients[3]
    # A straight edge fits too, but only as a very flat or very large ellipse.
    is_plausible = (point_count >= 8) & (abs(ellipticity) < 0.7) & (squared_radius > 0) & (squared_radius < 2)
    max_residual = abs(features @ coefficients - targets).max(initial=0)
    return is_plausible & (max_residual < 2 * _RADIUS_TOLERANCE * squared_radius)


def _solve_normal_equations(augmented: Float[Any, "size size+1"]) -> Float[Any, " size"]:
    """Gauss-Jordan elimination. Unlike `linalg.solve`, it accepts a singular matrix and exports without LAPACK."""
    xp, size = augmented.__array_namespace__(), len(augmented)
    for index in range(size):
        pivot_row = augmented[index, None] / xp.maximum(augmented[index, index], 1e-6)
        is_pivot_row = np.arange(size)[:, None] == index
        augmented = xp.where(is_pivot_row, pivot_row, augmented - augmented[:, index, None] * pivot_row)
    return augmented[:, -1]
