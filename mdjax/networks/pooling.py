"""Pooling of feature maps into one vector per image."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

CENTER_STD = 0.2
"""As a fraction of the map's size. In a tight crop, the lesion's radius is about twice this."""

FeatureMaps = Float[Array, "batch rows columns channels"]


def average_pool(x: FeatureMaps) -> Float[Array, "batch channels"]:
    return x.mean((1, 2), dtype=jnp.float32)


def pool_global_and_center(maps: Sequence[FeatureMaps]) -> Float[Array, "batch 2*channels"]:
    """Concatenates all channel means, then all channel means weighted by a Gaussian at the center, on the lesion."""
    return jnp.concatenate([_compute_weighted_means(x) for x in maps], axis=-1).reshape(len(maps[0]), -1)


def _compute_weighted_means(x: FeatureMaps) -> Float[Array, "batch 2 channels"]:
    # Without a batch axis on the weights, XLA would transpose `x`, which adds half to the backbone's time.
    weights = jnp.broadcast_to(_create_pooling_weights(*x.shape[1:3]), (len(x), 2, *x.shape[1:3]))
    return jnp.einsum("bwrc,brcf->bwf", weights, x.astype(jnp.float32), precision="highest")


def _create_pooling_weights(rows: int, columns: int) -> Float[np.ndarray, "2 rows columns"]:
    row_offsets, column_offsets = ((np.arange(size) + 0.5) / size - 0.5 for size in (rows, columns))
    gaussian = np.exp(-np.add.outer(row_offsets**2, column_offsets**2) / (2 * CENTER_STD**2))
    return np.stack([np.full_like(gaussian, 1 / gaussian.size), gaussian / gaussian.sum()]).astype(np.float32)
