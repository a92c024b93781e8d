"""The fold jobs for Tables 4 to 7 and Figures 4 and 5. `committee_results` computes the tables."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mdjax.config import ClassifierConfig, CommitteeConfig
from mdjax.data.label_sets import get_class_indices
from mdjax.errors import InputError
from mdjax.evaluation.percentiles import compute_percentile, create_percentile_table
from mdjax.experiments.experiment_config import ExperimentConfig, apply_overrides
from mdjax.experiments.experiment_datasets import ExperimentDatasets
from mdjax.experiments.fold_jobs import FoldJob
from mdjax.experiments.fold_trainer import FoldTrainer, get_log_odds, get_scored_rows
from mdjax.model.inference import NetworkApply, compile_inference
from mdjax.networks.committee import concatenate_committee_inputs
from mdjax.networks.head import Outputs
from mdjax.runs.fusion import fit_fusion, get_fitting_indices
from mdjax.runs.run_datasets import get_split_indices, require_masks, require_veil_classes
from mdjax.training.committees import Member, fit_committees

logger = logging.getLogger(__name__)

SOFTMAX, FEATURES = "softmax", "feature layer"


class Variant(NamedTuple):
    input_type: str
    bias: float = 1.0
    excluded_view: str = ""


def get_settings(spec: ExperimentConfig) -> dict[str, Any]:
    """Returns the settings by section. A value that all classifiers share is stored once."""
    dumps = {
        entry.name: spec.apply_backbone_override(entry).model_dump(exclude={"name"})
        for entry in spec.config.classifiers
    }
    first_dump, design, segmenter = (next(iter(dumps.values())), spec.design.committees, spec.config.segmenter)
    by_key = {key: {name: dump[key] for name, dump in dumps.items()} for key in first_dump}
    return {
        "segmenter": segmenter.model_dump() if segmenter else {"masks": "supplied"},
        "classifiers": {
            key: first_dump[key] if all(value == first_dump[key] for value in values.values()) else values
            for key, values in by_key.items()
        },
        **{f"{input_type} committee": entry.model_dump() for input_type, entry in _get_committee_configs(spec).items()},
        "experiment": {"folds": spec.design.folds, "seeds": design.seeds, "biases": design.biases},
    }


def get_classifiers(spec: ExperimentConfig, datasets: ExperimentDatasets) -> tuple[ClassifierConfig, ...]:
    has_veil = datasets.veil is not None or datasets.examples["veil"].notna().any()
    return tuple(
        spec.apply_backbone_override(classifier)
        for classifier in spec.config.classifiers
        if has_veil or classifier.target != "veil"
    )


def get_variants(spec: ExperimentConfig, view_names: Sequence[str]) -> dict[str, Variant]:
    return {
        SOFTMAX: Variant(SOFTMAX),
        **{f"{SOFTMAX}, bias {bias:g}": Variant(SOFTMAX, bias) for bias in spec.design.committees.biases},
        FEATURES: Variant(FEATURES),
        **{f"all except {name}": Variant(FEATURES, excluded_view=name) for name in view_names if len(view_names) > 1},
    }


def get_seed_columns(spec: ExperimentConfig, variant: str) -> list[str]:
    return [f"{variant}, seed {seed + 1}" for seed in range(spec.design.committees.seeds)]


def plan_jobs(spec: ExperimentConfig, datasets: ExperimentDatasets) -> list[FoldJob]:
    config, classifier_configs = spec.config, get_classifiers(spec, datasets)
    if config.segmenter and len(datasets.get_mask_sets()) > 1:
        raise InputError("This experiment takes one --segmentation-data. To compare several, run `segmenters`.")
    if not config.segmenter and any(classifier.view != "whole" for classifier in classifier_configs):
        require_masks(datasets.path, datasets.examples)
        if datasets.veil is not None:
            require_masks("--veil-data", datasets.veil)
    folds = datasets.create_folds(config, spec.design.folds, config.splits.by)
    if any(classifier.target == "veil" for classifier in classifier_configs):
        for examples in folds if datasets.veil is None else [datasets.veil]:
            require_veil_classes(datasets.path if datasets.veil is None else "--veil-data", examples)
    elif datasets.veil is not None:
        raise InputError('--veil-data would go unused, as the config has no classifier with target = "veil".')
    return [
        FoldJob("committees", fold, partial(_fit_fold, spec, fold, examples), classifier_configs)
        for fold, examples in enumerate(folds, 1)
    ]


def _get_committee_configs(spec: ExperimentConfig) -> dict[str, CommitteeConfig]:
    if (committee := spec.config.committee) is None:
        raise InputError("This experiment needs a config with a [committee].")
    committee = committee.model_copy(update={"patient": False})
    softmax = apply_overrides(committee, spec.design.committees.softmax, "committees.softmax")
    return {
        SOFTMAX: softmax.model_copy(update={"inputs": "softmax", "bias": 1.0}),
        FEATURES: committee.model_copy(update={"inputs": "features", "bias": 1.0}),
    }


def _fit_fold(spec: ExperimentConfig, fold: int, examples: pd.DataFrame, trainer: FoldTrainer) -> pd.DataFrame:
    outputs = {
        classifier.name: trainer.classify(classifier, examples)
        for classifier in get_classifiers(spec, trainer.datasets)
    }
    scored, validation = (get_split_indices(examples, split) for split in ("scored", "validation"))
    columns: dict[str, Any] = {}
    for name, view_outputs in outputs.items():
        scores = get_log_odds(view_outputs)
        table = create_percentile_table(scores[validation], examples["melanoma"].to_numpy(bool)[validation])
        columns |= {f"{name} view": scores[scored], f"{name} percentile": compute_percentile(scores[scored], table)}
    for input_type in (SOFTMAX, FEATURES):
        columns |= _fit_committees(spec, fold, examples, trainer, outputs, input_type)
    rows = get_scored_rows(examples)
    return pd.concat([rows, pd.DataFrame(columns, index=rows.index)], axis=1)


def _fit_committees(
    spec: ExperimentConfig,
    fold: int,
    examples: pd.DataFrame,
    trainer: FoldTrainer,
    outputs: Mapping[str, Outputs],
    input_type: str,
) -> dict[str, Any]:
    """Returns the scored split's log odds for every seed of every variant with this `input_type`."""
    committee = _get_committee_configs(spec)[input_type]
    pipeline = trainer.create_pipeline(classifiers=get_classifiers(spec, trainer.datasets), committee=committee)
    source: str = committee.fit_on
    if source == "best":
        source = fit_fusion(trainer.run, pipeline, examples, outputs).fitted_on
    train_rows, stopping_rows = get_fitting_indices(examples, pipeline.config, source)

    inputs = np.asarray(pipeline.get_fusion_inputs(outputs))
    widths = [concatenate_committee_inputs([output], committee.inputs).shape[-1] for output in outputs.values()]
    view_of_input = np.repeat(list(outputs), widths)
    members = {
        column: Member(
            trainer.run.key(f"committee-{fold}-{seed}"), train_rows, stopping_rows, bias, view_of_input != excluded_view
        )
        for name, (variant_input_type, bias, excluded_view) in get_variants(spec, list(outputs)).items()
        for seed, column in enumerate(get_seed_columns(spec, name))
        if variant_input_type == input_type
    }
    logger.info(f"Training {len(members)} {input_type} committees.")
    network, labels = pipeline.create_committee(), get_class_indices(examples, pipeline.config)
    fit_results = fit_committees(network, inputs, labels, list(members.values()), committee, melanoma=pipeline.melanoma)
    scored_inputs = inputs[get_split_indices(examples, "scored")]
    return {f"{input_type} fitted on": examples["split"].iloc[train_rows[0]]} | {
        column: get_log_odds(
            compile_inference(NetworkApply(network), result.variables, folded=False)(scored_inputs * member.columns)
        )
        for (column, member), result in zip(members.items(), fit_results, strict=True)
    }
