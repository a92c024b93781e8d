"""LoRA (Hu et al., 2022): a dense layer keeps its kernel frozen, and learns a low-rank product that is added to it.

The update is a small fraction of the backbone's size, and training needs no gradient for the kernels.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext
from jax import lax
from jaxtyping import Array

from mdjax.networks.variables import Variables, flatten_variables, unflatten_variables
from mdjax.system.blas import use_one_blas_thread

_DOWN_INITIALIZER = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def enable_lora(rank: int, *, train: bool) -> AbstractContextManager:
    """Returns a context in which every `nn.Dense` has the LoRA parameters `down` and `up`. `up` starts at zero."""
    return nn.intercept_methods(partial(_apply_lora, rank, train)) if rank else nullcontext()


def supports_lora(variables: Variables) -> bool:
    """Returns whether `variables` has LoRA layers and no batch norm, which would drift under frozen kernels."""
    return "batch_stats" not in variables and any(name.endswith("/down") for name in flatten_variables(variables))


@use_one_blas_thread()
def merge_lora(variables: Variables) -> Variables:
    """Returns equivalent variables with each `down @ up` added to its kernel, and `down` and `up` removed."""
    arrays = flatten_variables(variables)
    for layer in [name.removesuffix("down") for name in arrays if name.endswith("/down")]:
        arrays[f"{layer}kernel"] = arrays[f"{layer}kernel"] + arrays.pop(f"{layer}down") @ arrays.pop(f"{layer}up")
    return unflatten_variables(arrays)


def _apply_lora(
    rank: int, train: bool, call: Callable[..., Array], args: Any, kwargs: Any, context: InterceptorContext
) -> Array:
    y, layer = call(*args, **kwargs), context.module
    if not (isinstance(layer, nn.Dense) and context.method_name == "__call__"):
        return y
    x = args[0] if args else kwargs["inputs"]
    down = layer.param("down", _DOWN_INITIALIZER, (x.shape[-1], rank))
    up = layer.param("up", nn.initializers.zeros, (rank, layer.features))
    down, up = down.astype(x.dtype), up.astype(x.dtype)
    # `custom_vjp` does not support forward mode, so inference uses the direct product.
    return y + (_apply_low_rank(x, down, up) if train else x @ down @ up)


@jax.custom_vjp
def _apply_low_rank(x: Array, down: Array, up: Array) -> Array:
    return x @ down @ up


def _apply_low_rank_forward(x: Array, down: Array, up: Array) -> tuple[Array, tuple[Array, ...]]:
    projected = x @ down
    return projected @ up, (x, projected, down, up)


def _apply_low_rank_backward(residuals: tuple[Array, ...], cotangent: Array) -> tuple[Array, Array, Array]:
    """Transposes only the low-rank arrays. XLA would copy the full-rank ones, which takes a sixth of a train step."""
    x, projected, down, up = residuals
    projected_cotangent = cotangent @ up.T
    down_cotangent = lax.optimization_barrier(_sum_outer_products(projected_cotangent, x)).T
    return projected_cotangent @ down.T, down_cotangent, _sum_outer_products(projected, cotangent)


def _sum_outer_products(projected: Array, full_rank: Array) -> Array:
    return lax.optimization_barrier(projected.reshape(-1, projected.shape[-1]).T) @ full_rank.reshape(
        -1, full_rank.shape[-1]
    )


_apply_low_rank.defvjp(_apply_low_rank_forward, _apply_low_rank_backward)
