"""The store's keys: hashes of everything that a result depends on, including the code that computes it."""

import hashlib
import json
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import PIL
from jax.extend import core

from mdjax import __version__
from mdjax.networks.variables import hash_array
from mdjax.system.devices import get_scoring_precision

MAX_INLINED_BYTES = 1024
"""JAX passes larger captured arrays as arguments, so the lowered text omits their values."""


class CodeKey(NamedTuple):
    """A dependency that is computed by code."""

    identity: Any
    """The requested result, such as a view of some images. An upgrade does not change it."""
    implementation: Any
    """The code that currently computes it."""


def compute_content_key(depends_on: Any) -> str:
    """Returns the name of the store entry for `depends_on`, which must be JSON-serializable."""
    versions = [__version__, _hash_source_code(), jax.__version__, PIL.__version__]
    return hash_json([versions, get_scoring_precision(), depends_on])


def compute_identity_key(depends_on: Any) -> str:
    """`compute_content_key` without versions and implementations. mdjax 0.1 named its entries by this."""

    def is_code_key(node: Any) -> bool:
        return isinstance(node, CodeKey)

    return hash_json(
        jax.tree.map(lambda node: node.identity if is_code_key(node) else node, depends_on, is_leaf=is_code_key)
    )


def hash_json(content: Any) -> str:
    """Returns 24 hex digits of the SHA-256 of `content` as JSON with sorted keys."""
    return hashlib.sha256(json.dumps([1, content], sort_keys=True).encode()).hexdigest()[:24]


def compute_program_key(function: Callable[..., Any], *arguments: Any) -> CodeKey:
    """Identifies `function` by what it compiles to and by the arrays that it captures."""
    traced = jax.jit(lambda *inputs: function(*inputs)).trace(*arguments)
    nodes, text = list(_walk_jaxpr(traced.jaxpr)), traced.lower().as_text()
    arrays = [node for node in nodes if isinstance(node, np.ndarray)]
    large_digests = [hash_array(array) for array in arrays if array.nbytes > MAX_INLINED_BYTES]
    # Lowering drops `stop_gradient`, which changes the gradients.
    names = [node if isinstance(node, str) else hash_array(node) for node in nodes]
    return CodeKey(hash_json([text, large_digests] if large_digests else text), hash_json(names))


def compute_loss_key(loss: Callable[..., Any], class_count: int) -> CodeKey:
    """`compute_program_key` of a classifier's loss that also covers its gradient, which a custom rule may define."""
    arguments = np.zeros(class_count, np.float32), np.int32(0)
    return compute_program_key(loss, *arguments)._replace(
        implementation=compute_program_key(jax.grad(loss), *arguments)
    )


def _walk_jaxpr(node: Any) -> Iterator[str | np.ndarray]:
    """Yields the names of the primitives and the captured arrays, at any depth of nesting."""
    if isinstance(node, tuple | list):
        for element in node:
            yield from _walk_jaxpr(element)
    elif isinstance(node, core.Jaxpr | core.ClosedJaxpr):
        yield from map(_to_numpy, getattr(node, "consts", ()))
        yield from _walk_jaxpr(node.eqns)
        yield from _walk_jaxpr(getattr(node, "jaxpr", node).outvars)
    elif isinstance(node, core.JaxprEqn):
        yield node.primitive.name
        yield from _walk_jaxpr([*node.invars, *node.params.values()])
    elif isinstance(node, core.Literal):
        yield _to_numpy(node.val)


def _to_numpy(value: Any) -> np.ndarray:
    is_key = isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(value) if is_key else value)


@cache
def _hash_source_code() -> str:
    """Covers edits to the built-in networks and augmentations between two versions."""
    paths = [
        path for name in ("networks", "views") for path in sorted((Path(__file__).parents[1] / name).rglob("*.py"))
    ]
    return hash_json([path.read_text(encoding="utf-8") for path in paths])
