"""Parametrizes a test over eager, `jit` and `vmap` calls."""

import jax
import numpy as np
import pytest


def call_eagerly(function):
    return function


def call_under_vmap(function):
    """Wraps `function` to run as the second element of a batch of two, after a different example."""

    def call(*arguments):
        batch = [np.stack([np.flip(argument), argument]) for argument in arguments]
        return jax.tree.map(lambda result: result[1], jax.vmap(function)(*batch))

    return call


every_mode = pytest.mark.parametrize("mode", [call_eagerly, jax.jit, call_under_vmap])
