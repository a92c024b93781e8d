"""Rules for the input elements that each primitive's outputs depend on.

A rule links operand axes to output axes. An axis without a link is read whole, and a primitive without a rule has no
links, so a missing rule costs time but never correctness.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mdjax.transforms import primitives
from mdjax.transforms.boxes import Box, Window, get_box_shape
from mdjax.transforms.program import Step


class Link(NamedTuple):
    """An operand's `axis`, along which `window` slides as the output index increases."""

    axis: int
    window: Window = Window()


Links = dict[int, Link]
"""One operand's links, keyed by output axis."""


class Locality(NamedTuple):
    """How to compute a box of a step's outputs from boxes of its operands."""

    links: Sequence[Links]
    """The links of the leading operands. The remaining operands have none."""
    get_params: Callable[[Box], dict[str, Any]] = lambda box: {}
    """Returns the primitive's parameters to override when only this output box is computed."""
    get_fill: Callable[[Callable[[int], Array]], Any] = lambda read_operand: None
    """Returns the first operand's padding value, given a function that reads an operand by index."""


def get_locality(step: Step) -> Locality:
    rule = _RULES.get(step.primitive.name)
    return rule(step) if rule else Locality([])


def _get_rank(step: Step) -> int:
    return len(step.inputs[0].shape)


def _link_same_axes(axes: Iterable[int]) -> Links:
    return {axis: Link(axis) for axis in axes}


def _link_consecutive_axes(axes: Iterable[int], start: int = 0) -> Links:
    return {output_axis: Link(axis) for output_axis, axis in enumerate(axes, start)}


def _get_other_axes(rank: int, excluded: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in excluded]


