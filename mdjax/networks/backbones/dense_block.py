"""A dense block in training mode, with shared statistics and one buffer.

- Every layer batch-normalizes the same earlier channels, and would compute the same moments. So each group of new
  channels is standardized once, when it is computed, and a layer applies only its scale and shift.
- The groups are written into one buffer. The backward pass also accumulates into one buffer, and recomputes each
  layer's input activation. Memory then grows linearly with depth, not quadratically.
- Activations are [channels, pixels], so a group is contiguous and no product transposes a large operand.
- On a CPU, a 3x3 convolution is one matrix product for its nine taps, which are then shifted and summed.
- Consecutive layers are padded to one width and stacked, and each stack compiles as one `lax.scan` body.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mdjax.networks.layers import EPSILON, Affine, Moments, standardize

MAX_SCAN_LENGTH = 8
MAX_PADDING_FRACTION = 0.2
"""The maximum fraction by which a stack's last layer is wider than its first, counting the 3x3 taps as inputs."""
TAPS = list(np.ndindex(3, 3))

ChannelsByPixels = Float[Array, "channels pixels"]
Grid = tuple[int, int]


class PreactivationConv(NamedTuple):
    """Scale and shift, ReLU, then a matrix product: half of a dense layer, applied to standardized channels."""

    affine: Affine
    matrix: Float[Array, "inputs outputs"]


class DenseLayer(NamedTuple):
    bottleneck_conv: PreactivationConv
    growth_conv: PreactivationConv
    """Its matrix has the output channels of each of the 3x3 convolution's nine taps."""

    @property
    def width(self) -> int:
        return self.bottleneck_conv.matrix.shape[-2]

    @property
    def growth(self) -> int:
        return self.growth_conv.matrix.shape[-1] // len(TAPS)


class LayerMoments(NamedTuple):
    bottleneck: Moments
    group: Moments


BlockOutputs = tuple[ChannelsByPixels, list[LayerMoments]]
Residuals = tuple[ChannelsByPixels, Sequence[DenseLayer], list[Array], list[LayerMoments]]


def create_dense_layer(norm1: Affine, kernel1: Array, norm2: Affine, kernel2: Array) -> DenseLayer:
    """Builds a layer from its two batch norms and its 1x1 and 3x3 kernels."""
    return DenseLayer(
        PreactivationConv(norm1, kernel1[0, 0]),
        PreactivationConv(norm2, jnp.moveaxis(kernel2, 2, 0).reshape(kernel2.shape[2], -1)),
    )


def apply_dense_block(
    x: Float[Array, "batch height width inputs"], layers: Sequence[DenseLayer]
) -> tuple[Float[Array, "batch height width channels"], Moments, list[Moments]]:
    """Returns the standardized input and groups, their moments, and each bottleneck's. Moments have no gradient."""
    standardized, moments = standardize(x)
    buffer, layer_moments = _apply_stacks(x.shape[1:3], standardized.reshape(-1, x.shape[-1]).T, _stack_layers(layers))
    moments = jax.tree.map(
        lambda *terms: jnp.concatenate(terms, axis=None), moments, *(stack.group for stack in layer_moments)
    )
    bottlenecks = [layer for stack in layer_moments for layer in map(Moments, *stack.bottleneck)]
    return buffer.T.reshape(*x.shape[:3], -1), moments, bottlenecks


def _stack_layers(layers: Sequence[DenseLayer]) -> list[DenseLayer]:
    """Pads and stacks consecutive layers. Zero weights mask the channels beyond a layer's inputs."""

    def pad_and_stack(*arrays: Array) -> Array:
        trailing_padding = [(0, 0)] * (arrays[0].ndim - 1)
        return jnp.stack([jnp.pad(array, [(0, len(arrays[-1]) - len(array)), *trailing_padding]) for array in arrays])

    stacks = []
    while layers:
        count = min(1 + int(MAX_PADDING_FRACTION * (layers[0].width / layers[0].growth + len(TAPS))), MAX_SCAN_LENGTH)
        stacks.append(jax.tree.map(pad_and_stack, *layers[:count]))
        layers = layers[count:]
    return stacks


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply_stacks(grid: Grid, standardized: ChannelsByPixels, stacks: Sequence[DenseLayer]) -> BlockOutputs:
    return _apply_stacks_forward(grid, standardized, stacks)[0]


