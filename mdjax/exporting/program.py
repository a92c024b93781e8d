"""A whole model as one StableHLO program, from an image of any size to the decision."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mdjax.errors import InputError
from mdjax.evaluation.ood_detection import CHECKS
from mdjax.model.decisions import OTHER_CANCER_FLAG, compute_decision_codes, detect_other_cancer
from mdjax.model.flags import Flags
from mdjax.model.trained_model import Model
from mdjax.networks.fusion_hints import omit_fusion_hints
from mdjax.networks.patient import UNKNOWN_PATIENT
from mdjax.networks.variables import Variables, hash_array

PLATFORMS = ("cpu", "cuda", "tpu")
FLAG_NAMES = (*Flags._fields, *dict.fromkeys(check.flag for check in CHECKS.values()), "no_score", OTHER_CANCER_FLAG)
"""The order of the output `flags`."""

Weights = dict[str, np.ndarray]
ProgramFunction = Callable[..., Mapping[str, Any]]
"""A loaded export. It maps the program's inputs, in order, to its outputs."""


class Program(NamedTuple):
    exported: jax.export.Exported
    """A function of `weights` and then of `inputs`."""
    weights: Weights
    """They are arguments, as each image size compiles separately and would hold a copy of any constant."""
    inputs: dict[str, jax.ShapeDtypeStruct]


def check_exportable(model: Model) -> None:
    """Raises `InputError` unless `model` can decide from an image without a mask."""
    config = model.card.config
    if config.needs_mask and config.segmenter is None:
        raise InputError(
            f"This model has no segmenter, but its views ({', '.join(config.view_sizes)}) need a mask, which an export "
            "does not take. Train it with a [segmenter] table."
        )


def create_program(model: Model) -> Program:
    """Traces `model` with a symbolic height and width."""
    config, (weights, weight_names) = model.card.config, deduplicate_variables(model.variables)
    inputs = {"image": jax.ShapeDtypeStruct(jax.export.symbolic_shape("height, width, 3"), np.uint8)}
    if config.fusion.patient:
        inputs["patient_features"] = jax.ShapeDtypeStruct(UNKNOWN_PATIENT.encode_features().shape, np.float32)

    def predict(weights: Weights, image: Array, patient_features: Array | None = None) -> dict[str, Array]:
        variables = jax.tree.map(weights.__getitem__, weight_names)
        scores, flags = model.pipeline.apply(variables, image, None, patient_features, ood_detector=model.ood_detector)
        flags[OTHER_CANCER_FLAG] = detect_other_cancer(scores.other_cancer_probability, model.card.other_cancers)
        outputs = {
            "melanoma_probability": scores.probability,
            "decision": compute_decision_codes(model.card, scores),
            "flags": jnp.stack([flags[name] for name in FLAG_NAMES]),
        }
        if config.other_cancer_indices:
            outputs["other_cancer_probability"] = scores.other_cancer_probability
        if config.is_multiclass:
            outputs["class_probabilities"] = scores.classes
        return outputs

    with omit_source_locations(), omit_fusion_hints():  # The hints would slow the program on an accelerator.
        exported = jax.export.export(jax.jit(predict), platforms=PLATFORMS)(weights, *inputs.values())
    return Program(exported, weights, inputs)


@contextmanager
def omit_source_locations() -> Iterator[None]:
    """Keeps Python tracebacks, which hold the user's file paths, out of the programs that JAX lowers."""
    option = "jax_traceback_in_locations_limit"
    frame_limit = jax.config.values[option]
    jax.config.update(option, 0)
    try:
        yield
    finally:
        jax.config.update(option, frame_limit)


def deduplicate_variables(variables: Variables) -> tuple[Weights, Any]:
    """Returns each distinct array under its first name, and `variables` with that name in place of each array."""
    weights: Weights = {}
    name_by_hash: dict[str, str] = {}

    def register_array(path: jax.tree_util.KeyPath, leaf: Any) -> str:
        array = np.asarray(leaf, order="C")
        name = name_by_hash.setdefault(hash_array(array), jax.tree_util.keystr(path, simple=True, separator="/"))
        weights.setdefault(name, array)
        return name

    return weights, jax.tree.map_with_path(register_array, variables)
