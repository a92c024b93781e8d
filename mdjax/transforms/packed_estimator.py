"""The `packed` transform: estimates the effects of many distant patches from one partial forward pass.

Up to the cut, a patch's effect stays near the patch. After it, the outputs are nearly linear in that effect. So one
image carries many patches as far as the cut, where the Jacobian converts the change near each patch to outputs. A
suffix with ReLUs is far less linear, so the pass continues through it to collect their residuals.
"""

import math
from bisect import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, PyTree

from mdjax.errors import InputError
from mdjax.system.memory import count_bytes, require_bytes
from mdjax.system.programs import jit_persistently
from mdjax.transforms.cuts import Branch, CutFunction, convert_to_pytree
from mdjax.transforms.rectifiers import RectifierMaps, apply_with_rectifiers, compute_residual

Image = Float[ArrayLike, "height width channels"]
Patches = Float[ArrayLike, "passes windows patch_height patch_width channels"]
Corners = Int[ArrayLike, "passes windows 2"]

NO_CORNER = -(2**15)
"""The coordinate of an unused window, which changes no pixel and gets no share of the change."""

# Each output of a suffix is one backward pass, and this many run as a batch.
_JACOBIAN_BATCH_SIZE = 8
# ReLUs past this many Jacobian elements stay linearized. It is a constant, so that a map is the same on any machine.
_MAX_RECTIFIER_JACOBIAN_SIZE = 2**29
# The standard deviation of a patch's effect around its center, as a fraction of the patch size.
_SPREAD = 0.4


def packed(f: CutFunction) -> "Packed":
    """Transforms `f` to estimate its outputs for many patched copies of an image, from one partial pass for several.

    `packed(f)(image, patches, corners)[i, j]` approximates `incremental(f)(image, patches[i], corners[i])[j]`. It is
    exact if the suffixes are linear but for ReLUs of feature maps, and each patch changes only features that are far
    nearer to it than to the others.

    Args:
        f: A `CutFunction` of one float image, [height, width, channels].

    Returns:
        A function of `image`, `patches` [passes, windows, patch_height, patch_width, channels] and integer `corners`
        [passes, windows, 2]. The windows of a pass must lie inside the image and must not overlap. Its outputs have
        shape [passes, windows, ...]. It supports `jit` and `vmap`.

    >>> f = CutFunction([(lambda image: image**2, lambda features: features.sum(axis=(0, 1)))], readout=jnp.sum)
    >>> patches = jnp.array([0.0, 2.0]).reshape(1, 2, 1, 1, 1)
    >>> packed(f)(jnp.ones((8, 8, 1)), patches, jnp.array([[[0, 0], [5, 6]]])).tolist()
    [[63.0, 67.0]]
    """
    if not isinstance(f, CutFunction):
        raise InputError(f"The packed estimator needs a CutFunction, which names the cut; got {type(f).__name__}.")
    return Packed(f)


@dataclass(frozen=True, eq=False)
class Packed:
    """The callable that `packed(f)` returns."""

    f: CutFunction

    def __call__(self, image: Image, patches: Patches, corners: Corners) -> PyTree:
        return self.prepare(image)(patches, corners)

    def prepare(self, image: Image, batch_size: int = 1) -> "Linearized":
        """Linearizes the suffixes at the clean `image`. Calls of `batch_size` passes reuse its compilation."""
        if np.ndim(image) != 3:
            raise InputError(f"image must be one image, [height, width, channels]; got shape {np.shape(image)}.")
        images = jnp.broadcast_to(image, (batch_size, *np.shape(image)))
        branches = [_linearize_branch(Branch(*branch), images) for branch in self.f.branches]
        readout = convert_to_pytree(self.f.readout, *(branch.linearization.outputs for branch in branches))
        return Linearized(jnp.asarray(image), branches, readout)


class _Linearization(NamedTuple):
    boxes: list[Float[np.ndarray, "2 2"]]
    features: list[Float[Array, "rows columns ..."]]
    rectifier_inputs: RectifierMaps
    jacobians: list[Float[Array, "positions outputs channels"]]
    """At the features, and then at the outputs of the ReLUs."""
    outputs: Float[Array, " outputs"]


class _LinearizedBranch(NamedTuple):
    prefix: Callable[[Array], PyTree]
    suffix: Callable[[PyTree], Array]
    linearization: _Linearization


