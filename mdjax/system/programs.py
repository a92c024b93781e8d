"""`jax.jit` with compiled programs that later processes load without tracing, which takes most of a command's start."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial, wraps
from threading import Lock
from typing import Any
from uuid import uuid4

import jax
import numpy as np
from jax.experimental import serialize_executable

from mdjax.system import disk_cache

Function = Callable[..., Any]


def compile_function(f: Function, *arguments: Any, persistent: bool) -> Function:
    """Returns `jax.jit(f)` for arguments of these types. Functions that compare equal share a compilation.

    A `persistent` program is kept on disk under `repr(f)`, so all the code that `f` runs must be built in.
    """
    if not (persistent and jax.device_count() == 1 and disk_cache.get_cache_directory()):
        return partial(_call_jitted, f)
    leaves, tree = jax.tree.flatten(arguments)
    signature = f, tree, tuple(map(jax.typeof, leaves)), repr(jax.config.values)
    with get_compilation_lock(*signature):
        return _load_or_compile(*signature)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class BuiltIn:
    """Marks a callable pytree that runs only mdjax's code, so that the text of its structure identifies that code."""

    f: Function

    def __call__(self, *arguments: Any) -> Any:
        return self.f(*arguments)


def jit_persistently(function: Function) -> Function:
    """`jax.jit` for a function of a callable pytree and arrays. If that is `BuiltIn`, the program is kept on disk."""
    jitted = jax.jit(function)

    @wraps(function)
    def call_compiled(f: Function, *arguments: Any) -> Any:
        leaves, tree = jax.tree.flatten((f, *arguments))
        if not isinstance(f, BuiltIn) or any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            return jitted(f, *arguments)
        return compile_function(_FlatFunction(function, tree), leaves, persistent=True)(leaves)

    return call_compiled


@dataclass(frozen=True)
class _FlatFunction:
    """`function` of the leaves of its arguments. The arguments' own types would have to be pickled with the program."""

    function: Function
    tree: Any

    def __call__(self, leaves: list[Any]) -> Any:
        return self.function(*self.tree.unflatten(leaves))

    def __repr__(self) -> str:
        """Omits the addresses of functions, which differ between processes."""
        return re.sub(" at 0x[0-9a-fA-F]+", "", f"{self.function.__module__} {self.function} {self.tree}")


@cache
def get_compilation_lock(*program: Any) -> Lock:
    """Returns one lock for each program, without which concurrent first calls would each trace and compile it."""
    return Lock()


@cache
def _load_or_compile(f: Function, tree: Any, types: tuple[Any, ...], settings: str) -> Function:
    key = "program", f, tree, types, settings, os.environ.get("XLA_FLAGS"), _describe_device()
    if entry := disk_cache.read_entry(key, None):
        with suppress(jax.errors.JaxRuntimeError):  # XLA has checks of its own, for example of the instruction set.
            return serialize_executable.deserialize_and_load(*entry)
    shapes = [jax.ShapeDtypeStruct(type_.shape, type_.dtype, weak_type=type_.weak_type) for type_ in types]
    # A unique name misses JAX's own cache. A CPU program from there would be serialized without its machine code.
    renamed = partial(f)
    renamed.__dict__["__name__"] = f"program_{uuid4().hex}"
    compiled = jax.jit(renamed).lower(*tree.unflatten(shapes)).compile()
    disk_cache.write_entry(key, None, serialize_executable.serialize(compiled))
    return compiled


def _describe_device() -> tuple[Any, ...]:
    """Returns the device's kind, its runtime's version and the host's instruction sets."""
    device, instruction_sets = jax.devices()[0], np.show_config(mode="dicts").get("SIMD Extensions")
    return device.device_kind, device.client.platform_version, instruction_sets


@partial(jax.jit, static_argnums=0)
def _call_jitted(f: Function, *arguments: Any) -> Any:
    return f(*arguments)
