"""EfficientNet (Tan and Le, 2019) and EfficientNetV2 (Tan and Le, 2021).

The stages are the stem, each block and the final convolution.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mdjax.networks.backbone import Backbone, TensorLayout
from mdjax.networks.backbones.depthwise import Depthwise
from mdjax.networks.backbones.token_layers import apply_dense
from mdjax.networks.layers import EPSILON, BatchNorm, Padding, apply_conv_norm

TENSORFLOW_EPSILON = 1e-3


class Level(NamedTuple):
    """Consecutive blocks with the same `width`. Only the first has the `stride`."""

    kind: Literal["conv", "fused", "separable", "inverted"]
    """A convolution; Fused-MBConv; MBConv without its expansion; or MBConv, the inverted residual."""
    depth: int
    width: int
    stride: int = 1
    expansion: int = 1
    size: int = 3


class Block(nn.Module):
    level: Level
    stride: int
    padded: Padding
    epsilon: float

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        level, stride = self.level, self.stride
        conv_norm = partial(apply_conv_norm, train=train, padded=self.padded, epsilon=self.epsilon)
        expanded_width, squeezed_width = level.expansion * x.shape[-1], round(x.shape[-1] / 4)
        match level.kind:
            case "conv":
                y = nn.silu(conv_norm(x, level.width, level.size, names=("conv", "bn1"), stride=stride))
            case "fused":
                y = nn.silu(conv_norm(x, expanded_width, level.size, names=("conv_exp", "bn1"), stride=stride))
                y = conv_norm(y, level.width, 1, names=("conv_pwl", "bn2"))
            case "separable":
                y = _apply_squeeze_excitation(self._apply_depthwise(x, train, "bn1"), squeezed_width)
                y = conv_norm(y, level.width, 1, names=("conv_pw", "bn2"))
            case "inverted":
                y = nn.silu(conv_norm(x, expanded_width, 1, names=("conv_pw", "bn1")))
                y = _apply_squeeze_excitation(self._apply_depthwise(y, train, "bn2"), squeezed_width)
                y = conv_norm(y, level.width, 1, names=("conv_pwl", "bn3"))
        return x + y if stride == 1 and x.shape == y.shape else y

    @nn.nowrap
    def _apply_depthwise(self, x: Array, train: bool, norm_name: str) -> Array:
        x = Depthwise(self.level.size, stride=self.stride, padded=self.padded, name="conv_dw")(x)
        return nn.silu(BatchNorm(x.shape[-1], self.epsilon, name=norm_name)(x, train))


def _apply_squeeze_excitation(x: Array, squeezed_width: int) -> Array:
    """Gates each channel by a function of all the channels' means over the image."""
    means = x.mean((1, 2), dtype=jnp.float32, keepdims=True).astype(x.dtype)
    squeezed = nn.silu(apply_dense(means, squeezed_width, "se.conv_reduce"))
    return x * nn.sigmoid(apply_dense(squeezed, x.shape[-1], "se.conv_expand"))


class EfficientNet(Backbone):
    levels: tuple[Level, ...] = ()
    stem_width: int = 32
    final_width: int = 1280
    is_from_tensorflow: bool = False
    """Whether it has TensorFlow's `SAME` padding and batch norm epsilon, as timm's `tf_` variants do."""

    @property
    def tensor_layouts(self) -> tuple[TensorLayout, ...]:
        return (TensorLayout(has_pointwise_convs=True),)

    @property
    def num_stages(self) -> int:
        return 2 + sum(level.depth for level in self.levels)

    def stage(self, index: int, x: Array, train: bool) -> Array:
        padded: Padding = "SAME" if self.is_from_tensorflow else True
        epsilon = TENSORFLOW_EPSILON if self.is_from_tensorflow else EPSILON
        conv_norm = partial(apply_conv_norm, train=train, padded=padded, epsilon=epsilon)
        if index == 0:
            return nn.silu(conv_norm(x, self.stem_width, 3, names=("conv_stem", "bn1"), stride=2))
        if index == self.num_stages - 1:
            return nn.silu(conv_norm(x, self.final_width, 1, names=("conv_head", "bn2")))
        level_index, block_index = [
            (level_index, block_index)
            for level_index, level in enumerate(self.levels)
            for block_index in range(level.depth)
        ][index - 1]
        level = self.levels[level_index]
        stride = 1 if block_index else level.stride
        return Block(level, stride, padded, epsilon, name=f"blocks.{level_index}.{block_index}")(x, train)


def scale_efficientnet(
    base: EfficientNet, width_factor: float, depth_factor: float | Sequence[float], *, min_fraction: float = 0.9
) -> EfficientNet:
    """Returns `base` with compound scaling. `depth_factor` is one value, or one for each level.

    Each width is rounded to the nearest multiple of 8, or up where that would leave less than `min_fraction` of it.
    """

    def scale_width(width: int) -> int:
        rounded = int(width * width_factor + 4) // 8 * 8
        return rounded + 8 * (rounded < min_fraction * width * width_factor)

    levels = tuple(
        level._replace(depth=math.ceil(level.depth * factor), width=scale_width(level.width))
        for level, factor in zip(base.levels, np.broadcast_to(depth_factor, len(base.levels)), strict=True)
    )
    return base.clone(levels=levels, stem_width=scale_width(base.stem_width), final_width=scale_width(base.final_width))
