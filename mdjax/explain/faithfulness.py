"""Faithfulness metrics of a signed [height, width] attribution map. NaN marks a pixel that was not evaluated."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import rankdata
from jaxtyping import Array, Bool, Float

from mdjax.errors import InputError
from mdjax.explain.batches import predict_blends
from mdjax.explain.predictors import Baseline, ClassIndex, Image, Predictor, check_positive, convert_image

Attribution = Float[Array | np.ndarray, "height width"]


def compute_deletion_curve(
    predict_fn: Predictor,
    image: Image,
    attribution: Attribution,
    *,
    target: ClassIndex,
    baseline: Baseline = 0.0,
    steps: int = 20,
    chunk_size: int | None = None,
) -> Float[Array, " {steps}+1"]:
    """Returns the probability of `target` as pixels are set to `baseline`, highest first (Petsiuk et al., 2018).

    Point `i` has a fraction `i / steps` of the pixels deleted. Ties are in row-major order, and NaN is last.
    A faithful map has a small `compute_curve_area`.
    """
    image = convert_image(image)
    step_by_pixel, completed_steps = _compute_schedule(attribution, image, steps)
    return predict_blends(predict_fn, image, baseline, step_by_pixel, ~completed_steps, target, chunk_size)


def compute_insertion_curve(
    predict_fn: Predictor,
    image: Image,
    attribution: Attribution,
    *,
    target: ClassIndex,
    baseline: Baseline = 0.0,
    steps: int = 20,
    chunk_size: int | None = None,
) -> Float[Array, " {steps}+1"]:
    """Like `compute_deletion_curve`, but from `baseline` to `image`. A faithful map has a large curve area."""
    image = convert_image(image)
    step_by_pixel, completed_steps = _compute_schedule(attribution, image, steps)
    return predict_blends(predict_fn, image, baseline, step_by_pixel, completed_steps, target, chunk_size)


def compute_curve_area(curve: Float[Array | np.ndarray, " points"]) -> Float[Array, ""]:
    """Returns the trapezoidal area under a deletion or insertion curve, with the x axis in 0..1."""
    return jnp.trapezoid(curve, dx=1 / (len(curve) - 1))


def compute_rank_correlation(a: Attribution, b: Attribution) -> Float[Array, ""]:
    """Returns Spearman's correlation over the pixels where neither map is NaN, or NaN if either is constant there.

    A map that stays correlated when the model's weights are randomized depends on the image, not on the model.
    """
    _check_shape("b", b, a.shape)
    is_evaluated = ~(jnp.isnan(a) | jnp.isnan(b)).ravel()

    def compute_centered_ranks(values: Attribution) -> Array:
        ranks = rankdata(jnp.where(is_evaluated, values.ravel(), jnp.inf))
        return jnp.where(is_evaluated, ranks - (is_evaluated.sum() + 1) / 2, 0)

    first, second = compute_centered_ranks(a), compute_centered_ranks(b)
    return jnp.sum(first * second) / (jnp.linalg.norm(first) * jnp.linalg.norm(second))


def _compute_schedule(
    attribution: Attribution, image: Array, steps: int
) -> tuple[Array, Bool[np.ndarray, "points steps"]]:
    """Returns the step that replaces each pixel, and a mask of the completed steps at each point of the curve."""
    check_positive(steps=steps)
    _check_shape("attribution", attribution, image.shape[:2])
    order = jnp.argsort(-jnp.ravel(attribution))  # Stable, with NaN last.
    step_by_rank = np.arange(order.size) * steps // order.size  # On the host, where integers have 64 bits.
    step_by_pixel = jnp.zeros_like(order).at[order].set(step_by_rank).reshape(image.shape[:2])
    return step_by_pixel, np.tri(steps + 1, steps, -1, dtype=bool)


def _check_shape(name: str, array: Array | np.ndarray, shape: tuple[int, ...]) -> None:
    if array.shape != shape:
        raise InputError(f"{name} must have shape {shape}; got {array.shape}.")
