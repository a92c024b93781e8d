"""Image quality measures, which are low for an image that is unfit for diagnosis.

The functions compute in the array library of their input: NumPy, or JAX, also under `jit`.
"""

from typing import Any, NamedTuple

import numpy as np

from mdjax.data.image_sizes import is_degenerate_size
from mdjax.views.clinical import ImageArray
from mdjax.views.geometry import Shape, convert_shape_to_array
from mdjax.views.zoom import Coverage

MIN_LESION_FRACTION = 0.002
"""A mask that covers less of the image is noise, and has a `lesion_contrast` of 0."""


class Quality(NamedTuple):
    """Scalars in gray levels, except for `side`. The names are those of the OOD detector's checks and of the store."""

    brightness: Any
    contrast: Any
    sharpness: Any
    lesion_contrast: Any
    """The distance between the mean colors inside and outside the mask. NaN for an empty or a full mask."""
    side: Any
    """The image's shorter side, in pixels, or -1 for a degenerate size, which is thus below any limit."""


def measure_quality(overview: ImageArray, coverage: Coverage, image_shape: Shape) -> Quality:
    """Returns the quality of an image of `image_shape`, from its 256x256 overview and lesion coverage."""
    xp, colors = overview.__array_namespace__(), overview[2::4, 2::4].reshape(-1, 3).astype(np.float32)
    sorted_gray = xp.sort(colors.sum(axis=1)) / 3
    percentile_1, percentile_90, percentile_99 = sorted_gray[(np.array([0.01, 0.9, 0.99]) * len(colors)).astype(int)]
    return Quality(
        brightness=percentile_90,
        contrast=percentile_99 - percentile_1,
        sharpness=_measure_sharpness(overview[..., 1]),
        lesion_contrast=_measure_lesion_contrast(colors, coverage),
        side=_measure_side(image_shape),
    )


def _measure_side(image_shape: Shape) -> Any:
    sizes = convert_shape_to_array(image_shape)
    return sizes.__array_namespace__().where(is_degenerate_size(*sizes), -1.0, sizes.min())


def _measure_lesion_contrast(colors: Any, coverage: Coverage) -> Any:
    xp, is_lesion = coverage.__array_namespace__(), coverage[2::4, 2::4].ravel() >= 0.5
    lesion_weights, skin_weights = (region / xp.maximum(region.sum(), 1) for region in (is_lesion, ~is_lesion))
    distance = xp.linalg.norm((lesion_weights - skin_weights) @ colors)
    contrast = xp.where(is_lesion.mean() < MIN_LESION_FRACTION, 0, distance)
    return xp.where(is_lesion.all() | (coverage.max() < 0.5), np.nan, contrast)


def _measure_sharpness(channel: Any) -> Any:
    """Returns the mean of the top 5% of the absolute Laplacian, as a sharp image may be mostly smooth skin."""
    xp, gray = channel.__array_namespace__(), channel.astype(np.int16)
    before, center, after = (slice(start, start + 252, 2) for start in (1, 2, 3))
    neighbor_sum = gray[before, center] + gray[after, center] + gray[center, before] + gray[center, after]
    laplacian = abs(4 * gray[center, center] - neighbor_sum).ravel()
    start = laplacian.size * 19 // 20
    return xp.partition(laplacian, start)[start:].mean()
