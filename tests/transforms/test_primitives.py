"""A primitive that JAX renames would silently lose its rule, so every listed name must exist."""

import pytest
from jax import lax
from jax.extend import core

from mdjax.transforms import locality, primitives

JAX_PRIMITIVE_NAMES = {
    value.name
    for module in (core.primitives, lax)
    for value in vars(module).values()
    if isinstance(value, core.Primitive)
}
GROUPS = {name: group for name, group in vars(primitives).items() if name.isupper()} | {"locality": locality._RULES}


@pytest.mark.parametrize("group_name", GROUPS)
def test_listed_primitives_exist_in_jax(group_name):
    assert set(GROUPS[group_name]) - JAX_PRIMITIVE_NAMES == set()
