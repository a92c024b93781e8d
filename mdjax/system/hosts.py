"""Multi-host runs, through `jax.distributed`. On a single host, these functions do not communicate.

Every host runs the same code and shares one file system. Host 0 is the primary host, which writes the outputs.
"""

import os
import pickle
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np
from jax.experimental import multihost_utils

from mdjax.errors import InputError


def join_hosts(coordinator: str | None = None, count: int | None = None, index: int | None = None) -> None:
    """Initializes `jax.distributed`, as host `index` of `count`. Call it before any other use of JAX.

    On a TPU pod, or under Slurm or Open MPI, JAX detects the arguments.
    """
    if count is not None and index is not None and index >= count:
        raise InputError(f"The host index must be from 0 to {count - 1} for {count} hosts; got {index}.")
    jax.config.update("jax_enable_preemption_service", False)  # It would intercept training's SIGTERM.
    try:
        jax.distributed.initialize(coordinator, count, index, local_device_ids=_get_local_device_ids())
    except ValueError as error:
        raise InputError(f"Cannot join the other hosts: {error} Pass --coordinator, --hosts and --host.") from error


def _get_local_device_ids() -> list[int] | None:
    """Returns all visible GPUs if this is its host's only task, or None for JAX's default of one GPU for each task.

    Without `CUDA_VISIBLE_DEVICES` the list is empty, which JAX takes as no restriction.
    """
    node_count = os.environ.get("SLURM_STEP_NUM_NODES") or os.environ.get("SLURM_JOB_NUM_NODES")
    is_only_slurm_task = node_count is not None and node_count == os.environ.get("SLURM_NTASKS")
    mpi_task_count = os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    is_only_task = mpi_task_count == "1" if mpi_task_count else is_only_slurm_task
    if not is_only_task or "JAX_LOCAL_DEVICE_IDS" in os.environ:
        return None
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    return list(range(len(visible_devices.split(",")))) if visible_devices else []


def is_multihost() -> bool:
    return jax.distributed.is_initialized() and jax.process_count() > 1


def is_primary_host() -> bool:
    return not is_multihost() or jax.process_index() == 0


def get_host_shard[Item](items: Sequence[Item]) -> Sequence[Item]:
    """Returns this host's shard of `items`, assigned round-robin."""
    return items[jax.process_index() :: jax.process_count()] if is_multihost() else items


def is_true_on_any_host(condition: bool) -> bool:
    """Returns the logical OR over all hosts. It is a collective, so all must call it at the same point."""
    return bool(multihost_utils.process_allgather(np.array(condition)).any()) if is_multihost() else condition


def synchronize_hosts() -> None:
    is_true_on_any_host(False)


def map_across_hosts[Item, Result](
    function: Callable[[Sequence[Item]], Iterable[Result]], items: Sequence[Item]
) -> list[Result]:
    """Returns `function(items)`, which has one result for each item. Each host computes only its shard."""
    local_results = list(function(get_host_shard(items)))
    if not is_multihost():
        return local_results
    message = np.frombuffer(pickle.dumps(local_results), np.uint8)
    max_length = multihost_utils.process_allgather(np.array(len(message))).max()
    messages = multihost_utils.process_allgather(np.resize(message, max_length))
    shards = [pickle.loads(padded_message.tobytes()) for padded_message in messages]
    return [shards[index % len(shards)][index // len(shards)] for index in range(len(items))]
