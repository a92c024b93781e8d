"""Keeps results between processes, beside JAX's compilation cache, so that a command starts without tracing.

An entry is named by its `key`, and is valid for one `version` of its inputs, of mdjax's source and of the libraries.
A stale or modified entry is computed again and replaced. Without a local compilation cache, nothing is kept.
"""

import hashlib
import math
import pickle
import platform
import sys
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from itertools import accumulate
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mdjax import _IMPORT_TIME
from mdjax.errors import InputError
from mdjax.system.files import get_file_version, write_file_atomically

_LIBRARIES = ("jax", "jaxlib", "flax", "numpy")
_HEADER_BYTES = hashlib.sha256().digest_size
_ALIGNMENT = 64
"""In bytes. XLA's CPU backend uses an array at such an address without copying it."""


def get_cache_directory() -> Path | None:
    directory = jax.config.values["jax_compilation_cache_dir"]
    is_enabled = directory and jax.config.values["jax_enable_compilation_cache"] and "://" not in str(directory)
    return Path(directory, "mdjax") if is_enabled else None


def cache_value[Value](key: Any, version: Any, compute: Callable[[], Value]) -> Value:
    """Returns `compute()`, which must be picklable. `key` and `version` are compared by their `repr`."""
    if (value := read_entry(key, version)) is None:
        write_entry(key, version, value := compute())
    return value


def cache_arrays(key: Any, version: Any, compute: Callable[[], Mapping[str, np.ndarray]]) -> Mapping[str, np.ndarray]:
    """As `cache_value`, but cached arrays are read-only maps of a file, which is valid until it is modified."""
    if (path := _get_entry_path(key, ".arrays")) is None:
        return compute()
    with suppress(OSError, ValueError), path.open("rb") as file:
        if layout := read_entry(key, (version, get_file_version(file.fileno()))):
            buffer = np.asarray(np.memmap(file, mode="r"))
            return {name: np.ndarray(shape, dtype, buffer, offset) for name, shape, dtype, offset in layout}
    arrays = compute()
    offsets = accumulate((math.ceil(array.nbytes / _ALIGNMENT) * _ALIGNMENT for array in arrays.values()), initial=0)
    layout = [(name, array.shape, array.dtype, next(offsets)) for name, array in arrays.items()]
    with suppress(OSError, InputError):
        with write_file_atomically(path) as temporary_path, temporary_path.open("wb") as output:
            for name, _, _, offset in layout:
                output.seek(offset)
                output.write(arrays[name].tobytes())
        write_entry(key, (version, get_file_version(path)), layout)
    return arrays


def read_entry(key: Any, version: Any) -> Any:
    """Returns the value that `write_entry` stored, or None."""
    if (path := _get_entry_path(key)) is not None:
        with suppress(OSError):
            with path.open("rb") as file:
                header, content = file.read(_HEADER_BYTES), file.read()
            if header == _create_header(version, content):
                return pickle.loads(content)
    return None


def write_entry(key: Any, version: Any, value: Any) -> None:
    """Stores `value` if the cache is writable. Otherwise the next process only starts more slowly."""
    if (path := _get_entry_path(key)) is not None:
        content = pickle.dumps(value)
        with suppress(OSError, InputError), write_file_atomically(path) as temporary_path:
            temporary_path.write_bytes(_create_header(version, content) + content)


def _get_entry_path(key: Any, suffix: str = ".pickle") -> Path | None:
    """Returns None without a cache. Each host has separate entries, as hosts may share a home directory."""
    if (directory := get_cache_directory()) is None or _is_source_modified():
        return None
    return directory / (hashlib.sha256(repr((platform.node(), key)).encode()).hexdigest() + suffix)


def _is_source_modified() -> bool:
    """Returns whether a source file changed after `import mdjax`, so that this process may be running other code."""
    return any(not path.exists() or path.stat().st_ctime > _IMPORT_TIME for path in _list_source_files())


@cache
def _list_source_files() -> list[Path]:
    return sorted(Path(__file__).parents[1].rglob("*.py"))


def _create_header(version: Any, content: bytes) -> bytes:
    return hashlib.sha256(repr((version, _hash_source_files(), zlib.crc32(content))).encode()).digest()


@cache
def _hash_source_files() -> str:
    digest = hashlib.sha256(repr([sys.version, *map(metadata.version, _LIBRARIES)]).encode())
    for path in _list_source_files():
        digest.update(path.read_bytes())
    return digest.hexdigest()