def _select_by_span(box: Box, if_bounded: Iterable[Any], if_whole: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(new if span else old for span, new, old in zip(box, if_bounded, if_whole, strict=True))


def _remove_padding(box: Box, padding: Iterable[tuple[int, ...]]) -> tuple[tuple[int, ...], ...]:
    """Zeroes `padding` on the bounded axes of `box`, because `read_box` has already padded them."""
    return tuple(
        (0,) * len(axis_padding) if span else axis_padding for span, axis_padding in zip(box, padding, strict=True)
    )


def _create_shape_override(step: Step, parameter: str) -> Callable[[Box], dict[str, Any]]:
    return lambda box: {parameter: get_box_shape(box, step.outputs[0].shape)}


def _link_elementwise(step: Step) -> Locality:
    shape = step.outputs[0].shape
    return Locality(
        [
            _link_same_axes(axis for axis, size in enumerate(operand.shape) if size == shape[axis])
            for operand in step.inputs
        ]
    )


def _link_barrier(step: Step) -> Locality:
    """All outputs of a step share one box, so a barrier of several arrays has no links."""
    return _link_elementwise(step) if len(step.inputs) == 1 else Locality([])


def _create_axis_rule(parameter: str) -> Callable[[Step], Locality]:
    """Returns the rule for a rank-preserving primitive that acts along the axes in `params[parameter]`."""

    def rule(step: Step) -> Locality:
        other_axes = _get_other_axes(_get_rank(step), np.ravel(step.params[parameter]).tolist())
        return Locality([_link_same_axes(other_axes)] * len(step.inputs))

    return rule


def _create_reduction_rule(parameter: str) -> Callable[[Step], Locality]:
    """Returns the rule for a primitive that removes the axes in `params[parameter]`."""
    return lambda step: Locality(
        [_link_consecutive_axes(_get_other_axes(_get_rank(step), np.ravel(step.params[parameter]).tolist()))]
    )


def _link_stack(step: Step) -> Locality:
    output_axes = _get_other_axes(_get_rank(step) + 1, [step.params["axis"]])
    return Locality([{output_axis: Link(axis) for axis, output_axis in enumerate(output_axes)}] * len(step.inputs))


def _link_transpose(step: Step) -> Locality:
    return Locality([_link_consecutive_axes(step.params["permutation"])])


def _link_broadcast(step: Step) -> Locality:
    input_shape, output_shape = step.inputs[0].shape, step.outputs[0].shape
    targets = enumerate(step.params["broadcast_dimensions"])
    return Locality(
        [{new: Link(old) for old, new in targets if input_shape[old] == output_shape[new]}],
        _create_shape_override(step, "shape"),
    )


def _link_reshape(step: Step) -> Locality:
    if step.params["dimensions"] is not None:
        return Locality([])
    # A reshape preserves an axis if it keeps its length and the product of the preceding lengths.
    input_axes, output_axes = (
        {(math.prod(shape[:axis]), size): axis for axis, size in enumerate(shape)}
        for shape in (step.inputs[0].shape, step.outputs[0].shape)
    )
    return Locality(
        [{output_axes[key]: Link(input_axes[key]) for key in output_axes if key in input_axes}],
        _create_shape_override(step, "new_sizes"),
    )


def _link_slice(step: Step) -> Locality:
    starts, limits = step.params["start_indices"], step.params["limit_indices"]
    strides = step.params["strides"] or (1,) * len(starts)
    links = {axis: Link(axis, Window(1, strides[axis], -start)) for axis, start in enumerate(starts)}

    def get_params(box: Box) -> dict[str, Any]:
        lengths = [span and span.get_required_inputs(links[axis].window).size for axis, span in enumerate(box)]
        return {
            "start_indices": _select_by_span(box, [0] * len(box), starts),
            "limit_indices": _select_by_span(box, lengths, limits),
        }

    return Locality([links], get_params)


def _link_dynamic_slice(step: Step) -> Locality:
    return Locality(_link_elementwise(step).links[:1], _create_shape_override(step, "slice_sizes"))


def _link_pad(step: Step) -> Locality:
    config = step.params["padding_config"]
    links = {axis: Link(axis, Window(padding=low)) for axis, (low, _, interior) in enumerate(config) if not interior}
    return Locality(
        [links], lambda box: {"padding_config": _remove_padding(box, config)}, lambda read_operand: read_operand(1)
    )


def _link_dot_general(step: Step) -> Locality:
    contracted, batch = step.params["dimension_numbers"]
    links, start = [], len(batch[0])
    for index, operand in enumerate(step.inputs):
        free = _get_other_axes(len(operand.shape), (*contracted[index], *batch[index]))
        links.append(_link_consecutive_axes(batch[index]) | _link_consecutive_axes(free, start))
        start += len(free)
    return Locality(links)


def _create_window(size: int, dilation: int, stride: int, padding: tuple[int, int]) -> Window:
    return Window((size - 1) * dilation + 1, stride, padding[0])


def _link_convolution(step: Step) -> Locality:
    params = step.params
    input_axes, kernel_axes, output_axes = (spec[2:] for spec in params["dimension_numbers"])
    sizes = [step.inputs[1].shape[axis] for axis in kernel_axes]
    windows = map(_create_window, sizes, params["rhs_dilation"], params["window_strides"], params["padding"])
    links = {
        output_axes[i]: Link(input_axes[i], window)
        for i, window in enumerate(windows)
        if params["lhs_dilation"][i] == 1
    }
    return Locality(
        [links],
        lambda box: {"padding": _remove_padding(tuple(box[axis] for axis in output_axes), params["padding"])},
        # Fill with zeros even without padding: a tiled implementation would spread undefined values across a tile.
        lambda read_operand: np.zeros((), step.inputs[0].dtype),
    )


def _link_pooling(step: Step) -> Locality:
    params, dtype = step.params, step.inputs[0].dtype
    if not jnp.issubdtype(dtype, jnp.floating):
        return Locality([])
    identity = {"reduce_window_sum": 0, "reduce_window_max": -np.inf, "reduce_window_min": np.inf}[step.primitive.name]
    windows = map(
        _create_window,
        params["window_dimensions"],
        params["window_dilation"],
        params["window_strides"],
        params["padding"],
    )
    return Locality(
        [{axis: Link(axis, window) for axis, window in enumerate(windows) if params["base_dilation"][axis] == 1}],
        lambda box: {"padding": _remove_padding(box, params["padding"])},
        lambda read_operand: np.array(identity, dtype) if np.any(params["padding"]) else None,
    )


_RULES: dict[str, Callable[[Step], Locality]] = {
    **dict.fromkeys(primitives.ELEMENTWISE, _link_elementwise),
    **dict.fromkeys(primitives.REDUCTIONS, _create_reduction_rule("axes")),
    **dict.fromkeys(primitives.WINDOW_REDUCTIONS, _link_pooling),
    **dict.fromkeys(primitives.CUMULATIVE_REDUCTIONS, _create_axis_rule("axis")),
    "broadcast_in_dim": _link_broadcast,
    "concatenate": _create_axis_rule("dimension"),
    "conv_general_dilated": _link_convolution,
    "dot_general": _link_dot_general,
    "dynamic_slice": _link_dynamic_slice,
    "optimization_barrier": _link_barrier,
    "pad": _link_pad,
    "reshape": _link_reshape,
    "rev": _create_axis_rule("dimensions"),
    "slice": _link_slice,
    "split": _create_axis_rule("axis"),
    "squeeze": _create_reduction_rule("dimensions"),
    "stack": _link_stack,
    "tile": _link_elementwise,  # Links only the axes that keep their length.
    "transpose": _link_transpose,
    "unstack": _create_reduction_rule("axis"),
}
