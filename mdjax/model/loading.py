"""Reads a model directory, and validates its arrays against its config."""

from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

from mdjax.errors import InputError
from mdjax.evaluation.ood_detection import CHECKS, OodDetector
from mdjax.model.extensions import Extensions
from mdjax.model.metadata import ModelMetadata
from mdjax.model.packing import restore_pretrained
from mdjax.model.pipeline import FUSION_KEYS, Pipeline
from mdjax.model.serialization import (
    METADATA_FILE,
    WEIGHTS_FILE,
    get_model_directory,
    has_checksums,
    read_model_directory,
)
from mdjax.networks.head import Classifier
from mdjax.networks.patient import UNKNOWN_PATIENT
from mdjax.networks.variables import Variables, flatten_variables

_GAUSSIAN_FIELDS = ("mean", "autocovariance")
"""Format 1 has no `color_axes`."""


def read_model(directory: Path, extensions: Extensions) -> tuple[ModelMetadata, dict[str, Any]]:
    """Returns the metadata and all the arrays, with the pretrained ones of a packed model among "variables".

    Raises `InputError`, with the file's name, for a corrupt model.
    """
    metadata, arrays, pins = read_model_directory(directory)
    pipeline = Pipeline(metadata.config, extensions)
    arrays = {**arrays, "variables": restore_pretrained(pipeline, arrays.get("variables", {}), pins)}
    problem = _find_missing_array(pipeline, flatten_variables(arrays))
    # Tracing takes seconds, so a checksum replaces it unless the caller supplies a custom backbone.
    if not problem and (extensions.backbones or not has_checksums(directory)):
        problem = _find_invalid_value(flatten_variables(arrays)) or _find_shape_error(pipeline, arrays)
    if problem:
        raise InputError(
            f"{get_model_directory(directory) / WEIGHTS_FILE}: is corrupt or does not fit {METADATA_FILE}: {problem}."
        )
    return metadata, arrays


def _find_missing_array(pipeline: Pipeline, arrays: Variables) -> str | None:
    config = pipeline.config
    expected_names = [
        *(f"variables/{name}" for name in FUSION_KEYS),
        *(
            f"{table}/{classifier.name}"
            for table in ("variables/classifiers", "percentiles")
            for classifier in config.classifiers
        ),
        *(f"gaussians/{view}/{field}" for view in (*config.view_sizes, "photo") for field in _GAUSSIAN_FIELDS),
        *(f"screen/{field}" for field in OodDetector._fields),
    ]
    for expected_name in expected_names:
        if not any(f"{name}/".startswith(f"{expected_name}/") for name in arrays):
            return f'it has no array "{expected_name}"'
    return None


def _find_invalid_value(arrays: Variables) -> str | None:
    for name, array in arrays.items():
        may_be_infinite = name in ("screen/limits", "variables/fusion/thresholds")
        if np.isnan(array).any() if may_be_infinite else not np.isfinite(array).all():
            return f'"{name}" is not finite'
        if name.endswith(("/var", "/variances", "/deviation")) and (array < 0).any():
            return f'"{name}" is negative'
    return None


def _find_shape_error(pipeline: Pipeline, arrays: Variables) -> str | None:
    """Returns the first shape mismatch, from tracing the model without running it."""
    config, detector_arrays = pipeline.config, arrays["screen"]

    def compute_outputs(variables: Variables, views: Variables) -> Any:
        if config.segmenter:
            pipeline.compute_lesion_probabilities(variables, views[config.classifiers[0].view])
        outputs = {
            classifier.name: _classify(
                pipeline.create_classifier(classifier),
                variables["classifiers"][classifier.name],
                views[classifier.view],
            )
            for classifier in config.classifiers
        }
        scores = pipeline.fuse_outputs(variables, outputs, UNKNOWN_PATIENT.encode_features())
        return scores.classes, outputs[pipeline.ood_classifier_name].embedding

    views = {name: jax.ShapeDtypeStruct((size, size, 3), np.float32) for name, size in config.view_sizes.items()}
    try:
        classes, embedding = jax.eval_shape(compute_outputs, arrays["variables"], views)
        OodDetector(**detector_arrays).compute_inverse_mahalanobis(np.zeros((1, *embedding.shape), np.float32))
    except MemoryError:
        raise
    except Exception as error:  # Flax's, JAX's and NumPy's errors about shapes share no base class.
        return f"{type(error).__name__}: {str(error).splitlines()[0].rstrip('.')}"
    actual, expected = (classes.size, detector_arrays["limits"].size), (len(config.classes), len(CHECKS))
    return None if actual == expected else f"its counts of classes and of limits are {actual}, not {expected}"


@partial(jax.jit, static_argnums=0)
def _classify(network: Classifier, variables: Variables, view: Any) -> Any:
    """Classifiers of one architecture share a trace."""
    return jax.tree.map(lambda array: array[0], network.apply(variables, view[None]))
