"""`export.json`: what a caller needs to interpret an export's outputs, and the terms of using them."""

from typing import Any

import jax

import mdjax
from mdjax.evaluation.ood_detection import REJECTION_REASONS
from mdjax.exporting.program import FLAG_NAMES, Program
from mdjax.model.decisions import DECISIONS, OTHER_CANCER_FLAG, OTHER_CANCER_REASON
from mdjax.model.metadata import ModelMetadata

DESCRIPTION_FILE = "export.json"

_MEANINGS = {
    "image": "Upright sRGB pixels at the photo's own size. Do not resize or normalize them.",
    "patient_features": "[age is known, (age - 50) / 20, 1 for female or -1 for male, acral, head, upper limb, "
    "lower limb, trunk], with 0 for anything unknown.",
    "melanoma_probability": "The calibrated probability of positive_classes. Alone, it must not clear an image.",
    "decision": "An index into decisions. It applies both thresholds and the rejection rules.",
    "flags": "Whether each of flags is set. Those in reasons explain a rejection, or a referral as another cancer.",
    "other_cancer_probability": "Of basal or squamous cell carcinoma, or actinic keratosis.",
    "class_probabilities": "Of each of classes, before calibration.",
}


def describe_program(card: ModelMetadata, program: Program) -> dict[str, Any]:
    """Returns the fields of `DESCRIPTION_FILE`."""
    reasons = REJECTION_REASONS | {OTHER_CANCER_FLAG: OTHER_CANCER_REASON}
    return {
        "inputs": _describe_arrays(program.inputs),
        "outputs": _describe_arrays(jax.tree.unflatten(program.exported.out_tree, program.exported.out_avals)),
        "decisions": DECISIONS,
        "flags": FLAG_NAMES,
        "reasons": {name: reasons[name] for name in FLAG_NAMES if name in reasons},
        "classes": card.classes,
        "positive_classes": card.config.positive_classes,
        "threshold": card.threshold,
        "other_cancer_threshold": card.other_cancers.threshold if card.other_cancers else None,
        "guarantee": card.promise,
    } | describe_terms(card)


def describe_terms(card: ModelMetadata) -> dict[str, str]:
    """Returns the fields that every format carries."""
    notice = f"For research. Not a medical device. {card.config.notice}".strip()
    return {"notice": notice, "licence": card.licence, "mdjax_version": mdjax.__version__}


def _describe_arrays(specs: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "dtype": spec.dtype.name,
            "shape": [size if isinstance(size, int) else str(size) for size in spec.shape],
            "meaning": _MEANINGS[name],
        }
        for name, spec in specs.items()
    }
