"""ResNet (He et al., 2016), striding in the 3x3 convolution as torchvision does, with its wide, grouped and D variants.

The stages are the stem and the blocks of each resolution.
"""

from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array

from mdjax.networks.backbone import Backbone
from mdjax.networks.layers import apply_conv_norm, apply_stem

_DEEP_STEM_NAMES = (("conv1.0", "conv1.1"), ("conv1.3", "conv1.4"), ("conv1.6", "bn1"))


class Block(nn.Module):
    widths: tuple[int, ...]
    """Of two 3x3 convolutions, or of a bottleneck's 1x1, 3x3 and 1x1."""
    stride: int
    groups: int
    has_pooled_shortcut: bool

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        y, sizes = x, (3, 3) if len(self.widths) == 2 else (1, 3, 1)
        for index, (width, size) in enumerate(zip(self.widths, sizes, strict=True)):
            stride, groups = (self.stride, self.groups) if index == sizes.index(3) else (1, 1)
            names = (f"conv{index + 1}", f"bn{index + 1}")
            y = apply_conv_norm(
                nn.relu(y) if index else y, width, size, train, names=names, stride=stride, groups=groups
            )
        return nn.relu((x if x.shape == y.shape else self._project_shortcut(x, train)) + y)

    @nn.nowrap
    def _project_shortcut(self, x: Array, train: bool) -> Array:
        outputs = self.widths[-1]
        if not self.has_pooled_shortcut:
            return apply_conv_norm(x, outputs, 1, train, names=("downsample.0", "downsample.1"), stride=self.stride)
        if self.stride > 1:
            x = nn.avg_pool(x, (2, 2), (2, 2), "SAME", count_include_pad=False).astype(x.dtype)
        return apply_conv_norm(x, outputs, 1, train, names=("downsample.1", "downsample.2"))


class ResNet(Backbone):
    blocks: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    bottleneck_width: int | None = None
    """The channels of the first bottleneck's 3x3 convolution, if they differ from `width`."""
    has_bottlenecks: bool = True
    groups: int = 1
    deep_stem: tuple[int, int, int] | None = None
    """The widths of three 3x3 convolutions that replace the 7x7 one."""
    has_pooled_shortcuts: bool = False
    """Whether a shortcut downsamples by average pooling, instead of by its stride."""

    unused_tensors: ClassVar[tuple[str, ...]] = ("fc.",)

    @property
    def num_stages(self) -> int:
        return 1 + len(self.blocks)

    def stage(self, index: int, x: Array, train: bool) -> Array:
        if index == 0 and self.deep_stem:
            return apply_stem(x, self.deep_stem, train, names=_DEEP_STEM_NAMES)
        if index == 0:
            return apply_stem(x, [self.width], train, names=[("conv1", "bn1")])
        width, inner_width = (base * 2 ** (index - 1) for base in (self.width, self.bottleneck_width or self.width))
        widths = (inner_width, inner_width, 4 * width) if self.has_bottlenecks else (width, width)
        for block_index in range(self.blocks[index - 1]):
            stride = 2 if block_index == 0 and index > 1 else 1
            block = Block(widths, stride, self.groups, self.has_pooled_shortcuts, name=f"layer{index}.{block_index}")
            x = block(x, train)
        return x
