"""DenseNet (Huang et al., 2017). The stages are the stem and each dense block with its transition."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from mdjax.networks.backbone import Backbone
from mdjax.networks.backbones.dense_block import apply_dense_block, create_dense_layer
from mdjax.networks.layers import BatchNorm, Conv, Moments, apply_stem


class _Layer(NamedTuple):
    norm1: BatchNorm
    conv1: Conv
    norm2: BatchNorm
    conv2: Conv


class DenseNet(Backbone):
    blocks: tuple[int, ...] = (6, 12, 48, 32)
    growth: int = 32
    has_deep_stem: bool = False
    share_statistics: bool = True
    """Whether to train with `apply_dense_block`. The reference form is equivalent and slower, but supports `jvp`."""

    @property
    def num_stages(self) -> int:
        return 1 + len(self.blocks)

    def stage(self, index: int, x: Array, train: bool) -> Array:
        if index == 0:
            widths = (self.growth, self.growth, 2 * self.growth) if self.has_deep_stem else (2 * self.growth,)
            names = [(f"features.conv{n}", f"features.norm{n}") for n in range(len(widths))]
            return apply_stem(x, widths, train, names=names)
        depth, is_last = self.blocks[index - 1], index == len(self.blocks)
        layers = [
            self._create_layer(f"features.denseblock{index}.denselayer{n + 1}", x.shape[-1] + n * self.growth)
            for n in range(depth)
        ]
        width = x.shape[-1] + depth * self.growth
        final_norm = BatchNorm(width, name="features.norm5" if is_last else f"features.transition{index}.norm")
        if train and self.share_statistics:
            x = nn.relu(_apply_shared_statistics_block(x, layers, final_norm))
        else:
            x = nn.relu(_apply_reference_block(x, layers, final_norm, train))
        if is_last:
            return x
        # Average pooling commutes with a 1x1 convolution, and pooling first cuts the product's cost by 4.
        return Conv(width, width // 2, 1, name=f"features.transition{index}.conv")(nn.avg_pool(x, (2, 2), (2, 2)))

    def _create_layer(self, name: str, inputs: int) -> _Layer:
        bottleneck = 4 * self.growth
        return _Layer(
            BatchNorm(inputs, name=f"{name}.norm1"),
            Conv(inputs, bottleneck, 1, name=f"{name}.conv1"),
            BatchNorm(bottleneck, name=f"{name}.norm2"),
            Conv(bottleneck, self.growth, 3, name=f"{name}.conv2"),
        )


def _apply_reference_block(x: Array, layers: list[_Layer], final_norm: BatchNorm, train: bool) -> Array:
    for norm1, conv1, norm2, conv2 in layers:
        bottleneck = conv1(nn.relu(norm1(x, train)))
        x = jnp.concatenate([x, conv2(nn.relu(norm2(bottleneck, train)))], axis=-1)
    return final_norm(x, train)


def _apply_shared_statistics_block(x: Array, layers: list[_Layer], final_norm: BatchNorm) -> Array:
    weights = [
        create_dense_layer(norm1.get_affine(), conv1.kernel, norm2.get_affine(), conv2.kernel)
        for norm1, conv1, norm2, conv2 in layers
    ]
    standardized, moments, bottlenecks = apply_dense_block(x, weights)
    for layer, bottleneck in zip(layers, bottlenecks, strict=True):
        layer.norm1.update_statistics(Moments(*(values[: layer.norm1.channels] for values in moments)))
        layer.norm2.update_statistics(bottleneck)
    final_norm.update_statistics(moments)
    return final_norm.get_affine()(standardized)
