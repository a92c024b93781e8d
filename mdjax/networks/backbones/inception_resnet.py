"""Inception-ResNet-v2 (Szegedy et al., 2017). The stages are the stem, 43 blocks and the final convolution."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from mdjax.networks.backbone import SYMMETRIC_SCALE, Backbone, PixelScale
from mdjax.networks.backbones.inception_layers import (
    MIN_SIZE,
    ConvSpec,
    apply_conv_chain,
    apply_inception_stem,
    apply_pooling_branch,
    create_downsampling_conv,
    downsample_max_pool,
)

Branches = Sequence[Sequence[ConvSpec]]

_STEM = ("conv2d_1a", "conv2d_2a", "conv2d_2b", "conv2d_3b", "conv2d_4a")
_INCEPTION_A = [[ConvSpec(96)], [ConvSpec(48), ConvSpec(64, 5)], [ConvSpec(64), ConvSpec(96, 3), ConvSpec(96, 3)]]
_RESIDUAL_A = [[ConvSpec(32)], [ConvSpec(32), ConvSpec(32, 3)], [ConvSpec(32), ConvSpec(48, 3), ConvSpec(64, 3)]]
_REDUCTION_A = [[create_downsampling_conv(384)], [ConvSpec(256), ConvSpec(256, 3), create_downsampling_conv(384)]]
_RESIDUAL_B = [[ConvSpec(192)], [ConvSpec(128), ConvSpec(160, (1, 7)), ConvSpec(192, (7, 1))]]
_REDUCTION_B = [
    [ConvSpec(256), create_downsampling_conv(384)],
    [ConvSpec(256), create_downsampling_conv(288)],
    [ConvSpec(256), ConvSpec(288, 3), create_downsampling_conv(320)],
]
_RESIDUAL_C = [[ConvSpec(192)], [ConvSpec(192), ConvSpec(224, (1, 3)), ConvSpec(256, (3, 1))]]


def _apply_branches(branches: Branches, block: str, x: Array, train: bool) -> list[Array]:
    outputs = []
    for branch_index, specs in enumerate(branches):
        name = f"{block}.branch{branch_index}"
        names = [f"{name}.{n}" for n in range(len(specs))] if len(specs) > 1 else [name]
        outputs.append(apply_conv_chain(x, specs, names, train))
    return outputs


def _apply_inception_a(block: str, x: Array, train: bool) -> Array:
    average = apply_pooling_branch(x, 64, f"{block}.branch3.1", train, count_padding=False)
    return jnp.concatenate([*_apply_branches(_INCEPTION_A, block, x, train), average], axis=-1)


def _apply_reduction(branches: Branches, block: str, x: Array, train: bool) -> Array:
    return jnp.concatenate([*_apply_branches(branches, block, x, train), downsample_max_pool(x)], axis=-1)


def _apply_residual(branches: Branches, scale: float, block: str, x: Array, train: bool, *, relu: bool = True) -> Array:
    mixed = jnp.concatenate(_apply_branches(branches, block, x, train), axis=-1)
    x = x + scale * nn.Conv(x.shape[-1], (1, 1), dtype=x.dtype, name=f"{block}.conv2d")(mixed)
    return nn.relu(x) if relu else x


_STAGES: Sequence[Callable[[Array, bool], Array]] = [
    lambda x, train: apply_inception_stem(x, _STEM, train),
    partial(_apply_inception_a, "mixed_5b"),
    *(partial(_apply_residual, _RESIDUAL_A, 0.17, f"repeat.{n}") for n in range(10)),
    partial(_apply_reduction, _REDUCTION_A, "mixed_6a"),
    *(partial(_apply_residual, _RESIDUAL_B, 0.1, f"repeat_1.{n}") for n in range(20)),
    partial(_apply_reduction, _REDUCTION_B, "mixed_7a"),
    *(partial(_apply_residual, _RESIDUAL_C, 0.2, f"repeat_2.{n}") for n in range(9)),
    partial(_apply_residual, _RESIDUAL_C, 1.0, "block8", relu=False),
    lambda x, train: apply_conv_chain(x, [ConvSpec(1536)], ["conv2d_7b"], train),
]


class InceptionResNetV2(Backbone):
    pixel_scale: ClassVar[PixelScale] = SYMMETRIC_SCALE
    unused_tensors: ClassVar[tuple[str, ...]] = ("classif.",)

    @property
    def min_size(self) -> int:
        return MIN_SIZE

    @property
    def num_stages(self) -> int:
        return len(_STAGES)

    def stage(self, index: int, x: Array, train: bool) -> Array:
        return _STAGES[index](x, train)
