"""A linear head on stored features, solved by L-BFGS. With far more features than lesions, Adam converges poorly.

The features stay on the device if they take at most an eighth of its memory, and are otherwise streamed in chunks.
"""

import logging
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array
from scipy.optimize import minimize

from mdjax.errors import InputError
from mdjax.networks.head import Head
from mdjax.networks.variables import Variables, merge_variables
from mdjax.system.devices import is_on_accelerator
from mdjax.system.memory import get_device_memory
from mdjax.training.datasets import ArrayDataset
from mdjax.training.trainer import Batch, LossFn

logger = logging.getLogger(__name__)

CPU_CHUNK_SIZE = 64
"""A chunk of this size stays in the cache between the forward and the backward pass."""
ACCELERATOR_CHUNK_SIZE = 1024
MAX_RESIDENT_FRACTION = 1 / 8
MAX_ITERATIONS = 500
TOLERANCE = 1e-6
"""The solver stops when an iteration reduces the objective by less than this fraction."""


def standardize_head(variables: Variables, dataset: ArrayDataset) -> Variables:
    """Returns a head's `variables` with the mean and variance of `dataset` in its batch norm, and zero logits."""
    read_chunks = partial(_read_chunks, dataset._replace(weights=np.ones_like(dataset.weights)))
    mean = sum(chunk.weights @ chunk.inputs for chunk in read_chunks()) / np.float32(len(dataset.indices))
    variance = sum(chunk.weights @ (chunk.inputs - mean) ** 2 for chunk in read_chunks()) / np.float32(
        len(dataset.indices)
    )
    logits = jax.tree.map(np.zeros_like, variables["params"]["logits"])
    return merge_variables(
        variables, {"params": {"logits": logits}, "batch_stats": {"norm": {"mean": mean, "var": variance}}}
    )


def solve_linear_head(
    head: Head, variables: Variables, dataset: ArrayDataset, loss_fn: LossFn, penalty: float
) -> Variables:
    """Minimizes the weighted sum of the losses, plus `penalty` / 2 times the kernel's squared change."""
    initial_params = variables["params"]["logits"]
    initial_vector, unravel = _ravel_to_float64(initial_params), ravel_pytree(initial_params)[1]
    is_kernel = _ravel_to_float64(
        {name: np.full(array.shape, name == "kernel") for name, array in initial_params.items()}
    )
    l2_penalty = penalty * is_kernel
    # Preconditioning: at this scale the kernel and the bias move the logits equally, so L-BFGS converges quickly.
    step_scale = np.where(is_kernel, 1 / math.sqrt(len(initial_params["kernel"])), 1)
    variables = jax.device_put(variables)
    feature_bytes = len(dataset.indices) * math.prod(dataset.inputs.shape[1:]) * dataset.inputs.dtype.itemsize
    is_resident = feature_bytes <= MAX_RESIDENT_FRACTION * get_device_memory()
    resident_chunks = [jax.device_put(chunk) for chunk in _read_chunks(dataset)] if is_resident else []

    def compute_objective(scaled_change: np.ndarray) -> tuple[float, np.ndarray]:
        change = step_scale * scaled_change
        logits = unravel((initial_vector + change).astype(np.float32))
        values, gradient = [], np.zeros(len(initial_vector), np.float32)
        for chunk in resident_chunks or _read_chunks(dataset):
            value, gradient = _accumulate_gradient(gradient, logits, variables, chunk, head=head, loss_fn=loss_fn)
            values.append(value)
        values, gradient = jax.device_get((values, gradient))  # The only synchronization.
        total = np.sum(values, dtype=np.float64) + (l2_penalty * change) @ change / 2
        return float(total), step_scale * (gradient + l2_penalty * change)

    options = {"maxiter": MAX_ITERATIONS, "ftol": TOLERANCE}
    solution = minimize(compute_objective, np.zeros_like(initial_vector), jac=True, method="L-BFGS-B", options=options)
    if not math.isfinite(solution.fun):
        raise InputError("A linear head's loss is not finite. Check its backbone, and any custom loss.")
    if solution.nit >= MAX_ITERATIONS:
        logger.warning(
            f"A linear head was still improving after {MAX_ITERATIONS} iterations. A higher penalty converges sooner."
        )
    return jax.device_get(
        merge_variables(
            variables, {"params": {"logits": unravel((initial_vector + step_scale * solution.x).astype(np.float32))}}
        )
    )


@partial(jax.jit, static_argnames=("head", "loss_fn"))
def _accumulate_gradient(
    gradient_sum: Any, logits: Any, variables: Variables, chunk: Batch, *, head: Head, loss_fn: LossFn
) -> tuple[Array, Array]:
    """Returns the loss of `chunk`, and `gradient_sum` plus its gradient."""

    def compute_loss_sum(logits: Any) -> Array:
        outputs: Any = head.apply(merge_variables(variables, {"params": {"logits": logits}}), chunk.inputs)
        return jnp.sum(jnp.asarray(chunk.weights) * jax.vmap(loss_fn)(outputs.logits, chunk.targets))

    with jax.default_matmul_precision("highest"):
        value, gradient = jax.value_and_grad(compute_loss_sum)(logits)
    return value, gradient_sum + ravel_pytree(gradient)[0]


def _ravel_to_float64(tree: Any) -> np.ndarray:
    """Returns the leaves in the order of `ravel_pytree`, but in the float64 that L-BFGS takes."""
    return np.concatenate(jax.tree.leaves(tree), axis=None, dtype=np.float64)


def _read_chunks(dataset: ArrayDataset) -> Iterator[Any]:
    size = ACCELERATOR_CHUNK_SIZE if is_on_accelerator() else CPU_CHUNK_SIZE
    for positions, weights in dataset.get_padded_batches(size):
        chunk = dataset.read_batch(positions, weights)
        yield chunk._replace(inputs=chunk.inputs.reshape(size, -1))