class Linearized(NamedTuple):
    """A function of `(patches, corners)`, and a pytree of the weights, clean features and Jacobians that it reads."""

    image: Float[Array, "height width channels"]
    branches: Sequence[_LinearizedBranch]
    readout: Callable[..., PyTree]

    def __call__(self, patches: Patches, corners: Corners) -> PyTree:
        images = _write_patches(self.image, patches, corners)
        outputs = [_estimate_outputs(branch, images, patches, corners) for branch in self.branches]
        return _apply_readout(self.readout, outputs)

    def evaluate_exactly(self, patches: Patches, corners: Corners) -> PyTree:
        """Returns the exact outputs, [passes, 1, ...], of the images that have all the patches of a pass."""
        images = _write_patches(self.image, patches, corners)
        outputs = [_apply_suffix(branch.suffix, _apply_to_batch(branch.prefix, images))[0] for branch in self.branches]
        return _apply_readout(self.readout, [output[:, None] for output in outputs])

    def evaluate_clean(self) -> PyTree:
        """Returns the outputs of the clean image."""
        return _call_jitted(self.readout, *(branch.linearization.outputs for branch in self.branches))

    @property
    def has_rectifiers(self) -> bool:
        """Whether a pass continues past the cut, for the residuals of ReLUs."""
        return any(any(branch.linearization.rectifier_inputs) for branch in self.branches)

    @property
    def cell_size(self) -> float:
        """The largest distance between neighboring positions of a feature map, in pixels of the image."""
        return max(
            float(np.max(np.asarray(box)[1] * self.image.shape[:2] / features.shape[:2]))
            for _, _, linearization in self.branches
            for box, features in zip(linearization.boxes, linearization.features, strict=True)
        )


def _linearize_branch(branch: Branch, images: Float[Array, "batch height width channels"]) -> _LinearizedBranch:
    prefix = convert_to_pytree(branch.prefix, jax.ShapeDtypeStruct(images.shape[1:], images.dtype))
    features = _select_first(feature_batch := _apply_to_batch(prefix, images))
    if any(maps.ndim < 2 for maps in jax.tree.leaves(features)):
        shapes = [maps.shape for maps in jax.tree.leaves(features)]
        raise InputError(f"A prefix must return feature maps, [rows, columns, ...]; got shapes {shapes}.")
    suffix = convert_to_pytree(branch.suffix, features)
    outputs, rectifier_inputs = _select_first(_apply_suffix(suffix, feature_batch))
    batch_bytes = len(images) * count_bytes(rectifier_inputs)
    if jnp.ndim(outputs) != 1:
        raise InputError(f"A suffix must return a vector, such as logits; got shape {jnp.shape(outputs)}.")
    max_size = _MAX_RECTIFIER_JACOBIAN_SIZE // len(outputs) // max(sum(map(bool, rectifier_inputs)), 1)
    rectifier_inputs = [maps[: bisect(list(accumulate(map(np.size, maps))), max_size)] for maps in rectifier_inputs]
    jacobian_bytes = len(outputs) * count_bytes((features, rectifier_inputs))
    require_bytes(2 * (jacobian_bytes + batch_bytes), "The Jacobian at the cut", "Use the exact sweep.")
    row_batches = [
        _compute_jacobian_rows(suffix, features, rectifier_inputs, start)
        for start in range(0, len(outputs), _JACOBIAN_BATCH_SIZE)
    ]
    jacobians = [jnp.concatenate(rows, axis=1) for rows in zip(*row_batches, strict=True)]
    boxes = jax.tree.leaves(jax.tree.broadcast(branch.box, features))
    linearization = _Linearization(boxes, jax.tree.leaves(features), rectifier_inputs, jacobians, outputs)
    return _LinearizedBranch(prefix, suffix, linearization)


def _estimate_outputs(
    branch: _LinearizedBranch, images: Array, patches: Patches, corners: Corners
) -> Float[Array, "passes windows outputs"]:
    features, clean_inputs = _apply_to_batch(branch.prefix, images), branch.linearization.rectifier_inputs
    rectifier_inputs = _apply_suffix(branch.suffix, features)[1] if any(clean_inputs) else clean_inputs
    return _assign_change(
        jax.tree.leaves(features), rectifier_inputs, branch.linearization, patches, corners, np.array(images.shape[1:3])
    )


@jit_persistently
def _apply_suffix(suffix: Callable[[PyTree], Array], batch: PyTree) -> tuple[Array, RectifierMaps]:
    return jax.vmap(partial(apply_with_rectifiers, suffix))(batch)


