"""What the exact and the packed sweep share: each window's samples, and the averages of their predictions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mdjax.explain.sampler import Sampler

Probabilities = Array | np.ndarray


class Marginals(NamedTuple):
    """The class probabilities of the clean image, and with each window marginalized out."""

    clean: Float[Probabilities, " classes"]
    means: Float[Probabilities, "3 windows classes"]
    """Over all samples, the even ones and the odd ones. The last is NaN if there is one sample."""
    spot_checks: Float[Probabilities, "2 checks classes"] | None = None
    """Of an estimate, for a few samples: the exact probabilities, and the estimate that did not use them."""


def draw_patches(
    sampler: Sampler,
    key: PRNGKeyArray,
    image: Array,
    corners: Int[Array, "windows 2"],
    samples: int,
    batch_size: int = 0,
) -> Float[Array, "windows samples window window channels"]:
    """Folds `key` with each corner, so that a window's samples do not depend on the other windows.

    A `batch_size` bounds the windows that are sampled at once.
    """

    def sample_window(corner: Array) -> Array:
        window_key = jax.random.fold_in(jax.random.fold_in(key, corner[0]), corner[1])
        return sampler(window_key, image, corner, samples).astype(image.dtype)

    if 0 < batch_size < len(corners):
        return jax.lax.map(sample_window, corners, batch_size=batch_size)
    return jax.vmap(sample_window)(corners)


def average_samples(probabilities: Float[Probabilities, "windows samples classes"]) -> Any:
    """Returns `Marginals.means` with the windows first, [windows, 3, classes], in the array library of the input."""
    xp = np if isinstance(probabilities, np.ndarray) else jnp
    odd = probabilities[:, 1::2] if probabilities.shape[1] > 1 else probabilities * np.nan
    return xp.stack([subset.mean(axis=1) for subset in (probabilities, probabilities[:, ::2], odd)], axis=1)
