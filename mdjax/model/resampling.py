"""Resizing and cropping, the only step of the forward pass that depends on the image's size.

Each function has two forms. A NumPy array or a Pillow image goes through Pillow, so that a new size compiles nothing.
A JAX array goes through a differentiable equivalent that follows Pillow's passes and rounds where Pillow rounds.
An export for images of any size has symbolic shapes, which go through `resample_region` instead.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import min_dim
from jaxtyping import Array
from PIL import Image

from mdjax.data.images import resample_image, resample_mask, to_pillow_image
from mdjax.model.symbolic_resampling import BICUBIC, resample_region
from mdjax.views.clinical import VIEW_SHAPE, Box
from mdjax.views.geometry import convert_shape_to_array, is_symbolic_shape, resize
from mdjax.views.zoom import STANDARD_PIXEL_COUNT, get_standard_shape

AnyArray = Array | np.ndarray
AnyImage = AnyArray | Image.Image


def get_image_shape(image: AnyImage) -> tuple[int, ...]:
    """Returns (height, width)."""
    return image.size[::-1] if isinstance(image, Image.Image) else image.shape[:2]


def resize_image(image: AnyImage, shape: tuple[int, ...]) -> AnyArray:
    """Returns the bilinear resize of an RGB image, with integer values in 0..255."""
    return _resize_like_pillow(image, shape) if isinstance(image, jax.Array) else resample_image(image, shape)


def resize_probabilities(probabilities: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    """Returns the bilinear resize of a float32 [height, width] array."""
    if is_symbolic_shape(shape):
        return resample_region(jnp.asarray(probabilities), shape, is_8_bit=False)
    if isinstance(probabilities, jax.Array):
        return resize(probabilities, shape)
    return resample_image(probabilities, shape)


def resize_segmentation(segmentation: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    """Returns a boolean mask of `shape`, from a boolean mask or from probabilities, which are thresholded at 0.5."""
    if segmentation.dtype == bool:
        return resize_nearest(segmentation, shape)
    return resize_probabilities(segmentation, shape) > 0.5


def resize_nearest(mask: AnyArray, shape: tuple[int, ...]) -> AnyArray:
    """Returns the nearest-neighbor resize of a [height, width] array."""
    xp = jnp if is_symbolic_shape(shape) else np
    rows, columns = (
        (2 * xp.arange(size) + 1) * old_size // (2 * size) for size, old_size in zip(shape, mask.shape, strict=True)
    )
    return mask if shape == mask.shape else mask[rows].take(columns, axis=1, mode="clip")


def compute_coverage(mask: AnyArray) -> AnyArray:
    """Returns the fraction of each pixel of a 256x256 grid that the boolean `mask` covers, in steps of 1/255."""
    if isinstance(mask, jax.Array):
        return _resize_like_pillow(255.0 * mask[..., None], VIEW_SHAPE)[..., 0] / 255
    return resample_mask(mask, VIEW_SHAPE)


def crop_views(image: AnyImage, boxes: Mapping[str, Box]) -> dict[str, AnyArray]:
    """Returns each box as a 256x256 image: "center" from `image` itself, and the others from its standard size."""
    if isinstance(image, jax.Array) and is_symbolic_shape(image.shape):
        return _crop_symbolic_views(image, boxes)
    standard_image = _resize_to_standard_shape(image) if boxes.keys() - {"center"} else image
    return {name: _crop_and_resize(image if name == "center" else standard_image, box) for name, box in boxes.items()}


def get_pixel_box(box: Box, shape: tuple[int, ...]) -> tuple[int, int, int, int]:
    """Returns Pillow's (left, top, right, bottom) for `box` in an image of `shape`."""
    (top, left), (bottom, right) = np.round(np.cumsum(box, axis=0) * shape).astype(int).tolist()
    return left, top, right, bottom


def quantize_pixels(image: Array) -> Array:
    """Rounds to integers in 0..255, as the stored training images are, with a straight-through gradient."""
    return lax.stop_gradient(jnp.round(jnp.clip(image, 0, 255))) + (image - lax.stop_gradient(image))


