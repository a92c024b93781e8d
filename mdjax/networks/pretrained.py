"""Pretrained weights in PyTorch's layout, from the Hugging Face hub or a file."""

from collections.abc import Hashable, Mapping
from functools import lru_cache
from pathlib import Path

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from mdjax.errors import InputError
from mdjax.networks.backbone import Backbone
from mdjax.networks.tensors import read_tensors
from mdjax.networks.torch_tensors import convert_torch_tensors
from mdjax.networks.variables import (
    Variables,
    flatten_variables,
    init_random_variables,
    unflatten_variables,
)
from mdjax.system.disk_cache import cache_arrays
from mdjax.system.files import get_file_version
from mdjax.system.repositories import HUB_WEIGHTS_FILE, download_hub_file


def load_initial_weights(backbone: Backbone, source: str, key: PRNGKeyArray, shape: tuple[int, ...]) -> Variables:
    """Returns `load_pretrained(backbone, source)`, or random variables if `source` is "random"."""
    return (
        jax.device_get(init_random_variables(key, backbone, shape))
        if source == "random"
        else load_pretrained(backbone, source)
    )


def load_pretrained(backbone: Backbone, source: str) -> Variables:
    """Loads the variables of `backbone` from `source`.

    `source` is a safetensors file, or a repository such as "timm/densenet201.tv_in1k" with an optional "@COMMIT".
    Calls for the same file share their arrays, which are therefore read-only.
    """
    path = locate_weights(source)
    if not path.is_file():
        raise InputError(f"{path}: cannot read these weights: no such file.")
    return unflatten_variables(_load_cached_arrays(backbone, source, path, get_file_version(path)))


@lru_cache(maxsize=8)
def _load_cached_arrays(backbone: Backbone, source: str, path: Path, version: Hashable) -> Mapping[str, np.ndarray]:
    """Returns read-only arrays by name. Those of a built-in backbone from the hub are converted only once."""

    def convert_file() -> Mapping[str, np.ndarray]:
        return flatten_variables(convert_torch_tensors(backbone, read_tensors(path), source=source))

    is_cached = is_on_hub(source) and type(backbone).__module__.startswith("mdjax.")
    key = "weights", backbone.clone(dtype=np.float32), path
    arrays = cache_arrays(key, version, convert_file) if is_cached else convert_file()
    for array in arrays.values():
        array.flags.writeable = False
    return arrays


def is_on_hub(source: str) -> bool:
    return source != "random" and not source.endswith(".safetensors")


def locate_weights(source: str) -> Path:
    """Returns the path of `source`. A repository is downloaded once, and never checked for updates."""
    if not is_on_hub(source):
        return Path(source).expanduser()
    return download_hub_file(source, HUB_WEIGHTS_FILE, alternative="set weights to a .safetensors file")


def get_revision(path: Path) -> str | None:
    """Returns the commit of a file in the hub's cache, whose path ends in `snapshots/COMMIT/model.safetensors`."""
    return path.parent.name if path.parent.parent.name == "snapshots" else None
