"""`mdjax calibrate`: a new threshold on a clinic's cases, since the guarantee holds only for data like them."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import ValidationError

from mdjax.commands.held_out_examples import select_split
from mdjax.commands.inputs import ModelSource, log_command_start, open_model
from mdjax.commands.notebook import Data, accept_data_frames, is_temporary
from mdjax.config import ThresholdConfig
from mdjax.data.datasets import Paths, compute_fingerprints, convert_to_paths, describe_paths
from mdjax.data.label_sets import is_other_cancer
from mdjax.data.overlap import RECOGNITION_NOTE
from mdjax.errors import InputError
from mdjax.evaluation.calibration import MIN_LESIONS_TO_REFIT, fit_platt, shift_prevalence
from mdjax.evaluation.thresholds import compute_guaranteed_sensitivity, compute_min_lesion_count
from mdjax.model.metadata import ModelMetadata
from mdjax.model.scoring import predict_examples
from mdjax.model.serialization import (
    METADATA_FILE,
    STARTER_DIRECTORY,
    get_model_directory,
    locate_model,
    replace_metadata,
)
from mdjax.model.trained_model import Model, load, stack_scores
from mdjax.networks.variables import hash_variables
from mdjax.runs.guarantees import fit_thresholds, record_specificity
from mdjax.runs.run_datasets import require_labels
from mdjax.system.outputs import check_output_directory
from mdjax.system.settings_diagnostics import describe_validation_error

logger = logging.getLogger(__name__)


@accept_data_frames
def calibrate(
    model: ModelSource,
    data: Data,
    output: str | Path | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    splits: Paths | None = None,
    part: str | None = None,
    sensitivity: float | None = None,
    confidence: float | None = None,
    prevalence: float | None = None,
    shared_ids: bool | None = None,
) -> Model:
    """Returns `model` with a threshold set on the melanomas in `data` that it was not trained on.

    `data` is as for `evaluate`: a data set's path, a DataFrame, or a list of them.

    A model directory is updated in place, with a backup of its `model.json`, unless `output` names a directory for a
    copy. A `Model` without `output` is not saved. Collections of cases are usually enriched with melanomas, so the
    probabilities change only if `prevalence` is given. `card.promise` states the new guarantee.
    """
    source_model, data_paths = open_model(model), convert_to_paths(data)
    card, settings = source_model.card, _override_threshold_config(source_model, sensitivity, confidence)
    if prevalence is not None and not 0 < prevalence < 1:
        raise InputError(f"prevalence must be between 0 and 1, such as 0.02 for 2%; got {prevalence}.")
    output_directory = _resolve_output_directory(model, source_model, output)
    config = card.config.model_copy(update={"threshold": settings})
    selection = select_split(
        data_paths, columns, splits, part, default="calibration", config=config, shared_ids=shared_ids
    )
    require_labels(describe_paths(data_paths), selection.examples, config)
    fitted_fingerprints = set(card.training_fingerprints) - set(card.calibration_only_fingerprints)
    held_out = selection.exclude_fingerprints(fitted_fingerprints, shared_ids=shared_ids)
    examples, (image_count, lesion_count) = held_out.examples, held_out.count_excluded(selection)
    is_melanoma = examples["melanoma"].to_numpy(bool)
    _require_lesion_count(describe_paths(data_paths), examples["group"][is_melanoma].nunique(), settings)
    log_command_start("Calibrating", config.notice)
    logger.log(
        logging.WARNING if image_count else logging.INFO,
        f"Left out, as the model was fitted on them: {image_count:,} images of {lesion_count:,} lesions. "
        + RECOGNITION_NOTE,
    )

    calibrated = source_model if prevalence is None else _refit_probabilities(source_model, examples, prevalence)
    # Score with the final Platt map, so that the threshold is set on exactly the values that `predict` returns.
    predictions, _ = predict_examples(calibrated, examples, "Calibrating")
    fingerprints = {*card.training_fingerprints, *compute_fingerprints(examples)}
    split_name = part or ("calibration" if splits else None)
    changes = fit_thresholds(examples, stack_scores(predictions), config, card.other_cancers) | {
        "config": config,
        "calibrated_on": " and ".join(_describe_dataset(path, split_name) for path in data_paths),
        "prevalence": prevalence or card.prevalence,
        "training_fingerprints": tuple(sorted(fingerprints)),
        "calibration_only_fingerprints": tuple(sorted(fingerprints - fitted_fingerprints)),
    }
    calibrated = record_specificity(replace(calibrated, card=card.model_copy(update=changes)), examples, predictions)
    if prevalence is None:
        miss_count = sum(
            prediction.decision == "melanoma_unlikely" for prediction in compress(predictions, is_melanoma)
        )
        logger.info(
            f"The previous threshold, {card.threshold:.5g}, misses {miss_count:,} of {is_melanoma.sum():,} melanoma "
            "images."
        )
    _warn_of_weaker_other_cancer_guarantee(calibrated.card, examples)
    if output_directory is not None:
        _save_calibration(calibrated, output_directory)
    return calibrated


def _override_threshold_config(model: Model, sensitivity: float | None, confidence: float | None) -> ThresholdConfig:
    arguments = {"sensitivity": sensitivity, "confidence": confidence}
    overrides = {name: value for name, value in arguments.items() if value is not None}
    try:
        return ThresholdConfig.model_validate(model.card.config.threshold.model_dump() | overrides)
    except ValidationError as error:
        raise InputError(f"{describe_validation_error(error)}; got {error.errors()[0]['input']}.") from None


def _resolve_output_directory(source: ModelSource, model: Model, output: str | Path | None) -> Path | None:
    """Returns the directory to save to, if any. Raises `InputError` unless it is empty or holds the same networks."""
    if output is not None:
        directory = Path(output)
    elif isinstance(source, Model):
        return None
    else:
        directory = get_model_directory(locate_model(source))
    if directory.resolve() == STARTER_DIRECTORY.resolve():
        raise InputError("The starter model stays as it is. Pass a directory for the calibrated copy with -o.")
    check_output_directory(directory, "calibrate")
    if not (directory / METADATA_FILE).is_file():
        if any(directory.glob("[!.]*")):
            raise InputError(f"{directory}: holds other files. Pass a new or empty directory.")
    elif output is not None and _hash_networks(load(directory, model.extensions)) != _hash_networks(model):
        raise InputError(f"{directory}: holds another model. Pass a new or empty directory.")
    return directory


def _hash_networks(model: Model) -> str:
    return hash_variables({name: tree for name, tree in model.variables.items() if name != "platt"})


def _require_lesion_count(data_name: str, lesion_count: int, settings: ThresholdConfig) -> None:
    """Raises `InputError` for too few melanomas, which would replace the guarantee with a weaker one."""
    if not lesion_count:
        raise InputError(f"{data_name}: has no melanoma that the model was not fitted on, so no threshold can be set.")
    if (sensitivity := compute_guaranteed_sensitivity(lesion_count, **settings.model_dump())) < settings.sensitivity:
        raise InputError(
            f"{data_name}: has {lesion_count:,} melanoma lesions that the model was not fitted on, but a sensitivity "
            f"of {settings.sensitivity:g} at a confidence of {settings.confidence:g} needs "
            f"{compute_min_lesion_count(**settings.model_dump()):,}. Add cases, or pass --sensitivity "
            f"{math.ceil(100 * sensitivity - 1.001) / 100:g}."
        )


def _warn_of_weaker_other_cancer_guarantee(card: ModelMetadata, examples: pd.DataFrame) -> None:
    if not card.other_cancers:
        return
    if not is_other_cancer(examples).any():
        logger.warning("The data has no other skin cancer, so the threshold for those is unchanged and untested on it.")
    elif card.other_cancers.promised_sensitivity < card.config.threshold.sensitivity:
        logger.warning(
            f"The data has only {card.other_cancers.calibration_lesions:,} lesions of other skin cancers, too few to "
            f"guarantee a sensitivity of {card.config.threshold.sensitivity:g} for those."
        )


def _refit_probabilities(model: Model, examples: pd.DataFrame, prevalence: float) -> Model:
    """Returns `model` with its Platt map fitted on `examples`, if they are enough, and shifted to `prevalence`.

    An increasing map preserves the order of the melanomas, so fitting it on the same cases keeps the guarantee valid.
    """
    platt, fitted_prevalence = np.asarray(model.variables["platt"]), model.card.prevalence
    lesion_counts = examples.groupby("melanoma")["group"].nunique()
    if len(lesion_counts) == 2 and lesion_counts.min() >= MIN_LESIONS_TO_REFIT:
        predictions, _ = predict_examples(model, examples, "Fitting probabilities")
        log_odds = np.array([prediction.scores.score for prediction in predictions], float)
        is_melanoma = examples["melanoma"].to_numpy(bool)[has_score := ~np.isnan(log_odds)]
        if is_melanoma.all() or not is_melanoma.any():
            raise InputError("The model's scores are NaN for a whole class, so its probabilities cannot be refitted.")
        platt, fitted_prevalence = fit_platt(log_odds[has_score], is_melanoma), float(is_melanoma.mean())
    else:
        logger.warning(
            f"Refitting probabilities needs {MIN_LESIONS_TO_REFIT} lesions of each class, so they are only shifted."
        )
    platt = shift_prevalence(platt, before=fitted_prevalence, after=prevalence)
    return replace(model, variables={**model.variables, "platt": platt})


def _describe_dataset(path: Path, split_name: str | None) -> str:
    """Returns a short name for `model.json`. Models get shared, and a full path is private."""
    path = path.resolve()
    name = path.name if path.is_dir() or is_temporary(path) else f"{path.parent.name}/{path.name}"
    return f"the {split_name} part of {name}" if split_name else name


def _save_calibration(model: Model, directory: Path) -> None:
    if (directory / METADATA_FILE).is_file():
        replace_metadata(directory, model.card, np.asarray(model.variables["platt"]))
    else:
        model.save(directory)
