"""Fits the committee or the trees.

A tuned classifier is overconfident on its own training images, while validation images are few. Cross-validation over
the validation lesions decides which to fit on, and gives scores that no fit has seen, for calibration.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from mdjax.config import Config
from mdjax.data.label_sets import compute_class_fractions, get_class_indices
from mdjax.data.patients import get_patients
from mdjax.data.splits import assign_group_folds
from mdjax.evaluation.metrics import compute_diagnosis_metrics, compute_ranking_metrics
from mdjax.model.pipeline import FUSION_KEYS, Pipeline
from mdjax.model.trained_model import Model
from mdjax.networks.committee import compute_log_odds
from mdjax.networks.head import Outputs
from mdjax.networks.patient import drop_random_features
from mdjax.networks.variables import Variables, hash_array, hash_variables, init_random_variables
from mdjax.runs.run import Run
from mdjax.runs.run_datasets import FITTING_SPLITS, get_split_indices, hash_examples
from mdjax.runs.source_models import inherit_source_variables
from mdjax.runs.targets import create_targets, describe_targets
from mdjax.training.boosting import fit_forest
from mdjax.training.committees import Member, fit_committees
from mdjax.training.datasets import ArrayDataset
from mdjax.training.loop import FitResult
from mdjax.training.losses import compute_balancing_weights

logger = logging.getLogger(__name__)

SOURCE_MODEL = "source model"

_apply_fusion = jax.jit(Pipeline.apply_fusion, static_argnums=0)


class Fusion(NamedTuple):
    variables: Variables
    """Those of `FUSION_KEYS`. Platt's map is among them only if it is the source model's."""
    fitted_on: str
    out_of_fold_scores: dict[str, float]
    """The out-of-fold score of each candidate split: melanoma AUC, or balanced accuracy over diagnoses."""
    validation_logits: np.ndarray
    """Out of fold."""


def fit_fusion(
    run: Run,
    pipeline: Pipeline,
    examples: pd.DataFrame,
    outputs: Mapping[str, Outputs],
    source_model: Model | None = None,
) -> Fusion:
    """Returns the committee or the trees, fitted on the classifiers' `outputs`."""
    config, labels = pipeline.config, get_class_indices(examples, pipeline.config)
    train_indices, validation_indices = (get_split_indices(examples, name) for name in FITTING_SPLITS)
    patient_features = get_patient_features(examples)
    patient_features *= (is_learned := patient_features[train_indices].any(axis=0))
    inputs = np.asarray(pipeline.get_fusion_inputs(outputs, drop_random_features(patient_features, run.seed)))
    validation_inputs = np.asarray(
        pipeline.get_fusion_inputs(
            select_output_rows(outputs, validation_indices), patient_features[validation_indices]
        )
    )
    initial_variables = _inherit_committee(run, pipeline, source_model, inputs.shape[1:])
    depends_on: list[Any] = [config.fusion.model_dump(), config.task, hash_examples(examples)]
    depends_on += [hash_array(inputs), hash_array(validation_inputs), hash_variables(initial_variables or {})]
    if target_dependencies := describe_targets(examples, config):
        depends_on.append(target_dependencies)
    fitted = run.load_or_train_stage(
        "trees" if config.trees else "committee",
        depends_on,
        lambda _: FitResult(_cross_validate(run, pipeline, examples, inputs, validation_inputs, initial_variables), []),
    )
    ((split_name, fusion),) = fitted["best"].items()
    priors = _compute_log_priors(examples.iloc[train_indices], config, source_model)
    variables = {"fusion": fusion, "priors": priors, "details": is_learned.astype(np.float32)}
    scores = _score_splits(pipeline, labels[validation_indices], fitted["logits"])
    return Fusion(variables, split_name, scores, fitted["logits"][split_name])


def _compute_log_priors(train_examples: pd.DataFrame, config: Config, source_model: Model | None) -> np.ndarray:
    source_priors = None
    if source_model and source_model.card.classes == config.classes:
        source_priors = np.exp(np.asarray(source_model.variables["priors"]))
    counts = compute_class_fractions(train_examples, config, source_priors).sum(axis=0) + 1
    if source_priors is not None:
        # A class that this data lacks stays as likely as it was, so that the threshold for other cancers still applies.
        counts = np.where(counts > 1, counts, source_priors * counts.sum())
    return np.log(counts / counts.sum(), dtype=np.float32)


def keep_fusion(
    pipeline: Pipeline, examples: pd.DataFrame, outputs: Mapping[str, Outputs], source_model: Model
) -> Fusion:
    """Returns the source model's committee, priors and Platt map unchanged."""
    variables = {name: source_model.variables[name] for name in FUSION_KEYS}
    indices = get_split_indices(examples, "validation")
    patient_features = get_patient_features(examples.iloc[indices])
    logits = pipeline.compute_fused_logits(variables, select_output_rows(outputs, indices), patient_features)
    return Fusion(variables, SOURCE_MODEL, {}, np.asarray(logits))


def get_scored_indices(examples: pd.DataFrame, config: Config) -> np.ndarray | None:
    """Returns the rows whose outputs fusion and scoring read, or None for all."""
    if config.fusion.fit_on != "validation" or _assign_validation_folds(examples, config) is None:
        return None
    return np.flatnonzero(examples["split"] != "train")


def get_patient_features(examples: pd.DataFrame) -> np.ndarray:
    return np.stack([patient.encode_features() for patient in get_patients(examples)])


def select_output_rows(outputs: Mapping[str, Outputs], rows: np.ndarray) -> dict[str, Outputs]:
    return jax.tree.map(lambda array: array[rows], dict(outputs))


