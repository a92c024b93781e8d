"""Ablations of the model design on validation lesions. Test and calibration lesions are never scored.

Every trial makes one change to a baseline: a head on a frozen ConvNeXt-T that sees the whole view at 128 px.
Subsets of the classifiers of configs/best.toml follow, which need no training with the store of its run.

    python -m benchmarks.recipe --data HAM10000 --splits splits.csv --store runs/store --json recipe.json
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import mdjax
from benchmarks.arguments import create_argument_parser
from mdjax.data.datasets import read_datasets
from mdjax.data.store import Entry, Store
from mdjax.evaluation.bootstrap import bootstrap_metrics, compute_percentile_interval
from mdjax.evaluation.metrics import compute_diagnosis_metrics, compute_ranking_metrics, create_ranking_statistic
from mdjax.model.pipeline import Pipeline
from mdjax.networks.backbones import DEFAULT_WEIGHTS
from mdjax.runs.caching import cache_views
from mdjax.runs.classifiers import ClassifierStage
from mdjax.runs.fusion import fit_fusion, get_scored_indices
from mdjax.runs.run import Run
from mdjax.runs.run_datasets import FITTING_SPLITS, RunDatasets, get_split_indices, read_run_datasets
from mdjax.runs.segmenter import fit_segmenter
from mdjax.runs.source_models import SourceModels

HEAD_SETTINGS = {"frozen_stages": "all", "hidden": (256,), "normalize": True}
FIT_SETTINGS = {
    "batch_size": 128,
    "learning_rate": 1e-3,
    "weight_decay": 1,
    "schedule": "cosine",
    "epochs": 20,
    "patience": 20,
}
BASE_CLASSIFIER = {"name": "whole", "view": "whole", "size": 128, "monitor": "loss", **HEAD_SETTINGS, **FIT_SETTINGS}
COMMITTEE_SETTINGS = {
    "fit_on": "train",
    "hidden": (),
    "batch_size": 128,
    "learning_rate": 4e-4,
    "weight_decay": 10,
    "epochs": 30,
    "patience": 5,
}
STRONG_AUGMENTATION = {
    "flips": True,
    "rotation": 180,
    "zoom": (0.7, 1.2),
    "brightness": 0.2,
    "contrast": 0.2,
    "color": 0.1,
}
FINE_TUNING_SETTINGS = {"frozen_stages": 16, "learning_rate": 2e-4, "weight_decay": 0.05, "batch_size": 32, "epochs": 3}


def use_backbone(backbone: str, **changes: Any) -> dict[str, Any]:
    return {"backbone": backbone, "weights": DEFAULT_WEIGHTS[backbone], **changes}


def use_views(*views: str) -> list[dict[str, str]]:
    return [{"name": view, "view": view} for view in views]


TRIALS: dict[str, dict[str, Any]] = {
    "The base": {},
    "DINOv2-S in its place": {"classifiers": [use_backbone("dinov2_small")]},
    "Colour constancy": {"color_constancy": True},
    "Add the tight crop": {"classifiers": use_views("whole", "crop")},
    "Add the centre at a fixed scale": {"classifiers": use_views("whole", "fixed_center")},
    "Add both": {"classifiers": use_views("whole", "crop", "fixed_center")},
    "Add both, and the shaded photo": {"classifiers": use_views("whole", "crop", "fixed_center", "spotlight")},
    "Add DINOv2-S": {"classifiers": [{}, use_backbone("dinov2_small", name="dino")]},
    "Melanoma alone as the target": {"task": "melanoma"},
    "Plain Adam at a constant rate": {"classifiers": [{"schedule": "constant", "weight_decay": 0}]},
    "Weight averaging": {"classifiers": [{"averaging": 0.99}]},
    "Age, sex and site": {"committee": {"patient": True}},
    "Tune the last three blocks": {"classifiers": [FINE_TUNING_SETTINGS]},
    "One strongly augmented copy": {"classifiers": [{"augmentation": STRONG_AUGMENTATION, "copies": 1}]},
    "Test-time flips": {"classifiers": [{"average_flips": True}]},
    "Shade the photo by the probability map": {"classifiers": [{"view": "spotlight"}]},
    "DenseNet-201 in its place": {"classifiers": [use_backbone("densenet201")]},
}
CLASSIFIER_SUBSETS: dict[str, list[str] | None] = {
    "A linear head on twelve blocks": ["whole"],
    "LoRA on the crop": ["crop"],
    "LoRA on the center at a fixed scale": ["fixed_center"],
    "The starter model": None,
}
"""Names of classifiers in configs/best.toml. None stands for all of them."""


def create_pipeline(best_config: mdjax.Config, changes: dict[str, Any]) -> Pipeline:
    base_settings = best_config.model_dump(exclude={"custom_classes", "label_map"}) | {
        "task": "diagnosis",
        "color_constancy": False,
    }
    classifiers = [
        BASE_CLASSIFIER | use_backbone("convnext_tiny") | overrides for overrides in changes.get("classifiers", [{}])
    ]
    committee = COMMITTEE_SETTINGS | changes.get("committee", {})
    return Pipeline(
        mdjax.Config.model_validate(base_settings | changes | {"classifiers": classifiers, "committee": committee})
    )


def compute_validation_scores(
    run: Run, pipeline: Pipeline, examples: pd.DataFrame, views: Entry
) -> tuple[np.ndarray, ...]:
    """Trains `pipeline`, and returns the melanoma log odds and the committee's logits on validation."""
    outputs, scored_indices = {}, get_scored_indices(examples, pipeline.config)
    for settings in pipeline.config.classifiers:
        stage = ClassifierStage(run, pipeline, settings)
        outputs[settings.name] = stage.outputs(stage.fit(examples, views), views, scored_indices)
    fusion = fit_fusion(run, pipeline, examples, outputs)
    return np.asarray(pipeline.score(fusion.variables["priors"], fusion.validation_logits)), fusion.validation_logits


