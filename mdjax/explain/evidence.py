"""Prediction difference analysis: the drop in a class's odds when a window is replaced by conditional samples.

Images are [height, width, channels] in 0..255. Evidence is in bits, positive for the class and negative against it.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, Int, Num, PRNGKeyArray, Shaped

from mdjax.errors import InputError
from mdjax.explain.exact_sweep import sweep_exactly
from mdjax.explain.packed_sweep import sweep_packed
from mdjax.explain.predictors import ClassIndex, Image, Predictor, check_positive, convert_image
from mdjax.explain.sampler import PatchGaussian, Sampler, conditional_sampler
from mdjax.explain.windows import get_window_corners, sum_over_windows


class Evidence(NamedTuple):
    """An evidence map. `total` is the paper's sum over the windows that cover each pixel, and `visits` their count.

    A pixel outside the region has a `total` of NaN and 0 `visits`.
    """

    total: Float[Array, "height width *classes"]
    visits: Int[Array, "height width"]

    @property
    def mean(self) -> Float[Array, "height width *classes"]:
        """Bits per window, which is comparable across strides. NaN where `visits` is 0."""
        visits = self.visits if self.total.ndim == self.visits.ndim else self.visits[..., None]
        return jnp.where(visits > 0, self.total / visits, jnp.nan)


def weight_of_evidence(
    key: PRNGKeyArray,
    predict_fn: Predictor,
    image: Image,
    sampler: PatchGaussian | Sampler,
    *,
    target: ClassIndex | None,
    num_train: int,
    window: int = 15,
    stride: int = 1,
    samples: int = 10,
    region: Shaped[np.ndarray | Array, "height width"] | None = None,
    packed: bool = False,
    chunk_size: int | None = None,
    progress: Callable[[int], object] | None = None,
) -> Evidence:
    """Returns the map of log2 odds(class | image) - log2 odds(class | image with one window marginalized out).

    A window's probabilities are averaged over its samples, then Laplace-corrected to (p N + 1) / (N + K).
    Called eagerly, the exact sweep shards each chunk's windows over the local devices. Under `jit` or `vmap` it is a
    `lax.map` over the chunks, on the caller's devices.

    Wrap a predictor that JAX cannot trace, such as NumPy or PyTorch code, in a callback::

        def predict_fn(image):
            result = jax.ShapeDtypeStruct((num_classes,), jnp.float32)
            return jax.pure_callback(numpy_predict, result, image, vmap_method="sequential")

    Args:
        key: Folded with each window's corner, so that samples do not depend on stride, region or chunk size.
        predict_fn: Maps one float32 image to probabilities, [classes], that sum to 1.
        image: [height, width, channels] in 0..255, of any numeric dtype.
        sampler: A `PatchGaussian`, or any `sampler(key, image, corner, samples)`.
        target: A class index, or None for the maps of all classes from one sweep.
        num_train: N, the number of training images.
        window: The window size in pixels, at most the image's height and width.
        stride: The step between windows, from 1 to `window`.
        samples: The number of replacement patches per window.
        region: A mask, [height, width], of the pixels to explain. It sets the window count, so cannot be traced.
        packed: Whether to estimate the map with `sweep_packed`, from the same samples. `predict_fn` must then be a
            `CutFunction`, and the call cannot be traced.
        chunk_size: The number of windows per batch of the exact sweep, which bounds memory.
        progress: Called after each chunk with its window count.

    Returns:
        `Evidence` in bits, [height, width], or [height, width, classes] if `target` is None.

    Here class 1 depends on the top left pixel alone, and the sampler returns black patches:

    >>> def predict_fn(image):
    ...     return jax.nn.softmax(jnp.array([0.0, 1.0]) * image[0, 0, 0] / 255)
    >>> def sampler(key, image, corner, samples):
    ...     return jnp.zeros((samples, 2, 2, 1))
    >>> image = np.full((2, 4, 1), 255, np.uint8)
    >>> evidence = weight_of_evidence(
    ...     jax.random.key(0), predict_fn, image, sampler, target=1, num_train=1000, window=2, stride=2, samples=1
    ... )
    >>> [round(bits, 2) for bits in evidence.mean[0].tolist()]
    [1.44, 1.44, 0.0, 0.0]
    """
    image = convert_image(image)
    check_positive(num_train=num_train, samples=samples, chunk_size=chunk_size)
    corners = get_window_corners(image.shape, window, stride, region)
    sampler = _wrap_as_pytree(conditional_sampler(sampler, window) if isinstance(sampler, PatchGaussian) else sampler)
    _check_sampler(sampler, key, image, window, samples)
    sweep = sweep_packed if packed else partial(sweep_exactly, chunk_size=chunk_size)
    clean, means, _ = sweep(
        key, predict_fn, image, sampler, corners, window=window, samples=samples, target=target, progress=progress
    )
    bits = compute_log2_odds_ratio(clean, means[0], num_train)
    total = sum_over_windows(bits if target is None else bits[:, target], corners, image.shape, window)
    visits = sum_over_windows(jnp.ones(len(corners), jnp.int32), corners, image.shape, window)
    if region is None:
        return Evidence(total, visits)
    in_region = np.asarray(region, bool)
    return Evidence(
        jnp.where(in_region[..., None] if target is None else in_region, total, jnp.nan), visits * in_region
    )


@jax.jit
def compute_log2_odds_ratio(
    clean: Float[ArrayLike, " classes"], corrupted: Float[ArrayLike, "*windows classes"], num_train: Num[ArrayLike, ""]
) -> Float[Array, "*windows classes"]:
    """Returns log2 of the clean odds over the corrupted odds, both Laplace-corrected."""

    def compute_odds(probabilities: Array) -> Array:
        corrected = probabilities * num_train + 1  # The denominator, N + K, cancels in the odds.
        # Near p = 1, 1 - p cancels in float32, but the sum of the other classes' probabilities stays accurate.
        complement = jnp.matmul(corrected, 1 - jnp.eye(corrected.shape[-1]), precision="highest")
        return corrected / complement

    corrupted = jnp.asarray(corrupted)
    return jnp.log2(compute_odds(jnp.broadcast_to(clean, corrupted.shape)) / compute_odds(corrupted))


def _wrap_as_pytree(sampler: Sampler) -> Sampler:
    return Partial(sampler) if jax.tree_util.all_leaves([sampler]) else sampler


def _check_sampler(sampler: Sampler, key: PRNGKeyArray, image: Array, window: int, samples: int) -> None:
    expected = (samples, window, window, image.shape[2])
    actual = jax.eval_shape(lambda corner: sampler(key, image, corner, samples), np.zeros(2, np.int32)).shape
    if actual != expected:
        raise InputError(f"sampler must return shape {expected}, [samples, window, window, channels]; got {actual}.")
