"""DeepLIFT with the rescale rule (Shrikumar et al., 2017), for any network, by interpreting its jaxpr.

DeepLIFT is backpropagation with each derivative replaced by a secant: the output's delta over the input's delta,
between a baseline and the image. So the network runs with unchanged values and these slopes, under `jax.grad`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient
from jaxtyping import Array, Bool, Float

from mdjax.errors import InputError
from mdjax.explain.batches import TracedFunction, broadcast_baseline, trace_function
from mdjax.explain.gradients import create_gradient_fn
from mdjax.explain.predictors import Baseline, Image, Score, convert_image
from mdjax.transforms import primitives
from mdjax.transforms.program import Step, Values, Variable


def compute_deeplift(score_fn: Score, image: Image, *, baseline: Baseline = 0.0) -> Float[Array, "height width"]:
    """Returns each pixel's contribution to `score_fn(image) - score_fn(baseline)`, which the map sums to.

    Where two image-dependent arrays combine nonlinearly, as in a gate or a softmax, the delta is divided by their
    Shapley values. `stop_gradient` is ignored, because a delta passes through it.

    Args:
        score_fn: Maps one float32 image to a scalar, such as a logit.
        image: [height, width, channels], in the range that `score_fn` takes: 0..255 for mdjax's models.
        baseline: A scalar, a color [channels] or an image, in the range of `image`.

    Returns:
        A float32 map, [height, width], in the score's units. It is positive where the image raises the score.

    Raises:
        InputError: If `score_fn` has a primitive without a DeepLIFT rule, such as a sort or a loop.

    >>> image = jnp.array([[[2.0], [5.0]]])
    >>> compute_deeplift(lambda x: jnp.maximum(x - 2, 0).sum(), image, baseline=1).tolist()
    [[0.0, 3.0]]
    """
    image = convert_image(image)
    jax.eval_shape(create_gradient_fn(score_fn), image)  # Raises for non-differentiable models, such as trees.
    return _compute_contributions(trace_function(score_fn, image), image, broadcast_baseline(baseline, image))


class _ValuePair(NamedTuple):
    """A variable's values for the image and for the baseline."""

    actual: Any
    reference: Any

    @property
    def delta(self) -> Array:
        return stop_gradient(self.actual) - self.reference

    @property
    def unit_tangent(self) -> Array:
        """Zero, with derivative 1 with respect to `actual`."""
        return self.actual - stop_gradient(self.actual)

    @property
    def is_nearly_constant(self) -> Bool[Array, "..."]:
        """True where the secant would be dominated by rounding error, so the gradient is more accurate."""
        return jnp.isclose(self.actual, self.reference, rtol=1e-4, atol=1e-6)


@jax.jit
def _compute_contributions(score: TracedFunction, image: Array, baseline: Array) -> Float[Array, "height width"]:
    multipliers = jax.grad(_compute_score_with_secants, argnums=1)(score, image, baseline)
    return (multipliers * (image - baseline)).sum(axis=-1)


def _compute_score_with_secants(score: TracedFunction, image: Array, baseline: Array) -> Float[Array, ""]:
    program = score.program
    reference = program.evaluate(score.weights, baseline)
    actual = Values(reference | {program.image: image})
    # Maps each image-dependent variable to its origin: an activation such as GELU is many elementwise steps, but
    # one function of the array that they start from.
    sources = {program.image: program.image}

    def get_pair(variable: Variable) -> _ValuePair:
        return _ValuePair(actual[variable], reference[variable])

    for step in program.steps:
        varying_inputs = [variable for variable in step.inputs if variable in sources]
        if not varying_inputs:
            continue
        name, operands = step.primitive.name, [get_pair(variable) for variable in step.inputs]
        origins = list(dict.fromkeys(sources[variable] for variable in varying_inputs))
        is_elementwise = name in primitives.ELEMENTWISE

        if name == "stop_gradient":
            results: Sequence[Array] = [operands[0].actual]
        elif _is_linear(step, varying_inputs) or not any(map(_is_float, step.outputs)):
            results = step.apply(*(operand.actual for operand in operands))
        elif is_elementwise and all(map(_is_float, origins)):
            origin_indices = [
                origins.index(sources[variable]) if variable in sources else None for variable in step.inputs
            ]
            results = [_apply_rescale_rule(step, operands, origin_indices, [get_pair(origin) for origin in origins])]
        elif name in primitives.EXTREMUM_REDUCTIONS:
            results = [_apply_extremum_rule(step, *operands)]
        elif name in primitives.BILINEAR:
            results = [_apply_product_rule(step, operands)]
        else:
            raise InputError(f'DeepLIFT has no rule for the primitive "{name}" in score_fn. Use Integrated Gradients.')

        actual.update(zip(step.outputs, results, strict=True))
        sources |= {output: origins[0] if is_elementwise and len(origins) == 1 else output for output in step.outputs}
    return actual[program.outputs[0]]


