"""Builds a model from trained networks: calibration, thresholds, OOD detector, percentiles and patch Gaussians."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from mdjax.data.datasets import compute_fingerprints
from mdjax.data.images import read_image, resample_image
from mdjax.data.store import Entry
from mdjax.evaluation.calibration import fit_platt
from mdjax.evaluation.ood_detection import fit_ood_detector
from mdjax.evaluation.percentiles import create_percentile_table
from mdjax.explain.sampler import PatchGaussian, fit_patch_gaussian
from mdjax.model.flags import Flags
from mdjax.model.metadata import ModelMetadata, create_unguaranteed_threshold
from mdjax.model.pipeline import FUSION_KEYS, Pipeline, Scores
from mdjax.model.quality import Quality
from mdjax.model.trained_model import Model, Prediction
from mdjax.networks.head import Outputs
from mdjax.networks.variables import Variables
from mdjax.runs.fusion import Fusion, get_patient_features, select_output_rows
from mdjax.runs.guarantees import fit_thresholds, record_specificity
from mdjax.runs.run_datasets import FITTING_SPLITS, RunDatasets, get_split_indices
from mdjax.runs.source_models import SourceModels
from mdjax.runs.vignettes import embed_with_vignettes
from mdjax.system.devices import map_in_threads
from mdjax.views.clinical import VIEW_SIZE

GAUSSIAN_IMAGE_COUNT = 300

_fuse_outputs = jax.jit(Pipeline.fuse_outputs, static_argnums=0)


def assemble_model(
    pipeline: Pipeline,
    datasets: RunDatasets,
    views: Entry,
    networks: Variables,
    outputs: Mapping[str, Outputs],
    fusion: Fusion,
    source_models: SourceModels,
    extension_keys: Mapping[str, str],
) -> Model:
    """Fits the calibration and the OOD limits on the validation split, and the thresholds on the calibration split.

    The model predicts. To be saved or explained, it also needs the result of `fit_patch_gaussians`.
    """
    config, examples = pipeline.config, datasets.main
    melanoma, validation = examples["melanoma"].to_numpy(bool), get_split_indices(examples, "validation")
    score = np.asarray(pipeline.score(fusion.variables["priors"], fusion.validation_logits))
    variables = {**networks, "platt": fit_platt(score, melanoma[validation]), **fusion.variables}
    source_model = source_models.source_model
    prevalence = (
        source_model.card.prevalence if source_model and "platt" in fusion.variables else melanoma[validation].mean()
    )
    quality = {name: views.arrays[name] for name in Quality._fields}
    embeddings, empty = outputs[pipeline.ood_classifier_name].embedding, views.arrays["empty_mask"]
    train = get_split_indices(examples, "train")
    vignetted = embed_with_vignettes(pipeline, networks, views, train)
    ood_detector = fit_ood_detector(
        quality, np.asarray(embeddings), train, validation, empty=empty, extra_embeddings=vignetted
    )

    log_odds = _compute_scores(pipeline, variables, examples, outputs, validation).opinions
    percentiles = {
        name: create_percentile_table(np.asarray(scores), melanoma[validation]) for name, scores in log_odds.items()
    }

    calibration = get_split_indices(examples, "calibration")
    calibration_scores = _compute_scores(pipeline, variables, examples, outputs, calibration)
    source_cancers = source_model.card.other_cancers if source_model else None
    fallback = source_cancers and create_unguaranteed_threshold(source_cancers.threshold)
    thresholds = fit_thresholds(examples.iloc[calibration], calibration_scores, config, fallback)
    fitted = _compute_split_fingerprints(datasets, FITTING_SPLITS) | source_models.training_fingerprints
    calibrated = _compute_split_fingerprints(datasets, ["calibration"])
    card = ModelMetadata(
        config=config,
        classes=config.classes,
        **thresholds,
        prevalence=float(prevalence),
        num_train=len(train),
        notes=tuple(datasets.notes),
        licence=source_models.licence,
        extensions=tuple(extension_keys.items()),
        seen=tuple(sorted(fitted | calibrated)),
        seen_in_calibration_only=tuple(sorted(calibrated - fitted)),
    )
    model = Model(card, variables, percentiles, {}, ood_detector, pipeline.extensions)
    predictions = predict_split(model, examples, views, outputs, fusion, "validation")
    return record_specificity(model, examples.iloc[validation], predictions)


def predict_split(
    model: Model, examples: pd.DataFrame, views: Entry, outputs: Mapping[str, Outputs], fusion: Fusion, split: str
) -> list[Prediction]:
    """Returns the predictions for a split, from the stored classifier `outputs`."""
    rows = get_split_indices(examples, split)
    scores = _compute_scores(model.pipeline, model.variables, examples, outputs, rows)
    if split == "validation":  # The final committee was trained on these rows, so use out-of-fold logits.
        logits = jnp.asarray(fusion.validation_logits)
        probability = jax.nn.sigmoid(model.pipeline.compute_calibrated_log_odds(model.variables, logits))
        other_cancer = model.pipeline.compute_other_cancer_probability(model.variables["priors"], logits)
        scores = scores._replace(
            probability=probability, classes=jax.nn.softmax(logits), other_cancer_probability=other_cancer
        )
        scores = jax.device_get(scores)
    measurements = {name: views.arrays[name][rows] for name in Flags._fields + Quality._fields}
    return model.make_decisions(scores, measurements, outputs[model.pipeline.ood_classifier_name].embedding[rows])


def _compute_scores(
    pipeline: Pipeline, variables: Variables, examples: pd.DataFrame, outputs: Mapping[str, Outputs], rows: np.ndarray
) -> Scores:
    fusion_variables = {name: variables[name] for name in FUSION_KEYS}
    return jax.device_get(
        _fuse_outputs(
            pipeline, fusion_variables, select_output_rows(outputs, rows), get_patient_features(examples.iloc[rows])
        )
    )


def _compute_split_fingerprints(datasets: RunDatasets, splits: list[str]) -> set[str]:
    tables = [table for table in (datasets.main, datasets.segmentation, datasets.veil) if table is not None]
    selected_tables = [table[table["split"].isin(splits)] for table in tables]
    return set().union(*map(compute_fingerprints, selected_tables))


def fit_patch_gaussians(pipeline: Pipeline, examples: pd.DataFrame, views: Entry) -> dict[str, PatchGaussian]:
    rng = np.random.default_rng(pipeline.config.seed)
    rows = np.sort(rng.permutation(get_split_indices(examples, "train"))[:GAUSSIAN_IMAGE_COUNT])
    overviews = map_in_threads(
        lambda path: resample_image(read_image(path), (VIEW_SIZE, VIEW_SIZE)), examples["path"].iloc[rows]
    )
    gaussians = {name: fit_patch_gaussian(views.arrays[f"view.{name}"][rows]) for name in pipeline.config.view_sizes}
    return gaussians | {"photo": fit_patch_gaussian(np.stack(list(overviews)))}
