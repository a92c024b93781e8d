"""Layers shared by Inception-v3 and Inception-ResNet-v2: chains of convolution, batch norm and ReLU."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import flax.linen as nn
from jaxtyping import Array

from mdjax.networks.layers import BatchNorm, Conv, apply_conv_norm

EPSILON = 1e-3
MIN_SIZE = 75


class ConvSpec(NamedTuple):
    outputs: int
    size: int | tuple[int, int] = 1
    stride: int = 1
    padded: bool = True


def create_downsampling_conv(outputs: int) -> ConvSpec:
    return ConvSpec(outputs, 3, stride=2, padded=False)


def downsample_max_pool(x: Array) -> Array:
    """Applies the max pooling whose output grid matches that of `create_downsampling_conv`."""
    return nn.max_pool(x, (3, 3), (2, 2))


def apply_conv_chain(x: Array, specs: Sequence[ConvSpec], names: Iterable[str], train: bool) -> Array:
    for (outputs, size, stride, padded), name in zip(specs, names, strict=True):
        layers = (f"{name}.conv", f"{name}.bn")
        x = nn.relu(
            apply_conv_norm(x, outputs, size, train, names=layers, stride=stride, padded=padded, epsilon=EPSILON)
        )
    return x


def apply_pooling_branch(x: Array, outputs: int, name: str, train: bool, *, count_padding: bool) -> Array:
    """Applies 3x3 average pooling and a 1x1 convolution. They commute, and convolving first pools fewer channels."""
    y = Conv(x.shape[-1], outputs, 1, name=f"{name}.conv")(x)
    y = nn.avg_pool(y, (3, 3), padding="SAME", count_include_pad=count_padding).astype(x.dtype)
    return nn.relu(BatchNorm(outputs, EPSILON, name=f"{name}.bn")(y, train))


def apply_inception_stem(x: Array, names: Sequence[str], train: bool) -> Array:
    """Applies five convolutions and two pooling layers, which downsample by about 8."""
    x = downsample_max_pool(
        apply_conv_chain(
            x, [create_downsampling_conv(32), ConvSpec(32, 3, padded=False), ConvSpec(64, 3)], names[:3], train
        )
    )
    return downsample_max_pool(apply_conv_chain(x, [ConvSpec(80), ConvSpec(192, 3, padded=False)], names[3:], train))
