"""Runs a model on many blends of an image and a baseline, in bounded memory and with one compilation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from mdjax.errors import InputError
from mdjax.explain.predictors import (
    Baseline,
    ClassIndex,
    Image,
    Predictor,
    check_positive,
    check_target,
    estimate_batch_size,
)
from mdjax.transforms.program import Builder, Program


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TracedFunction:
    """A function of one image, as a pytree whose leaves are the arrays that the function closed over.

    Passing it to `jit` as an argument keeps a network's weights from being compiled in as constants.
    """

    weights: tuple[Any, ...]
    program: Program = field(metadata={"static": True})

    def __call__(self, image: Image) -> Array:
        (output,) = self.program.outputs
        return self.program.evaluate(self.weights, image)[output]


def trace_function(f: Callable[[Array], Array], image: Image) -> TracedFunction:
    """Traces `f` for the shape and dtype of `image`. This drops custom derivative rules, so differentiate first."""
    builder = Builder()
    argument = builder.create_variable(image)
    outputs, output_tree = builder.call(f, argument)
    program = Program(argument, tuple(builder.weights), tuple(builder.steps), outputs, output_tree)
    return TracedFunction(tuple(map(jnp.asarray, builder.weights.values())), program)


def broadcast_baseline(baseline: Baseline, image: Image) -> Float[Array, "height width channels"]:
    """Broadcasts a scalar, a color or an image to the shape and dtype of `image`."""
    try:
        return jnp.broadcast_to(jnp.asarray(baseline, image.dtype), image.shape)
    except ValueError as error:
        raise InputError(
            f"baseline must be a scalar, a color or an image of shape {image.shape}; got shape {np.shape(baseline)}."
        ) from error


def map_blends(
    f: TracedFunction,
    image: Float[Array, "height width channels"],
    baseline: Float[Array, "height width channels"],
    segments: Int[ArrayLike, "height width"],
    blend_weights: Shaped[np.ndarray, "blends segments"],
    chunk_size: int,
) -> Iterator[Float[Array, "chunk ..."]]:
    """Yields `f` of each blend, `chunk_size` blends at a time.

    In blend `i`, segment `j` is `w * image + (1 - w) * baseline`, where `w = blend_weights[i, j]` is in 0..1.
    """
    check_positive(chunk_size=chunk_size)
    chunk_size = min(chunk_size, len(blend_weights))
    for start in range(0, len(blend_weights), chunk_size):
        chunk = blend_weights[start : start + chunk_size].astype(np.float32)
        padded = np.pad(chunk, ((0, chunk_size - len(chunk)), (0, 0)), mode="edge")
        yield _apply_to_blends(f, image, baseline, segments, padded)[: len(chunk)]


def predict_blends(
    predict_fn: Predictor,
    image: Float[Array, "height width channels"],
    baseline: Baseline,
    segments: Int[ArrayLike, "height width"],
    blend_weights: Shaped[np.ndarray, "blends segments"],
    target: ClassIndex,
    chunk_size: int | None,
) -> Float[Array, " blends"]:
    """Returns the probability of class `target` for each blend. See `map_blends`."""
    predict = trace_function(predict_fn, image)
    check_target(target, predict.program.outputs[0].shape)
    chunk_size = estimate_batch_size(image.shape) if chunk_size is None else chunk_size
    chunks = map_blends(predict, image, broadcast_baseline(baseline, image), segments, blend_weights, chunk_size)
    return jnp.concatenate(list(chunks))[:, target].astype(jnp.float32)


@jax.jit
def _apply_to_blends(f: TracedFunction, image: Array, baseline: Array, segments: Array, blend_weights: Array) -> Array:
    pixel_weights = blend_weights[:, segments, None]
    return jax.vmap(f)(pixel_weights * image[None] + (1 - pixel_weights) * baseline[None])
