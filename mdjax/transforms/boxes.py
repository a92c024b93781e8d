"""Bounding boxes of the array elements that a patch can change.

A box's position depends on the patch's corner, which is traced, but its size must be static. So NumPy computes the
bounds for all corners at once: the size is their maximum, and the start is a table lookup.

A box may extend out of bounds, where its values are undefined. Clamping it would save nothing. Unclamped, one layer's
box has a fixed offset in the next layer's, so no gather is needed between them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int


class Window(NamedTuple):
    """A sliding window: output `i` reads `size` inputs, starting at `i * stride - padding`."""

    size: int = 1
    stride: int = 1
    padding: int = 0


@dataclass(frozen=True, eq=False)
class Span:
    """A range of indices along one axis, for each value of the corner's row (`coordinate` 0) or column (1)."""

    coordinate: int
    first: Int[np.ndarray, " corners"]
    last: Int[np.ndarray, " corners"]

    @property
    def size(self) -> int:
        return max(int(np.max(self.last - self.first)) + 1, 1)

    def get_dependent_outputs(self, window: Window) -> "Span":
        """Returns the span of the outputs of `window` that read any input in this span."""
        first = -((window.size - 1 - window.padding - self.first) // window.stride)
        return Span(self.coordinate, first, (self.last + window.padding) // window.stride)

    def get_required_inputs(self, window: Window) -> "Span":
        """Returns the span of the inputs that `window` reads to compute the outputs in this span."""
        first = self.first * window.stride - window.padding
        return Span(self.coordinate, first, first + (self.size - 1) * window.stride + window.size - 1)


Box = tuple[Span | None, ...]
"""One span per array axis. `None` selects the whole axis."""


def merge_spans(spans: Sequence[Span | None], length: int) -> Span | None:
    """Returns the smallest span that contains all `spans`, or `None` if it is not shorter than the axis's `length`."""
    bounded_spans = [span for span in spans if span]
    if len(bounded_spans) < len(spans) or len({span.coordinate for span in bounded_spans}) != 1:
        return None
    first = np.min([span.first for span in bounded_spans], axis=0)
    last = np.max([span.last for span in bounded_spans], axis=0)
    union = Span(bounded_spans[0].coordinate, first, last)
    return union if union.size < length else None


def get_box_shape(box: Box, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(span.size if span else length for span, length in zip(box, shape, strict=True))


class Change(NamedTuple):
    """An array that equals `values` inside `box`, and the clean (unpatched) image's array elsewhere."""

    box: Box
    values: Array


class _Range(NamedTuple):
    """`size` indices along `axis`, starting at `starts[corner[coordinate]]`."""

    axis: int
    coordinate: int
    starts: Int[np.ndarray, " corners"]
    size: int

    @property
    def is_fixed(self) -> bool:
        return bool(np.all(self.starts == self.starts[0]))

    def get_overhang(self, length: int) -> tuple[int, int]:
        return max(-int(self.starts.min()), 0), max(int(self.starts.max()) + self.size - length, 0)

    def get_indices(self, corner: Int[Array, " 2"]) -> Int[Array, " size"]:
        start = int(self.starts[0]) if self.is_fixed else jnp.asarray(self.starts, jnp.int32)[corner[self.coordinate]]
        return start + jnp.arange(self.size, dtype=jnp.int32)


def read_box(
    box: Box,
    shape: Sequence[int],
    corner: Int[Array, " 2"],
    get_clean: Callable[[], Array],
    change: Change | None,
    fill: Array | None = None,
) -> Array:
    """Returns the values in `box` of an array of `shape`: from `change` inside its box, else from the clean array.

    Out-of-bounds values are `fill`, or undefined if `fill` is `None`. `get_clean` is called only when needed.
    """
    in_array = _get_ranges(box, (None,) * len(shape), shape)
    if change is None:
        contents = _take_ranges(get_clean(), in_array, corner)
    else:
        in_change = _get_ranges(box, change.box, shape)
        contents = _take_ranges(change.values, in_change, corner)
        if (is_changed := _compute_bounds_mask(in_change, change.values.shape, corner)) is not None:
            contents = jnp.where(is_changed, contents, _take_ranges(get_clean(), in_array, corner))
    if fill is not None and (is_in_bounds := _compute_bounds_mask(in_array, shape, corner)) is not None:
        contents = jnp.where(is_in_bounds, contents, fill)
    return contents


def _get_ranges(box: Box, origin: Box, shape: Sequence[int]) -> list[_Range]:
    """Returns the index ranges of `box` relative to `origin`, omitting axes that are whole in both."""
    ranges = []
    for axis, (span, base, size) in enumerate(zip(box, origin, get_box_shape(box, shape), strict=True)):
        if bounded_span := span or base:
            starts = np.asarray((span.first if span else 0) - (base.first if base else 0))
            ranges.append(_Range(axis, bounded_span.coordinate, starts, size))
    return ranges


def _compute_bounds_mask(
    ranges: Sequence[_Range], shape: Sequence[int], corner: Int[Array, " 2"]
) -> Bool[Array, "..."] | None:
    """Returns a mask of the indices within `shape`, or `None` if all are in bounds for every corner."""
    masks = []
    for index_range in ranges:
        if any(index_range.get_overhang(shape[index_range.axis])):
            indices = index_range.get_indices(corner)
            other_axes = [axis for axis in range(len(shape)) if axis != index_range.axis]
            masks.append(jnp.expand_dims((indices >= 0) & (indices < shape[index_range.axis]), other_axes))
    return reduce(jnp.logical_and, masks) if masks else None


def _take_ranges(array: Array, ranges: Sequence[_Range], corner: Int[Array, " 2"]) -> Array:
    """Indexes `array` by `ranges`. Out-of-bounds indices give undefined values."""
    for index_range in ranges:
        length = array.shape[index_range.axis]
        if not index_range.is_fixed:
            array = jnp.take(array, index_range.get_indices(corner), index_range.axis, mode="clip")
        elif (start := int(index_range.starts[0])) or index_range.size != length:
            padding_config = [(0, 0, 0)] * array.ndim
            padding_config[index_range.axis] = (-start, start + index_range.size - length, 0)
            array = lax.pad(array, np.zeros((), array.dtype), padding_config)
    return array