@jax.jit
def _call_jitted(f: Callable[..., PyTree], *inputs: PyTree) -> PyTree:
    return f(*inputs)


@jit_persistently
def _apply_to_batch(f: Callable[[PyTree], PyTree], batch: PyTree) -> PyTree:
    return jax.vmap(f)(batch)


@jax.jit
def _apply_readout(readout: Callable[..., PyTree], outputs: list[Array]) -> PyTree:
    return jax.vmap(jax.vmap(readout))(*outputs)


@jax.jit
def _select_first(batch: PyTree) -> PyTree:
    return jax.tree.map(lambda array: array[0], batch)


@jit_persistently
def _compute_jacobian_rows(
    suffix: Callable[[PyTree], Array], features: PyTree, rectifier_inputs: RectifierMaps, start: Any
) -> list[Array]:
    """Returns the gradients of a batch of outputs from index `start`, at the features and then at the ReLUs' outputs.

    Rows past the last output are zero.
    """

    def apply_suffix(features: PyTree, offsets: RectifierMaps) -> Array:
        # Without ReLUs, the suffix keeps its custom derivative rules.
        return apply_with_rectifiers(suffix, features, offsets)[0] if any(offsets) else suffix(features)

    outputs, pull_back = jax.vjp(apply_suffix, features, jax.tree.map(jnp.zeros_like, rectifier_inputs))
    indices = start + jnp.arange(min(len(outputs), _JACOBIAN_BATCH_SIZE))
    gradients = jax.vmap(pull_back, out_axes=2)(jax.nn.one_hot(indices, len(outputs), dtype=outputs.dtype))
    return [rows.reshape(math.prod(rows.shape[:2]), len(indices), -1) for rows in jax.tree.leaves(gradients)]


@jax.jit
def _write_patches(image: Array, patches: Array, corners: Array) -> Float[Array, "passes height width channels"]:
    if patches.ndim != 5 or patches.shape[-1] != image.shape[-1] or corners.shape != (*patches.shape[:2], 2):
        raise InputError(
            f"Expected patches of shape [passes, windows, height, width, {image.shape[-1]}] and corners of shape "
            f"[passes, windows, 2]; got {patches.shape} and {corners.shape}."
        )
    dimensions = lax.ScatterDimensionNumbers((1, 2, 3), (), (0, 1))
    write = jax.vmap(lambda patches, corners: lax.scatter(image, corners, patches, dimensions, mode="drop"))
    return write(patches.astype(image.dtype), corners)


@jax.jit
def _assign_change(
    features: list[Array],
    rectifier_inputs: RectifierMaps,
    branch: _Linearization,
    patches: Array,
    corners: Array,
    image_shape: Array,
) -> Float[Array, "passes windows outputs"]:
    """Returns the linearized outputs, with the change at each position shared among the windows near it."""
    changes = list(enumerate(patched - clean[None] for patched, clean in zip(features, branch.features, strict=True)))
    changes += [
        (index, compute_residual(patched, clean[None]))
        for index, clean_maps in enumerate(branch.rectifier_inputs)
        for patched, clean in zip(rectifier_inputs[index], clean_maps, strict=False)
    ]
    contributions: defaultdict[tuple[int, ...], Any] = defaultdict(float)
    for (index, change), jacobian in zip(changes, branch.jacobians, strict=True):
        by_position = change.reshape(len(change), len(jacobian), -1).swapaxes(0, 1)
        contributions[index, *change.shape[1:3]] += jnp.einsum("pkc,pbc->pkb", jacobian, by_position)

    patch_shape = np.array(patches.shape[2:4])
    centers = corners + patch_shape[None, None] / 2
    outputs = branch.outputs[None, None]
    for (index, *grid_shape), contribution in contributions.items():
        box_corner, box_extent = branch.boxes[index] * image_shape[None]
        fractions = (np.indices(grid_shape).reshape(2, -1).T + 0.5) / grid_shape
        positions = box_corner[None] + fractions * box_extent[None]
        offsets = (centers[:, :, None] - positions[None, None]) / (_SPREAD * patch_shape[None, None, None])
        # If each effect has a Gaussian profile of variance, these shares minimize the expected squared error.
        shares = jax.nn.softmax(-0.5 * jnp.sum(offsets**2, axis=-1), axis=1)
        outputs += jnp.einsum("bwp,pkb->bwk", shares, contribution[:, : len(branch.outputs)])
    return outputs
