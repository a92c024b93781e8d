"""Operations on Flax variables, which are nested dictionaries of arrays."""

import hashlib
import json
from collections.abc import Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jaxtyping import PRNGKeyArray

from mdjax.system.memory import count_bytes, require_bytes

Network = nn.Module
Variables = Mapping[str, Any]


def flatten_variables(variables: Variables) -> dict[str, Any]:
    return flatten_dict(dict(variables), sep="/")


def unflatten_variables(arrays: Mapping[str, Any]) -> dict[str, Any]:
    return unflatten_dict(dict(arrays), sep="/")


def get_variable_shapes(network: Network, input_shape: tuple[int, ...]) -> Variables:
    """Returns the shapes and dtypes of `network`'s variables, without allocating them."""
    return jax.eval_shape(network.init, jax.random.key(0), jax.ShapeDtypeStruct((1, *input_shape), jnp.float32))


def get_output_shapes(network: Network, input_shape: tuple[int, ...]) -> Any:
    """Returns the shapes and dtypes of `network`'s output for a batch of one."""
    abstract_input = jax.ShapeDtypeStruct((1, *input_shape), jnp.float32)
    return jax.eval_shape(network.init_with_output, jax.random.key(0), abstract_input)[0]


def init_random_variables(key: PRNGKeyArray, network: Network, input_shape: tuple[int, ...]) -> Variables:
    """Returns random variables, or raises `InputError` if they exceed memory. The check reuses the call's trace."""
    require_bytes(
        count_bytes(_initialize.eval_shape(key, network, input_shape)), f"Initializing {type(network).__name__}"
    )
    return _initialize(key, network, input_shape)


@partial(jax.jit, static_argnums=(1, 2))
def _initialize(key: PRNGKeyArray, network: Network, input_shape: tuple[int, ...]) -> Variables:
    return network.init(create_rbg_key(key), np.zeros((1, *input_shape), np.float32))


def create_rbg_key(key: PRNGKeyArray) -> PRNGKeyArray:
    """Derives an RBG key. Threefry takes a third of a second to compile per kernel; RBG is a single operation."""
    key_data = jax.random.key_data(key)
    key_data = jnp.tile(key_data, 2) if key_data.shape == (2,) else jax.random.bits(key, (4,), jnp.uint32)
    return jax.random.wrap_key_data(key_data, impl="unsafe_rbg")


def select_variables(variables: Variables, template: Variables) -> Variables:
    arrays = flatten_variables(variables)
    return unflatten_variables({name: arrays[name] for name in flatten_variables(template)})


def exclude_variables(variables: Variables, others: Variables) -> Variables:
    excluded_names = flatten_variables(others)
    return unflatten_variables(
        {name: array for name, array in flatten_variables(variables).items() if name not in excluded_names}
    )


def merge_variables(*variable_trees: Variables) -> Variables:
    return unflatten_variables(
        {name: array for tree in variable_trees for name, array in flatten_variables(tree).items()}
    )


def inherit_variables(initial: Variables, source: Variables) -> Variables:
    """Returns `initial`, with each array replaced by that of `source` if it has the same name and shape."""
    arrays, source_arrays = flatten_variables(initial), flatten_variables(source)
    for name in arrays.keys() & source_arrays.keys():
        if source_arrays[name].shape == arrays[name].shape:
            arrays[name] = np.asarray(source_arrays[name])
    return unflatten_variables(arrays)


def nest_variables(name: str, variables: Variables) -> Variables:
    """Returns `variables` as those of a parent module's submodule `name`."""
    return {collection: {name: tree} for collection, tree in variables.items()}


def get_child_variables(name: str, variables: Variables) -> Variables:
    """Returns the variables of submodule `name`. The inverse of `nest_variables`."""
    return {collection: tree[name] for collection, tree in variables.items() if name in tree}


def hash_array(array: np.ndarray) -> str:
    digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode())
    digest.update(array.tobytes())
    return digest.hexdigest()


def hash_variables(variables: Variables) -> str:
    digests = {name: hash_array(np.asarray(array)) for name, array in flatten_variables(variables).items()}
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()
