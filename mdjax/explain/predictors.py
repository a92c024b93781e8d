"""Types, argument checks and batch sizes that the attribution methods share."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Num

from mdjax.errors import InputError
from mdjax.system.memory import estimate_inference_bytes, get_batch_memory

Baseline = ArrayLike | Sequence
"""A scalar, a color [channels] or an image."""
ClassIndex = int | np.integer | Int[Array | np.ndarray, ""]
Image = Num[Array | np.ndarray, "height width channels"]
Predictor = Callable[[Float[Array, "height width channels"]], Float[Array, " classes"]]
Score = Callable[[Float[Array, "height width channels"]], Float[Array, ""]]


def estimate_batch_size(shape: Sequence[int]) -> int:
    """Returns the number of images of `shape` that fit in one device's memory during a large network's forward pass."""
    return max(1, get_batch_memory() // estimate_inference_bytes(*shape[:2]))


def convert_image(image: Image) -> Float[Array, "height width channels"]:
    if np.ndim(image) != 3:
        raise InputError(f"image must be one image, [height, width, channels]; got shape {np.shape(image)}.")
    return jnp.asarray(image, jnp.float32)


def check_positive(**settings: int | np.integer | None) -> None:
    for name, value in settings.items():
        if value is not None and value < 1:
            raise InputError(f"{name} must be at least 1; got {value}.")


def check_target(target: ClassIndex | None, output_shape: tuple[int, ...]) -> None:
    """Raises `InputError` unless `target` indexes `output_shape`. JAX would clamp it, and explain another class."""
    if len(output_shape) != 1 or output_shape[0] < 2:
        raise InputError(f"predict_fn must return the probabilities of two or more classes; got shape {output_shape}.")
    if target is not None and not isinstance(target, jax.core.Tracer) and not 0 <= target < output_shape[0]:
        raise InputError(f"target must be a class index from 0 to {output_shape[0] - 1}; got {target}.")
