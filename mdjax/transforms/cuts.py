"""A function of an image, split at a cut: the feature maps in which a patch's effect is still local."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, PyTree

FULL_IMAGE_BOX = np.array([[0, 0], [1, 1]], np.float32)


class Branch(NamedTuple):
    """One network, as `suffix(prefix(image))`."""

    prefix: Callable[[Array], PyTree]
    """Maps one image to a pytree of feature maps, each [rows, columns, ...] and evenly spread over `box`."""
    suffix: Callable[[PyTree], Float[Array, " outputs"]]
    """Maps those feature maps to a vector, such as logits. It must be differentiable."""
    box: Any = FULL_IMAGE_BOX
    """[[top, left], [height, width]], as fractions of the image, or a pytree of them like the feature maps'."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class CutFunction:
    """The function `readout(*(suffix(prefix(image)) for prefix, suffix in branches))`.

    `packed` linearizes only the suffixes, so `readout` may be any function, such as a softmax or a forest. A callable
    that is a pytree, such as `jax.tree_util.Partial(apply, variables)`, keeps its compilation between images.

    >>> f = CutFunction([(lambda image: image**2, lambda features: features.sum(axis=(0, 1)))], readout=jax.nn.softmax)
    >>> f(np.ones((4, 4, 2), np.float32)).tolist()
    [0.5, 0.5]
    """

    branches: Sequence[Branch | tuple[Callable, Callable]]
    readout: Callable[..., PyTree]

    def __call__(self, image: Array) -> PyTree:
        return self.readout(*(suffix(prefix(image)) for prefix, suffix, *_ in self.branches))


def convert_to_pytree(f: Callable[..., PyTree], *examples: PyTree) -> Callable[..., PyTree]:
    """Returns `f` as a pytree of the arrays that it closes over, which `jit` would otherwise compile as constants."""
    if not jax.tree_util.all_leaves([f]):
        return f
    # A new lambda bypasses JAX's trace cache, which would miss a change in those arrays.
    traced, shapes = jax.make_jaxpr(lambda *inputs: f(*inputs), return_shape=True)(*examples)
    jaxpr, output_tree = traced.jaxpr, jax.tree.structure(shapes)

    def evaluate(constants: Sequence[Array], *inputs: PyTree) -> PyTree:
        return jax.tree.unflatten(output_tree, jax.core.eval_jaxpr(jaxpr, constants, *jax.tree.leaves(inputs)))

    return Partial(evaluate, traced.consts)
