"""A function as a flat list of primitive steps.

Unlike a jaxpr, a `Program` has no nested calls, holds no weights and compares by value. Two traces of one network
are therefore equal whatever their weights, and share a compilation.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np
from jax.extend import core
from jaxtyping import Array

from mdjax.errors import InputError
from mdjax.transforms.primitives import CALL_JAXPR_PARAMS, CUSTOM_DERIVATIVE_CALLS


class Variable(NamedTuple):
    """A symbolic array. A scalar literal carries its bytes, so that XLA sees it as a constant."""

    id: int
    shape: tuple[int, ...]
    dtype: Any
    literal: bytes | None = None

    @property
    def abstract(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


class Step(NamedTuple):
    """One application of a primitive."""

    primitive: core.Primitive
    frozen_params: tuple[tuple[str, Any], ...]
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    implementation: Callable[..., Array] | None = None
    """Replaces the primitive, and takes the same parameters."""

    @property
    def params(self) -> dict[str, Any]:
        return dict(self.frozen_params)

    def apply(self, *operands: Array, **overrides: Any) -> Sequence[Array]:
        params = self.params | overrides
        if self.implementation:
            return [self.implementation(*operands, **params)]
        result = self.primitive.bind(*operands, **self.primitive.get_bind_params(params))
        return result if self.primitive.multiple_results else [result]


@dataclass(frozen=True)
class Program:
    """A sequence of steps that computes the leaves of a pytree from an image and weights."""

    image: Variable
    weights: tuple[Variable, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Variable, ...]
    output_tree: Any
    has_custom_derivatives: bool = False
    """Whether inlining dropped a `custom_jvp` or `custom_vjp` rule."""

    def guard_inputs[Tree](self, inputs: Tree) -> Tree:
        """Returns `inputs`, which raise `InputError` under differentiation if the derivative would be wrong."""
        return _forbid_differentiation(inputs) if self.has_custom_derivatives else inputs

    def evaluate(self, weights: Sequence[Array], image: Array | np.ndarray) -> "Values":
        """Runs all steps, and returns the value of every variable."""
        values = Values(zip((self.image, *self.weights), (image, *weights), strict=True))
        for step in self.steps:
            values.update(zip(step.outputs, step.apply(*(values[variable] for variable in step.inputs)), strict=True))
        return values


@jax.custom_jvp
def _forbid_differentiation(inputs: Any) -> Any:
    return inputs


@_forbid_differentiation.defjvp
def _raise_on_differentiation(primals: Any, tangents: Any) -> NoReturn:
    raise InputError(
        "f has custom derivative rules, which a prepared function does not keep. "
        "Differentiate f itself, or incremental(f)(image, patches, corners)."
    )


class Values(dict[Variable, Any]):
    """Arrays keyed by variable. A literal's value is decoded on lookup."""

    def __missing__(self, variable: Variable) -> Any:
        if variable.literal is None:
            raise KeyError(variable)
        return np.frombuffer(variable.literal, variable.dtype).reshape(())


def find_dependents(source: Variable, steps: Iterable[Step]) -> set[Variable]:
    """Returns `source` and every variable computed from it."""
    dependent_variables = {source}
    for step in steps:
        if not dependent_variables.isdisjoint(step.inputs):
            dependent_variables.update(step.outputs)
    return dependent_variables


class Builder:
    """Traces functions into steps, and collects the arrays that they close over as `weights`."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.weights: dict[Variable, Array] = {}
        self.has_custom_derivatives = False
        self._variable_count = 0

    def create_variable(self, aval: Any, literal: bytes | None = None) -> Variable:
        self._variable_count += 1
        return Variable(self._variable_count, aval.shape, aval.dtype, literal)

    def call(self, function: Callable[..., Any], *inputs: Variable) -> tuple[tuple[Variable, ...], Any]:
        """Appends the steps of `function(*inputs)`, and returns the leaves and tree structure of its result."""
        # A new lambda bypasses JAX's trace cache, which would miss a change in what `function` closes over.
        trace = jax.make_jaxpr(lambda *arrays: function(*arrays), return_shape=True)
        jaxpr, result = trace(*(variable.abstract for variable in inputs))
        return self._inline(jaxpr, inputs), jax.tree.structure(result)

    def define(self, output: Variable, function: Callable[..., Array], *inputs: Variable) -> None:
        """Appends steps that assign `function(*inputs)` to `output`. The last step must produce the result."""
        self.call(function, *inputs)
        self.steps[-1] = self.steps[-1]._replace(outputs=(output,))

    def _add_weight(self, array: Any, aval: Any) -> Variable:
        variable = self.create_variable(aval)
        self.weights[variable] = array
        return variable

    def _inline(self, callee: Any, inputs: Iterable[Variable]) -> tuple[Variable, ...]:
        jaxpr, constants = (callee.jaxpr, callee.consts) if isinstance(callee, core.ClosedJaxpr) else (callee, ())
        variables = dict(zip(jaxpr.invars, inputs, strict=True))
        variables |= {
            var: self._add_weight(array, var.aval) for var, array in zip(jaxpr.constvars, constants, strict=True)
        }

        def resolve_atom(atom: Any) -> Variable:
            if not isinstance(atom, core.Literal):
                return variables[atom]
            aval: Any = atom.aval
            if aval.shape:
                return self._add_weight(atom.val, aval)
            return self.create_variable(aval, np.asarray(atom.val, aval.dtype).tobytes())

        for equation in jaxpr.eqns:
            operands = tuple(map(resolve_atom, equation.invars))
            if equation.primitive.name in CALL_JAXPR_PARAMS:
                self.has_custom_derivatives |= equation.primitive.name in CUSTOM_DERIVATIVE_CALLS
                results = self._inline(equation.params[CALL_JAXPR_PARAMS[equation.primitive.name]], operands)
            else:
                results = tuple(self.create_variable(var.aval) for var in equation.outvars)
                self.steps.append(Step(equation.primitive, tuple(equation.params.items()), operands, results))
            variables.update(zip(equation.outvars, results, strict=True))
        return tuple(map(resolve_atom, jaxpr.outvars))
