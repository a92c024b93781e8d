"""Estimates the paper's sweep with the `packed` transform, and corrects the estimate by a few exact passes.

The linearization's error varies smoothly over the image. So the errors at a random sample of windows both measure the
estimate and, interpolated, remove much of the error elsewhere.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.spatial.distance import cdist
from scipy.special import softmax

from mdjax.errors import InputError
from mdjax.explain.marginals import Marginals, average_samples, draw_patches
from mdjax.explain.predictors import ClassIndex, check_target
from mdjax.explain.sampler import Sampler, estimate_sampler_bytes
from mdjax.explain.windows import pack_windows, select_spread_windows
from mdjax.system.blas import use_one_blas_thread
from mdjax.system.devices import get_concurrent_call_count, is_on_accelerator, map_in_threads
from mdjax.system.memory import get_batch_memory
from mdjax.transforms.packed_estimator import NO_CORNER, Linearized, packed

CHECK_COUNT = 64
"""The number of windows that are recomputed exactly, with one sample each."""
GAP_CELL_COUNT, RECTIFIED_GAP_CELL_COUNT = 2, 3
"""The gap between the windows of one pass, in cells of the feature map at the cut. ReLUs' residuals spread further."""

# The error's covariance: Gaussians of the distance, as (variance, length in windows), and uncorrelated noise.
_ERROR_COMPONENTS = ((0.7, 2 / 3), (0.3, 2))
# Less noise variance fits the exact map slightly better, but makes the map depend more on which windows are checked.
_ERROR_NOISE_VARIANCE = 1.5
# In units of the root mean square. An outlier is particular to its window, and must not spread to its neighbors.
_MAX_RELATIVE_ERROR = 2.5
_INTERPOLATION_CHUNK_SIZE = 4096

Corners = Int[np.ndarray, "windows 2"]

_draw_patches = jax.jit(draw_patches, static_argnums=(4, 5))


