"""What a run takes from trained models: initial variables, or a frozen segmenter for data without masks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mdjax.config import BINARY_CLASSES, Config, FitConfig
from mdjax.evaluation.calibration import MIN_LESIONS_TO_REFIT
from mdjax.model.pipeline import SEGMENTER_KEYS
from mdjax.model.trained_model import Model, load
from mdjax.networks.variables import (
    Variables,
    flatten_variables,
    hash_variables,
    inherit_variables,
    unflatten_variables,
)

TUNING_LEARNING_RATE_FACTOR = 0.2
MAX_TUNING_EPOCHS = {"segmenter": 12, "classifier": 4, "committee": 40}
_SEGMENTER_ARCHITECTURE_KEYS = {"widths", "attention", "size", "guide"}


class SourceModels(NamedTuple):
    config: Config
    source_model: Model | None = None
    """The source model, which `--from` names."""
    segmenter_source: Model | None = None
    """The model whose segmenter is used unchanged."""
    has_explicit_config: bool = True
    """False if `config` derives from the source model's."""

    def should_keep_committee(self, examples: pd.DataFrame) -> bool:
        """Returns whether validation is too small to improve on the source model's committee and Platt map."""
        lesion_counts = examples[examples["split"] == "validation"].groupby("melanoma")["group"].nunique()
        # Without veil labels the veil classifier is left out, and the committee loses an input.
        has_veil = any(classifier.target == "veil" for classifier in self.config.classifiers)
        is_reusable = not self.has_explicit_config and self.config.committee and not has_veil
        return bool(is_reusable and lesion_counts.min() < MIN_LESIONS_TO_REFIT)

    @property
    def training_fingerprints(self) -> set[str]:
        """The fingerprints of the lesions that the source models were trained or calibrated on."""
        return {
            fingerprint
            for model in (self.source_model, self.segmenter_source)
            if model
            for fingerprint in model.card.training_fingerprints
        }

    @property
    def licence(self) -> str:
        licenses = [model.card.licence for model in (self.source_model, self.segmenter_source) if model]
        return " ".join(dict.fromkeys(licenses)).strip()

    @property
    def segmenter(self) -> Variables:
        """The segmenter variables of `segmenter_source`, or else of the source model if the architectures match."""
        model = self.segmenter_source or self.source_model
        if model is None or _get_segmenter_architecture(model.card.config) != _get_segmenter_architecture(self.config):
            return {}
        return {name: model.variables[name] for name in SEGMENTER_KEYS if name in model.variables}

    def compute_digests(self) -> dict[str, str]:
        models = {"start": self.source_model, "segmenter": self.segmenter_source}
        return {name: hash_variables(model.variables)[:16] for name, model in models.items() if model}


def _get_segmenter_architecture(config: Config) -> dict[str, Any] | None:
    return config.segmenter.model_dump(include=_SEGMENTER_ARCHITECTURE_KEYS) if config.segmenter else None


def inherit_source_variables(
    initial_variables: Variables, source_variables: Variables, source_model: Model, config: Config
) -> Variables:
    """Returns `initial_variables` warm-started from `source_variables`, a network of the source model.

    The output layer is inherited only for the same classes, or for the binary task.
    """
    source_config, arrays = source_model.card.config, flatten_variables(source_variables)
    if config.classes != source_config.classes:
        logits_layer = {name: arrays.pop(name) for name in list(arrays) if "/logits/" in name}
        if config.classes == BINARY_CLASSES:
            priors = np.exp(source_model.variables["priors"])
            arrays |= {
                name: merge_to_binary(array, source_config.positive_indices, priors)
                for name, array in logits_layer.items()
            }
    return inherit_variables(initial_variables, unflatten_variables(arrays))


def merge_to_binary(array: np.ndarray, positive_indices: Sequence[int], class_priors: np.ndarray) -> np.ndarray:
    """Averages the last axis of a logits layer into a negative and a positive class, weighted by `class_priors`."""
    is_positive = np.isin(np.arange(len(class_priors)), positive_indices)
    means = [
        np.average(np.asarray(array), axis=-1, weights=class_priors * mask) for mask in (~is_positive, is_positive)
    ]
    return np.stack(means, axis=-1, dtype=array.dtype)


def create_tuning_config(source_model: Model) -> Config:
    """Returns the source model's config with lower learning rates and shorter cosine schedules."""

    def adapt_schedule(settings: FitConfig | None, max_epochs: int) -> FitConfig | None:
        if settings is None:
            return None
        # A constant rate stops early, while a cosine schedule runs to its end.
        epochs = min(settings.epochs, max_epochs) if settings.schedule == "cosine" else settings.epochs
        return settings.model_copy(
            update={"learning_rate": settings.learning_rate * TUNING_LEARNING_RATE_FACTOR, "epochs": epochs}
        )

    config = source_model.card.config
    changes = {
        "segmenter": adapt_schedule(config.segmenter, MAX_TUNING_EPOCHS["segmenter"]),
        "classifiers": tuple(
            adapt_schedule(classifier, MAX_TUNING_EPOCHS["classifier"]) for classifier in config.classifiers
        ),
        "committee": adapt_schedule(config.committee, MAX_TUNING_EPOCHS["committee"]),
    }
    return config.model_copy(update=changes | {"columns": ()})


def find_source_models(
    config: Config,
    examples: pd.DataFrame,
    source_model: Model | None,
    segmentation_data: Path | None,
    *,
    has_explicit_config: bool,
) -> SourceModels:
    """Returns the source models. If `examples` have no masks, the segmenter is the source model's or the starter's."""
    source_models = SourceModels(config, source_model, has_explicit_config=has_explicit_config)
    if config.segmenter is None or segmentation_data or (examples["mask_path"] != "").any():
        return source_models
    return borrow_segmenter(source_models)


def borrow_segmenter(source_models: SourceModels) -> SourceModels:
    """Returns `source_models` with the segmenter of the source model, or else of the starter, frozen."""
    config, source_model = source_models.config, source_models.source_model
    segmenter_source = source_model if source_model and source_model.card.config.segmenter else load()
    source_config = segmenter_source.card.config
    changes: dict[str, Any] = {"segmenter": source_config.segmenter}
    # The guide may be a repository that is no longer available.
    if (guide := source_config.segmenter and source_config.segmenter.guide) and (
        architecture := source_config.get_architecture(guide.backbone)
    ):
        changes["architectures"] = (architecture, *config.architectures)
    return source_models._replace(config=config.model_copy(update=changes), segmenter_source=segmenter_source)
