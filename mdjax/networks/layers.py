"""Layers that the networks share. They follow PyTorch's conventions, so that pretrained weights carry over."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

EPSILON = 1e-5
MOMENTUM = 0.9

Padding = bool | Literal["SAME"]
"""True is PyTorch's `size // 2` on every side. TensorFlow's "SAME" differs from it at stride 2."""


class Moments(NamedTuple):
    mean: Float[Array, " channels"]
    variance: Float[Array, " channels"]


class Affine(NamedTuple):
    scale: Float[Array, " channels"]
    bias: Float[Array, " channels"]

    def __call__(self, x: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
        return (x * expand_channels(self.scale, x) + expand_channels(self.bias, x)).astype(x.dtype)


def expand_channels(values: Float[Array, " channels"], x: Array) -> Array:
    """Reshapes `values` to broadcast along the last axis of `x`, without implicit rank promotion."""
    return lax.expand_dims(values, range(x.ndim - 1))


def standardize(x: Array, epsilon: float = EPSILON, axis: int = -1) -> tuple[Array, Moments]:
    """Normalizes each channel on `axis` to zero mean and unit variance over the batch, accumulating in float32."""
    x_float32 = x.astype(jnp.float32)
    axes = [other for other in range(x.ndim) if other != axis % x.ndim]
    mean = x_float32.mean(axes, keepdims=True)
    variance = jnp.maximum(jnp.square(x_float32).mean(axes, keepdims=True) - jnp.square(mean), 0)
    return ((x_float32 - mean) * lax.rsqrt(variance + epsilon)).astype(x.dtype), Moments(mean.ravel(), variance.ravel())


def compute_padding(
    shape: Sequence[int], kernel_shape: Sequence[int], stride: int, padded: Padding
) -> list[tuple[int, int]]:
    """Returns the number of zeros before and after each spatial axis of `shape`."""
    if padded == "SAME":
        return lax.padtype_to_pads(shape, kernel_shape, (stride, stride), padded)
    return [(padded * (size // 2), padded * (size // 2)) for size in kernel_shape]


def convolve(
    x: Float[Array, "batch height width inputs"],
    kernel: Float[Array, "kernel_height kernel_width group_inputs outputs"],
    stride: int = 1,
    padded: Padding = True,
) -> Float[Array, "batch rows columns outputs"]:
    """Convolves `x` with `kernel`, in as many groups as their shapes imply."""
    kernel = kernel.astype(x.dtype)
    groups = x.shape[-1] // kernel.shape[2]
    if kernel.shape[0] == kernel.shape[1] == stride == groups == 1:
        return x @ kernel[0, 0]
    padding = compute_padding(x.shape[1:3], kernel.shape[:2], stride, padded)
    dimension_numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=dimension_numbers, feature_group_count=groups
    )


class Conv(nn.Module):
    """A convolution whose kernel can be read without applying it."""

    inputs: int
    outputs: int
    size: int | tuple[int, int]
    stride: int = 1
    padded: Padding = True
    groups: int = 1

    def setup(self) -> None:
        shape = (*np.broadcast_to(self.size, 2).tolist(), self.inputs // self.groups, self.outputs)
        self.kernel = self.param("kernel", nn.initializers.he_normal(), shape)

    def __call__(self, x: Array) -> Array:
        return convolve(x, self.kernel, self.stride, self.padded)


class BatchNorm(nn.Module):
    """Batch norm with separate methods, so that a dense block can compute statistics once for many layers."""

    channels: int
    epsilon: float = EPSILON

    def setup(self) -> None:
        shape = (self.channels,)
        self.scale = self.param("scale", nn.initializers.ones, shape)
        self.bias = self.param("bias", nn.initializers.zeros, shape)
        self.mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        self.variance = self.variable("batch_stats", "var", jnp.ones, shape)

    def get_affine(self) -> Affine:
        return Affine(self.scale, self.bias)

    def update_statistics(self, moments: Moments) -> None:
        if not self.is_initializing():
            self.mean.value = MOMENTUM * self.mean.value + (1 - MOMENTUM) * moments.mean
            self.variance.value = MOMENTUM * self.variance.value + (1 - MOMENTUM) * moments.variance

    def __call__(self, x: Array, train: bool) -> Array:
        if train:
            x, moments = standardize(x, self.epsilon)
            self.update_statistics(moments)
            return self.get_affine()(x)
        scale = self.scale * lax.rsqrt(self.variance.value + self.epsilon)
        return Affine(scale, self.bias - self.mean.value * scale)(x)


def apply_conv_norm(
    x: Array,
    outputs: int,
    size: int | tuple[int, int],
    train: bool,
    *,
    names: tuple[str, str],
    stride: int = 1,
    padded: Padding = True,
    groups: int = 1,
    epsilon: float = EPSILON,
) -> Array:
    """Applies a convolution and batch norm, as submodules of the calling module with these `names`."""
    x = Conv(x.shape[-1], outputs, size, stride, padded, groups, name=names[0])(x)
    return BatchNorm(outputs, epsilon, name=names[1])(x, train)


def apply_stem(x: Array, widths: Sequence[int], train: bool, *, names: Sequence[tuple[str, str]]) -> Array:
    """Applies the stem of DenseNet and ResNet, which downsamples by 4: one 7x7 convolution, or several 3x3 ones."""
    size = 7 if len(widths) == 1 else 3
    for index, (width, layer_names) in enumerate(zip(widths, names, strict=True)):
        x = nn.relu(apply_conv_norm(x, width, size, train, names=layer_names, stride=1 if index else 2))
    return nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
