"""Local averaging within superpixels: SLIC (Achanta et al., 2012) in RGB, with a fixed number of iterations."""

import math
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from mdjax.views.clinical import ImageArray
from mdjax.views.geometry import create_pixel_grid

ITERATION_COUNT = 4
COMPACTNESS = 20.0
"""The color difference that has the same weight as the spacing of the seed grid."""


def compute_superpixel_labels(image: ImageArray, count: int) -> Int[Array, "height width"]:
    """Returns labels in 0..`count` - 1. Seeds start on a grid, and each pixel joins one of its nine nearest."""
    height, width, _ = image.shape
    spacing = max(math.sqrt(height * width / count), 1)
    row_count, column_count = (max(int(size / spacing + 1e-6), 1) for size in (height, width))
    seed_rows, seed_columns = np.arange(height) * row_count // height, np.arange(width) * column_count // width
    planes = [*jnp.unstack(image / COMPACTNESS, axis=-1), *(axis / spacing for axis in create_pixel_grid(image.shape))]
    features = jnp.stack(planes, axis=-1)
    neighbor_rows = [np.clip(seed_rows + offset, 0, row_count - 1) for offset in (-1, 0, 1)]
    neighbor_columns = [np.clip(seed_columns + offset, 0, column_count - 1) for offset in (-1, 0, 1)]

    def get_seed_labels(rows: np.ndarray, columns: np.ndarray) -> Array:
        return jnp.asarray(rows)[:, None] * column_count + jnp.asarray(columns)[None, :]

    def reassign_pixels(_iteration: Array | int, labels: Array) -> Array:
        seeds = _compute_label_means(features, labels, row_count * column_count, fill_value=jnp.inf)
        seeds = seeds.T.reshape(-1, row_count, column_count)
        # Gathering the columns first lets the second gather read contiguous rows.
        gathered = lax.optimization_barrier([seeds[:, :, columns] for columns in neighbor_columns])
        min_distance = jnp.full(labels.shape, jnp.inf)
        for rows, (columns, seed_planes) in product(neighbor_rows, list(zip(neighbor_columns, gathered, strict=True))):
            distance = sum(jnp.square(seed[rows] - plane) for seed, plane in zip(seed_planes, planes, strict=True))
            labels = jnp.where(distance < min_distance, get_seed_labels(rows, columns), labels)
            min_distance = jnp.minimum(distance, min_distance)
        return labels

    return lax.fori_loop(0, ITERATION_COUNT, reassign_pixels, get_seed_labels(seed_rows, seed_columns))


def superpixel_average(image: ImageArray, count: int = 10_000) -> Float[Array, "height width 3"]:
    """Replaces each pixel by the mean color of its superpixel, of which there are at most `count`.

    >>> superpixel_average(jnp.dstack([jnp.array([[0, 10], [20, 30]])] * 3), count=1)[..., 0].tolist()
    [[15.0, 15.0], [15.0, 15.0]]
    """
    colors = jnp.asarray(image, jnp.float32)
    labels = compute_superpixel_labels(colors, count)
    return _compute_label_means(colors, labels, count, fill_value=0.0)[labels]


def _compute_label_means(
    values: Float[Array, "height width features"], labels: Int[Array, "height width"], count: int, *, fill_value: float
) -> Float[Array, "labels features"]:
    with_ones = jnp.pad(values.reshape(labels.size, -1), ((0, 0), (0, 1)), constant_values=1)
    totals = jax.ops.segment_sum(with_ones, labels.ravel(), count)
    sums, sizes = totals[:, :-1], totals[:, -1:]
    return jnp.where(sizes > 0, sums / jnp.maximum(sizes, 1), fill_value)
