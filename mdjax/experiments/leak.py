"""Measures how much splitting by image inflates the metrics, as other images of a scored lesion are then in training.

A head on frozen features has little capacity to memorize a lesion, so a fine-tuned network is measured too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import pandas as pd

from mdjax.config import ClassifierConfig
from mdjax.errors import InputError
from mdjax.experiments import paper
from mdjax.experiments.experiment_config import ExperimentConfig
from mdjax.experiments.experiment_datasets import ExperimentDatasets, SplitUnit
from mdjax.experiments.fold_jobs import FoldJob, FoldResult
from mdjax.experiments.fold_metrics import (
    FPR_AT_10_PERCENT_MISSES,
    GAIN_CAPTION,
    aggregate_run_metrics,
    compute_auc_gain,
    compute_mean_and_std,
    compute_mean_auc,
    extract_runs,
)
from mdjax.experiments.fold_trainer import FoldTrainer
from mdjax.experiments.tables import Findings, Row, Table

SPLIT_UNITS: tuple[SplitUnit, ...] = ("lesion", "image")
CAPTION = (
    "The whole view, over folds. Decisions are at 0.5. A leaked melanoma is a scored image whose lesion, or patient "
    "where known, has a photo in the train part. The paper mentions no grouping, so its tuned whole view stands beside "
    "our split by image."
)


def get_settings(spec: ExperimentConfig) -> dict[str, Any]:
    return {f"{name} classifier": classifier.model_dump() for name, classifier in _get_classifiers(spec).items()} | {
        "experiment": {"folds": _get_fold_count(spec)}
    }


def plan_jobs(spec: ExperimentConfig, datasets: ExperimentDatasets) -> list[FoldJob]:
    folds = {by: datasets.create_folds(spec.config, _get_fold_count(spec), by) for by in SPLIT_UNITS}
    return [
        FoldJob(f"{network}-by-{by}", fold, partial(_score_fold, classifier, examples), [classifier])
        for network, classifier in _get_classifiers(spec).items()
        for by in SPLIT_UNITS
        for fold, examples in enumerate(folds[by], 1)
    ]


def compute_findings(spec: ExperimentConfig, datasets: ExperimentDatasets, results: Sequence[FoldResult]) -> Findings:
    rows, gains = [], []
    for network in _get_classifiers(spec):
        results_by_unit = {
            by: [result for result in results if result.name == f"{network}-by-{by}"] for by in SPLIT_UNITS
        }
        for by, unit_results in results_by_unit.items():
            metrics = aggregate_run_metrics(
                extract_runs(unit_results), [*paper.METRICS_AT_HALF, FPR_AT_10_PERCENT_MISSES]
            )
            if unit_results:
                leaked_fractions = (
                    result.images.loc[result.images["melanoma"], "leaked"].mean() for result in unit_results
                )
                metrics = {"share_of_melanomas_leaked": compute_mean_and_std(leaked_fractions), **metrics}
            reported = paper.TABLE_4["whole"] if (network, by) == ("tuned", "image") else {}
            rows.append(Row({"network": network, "split_by": by, "runs": len(unit_results)}, metrics, reported))
        if all(
            len(unit_results) == _get_fold_count(spec) for unit_results in results_by_unit.values()
        ):  # Only then are the same images scored.
            by_lesion, by_image = (compute_mean_auc(results_by_unit[by], seed=spec.config.seed) for by in SPLIT_UNITS)
            gains.append(Row({"network": network}, compute_auc_gain(by_image, by_lesion), {}))
    tables = [Table("leak", "Split by lesion and by image", CAPTION, rows)]
    if gains:
        tables.append(Table("gains", "What the split by image adds", GAIN_CAPTION, gains))
    return Findings(tables, notes=["The rows by image leak on purpose, into validation too."])


def _get_fold_count(spec: ExperimentConfig) -> int:
    return spec.design.leak.folds or spec.design.folds


def _get_classifiers(spec: ExperimentConfig) -> dict[str, ClassifierConfig]:
    frozen = spec.get_whole_view_classifier({"frozen_stages": "all"} | spec.design.leak.frozen, "leak.frozen")
    tuned = spec.get_whole_view_classifier({"frozen_stages": 0} | spec.design.leak.tuned, "leak.tuned")
    if frozen.frozen_stages != "all" or tuned.frozen_stages == "all":
        raise InputError('In experiment.leak, frozen_stages must be "all" for frozen, and a number for tuned.')
    return {"frozen": spec.apply_backbone_override(frozen), "tuned": spec.apply_backbone_override(tuned)}


def _score_fold(classifier: ClassifierConfig, examples: pd.DataFrame, trainer: FoldTrainer) -> pd.DataFrame:
    scores = trainer.compute_scores(classifier, examples)
    return scores.assign(leaked=scores["group"].isin(examples.loc[examples["split"] == "train", "group"]))
