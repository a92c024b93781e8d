"""Xception (Chollet, 2017). The stages are the stem, 12 residual blocks and the two final convolutions."""

from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array

from mdjax.networks.backbone import SYMMETRIC_SCALE, Backbone, PixelScale
from mdjax.networks.backbones.depthwise import Depthwise
from mdjax.networks.layers import apply_conv_norm


def _apply_separable_conv(x: Array, outputs: int, train: bool, *, names: tuple[str, str]) -> Array:
    """Applies a 3x3 depthwise convolution, a 1x1 pointwise convolution and batch norm."""
    x = Depthwise(3, name=f"{names[0]}.conv1")(x)
    return apply_conv_norm(x, outputs, 1, train, names=(f"{names[0]}.pointwise", names[1]))


class Block(nn.Module):
    """Separable convolutions with a shortcut. A block that changes the channel count also downsamples by 2."""

    widths: tuple[int, ...]
    start_with_relu: bool

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        y = x
        for n, width in enumerate(self.widths):
            # timm numbers the activations, convolutions and norms in one sequence.
            layer_index = 3 * n + self.start_with_relu
            y = _apply_separable_conv(
                nn.relu(y) if layer_index else y, width, train, names=(f"rep.{layer_index}", f"rep.{layer_index + 1}")
            )
        if y.shape == x.shape:
            return x + y
        shortcut = apply_conv_norm(x, y.shape[-1], 1, train, names=("skip", "skipbn"), stride=2)
        return shortcut + nn.max_pool(y, (3, 3), (2, 2), ((1, 1), (1, 1)))


class Xception(Backbone):
    stem: tuple[int, ...] = (32, 64)
    blocks: tuple[tuple[int, ...], ...] = ((128, 128), (256, 256), (728, 728), *[(728, 728, 728)] * 8, (728, 1024))
    exit_widths: tuple[int, ...] = (1536, 2048)

    pixel_scale: ClassVar[PixelScale] = SYMMETRIC_SCALE
    unused_tensors: ClassVar[tuple[str, ...]] = ("fc.",)

    @property
    def min_size(self) -> int:
        return 7

    @property
    def num_stages(self) -> int:
        return len(self.blocks) + 2

    def stage(self, index: int, x: Array, train: bool) -> Array:
        if index == 0:
            for n, (width, stride) in enumerate(zip(self.stem, (2, 1), strict=True), start=1):
                x = nn.relu(
                    apply_conv_norm(x, width, 3, train, names=(f"conv{n}", f"bn{n}"), stride=stride, padded=False)
                )
            return x
        if index <= len(self.blocks):
            return Block(self.blocks[index - 1], start_with_relu=index > 1, name=f"block{index}")(x, train)
        for n, width in enumerate(self.exit_widths, start=3):
            x = nn.relu(_apply_separable_conv(x, width, train, names=(f"conv{n}", f"bn{n}")))
        return x
