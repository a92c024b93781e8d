"""A model's predictions on labeled examples, as a table and as metrics."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mdjax.data.images import ImageLike, Mask, open_rgb_image, read_mask
from mdjax.data.label_sets import get_exact_classes, is_other_cancer
from mdjax.data.patients import get_patients
from mdjax.evaluation.metrics import compute_iou, compute_ranking_metrics
from mdjax.evaluation.subgroups import count_misses_by_group, get_known_traits, summarize_cohort, summarize_sources
from mdjax.evaluation.summary import summarize_diagnoses
from mdjax.model.pipeline import Scores
from mdjax.model.preprocessing import Lesion, Preprocessor
from mdjax.model.trained_model import Model, Prediction, stack_scores
from mdjax.system.console import track_progress


def predict_examples(
    model: Model, examples: pd.DataFrame, activity: str, batch_size: int | None = None
) -> tuple[list[Prediction], np.ndarray]:
    """Returns the predictions, and the IoU of each predicted mask with the ground truth."""
    model, ious = model.for_photos(len(examples)), []

    def iterate_patient_lesions() -> Iterator[Lesion]:
        for (lesion, iou), patient in zip(
            _iterate_lesions_with_progress(model, examples, activity), get_patients(examples), strict=True
        ):
            ious.append(iou)
            yield replace(lesion, patient=patient)

    return model.predict_lesions(iterate_patient_lesions(), batch_size), np.array(ious)


def create_mask_table(model: Model, examples: pd.DataFrame, activity: str) -> pd.DataFrame:
    """Returns each image's IoU, for data without diagnoses. It runs no classifier."""
    lesions = _iterate_lesions_with_progress(model, examples, activity)
    ious, flags = zip(*((iou, "empty_mask" if lesion.flags.empty_mask else "") for lesion, iou in lesions), strict=True)
    return examples[["image"]].assign(iou=ious, flags=flags, lesion=examples["group"], path=examples["path"])


def create_results_table(examples: pd.DataFrame, predictions: Sequence[Prediction], ious: np.ndarray) -> pd.DataFrame:
    """Returns one row for each example, with its prediction and its ground truth."""
    examples = examples.reset_index(drop=True)
    ground_truth = {"melanoma": examples["melanoma"].astype(bool), "true_diagnosis": examples["diagnosis"]}
    ground_truth["other_cancer"] = is_other_cancer(examples)
    results = pd.DataFrame([prediction.as_row() for prediction in predictions])
    results = results.assign(**ground_truth, lesion=examples["group"], iou=ious)
    return pd.concat([examples["image"], results, examples[[*get_known_traits(examples), "path"]]], axis="columns")


def evaluate_predictions(
    model: Model, examples: pd.DataFrame, predictions: Sequence[Prediction], ious: np.ndarray
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Returns the results table, and all metrics with their confidence intervals."""
    results, seed = create_results_table(examples, predictions, ious), model.card.config.seed
    scores = stack_scores(predictions)
    subgroups = {"misses": count_misses_by_group(results, seed=seed), "sources": summarize_sources(results, seed=seed)}
    classifier_metrics = _compute_classifier_metrics(model, examples, scores)
    return results, summarize_cohort(results, seed=seed) | classifier_metrics | subgroups


def describe_threshold(model: Model) -> dict[str, Any]:
    """Returns the threshold and its sensitivity guarantee, for `metrics.json`."""
    fields = {"threshold", "calibration_lesions", "promised_sensitivity", "calibrated_on", "prevalence"}
    fields |= {"sources", "other_cancers"}
    guarantee = {"confidence": model.card.config.threshold.confidence, "promise": model.card.promise}
    return model.card.model_dump(mode="json", include=fields) | guarantee


def _iterate_lesions_with_progress(
    model: Model, examples: pd.DataFrame, activity: str
) -> Iterator[tuple[Lesion, float]]:
    preprocessor = model.for_photos(len(examples)).preprocessor
    lesions = iterate_example_lesions(preprocessor, list(examples["path"]), list(examples["mask_path"]))
    return track_progress(lesions, activity, len(examples))


def _compute_classifier_metrics(model: Model, examples: pd.DataFrame, scores: Scores) -> dict[str, Any]:
    """Returns each classifier's metrics, and the diagnosis metrics of a multiclass model."""
    melanoma, classes = examples["melanoma"].to_numpy(bool), np.array(model.card.classes)
    classifiers: dict[str, dict[str, Any]] = {
        # As with the probability, an image without a score ranks first.
        settings.name: compute_ranking_metrics(melanoma, np.nan_to_num(scores.opinions[settings.name], nan=1e30))
        for settings in model.card.config.classifiers
    }
    summary: dict[str, Any] = {"classifiers": classifiers}
    true_classes = get_exact_classes(examples, config := model.card.config)
    if config.is_multiclass and (is_labeled := true_classes != "").any():
        labels, lesions = true_classes[is_labeled], examples["group"].to_numpy()[is_labeled]

        def evaluate_diagnoses(probabilities: Any) -> dict[str, Any]:
            predicted = classes[probabilities[is_labeled].argmax(axis=1)]
            return summarize_diagnoses(labels, predicted, lesions, seed=config.seed, classes=config.classes)

        summary["diagnosis"] = evaluate_diagnoses(scores.classes)
        for settings in model.card.config.classifiers:
            if settings.target == "label":
                classifiers[settings.name] |= {"diagnosis": evaluate_diagnoses(scores.logits[settings.name])}
    return summary


def iterate_example_lesions(
    preprocessor: Preprocessor, paths: Sequence[str], mask_paths: Sequence[str]
) -> Iterator[tuple[Lesion, float]]:
    """Yields each example's lesion, and the IoU of its predicted mask with the ground truth, or NaN without either."""
    config = preprocessor.pipeline.config

    def read_example(index: int) -> tuple[ImageLike, Mask | None]:
        uses_true_mask = config.segmenter is None and config.needs_mask and mask_paths[index]
        return open_rgb_image(paths[index]), read_mask(mask_paths[index]) if uses_true_mask else None

    def add_iou(index: int, lesion: Lesion) -> tuple[Lesion, float]:
        if config.segmenter is None or not mask_paths[index]:
            return lesion, np.nan
        return lesion, compute_iou(lesion.mask, read_mask(mask_paths[index]))

    return preprocessor.iterate_lesions(range(len(paths)), read_example, add_iou)
