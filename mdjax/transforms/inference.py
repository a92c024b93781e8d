"""Inference rewrites: batch-norm folding and, on a CPU, convolutions as matrix products."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
from jaxtyping import Array, PyTree

from mdjax.system.devices import get_matmul_precision
from mdjax.transforms.cpu_convolutions import replace_convolutions_with_matmuls
from mdjax.transforms.folding import fold_batch_norm
from mdjax.transforms.program import Builder, Program, Variable, find_dependents


def apply_inference_rewrites(builder: Builder, image: Variable, outputs: tuple[Variable, ...]) -> None:
    fold_batch_norm(builder, image, outputs)
    if jax.default_backend() == "cpu":
        replace_convolutions_with_matmuls(builder, image)


def optimize_for_inference(
    f: Callable[[PyTree, Array], PyTree], variables: PyTree, example_input: Any
) -> Callable[[Array], PyTree]:
    """Returns an optimized `partial(f, variables)` for inputs with the shape and dtype of `example_input`.

    Steps that depend only on `variables` run now. Functions that compare equal share one trace and one compilation,
    whatever their variables.
    """
    leaves, tree = jax.tree.flatten(variables)
    shapes = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in (example_input, *leaves))
    prepare_weights, run = _partition_function(f, tree, shapes, get_matmul_precision())
    return partial(run, prepare_weights(leaves))


@lru_cache(maxsize=16)
def _partition_function(
    f: Callable[[PyTree, Array], PyTree], tree: Any, shapes: tuple[Any, ...], _precision: str | None
) -> tuple[Callable, Callable]:
    """Splits `f` into two functions: variable leaves to prepared weights, and (weights, input) to the output.

    The trace depends on the ambient matmul precision, so `_precision` is part of the cache key.
    """
    builder = Builder()
    image, *leaves = map(builder.create_variable, shapes)
    outputs, output_tree = builder.call(lambda x, *arrays: f(tree.unflatten(arrays), x), image, *leaves)
    apply_inference_rewrites(builder, image, outputs)
    image_dependents = find_dependents(image, builder.steps)
    weight_steps = tuple(step for step in builder.steps if image_dependents.isdisjoint(step.inputs))
    input_steps = tuple(step for step in builder.steps if not image_dependents.isdisjoint(step.inputs))
    operands = dict.fromkeys([*(variable for step in input_steps for variable in step.inputs), *outputs])
    prepared_variables = tuple(
        variable for variable in operands if variable not in image_dependents and variable.literal is None
    )
    computed = {variable for step in weight_steps for variable in step.outputs}.intersection(prepared_variables)
    weight_program = Program(
        image,
        (*leaves, *builder.weights),
        weight_steps,
        tuple(variable for variable in prepared_variables if variable in computed),
        None,
        builder.has_custom_derivatives,
    )
    input_program = Program(
        image, prepared_variables, input_steps, outputs, output_tree, builder.has_custom_derivatives
    )

    fold, apply = (jax.jit(partial(_run_program, program)) for program in (weight_program, input_program))

    def prepare_weights(arrays: list[Array]) -> list[Array]:
        weights = [*arrays, *builder.weights.values()]
        # Unmodified weights bypass the compiled function, which would copy them.
        arrays_by_variable = dict(
            zip((*weight_program.weights, *weight_program.outputs), (*weights, *fold(weights, None)), strict=True)
        )
        return [arrays_by_variable[variable] for variable in prepared_variables]

    return prepare_weights, lambda weights, x: output_tree.unflatten(apply(weights, x))


def _run_program(program: Program, weights: list[Array], x: Array) -> list[Array]:
    values = program.evaluate(*program.guard_inputs((weights, x)))
    return [values[variable] for variable in program.outputs]