def _is_float(variable: Variable) -> bool:
    return jnp.issubdtype(variable.dtype, jnp.floating)


def _is_linear(step: Step, varying_inputs: Sequence[Variable]) -> bool:
    if not all(map(_is_float, varying_inputs)):  # An index or a condition depends on the image.
        return False
    if step.primitive.name == "div":
        return step.inputs[1] not in varying_inputs
    return (
        len(varying_inputs) == 1
        if step.primitive.name in primitives.BILINEAR
        else step.primitive.name in primitives.LINEAR
    )


def _apply_rescale_rule(
    step: Step, operands: Sequence[_ValuePair], origin_indices: Sequence[int | None], origins: Sequence[_ValuePair]
) -> Array:
    """Applies an elementwise `step`, with the derivative for each origin replaced by its contribution over its delta.

    `origin_indices[i]` is the origin of operand `i`. An origin's contribution is its mean marginal effect when origins
    switch from baseline to image in forward and in reverse order. For one or two origins that is the Shapley value.
    """

    def compute_output(active_origins: range) -> Array:
        values = (
            operand.actual if origin_index in active_origins else operand.reference
            for operand, origin_index in zip(operands, origin_indices, strict=True)
        )
        return stop_gradient(step.apply(*values)[0])

    origin_count = len(origins)
    inputs, secants = [operand.actual for operand in operands], []
    for origin_index, origin in enumerate(origins):
        forward = _ValuePair(compute_output(range(origin_index + 1)), compute_output(range(origin_index)))
        backward = _ValuePair(
            compute_output(range(origin_index, origin_count)), compute_output(range(origin_index + 1, origin_count))
        )
        use_gradient = origin.is_nearly_constant & forward.is_nearly_constant & backward.is_nearly_constant | (
            origin.delta == 0
        )
        contribution = (forward.delta + backward.delta) / 2
        secant = jnp.where(use_gradient, 0, contribution / jnp.where(use_gradient, 1, origin.delta))
        secants.append(secant * origin.unit_tangent)
        inputs = [
            jnp.where(use_gradient, value, stop_gradient(value)) if operand_origin == origin_index else value
            for value, operand_origin in zip(inputs, origin_indices, strict=True)
        ]
    (output,) = step.apply(*inputs)
    return sum(secants, start=output).astype(output.dtype)


def _apply_extremum_rule(step: Step, operand: _ValuePair) -> Array:
    """Applies max or min pooling with the rule of SHAP and Captum.

    For max, an increase is attributed to the image's largest input, and a decrease to the baseline's.
    """
    use_gradient = operand.delta == 0
    normalized_tangent = jnp.where(use_gradient, 0, operand.unit_tangent / jnp.where(use_gradient, 1, operand.delta))
    (actual,), (reference,) = (step.apply(stop_gradient(values) + normalized_tangent) for values in operand)
    delta = stop_gradient(actual - reference)
    is_image_extremum = delta > 0 if step.primitive.name.endswith("max") else delta < 0
    extremum = jnp.where(is_image_extremum, actual, reference)
    (output,) = step.apply(jnp.where(use_gradient, operand.actual, stop_gradient(operand.actual)))
    return output + delta * (extremum - stop_gradient(extremum))


def _apply_product_rule(step: Step, operands: Sequence[_ValuePair]) -> Array:
    """Applies a product of two image-dependent arrays, as in attention. Midpoint gradients give the Shapley values."""
    (output,) = step.apply(*(stop_gradient(operand.actual) for operand in operands))
    (midpoint_output,) = step.apply(*(operand.actual - operand.delta / 2 for operand in operands))
    return output + (midpoint_output - stop_gradient(midpoint_output))
