"""Compares a written export with `predict`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mdjax.data.images import ImageArray
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.errors import InputError
from mdjax.exporting.program import FLAG_NAMES, ProgramFunction
from mdjax.model.decisions import DECISIONS
from mdjax.model.trained_model import Model, Prediction
from mdjax.networks.patient import UNKNOWN_PATIENT, Patient

PROBABILITY_TOLERANCE = 1e-3


class Probe(NamedTuple):
    """An input on which the export must agree with `predict`."""

    name: str
    read: Callable[[], ImageArray]
    patient: Patient = UNKNOWN_PATIENT


def create_synthetic_probes() -> list[Probe]:
    """Returns images that take each path of the resize, in three sizes, since each size is a compilation."""
    return [
        Probe("synthetic lesion", partial(_create_lesion, (451, 601)), Patient(70, "female", "back")),
        Probe("synthetic vignette", partial(_create_vignetted_lesion, (451, 601))),
        Probe("synthetic large lesion", partial(_create_lesion, (1539, 2051), ["asymmetry"])),
        Probe("synthetic narrow lesion", partial(_create_lesion, (421, 199), ["dots", "veil"]), Patient(25, "male")),
        Probe("synthetic black image", partial(np.zeros, (421, 199, 3), np.uint8)),
    ]


def predict_probes(model: Model, probes: Sequence[Probe]) -> list[Prediction]:
    return [model.predict(probe.read(), patient=probe.patient) for probe in probes]


def verify_probe(run: ProgramFunction, probe: Probe, expected: Prediction, *, uses_patient: bool) -> dict[str, Any]:
    """Returns a table row, or raises `InputError` if the export's decision, flags or probabilities differ."""
    image = probe.read()
    outputs = run(image, probe.patient.encode_features()) if uses_patient else run(image)
    decision, difference = DECISIONS[int(outputs["decision"])], _measure_difference(outputs, expected)
    flags = sorted(name for name, is_set in zip(FLAG_NAMES, np.asarray(outputs["flags"]), strict=True) if is_set)
    if decision != expected.decision:
        problem = f"its decision is {decision}, not {expected.decision}"
    elif "empty_mask" in flags and "empty_mask" in expected.flags:
        # The center view then starts at a half pixel, which rounds either way. Nothing is decided from the scores.
        problem, difference = "", np.nan
    elif flags != sorted(expected.flags):
        problem = f"its flags are {flags}, not {sorted(expected.flags)}"
    else:
        is_close = difference <= PROBABILITY_TOLERANCE
        problem = "" if is_close else f"a probability differs by {difference:.2g}, over {PROBABILITY_TOLERANCE}"
    if problem:
        raise InputError(f"{probe.name}: the export disagrees with predict, as {problem}. Nothing was written.")
    return {
        "image": probe.name,
        "height": image.shape[0],
        "width": image.shape[1],
        "decision": decision,
        "melanoma_probability": float(outputs["melanoma_probability"]),
        "difference": difference,
    }


def _measure_difference(outputs: Mapping[str, Any], expected: Prediction) -> float:
    """Returns the largest absolute difference among the probabilities, which is NaN if any of them is."""
    expected_outputs = {
        "melanoma_probability": expected.scores.probability,
        "other_cancer_probability": expected.scores.other_cancer_probability,
        "class_probabilities": expected.scores.classes,
    }
    names = expected_outputs.keys() & outputs.keys()
    return float(np.max([np.abs(np.asarray(outputs[name]) - expected_outputs[name]).max() for name in names]))


def _create_lesion(shape: tuple[int, int], signs: Sequence[str] = ()) -> ImageArray:
    return create_synthetic_lesion(0, signs, shape).image


def _create_vignetted_lesion(shape: tuple[int, int]) -> ImageArray:
    rows, columns = np.indices(shape)
    is_visible = np.hypot(rows - shape[0] / 2, columns - shape[1] / 2) < 0.6 * shape[0]
    return _create_lesion(shape, ["ragged_border", "dots"]) * is_visible[..., None]
