"""Models with random weights, for configs that would take too long to train."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import jax
import numpy as np

import mdjax
from mdjax.evaluation.ood_detection import CHECKS, OodDetector
from mdjax.model.pipeline import Pipeline
from mdjax.networks.trees import convert_lightgbm_booster
from mdjax.networks.variables import get_output_shapes
from mdjax.training.boosting import import_lightgbm
from tests.support.backbones import create_random_variables
from tests.support.training import EXTENSIONS, SMALL_CLASSIFIER

STORED_MODEL_DIRECTORY = Path(__file__).parents[1] / "models" / "format-2"


@cache
def load_stored_model():
    """Returns a trained model with a segmenter, the crop view and a threshold for other cancers."""
    return mdjax.load(STORED_MODEL_DIRECTORY)


def create_random_model(classifiers, *, has_segmenter=False, extensions=EXTENSIONS, **tables):
    """Returns a model that rejects only dark images. Classifiers of one architecture have equal weights."""
    stored = load_stored_model()
    tables = {"every_classifier": SMALL_CLASSIFIER, "classifiers": classifiers} | (tables or {"committee": {}})
    config = mdjax.Config.model_validate(
        tables | {"segmenter": stored.card.config.segmenter if has_segmenter else None}
    )
    pipeline = Pipeline(config, extensions)
    networks = {
        settings.name: (pipeline.create_classifier(settings), settings.shape) for settings in config.classifiers
    }
    outputs = {name: get_output_shapes(*network) for name, network in networks.items()}
    variables = {
        "classifiers": {name: create_random_variables(*network) for name, network in networks.items()},
        "fusion": _create_fusion_variables(pipeline, jax.eval_shape(pipeline.get_fusion_inputs, outputs).shape[1]),
        "priors": np.zeros(len(config.classes), np.float32),
        "details": np.ones(8, np.float32),
        "platt": np.float32([1, 0]),
    } | ({"segmenter": stored.variables["segmenter"]} if has_segmenter else {})
    ones = np.ones(outputs[pipeline.ood_classifier_name].embedding.shape[1], np.float32)
    limits = np.float32([10 * (name == "brightness") for name in CHECKS])
    card = {"config": config, "classes": config.classes, "threshold": 0.5, "other_cancers": None}
    return replace(
        stored,
        card=stored.card.model_copy(update=card),
        variables=variables,
        percentiles=dict.fromkeys(networks, *stored.percentiles.values()),
        ood_detector=OodDetector(ones, ones, 0 * ones[None], ones[:2], limits),
        extensions=extensions,
    )


def _create_fusion_variables(pipeline, input_count):
    if not pipeline.config.trees:
        return create_random_variables(pipeline.create_committee(), (input_count,))
    lightgbm, inputs = import_lightgbm(), np.random.default_rng(0).normal(size=(200, input_count))
    dataset = lightgbm.Dataset(inputs, inputs.sum(axis=1) > 0)
    booster = lightgbm.train({"objective": "binary", "verbosity": -1, "num_threads": 1}, dataset, 20)
    return convert_lightgbm_booster(booster)._asdict()
