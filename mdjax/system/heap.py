"""Settings of glibc's malloc for XLA's CPU backend, which frees a program's temporary buffer after each call."""

import ctypes
import platform
from contextlib import suppress
from functools import cache

import numpy as np
import psutil

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8
_DEFAULT_MMAP_MAX = 65536
_HUGE_PAGE_HEAP = 2**33


@cache
def retain_freed_memory() -> None:
    """Keeps freed memory in the heap, as faulting it in again takes a fifth of a training step.

    Only the main arena retains large blocks, and threads choose their arena when JAX starts them.
    """
    if _set_malloc_options({_ARENA_MAX: 1, _MMAP_MAX: 0, _TRIM_THRESHOLD: -1}):
        with suppress(MemoryError):
            # NumPy asks Linux for huge pages. Nothing is touched, but the heap keeps that request for later blocks.
            np.empty(min(psutil.virtual_memory().total // 4, _HUGE_PAGE_HEAP), np.uint8)


def release_freed_memory() -> None:
    """After `retain_freed_memory`, trims the heap and restores `M_MMAP_MAX`, so that large blocks use mmap again."""
    if retain_freed_memory.cache_info().currsize and _set_malloc_options({_MMAP_MAX: _DEFAULT_MMAP_MAX}):
        ctypes.CDLL(None).malloc_trim(0)


def _set_malloc_options(options: dict[int, int]) -> bool:
    """Returns whether the C library is glibc, and so accepted `options`."""
    return platform.libc_ver()[0] == "glibc" and all(ctypes.CDLL(None).mallopt(*option) for option in options.items())
