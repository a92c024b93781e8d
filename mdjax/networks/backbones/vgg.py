"""VGG (Simonyan and Zisserman, 2015). The stages are the five convolution blocks, then the two dense layers."""

from typing import ClassVar

import flax.linen as nn
from jaxtyping import Array

from mdjax.networks.backbone import Backbone
from mdjax.networks.layers import BatchNorm


class VGG(Backbone):
    depths: tuple[int, ...] = (2, 2, 3, 3, 3)
    widths: tuple[int, ...] = (64, 128, 256, 512, 512)
    dense_width: int = 4096
    has_batch_norm: bool = False

    unused_tensors: ClassVar[tuple[str, ...]] = ("head.fc.",)

    @property
    def min_size(self) -> int:
        return 7 * 2 ** len(self.depths)

    @property
    def num_stages(self) -> int:
        return len(self.depths) + 1

    @property
    def num_spatial_stages(self) -> int:
        return len(self.depths)

    def stage(self, index: int, x: Array, train: bool) -> Array:
        if index == len(self.depths):
            # As convolutions, the dense layers also take images larger than 224 px.
            for name, size in (("pre_logits.fc1", 7), ("pre_logits.fc2", 1)):
                x = nn.relu(nn.Conv(self.dense_width, (size, size), padding="VALID", dtype=self.dtype, name=name)(x))
            return x
        for n in range(self.depths[index]):
            # timm numbers the convolutions, norms, activations and poolings in one sequence.
            layer_index = (2 + self.has_batch_norm) * (sum(self.depths[:index]) + n) + index
            x = nn.Conv(self.widths[index], (3, 3), padding=1, dtype=self.dtype, name=f"features.{layer_index}")(x)
            if self.has_batch_norm:
                x = BatchNorm(x.shape[-1], name=f"features.{layer_index + 1}")(x, train)
            x = nn.relu(x)
        return nn.max_pool(x, (2, 2), (2, 2))