def compute_metrics(
    validation: pd.DataFrame, base_score: np.ndarray, score: np.ndarray, logits: np.ndarray
) -> dict[str, Any]:
    melanoma, classes = validation["melanoma"].to_numpy(bool), np.array(mdjax.config.SEVEN_CLASSES)
    trial_metric_fn, base_metric_fn = (
        create_ranking_statistic(melanoma, score),
        create_ranking_statistic(melanoma, base_score),
    )
    gains = bootstrap_metrics(
        lambda weights: {"auc": trial_metric_fn(weights)["auc"] - base_metric_fn(weights)["auc"]},
        validation["group"],
        seed=0,
    )
    metrics = compute_ranking_metrics(melanoma, score) | {"gain_interval": compute_percentile_interval(gains["auc"])}
    if logits.shape[1] == len(classes):
        diagnoses = compute_diagnosis_metrics(
            validation["diagnosis"].to_numpy(), classes[logits.argmax(axis=1)], list(classes)
        )
        metrics["balanced_accuracy"] = diagnoses["balanced_accuracy"]
    return metrics


def segment_and_cache_views(run: Run, pipeline: Pipeline, datasets: RunDatasets, examples: pd.DataFrame) -> Entry:
    segmenter = fit_segmenter(run, pipeline, datasets.segmentation) if pipeline.config.segmenter else {}
    return cache_views(run.store, examples, pipeline, segmenter)


def score_trial(run: Run, best_config: mdjax.Config, datasets: RunDatasets, name: str) -> tuple[np.ndarray, ...]:
    """Scores `TRIALS[name]`. All trials that need a mask share one store entry of views."""
    examples = datasets.main[datasets.main["split"].isin(FITTING_SPLITS)].reset_index(drop=True)
    pipeline = create_pipeline(best_config, TRIALS[name])
    mask_view_settings = {"classifiers": use_views("whole", "crop", "fixed_center", "spotlight")}
    view_pipeline = create_pipeline(
        best_config, mask_view_settings if pipeline.config.needs_mask else TRIALS[name] | {"segmenter": None}
    )
    return compute_validation_scores(
        run, pipeline, examples, segment_and_cache_views(run, view_pipeline, datasets, examples)
    )


def score_classifier_subset(
    run: Run, best_config: mdjax.Config, datasets: RunDatasets, name: str
) -> tuple[np.ndarray, ...]:
    classifiers_by_name = {classifier.name: classifier for classifier in best_config.classifiers}
    classifiers = tuple(classifiers_by_name[key] for key in CLASSIFIER_SUBSETS[name] or classifiers_by_name)
    pipeline = Pipeline(best_config.model_copy(update={"classifiers": classifiers}))
    return compute_validation_scores(
        run, pipeline, datasets.main, segment_and_cache_views(run, Pipeline(best_config), datasets, datasets.main)
    )


def main() -> None:
    best_config = mdjax.read_config("best")
    classifier_names = {classifier.name for classifier in best_config.classifiers}
    subset_names = [name for name, subset in CLASSIFIER_SUBSETS.items() if classifier_names.issuperset(subset or ())]
    parser, names = create_argument_parser(__doc__), [*TRIALS, *subset_names][1:]
    for name in ("--data", "--splits", "--store"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--trials", nargs="*", choices=names, default=names, metavar="NAME")
    options = parser.parse_args()
    mdjax.configure_runtime()
    datasets = read_run_datasets(
        SourceModels(best_config), read_datasets([options.data], None, best_config), [options.splits]
    )
    run, results, base_score = Run(options.store / "recipe", Store(options.store), best_config.seed), {}, None
    validation = datasets.main.iloc[get_split_indices(datasets.main, "validation")]
    for name in ["The base", *options.trials]:
        score_fn = score_classifier_subset if name in CLASSIFIER_SUBSETS else score_trial
        score, logits = score_fn(run, best_config, datasets, name)
        base_score = score if base_score is None else base_score
        results[name] = compute_metrics(validation, base_score, score, logits)
        print(name, json.dumps(results[name]), flush=True)
    print(pd.DataFrame(results).T.to_string())
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
