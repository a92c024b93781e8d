"""A U-Net that also reads a frozen, pretrained backbone's feature maps. It needs few masks and few epochs."""

from typing import NamedTuple

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from mdjax.networks.backbone import Backbone
from mdjax.networks.layers import BatchNorm
from mdjax.networks.unet import UNet

DROPOUT = 0.1


class Guidance(NamedTuple):
    images: Float[Array, "batch height width 3"]
    maps: list[Float[Array, "batch _ _ _"]]
    """The backbone's last feature map at each resolution."""


class Guide(nn.Module):
    backbone: Backbone

    def __call__(self, images: Float[Array, "batch height width 3"]) -> Guidance:
        stages = self.backbone.stages(images)
        maps = [self.backbone.over_image(index, stage.output) for index, stage in enumerate(stages)]
        return Guidance(images, list({feature_map.shape[1:3]: feature_map for feature_map in maps}.values()))


class GuidedUNet(nn.Module):
    """Returns a logit per pixel of the guide's images, computed at half resolution and upsampled."""

    unet: UNet

    @nn.compact
    def __call__(self, guidance: Guidance, train: bool = False) -> Float[Array, "batch height width"]:
        batch, height, width, _ = guidance.images.shape
        downsampled = guidance.images.reshape(batch, height // 2, 2, width // 2, 2, 3).mean((2, 4))
        maps = [BatchNorm(x.shape[-1], name=f"norm{index}")(x, train) for index, x in enumerate(guidance.maps)]
        context = [nn.Dropout(DROPOUT, (1, 2), deterministic=not train)(x) for x in maps]
        return jax.image.resize(self.unet(downsampled, train, context), (batch, height, width), "linear")
