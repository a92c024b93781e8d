"""The `incremental` transform: runs a program once on the clean image, then only on the boxes that patches change."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import chain, repeat

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int, PyTree, Shaped

from mdjax.errors import InputError
from mdjax.transforms.boxes import Box, Change, Span, merge_spans, read_box
from mdjax.transforms.inference import apply_inference_rewrites
from mdjax.transforms.locality import Links, get_locality
from mdjax.transforms.program import Builder, Program, Step, Values, Variable

Image = Shaped[ArrayLike, "height width channels"]
Patches = Shaped[ArrayLike, "windows *samples patch_height patch_width channels"]
Corners = Int[ArrayLike, "windows 2"]


def incremental(f: Callable[[Array], PyTree]) -> "Incremental":
    """Transforms `f` to evaluate many patched copies of an image, recomputing only the values that a patch affects.

    Up to rounding, `incremental(f)(image, patches, corners)` is

        jax.vmap(lambda p, c: f(lax.dynamic_update_slice(image, p, (c[0], c[1], 0))))(patches, corners)

    Its derivatives are those of this expression, at this expression's cost.

    Args:
        f: Maps one image, [height, width, channels] of any dtype and range, to a pytree of arrays.

    Returns:
        A function of `image`, `patches` [windows, patch_height, patch_width, channels] of the image's dtype, and
        integer `corners` [windows, 2], each patch's top left (row, column). Its outputs have shape [windows, ...].
        Patches of shape [windows, samples, patch_height, patch_width, channels] share a corner among samples, which
        is faster, and give outputs of shape [windows, samples, ...].

    >>> compute_sums = incremental(jnp.sum)
    >>> compute_sums(jnp.ones((8, 8, 1)), jnp.zeros((2, 3, 3, 1)), jnp.array([[0, 0], [5, 2]])).tolist()
    [55.0, 55.0]
    """
    return Incremental(f)


@dataclass(frozen=True)
class Incremental:
    """The callable that `incremental(f)` returns."""

    f: Callable[[Array], PyTree]

    def __call__(self, image: Image, patches: Patches, corners: Corners) -> PyTree:
        image = _convert_image(image)
        # Tracing turns the arrays that `f` closes over into arguments, so that they can be differentiated too.
        # A new lambda bypasses JAX's trace cache, which would miss a change in those arrays.
        traced, shapes = jax.make_jaxpr(lambda image: self.f(image), return_shape=True)(image)

        def apply(constants: Sequence[Array], image: Array) -> PyTree:
            return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(traced.jaxpr, constants, image))

        return _run_differentiably(apply, traced.consts, image, jnp.asarray(patches), jnp.asarray(corners))

    def prepare(self, image: Image, patch_shape: Sequence[int]) -> "Prepared":
        """Runs `f` once on the clean `image`, for any number of calls with patches of `patch_shape` (height, width)."""
        image, patch_shape = _convert_image(image), tuple(map(int, patch_shape))
        if len(patch_shape) != 2 or not all(0 < patch_shape[axis] <= image.shape[axis] for axis in (0, 1)):
            raise InputError(f"patch_shape {patch_shape} does not fit an image of height and width {image.shape[:2]}.")
        program, weights = _trace_program(self.f, image)
        required = _find_required_variables(program, patch_shape)
        # Unmodified weights bypass the clean pass, which would copy them.
        computed = tuple(variable for variable in required if variable not in weights)
        arrays = weights | dict(
            zip(computed, _run_clean_pass(program, computed, [*weights.values()], image), strict=True)
        )
        return Prepared(tuple(arrays[variable] for variable in required), required, program, patch_shape)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Prepared:
    """A function of `(patches, corners)`, and a pytree whose leaves are the weights and clean activations it reads.

    Pass it to a jitted function as an argument, so that other weights or another image need no recompilation.
    Differentiating it raises `InputError` if `f` has custom derivative rules.
    """

    arrays: tuple[Array, ...]
    variables: tuple[Variable, ...] = field(metadata={"static": True})
    program: Program = field(metadata={"static": True})
    patch_shape: tuple[int, ...] = field(metadata={"static": True})

    def __call__(self, patches: Patches, corners: Corners) -> PyTree:
        patches, corners, image = jnp.asarray(patches), jnp.asarray(corners), self.program.image
        shape = (*self.patch_shape, image.shape[2])
        if patches.ndim not in (4, 5) or patches.shape[-3:] != shape or patches.dtype != image.dtype:
            raise InputError(
                f"Expected {image.dtype} patches of shape {shape} after [windows] or [windows, samples], "
                f"got {patches.dtype} of shape {patches.shape}."
            )
        if corners.shape != (len(patches), 2) or not jnp.issubdtype(corners.dtype, jnp.integer):
            raise InputError(
                f"Expected integer corners of shape {(len(patches), 2)}, got {corners.dtype} of shape {corners.shape}."
            )
        return _run_patches(self, patches, corners)


def _convert_image(image: Image) -> Array:
    if np.ndim(image) != 3:
        raise InputError(f"image must be one image, [height, width, channels]; got shape {np.shape(image)}.")
    return jnp.asarray(image)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run_differentiably(apply: Callable, constants: PyTree, image: Array, patches: Array, corners: Array) -> PyTree:
    return Incremental(partial(apply, constants)).prepare(image, patches.shape[-3:-1])(patches, corners)


@_run_differentiably.defjvp
def _differentiate_definition(apply: Callable, primals: tuple, tangents: tuple) -> tuple[PyTree, PyTree]:
    """Differentiates the expression that defines `incremental`, because a `Program` drops custom derivative rules."""

    def run_reference(constants: PyTree, image: Array, patches: Array, corners: Array) -> PyTree:
        def run(patch: Array, corner: Array) -> PyTree:
            return apply(
                constants, jax.lax.dynamic_update_slice(image, patch, (*corner.astype(jnp.int32), np.int32(0)))
            )

        return _map_over_patches(run, patches, corners)

    return jax.jvp(run_reference, primals, tangents)


def _map_over_patches(run: Callable[[Array, Array], PyTree], patches: Array, corners: Array) -> PyTree:
    return jax.vmap(jax.vmap(run, in_axes=(0, None)) if patches.ndim == 5 else run)(patches, corners)


def _trace_program(f: Callable[[Array], PyTree], image: Array) -> tuple[Program, dict[Variable, Array]]:
    builder = Builder()
    argument = builder.create_variable(image)
    outputs, output_tree = builder.call(f, argument)
    apply_inference_rewrites(builder, argument, outputs)
    program = Program(
        argument, tuple(builder.weights), tuple(builder.steps), outputs, output_tree, builder.has_custom_derivatives
    )
    return program, {variable: jnp.asarray(array) for variable, array in builder.weights.items()}


@lru_cache(maxsize=16)
def _find_required_variables(program: Program, patch_shape: tuple[int, ...]) -> tuple[Variable, ...]:
    """Returns the clean variables that an abstract run reads. Most activations are never read outside their box."""
    requested = []

    def record_request(variable: Variable) -> Array:
        requested.append(variable)
        return jnp.zeros(variable.shape, variable.dtype)

    patch = jax.ShapeDtypeStruct((*patch_shape, program.image.shape[2]), program.image.dtype)
    jax.eval_shape(partial(_run_patch, program, record_request), patch, jax.ShapeDtypeStruct((2,), jnp.int32))
    return tuple(variable for variable in dict.fromkeys(requested) if variable.literal is None)


@partial(jax.jit, static_argnums=(0, 1))
def _run_clean_pass(
    program: Program, requested: tuple[Variable, ...], weights: Sequence[Array], image: Array
) -> list[Array]:
    values = program.evaluate(*program.guard_inputs((weights, image)))
    return [values[variable] for variable in requested]


@jax.jit
def _run_patches(prepared: Prepared, patches: Array, corners: Array) -> PyTree:
    clean_values = Values(zip(prepared.variables, prepared.program.guard_inputs(prepared.arrays), strict=True))
    run = partial(_run_patch, prepared.program, clean_values.__getitem__)
    # As in `dynamic_update_slice`, a negative index counts from the end, and the corner is then clamped.
    lengths = np.array([prepared.program.image.shape[:2]], np.int32)
    corners = corners.astype(jnp.int32)
    corners = jnp.clip(jnp.where(corners < 0, corners + lengths, corners), 0, lengths - prepared.patch_shape)
    return _map_over_patches(run, prepared.program.guard_inputs(patches), corners)


def _run_patch(
    program: Program, get_clean: Callable[[Variable], Array], patch: Array, corner: Int[Array, " 2"]
) -> PyTree:
    """Returns the outputs of `program` with `patch` written at `corner`."""
    changes = {program.image: Change(_get_patch_box(patch.shape, program.image.shape), patch)}

    def read_variable(variable: Variable, box: Box | None = None, fill: Array | None = None) -> Array:
        box = box or (None,) * len(variable.shape)
        return read_box(box, variable.shape, corner, partial(get_clean, variable), changes.get(variable), fill)

    def recompute(step: Step) -> list[Change]:
        rule = get_locality(step)
        linked = list(zip(step.inputs, chain(rule.links, repeat({})), strict=False))
        changed_operands = [(changes[variable].box, links) for variable, links in linked if variable in changes]
        # Outputs that have links share one box. A step with no outputs has only effects.
        boxes = [_compute_output_box(output.shape, changed_operands) for output in step.outputs]
        box = boxes[0] if boxes else ()
        fill = rule.get_fill(lambda index: read_variable(step.inputs[index]))
        operands = [
            read_variable(variable, _compute_input_box(variable.shape, links, box), fill) for variable, links in linked
        ]
        return list(map(Change, boxes, step.apply(*operands, **rule.get_params(box))))

    for step in program.steps:
        if any(variable in changes for variable in step.inputs):
            changes.update(zip(step.outputs, recompute(step), strict=True))
    return jax.tree.unflatten(program.output_tree, map(read_variable, program.outputs))


def _get_patch_box(patch_shape: Sequence[int], image_shape: Sequence[int]) -> Box:
    starts = [np.arange(image_shape[axis] - patch_shape[axis] + 1) for axis in (0, 1)]
    return (*(Span(axis, first, first + patch_shape[axis] - 1) for axis, first in enumerate(starts)), None)


def _compute_output_box(shape: Sequence[int], operands: Sequence[tuple[Box, Links]]) -> Box:
    """Returns the smallest box of an output of `shape` that depends on the changed boxes in `operands`."""

    def get_output_span(axis: int, box: Box, links: Links) -> Span | None:
        span = box[links[axis].axis] if axis in links else None
        return span and span.get_dependent_outputs(links[axis].window)

    return tuple(
        merge_spans([get_output_span(axis, *operand) for operand in operands], length)
        for axis, length in enumerate(shape)
    )


def _compute_input_box(shape: Sequence[int], links: Links, output_box: Box) -> Box:
    """Returns the box of one operand that is needed to compute `output_box`."""
    spans = {
        link.axis: span.get_required_inputs(link.window) for axis, link in links.items() if (span := output_box[axis])
    }
    return tuple(spans.get(axis) for axis in range(len(shape)))
