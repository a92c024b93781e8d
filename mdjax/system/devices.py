"""Dtypes, precision, meshes and sharding, batch sizes, and batched or threaded execution."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from operator import itemgetter
from threading import RLock
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from mdjax.errors import InputError
from mdjax.system.memory import estimate_inference_bytes, get_batch_memory

BATCH_PARTITION_SPEC = PartitionSpec("batch")

MAX_INFERENCE_BATCH_SIZE = 1024
_LAUNCH_LOCK = RLock()


def is_on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def describe_devices() -> str:
    devices, hosts = jax.devices(), f" on {jax.process_count()} hosts" * (jax.process_count() > 1)
    return f"{len(devices)} x {devices[0].device_kind}{hosts}" if len(devices) > 1 or is_on_accelerator() else "the CPU"


def count_usable_cores() -> int:
    """Returns the cores that this process may use, at most 16: more Python threads are no faster."""
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 16)


def get_training_dtype(*, force_bfloat16: bool = False) -> DTypeLike:
    """Returns bfloat16 on an accelerator, and by default float32 on a CPU, as only recent ones gain from bfloat16."""
    return jnp.bfloat16 if force_bfloat16 or is_on_accelerator() else jnp.float32


def get_matmul_precision() -> str | None:
    """Returns JAX's `jax_default_matmul_precision` in this thread, or None if it is unset."""
    return jax.config.values["jax_default_matmul_precision"]


def get_scoring_precision() -> str | None:
    """Returns the matmul precision of everything that makes a mask, a view or a score.

    Accelerators round float32 products to TF32 or bfloat16 by default, which moves scores across the threshold, so
    there it is "highest". A CPU computes in float32 without it. An explicit `jax_default_matmul_precision` wins.
    """
    return get_matmul_precision() or ("highest" if is_on_accelerator() else None)


@contextmanager
def use_scoring_precision(*, portable: bool = False) -> Iterator[None]:
    """Applies `get_scoring_precision`, as a context or a decorator.

    A `portable` function may be traced on a CPU and exported to an accelerator, so it defaults to "highest" on both.
    """
    with jax.default_matmul_precision(get_scoring_precision() or ("highest" if portable else None)):
        yield


@cache
def get_local_mesh() -> Mesh:
    """Returns the mesh of this host's devices, for prediction and attribution."""
    return Mesh(np.array(jax.local_devices()), ("batch",))


@cache
def get_global_mesh() -> Mesh:
    """Returns the mesh of all devices, ordered by host, for training."""
    return Mesh(np.array(sorted(jax.devices(), key=lambda device: device.process_index)), ("batch",))


def replicate(tree: Any, mesh: Mesh | None = None) -> Any:
    return _put_on_devices(tree, NamedSharding(mesh or get_local_mesh(), PartitionSpec()))


def shard_batch(tree: Any, mesh: Mesh | None = None) -> Any:
    """Shards the leading axis of `tree` over `mesh`. On a multi-host mesh, each host passes its local rows."""
    return _put_on_devices(tree, NamedSharding(mesh or get_local_mesh(), BATCH_PARTITION_SPEC))


def _put_on_devices(tree: Any, sharding: NamedSharding) -> Any:
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    return jax.tree.map(lambda array: jax.make_array_from_process_local_data(sharding, np.asarray(array)), tree)


def round_up_batch_size(batch_size: int, mesh: Mesh | None = None) -> int:
    """Returns `batch_size` rounded up to a multiple of the mesh's size."""
    return batch_size + -batch_size % (mesh or get_local_mesh()).size


@contextmanager
def translate_memory_errors(advice: str) -> Iterator[None]:
    """Converts out-of-memory errors, which XLA reports at length, to `InputError(advice)`."""
    try:
        yield
    except InputError:
        raise
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        if isinstance(error, MemoryError) or re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error)):
            raise InputError(advice) from error
        raise


def get_inference_batch_size() -> int:
    """Returns the default batch size. A CPU is fastest while activations stay in its cache."""
    return jax.local_device_count() * (32 if is_on_accelerator() else 4)


def clamp_inference_batch_size(batch_size: int | None, image_size: int) -> int:
    """Returns `batch_size`, or the default for None, reduced to what fits in memory. It does not change any score."""
    max_batch_size = jax.local_device_count() * max(
        1, get_batch_memory() // estimate_inference_bytes(image_size, image_size)
    )
    return min(batch_size or get_inference_batch_size(), max_batch_size, MAX_INFERENCE_BATCH_SIZE)


def get_preprocessing_batch_size() -> int:
    """Returns the batch size of the segmenter and the views. A CPU is fastest with one image for each thread."""
    return round_up_batch_size(8 if is_on_accelerator() else 1)


def get_concurrent_call_count() -> int:
    """Returns how many calls to run at once. One does not saturate a CPU; an accelerator needs only one queued."""
    return 2 if is_on_accelerator() else min(max(count_usable_cores(), 2), 8)


def apply_padded(function: Callable[[Any], Any], rows: Any, batch_size: int) -> Any:
    """Runs a batched function on up to `batch_size` rows of host arrays, always at one shape, so it compiles once."""
    row_count = len(jax.tree.leaves(rows)[0])
    if row_count != (padded_count := round_up_batch_size(batch_size)):
        rows = jax.tree.map(itemgetter(np.minimum(np.arange(padded_count), row_count - 1)), rows)
    if get_local_mesh().size == 1:
        results = function(rows)  # `jit` transfers its arguments faster than `device_put` does.
    else:
        rows = shard_batch(rows)
        # Collectives deadlock if devices receive programs in different orders. The wait is outside the lock.
        with _LAUNCH_LOCK:
            results = function(rows)
    return jax.tree.map(lambda array: np.asarray(array)[:row_count], results)


def apply_to_examples(function: Callable[[Any], Any], examples: Sequence[Any]) -> list[Any]:
    """Runs a batched function on a list of up to `get_preprocessing_batch_size` pytrees, and splits its result."""
    rows = jax.tree.map(lambda *arrays: np.stack(arrays), *examples)
    results = apply_padded(function, rows, get_preprocessing_batch_size())
    return [jax.tree.map(itemgetter(index), results) for index in range(len(examples))]


def map_over_batch(function: Callable[[Any], Any], rows: Any) -> Any:
    """`jax.vmap(function)(rows)`, but without `vmap` for one row: its reshapes would prevent batch norm folding."""
    if len(jax.tree.leaves(rows)[0]) > 1:
        return jax.vmap(function)(rows)
    return jax.tree.map(itemgetter(np.newaxis), function(jax.tree.map(itemgetter(0), rows)))


def bind_matmul_precision[Item, Result](function: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """Returns `function` at the caller's matmul precision, for another thread. JAX's contexts are thread-local."""
    precision = get_matmul_precision()

    def call_at_precision(item: Item) -> Result:
        with jax.default_matmul_precision(precision):
            return function(item)

    return call_at_precision


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int = 0
) -> Iterator[Result]:
    """Yields `map(function, items)` in order, from threads. It prefetches `workers` results, to bound memory."""
    workers, function = workers or count_usable_cores(), bind_matmul_precision(function)
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
