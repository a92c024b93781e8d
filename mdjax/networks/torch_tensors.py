"""Converts between a backbone's variables and a PyTorch state dict. Both directions use `map_tensors`."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mdjax.errors import InputError
from mdjax.networks.backbone import Backbone, TensorLayout
from mdjax.networks.variables import Variables, flatten_variables, get_variable_shapes, unflatten_variables

IMAGENET_SHAPE = (224, 224, 3)
TORCH_NAMES = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    paths: list[str]
    """Of the variables that the tensor concatenates on its first axis, such as "params/stem.0/kernel"."""


def convert_torch_tensors(backbone: Backbone, tensors: Mapping[str, np.ndarray], *, source: str) -> Variables:
    """Converts PyTorch `tensors` to variables. They must match one to one, except for `backbone.unused_tensors`."""
    shapes = get_shapes_by_path(backbone)
    layout = max(backbone.tensor_layouts, key=lambda layout: len(map_tensors(shapes, layout).keys() & tensors))
    unused_prefixes = (*backbone.unused_tensors, *(_rename(prefix, layout) for prefix in backbone.unused_tensors))
    remaining = {
        name: tensor
        for name, tensor in tensors.items()
        if not name.startswith(unused_prefixes) and not name.endswith(".num_batches_tracked")
    }
    arrays = {}
    for name, (shape, paths) in map_tensors(shapes, layout).items():
        if name not in remaining:
            raise InputError(f'{source} has no tensor "{name}". Are these weights for another backbone?')
        tensor = remaining.pop(name)
        if tensor.shape != shape:
            raise InputError(f'{source}: "{name}" has shape {tensor.shape}, but the backbone needs {shape}.')
        for path, part in zip(paths, np.split(tensor, len(paths)) if len(paths) > 1 else [tensor], strict=True):
            array = part.transpose(*range(2, part.ndim), 1, 0) if path.endswith("/kernel") else part
            arrays[path] = np.asarray(array, np.float32, order="C").reshape(shapes[path])
    if remaining:
        raise InputError(
            f'{source} has {len(remaining)} tensors that the backbone does not use, such as "{min(remaining)}".'
        )
    return unflatten_variables({path: arrays[path] for path in shapes})


def create_torch_tensors(backbone: Backbone, variables: Variables) -> dict[str, np.ndarray]:
    """Returns the contiguous float32 tensors, in timm's layout, that `convert_torch_tensors` turns into `variables`."""
    shapes, layout, arrays = get_shapes_by_path(backbone), backbone.tensor_layouts[0], flatten_variables(variables)
    for path, shape in shapes.items():
        if path not in arrays or arrays[path].shape != shape:
            raise InputError(f'variables must be those of the backbone, but have no array "{path}" of shape {shape}.')
    return {
        name: np.ascontiguousarray(
            np.concatenate([_convert_to_torch(path, np.asarray(arrays[path], np.float32), layout) for path in paths])
        )
        for name, (_, paths) in map_tensors(shapes, layout).items()
    }


def get_shapes_by_path(backbone: Backbone) -> dict[str, tuple[int, ...]]:
    variables = flatten_variables(get_variable_shapes(backbone, IMAGENET_SHAPE))
    return {path: variable.shape for path, variable in variables.items()}


def map_tensors(shapes: Mapping[str, tuple[int, ...]], layout: TensorLayout) -> dict[str, TensorSpec]:
    """Returns the tensors, by name, that store variables of these `shapes` in `layout`."""
    parts = defaultdict(list)
    for path in shapes:
        _, *layers, leaf = path.split("/")
        name = ".".join([*layers, TORCH_NAMES.get(leaf, leaf)])
        sort_key = [not re.search(pattern, name) for pattern, _ in layout.renamings]
        parts[_rename(name, layout)].append((sort_key, path))
    specs = {}
    for name, keyed_paths in parts.items():
        paths = [path for _, path in sorted(keyed_paths)]
        shape = _convert_to_torch(paths[0], np.broadcast_to(0, shapes[paths[0]]), layout).shape
        specs[name] = TensorSpec((len(paths) * shape[0], *shape[1:]) if len(paths) > 1 else shape, paths)
    return specs


def _rename(name: str, layout: TensorLayout) -> str:
    for pattern, replacement in layout.renamings:
        name = re.sub(pattern, replacement, name)
    return name


def _convert_to_torch(path: str, array: np.ndarray, layout: TensorLayout) -> np.ndarray:
    """Returns a view of the variable at `path`. A kernel's axes become [outputs, inputs, *window]."""
    if not path.endswith("/kernel"):
        return array
    kernel = array[None, None] if layout.has_pointwise_convs and array.ndim == 2 else array
    return np.moveaxis(kernel, (-1, -2), (0, 1))
