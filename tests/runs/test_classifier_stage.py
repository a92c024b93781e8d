"""Which rows a classifier trains on, and which it scores."""

from dataclasses import replace
from types import SimpleNamespace

import chex
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

from mdjax.config import Config
from mdjax.data.store import Entry, Store
from mdjax.experiments import fold_trainer
from mdjax.model.extensions import NO_EXTENSIONS, Extensions
from mdjax.model.pipeline import Pipeline
from mdjax.runs import classifiers
from mdjax.runs.extension_keys import get_extension_keys
from mdjax.runs.fusion import get_scored_indices
from mdjax.runs.run import Run
from mdjax.training.loop import FitResult
from mdjax.training.trainer import omit_frozen

ROW_COUNT = 24
EXAMPLES = pd.DataFrame(
    {
        "split": np.resize(["train", "validation", "test"], ROW_COUNT),
        "melanoma": np.arange(ROW_COUNT) % 2 == 0,
        "group": np.arange(ROW_COUNT),
        "digest": "",
        "source": "clinic",
    }
)
GRAY_LEVELS = {"whole": 0, "crop": 100}
"""Each view is uniform, at this gray level plus its row index."""
TINY = {"backbone": "densenet_tiny", "weights": "random", "hidden": [], "balance": "none"}


def create_config(**committee):
    settings = [{"view": "whole", "size": 32, "also_train_on": ["crop"]}, {"view": "crop", "size": 48}]
    return Config.model_validate({"every_classifier": TINY, "classifiers": settings, "committee": committee})


@pytest.fixture
def views():
    def create_view(name, size):
        levels = GRAY_LEVELS[name] + np.arange(ROW_COUNT, dtype=np.uint8)
        return np.tile(levels[:, None, None, None], (size, size, 3))

    return Entry(
        ("views", dict.fromkeys(GRAY_LEVELS, "")),
        {f"view.{name}": create_view(name, size) for name, size in create_config().view_sizes.items()},
    )


@pytest.fixture
def fits(monkeypatch):
    """Records the train and validation data of fitted fit, which then changes no weight."""
    datasets = []

    def record_fit(key, trainer, variables, train, validation, *args, **kwargs):
        datasets.append((train, validation))
        return FitResult(omit_frozen(variables), [])

    monkeypatch.setattr(classifiers, "fit_with_config", record_fit)
    monkeypatch.setattr(classifiers, "hash_examples", lambda examples: "")
    return datasets


def create_stage(directory, extensions=NO_EXTENSIONS, **changes):
    settings = create_config().classifiers[0].model_copy(update=changes)
    return classifiers.ClassifierStage(
        Run(directory, Store(directory / "store"), 0), Pipeline(create_config(), extensions), settings
    )


def test_also_train_on_adds_only_train_rows_with_their_labels(tmp_path, views, fits):
    create_stage(tmp_path).fit(EXAMPLES, views)
    ((train, validation),) = fits
    train_indices = np.arange(0, ROW_COUNT, 3)
    np.testing.assert_array_equal(
        train.inputs[train.indices].mean((1, 2, 3)), [*train_indices, *(train_indices + GRAY_LEVELS["crop"])]
    )
    np.testing.assert_array_equal(train.targets[train.indices], np.tile(train_indices % 2 == 0, 2))
    np.testing.assert_array_equal(validation.inputs[validation.indices].mean((1, 2, 3)), train_indices + 1)


def test_store_key_ignores_average_flips_but_not_also_train_on(tmp_path, views, fits):
    counts = []
    for changes in ({}, {"average_flips": True}, {"also_train_on": ()}):
        create_stage(tmp_path, **changes).fit(EXAMPLES, views)
        counts.append(len(fits))
    assert counts == [1, 1, 2]


