"""A classifier of one image as a prefix and a suffix, which meet after a stage of its backbone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate, takewhile
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mdjax.networks.backbone import Backbone
from mdjax.networks.head import FLIP_AXES, Classifier
from mdjax.networks.pooling import average_pool, pool_global_and_center
from mdjax.networks.variables import Variables, get_child_variables

CutFeatures = list[Float[Array, "_rows _columns flips _channels"]]
"""The taps that the head reads before the cut, then the last stage's output. Each is in the image's orientation."""

CUT_STRIDES = (8, 16)
"""Before stride 8 the rest of a network is too nonlinear. After 16 a window's effect covers much of the image."""


@cache
def find_cuts(backbone: Backbone, size: int) -> tuple[int, ...]:
    """Returns, for each of `CUT_STRIDES`, the number of leading stages that keep that resolution, or else 1.

    It is empty if the first stage's output is not aligned with the image, as a transformer's tokens are not.
    """
    images = jax.ShapeDtypeStruct((1, size, size, 3), jnp.float32)
    stages, _ = jax.eval_shape(partial(backbone.init_with_output, method="stages"), jax.random.key(0), images)
    is_aligned = [
        jax.eval_shape(partial(backbone.over_image, index), output).shape == output.shape
        for index, (output, _) in enumerate(stages[: backbone.num_spatial_stages])
    ]
    # Unpadded convolutions shrink a feature map, so the stride is rounded to a power of 2.
    strides = [
        2 ** round(math.log2(size / stage.output.shape[1]))
        for stage, _ in zip(stages, takewhile(bool, is_aligned), strict=False)
    ]
    cuts = [max(sum(stride <= max_stride for stride in strides), 1) for max_stride in CUT_STRIDES]
    return tuple(dict.fromkeys(cuts)) if strides else ()


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ClassifierPrefix:
    """The first `cut` stages, for a `ClassifierSuffix` with the same fields."""

    variables: Variables
    network: Classifier = field(metadata={"static": True})
    cut: int = field(metadata={"static": True})
    output_name: str = field(default="logits", metadata={"static": True})

    def __call__(self, image: Float[Array, "height width 3"]) -> CutFeatures:
        images = _apply_flips(jnp.broadcast_to(image, (_count_flips(self.network), *image.shape)))
        backbone = self.network.backbone.clone(stop=self.cut)
        stages: Any = backbone.apply(get_child_variables("backbone", self.variables), images, method="stages")
        taps = [stage.tap for stage in stages] if self.network.pool_all_stages else []
        if _projects_taps(self.network, self.output_name):
            taps = _project_taps(taps, _compute_head_matrix(self.variables, self.network))
        return [jnp.moveaxis(_apply_flips(maps), 0, 2) for maps in (*taps, stages[-1].output)]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class ClassifierSuffix:
    """The stages from `cut` on, and the head. It returns the field `output_name` of `Outputs`."""

    variables: Variables
    network: Classifier = field(metadata={"static": True})
    cut: int = field(metadata={"static": True})
    output_name: str = field(default="logits", metadata={"static": True})

    def __call__(self, features: CutFeatures) -> Float[Array, " outputs"]:
        *taps, x = (_apply_flips(jnp.moveaxis(maps, 2, 0)) for maps in features)
        backbone = self.network.backbone.clone(start=self.cut)
        stages: Any = backbone.apply(get_child_variables("backbone", self.variables), x, method="stages")
        if _projects_taps(self.network, self.output_name):
            matrix, later_taps = _compute_head_matrix(self.variables, self.network), [stage.tap for stage in stages]
            later_taps = _project_taps(later_taps, matrix[..., matrix.shape[-1] - _count_channels(later_taps) :])
            pooled_zeros = jnp.zeros((1, matrix[0].size))
            intercepts = _apply_head(self.variables, self.network, pooled_zeros).logits[0]
            return intercepts + jnp.stack([_pool_projected_tap(tap) for tap in (*taps, *later_taps)]).sum(0).mean(0)
        if self.network.pool_all_stages:
            pooled = pool_global_and_center([*taps, *(stage.tap for stage in stages)])
        else:
            pooled = average_pool(stages[-1].output if stages else x)
        return getattr(_apply_head(self.variables, self.network, pooled), self.output_name).mean(axis=0)


def _projects_taps(network: Classifier, output_name: str) -> bool:
    """Returns whether the output is affine in the taps, whose many channels then reduce to two for each class."""
    return network.pool_all_stages and not network.head.hidden and output_name == "logits"


def _apply_head(variables: Variables, network: Classifier, pooled: Array) -> Any:
    return network.head.apply(get_child_variables("head", variables), pooled)


def _compute_head_matrix(variables: Variables, network: Classifier) -> Float[Array, "classes 2 channels"]:
    """Returns an affine head's weights for the global and the central means of all taps."""
    pooled = jnp.zeros(len(variables["params"]["head"]["logits"]["kernel"]))
    matrix = jax.jacrev(lambda pooled: _apply_head(variables, network, pooled[None]).logits[0])(pooled)
    return matrix.reshape(len(matrix), 2, -1)


def _count_channels(taps: Sequence[Array]) -> int:
    return sum(tap.shape[-1] for tap in taps)


def _project_taps(taps: Sequence[Array], matrix: Array) -> list[Float[Array, "flips _ _ 2*classes"]]:
    """Multiplies each tap by its channels of `matrix`, starting from the first."""
    blocks = jnp.split(matrix, list(accumulate(tap.shape[-1] for tap in taps)), axis=-1)
    return [tap @ block.reshape(-1, tap.shape[-1]).T for tap, block in zip(taps, blocks, strict=False)]


def _pool_projected_tap(tap: Array) -> Float[Array, "flips classes"]:
    """Adds the global mean of the channels for global means to the central mean of those for central means."""
    return jnp.einsum("bwkw->bk", pool_global_and_center([tap]).reshape(len(tap), 2, -1, 2))


def _count_flips(network: Classifier) -> int:
    return len(FLIP_AXES) if network.average_flips else 1


def _apply_flips(batch: Array) -> Array:
    """Applies the i-th of `FLIP_AXES` to the i-th element. It is its own inverse."""
    if len(batch) == 1:
        return batch
    return jnp.concatenate([jnp.flip(batch[index, None], axes) for index, axes in enumerate(FLIP_AXES)])
