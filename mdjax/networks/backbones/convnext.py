"""ConvNeXt (Liu et al., 2022) and ConvNeXt V2 (Woo et al., 2023).

The stages are the stem, each block, and the pooling with the norm that follows it.
"""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from mdjax.networks.backbone import Backbone, Stage, TensorLayout
from mdjax.networks.backbones.depthwise import Depthwise
from mdjax.networks.backbones.token_layers import (
    EPSILON,
    apply_layer_norm,
    apply_layer_scale,
    apply_mlp,
    gelu,
    patchify,
)
from mdjax.networks.layers import Affine


class GlobalResponseNorm(nn.Module):
    """Adds each channel, scaled by its L2 norm over the image relative to the mean norm of all channels."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        squares = jnp.square(x.astype(jnp.float32)).sum((1, 2), keepdims=True)
        norms = jnp.sqrt(jnp.maximum(squares, 1e-24))  # The gradient would be NaN for a channel of zeros.
        affine = Affine(*(self.param(name, nn.initializers.zeros, x.shape[-1:]) for name in Affine._fields))
        return x + affine(x * (norms / (norms.mean(-1, keepdims=True) + 1e-6))).astype(x.dtype)


class Block(nn.Module):
    epsilon: float
    has_response_norm: bool

    @nn.compact
    def __call__(self, x: Array) -> Stage:
        """The tap is the hidden layer: its mean determines the mean that the block adds to its output, and is wider."""
        y = apply_layer_norm(Depthwise(7, use_bias=True, name="conv_dw")(x), "norm", self.epsilon)
        if self.has_response_norm:
            y, hidden = apply_mlp(y, 4 * x.shape[-1], lambda z: GlobalResponseNorm(name="mlp.grn")(gelu(z)))
            return Stage(x + y, tap=hidden)
        y, hidden = apply_mlp(y, 4 * x.shape[-1])
        return Stage(x + apply_layer_scale(self, y, "gamma", initial=1e-6), tap=hidden)


class ConvNeXt(Backbone):
    blocks: tuple[int, ...] = (3, 3, 9, 3)
    width: int = 96
    epsilon: float = EPSILON
    has_response_norm: bool = False
    """V2 has global response normalization in place of layer scale."""
    has_pointwise_convs: bool = False
    """As in `TensorLayout`. timm stores the sizes below tiny that way."""

    unused_tensors: ClassVar[tuple[str, ...]] = ("head.fc.",)

    @property
    def tensor_layouts(self) -> tuple[TensorLayout, ...]:
        return (TensorLayout(has_pointwise_convs=self.has_pointwise_convs),)

    @property
    def min_size(self) -> int:
        return 4 * 2 ** (len(self.blocks) - 1)

    @property
    def num_stages(self) -> int:
        return self.num_spatial_stages + 1

    @property
    def num_spatial_stages(self) -> int:
        return 1 + sum(self.blocks)

    def tapped_stage(self, index: int, x: Array, train: bool) -> Stage:
        if index == 0:
            x = apply_layer_norm(patchify(x, self.width, 4, "stem.0"), "stem.1", self.epsilon)
            return Stage(x, tap=x)
        if index == self.num_spatial_stages:
            pooled = x.mean((1, 2), dtype=jnp.float32, keepdims=True)
            x = apply_layer_norm(pooled, "head.norm", self.epsilon).astype(x.dtype)
            return Stage(x, tap=x)
        level, block_index = [
            (level, block_index) for level, depth in enumerate(self.blocks) for block_index in range(depth)
        ][index - 1]
        if level > 0 and block_index == 0:
            name = f"stages.{level}.downsample"
            x = patchify(apply_layer_norm(x, f"{name}.0", self.epsilon), self.width * 2**level, 2, f"{name}.1")
        return Block(self.epsilon, self.has_response_norm, name=f"stages.{level}.blocks.{block_index}")(x)
