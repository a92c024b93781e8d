"""Training data: rows of arrays that may be memory-mapped, and are read one batch at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mdjax.data.store import read_rows
from mdjax.errors import InputError
from mdjax.training.trainer import Batch


class ConcatenatedArray:
    """`np.concatenate(arrays)` without the copy. It can be indexed with an array of row indices."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._arrays, self._offsets = arrays, np.cumsum([0, *map(len, arrays)])
        self.shape, self.dtype = (int(self._offsets[-1]), *arrays[0].shape[1:]), arrays[0].dtype

    def __getitem__(self, indices: Int[np.ndarray, " rows"]) -> np.ndarray:
        array_indices = np.searchsorted(self._offsets, indices, side="right") - 1
        rows = np.empty((len(indices), *self.shape[1:]), self.dtype)
        for index in np.unique(array_indices):
            is_selected = array_indices == index
            rows[is_selected] = read_rows(self._arrays[index], indices[is_selected] - self._offsets[index])
        return rows


class ArrayDataset(NamedTuple):
    inputs: np.ndarray | ConcatenatedArray
    targets: np.ndarray
    indices: Int[np.ndarray, " examples"]
    """The row of `inputs` and `targets` for each example. Rows may repeat."""
    weights: Float[np.ndarray, " examples"]

    def get_padded_batches(self, batch_size: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Returns the positions in `indices` and the weights of each batch. The last is padded with weight 0."""
        count = len(self.indices)
        batches = np.arange(count + -count % batch_size).reshape(-1, batch_size)
        return [(batch % count, self.weights[batch % count] * (batch < count)) for batch in batches]

    def read_batch(self, positions: np.ndarray, weights: np.ndarray) -> Any:
        """Returns a `Batch` in host memory of the examples at `positions` in `indices`."""
        rows = self.indices[positions]
        inputs = self.inputs[rows] if isinstance(self.inputs, ConcatenatedArray) else read_rows(self.inputs, rows)
        return Batch._make((inputs, read_rows(self.targets, rows), weights.astype(np.float32)))


def create_dataset(inputs: Any, targets: Any, *, indices: Any = None, weights: Any = None) -> ArrayDataset:
    """Returns the rows `indices` (by default all) of `inputs` and `targets`, with one weight each (by default 1).

    The arrays are not copied, so they can come from `np.load(path, mmap_mode="r")`.

    >>> create_dataset(np.zeros((5, 8, 8, 3)), [0, 1, 0, 1, 0], indices=[3, 4]).weights.tolist()
    [1.0, 1.0]
    """
    inputs, targets = np.asanyarray(inputs), np.asanyarray(targets)
    if len(inputs) != len(targets):
        raise InputError(f"inputs and targets must have equal lengths; got {len(inputs)} and {len(targets)}.")
    indices = np.arange(len(inputs))[slice(None) if indices is None else indices]  # This also takes a boolean mask.
    weights = np.ones(len(indices), np.float32) if weights is None else np.asarray(weights, np.float32)
    if weights.shape != indices.shape:
        raise InputError(f"weights must have shape {indices.shape}, one for each of indices; got {weights.shape}.")
    return ArrayDataset(inputs, targets, indices, weights)
