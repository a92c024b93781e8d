"""Layers shared by ConvNeXt and the vision transformer. Each acts on every position independently."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mdjax.networks.fusion_hints import insert_fusion_barrier
from mdjax.networks.layers import expand_channels

EPSILON = 1e-6


def patchify(x: Array, outputs: int, size: int, name: str) -> Array:
    """Projects each non-overlapping `size` x `size` patch to a vector of `outputs` channels."""
    convolution = _convolve_2x2_by_matmul if size == 2 and jax.default_backend() == "cpu" else None
    return nn.Conv(outputs, (size, size), size, "VALID", dtype=x.dtype, conv_general_dilated=convolution, name=name)(x)


def _convolve_2x2_by_matmul(x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
    """Applies a 2x2, stride-2 convolution as one matrix product. XLA's CPU convolution is several times slower."""
    rows, columns = (length - length % 2 for length in x.shape[1:3])
    corners = [x[:, row:rows:2, column:columns:2] for row in (0, 1) for column in (0, 1)]
    return jnp.concatenate(corners, axis=-1) @ kernel.reshape(-1, kernel.shape[-1])


def apply_layer_norm(x: Array, name: str, epsilon: float) -> Array:
    return nn.LayerNorm(epsilon, dtype=x.dtype, use_fast_variance=False, name=name)(x)


def apply_dense(x: Array, outputs: int, name: str) -> Array:
    return nn.Dense(outputs, dtype=x.dtype, name=name)(x)


def gelu(x: Array) -> Array:
    """Returns the exact GELU. `jax.nn.gelu` uses erfc, which takes three times as long on a CPU."""
    x_float32 = x.astype(jnp.float32)
    return (x_float32 * (0.5 + 0.5 * lax.erf(x_float32 * math.sqrt(0.5)))).astype(x.dtype)


def swiglu(x: Array) -> Array:
    """Returns the second half of the channels, gated by the SiLU of the first half."""
    gates, values = jnp.split(x, 2, axis=-1)
    return nn.silu(gates) * values


def apply_mlp(x: Array, width: int, activation: Callable[[Array], Array] = gelu) -> tuple[Array, Array]:
    """Returns the output and the hidden activations of a two-layer MLP whose first layer has `width` outputs."""
    # A matmul that XLA fuses with the operations before it takes up to twice as long.
    hidden = insert_fusion_barrier(activation(apply_dense(insert_fusion_barrier(x), width, "mlp.fc1")))
    return apply_dense(hidden, x.shape[-1], "mlp.fc2"), hidden


def apply_layer_scale(block: nn.Module, x: Array, name: str, initial: float) -> Array:
    """Multiplies each channel of a residual branch by a learned factor, a parameter of `block`."""
    factors = block.param(name, nn.initializers.constant(initial), x.shape[-1:])
    return (x * expand_channels(factors, x)).astype(x.dtype)
