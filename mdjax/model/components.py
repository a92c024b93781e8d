"""The connected components of a lesion mask, in the array library of the input: NumPy, or JAX, also under `jit`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int
from scipy import ndimage

from mdjax.model.resampling import resize_nearest
from mdjax.model.vignette import BinaryMask
from mdjax.views.zoom import Coverage

MIN_AREA_FRACTION = 0.05
"""A component below this fraction of the largest one's area is noise, not a lesion."""


def count_lesions(coverage: Coverage) -> Any:
    """Returns the number of components that are not noise."""
    return _analyze_components(coverage)[0]


def select_largest_lesion(mask: BinaryMask, coverage: Coverage) -> BinaryMask:
    """Returns the largest lesion of `mask` if it has several, or else `mask`. `coverage` is `mask`, downsampled.

    It positions the center views, which would otherwise show the skin between two lesions. The other views must keep
    the whole mask, because the smaller lesion may be the melanoma.

    >>> mask = np.tile(np.array([1, 1, 0, 0, 1, 1, 1, 1], bool), (2, 1))
    >>> select_largest_lesion(mask, mask.astype(float))[0].astype(int).tolist()
    [0, 0, 0, 0, 1, 1, 1, 1]
    """
    lesion_count, largest = _analyze_components(coverage)
    if isinstance(mask, np.ndarray) and lesion_count < 2:
        return mask
    return mask & resize_nearest(largest | (lesion_count < 2), mask.shape)


def label_components(mask: Bool[Array, "height width"]) -> Int[Array, "height width"]:
    """Labels each 8-connected component with 1 + the flat index of its first pixel, and the background with 0."""
    background = mask.size
    is_foreground = jnp.append(mask.ravel(), False)

    def merge_trees(state: tuple[Array, Array]) -> tuple[Array, Array]:
        """One round of parallel union-find: each parent takes its children's smallest neighbor, then paths halve."""
        parents, _ = state
        neighbors = lax.reduce_window(parents[:-1].reshape(mask.shape), background, lax.min, (3, 3), (1, 1), "SAME")
        neighbors = jnp.where(is_foreground, jnp.append(neighbors.ravel(), background), background)
        merged = jnp.minimum(parents.at[parents].min(neighbors), neighbors)
        merged = merged[merged]
        return merged, jnp.any(merged != parents)

    parents = jnp.where(is_foreground, jnp.arange(background + 1), background)
    roots, _ = lax.while_loop(lambda state: state[1], merge_trees, (parents, mask.any()))
    return jnp.where(mask, roots[:-1].reshape(mask.shape) + 1, 0)


def _analyze_components(coverage: Coverage) -> tuple[Any, BinaryMask]:
    """Returns the number of lesions and the mask of the largest, at half the resolution of `coverage`."""
    mask = coverage[::2, ::2] >= 0.5
    if isinstance(mask, np.ndarray):
        labels, component_count = ndimage.label(mask, np.ones((3, 3)))
        if component_count < 2:
            return component_count, mask
        areas: Any = np.bincount(labels.ravel())[1:]
    else:
        labels = label_components(mask)
        areas = jnp.bincount(labels.ravel(), length=mask.size + 1)[1:]
    return ((areas > 0) & (areas >= MIN_AREA_FRACTION * areas.max())).sum(), labels == areas.argmax() + 1
