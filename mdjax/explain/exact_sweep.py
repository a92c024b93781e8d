"""The paper's sweep: one forward pass for each sample of each window, in chunks over the local devices."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Float, Int, PRNGKeyArray

from mdjax.explain.marginals import Marginals, average_samples, draw_patches
from mdjax.explain.predictors import ClassIndex, Predictor, check_target, estimate_batch_size
from mdjax.explain.sampler import Sampler, estimate_sampler_bytes
from mdjax.system.devices import BATCH_PARTITION_SPEC, get_local_mesh, replicate, round_up_batch_size, shard_batch
from mdjax.system.memory import get_batch_memory
from mdjax.transforms import Prepared, incremental

# Chunks dispatched ahead of the one that the host waits for, so that the devices are never idle.
_PREFETCH_CHUNK_COUNT = 2
# A loop over samples compiles slowly, so the paper's ten samples always run as one batch.
_MIN_SAMPLE_BATCH_SIZE = 10


def sweep_exactly(
    key: PRNGKeyArray,
    predict_fn: Predictor,
    image: Float[Array, "height width channels"],
    sampler: Sampler,
    corners: Int[np.ndarray, "windows 2"],
    *,
    window: int,
    samples: int,
    target: ClassIndex | None = None,
    progress: Callable[[int], object] | None = None,
    chunk_size: int | None = None,
) -> Marginals:
    """Returns the exact marginals. Under `jit` or `vmap` it is a `lax.map` over the chunks.

    `target` is only validated, before the sweep starts.
    """
    chunk_size = chunk_size or min(get_default_chunk_size(image.shape, samples, window), len(corners))
    sweep = _Sweep(key, image, sampler, incremental(predict_fn).prepare(image, (window, window)))
    first_window = image[:window, :window]
    mesh = None
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((sweep, first_window))):
        mesh, sweep, chunk_size = get_local_mesh(), replicate(sweep), round_up_batch_size(chunk_size)
    check_target(target, sweep.predict_patched.program.outputs[0].shape)

    # The clean image runs the same compiled program as the corrupted ones, so that rounding differences cancel.
    clean_patches = jnp.broadcast_to(first_window, (chunk_size, samples, *first_window.shape))
    origins = np.zeros((chunk_size, 2), np.int32)
    clean = _compute_mean_prediction(sweep.predict_patched, *_shard_windows((clean_patches, origins), mesh), mesh)
    clean = clean[0, 0] if mesh is None else np.asarray(clean)[0, 0]
    return Marginals(clean, _marginalize_windows(sweep, corners, samples, chunk_size, mesh, progress).swapaxes(0, 1))


def get_default_chunk_size(shape: Sequence[int], samples: int, window: int) -> int:
    """Returns the number of windows per chunk, over all local devices, for an image of `shape`."""
    # Sampling and prediction are separate programs, so each has the full memory budget.
    max_sampled_windows = get_batch_memory() // 2 // estimate_sampler_bytes(window, shape[2])
    return max(1, min(estimate_batch_size(shape) // samples, max_sampled_windows)) * jax.local_device_count()


class _Sweep(NamedTuple):
    """The inputs common to all chunks. They are `jit` arguments, so that no weight becomes a compiled constant."""

    key: PRNGKeyArray
    image: Float[Array, "height width channels"]
    sampler: Sampler
    predict_patched: Prepared


def _marginalize_windows(
    sweep: _Sweep,
    corners: Int[np.ndarray, "windows 2"],
    samples: int,
    chunk_size: int,
    mesh: Mesh | None,
    progress: Callable[[int], object] | None,
) -> Float[Array | np.ndarray, "windows 3 classes"]:
    """Returns the class probabilities with each window marginalized out. `mesh` is None while tracing."""
    # Padding with the last window gives all chunks one shape, and so one compilation.
    chunks = np.pad(corners, ((0, -len(corners) % chunk_size), (0, 0)), mode="edge").reshape(-1, chunk_size, 2)
    window_counts = np.minimum(chunk_size, len(corners) - chunk_size * np.arange(len(chunks)))

    def evaluate(chunk: Any) -> Array:
        chunk = _shard_windows(chunk, mesh)
        patches = _draw_patches(sweep.sampler, sweep.key, sweep.image, chunk, samples, mesh)
        return _compute_mean_prediction(sweep.predict_patched, patches, chunk, mesh)

    def report_progress(count: Any) -> None:
        if progress is not None:
            progress(int(count))

    if mesh is None:

        def evaluate_and_report(chunk_and_count: tuple[Array, Array]) -> Array:
            if progress is not None:
                jax.debug.callback(report_progress, chunk_and_count[1])
            return evaluate(chunk_and_count[0])

        return jnp.concatenate(lax.map(evaluate_and_report, (chunks, window_counts)))[: len(corners)]

    pending = deque(evaluate(chunk) for chunk in chunks[:_PREFETCH_CHUNK_COUNT])
    probabilities = []
    for next_index, count in enumerate(window_counts, start=_PREFETCH_CHUNK_COUNT):
        if next_index < len(chunks):
            pending.append(evaluate(chunks[next_index]))
        probabilities.append(np.array(pending.popleft())[:count])
        report_progress(count)
    return np.concatenate(probabilities)


@partial(jax.jit, static_argnames=("samples", "mesh"))
def _draw_patches(
    sampler: Sampler,
    key: PRNGKeyArray,
    image: Float[Array, "height width channels"],
    corners: Int[Array, "windows 2"],
    samples: int,
    mesh: Mesh | None,
) -> Float[Array, "windows samples window window channels"]:
    def draw_shard(replicated: tuple[Sampler, PRNGKeyArray, Array], corners: Array) -> Array:
        return draw_patches(*replicated, corners, samples)

    return _map_over_devices(draw_shard, mesh, (sampler, key, image), corners)


@partial(jax.jit, static_argnames="mesh")
def _compute_mean_prediction(
    predict_patched: Prepared,
    patches: Float[Array, "windows samples window window channels"],
    corners: Int[Array, "windows 2"],
    mesh: Mesh | None,
) -> Float[Array, "windows 3 classes"]:
    def predict_shard(predict_patched: Prepared, chunk: tuple[Array, Array]) -> Array:
        patches, corners = chunk
        max_samples = max(estimate_batch_size(predict_patched.program.image.shape), _MIN_SAMPLE_BATCH_SIZE)
        if patches.shape[1] <= max_samples:
            return average_samples(predict_patched(patches, corners).astype(jnp.float32))
        by_sample = lax.map(
            lambda sample: predict_patched(sample, corners), patches.swapaxes(0, 1), batch_size=max_samples
        )
        return average_samples(by_sample.astype(jnp.float32).swapaxes(0, 1))

    return _map_over_devices(predict_shard, mesh, predict_patched, (patches, corners))


def _map_over_devices(f: Callable[[Any, Any], Array], mesh: Mesh | None, replicated: Any, per_window: Any) -> Array:
    """Returns `f(replicated, per_window)`, with the windows sharded over `mesh`."""
    if mesh is not None:
        f = jax.shard_map(
            f,
            mesh=mesh,
            in_specs=(PartitionSpec(), BATCH_PARTITION_SPEC),
            out_specs=BATCH_PARTITION_SPEC,
            check_vma=False,
        )
    return f(replicated, per_window)


def _shard_windows(per_window: Any, mesh: Mesh | None) -> Any:
    return per_window if mesh is None else shard_batch(per_window)
