"""Resampling, and the geometry of a mask. Points are (row, column), with pixel centers at integer coordinates."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Shaped

Points = Sequence[Float[Array, "..."]]
"""Row and column coordinates, as separate arrays so that XLA fuses them into their consumers."""
Shape = tuple[Any, ...]
"""Integers, or in an export for images of any size, symbolic dimensions or traced integers."""


def is_symbolic_shape(shape: Shape) -> bool:
    """Returns whether a size in `shape` is known only at run time."""
    return not all(isinstance(size, int | np.integer) for size in shape)


def convert_shape_to_array(shape: Shape) -> Int[Array | np.ndarray, " axes"]:
    """Returns `shape` as a NumPy array, or as a traced one if it is symbolic."""
    return jnp.array([jnp.asarray(size, int) for size in shape]) if is_symbolic_shape(shape) else np.array(shape)


def resize(
    image: Shaped[Array | np.ndarray, "height width *channels"], shape: tuple[int, ...]
) -> Float[Array, "rows columns *channels"]:
    """Resizes the first two axes to `shape`, with the antialiased filter of Pillow's `BILINEAR`."""
    return jax.image.resize(jnp.asarray(image, jnp.float32), (*shape, *image.shape[2:]), "linear")


def create_pixel_grid(shape: tuple[int, ...]) -> Points:
    """Returns the coordinates of every pixel, as two arrays of `shape[:2]`."""
    return tuple(lax.broadcasted_iota(jnp.float32, shape[:2], axis) for axis in (0, 1))


def transform_points(points: Points, matrix: Float[Array, "2 2"], origin: Float[Array, "2"]) -> Points:
    """Applies `matrix` about `origin`. It is elementwise, as an accelerator's matmul errs by a fraction of a pixel."""
    rows, columns = points[0] - origin[0], points[1] - origin[1]
    return [matrix[axis, 0] * rows + matrix[axis, 1] * columns + origin[axis] for axis in (0, 1)]


def sample_bilinear(image: Float[Array, "height width channels"], points: Points) -> Float[Array, "... channels"]:
    """Interpolates `image` at `points`, which are clamped to its edges."""
    height, width, channel_count = image.shape
    rows, columns = jnp.clip(points[0], 0, height - 1), jnp.clip(points[1], 0, width - 1)
    top, left = jnp.minimum(rows.astype(int), height - 2), jnp.minimum(columns.astype(int), width - 2)
    row_weight, column_weight = (rows - top)[..., None], (columns - left)[..., None]
    pixels = image.reshape(-1, channel_count)

    def interpolate_row(row: Array) -> Array:
        first, second = (pixels.at[row * width + left + offset].get(mode="promise_in_bounds") for offset in (0, 1))
        return first + column_weight * (second - first)

    upper = interpolate_row(top)
    return upper + row_weight * (interpolate_row(top + 1) - upper)


def compute_centroid(mask: Shaped[Array | np.ndarray, "height width"]) -> Float[Array | np.ndarray, "2"]:
    """Returns the center of mass, or the image's center for an empty mask. A NumPy mask compiles nothing."""
    xp = mask.__array_namespace__()

    def compute_coordinate(axis: int) -> ArrayLike:
        # Integer moments would overflow on large images.
        mass = mask.sum(axis=1 - axis, dtype=xp.float32)
        mass = xp.where(mass.any(), mass, 1)
        return (mass / mass.sum() * xp.arange(mass.size, dtype=xp.float32)).sum()

    return xp.stack([compute_coordinate(0), compute_coordinate(1)])


def compute_major_axis_reflection(
    mask: Float[Array, "height width"], aspect: Float[ArrayLike, ""]
) -> Float[Array, "2 2"]:
    """Returns the reflection over the mask's major axis, on a grid whose pixels have width / height = `aspect`."""
    points, centroid = create_pixel_grid(mask.shape), compute_centroid(mask)
    y, x = points[0] - centroid[0], (points[1] - centroid[1]) * aspect
    double_angle = jnp.arctan2(2 * jnp.sum(mask * x * y), jnp.sum(mask * (x * x - y * y)))
    cos, sin = jnp.cos(double_angle), jnp.sin(double_angle)
    return jnp.array([[-cos, sin * aspect], [sin / aspect, cos]])


def dilate_mask(mask: Bool[Array | np.ndarray, "height width"], radius: int) -> Bool[Array, "height width"]:
    """Returns the pixels within a Euclidean distance of `radius`, at most 127, from the mask."""
    out_of_range = np.int16(radius**2 + 1)

    def minimize_along_axis(squared_distances: Array, axis: int) -> Array:
        """The squared distance transform is separable."""
        padding = [(radius * (padded_axis == axis),) * 2 for padded_axis in (0, 1)]
        padded = jnp.pad(squared_distances, padding, constant_values=out_of_range)
        shifted = (
            lax.slice_in_dim(padded, start, start + mask.shape[axis], axis=axis) + (start - radius) ** 2
            for start in range(2 * radius + 1)
        )
        return reduce(jnp.minimum, shifted)

    # Without the barrier, XLA would recompute the first pass for each term of the second.
    row_distances = lax.optimization_barrier(minimize_along_axis(jnp.where(mask, 0, out_of_range), axis=1))
    return minimize_along_axis(row_distances, axis=0) < out_of_range
