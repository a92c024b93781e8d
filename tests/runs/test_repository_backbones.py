"""A model whose backbones are repositories, from training to prediction without them."""

import json
import shutil

import chex
import numpy as np
import pytest

import mdjax
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.model.pipeline import Pipeline
from mdjax.networks.backbones.architectures import ARCHITECTURES
from mdjax.networks.variables import flatten_variables, get_child_variables
from mdjax.runs.warm_start import ClassifierInitializer
from tests.support.backbones import TINY_BACKBONES, create_random_variables
from tests.support.repositories import use_offline_hub_cache, write_repository

QUICK_FIT = {"epochs": 1, "batch_size": 16, "learning_rate": 1e-2}


@pytest.mark.slow
def test_model_trains_from_repositories_and_predicts_without_their_configs(tmp_path, monkeypatch):
    snapshot, directory = use_offline_hub_cache(monkeypatch, tmp_path / "cache", "lab/net"), tmp_path / "local"
    pretrained = {}
    for path, name in ((snapshot, "efficientnet"), (directory, "vit")):
        backbone, _ = TINY_BACKBONES[name]
        monkeypatch.setitem(ARCHITECTURES, name, backbone)
        pretrained[name] = create_random_variables(backbone)
        write_repository(path, name, backbone, pretrained[name])
    config = mdjax.Config.model_validate(
        {
            "segmenter": QUICK_FIT
            | {"widths": [2, 2], "size": [8, 8], "augmentation": None, "guide": {"backbone": "lab/net", "stages": 3}},
            "every_classifier": QUICK_FIT | {"view": "whole", "size": 32, "hidden": []},
            "classifiers": [
                {"name": "efficientnet", "backbone": "lab/net", "frozen_stages": 4},
                {"name": "vit", "backbone": str(directory), "frozen_stages": 2, "rank": 2},
            ],
            "committee": QUICK_FIT | {"fit_on": "train", "hidden": [4]},
        }
    )
    write_synthetic_dataset(tmp_path / "data", 60, shape=(48, 64))
    model = mdjax.train(config, tmp_path / "data", tmp_path / "run")
    trained = flatten_variables(get_child_variables("backbone", model.variables["classifiers"]["efficientnet"]))
    changed_layers = {
        name.split("/")[1]
        for name, array in flatten_variables(pretrained["efficientnet"]).items()
        if not np.array_equal(array, trained[name])
    }
    assert changed_layers == {"blocks.3.0", "conv_head", "bn2"}

    write_repository(directory, "vit", pretrained_cfg={"mean": [0, 0, 0], "std": [1, 1, 1]})
    with pytest.raises(mdjax.InputError, match="has changed since the source model was trained"):
        ClassifierInitializer(None, Pipeline(config), config.classifiers[1], model).backbone_variables  # noqa: B018

    shutil.rmtree(directory)
    (snapshot / "config.json").unlink()
    mdjax.pack(tmp_path / "run", tmp_path / "packed")
    pins = json.loads((tmp_path / "packed" / "pretrained.json").read_text())
    assert pins.keys() == {"format", "lab/net"} and pins["lab/net"]["revision"] == snapshot.name
    chex.assert_trees_all_equal(mdjax.load(tmp_path / "packed").variables, model.variables)

    shutil.rmtree(tmp_path / "cache")
    image = mdjax.read_image(next((tmp_path / "data" / "images").iterdir()))
    assert mdjax.load(tmp_path / "run").predict(image).melanoma_probability == model.predict(image).melanoma_probability