def test_warm_started_head_is_not_balanced_twice(tmp_path, views, fits):
    examples, first = EXAMPLES.assign(melanoma=np.arange(ROW_COUNT) < 6), create_stage(tmp_path, balance="halfway")
    variables = first.fit(examples, views)
    source_model = SimpleNamespace(
        card=SimpleNamespace(config=create_config(), classes=create_config().classes),
        pipeline=first.pipeline,
        variables={"classifiers": {"whole": variables}, "priors": np.zeros(2)},
    )
    refitted = replace(first, source_model=source_model).fit(examples, views)
    for fitted in (variables, refitted):  # Of 12 rows against 4, the 4 are repeated to 7.
        np.testing.assert_allclose(fitted["params"]["head"]["logits"]["bias"], [0, np.log(12 / 7)], atol=1e-6)
    assert len(fits) == 2


def test_experiments_compute_every_training_view(tmp_path, monkeypatch):
    monkeypatch.setattr(
        fold_trainer, "cache_views", lambda store, examples, pipeline, variables: pipeline.config.view_sizes
    )
    monkeypatch.setattr(classifiers.ClassifierStage, "fit", lambda self, examples, views: {})
    monkeypatch.setattr(classifiers.ClassifierStage, "outputs", lambda self, variables, views: set(views))
    experiments = fold_trainer.FoldTrainer(create_stage(tmp_path).run, create_config(), NO_EXTENSIONS, None)
    assert [experiments.classify(fitted, EXAMPLES) for fitted in create_config().classifiers] == [
        {"whole", "crop"},
        {"crop"},
    ]


def test_train_split_is_scored_only_if_fusion_may_read_it(tmp_path, views, fits):
    assert get_scored_indices(EXAMPLES, create_config()) is None
    assert get_scored_indices(EXAMPLES[:9], create_config(fit_on="validation")) is None
    scored_indices, is_train = (
        get_scored_indices(EXAMPLES, create_config(fit_on="validation")),
        EXAMPLES["split"] == "train",
    )
    variables = create_stage(tmp_path).fit(EXAMPLES, views)
    partial_embedding, embedding = (
        create_stage(tmp_path).outputs(variables, views, rows).embedding for rows in (scored_indices, None)
    )
    assert not partial_embedding[is_train].any() and np.ptp(embedding, axis=0).max() > 1e-3
    np.testing.assert_allclose(partial_embedding[~is_train], embedding[~is_train], atol=1e-6)


def scale_image(scale):
    return lambda key, image, label: (scale * image, label)


@pytest.mark.slow
def test_custom_optimizer_and_augment_fn_enter_store_and_extension_keys(tmp_path, views, fits):
    optimizers = [optax.sgd(0.1), optax.sgd(0.1), optax.sgd(0.2), optax.sgd(optax.linear_schedule(0.2, 0, 9))]
    variants = [NO_EXTENSIONS, *(Extensions(optimizer=optimizer) for optimizer in optimizers)]
    variants += [Extensions(augment_fn=scale_image(scale)) for scale in (2, 2, 3)]
    fit_counts, keys = [], []
    for extensions in variants:
        (stage := create_stage(tmp_path, extensions)).fit(EXAMPLES, views)
        fit_counts.append(len(fits))
        keys.append(tuple(get_extension_keys(stage.pipeline).items()))
    assert fit_counts == [1, 2, 2, 3, 4, 5, 5, 6] == [len(set(keys[: index + 1])) for index in range(len(keys))]


@pytest.mark.slow
def test_custom_optimizer_and_augment_fn_train_a_head_on_frozen_stages(tmp_path, views, monkeypatch):
    def replace_label(key, image, label):
        assert image.shape == (32, 32, 3)  # An image, and not the stored activations.
        return image, jnp.ones_like(label)

    monkeypatch.setattr(classifiers, "hash_examples", lambda examples: "")
    mask = {"head": {"logits": {"kernel": True, "bias": False}}}
    optimizer = optax.chain(optax.sgd(0.5), optax.masked(optax.set_to_zero(), mask))
    extensions = Extensions(loss=lambda logits, label: -logits[label], optimizer=optimizer, augment_fn=replace_label)
    variables = create_stage(tmp_path, extensions, frozen_stages="all", epochs=1).fit(EXAMPLES, views)
    chex.assert_trees_all_close(variables["params"]["head"]["logits"]["bias"], np.float32([0, 0.5]))
