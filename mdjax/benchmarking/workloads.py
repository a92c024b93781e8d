"""The timed work: a training step, an epoch, views, prediction and an evidence map. Each runs in a fresh process."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np

import mdjax
from mdjax.benchmarking.harness import Work
from mdjax.config import ClassifierConfig
from mdjax.data.images import open_rgb_image
from mdjax.data.store import Store
from mdjax.model.attribution import ImageExplainer
from mdjax.model.evidence_maps import compute_evidence_map, create_sweep_settings
from mdjax.model.inference import MIN_FOLDED_IMAGE_COUNT
from mdjax.model.trained_model import Model
from mdjax.networks.variables import Variables, exclude_variables, select_variables
from mdjax.runs.classifiers import get_classifier_trainer
from mdjax.runs.warm_start import get_trainable_shapes
from mdjax.system.devices import (
    is_on_accelerator,
    replicate,
    round_up_batch_size,
    shard_batch,
)
from mdjax.training import Batch, compile_train_step, create_dataset, fit
from mdjax.training.compilation import limit_heap_growth
from mdjax.training.trainer import Trainer


def create_step_work(trainer: Trainer, variables: Variables, inputs: np.ndarray, targets: np.ndarray) -> Work:
    """Returns a step on a batch that is already on the devices."""
    key, state = jax.random.key(0), replicate(trainer.init(variables))
    batch = shard_batch(Batch._make([inputs, targets, np.ones(len(inputs), np.float32)]))
    get_train_step = cache(lambda: limit_heap_growth(compile_train_step(trainer, key, state, batch)))

    def run_step() -> float:
        nonlocal state
        state, metrics = get_train_step()(key, state, batch)
        return float(metrics["loss"])

    return Work(run_step, len(inputs))


def create_epoch_work(
    trainer: Trainer, variables: Variables, size: int, batch_size: int, image_count: int, micro_batches: int = 1
) -> Work:
    """Returns an epoch of `fit` that reads its images from a store, and validates on one batch."""
    image, directory = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8), TemporaryDirectory()
    views = Store(Path(directory.name)).get("views", [], image_count, lambda rows: ({"view": image} for _ in rows))
    labels = np.arange(image_count) % 2
    splits = [create_dataset(views.array, labels, indices=slice(stop)) for stop in (image_count, batch_size)]

    def run_epoch() -> None:
        fit(
            jax.random.key(0),
            trainer,
            trainer.init(variables),
            *splits,
            batch_size=batch_size,
            epochs=1,
            micro_batches=micro_batches,
        )

    return Work(run_epoch, image_count, directory.cleanup)


def create_model_step_work(model_directory: Path, batch_size: int | None) -> Work:
    settings, trainer, variables = _create_classifier_trainer(mdjax.load(model_directory))
    labels = np.arange(round_up_batch_size((batch_size or settings.batch_size) // settings.micro_batches or 1)) % 2
    images = np.random.default_rng(0).integers(0, 256, (len(labels), *settings.shape), np.uint8)
    return create_step_work(trainer, variables, images, labels)


def create_model_epoch_work(model_directory: Path, batch_size: int | None) -> Work:
    settings, trainer, variables = _create_classifier_trainer(mdjax.load(model_directory))
    batch_size, batch_count = batch_size or settings.batch_size, 100 if is_on_accelerator() else 8
    return create_epoch_work(
        trainer, variables, settings.size, batch_size, batch_count * batch_size, settings.micro_batches
    )


def create_views_work(model_directory: Path, paths: Sequence[Path]) -> Work:
    """Returns decoding, segmentation and views."""
    preprocessor = mdjax.load(model_directory).for_photos(MIN_FOLDED_IMAGE_COUNT).preprocessor

    def compute_views() -> None:
        deque(preprocessor.iterate_lesions(paths, lambda path: (open_rgb_image(path), None), lambda *_: None), 0)

    return Work(compute_views, len(paths))


def create_prediction_work(model_directory: Path, paths: Sequence[Path], batch_size: int | None) -> Work:
    """Returns `mdjax.predict`, as it runs for many images."""
    model = mdjax.load(model_directory).for_photos(MIN_FOLDED_IMAGE_COUNT)
    silent_config = model.card.config.model_copy(update={"notice": ""})  # Each repeat would print the notice.
    model = replace(model, card=model.card.model_copy(update={"config": silent_config}))
    return Work(partial(mdjax.predict, paths, model, batch_size=batch_size), len(paths))


def create_evidence_work(model_directory: Path, path: Path) -> Work:
    """Returns the default map of the first view, without refinement."""
    model, image = mdjax.load(model_directory), mdjax.read_image(path)
    explainer = ImageExplainer(model, image, model.prepare(image))
    return Work(partial(compute_evidence_map, explainer, explainer.views[0], create_sweep_settings()), 1)


def _create_classifier_trainer(model: Model) -> tuple[ClassifierConfig, Trainer, Variables]:
    """Returns the first of the classifiers that train the most stages, with its trainer and the trainer's variables."""
    pipeline = model.pipeline
    settings = min(pipeline.config.classifiers, key=pipeline.count_frozen_stages)
    trainer = get_classifier_trainer(pipeline, settings, runs_frozen_stages=pipeline.count_frozen_stages(settings) > 0)
    variables = jax.device_get(model.variables["classifiers"][settings.name])
    trained = select_variables(variables, get_trainable_shapes(pipeline, settings))
    return settings, trainer, {**trained, "frozen": exclude_variables(variables, trained)}
