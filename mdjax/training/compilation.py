"""Compiles a training step with the fastest options for the backend, unless it cannot fit in memory."""

import time
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jaxtyping import PRNGKeyArray

from mdjax.system.devices import is_on_accelerator
from mdjax.system.heap import release_freed_memory
from mdjax.system.memory import count_bytes, get_device_memory
from mdjax.training.trainer import Batch, Trainer, TrainState

_LARGE_BUFFER_BYTES = 2**28
_DEALLOCATION_SECONDS = 0.002
# glibc cannot always reuse a freed, aligned block for one of the same size, so a heap may hold several.
_MAX_RETAINED_BUFFER_COUNT = 6


def get_compiler_options() -> dict[str, str]:
    """Returns `compiler_options` for the outermost `jax.jit` around `train_step`. They are empty on an accelerator.

    By default XLA's CPU backend runs a convolution on one core, and its gradient up to seven times as slowly.

    >>> jax.jit(abs, compiler_options=get_compiler_options())(-1).item()
    1
    """
    if is_on_accelerator():
        return {}
    return {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"}


def compile_train_step(trainer: Trainer, key: PRNGKeyArray, state: TrainState, batch: Batch) -> jax.stages.Compiled:
    """Returns `trainer.train_step`, compiled for the shapes and shardings of these arguments. It donates its state.

    Raises `MemoryError` if the step cannot fit. XLA crashes on some huge shapes, so they are checked before compiling.
    """
    jitted = jax.jit(trainer.train_step, donate_argnums=1, compiler_options=get_compiler_options())
    traced = jitted.trace(key, state, batch)
    input_bytes = count_bytes(batch) // jax.device_count()
    _check_memory(input_bytes + _estimate_activation_bytes(traced.jaxpr.jaxpr) // jax.device_count())
    compiled = traced.lower().compile()
    # An accelerator refuses what it cannot hold. Linux would overcommit, then OOM-kill the process.
    if not is_on_accelerator() and (analysis := compiled.memory_analysis()):
        _check_memory(input_bytes + analysis.temp_size_in_bytes)
        if _MAX_RETAINED_BUFFER_COUNT * analysis.temp_size_in_bytes > get_device_memory():
            release_freed_memory()
    return compiled


def limit_heap_growth(train_step: jax.stages.Compiled) -> Callable[..., Any]:
    """Returns `train_step`, which on a CPU waits until XLA has freed its temporary buffer, if that is large.

    XLA frees it just after the results are ready. A step that starts sooner adds another such buffer to the heap.
    """
    analysis = None if is_on_accelerator() else train_step.memory_analysis()
    if analysis is None or analysis.temp_size_in_bytes < _LARGE_BUFFER_BYTES:
        return train_step

    def run_and_wait(*arguments: Any) -> Any:
        results = jax.block_until_ready(train_step(*arguments))
        time.sleep(_DEALLOCATION_SECONDS)
        return results

    return run_and_wait


def _check_memory(byte_count: int) -> None:
    if byte_count > (limit := get_device_memory()):
        raise MemoryError(f"train_step needs at least {byte_count / 1e9:,.1f} GB; the device has {limit / 1e9:,.1f}.")


def _estimate_activation_bytes(jaxpr: core.Jaxpr) -> int:
    """Returns a lower bound: the largest result of a convolution or matrix product in `jaxpr`, and its gradient."""
    products = (core.primitives.conv_general_dilated_p, core.primitives.dot_general_p)
    sizes = [2 * count_bytes(equation.outvars[0].aval) for equation in jaxpr.eqns if equation.primitive in products]
    return max([0, *sizes, *map(_estimate_activation_bytes, core.subjaxprs(jaxpr))])