def _resize_to_standard_shape(image: AnyImage) -> AnyImage:
    height, width = shape = get_standard_shape(get_image_shape(image))
    if shape == get_image_shape(image):
        return image
    if isinstance(image, jax.Array):
        return _resize_like_pillow(image, shape, "cubic")
    return to_pillow_image(image).resize((width, height), Image.Resampling.BICUBIC, reducing_gap=2)


def _crop_and_resize(image: AnyImage, box: Box) -> AnyArray:
    shape = get_image_shape(image)
    if isinstance(image, jax.Array):
        corner, extent = jnp.round(box * np.array([shape]))
        return _resample_box(image, VIEW_SHAPE, corner, extent, "linear")
    return resample_image(to_pillow_image(image).crop(get_pixel_box(box, shape)), VIEW_SHAPE)


def _crop_symbolic_views(image: Array, boxes: Mapping[str, Box]) -> dict[str, AnyArray]:
    """`crop_views`. A symbolic dimension cannot be a square root, so the standard image is padded to an upper bound."""
    shape, standard_shape = image.shape[:2], get_standard_shape(image.shape[:2])
    # A side is sqrt(STANDARD_PIXEL_COUNT * aspect), and sqrt(aspect) <= (1 + aspect) / 2.
    half_size = math.ceil(math.sqrt(STANDARD_PIXEL_COUNT) / 2)
    padded_shape = tuple(
        min_dim(size, half_size * size // other + half_size + 1) for size, other in (shape, shape[::-1])
    )
    standard_image = resample_region(image, padded_shape, valid_shape=standard_shape, kernel=BICUBIC)
    crops: dict[str, AnyArray] = {}
    for name, box in boxes.items():
        source, source_shape = (image, shape) if name == "center" else (standard_image, standard_shape)
        corner, extent = jnp.round(box * convert_shape_to_array(source_shape)[None]).astype(int)
        crops[name] = resample_region(source, VIEW_SHAPE, region=(corner, extent))
    return crops


def _resize_like_pillow(image: Array, shape: tuple[int, ...], method: str = "linear") -> Array:
    """`Image.resize` with `reducing_gap=2`, which first averages blocks until at most 4 times `shape` remains."""
    if is_symbolic_shape(image.shape):
        return resample_region(image, shape)
    image, old_shape = image.astype(jnp.float32), np.array(image.shape[:2])
    if image.shape[:2] == shape:
        return image
    block_shape = np.maximum(old_shape // shape // 2, 1)
    if block_shape.max() > 1:
        window, padding = (*block_shape.tolist(), 1), [(0, size) for size in (*(-old_shape % block_shape).tolist(), 0)]
        sums = lax.reduce_window(image, 0.0, lax.add, window, window, padding)
        row_counts, column_counts = (
            np.bincount(np.arange(size) // block_size) for size, block_size in zip(old_shape, block_shape, strict=True)
        )
        image = _round_half_up(sums / np.outer(row_counts, column_counts)[..., None])
    return _resample_box(image, shape, np.zeros(2), old_shape / block_shape, method)


def _resample_box(image: Array, shape: tuple[int, ...], corner: Any, extent: Any, method: str) -> Array:
    """Resamples the columns and then the rows of a box, in pixels. What lies outside the image becomes black."""
    for axis in (1, 0):
        indices, scale = jnp.arange(image.shape[axis]), shape[axis] / extent[axis, None]
        options = {"scale": scale, "translation": -corner[axis] * scale, "method": method}
        is_inside = (indices >= corner[axis]) & (indices < corner[axis] + extent[axis])
        # Pixels outside the box get no weight, so the filter is renormalized.
        total_weights = jax.image.scale_and_translate(1.0 * is_inside, shape[axis : axis + 1], (0,), **options)
        output_shape = (*image.shape[:axis], shape[axis], *image.shape[axis + 1 :])
        other_axes = (1 - axis, 2)
        sums = jax.image.scale_and_translate(
            image * jnp.expand_dims(is_inside, other_axes), output_shape, (axis,), **options
        )
        image = _round_half_up(sums / jnp.expand_dims(jnp.where(total_weights > 0.1, total_weights, 1), other_axes))
    return image


def _round_half_up(image: Array) -> Array:
    """Pillow rounds ties up, and they are common at integer scales."""
    return quantize_pixels(image + 2**-10)
