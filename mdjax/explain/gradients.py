"""Integrated Gradients and Grad-CAM. Each map is [height, width], positive where the image raises the score."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mdjax.errors import InputError
from mdjax.explain.batches import TracedFunction, broadcast_baseline, map_blends, trace_function
from mdjax.explain.predictors import Baseline, Image, Score, check_positive, convert_image, estimate_batch_size

# A backward pass stores every activation, whereas a forward pass holds two at a time.
_BACKWARD_MEMORY_FACTOR = 8

Features = Float[Array, "rows columns features"]


def create_gradient_fn(score_fn: Score) -> Callable[[Array], Array]:
    """Returns `jax.grad(score_fn)`, which raises `InputError` if the score is not a scalar."""

    def compute_checked_score(inputs: Array) -> Float[ArrayLike, ""]:
        score = score_fn(inputs)
        if jnp.shape(score) != ():
            raise InputError(f"score_fn must return a scalar, such as a class's logit; got shape {jnp.shape(score)}.")
        return score

    return jax.grad(compute_checked_score)


def compute_integrated_gradients(
    score_fn: Score, image: Image, *, baseline: Baseline = 0.0, steps: int = 50, chunk_size: int | None = None
) -> Float[Array, "height width"]:
    """Returns `image - baseline` times the mean gradient on the line between them (Sundararajan et al., 2017).

    Args:
        score_fn: Maps one float32 image to a scalar, such as a logit.
        image: [height, width, channels], in the range that `score_fn` takes: 0..255 for mdjax's models.
        baseline: A scalar, a color [channels] or an image, in the range of `image`.
        steps: The number of Gauss-Legendre quadrature points.
        chunk_size: The number of points per batch, which bounds memory.

    Returns:
        A float32 map, [height, width], in the score's units and summed over channels. As `steps` grows, its sum
        converges to `score_fn(image) - score_fn(baseline)`.

    >>> image = np.array([[[1], [3]]], np.uint8)
    >>> compute_integrated_gradients(lambda x: (x**2).sum(), image, steps=1).tolist()
    [[1.0, 9.0]]
    """
    check_positive(steps=steps)
    image = convert_image(image)
    baseline = broadcast_baseline(baseline, image)
    if chunk_size is None:
        chunk_size = max(1, estimate_batch_size(image.shape) // _BACKWARD_MEMORY_FACTOR)
    nodes, weights = np.polynomial.legendre.leggauss(steps)  # On the interval [-1, 1].

    single_segment = np.zeros(image.shape[:2], np.int32)
    chunks = map_blends(
        trace_function(create_gradient_fn(score_fn), image),
        image,
        baseline,
        single_segment,
        (nodes[:, None] + 1) / 2,
        chunk_size,
    )
    mean_gradient = jnp.zeros_like(image)
    for index, gradients in enumerate(chunks):
        chunk_weights = weights[index * chunk_size :][: len(gradients)] / 2
        mean_gradient += jnp.tensordot(chunk_weights.astype(np.float32), gradients, 1, precision="highest")
    return ((image - baseline) * mean_gradient).sum(axis=-1)


def compute_grad_cam(
    features_fn: Callable[[Array], Features], score_from_features_fn: Score, image: Image
) -> Float[Array, "height width"]:
    """Returns a layer's channels, weighted by their mean gradients and resized bilinearly (Selvaraju et al., 2017).

    Args:
        features_fn: Maps one float32 image to a feature map, [rows, columns, features].
        score_from_features_fn: Maps that feature map to a scalar, such as a logit.
        image: [height, width, channels], in the range that `features_fn` takes: 0..255 for mdjax's models.

    Returns:
        A signed float32 map, [height, width]. Clip it at zero for the original method, which shows only positive
        evidence.

    >>> image = np.array([[[1, 0], [0, 3]]], np.uint8)
    >>> compute_grad_cam(lambda x: x, lambda features: (features[..., 0] - features[..., 1]).sum(), image).tolist()
    [[1.0, -3.0]]
    """
    image = convert_image(image)

    def compute_heatmap(image: Array) -> Float[Array, "height width"]:
        features = features_fn(image)
        if features.ndim != 3:
            raise InputError(f"features_fn must return [rows, columns, features]; got shape {features.shape}.")
        gradients = create_gradient_fn(score_from_features_fn)(features).astype(jnp.float32)
        coarse = (features * gradients.mean(axis=(0, 1), keepdims=True)).sum(axis=-1)
        return jax.image.resize(coarse, image.shape[:2], "bilinear")

    return _call_jitted(trace_function(compute_heatmap, image), image)


_call_jitted = jax.jit(TracedFunction.__call__)
