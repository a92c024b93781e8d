"""The vision transformer (Dosovitskiy et al., 2021), with DINOv2's (Oquab et al., 2024) additions as options.

The stages are the patch embedding and each block. Between stages the patch tokens keep their grid, and the class token
and the registers are the last elements of extra first rows. The last stage returns a feature map whose average is the
class token concatenated with the mean patch token. Layers are named as in DINOv2 of the `transformers` library.
"""

import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mdjax.networks.backbone import Backbone, TensorLayout
from mdjax.networks.backbones.token_layers import (
    EPSILON,
    apply_dense,
    apply_layer_norm,
    apply_layer_scale,
    apply_mlp,
    gelu,
    patchify,
    swiglu,
)

_TIMM_RENAMINGS = (
    ("embeddings.position_embeddings", "pos_embed"),
    ("embeddings.patch_embeddings.projection", "patch_embed.proj"),
    ("embeddings.register_tokens", "reg_token"),
    ("embeddings.cls_token", "cls_token"),
    ("encoder.layer", "blocks"),
    *((f"attention.attention.{projection}", "attn.qkv") for projection in ("query", "key", "value")),
    ("attention.output.dense", "attn.proj"),
    (r"layer_scale(\d).lambda1", r"ls\1.gamma"),
    ("layernorm", "norm"),
)
_TRANSFORMERS_SWIGLU_RENAMINGS = (("mlp.fc1", "mlp.weights_in"), ("mlp.fc2", "mlp.weights_out"))
_TRANSFORMERS_VIT_RENAMINGS = (
    ("norm1", "layernorm_before"),
    ("norm2", "layernorm_after"),
    ("mlp.fc1", "intermediate.dense"),
    ("mlp.fc2", "output.dense"),
)

Tokens = Float[Array, "batch tokens width"]
"""The class token, the registers, then the patches in row-major order."""
AttentionWeights = Float[Array, "batch patches"]


