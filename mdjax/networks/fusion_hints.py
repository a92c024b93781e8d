"""Hints that stop XLA's CPU backend from fusing operations where that is slower. They change no value."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax
from jax import lax
from jaxtyping import Array

_ARE_HINTS_ENABLED = ContextVar("are_hints_enabled", default=True)


def insert_fusion_barrier(x: Array) -> Array:
    """Returns `x`, which a CPU writes to memory before any operation reads it."""
    return lax.optimization_barrier(x) if jax.default_backend() == "cpu" and _ARE_HINTS_ENABLED.get() else x


@contextmanager
def omit_fusion_hints() -> Iterator[None]:
    """Traces without hints, for a network's key or for a program that other backends run."""
    token = _ARE_HINTS_ENABLED.set(False)
    try:
        yield
    finally:
        _ARE_HINTS_ENABLED.reset(token)
