"""Fits every stage of a model, for `train` and for each fold of `cross-validate`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import pandas as pd

from mdjax.data.label_sets import get_allowed_classes
from mdjax.data.store import Entry
from mdjax.model.extensions import Extensions
from mdjax.model.pipeline import Pipeline
from mdjax.model.trained_model import Model, Prediction
from mdjax.networks.head import Outputs
from mdjax.networks.variables import hash_array
from mdjax.runs.caching import cache_views
from mdjax.runs.classifiers import ClassifierStage
from mdjax.runs.fusion import Fusion, fit_fusion, get_patient_features, get_scored_indices, keep_fusion
from mdjax.runs.model_assembly import assemble_model, fit_patch_gaussians, predict_split
from mdjax.runs.run import Run
from mdjax.runs.run_datasets import RunDatasets, get_split_indices
from mdjax.runs.segmenter import fit_segmenter
from mdjax.runs.source_models import SourceModels


class FittedModel(NamedTuple):
    """A model, with the stored arrays that score its held-out splits without another forward pass."""

    model: Model
    examples: pd.DataFrame
    views: Entry
    outputs: Mapping[str, Outputs]
    fusion: Fusion

    def predict_split(self, split: str) -> tuple[pd.DataFrame, list[Prediction], Any]:
        """Returns the examples of `split`, their predictions and their masks' IoU."""
        indices = get_split_indices(self.examples, split)
        predictions = predict_split(self.model, self.examples, self.views, self.outputs, self.fusion, split)
        return self.examples.iloc[indices], predictions, self.views.arrays["iou"][indices]

    def add_patch_gaussians(self) -> "FittedModel":
        """Completes the model for saving and for attribution. It reads images again, which a fold can skip."""
        gaussians = fit_patch_gaussians(self.model.pipeline, self.examples, self.views)
        return self._replace(model=replace(self.model, gaussians=gaussians))


def create_run_pipeline(source_models: SourceModels, datasets: RunDatasets, extensions: Extensions) -> Pipeline:
    """Returns the pipeline of the config, without its veil classifier if there are no veil labels."""
    config, has_veil_labels = source_models.config, datasets.veil is not None
    classifiers = tuple(settings for settings in config.classifiers if settings.target != "veil" or has_veil_labels)
    return Pipeline(config.model_copy(update={"classifiers": classifiers}), extensions)


def describe_run_inputs(pipeline: Pipeline, datasets: RunDatasets, source_models: SourceModels) -> dict[str, Any]:
    """Returns the config and the digests of the data and the source models, which a resumed run must match."""
    config, digests = pipeline.config, datasets.compute_digests()
    settings = config.model_dump(mode="json", exclude={"report"})
    settings["classifiers"] = {table["name"]: table for table in settings["classifiers"]}
    if config.fusion.patient:
        digests["patients"] = hash_array(get_patient_features(datasets.main))[:16]
    if config.custom_classes or config.label_map:
        digests["classes"] = hash_array(get_allowed_classes(datasets.main, config))[:16]
    return {"config": settings, "data": digests, "models": source_models.compute_digests()}


def fit_model(
    run: Run, pipeline: Pipeline, datasets: RunDatasets, source_models: SourceModels, extension_keys: Mapping[str, str]
) -> FittedModel:
    """Fits the networks and the fusion on train and validation, and the thresholds on calibration."""
    networks, views, outputs = _fit_networks(run, pipeline, datasets, source_models)
    source_model = source_models.source_model
    if source_model and source_models.should_keep_committee(datasets.main):
        fusion = keep_fusion(pipeline, datasets.main, outputs, source_model)
    else:
        fusion = fit_fusion(run, pipeline, datasets.main, outputs, source_model)
    model = assemble_model(pipeline, datasets, views, networks, outputs, fusion, source_models, extension_keys)
    return FittedModel(model, datasets.main, views, outputs, fusion)


def _fit_networks(
    run: Run, pipeline: Pipeline, datasets: RunDatasets, source_models: SourceModels
) -> tuple[dict[str, Any], Entry, dict[str, Outputs]]:
    segmenter = source_models.segmenter
    if datasets.segmentation is not None:
        segmenter = fit_segmenter(run, pipeline, datasets.segmentation, segmenter)
    views = cache_views(run.store, datasets.main, pipeline, segmenter)
    classifiers, outputs, scored_indices = {}, {}, get_scored_indices(datasets.main, pipeline.config)
    for settings in pipeline.config.classifiers:
        stage = ClassifierStage(run, pipeline, settings, source_models.source_model)
        if settings.target == "veil" and datasets.veil is not None:
            variables = stage.fit(datasets.veil, cache_views(run.store, datasets.veil, pipeline, segmenter))
        else:
            variables = stage.fit(datasets.main, views)
        # The OOD detector is fitted on the train split, so its classifier needs every row.
        indices = None if settings.name == pipeline.ood_classifier_name else scored_indices
        classifiers[settings.name], outputs[settings.name] = variables, stage.outputs(variables, views, indices)
    return {**segmenter, "classifiers": classifiers}, views, outputs
