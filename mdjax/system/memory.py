"""Memory limits and estimates, to reject work that cannot fit."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import psutil

from mdjax.errors import InputError

_CGROUP_LIMIT_PATHS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# Twice what the widest step of VGG16 holds in float32: 64 channels in and 64 out, at full resolution.
_BYTES_PER_PIXEL = 1024
_CPU_BATCH_BYTES = 2 * 1024**3


def get_host_memory() -> int:
    """Returns the bytes of RAM, or the limit of the container or of `ulimit -v` if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # The file is absent, or holds "max".
            limits.append(int(path.read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def get_device_memory() -> int:
    """Returns the bytes that one local device can hold."""
    return _get_accelerator_memory() or get_host_memory()


def get_batch_memory() -> int:
    """Returns the bytes that one batch of inference may take on one device."""
    return _get_accelerator_memory() or min(_CPU_BATCH_BYTES, get_host_memory() // 2)


def estimate_inference_bytes(height: int, width: int) -> int:
    """Returns the peak memory of one image in a large network."""
    return height * width * _BYTES_PER_PIXEL


def count_bytes(tree: Any) -> int:
    """Returns the total size of a pytree of arrays or of `jax.ShapeDtypeStruct`s."""
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in jax.tree.leaves(tree))


def require_bytes(byte_count: int, description: str, advice: str = "Choose smaller values.") -> None:
    """Raises `InputError` if `byte_count` exceeds one device's memory. Linux would overcommit, then OOM-kill."""
    if byte_count > (limit := get_device_memory()):
        raise InputError(
            f"{description} needs at least {byte_count / 1e9:,.1f} GB, but the device has {limit / 1e9:,.1f}. {advice}"
        )


def _get_accelerator_memory() -> int | None:
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
