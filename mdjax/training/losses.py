"""Losses for one example, and the weights that balance classes."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, Shaped


def compute_soft_jaccard_loss(
    probabilities: Float[Array, "height width"], mask: Shaped[Array, "height width"]
) -> Array:
    """Returns 1 - soft IoU, smoothed by one pixel so that it is 0 for two empty masks."""
    intersection = jnp.vdot(probabilities, mask.astype(probabilities.dtype), precision="highest")
    union = probabilities.sum() + mask.sum() - intersection
    return (union - intersection) / (union + 1)


def compute_segmentation_loss(
    logits: Float[Array, "height width"], mask: Shaped[Array, "height width"], *, cross_entropy: float = 0.0
) -> Array:
    """Returns the paper's soft Jaccard loss, plus `cross_entropy` times the mean cross-entropy of the pixels.

    >>> round(compute_segmentation_loss(jnp.zeros((2, 2)), jnp.ones((2, 2), bool)).item(), 3)
    0.4
    """
    pixel_losses = optax.sigmoid_binary_cross_entropy(logits, mask.astype(logits.dtype))
    return compute_soft_jaccard_loss(jax.nn.sigmoid(logits), mask) + cross_entropy * pixel_losses.mean()


def compute_biased_cross_entropy(
    logits: Float[Array, " classes"], label: Int[Array, ""], *, bias: float, melanoma: int | Sequence[int]
) -> Array:
    """Returns the committee paper's equation 1: -[bias y log p + (1 - y) log(1 - p)], with y = 1 for `melanoma`."""
    weight = jnp.where(jnp.isin(label, np.asarray(melanoma)), bias, 1)
    return weight * optax.softmax_cross_entropy_with_integer_labels(logits, label)


def compute_balancing_weights(
    labels: Int[np.ndarray, " examples"], power: float = 1.0
) -> Float[np.ndarray, " examples"]:
    """Returns weights of mean 1, proportional to class count ** -`power`. At 1, all classes have equal total weight.

    >>> compute_balancing_weights(np.array([0, 0, 1])).tolist()
    [0.75, 0.75, 1.5]
    """
    _, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    weights = counts[class_indices] ** -float(power)
    return (weights / weights.mean()).astype(np.float32)


def compute_balancing_offsets(labels: Int[np.ndarray, " examples"], weights: np.ndarray, classes: int) -> np.ndarray:
    """Returns the offsets that turn logits fitted under `weights` into logits for equal class priors."""
    totals = np.bincount(labels, weights, classes)
    return np.log(totals.max() / np.where(totals > 0, totals, totals.max()), dtype=np.float32)


def compute_balancing_repeats(labels: Int[np.ndarray, " examples"], power: float = 1.0) -> Int[np.ndarray, " repeated"]:
    """Returns indices into `labels` that oversample each class by (largest count / its count) ** `power`."""
    classes, counts = np.unique(labels, return_counts=True)
    sizes = np.round(counts * (counts.max() / counts) ** power).astype(int)
    return np.concatenate(
        [np.resize(np.flatnonzero(labels == label), size) for label, size in zip(classes, sizes, strict=True)]
    )
