"""Convolutions as matrix products, for the CPU.

XLA's CPU convolution drops to a third of the speed of its matrix product once the kernel exceeds the cache. With
constant weights, Winograd's F(4x4, 3x3) (Lavin and Gray, 2016) also saves up to three multiplications in four.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mdjax.transforms.program import Builder, Step, Variable, find_dependents

# Below these thresholds, rearranging the input costs more than the matrix product saves.
_MIN_WINOGRAD_CHANNELS = 32
_MIN_IM2COL_KERNEL_SIZE = 2**18

_TILE_SIZE = 4
_INPUT_TRANSFORM = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
_KERNEL_TRANSFORM = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
_OUTPUT_TRANSFORM = (
    (1, 1, 1, 1, 1, 0),
    (0, 1, -1, 2, -2, 0),
    (0, 1, 1, 4, 4, 0),
    (0, 1, -1, 8, -8, 1),
)

Activation = Float[Array, "batch height width channels"]
Kernel = Float[Array, "kernel_height kernel_width inputs outputs"]


def replace_convolutions_with_matmuls(builder: Builder, image: Variable) -> None:
    """Assigns a Winograd or im2col implementation to the convolutions in `builder.steps` that it speeds up."""
    steps, builder.steps = builder.steps, []
    image_dependents = find_dependents(image, steps)
    for step in steps:
        if _is_standard_convolution(step, image_dependents):
            kernel, kernel_axes = step.inputs[1], step.params["dimension_numbers"].rhs_spec
            if _supports_winograd(step):
                transformed, _ = builder.call(partial(_transform_kernel, kernel_axes), kernel)
                step = step._replace(inputs=step.inputs + transformed, implementation=_convolve_winograd)
            elif math.prod(kernel.shape) >= _MIN_IM2COL_KERNEL_SIZE:
                step = step._replace(implementation=_convolve_im2col)
        builder.steps.append(step)


def _is_standard_convolution(step: Step, image_dependents: Collection[Variable]) -> bool:
    """Returns whether `step` is a 2-D float32 convolution with a constant kernel, no groups and no dilation."""
    if step.primitive.name != "conv_general_dilated":
        return False
    params, (activation, kernel) = step.params, step.inputs
    return (
        activation in image_dependents
        and kernel not in image_dependents
        and activation.dtype == step.outputs[0].dtype == jnp.float32
        and params["lhs_dilation"] == params["rhs_dilation"] == (1, 1)
        and params["feature_group_count"] == params["batch_group_count"] == 1
    )


def _supports_winograd(step: Step) -> bool:
    params = step.params
    output_channels, input_channels, *size = (
        step.inputs[1].shape[axis] for axis in params["dimension_numbers"].rhs_spec
    )
    return (
        size == [3, 3]
        and params["window_strides"] == (1, 1)
        and min(input_channels, output_channels) >= _MIN_WINOGRAD_CHANNELS
        # Its rounding error is a few times that of direct convolution, so a higher `precision` disables it.
        and params["precision"] in (None, (lax.Precision.DEFAULT, lax.Precision.DEFAULT))
    )


def _convolve_im2col(x: Array, kernel: Array, **params: Any) -> Array:
    """Convolves by one matrix product of `kernel` with all windows of `x`."""
    kernel = _transpose_kernel_to_hwio(params["dimension_numbers"].rhs_spec, kernel)

    def convolve(x: Activation) -> Activation:
        rows, columns = (
            np.arange(0, length - size + 1, stride)[:, None] + np.arange(size)
            for length, size, stride in zip(x.shape[1:3], kernel.shape, params["window_strides"], strict=False)
        )
        windows = x[:, rows[:, None, :, None], columns[None, :, None, :]]
        return windows.reshape(*windows.shape[:3], -1) @ kernel.reshape(-1, kernel.shape[-1])

    return _apply_in_nhwc(convolve, x, params)


def _convolve_winograd(x: Array, _: Array, transformed_kernel: Kernel, **params: Any) -> Array:
    """Computes each 4x4 output tile from a 6x6 input tile, with 36 matrix products instead of 144."""

    def convolve(x: Activation) -> Activation:
        batch, height, width = x.shape[0], x.shape[1] - 2, x.shape[2] - 2
        x = jnp.pad(x, [(0, 0), (0, -height % _TILE_SIZE), (0, -width % _TILE_SIZE), (0, 0)])
        x = jnp.stack(_apply_unrolled_matmul(_INPUT_TRANSFORM, _slice_tile_offsets(x, axis=2)))
        x = jnp.stack(_apply_unrolled_matmul(_INPUT_TRANSFORM, _slice_tile_offsets(x, axis=2)))
        x = jnp.einsum("ijbyxc,ijco->ijbyxo", x, transformed_kernel)
        x = jnp.stack(_apply_unrolled_matmul(_OUTPUT_TRANSFORM, list(x)), axis=3)
        x = jnp.stack(_apply_unrolled_matmul(_OUTPUT_TRANSFORM, list(x)), axis=4)
        return x.reshape(batch, x.shape[1] * _TILE_SIZE, x.shape[3] * _TILE_SIZE, -1)[:, :height, :width]

    return _apply_in_nhwc(convolve, x, params)


def _transform_kernel(axes: Sequence[int], kernel: Array) -> Kernel:
    transform = np.array(_KERNEL_TRANSFORM, np.float32)
    return jnp.einsum("iy,jx,yxco->ijco", transform, transform, _transpose_kernel_to_hwio(axes, kernel))


def _slice_tile_offsets(x: Array, axis: int) -> list[Array]:
    """Returns six arrays: the elements at offset 0 to 5 of all input tiles along `axis`."""
    slice_length = x.shape[axis] - (_TILE_SIZE + 2) + 1
    return [lax.slice_in_dim(x, offset, offset + slice_length, _TILE_SIZE, axis) for offset in range(_TILE_SIZE + 2)]


def _apply_unrolled_matmul(matrix: Sequence[Sequence[float]], vectors: Sequence[Array]) -> list[Array]:
    """Returns `matrix @ vectors`, unrolled so that zeros are skipped and XLA fuses the rest with adjacent ops."""
    sums = []
    for row in matrix:
        first, *others = (
            vector if weight == 1 else weight * vector for weight, vector in zip(row, vectors, strict=True) if weight
        )
        sums.append(sum(others, first))
    return sums


def _transpose_kernel_to_hwio(axes: Sequence[int], kernel: Array) -> Kernel:
    outputs, inputs, *spatial = axes
    return kernel.transpose(*spatial, inputs, outputs)


def _apply_in_nhwc(convolve: Callable[[Activation], Activation], x: Array, params: dict[str, Any]) -> Array:
    """Applies `convolve`, an unpadded NHWC convolution, with the padding and layout in `params`."""
    dimension_numbers, order = params["dimension_numbers"], (0, 3, 1, 2)
    padding_config = [(0, 0, 0), *((low, high, 0) for low, high in params["padding"]), (0, 0, 0)]
    x = lax.pad(jnp.moveaxis(x, dimension_numbers.lhs_spec, order), np.float32(0), padding_config)
    return jnp.moveaxis(convolve(x), order, dimension_numbers.out_spec)