def _apply_stacks_forward(
    grid: Grid, standardized: ChannelsByPixels, stacks: Sequence[DenseLayer]
) -> tuple[BlockOutputs, Residuals]:
    def step(carry: tuple[ChannelsByPixels, ChannelsByPixels], scanned: tuple) -> tuple[Any, Any]:
        """Writes the previous layer's group first, so that a layer reads only the buffer."""
        layer, start = scanned
        buffer = lax.dynamic_update_slice_in_dim(*carry, start, axis=0, allow_negative_indices=False)
        bottleneck, bottleneck_moments = standardize(_apply_conv(layer.bottleneck_conv, buffer[: layer.width]), axis=0)
        group, group_moments = standardize(_apply_growth_conv(grid, layer.growth_conv, bottleneck), axis=0)
        return (buffer, group), (bottleneck, LayerMoments(bottleneck_moments, group_moments))

    buffer = jnp.pad(standardized, [(0, stacks[-1].width + stacks[-1].growth - len(standardized)), (0, 0)])
    group, bottlenecks, moments = standardized[-stacks[0].growth :], [], []
    for stack in stacks:
        (buffer, group), (stack_bottlenecks, stack_moments) = lax.scan(
            step, (buffer, group), (stack, _get_group_starts(stack))
        )
        bottlenecks.append(stack_bottlenecks)
        moments.append(stack_moments)
    buffer = lax.dynamic_update_slice_in_dim(buffer, group, stacks[-1].width, axis=0)
    return (buffer, moments), (buffer, stacks, bottlenecks, moments)


def _apply_stacks_backward(
    grid: Grid, residuals: Residuals, cotangents: BlockOutputs
) -> tuple[ChannelsByPixels, list[DenseLayer]]:
    def step(
        inputs: ChannelsByPixels, carry: tuple[ChannelsByPixels, ChannelsByPixels, ChannelsByPixels], scanned: tuple
    ) -> tuple[Any, Any]:
        (d_inputs, d_group, group), (layer, start, bottleneck, moments) = carry, scanned
        sums = (jnp.sum(term, axis=1, dtype=jnp.float32) for term in (d_group * group, d_group))
        d_group = _compute_standardize_vjp(d_group, group, moments.group, Affine(*sums))
        d_growth_conv, d_standardized = _compute_growth_conv_vjp(grid, layer.growth_conv, bottleneck, d_group)
        # The gradients of the scale and shift already contain the two sums that the VJP of `standardize` needs.
        sums_of_scaled = Affine(*(layer.growth_conv.affine.scale * term for term in d_growth_conv.affine))
        d_bottleneck = _compute_standardize_vjp(d_standardized, bottleneck, moments.bottleneck, sums_of_scaled)
        d_bottleneck_conv, d_layer_inputs = _compute_conv_vjp(layer.bottleneck_conv, inputs, d_bottleneck)
        # Without the barrier, XLA would compute the slice below from the old sum, which it would have to copy.
        d_inputs = lax.optimization_barrier(d_inputs + d_layer_inputs)
        slice_previous_group = partial(lax.dynamic_slice_in_dim, start_index=start, slice_size=layer.growth)
        carry = d_inputs, slice_previous_group(d_inputs), slice_previous_group(inputs)
        return carry, DenseLayer(d_bottleneck_conv, d_growth_conv)

    buffer, stacks, bottlenecks, moments = residuals
    d_buffer, d_stacks = cotangents[0], []
    d_group, group = d_buffer[stacks[-1].width :], buffer[stacks[-1].width :]
    for stack, *stack_residuals in reversed(list(zip(stacks, bottlenecks, moments, strict=True))):
        # Without the barrier, XLA slices all stacks' inputs at the start and keeps them all in memory.
        buffer, d_buffer = lax.optimization_barrier((buffer, d_buffer))
        buffer, carry = buffer[: stack.width], (d_buffer[: stack.width], d_group, group)
        (d_buffer, d_group, group), d_stack = lax.scan(
            partial(step, buffer), carry, (stack, _get_group_starts(stack), *stack_residuals), reverse=True
        )
        d_stacks.append(d_stack)
    return d_buffer[: _get_group_starts(stacks[0])[0] + stacks[0].growth], d_stacks[::-1]


_apply_stacks.defvjp(_apply_stacks_forward, _apply_stacks_backward)


def _get_group_starts(stack: DenseLayer) -> np.ndarray:
    """Returns the channel index at which each layer's last input group starts."""
    return stack.width - stack.growth * np.arange(len(stack.bottleneck_conv.matrix), 0, -1)


def _activate(affine: Affine, x: ChannelsByPixels) -> ChannelsByPixels:
    return jnp.maximum(x * affine.scale[:, None] + affine.bias[:, None], 0).astype(x.dtype)