def _inherit_committee(
    run: Run, pipeline: Pipeline, source_model: Model | None, shape: tuple[int, ...]
) -> Variables | None:
    """Returns the source model's committee, if it takes the same inputs."""

    def describe_architecture(config: Config) -> Any:
        committee = config.committee and config.committee.model_dump(include={"hidden", "inputs", "patient"})
        classifiers = [(settings.name, settings.backbone, settings.hidden) for settings in config.classifiers]
        return committee, classifiers, config.fusion.inputs == "features" or config.classes

    config = pipeline.config
    if not (
        source_model
        and config.committee
        and describe_architecture(source_model.card.config) == describe_architecture(config)
    ):
        return None
    variables = init_random_variables(run.key("committee"), pipeline.create_committee(), shape)
    return inherit_source_variables(variables, source_model.variables["fusion"], source_model, config)


def get_fitting_indices(
    examples: pd.DataFrame, config: Config, split_name: str, held_out: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the rows of `split_name` to fit on, and those for early stopping. Fold `held_out` is in neither."""
    train_indices, validation_indices = (get_split_indices(examples, name) for name in FITTING_SPLITS)
    if (folds := _assign_validation_folds(examples, config)) is None:
        return train_indices, validation_indices
    is_usable = folds != held_out
    if split_name == "train":
        return train_indices, validation_indices[is_usable]
    is_stopping = folds == (0 if held_out is None else (held_out + 1) % (folds.max() + 1))
    return validation_indices[is_usable & ~is_stopping], validation_indices[is_stopping]


def _assign_validation_folds(examples: pd.DataFrame, config: Config) -> np.ndarray | None:
    validation = examples.iloc[get_split_indices(examples, "validation")]
    fold_count = min(config.fusion.folds, validation.groupby("melanoma")["group"].nunique().min())
    if fold_count < 3:
        return None
    return assign_group_folds(validation["group"], get_class_indices(validation, config), fold_count, config.seed)


def _cross_validate(
    run: Run,
    pipeline: Pipeline,
    examples: pd.DataFrame,
    inputs: np.ndarray,
    validation_inputs: np.ndarray,
    initial_variables: Variables | None,
) -> Variables:
    """Returns each candidate split's out-of-fold logits for `validation_inputs`, and the best split's variables.

    Unlike `inputs`, `validation_inputs` has no patient features dropped.
    """
    config = pipeline.config
    labels = get_class_indices(examples, config)[get_split_indices(examples, "validation")]

    def fit_folds(split_name: str, held_out_folds: Sequence[int | None]) -> list[Variables]:
        splits = [get_fitting_indices(examples, config, split_name, fold) for fold in held_out_folds]
        return _fit_splits(run, pipeline, examples, inputs, splits, initial_variables)

    def compute_logits(variables: Variables) -> np.ndarray:
        return np.asarray(_apply_fusion(pipeline, variables, validation_inputs))

    if (folds := _assign_validation_folds(examples, config)) is None:
        logger.info("Validation has too few lesions to cross-validate, so its scores are not out of fold.")
        (variables,) = fit_folds("train", [None])
        return {"logits": {"train": compute_logits(variables)}, "best": {"train": variables}}

    logits, final_variables = {}, {}
    for name in ["train", "validation"] if config.fusion.fit_on == "best" else [config.fusion.fit_on]:
        *fold_variables, final_variables[name] = fit_folds(name, [*range(folds.max() + 1), None])
        logits[name] = np.stack(list(map(compute_logits, fold_variables)))[folds, np.arange(len(folds))]
    best_name = max(logits, key=_score_splits(pipeline, labels, logits).__getitem__)
    return {"logits": logits, "best": {best_name: final_variables[best_name]}}


def _fit_splits(
    run: Run,
    pipeline: Pipeline,
    examples: pd.DataFrame,
    inputs: np.ndarray,
    splits: list[tuple[np.ndarray, np.ndarray]],
    initial_variables: Variables | None,
) -> list[Variables]:
    config, labels = pipeline.config, get_class_indices(examples, pipeline.config)
    if config.committee:
        # A vote passes on the classifiers' logits, so it must not learn to ignore a class that its own rows lack.
        rows = np.unique(np.concatenate([train_rows for train_rows, _ in splits]))
        targets, table = create_targets(examples, config, rows, 1, mask_absent_classes=config.is_vote)
        members = [
            Member(run.key("committee"), *split, config.committee.bias, initial_variables=initial_variables)
            for split in splits
        ]
        results = fit_committees(
            pipeline.create_committee(),
            inputs,
            labels,
            members,
            config.committee,
            melanoma=config.positive_indices,
            targets=targets,
            target_table=table,
        )
        return [result.variables for result in results]
    assert config.trees
    fit_trees = partial(fit_forest, settings=config.trees, num_classes=len(config.classes), seed=run.seed)
    dataset_pairs = [
        [ArrayDataset(inputs, labels, rows, compute_balancing_weights(labels[rows])) for rows in split]
        for split in splits
    ]
    return [fit_trees(*datasets)._asdict() for datasets in dataset_pairs]


def _score_logits(pipeline: Pipeline, labels: np.ndarray, logits: np.ndarray) -> float:
    classes, positives = np.array(pipeline.config.classes), pipeline.config.positive_indices
    if pipeline.config.is_multiclass:
        metrics = compute_diagnosis_metrics(classes[labels], classes[logits.argmax(axis=1)], list(classes))
        return metrics["balanced_accuracy"]
    log_odds = np.asarray(compute_log_odds(logits, positives))
    return compute_ranking_metrics(np.isin(labels, positives), log_odds)["auc"] or 0.0


def _score_splits(pipeline: Pipeline, labels: np.ndarray, logits: Mapping[str, np.ndarray]) -> dict[str, float]:
    return {name: _score_logits(pipeline, labels, values) for name, values in logits.items()}
