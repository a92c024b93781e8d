"""Inception-v3 (Szegedy et al., 2016), without its auxiliary classifier. The stages are the stem and 11 blocks."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar, NamedTuple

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

ROW_KERNEL, COLUMN_KERNEL = (1, 7), (7, 1)


class _Branches(NamedTuple):
    """Applies the branches of one block to its input, `x`."""

    x: Array
    block: str
    train: bool

    def apply_chain(self, name: str, *specs: ConvSpec) -> Array:
        suffixes = [f"_{n + 1}" for n in range(len(specs))] if len(specs) > 1 else [""]
        names = [f"{self.block}.branch{name}{suffix}" for suffix in suffixes]
        return apply_conv_chain(self.x, specs, names, self.train)

    def apply_forked_chain(self, name: str, *specs: ConvSpec) -> list[Array]:
        """Applies a chain that ends in parallel 1x3 and 3x1 convolutions, and returns both outputs."""
        names = [f"{self.block}.branch{name}_{n + 1}" for n in range(len(specs) + 1)]
        x = apply_conv_chain(self.x, specs, names[:-1], self.train)
        ends = {"a": ConvSpec(384, (1, 3)), "b": ConvSpec(384, (3, 1))}
        return [apply_conv_chain(x, [spec], [names[-1] + letter], self.train) for letter, spec in ends.items()]

    def apply_pooling(self, outputs: int) -> Array:
        return apply_pooling_branch(self.x, outputs, f"{self.block}.branch_pool", self.train, count_padding=True)


def _apply_inception_a(pool_features: int, branch: _Branches) -> list[Array]:
    return [
        branch.apply_chain("1x1", ConvSpec(64)),
        branch.apply_chain("5x5", ConvSpec(48), ConvSpec(64, 5)),
        branch.apply_chain("3x3dbl", ConvSpec(64), ConvSpec(96, 3), ConvSpec(96, 3)),
        branch.apply_pooling(pool_features),
    ]


def _apply_inception_b(branch: _Branches) -> list[Array]:
    return [
        branch.apply_chain("3x3", create_downsampling_conv(384)),
        branch.apply_chain("3x3dbl", ConvSpec(64), ConvSpec(96, 3), create_downsampling_conv(96)),
        downsample_max_pool(branch.x),
    ]


def _apply_inception_c(width: int, branch: _Branches) -> list[Array]:
    row_conv, column_conv = ConvSpec(width, ROW_KERNEL), ConvSpec(width, COLUMN_KERNEL)
    return [
        branch.apply_chain("1x1", ConvSpec(192)),
        branch.apply_chain("7x7", ConvSpec(width), row_conv, ConvSpec(192, COLUMN_KERNEL)),
        branch.apply_chain("7x7dbl", ConvSpec(width), column_conv, row_conv, column_conv, ConvSpec(192, ROW_KERNEL)),
        branch.apply_pooling(192),
    ]


def _apply_inception_d(branch: _Branches) -> list[Array]:
    return [
        branch.apply_chain("3x3", ConvSpec(192), create_downsampling_conv(320)),
        branch.apply_chain(
            "7x7x3",
            ConvSpec(192),
            ConvSpec(192, ROW_KERNEL),
            ConvSpec(192, COLUMN_KERNEL),
            create_downsampling_conv(192),
        ),
        downsample_max_pool(branch.x),
    ]


def _apply_inception_e(branch: _Branches) -> list[Array]:
    return [
        branch.apply_chain("1x1", ConvSpec(320)),
        *branch.apply_forked_chain("3x3", ConvSpec(384)),
        *branch.apply_forked_chain("3x3dbl", ConvSpec(448), ConvSpec(384, 3)),
        branch.apply_pooling(192),
    ]


_STEM = ("Conv2d_1a_3x3", "Conv2d_2a_3x3", "Conv2d_2b_3x3", "Conv2d_3b_1x1", "Conv2d_4a_3x3")
_BLOCKS: Mapping[str, Callable[[_Branches], list[Array]]] = {
    "Mixed_5b": partial(_apply_inception_a, 32),
    "Mixed_5c": partial(_apply_inception_a, 64),
    "Mixed_5d": partial(_apply_inception_a, 64),
    "Mixed_6a": _apply_inception_b,
    "Mixed_6b": partial(_apply_inception_c, 128),
    "Mixed_6c": partial(_apply_inception_c, 160),
    "Mixed_6d": partial(_apply_inception_c, 160),
    "Mixed_6e": partial(_apply_inception_c, 192),
    "Mixed_7a": _apply_inception_d,
    "Mixed_7b": _apply_inception_e,
    "Mixed_7c": _apply_inception_e,
}


class InceptionV3(Backbone):
    pixel_scale: ClassVar[PixelScale] = SYMMETRIC_SCALE
    unused_tensors: ClassVar[tuple[str, ...]] = ("fc.", "AuxLogits.")

    @property
    def min_size(self) -> int:
        return MIN_SIZE

    @property
    def num_stages(self) -> int:
        return 1 + len(_BLOCKS)

    def stage(self, index: int, x: Array, train: bool) -> Array:
        if index == 0:
            return apply_inception_stem(x, _STEM, train)
        name = list(_BLOCKS)[index - 1]
        return jnp.concatenate(_BLOCKS[name](_Branches(x, name, train)), axis=-1)