def sweep_packed(
    key: PRNGKeyArray,
    predict_fn: Any,
    image: Float[Array, "height width channels"],
    sampler: Sampler,
    corners: Corners,
    *,
    window: int,
    samples: int,
    target: ClassIndex | None = None,
    progress: Callable[[int], object] | None = None,
    check_count: int = CHECK_COUNT,
) -> Marginals:
    """Estimates `sweep_exactly` for `predict_fn`, a `CutFunction`, from the same samples."""
    batch_size, linearized = _get_batch_size(), linearize(predict_fn, image)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((key, sampler, linearized))):
        raise InputError("The packed sweep schedules its passes on the host. Call it outside jit and vmap.")
    clean = np.asarray(linearized.evaluate_clean(), np.float32)
    check_target(target, clean.shape)

    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    checked = select_spread_windows(rng, corners, check_count)
    checked_samples = np.arange(len(checked)) % samples
    groups = pack_windows(corners, window, compute_window_gap(linearized))
    # A chunk of this many groups fills whole batches.
    chunk_size = batch_size // math.gcd(batch_size, samples)
    # The slots vary with the region, and rounding them up to a power of 2 leaves few shapes to compile.
    slot_count = 2 ** math.ceil(math.log2(groups.shape[1]))
    chunks = np.pad(groups, ((0, -len(groups) % chunk_size), (0, slot_count - groups.shape[1])), constant_values=-1)
    sampler_memory = get_batch_memory() // 2 // get_concurrent_call_count()
    sampler_batch_size = max(sampler_memory // estimate_sampler_bytes(window, image.shape[2]), 1)

    def estimate_chunk(indices: Int[np.ndarray, "groups slots"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        patches = np.asarray(_draw_patches(sampler, key, image, corners[indices.ravel()], samples, sampler_batch_size))
        pass_corners = np.where(indices[..., None] < 0, NO_CORNER, corners[indices]).repeat(samples, axis=0)
        by_pass = patches.reshape(*indices.shape, *patches.shape[1:]).swapaxes(1, 2)
        estimates = _map_passes(linearized.__call__, by_pass.reshape(-1, *by_pass.shape[2:]), pass_corners, batch_size)
        by_window = estimates.reshape(len(indices), samples, -1, len(clean)).swapaxes(1, 2)
        return indices.ravel(), patches, by_window.reshape(-1, samples, len(clean))

    means = np.empty((len(corners), 3, len(clean)), np.float32)
    checked_patches = np.empty((len(checked), window, window, image.shape[2]), np.float32)
    checked_estimates = np.empty((len(checked), len(clean)), np.float32)
    for indices, patches, estimates in map_in_threads(
        estimate_chunk, chunks.reshape(-1, chunk_size, slot_count), get_concurrent_call_count()
    ):
        means[indices[indices >= 0]] = average_samples(estimates[indices >= 0])
        check_indices, slots = np.nonzero(checked[:, None] == indices)
        checked_patches[check_indices] = patches[slots, checked_samples[check_indices]]
        checked_estimates[check_indices] = estimates[slots, checked_samples[check_indices]]
        if progress is not None:
            progress(int((indices >= 0).sum()))

    exact = _evaluate_windows(linearized, checked_patches, corners[checked], batch_size)
    errors = _compute_log(exact) - _compute_log(checked_estimates)
    max_errors = _MAX_RELATIVE_ERROR * np.sqrt(np.mean(errors**2, axis=0))
    errors, positions = errors.clip(-max_errors, max_errors), corners / window
    # Each half of the samples is corrected by its own checks, so that the halves stay independent.
    subsets = [checked_samples >= 0, checked_samples % 2 == 0, checked_samples % 2 == 1]
    corrections = np.stack(
        [_interpolate_errors(positions, positions[checked[subset]], errors[subset]) for subset in subsets]
    )
    held_out_estimates = _correct_probabilities(checked_estimates, _predict_held_out_errors(positions[checked], errors))
    return Marginals(
        clean, _correct_probabilities(means.swapaxes(0, 1), corrections), np.stack([exact, held_out_estimates])
    )


def linearize(predict_fn: Any, image: Float[Array, "height width channels"]) -> Linearized:
    """Prepares `predict_fn`, a `CutFunction`, with the compilations that `sweep_packed` uses."""
    return packed(predict_fn).prepare(image, _get_batch_size())


def compute_window_gap(linearized: Linearized) -> int:
    """Returns the gap between the windows of one pass, in pixels."""
    return round((RECTIFIED_GAP_CELL_COUNT if linearized.has_rectifiers else GAP_CELL_COUNT) * linearized.cell_size)


def _get_batch_size() -> int:
    return 32 if is_on_accelerator() else 4


def _map_passes(f: Callable[[Any, Any], Any], patches: np.ndarray, corners: np.ndarray, batch_size: int) -> np.ndarray:
    """Returns `f(patches, corners)`, computed in batches. The last batch wraps around, so that it compiles once."""
    batches = np.arange(len(patches) + -len(patches) % batch_size).reshape(-1, batch_size) % len(patches)
    return np.concatenate([f(patches[batch], corners[batch]) for batch in batches], dtype=np.float32)[: len(patches)]


def _evaluate_windows(linearized: Linearized, patches: np.ndarray, corners: Corners, batch_size: int) -> np.ndarray:
    def evaluate_batch(start: int) -> np.ndarray:
        batch = np.s_[start : start + batch_size, None]
        return _map_passes(linearized.evaluate_exactly, patches[batch], corners[batch], batch_size)[:, 0]

    starts = range(0, len(patches), batch_size)
    return np.concatenate(list(map_in_threads(evaluate_batch, starts, get_concurrent_call_count())))


def _compute_log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, np.finfo(np.float32).tiny), dtype=np.float64)


def _correct_probabilities(probabilities: np.ndarray, log_errors: np.ndarray) -> np.ndarray:
    return softmax(_compute_log(probabilities) + log_errors, axis=-1).astype(np.float32)


def _compute_error_covariance(positions: np.ndarray, other_positions: np.ndarray) -> np.ndarray:
    squared_distances = cdist(positions, other_positions, "sqeuclidean")
    return sum(variance * np.exp(-squared_distances / (2 * length**2)) for variance, length in _ERROR_COMPONENTS)  # type: ignore[return-value]


def _compute_error_precision(positions: np.ndarray) -> np.ndarray:
    return np.linalg.inv(
        _compute_error_covariance(positions, positions) + _ERROR_NOISE_VARIANCE * np.eye(len(positions))
    )


@use_one_blas_thread()
def _interpolate_errors(positions: np.ndarray, checked_positions: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Returns the posterior mean of a Gaussian process at `positions`."""
    weights = _compute_error_precision(checked_positions) @ errors
    chunks = np.split(positions, range(_INTERPOLATION_CHUNK_SIZE, len(positions), _INTERPOLATION_CHUNK_SIZE))
    return np.concatenate([_compute_error_covariance(chunk, checked_positions) @ weights for chunk in chunks])


@use_one_blas_thread()
def _predict_held_out_errors(positions: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Returns `_interpolate_errors` at each position from all the others, in closed form."""
    precision = _compute_error_precision(positions)
    return errors - precision @ errors / np.diag(precision)[:, None]
