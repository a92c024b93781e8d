"""Pillow's `resize` with `reducing_gap=2`, for an exported program, in which sizes are known only at run time.

It repeats Pillow 13's arithmetic, with float64 filter weights that are rounded to fixed point, so that an export sees
the pixels that `predict` sees. One gray level can move a crop box by a pixel, and a probability across the threshold.
It has no gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import max_dim, min_dim
from jaxtyping import Array, Float

from mdjax.views.geometry import Shape, convert_shape_to_array

_REDUCING_GAP = 2
_MAX_SCALE = 2 * _REDUCING_GAP
"""Averaging blocks leaves a downsampling factor below this, so each filter has a fixed number of taps."""
_WEIGHT_BITS = 22


class Filter(NamedTuple):
    radius: int
    compute_weights: Callable[[Array], Array]
    """Of the distance from the center."""


BILINEAR = Filter(1, lambda x: 1 - x)
BICUBIC = Filter(2, lambda x: jnp.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5))


@jax.enable_x64(True)
def resample_region(
    image: Float[Array, "height width *channels"],
    shape: Shape,
    *,
    region: tuple[Array, Array] | None = None,
    valid_shape: Shape | None = None,
    kernel: Filter = BILINEAR,
    is_8_bit: bool = True,
) -> Float[Array, "rows columns *channels"]:
    """Returns a region of `image`, resized, as float32 of `shape`.

    Args:
        region: The corner and the extent, in pixels; by default the whole image. Outside of the image it is black.
            On each axis the extent is at most that of `image` or of `shape`.
        valid_shape: The size to resize to, if it is a traced value. The result is padded from it to `shape`.
        is_8_bit: Whether `image` holds integers in 0..255, which Pillow rounds after each pass.
    """
    corner, extent = region or (jnp.zeros(2, int), jnp.asarray(convert_shape_to_array(image.shape[:2])))
    sizes = convert_shape_to_array(valid_shape or shape)
    block_shape = jnp.maximum(extent // (_REDUCING_GAP * sizes), 1)
    pixels = image.reshape(*image.shape[:2], -1).astype(jnp.int32 if is_8_bit else jnp.float32)
    pixels = _average_blocks(pixels, corner, extent, block_shape, shape)
    taps = [_compute_taps(extent[axis], block_shape[axis], sizes[axis], shape[axis], kernel) for axis in (0, 1)]

    def filter_axes(axes: tuple[int, int], pixels: Array) -> Array:
        for axis in axes:
            pixels = _apply_taps(pixels.swapaxes(0, axis), *taps[axis]).swapaxes(0, axis)
        return pixels

    # Each pass rounds, so their order matters. Pillow starts with the vertical one where that saves time.
    height_decrease, width_decrease = -(-extent // block_shape) - sizes
    is_vertical_first = height_decrease > jnp.maximum(2 * width_decrease, 0)
    pixels = jax.lax.cond(is_vertical_first, partial(filter_axes, (0, 1)), partial(filter_axes, (1, 0)), pixels)
    return pixels.reshape(*shape, *image.shape[2:]).astype(jnp.float32)


def _average_blocks(pixels: Array, corner: Array, extent: Array, block_shape: Array, shape: Shape) -> Array:
    """`Image.crop` and `Image.reduce`, into the top left of an array that is large enough for any `extent`."""
    block_sizes = []
    for axis in (0, 1):
        block_count = min_dim(max_dim(pixels.shape[axis], shape[axis]), _MAX_SCALE * shape[axis])
        offsets = jnp.arange(pixels.shape[axis]) - corner[axis]
        block_indices = jnp.where((offsets >= 0) & (offsets < extent[axis]), offsets // block_shape[axis], -1)
        pixels = jax.ops.segment_sum(pixels.swapaxes(0, axis), block_indices, block_count).swapaxes(0, axis)
        block_sizes.append(jnp.clip(extent[axis] - jnp.arange(block_count) * block_shape[axis], 1, block_shape[axis]))
    pixel_counts = jnp.outer(block_sizes[0], block_sizes[1])[..., None].astype(pixels.dtype)
    if pixels.dtype == jnp.float32:
        return pixels / pixel_counts
    # For whole blocks of these shapes, Pillow multiplies by a truncated reciprocal, so an exact quotient loses 1.
    is_truncated = (block_shape[None] == jnp.array([[1, 3], [3, 1], [3, 3], [5, 5]])).all(axis=1).any()
    return (pixels + pixel_counts // 2 - (is_truncated & (pixel_counts == block_shape.prod()))) // pixel_counts


def _compute_taps(extent: Array, block_size: Array, size: Any, padded_size: Any, kernel: Filter) -> tuple[Array, Array]:
    """Returns the block indices and the normalized weights of each output pixel, as [padded_size, taps]."""
    # Pillow passes the extent in blocks as a C float.
    scale = jax.lax.reduce_precision(extent / block_size, exponent_bits=8, mantissa_bits=23) / size
    outputs, divisor = jnp.arange(padded_size)[:, None], size * block_size
    # In integers, as XLA may compute a float twice and round it differently, which would misalign taps and weights.
    starts = ((2 * outputs + 1) * extent - 2 * kernel.radius * jnp.maximum(extent, divisor)) // (2 * divisor)
    indices = starts + jnp.arange(2 * kernel.radius * _MAX_SCALE + 1)[None]
    distances = jnp.abs(indices + 0.5 - (outputs + 0.5) * scale) / jnp.maximum(scale, 1)
    is_used = (indices >= 0) & (indices * block_size < extent) & (distances < kernel.radius)
    weights = jnp.where(is_used, kernel.compute_weights(distances), 0)
    totals = weights.sum(axis=1, keepdims=True)
    return indices, weights / jnp.where(totals == 0, 1, totals)


def _apply_taps(pixels: Array, indices: Array, weights: Array) -> Array:
    """Filters along the first axis."""
    taps, weights = jnp.take(pixels, indices, axis=0, mode="clip"), weights[..., None, None]
    if pixels.dtype == jnp.float32:
        return (taps * weights).sum(axis=1).astype(jnp.float32)
    fixed_point_weights = jax.lax.round(weights * 2**_WEIGHT_BITS).astype(jnp.int32)
    sums = (taps * fixed_point_weights).sum(axis=1, dtype=jnp.int32)
    return jnp.clip((sums + 2 ** (_WEIGHT_BITS - 1)) >> _WEIGHT_BITS, 0, 255)
