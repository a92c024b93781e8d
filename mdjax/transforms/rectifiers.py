"""Exposes the ReLUs of a suffix, so that `packed` can add what their linearization misses.

With the clean pass's active set `m`, `relu(x) = m x + r(x)`, where the residual `r` is zero unless `x` changed sign.
A piecewise linear suffix is thus exactly linear in the features at the cut and the residuals of all its ReLUs. Each
residual arises near the patch that causes it, before later layers spread its effect over the image.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PyTree

from mdjax.transforms.program import Builder, Step, Values, Variable, find_dependents

FeatureMap = Float[Array, "rows columns channels"]
RectifierMaps = list[list[FeatureMap]]
"""For each feature map at the cut, a map for each spatial ReLU that depends on it, in the order of evaluation."""


def apply_with_rectifiers(
    suffix: Callable[[PyTree], Array], features: PyTree, offsets: RectifierMaps | None = None
) -> tuple[Array, RectifierMaps]:
    """Returns `suffix(features)` and the ReLUs' inputs. `offsets` are added to the outputs of the leading ReLUs."""
    builder, (leaves, tree) = Builder(), jax.tree.flatten(features)
    sources = list(map(builder.create_variable, leaves))
    outputs, output_tree = builder.call(lambda *arrays: suffix(jax.tree.unflatten(tree, arrays)), *sources)
    dependents = [find_dependents(source, builder.steps) for source in sources]
    values, inputs = Values(zip(sources, leaves, strict=True)), [list[FeatureMap]() for _ in sources]
    values.update(builder.weights)
    for step in builder.steps:
        operands = [values[variable] for variable in step.inputs]
        if (index := _find_rectified_source(step, sources, dependents)) is None:
            values.update(zip(step.outputs, step.apply(*operands), strict=True))
            continue
        rectified = jnp.where(operands[0] <= 0, 0, operands[0])
        if offsets and len(inputs[index]) < len(offsets[index]):
            rectified += offsets[index][len(inputs[index])].reshape(rectified.shape)
        inputs[index].append(operands[0].reshape(rectified.shape[-3:]))
        values[step.outputs[0]] = rectified
    return output_tree.unflatten([values[output] for output in outputs]), inputs


def compute_residual(inputs: Array, clean_inputs: Array) -> Array:
    """Returns `relu(inputs)` minus its linearization at `clean_inputs`.

    >>> compute_residual(jnp.array([2.0, -3.0, 4.0, -5.0]), jnp.array([1.0, 1.0, -1.0, -1.0])).tolist()
    [0.0, 3.0, 4.0, 0.0]
    """
    return jnp.maximum(jnp.where(clean_inputs > 0, -inputs, inputs), 0)


def _find_rectified_source(step: Step, sources: Sequence[Variable], dependents: Sequence[set[Variable]]) -> int | None:
    """If `step` is a ReLU of one image's feature map, returns the index of the source whose grid it subsamples."""
    if step.primitive is not lax.max_p or step.inputs[1].literal != np.zeros((), step.inputs[1].dtype).tobytes():
        return None
    if len(shape := step.inputs[0].shape) < 3 or shape[:-3] not in ((), (1,)):
        return None
    rows, columns = shape[-3:-1]
    for index, source in enumerate(sources):
        source_rows, source_columns = source.shape[:2]
        has_same_aspect = abs(rows * source_columns - columns * source_rows) < max(source_rows, source_columns)
        if step.inputs[0] in dependents[index] and 1 < rows <= source_rows and has_same_aspect:
            return index
    return None