class Block(nn.Module):
    heads: int
    mlp_width: int
    has_layer_scale: bool
    has_swiglu: bool
    prefix_count: int
    epsilon: float

    @nn.compact
    def __call__(self, x: Tokens) -> tuple[Tokens, AttentionWeights]:
        """Returns the tokens, and the class token's attention over the patches, averaged over heads."""
        normalized, width = apply_layer_norm(x, "norm1", self.epsilon), x.shape[-1]
        # With the heads first, these products take half the CPU time of `jax.nn.dot_product_attention`.
        query, key, value = (
            apply_dense(normalized, width, f"attention.attention.{name}")
            .reshape(*x.shape[:2], self.heads, -1)
            .swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        logits = jnp.matmul(query / math.sqrt(query.shape[-1]), key.mT, preferred_element_type=jnp.float32)
        attended = (nn.softmax(logits).astype(x.dtype) @ value).swapaxes(1, 2).reshape(x.shape)
        x += self._scale_branch(apply_dense(attended, width, "attention.output.dense"), "layer_scale1.lambda1")
        normalized = apply_layer_norm(x, "norm2", self.epsilon)
        y, _ = apply_mlp(normalized, self.mlp_width, swiglu if self.has_swiglu else gelu)
        x += self._scale_branch(y, "layer_scale2.lambda1")
        return x, nn.softmax(logits[:, :, 0, self.prefix_count :]).mean(axis=1)

    @nn.nowrap
    def _scale_branch(self, x: Tokens, name: str) -> Tokens:
        return apply_layer_scale(self, x, name, initial=1.0) if self.has_layer_scale else x


class VisionTransformer(Backbone):
    """The defaults are DINOv2-S."""

    depth: int = 12
    width: int = 384
    heads: int = 6
    mlp_ratio: float = 4
    """The outputs of the MLP's first layer, as a multiple of `width`."""
    patch_size: int = 14
    native_grid: int = 37
    """The number of patches per axis in the stored position embeddings."""
    register_count: int = 0
    has_class_position: bool = True
    """Whether the first position embedding is the class token's."""
    has_layer_scale: bool = True
    has_swiglu: bool = False
    epsilon: float = EPSILON

    unused_tensors: ClassVar[tuple[str, ...]] = ("embeddings.mask_token", "head.", "classifier.", "pooler.")

    @property
    def tensor_layouts(self) -> tuple[TensorLayout, ...]:
        """timm's, then those of `transformers`, which prefixes the names in a classifier with the model's type."""
        if self.has_layer_scale:
            model_type, renamings = "dinov2", _TRANSFORMERS_SWIGLU_RENAMINGS * self.has_swiglu
        else:
            model_type, renamings = "vit", _TRANSFORMERS_VIT_RENAMINGS
        return tuple(map(TensorLayout, [_TIMM_RENAMINGS, renamings, (*renamings, ("^", f"{model_type}."))]))

    @property
    def prefix_count(self) -> int:
        """The number of tokens before the patches."""
        return 1 + self.register_count

    @property
    def min_size(self) -> int:
        return self.patch_size

    @property
    def num_stages(self) -> int:
        return 1 + self.depth

    def stage(self, index: int, x: Array, train: bool) -> Array:
        if index == 0:
            return self._embed(x)
        batch, columns = len(x), x.shape[2]
        tokens = x.reshape(batch, -1, self.width)[:, -self.prefix_count % columns :]
        tokens, attention = Block(
            self.heads,
            round(self.mlp_ratio * self.width),
            self.has_layer_scale,
            self.has_swiglu,
            self.prefix_count,
            self.epsilon,
            name=f"encoder.layer.{index - 1}",
        )(tokens)
        if index < self.depth:
            return _reshape_to_grid(tokens, columns)
        features = _concatenate_class_token(apply_layer_norm(tokens, "layernorm", self.epsilon), attention)
        return features.reshape(batch, -1, columns, 2 * self.width)

    @nn.nowrap
    def over_image(self, index: int, output: Array) -> Array:
        return output[:, math.ceil(self.prefix_count / output.shape[2]) :] if index < self.depth else output

    def _embed(self, images: Array) -> Array:
        """Embeds `images`, resized to the nearest multiple of `patch_size` so that no pixel is cropped."""
        rows, columns = (round(size / self.patch_size) for size in images.shape[1:3])
        images = _resize(images, rows * self.patch_size, columns * self.patch_size)
        patches = patchify(images, self.width, self.patch_size, "embeddings.patch_embeddings.projection")

        size, offset, initializer = self.native_grid, int(self.has_class_position), nn.initializers.normal(0.02)
        prefix = self.param("embeddings.cls_token", initializer, (1, 1, self.width))
        positions = self.param("embeddings.position_embeddings", initializer, (1, offset + size**2, self.width))
        patches += _resize(positions[:, offset:].reshape(1, size, size, -1), rows, columns)
        if self.has_class_position:
            prefix += positions[:, :1]
        if self.register_count:
            registers = self.param("embeddings.register_tokens", initializer, (1, self.register_count, self.width))
            prefix = jnp.concatenate([prefix, registers], axis=1)
        prefixes = jnp.broadcast_to(prefix, (len(images), *prefix.shape[1:]))
        tokens = jnp.concatenate([prefixes, patches.reshape(len(images), -1, self.width)], axis=1)
        return _reshape_to_grid(tokens, columns).astype(images.dtype)


def _resize(x: Array, rows: int, columns: int) -> Array:
    return jax.image.resize(x.astype(jnp.float32), (len(x), rows, columns, x.shape[-1]), "cubic").astype(x.dtype)


def _reshape_to_grid(tokens: Tokens, columns: int) -> Float[Array, "batch rows columns width"]:
    padded = jnp.pad(tokens, [(0, 0), (-tokens.shape[1] % columns, 0), (0, 0)])
    return padded.reshape(len(tokens), -1, columns, tokens.shape[-1])


def _concatenate_class_token(tokens: Tokens, attention: AttentionWeights) -> Float[Array, "batch patches 2*width"]:
    """Concatenates each patch's attention-weighted copy of the class token with the patch's token.

    The copies average to the class token for any `attention`. The weighting lets Grad-CAM localize the class token's
    evidence at the attended patches, instead of spreading it uniformly.
    """
    patch_count = attention.shape[1]
    class_contributions = tokens[:, :1] * lax.stop_gradient(attention * patch_count)[:, :, None]
    return jnp.concatenate([class_contributions.astype(tokens.dtype), tokens[:, -patch_count:]], axis=-1)
