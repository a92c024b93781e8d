"""The tf.data pipeline. It maps the same batched functions that prediction calls, so the two cannot diverge."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.util import find_spec
from itertools import batched, chain
from types import ModuleType
from typing import Any

import numpy as np

from mdjax.data.blocks import Row
from mdjax.system.devices import bind_matmul_precision, count_usable_cores, map_in_threads

BatchFunction = Callable[[Sequence[int]], Iterable[Row]]
"""Maps a list of indices to one row for each."""


def create_batched_dataset(create_rows: BatchFunction, indices: Sequence[int], batch_size: int) -> Any:
    """Returns a `tf.data.Dataset` of the rows of `indices`, in order. Batches are computed in parallel, and ahead."""
    tf = import_tensorflow()
    (first_row,) = create_rows([indices[0]])
    specs = {name: np.asarray(value) for name, value in first_row.items()}

    @bind_matmul_precision
    def create_columns(batch: np.ndarray) -> list[np.ndarray]:
        rows = list(create_rows(batch.tolist()))
        return [np.stack([row[name] for row in rows]) for name in specs]

    @tf.autograph.experimental.do_not_convert  # There is no control flow on tensors to rewrite.
    def load_batch(batch: Any) -> dict[str, Any]:
        columns = tf.numpy_function(create_columns, [batch], [spec.dtype for spec in specs.values()], stateful=False)
        return {
            name: tf.ensure_shape(column, (None, *spec.shape))
            for (name, spec), column in zip(specs.items(), columns, strict=True)
        }

    # Autotuning cannot profile a Python function.
    worker_count = count_usable_cores() + 1
    batches = tf.data.Dataset.from_tensor_slices(np.asarray(indices)).batch(batch_size)
    rows = batches.map(load_batch, num_parallel_calls=worker_count, deterministic=True).prefetch(worker_count).unbatch()
    options = tf.data.Options()
    options.threading.private_threadpool_size = worker_count
    return rows.with_options(options)


def create_parallel_dataset(create_row: Callable[[int], Row], indices: Sequence[int]) -> Any:
    """`create_batched_dataset` for a function of one index."""
    return create_batched_dataset(lambda batch: map(create_row, batch), indices, 1)


def iterate_batched_rows(create_rows: BatchFunction, indices: Sequence[int], batch_size: int) -> Iterator[Row]:
    """Yields the rows of `create_batched_dataset`, or the same rows from threads if TensorFlow is not installed.

    Python 3.15 and many accelerator images have no TensorFlow.
    """
    if find_spec("tensorflow") is None:
        row_batches = map_in_threads(lambda batch: list(create_rows(list(batch))), batched(indices, batch_size))
        yield from chain.from_iterable(row_batches)
        return
    errors: list[Exception] = []

    def create_rows_and_record_error(batch: Sequence[int]) -> list[Row]:
        try:
            return list(create_rows(batch))
        except Exception as error:
            errors.append(error)
            raise StopIteration from None  # TensorFlow would log any other exception, and replace it by an `OpError`.

    try:
        yield from create_batched_dataset(create_rows_and_record_error, indices, batch_size).as_numpy_iterator()
    except (StopIteration, import_tensorflow().errors.OpError):
        if not errors:
            raise
    if errors:
        raise errors[0]


def iterate_parallel_rows(create_row: Callable[[int], Row], indices: Sequence[int]) -> Iterator[Row]:
    """`iterate_batched_rows` for a function of one index."""
    return iterate_batched_rows(lambda batch: map(create_row, batch), indices, 1)


@cache
def import_tensorflow() -> ModuleType:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # It would only print a notice: TensorFlow computes nothing.
    import tensorflow as tf

    tf.config.set_visible_devices([], "GPU")
    return tf
