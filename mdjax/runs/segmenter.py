"""Training the U-Net."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import PRNGKeyArray

from mdjax.model.pipeline import Pipeline
from mdjax.networks.pretrained import load_initial_weights
from mdjax.networks.variables import (
    Variables,
    create_rbg_key,
    get_variable_shapes,
    hash_variables,
    nest_variables,
    select_variables,
)
from mdjax.runs.caching import cache_masks, compute_guide_key
from mdjax.runs.run import Run
from mdjax.runs.run_datasets import FITTING_SPLITS, get_split_indices, hash_examples
from mdjax.system.devices import get_training_dtype
from mdjax.training.config_trainer import StageDirectories, fit_with_config, get_config_trainer
from mdjax.training.datasets import create_dataset
from mdjax.training.loop import FitResult
from mdjax.training.losses import compute_segmentation_loss
from mdjax.training.trainer import LossFn


def fit_segmenter(run: Run, pipeline: Pipeline, examples: pd.DataFrame, start: Variables | None = None) -> Variables:
    """Returns the model's variables "segmenter" and, if it has one, "guide". `start` holds those of a source model."""
    key, settings, start = run.key("segmenter"), pipeline.segmenter_config, jax.device_get(start or {})
    frozen = {"guide": start.get("guide") or _load_guide(run, pipeline)} if settings.guide else {}

    def train_segmenter(directories: StageDirectories) -> FitResult:
        train_indices, validation_indices = (get_split_indices(examples, name) for name in FITTING_SPLITS)
        bare_skin_count = round(settings.bare_skin * len(train_indices))
        bare_skin_indices = np.random.default_rng(run.seed).permutation(train_indices)[:bare_skin_count]
        arrays = cache_masks(run.store, examples, settings.input_size, bare_skin_indices).arrays
        train_data, validation_data = (
            create_dataset(arrays["image"], arrays["mask"], indices=indices)
            for indices in (np.append(train_indices, len(examples) + np.arange(bare_skin_count)), validation_indices)
        )
        training_pipeline = replace(pipeline, dtype=get_training_dtype(force_bfloat16=settings.bfloat16))
        trainer = get_config_trainer(
            training_pipeline.create_segmenter(),
            _get_loss_fn(settings.cross_entropy),
            frozen_network=training_pipeline.create_guide() if settings.guide else None,
            augmentation=settings.augmentation,
            micro_batches=settings.micro_batches,
            ema_decay=settings.averaging,
        )
        variables = start.get("segmenter") or init_segmenter_variables(key, training_pipeline)
        variables = {**variables, "frozen": frozen.get("guide", {})}
        return fit_with_config(
            key, trainer, variables, train_data, validation_data, settings, name="segmenter", directories=directories
        )

    config = settings.model_dump() | {"guide": compute_guide_key(pipeline)}
    depends_on = [config, hash_examples(examples), hash_variables({**start, **frozen})]
    return frozen | {"segmenter": run.load_or_train_stage("segmenter", depends_on, train_segmenter)}


@partial(jax.jit, static_argnums=1)
def init_segmenter_variables(key: PRNGKeyArray, pipeline: Pipeline) -> Variables:
    inputs: Any = np.zeros((1, *pipeline.segmenter_config.input_size, 3), np.float32)
    if pipeline.segmenter_config.guide:
        inputs, _ = pipeline.create_guide().init_with_output(key, inputs)  # Only its shapes are used.
    return pipeline.create_segmenter().init(create_rbg_key(key), inputs)


@cache
def _get_loss_fn(cross_entropy: float) -> LossFn:
    """Cached because a `partial` compares by identity, and folds must share one trainer."""
    return partial(compute_segmentation_loss, cross_entropy=cross_entropy)


def _load_guide(run: Run, pipeline: Pipeline) -> Variables:
    settings, shape = pipeline.segmenter_config.guide, (*pipeline.segmenter_config.input_size, 3)
    assert settings
    backbone = load_initial_weights(
        pipeline.create_backbone(settings.backbone), settings.weights, run.key("guide"), shape
    )
    return select_variables(nest_variables("backbone", backbone), get_variable_shapes(pipeline.create_guide(), shape))