def _apply_conv(conv: PreactivationConv, x: ChannelsByPixels) -> ChannelsByPixels:
    # XLA would fold the transpose into the product, which then selects a slower CPU kernel.
    return lax.optimization_barrier(conv.matrix.T.astype(x.dtype)) @ _activate(conv.affine, x)


def _compute_conv_vjp(
    conv: PreactivationConv, x: ChannelsByPixels, d_outputs: ChannelsByPixels
) -> tuple[PreactivationConv, ChannelsByPixels]:
    d_matrix = jnp.einsum("ip,op->io", _activate(conv.affine, x), d_outputs, preferred_element_type=jnp.float32)
    d_affine, d_x = _compute_activation_vjp(conv.affine, x, conv.matrix.astype(x.dtype) @ d_outputs)
    return PreactivationConv(d_affine, d_matrix), d_x


def _compute_activation_vjp(
    affine: Affine, x: ChannelsByPixels, d_activations: ChannelsByPixels
) -> tuple[Affine, ChannelsByPixels]:
    d_shifted = jnp.where(_activate(affine, x) > 0, d_activations, 0).astype(jnp.float32)
    d_affine = Affine(jnp.sum(d_shifted * x, axis=1), jnp.sum(d_shifted, axis=1))
    return d_affine, (d_shifted * affine.scale[:, None]).astype(x.dtype)


def _apply_growth_conv(grid: Grid, conv: PreactivationConv, x: ChannelsByPixels) -> ChannelsByPixels:
    if _uses_taps():
        return _sum_taps(grid, _apply_conv(conv, x))
    return _convolve_3x3(grid, conv.matrix, _activate(conv.affine, x))


def _compute_growth_conv_vjp(
    grid: Grid, conv: PreactivationConv, x: ChannelsByPixels, d_outputs: ChannelsByPixels
) -> tuple[PreactivationConv, ChannelsByPixels]:
    if _uses_taps():
        return _compute_conv_vjp(conv, x, _compute_sum_taps_vjp(grid, d_outputs))
    _, pull_back = jax.vjp(partial(_convolve_3x3, grid), conv.matrix, _activate(conv.affine, x))
    d_matrix, d_activations = pull_back(d_outputs)
    d_affine, d_x = _compute_activation_vjp(conv.affine, x, d_activations)
    return PreactivationConv(d_affine, d_matrix), d_x


def _uses_taps() -> bool:
    """Returns True on a CPU, where a convolution's gradient in a loop is 16 times as slow as the taps' product."""
    return jax.default_backend() == "cpu"


def _convolve_3x3(grid: Grid, matrix: Array, x: ChannelsByPixels) -> ChannelsByPixels:
    images, kernel = x.reshape(len(x), -1, *grid), matrix.astype(x.dtype).reshape(len(x), 3, 3, -1)
    outputs = lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=("CNHW", "IHWO", "CNHW"))
    return outputs.reshape(len(outputs), -1)


def _compute_standardize_vjp(
    d_standardized: ChannelsByPixels, standardized: ChannelsByPixels, moments: Moments, sums: Affine
) -> ChannelsByPixels:
    """Returns the gradient of `standardize`'s input, given the pixel sums of its output gradient in `sums`.

    `sums.scale` is the sum of `d_standardized * standardized`, and `sums.bias` that of `d_standardized`.
    """
    projection = (standardized * sums.scale[:, None] + sums.bias[:, None]) / standardized.shape[1]
    return ((d_standardized - projection) * lax.rsqrt(moments.variance + EPSILON)[:, None]).astype(standardized.dtype)


def _shift(grid: Grid, x: ChannelsByPixels, down: int, right: int) -> ChannelsByPixels:
    """Translates each image by (`down`, `right`) pixels, filling with zeros."""
    padding_config = [(0, 0, 0), (0, 0, 0), (down, -down, 0), (right, -right, 0)]
    return lax.pad(x.reshape(len(x), -1, *grid), np.zeros((), x.dtype), padding_config).reshape(x.shape)


def _sum_taps(grid: Grid, taps: ChannelsByPixels) -> ChannelsByPixels:
    terms = zip(jnp.split(taps.astype(jnp.float32), len(TAPS)), TAPS, strict=True)
    return jnp.asarray(sum(_shift(grid, term, 1 - row, 1 - column) for term, (row, column) in terms), taps.dtype)


def _compute_sum_taps_vjp(grid: Grid, d_sum: ChannelsByPixels) -> ChannelsByPixels:
    d_sum = lax.optimization_barrier(d_sum)  # Prevents XLA from recomputing it for all nine taps.
    return jnp.concatenate([_shift(grid, d_sum, row - 1, column - 1) for row, column in TAPS])
