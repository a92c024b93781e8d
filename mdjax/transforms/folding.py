"""Folds inference-mode batch norm into the weights of the preceding convolution or matrix product.

A traced batch norm is a chain of additions and multiplications by per-channel constants, so this matches that pattern:
`(x * kernel + bias - mean) * scale + offset` becomes `x * (kernel * scale) + shift`.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from mdjax.transforms.program import Builder, Step, Variable, find_dependents

_SCALING_OPS: dict[str, Callable[..., Array]] = {"mul": jnp.multiply, "div": jnp.divide}
_AFFINE_OPS = _SCALING_OPS | {"add": jnp.add, "sub": jnp.subtract}


class _ChannelAxes(NamedTuple):
    kernel: int
    output: int


def fold_batch_norm(builder: Builder, image: Variable, outputs: Sequence[Variable]) -> None:
    """Rewrites `builder.steps` in place. The steps that rescale the weights do not depend on `image`, so run once."""
    steps, builder.steps = builder.steps, []
    image_dependents = find_dependents(image, steps)
    consumers = defaultdict(list)
    for step in steps:
        for variable in step.inputs:
            consumers[variable].append(step)
    single_consumers = {
        variable: users[0] for variable, users in consumers.items() if len(users) == 1 and variable not in outputs
    }

    # A folded layer replaces the last step of its chain, because only there are all of its constants defined.
    folds = {}
    folded_outputs: set[tuple[Variable, ...]] = set()
    for layer in steps:
        if axes := _get_channel_axes(layer, image_dependents):
            chain = _find_affine_chain(layer, axes.output, single_consumers, image_dependents)
            if any(step.primitive.name in _SCALING_OPS for step in chain):
                folds[chain[-1].outputs] = (layer, axes, chain)
                folded_outputs.update(step.outputs for step in (layer, *chain))

    for step in steps:
        if step.outputs in folds:
            layer, axes, chain = folds[step.outputs]
            constants = [operand for link in chain for operand in link.inputs if operand not in image_dependents]
            builder.define(step.outputs[0], partial(_apply_folded_layer, layer, axes, chain), *layer.inputs, *constants)
        elif step.outputs not in folded_outputs:
            builder.steps.append(step)


def _get_channel_axes(step: Step, image_dependents: Collection[Variable]) -> _ChannelAxes | None:
    """Returns the output-channel axes if `step` applies constant floating-point weights to an activation."""
    if step.primitive.name not in ("conv_general_dilated", "dot_general"):
        return None
    activation, kernel = step.inputs
    if (
        activation not in image_dependents
        or kernel in image_dependents
        or not jnp.issubdtype(kernel.dtype, jnp.floating)
    ):
        return None
    dimension_numbers = step.params["dimension_numbers"]
    if step.primitive.name == "conv_general_dilated":
        return _ChannelAxes(dimension_numbers.rhs_spec[0], dimension_numbers.out_spec[1])
    (_, contracted), (_, batch) = dimension_numbers
    free = [axis for axis in range(len(kernel.shape)) if axis not in (*contracted, *batch)]
    return _ChannelAxes(free[-1], len(step.outputs[0].shape) - 1) if free else None


def _find_affine_chain(
    layer: Step, channel_axis: int, single_consumers: dict[Variable, Step], image_dependents: Collection[Variable]
) -> list[Step]:
    """Returns the per-channel scale and shift steps after `layer` whose intermediate values have no other consumer."""
    chain, (current,) = [], layer.outputs
    shape, dtype = current.shape, current.dtype

    def is_per_channel(constant: Variable) -> bool:
        sizes = (size for axis, size in enumerate(constant.shape) if axis != channel_axis)
        return constant not in image_dependents and all(size == 1 for size in sizes)

    def is_affine(step: Step) -> bool:
        name, result = step.primitive.name, step.outputs[0]
        if name == "convert_element_type":
            return result.dtype == dtype or (result.dtype == jnp.float32 and dtype.itemsize == 2)
        if name not in _AFFINE_OPS or result.shape != shape:
            return False
        left, right = step.inputs
        return is_per_channel(right) or (name in ("add", "mul") and is_per_channel(left))

    while (step := single_consumers.get(current)) and step.outputs and is_affine(step):
        chain.append(step)
        (current,) = step.outputs
    return chain


def _apply_folded_layer(
    layer: Step, axes: _ChannelAxes, chain: Sequence[Step], activation: Array, kernel: Array, *constants: Array
) -> Array:
    result = chain[-1].outputs[0]
    compute_dtype = jnp.float32 if kernel.dtype.itemsize < 4 else kernel.dtype
    scale = jnp.ones(kernel.shape[axes.kernel], compute_dtype)
    shift = jnp.zeros_like(scale)
    names = [step.primitive.name for step in chain if step.primitive.name in _AFFINE_OPS]
    for name, constant in zip(names, constants, strict=True):
        channel_values = constant.ravel().astype(compute_dtype)
        shift = _AFFINE_OPS[name](shift, channel_values)
        if name in _SCALING_OPS:
            scale = _SCALING_OPS[name](scale, channel_values)

    scaled_kernel = kernel.astype(compute_dtype) * _expand_along_axis(scale, axes.kernel, kernel.ndim)
    (product,) = layer.apply(activation, scaled_kernel.astype(kernel.dtype))
    return product.astype(result.dtype) + _expand_along_axis(shift, axes.output, product.ndim).astype(result.dtype)


def _expand_along_axis(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape([-1 if index == axis else 1 for index in range(rank)])
