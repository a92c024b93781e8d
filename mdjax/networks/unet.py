"""The segmenter: a U-Net whose skips pass through efficient channel attention (Wang et al., 2020)."""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mdjax.errors import InputError
from mdjax.networks.backbone import normalize_pixels
from mdjax.networks.layers import apply_conv_norm


class ECA(nn.Module):
    """Gates each channel by a 1-D convolution over the means of its neighboring channels."""

    @nn.compact
    def __call__(self, x: Float[Array, "batch height width channels"]) -> Float[Array, "batch height width channels"]:
        size = int((math.log2(x.shape[-1]) + 1) / 2) | 1
        means = x.mean((1, 2), dtype=jnp.float32)
        gates = nn.sigmoid(nn.Conv(1, (size,), use_bias=False, name="mix")(means[..., None]))
        return x * gates[:, None, None, :, 0].astype(x.dtype)


class UNet(nn.Module):
    """Returns a logit per pixel. With six widths, five pooling layers reduce 192x256 to 6x8."""

    widths: tuple[int, ...] = (32, 64, 128, 256, 512, 1024)
    attention: bool = True
    dtype: DTypeLike = jnp.float32
    rematerialize: bool = False

    @nn.compact
    def __call__(
        self, images: Float[Array, "batch height width 3"], train: bool = False, context: Sequence[Array] = ()
    ) -> Float[Array, "batch height width"]:
        """Concatenates each feature map in `context` at the level of the same size. The last one must match a level."""
        x = normalize_pixels(images).astype(self.dtype)
        double_conv = nn.remat(_double_conv, static_argnums=(2, 3, 4)) if train and self.rematerialize else _double_conv
        skips, context_by_size = [], {feature_map.shape[1:3]: feature_map for feature_map in context}
        for level, width in enumerate(self.widths[:-1]):
            x = double_conv(self, x, width, train, f"down{level}")
            skips.append(ECA(name=f"skip{level}")(x) if self.attention else x)
            x = _max_pool(x)
            if (features := context_by_size.pop(x.shape[1:3], None)) is not None:
                x = jnp.concatenate([x, nn.Dense(2 * width, dtype=self.dtype, name=f"context{level}")(features)], -1)
        if context and context[-1].shape[1:3] in context_by_size:
            raise InputError(
                f"The guide's last feature map, of size {context[-1].shape[1:3]}, fits no level of the U-Net. "
                "Change the guide's stages, or add widths."
            )
        x = double_conv(self, x, self.widths[-1], train, "bottom")
        for level, skip in reversed(list(enumerate(skips))):
            x = _depth_to_space(nn.Dense(4 * skip.shape[-1], dtype=self.dtype, name=f"unfold{level}")(x))
            x = double_conv(self, jnp.concatenate([x, skip], axis=-1), skip.shape[-1], train, f"up{level}")
        return nn.Dense(1, dtype=jnp.float32, name="logits")(x)[..., 0]


def _double_conv(_: UNet, x: Array, width: int, train: bool, name: str) -> Array:
    """Applies two 3x3 conv-norm-ReLU layers. The first argument tells `nn.remat` which module owns the variables."""
    for index in (1, 2):
        x = nn.relu(apply_conv_norm(x, width, 3, train, names=(f"{name}.conv{index}", f"{name}.norm{index}")))
    return x


def _max_pool(x: Array) -> Array:
    batch, height, width, channels = x.shape
    return x.reshape(batch, height // 2, 2, width // 2, 2, channels).max((2, 4))


def _depth_to_space(x: Array) -> Array:
    """Rearranges channels into 2x2 pixel blocks. After a dense layer, this is U-Net's up-convolution."""
    batch, height, width, _ = x.shape
    return x.reshape(batch, height, width, 2, 2, -1).swapaxes(2, 3).reshape(batch, 2 * height, 2 * width, -1)
