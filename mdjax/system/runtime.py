"""Process-wide setup, which must run before JAX initializes its backend."""

from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from typing import Literal

import jax
from platformdirs import user_cache_path

from mdjax.errors import InputError
from mdjax.system.heap import retain_freed_memory

Device = Literal["cpu", "gpu", "tpu"]

_MIN_COMPILE_TIME, _JAX_MIN_COMPILE_SECONDS = "jax_persistent_cache_min_compile_time_secs", 1.0
_EXTRAS = {"gpu": "cuda", "tpu": "tpu"}


@cache
def configure_runtime(device: Device | None = None) -> None:
    """Tunes malloc for the CPU backend, enables the compilation cache, and calls `use_device` if `device` is set.

    The command line calls this, and no other function of mdjax does. Call it after `join_hosts`, and before any other
    use of JAX.
    """
    if not _may_use_accelerator(device):
        retain_freed_memory()
    _use_compilation_cache()
    if device:
        use_device(device)


def use_device(device: Device) -> None:
    """Raises `InputError` unless JAX runs on `device`. By default, JAX falls back to the CPU without an accelerator."""
    if device == "cpu":
        jax.config.update("jax_platforms", "cpu")
    if (backend := jax.default_backend()) != device:
        advice = (
            f'Check its driver, and pip install "mdjax[{_EXTRAS[device]}]"'
            if device in _EXTRAS
            else "Call use_device before JAX computes anything"
        )
        raise InputError(f"A {device.upper()} was asked for, but JAX runs on the {backend.upper()}. {advice}.")


def _may_use_accelerator(device: Device | None) -> bool:
    """Returns whether a plugin is installed and allowed, without initializing JAX's backend."""
    is_cpu_only = "cpu" in (device, jax.config.values["jax_platforms"])
    return not is_cpu_only and any(map(find_spec, ("jax_plugins", "libtpu")))


def _use_compilation_cache() -> None:
    """Enables a private compilation cache, unless the user set one. Cached code is executed, so its mode is 0o700.

    JAX writes the cache only from process 0, so a multi-host job gets none: home directories may not be shared.
    """
    if jax.config.values["jax_compilation_cache_dir"] is not None or jax.distributed.is_initialized():
        return
    with suppress(OSError):  # Without a writable home directory, commands only start more slowly.
        directory = user_cache_path("mdjax") / "compiled"
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.chmod(0o700)
        jax.config.update("jax_compilation_cache_dir", str(directory))
        if jax.config.values[_MIN_COMPILE_TIME] == _JAX_MIN_COMPILE_SECONDS:
            jax.config.update(_MIN_COMPILE_TIME, 0.05)
