"""The signatures in the API reference, compared with those of the code."""

import inspect
import math
from itertools import pairwise

import jax.numpy as jnp
import pytest

import mdjax
from mdjax.model.pipeline import Scores
from mdjax.model.trained_model import Prediction
from mdjax.training.trainer import is_argmax
from tests.test_docs import CHECKOUT, parse_page

CLASSES_WITHOUT_SIGNATURE = {"Backbone", "Config", "InputError", "Model"}
"""Users do not call their constructors."""
DEFAULT_NAMESPACE = {
    "Extensions": mdjax.Extensions,
    "Patient": mdjax.Patient,
    "is_argmax": is_argmax,
    "jnp": jnp,
    "nan": math.nan,
}


def list_public_objects(module=mdjax, prefix=""):
    objects = {}
    for name in module.__all__:
        value = getattr(module, name)
        objects |= list_public_objects(value, f"{name}.") if inspect.ismodule(value) else {prefix + name: value}
    return objects


@pytest.fixture(scope="module")
def public_objects():
    methods = inspect.getmembers(mdjax.Model, inspect.isfunction)
    public_methods = {f"Model.{name}": method for name, method in methods if not name.startswith("_")}
    return list_public_objects() | public_methods | {"Prediction": Prediction, "Scores": Scores}


@pytest.fixture(scope="module")
def documented_parameters():
    """Maps each name to the text of its parameters. An entry is a list item that starts with a code span."""
    tokens = [token for token in parse_page(CHECKOUT / "docs" / "api.md") if token.type != "paragraph_open"]
    entries = [inline.children[0].content for token, inline in pairwise(tokens) if token.type == "list_item_open"]
    return dict(entry.removesuffix(")").partition("(")[::2] for entry in entries)


def describe_parameters(function):
    """Compares defaults by `repr`, so that NaN equals NaN. The only default factory is `dict`."""
    return [
        (name, parameter.kind, repr(parameter.default).replace("<factory>", "{}"))
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self"
    ]


def test_api_reference_lists_exactly_the_public_names(public_objects, documented_parameters):
    assert documented_parameters.keys() == public_objects.keys()


def test_api_reference_has_the_parameters_and_defaults_of_the_code(public_objects, documented_parameters):
    for name in public_objects.keys() - CLASSES_WITHOUT_SIGNATURE:
        documented_function = eval(f"lambda {documented_parameters[name]}: None", dict(DEFAULT_NAMESPACE))
        assert describe_parameters(documented_function) == describe_parameters(public_objects[name]), name
