"""Compiles a trained network for inference: as it is for a few inputs, or with batch norm folded for many."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mdjax.networks.variables import Network, Variables, flatten_variables
from mdjax.system.devices import get_scoring_precision, replicate, use_scoring_precision
from mdjax.system.programs import compile_function, get_compilation_lock
from mdjax.transforms.inference import optimize_for_inference

MIN_FOLDED_IMAGE_COUNT = 200
"""From about this many images on, folding saves more time than the seconds that it takes."""

InferenceFunction = Callable[[Variables, Any], Any]
Signature = tuple[Any, tuple[jax.ShapeDtypeStruct, ...], str | None]
"""The tree and the leaves of an input, and the matmul precision."""


@dataclass(frozen=True)
class NetworkApply:
    """`network.apply`. Equal networks compare equal, and so share a compilation."""

    network: Network
    method: str = "__call__"

    def __call__(self, variables: Variables, inputs: Array) -> Any:
        return self.network.apply(variables, inputs.astype(jnp.float32), method=self.method)


class CompiledInference:
    """A thread-safe `partial(f, variables)`, compiled at the scoring precision for each signature of its input."""

    def __init__(self, f: InferenceFunction, variables: Variables, folded: bool, persistent: bool) -> None:
        self._f, self._variables, self._folded, self._persistent = f, variables, folded, persistent
        self._functions: dict[Signature, Callable[[Any], Any]] = {}
        self._called_signatures: set[Signature] = set()

    @use_scoring_precision()
    def __call__(self, inputs: Any) -> Any:
        if (signature := _get_signature(inputs)) in self._called_signatures:
            return self._functions[signature](inputs)
        with get_compilation_lock(self._f, *signature):  # A jitted function compiles in its first call.
            results = self._specialize(signature)(inputs)
            self._called_signatures.add(signature)
        return results

    @use_scoring_precision()
    def precompile(self, abstract_inputs: Any) -> None:
        """Does the part of a first call that needs no data: folding, or loading or compiling a persistent program."""
        with get_compilation_lock(self._f, *(signature := _get_signature(abstract_inputs))):
            self._specialize(signature)

    def _specialize(self, signature: Signature) -> Callable[[Any], Any]:
        if signature not in self._functions:
            arguments = self._f, self._variables, signature[0].unflatten(signature[1])
            self._functions[signature] = (
                optimize_for_inference(*arguments)
                if self._folded
                else partial(compile_function(*arguments, persistent=self._persistent), self._variables)
            )
        return self._functions[signature]


def compile_inference(
    f: InferenceFunction,
    variables: Variables,
    *,
    folded: bool = False,
    persistent: bool = False,
    device_put: Callable = replicate,
) -> CompiledInference:
    """Puts `variables` on the devices, and binds them to `f`, which must be hashable.

    A `folded` function takes one array, and any other a pytree. `persistent` is as in `compile_function`.
    """
    return CompiledInference(f, device_put(variables), folded and _is_convolutional(variables), persistent)


def _get_signature(inputs: Any) -> Signature:
    leaves, tree = jax.tree.flatten(inputs)
    return tree, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves), get_scoring_precision()


def _is_convolutional(variables: Variables) -> bool:
    """Returns whether convolutions hold enough of the backbone to amortize folding. In ConvNeXt they do not."""
    leaves = [leaf for name, leaf in flatten_variables(variables).items() if "/head/" not in name]
    return sum(leaf.size for leaf in leaves if leaf.ndim == 4) > sum(leaf.size for leaf in leaves) / 4
