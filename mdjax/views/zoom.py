"""Two crops whose scale does not depend on the image's resolution.

The paper's center view magnifies five times more on a 3,072 px image than on a 600 px one. These views first downsample
a larger image to HAM10000's pixel count, so that a lesion gives the same view at any resolution.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mdjax.views.clinical import VIEW_SHAPE, VIEW_SIZE, Box, ImageArray, Mask, Pair, View
from mdjax.views.geometry import Shape, convert_shape_to_array, resize

STANDARD_PIXEL_COUNT = 450 * 600
CROP_SIZE_IN_STDS = 4.8
"""An ellipse is four standard deviations wide, and the rest is a margin of skin."""
MIN_CROP_FRACTION = 0.3

Coverage = Float[Array | np.ndarray, "rows columns"]
"""The fraction of each pixel that is lesion."""


def crop(image: ImageArray, mask: Mask) -> View:
    """Returns a tight square around the lesion, as float32 [256, 256, 3] in 0..255.

    >>> mask = jnp.zeros((100, 100)).at[10:40, 50:80].set(1)
    >>> round(float(crop(jnp.dstack([mask] * 3), mask).mean()), 1)  # The lesion fills half of the view.
    0.5
    """
    return _crop_standard_image(image, mask, compute_crop_box)


def fixed_center(image: ImageArray, mask: Mask) -> View:
    """Returns a square of a fixed fraction of the image's area around the lesion's centroid: 256 px at 600x450.

    >>> mask = jnp.zeros((450, 600)).at[136:264, 236:364].set(1)
    >>> round(float(fixed_center(jnp.dstack([mask] * 3), mask).mean()), 2)
    0.25
    """
    return _crop_standard_image(image, mask, compute_fixed_center_box)


def get_standard_shape(shape: Shape) -> Shape:
    """Returns (height, width), scaled down to at most about `STANDARD_PIXEL_COUNT` pixels.

    >>> get_standard_shape((2304, 3072)), get_standard_shape((90, 120))
    ((450, 600), (90, 120))
    """
    sizes = convert_shape_to_array(shape)
    xp = sizes.__array_namespace__()
    sizes = (sizes * xp.sqrt(STANDARD_PIXEL_COUNT / sizes.prod()).clip(max=1)).round().clip(1).astype(int)
    return tuple(sizes.tolist() if xp is np else sizes)


def compute_crop_box(coverage: Coverage, shape: Shape) -> Box:
    """Returns the box of `crop` in an image of `shape`, in the array library of `coverage`."""
    xp, (centroid, stds) = coverage.__array_namespace__(), _compute_moments(coverage, shape)
    size = xp.maximum(CROP_SIZE_IN_STDS * stds.max(), MIN_CROP_FRACTION * convert_shape_to_array(shape).min())
    return _create_square_box(centroid, size, shape)


def compute_fixed_center_box(coverage: Coverage, shape: Shape) -> Box:
    """Returns the box of `fixed_center` in an image of `shape`, in the array library of `coverage`."""
    sizes = convert_shape_to_array(shape)
    size = VIEW_SIZE * sizes.__array_namespace__().sqrt(sizes.prod() / STANDARD_PIXEL_COUNT)
    return _create_square_box(_compute_moments(coverage, shape)[0], size, shape)


def _compute_moments(coverage: Coverage, shape: Shape) -> tuple[Pair, Pair]:
    """Returns the mean and standard deviation along each axis, in pixels. An empty mask is treated as a full one."""
    xp, moments = coverage.__array_namespace__(), []
    for axis, size in enumerate(shape):
        mass = xp.where(coverage.max() >= 0.5, coverage.sum(axis=1 - axis), 1)
        positions, weights = (xp.arange(len(mass)) + 0.5) * size / len(mass), mass / mass.sum()
        mean = (weights * positions).sum()
        moments.append([mean, xp.sqrt((weights * (positions - mean) ** 2).sum())])
    means, stds = xp.asarray(moments).T
    return means, stds


def _create_square_box(centroid: Pair, size: Float[ArrayLike, ""], shape: Shape) -> Box:
    """Returns a box that is clamped to the image and aligned to its pixels, as a subpixel offset would blur."""
    xp, limits = centroid.__array_namespace__(), convert_shape_to_array(shape)
    sizes = xp.clip(xp.round(xp.full(2, size)), 1, limits)
    return xp.stack([xp.clip(xp.round(centroid - sizes / 2), 0, limits - sizes) / limits, sizes / limits])


def _crop_standard_image(
    image: ImageArray, mask: Mask, compute_box: Callable[[Coverage, tuple[int, ...]], Box]
) -> View:
    shape = get_standard_shape(mask.shape)
    standard = jnp.clip(jax.image.resize(jnp.asarray(image, jnp.float32), (*shape, 3), "cubic"), 0, 255)
    corner, sizes = jax.lax.stop_gradient(compute_box(resize(mask, VIEW_SHAPE), shape)) * np.array([shape])
    scale = VIEW_SIZE / sizes
    return jax.image.scale_and_translate(standard, (*VIEW_SHAPE, 3), (0, 1), scale, -corner * scale, "linear")
