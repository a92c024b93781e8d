"""Reads and writes nested dictionaries of arrays as safetensors files, which contain no executable code."""

import json
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from mdjax.errors import InputError
from mdjax.networks.variables import Variables, flatten_variables, hash_array, unflatten_variables
from mdjax.system.files import write_file_atomically


def write_variables(path: Path, variables: Variables) -> None:
    """Writes `variables` atomically. Equal arrays are stored once, because classifiers often share a backbone."""
    name_by_hash: dict[str, str] = {}
    tensors, aliases = {}, {}
    for name, value in sorted(flatten_variables(variables).items()):
        array = np.asarray(value, order="C")
        original = name_by_hash.setdefault(hash_array(array), name)
        if original == name:
            tensors[name] = array
        else:
            aliases[name] = original
    with write_file_atomically(path) as temporary_path:
        # Python writes the bytes, so that the umask applies and a full disk raises `OSError`.
        temporary_path.write_bytes(save(tensors, metadata={"aliases": json.dumps(aliases)}))


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Returns arrays by name. Raises `InputError` for a missing or corrupt file, `OSError` for other I/O errors."""
    try:
        path.open("rb").close()  # safetensors reports every failure to open a file as "not found".
        with safe_open(path, framework="numpy") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
            aliases = json.loads((file.metadata() or {}).get("aliases", "{}"))
        return tensors | {name: tensors[original] for name, original in aliases.items()}
    except (FileNotFoundError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path}: cannot read these weights: {error}") from error


def read_variables(path: Path) -> Variables:
    return unflatten_variables(read_tensors(path))
