"""Depthwise convolution: one square filter of odd size per channel, padded to give an output for every `stride` inputs.

XLA's CPU convolution processes one channel at a time, ten times slower than a sum of shifted copies of the input, so
the CPU uses that sum. Its custom JVP is written to be fast in reverse mode, and also supports forward mode.
"""

import operator
from functools import partial, reduce
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from mdjax.networks.fusion_hints import insert_fusion_barrier
from mdjax.networks.layers import Padding, compute_padding, convolve, expand_channels

Activation = Float[Array, "batch height width channels"]
Kernel = Float[Array, "size size 1 channels"]


class Depthwise(nn.Module):
    size: int
    use_bias: bool = False
    stride: int = 1
    padded: Padding = True
    """True or "SAME"."""

    @nn.compact
    def __call__(self, x: Activation) -> Activation:
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (self.size, self.size, 1, x.shape[-1]))
        if jax.default_backend() == "cpu":
            y = convolve_depthwise(x.astype(jnp.float32), kernel, self.stride, self.padded)
        else:
            y = convolve(x, kernel, self.stride, self.padded)
        if self.use_bias:
            y += expand_channels(self.param("bias", nn.initializers.zeros, x.shape[-1:]), y)
        # XLA would fuse the whole sum into each consumer of `y`, and so compute and compile it several times.
        return insert_fusion_barrier(y.astype(x.dtype))


def convolve_depthwise(x: Activation, kernel: Kernel, stride: int = 1, padded: Padding = True) -> Activation:
    """Returns `convolve(x, kernel, stride, padded)`. XLA fuses the strided slice into the sum, so it wastes little."""
    y = _convolve_unstrided(x, kernel)
    if stride == 1:
        return y
    (top, _), (left, _) = compute_padding(x.shape[1:3], kernel.shape[:2], stride, padded)
    return y[:, len(kernel) // 2 - top :: stride, len(kernel) // 2 - left :: stride]


@jax.custom_jvp
def _convolve_unstrided(x: Activation, kernel: Kernel) -> Activation:
    return _sum_of_taps(x, kernel, mirrored=False)


# Blocks of one shape share a trace. The name appears in the lowered text, which identifies a run's custom backbones.
@partial(jax.jit, static_argnames="mirrored")
def _sum_of_taps(x: Activation, kernel: Kernel, *, mirrored: bool) -> Activation:
    size, taps = len(kernel), kernel.reshape(-1, 1, 1, 1, x.shape[-1])
    padded = _pad(x, size)
    # A mirrored copy of the kernel would fuse into the sum, and slow it several times.
    order = range(size**2)[:: -1 if mirrored else 1]
    first, *others = (_slice_tap(padded, position, size) * taps[tap] for position, tap in enumerate(order))
    return sum(others, first)


def _pad(x: Activation, size: int) -> Array:
    padding = (size // 2, size // 2)
    return jnp.pad(x, [(0, 0), padding, padding, (0, 0)])


def _slice_tap(padded: Array, tap: int | Array, size: int) -> Activation:
    """Returns the inputs of one filter tap. A static slice would make `incremental` store every partial sum."""
    batch, height, width, channels = padded.shape
    shape = (batch, height - size + 1, width - size + 1, channels)
    return lax.dynamic_slice(padded, (0, tap // size, tap % size, 0), shape, allow_negative_indices=False)


@partial(_convolve_unstrided.defjvp, symbolic_zeros=True)
def _differentiate_convolution(primals: tuple[Activation, Kernel], tangents: Any) -> tuple[Activation, Activation]:
    """Computes the JVP. Autodiff of the sum is several times slower in reverse mode, both to compile and to run."""
    (x, kernel), (x_tangent, kernel_tangent), terms = primals, tangents, []
    if not isinstance(x_tangent, SymbolicZero):
        # Reverse mode transposes this again, which leaves the mirrored sum.
        terms += jax.linear_transpose(partial(_sum_of_taps, kernel=kernel, mirrored=True), x)(x_tangent)
    if not isinstance(kernel_tangent, SymbolicZero):
        terms.append(_scan_over_taps(x, kernel_tangent))
    return _convolve_unstrided(x, kernel), reduce(operator.add, terms)


def _scan_over_taps(x: Activation, kernel: Kernel) -> Activation:
    """Computes the same sum with `lax.scan`, whose transpose with respect to `kernel` is a loop of reductions."""
    size, padded = len(kernel), _pad(x, len(kernel))

    @partial(jax.checkpoint, prevent_cse=False)  # Otherwise reverse mode would store every shifted copy.
    def multiply_tap(tap: Array, weights: Array) -> Activation:
        return _slice_tap(padded, tap, size) * weights

    taps = jnp.arange(size**2), kernel.reshape(-1, 1, 1, 1, x.shape[-1])
    return lax.scan(lambda total, tap: (total + multiply_tap(*tap), None), jnp.zeros_like(x), taps)[0]
