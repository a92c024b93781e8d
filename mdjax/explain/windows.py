"""Sliding-window positions and sums. A corner is the (row, column) of a window's top left pixel."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, Num, Shaped
from numpy.lib.stride_tricks import sliding_window_view

from mdjax.errors import InputError


def get_window_corners(
    shape: Sequence[int], window: int, stride: int = 1, region: Shaped[np.ndarray | Array, "height width"] | None = None
) -> Int[np.ndarray, "windows 2"]:
    """Returns the corners of the windows over an image of `shape`, in row-major order.

    Every pixel is covered: where `stride` overshoots, one more window is aligned with the edge.
    With a `region`, only the windows that overlap it are returned.
    """
    height, width = shape[:2]
    if not 1 <= window <= min(height, width):
        raise InputError(f"window must be between 1 and {min(height, width)}, the image's shorter side; got {window}.")
    if not 1 <= stride <= window:
        raise InputError(f"stride must be between 1 and window={window}, so that no pixel is skipped; got {stride}.")

    rows, columns = ([*range(0, size - window, stride), size - window] for size in (height, width))
    corners = np.stack(np.meshgrid(rows, columns, indexing="ij"), axis=-1).reshape(-1, 2).astype(np.int32)
    if region is None:
        return corners

    overlaps_region = np.asarray(region, bool)
    if overlaps_region.shape != (height, width):
        raise InputError(f"region must have the image's shape, {(height, width)}; got {overlaps_region.shape}.")
    if not overlaps_region.any():
        raise InputError("region is empty: it must select at least one pixel.")
    return corners[find_overlapping_windows(corners, window, overlaps_region)]


def find_overlapping_windows(
    corners: Int[np.ndarray, "windows 2"], window: int, region: Bool[np.ndarray, "height width"]
) -> Bool[np.ndarray, " windows"]:
    """Returns whether each window covers a pixel of `region`."""
    for axis in (0, 1):
        region = np.asarray(sliding_window_view(region, window, axis).any(axis=-1))
    return region[corners[:, 0], corners[:, 1]]


def sum_over_windows(
    values: Num[Array, "windows *classes"],
    corners: Int[Array | np.ndarray, "windows 2"],
    shape: Sequence[int],
    window: int,
) -> Num[Array, "height width *classes"]:
    """Returns, at each pixel, the sum of `values` over the windows that cover it."""
    total = jnp.zeros((*shape[:2], *values.shape[1:]), values.dtype).at[corners[:, 0], corners[:, 1]].set(values)
    # A separable box filter. Differences of cumulative sums would lose small values to the rounding of large ones.
    for axis in (0, 1):
        window_shape = [window if other == axis else 1 for other in range(total.ndim)]
        padding = [(size - 1, 0) for size in window_shape]
        total = lax.reduce_window(total, np.zeros((), total.dtype), lax.add, window_shape, [1] * total.ndim, padding)
    return total


def pack_windows(corners: Int[np.ndarray, "windows 2"], window: int, gap: int) -> Int[np.ndarray, "groups slots"]:
    """Partitions the windows into lattices, in which they never overlap and are about `gap` pixels apart.

    Returns indices into `corners`, with -1 in the unused slots.

    >>> pack_windows(get_window_corners((2, 7), window=2), window=2, gap=1).tolist()
    [[0, 3], [1, 4], [2, 5]]
    """
    phases = []
    for coordinates in corners.T:
        starts, indices = np.unique(coordinates, return_inverse=True)
        step = np.median(np.diff(starts)) if len(starts) > 1 else window
        min_period = np.max(np.searchsorted(starts, starts + window) - np.arange(len(starts)))
        phases.append(indices % max(round((window + gap) / step), min_period))
    _, group_indices, counts = np.unique(np.stack(phases, axis=-1), axis=0, return_inverse=True, return_counts=True)
    groups = np.full((len(counts), counts.max()), -1)
    groups[np.arange(counts.max()) < counts[:, None]] = np.argsort(group_indices, stable=True)
    return groups


def select_spread_windows(
    rng: np.random.Generator, corners: Int[np.ndarray, "windows 2"], count: int
) -> Int[np.ndarray, " selected"]:
    """Returns the indices of up to `count` random windows, one from each of as many compact, equal sets."""
    if len(corners) <= count:
        return np.arange(len(corners))
    band_count = round(count**0.5)
    bands = np.array_split(np.arange(len(corners)), band_count)
    # Reversing every other band makes alternate indices a checkerboard, so that both halves are spread too.
    by_column = [band[np.argsort(corners[band, 1] * (-1) ** index, stable=True)] for index, band in enumerate(bands)]
    return np.array([rng.choice(cell) for cell in np.array_split(np.concatenate(by_column), count)])
