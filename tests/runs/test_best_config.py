"""What `configs/best.toml` can add to the paper's recipe, and training from a finished model."""

import json
import shutil
from dataclasses import replace
from functools import partial

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import save_file

import mdjax
from mdjax.config import SEVEN_CLASSES
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.model import packing, serialization
from mdjax.model.attribution import ImageExplainer
from mdjax.networks import pretrained
from mdjax.networks.backbones.convnext import ConvNeXt
from mdjax.networks.patient import FEATURE_MASKS
from mdjax.networks.torch_tensors import TORCH_NAMES
from mdjax.networks.variables import flatten_variables, merge_variables
from tests.support.backbones import create_random_variables
from tests.support.training import QUICK_FIT_SETTINGS, copy_dataset_with_edit

BACKBONE = partial(ConvNeXt, blocks=(1,), width=4)
EXTENSIONS = mdjax.Extensions(backbones={"narrow": BACKBONE})
HUB = {"backbone": "narrow", "weights": "someone/narrow"}
CONFIG = {
    "task": "diagnosis",
    "color_constancy": True,
    "splits": {"validation": 0.25, "test": 0.15},
    "segmenter": QUICK_FIT_SETTINGS | {"widths": [4, 4], "size": [8, 8], "guide": HUB | {"stages": 1}},
    "every_classifier": QUICK_FIT_SETTINGS | HUB | {"size": 32, "hidden": [8], "frozen_stages": "all"},
    "classifiers": [
        {"view": "crop", "augmentation": {"flips": True}, "copies": 1, "averaging": 0.9},
        {"view": "spotlight", "average_flips": True},
        {"view": "whole", "size": 48, "pooled_stages": 2, "hidden": [], "normalize": True, "penalty": 10},
        {
            "view": "whole",
            "name": "tuned",
            "frozen_stages": 1,
            "rank": 2,
            "clip": 1,
            "balance": "halfway",
            "also_train_on": ["crop"],
            "augmentation": {"flips": True},
        },
    ],
    "committee": QUICK_FIT_SETTINGS
    | {"folds": 3, "fit_on": "train", "patient": True, "inputs": "logits", "epochs": 20, "learning_rate": 0.1},
}


@pytest.fixture(scope="module", autouse=True)
def hub_file(tmp_path_factory):
    """Replaces every file on the hub."""
    path, tensors = tmp_path_factory.mktemp("hub") / "model.safetensors", {}
    for name, array in flatten_variables(create_random_variables(BACKBONE())).items():
        _, *layers, leaf = name.split("/")
        array = array.transpose(-1, -2, *range(array.ndim - 2)) if leaf == "kernel" else array
        tensors[".".join([*layers, TORCH_NAMES.get(leaf, leaf)])] = np.ascontiguousarray(array)
    save_file(tensors, path)
    with pytest.MonkeyPatch.context() as patch:
        for module in (pretrained, packing):
            patch.setattr(module, "locate_weights", lambda source: path)
        yield path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """All melanomas are in patients of age 80. No site is given."""

    def add_patient_features(table):
        melanoma = table["diagnosis"] == "melanoma"
        diagnosis = np.where(melanoma, "MEL", np.resize(SEVEN_CLASSES[1:], 70))
        return table.assign(diagnosis=diagnosis, age=np.where(melanoma, 80, 20), sex="f")

    root = tmp_path_factory.mktemp("data")
    write_synthetic_dataset(root / "synthetic", 70, shape=(48, 64))
    return copy_dataset_with_edit(root / "synthetic", root / "data", add_patient_features)


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    mdjax.train(
        mdjax.Config.model_validate(CONFIG), data, output := tmp_path_factory.mktemp("run"), extensions=EXTENSIONS
    )
    return output


@pytest.fixture(scope="module")
def model(run):
    return mdjax.load(run, EXTENSIONS)


def test_predict_matches_the_runs_predictions(run, model, data):
    scored = pd.read_csv(run / "predictions.csv").query("split == 'test'")
    table = mdjax.predict(scored["path"], model, patients=data / "labels.csv")
    np.testing.assert_allclose(table["melanoma_probability"], scored["melanoma_probability"], atol=1e-4)


def test_average_flips_is_invariant_to_mirroring(model):
    view = np.random.default_rng(0).uniform(0, 255, (32, 32, 3))
    classify = jax.jit(lambda view: model.pipeline.classify(model.variables, {"crop": view, "spotlight": view}))
    original, mirrored = classify(view), classify(view[::-1])
    np.testing.assert_allclose(original["spotlight"].logits, mirrored["spotlight"].logits, atol=1e-5)
    assert not np.allclose(original["crop"].logits, mirrored["crop"].logits, atol=1e-5)


@pytest.mark.parametrize(
    ("excess", "first"), [([0, 0, 0, 0], "whole"), ([1, 0, 0, 0], "crop"), ([0, 1, 0, 0], "spotlight")]
)
def test_view_with_largest_vote_weight_is_explained_first(model, data, excess, first):
    variables = merge_variables(model.variables, {"fusion": {"params": {"excess": np.float32(excess)}}})
    image = mdjax.read_image(data / "images" / "drawn_0000.jpg")
    assert ImageExplainer(replace(model, variables=variables), image, model.prepare(image)).views[0] == first


def test_incremental_matches_full_pass_on_view_with_two_sizes(model, data):
    image = mdjax.read_image(data / "images" / "drawn_0000.jpg")
    image, logits, _ = ImageExplainer(model, image, model.prepare(image)).create_target("whole")
    changed = image.astype(np.float32)
    changed[5:20, 30:45] = 0
    (actual,) = mdjax.incremental(logits)(image.astype(np.float32), changed[None, 5:20, 30:45], np.array([[5, 30]]))
    np.testing.assert_allclose(actual, jax.jit(logits)(changed), atol=1e-3)
    assert not np.allclose(actual, jax.jit(logits)(image), atol=1e-2)


def test_rank_is_refused_without_dense_layers(data, tmp_path):
    dense = {"view": "whole", "backbone": "densenet_tiny", "weights": "random", "frozen_stages": 1, "rank": 2}
    with pytest.raises(mdjax.InputError, match="rank needs dense layers"):
        mdjax.train(
            mdjax.Config.model_validate(CONFIG | {"classifiers": [dense]}), data, tmp_path, extensions=EXTENSIONS
        )


def test_only_learned_patient_features_count_and_guarantee_holds_without_them(run, model, data):
    image = mdjax.read_image(data / "images" / "drawn_0000.jpg")
    young, old, with_site = (
        model.predict(image, patient=mdjax.Patient(*fields)).melanoma_probability
        for fields in [(20,), (80,), (80, "", "back")]
    )
    assert young < model.predict(image).melanoma_probability < old == with_site

    labels = pd.read_csv(data / "labels.csv").merge(pd.read_csv(run / "splits.csv"))
    paths = [
        data / "images" / f"{name}.jpg"
        for name in labels.query("split == 'calibration' and diagnosis == 'MEL'")["image"]
    ]
    for patients in (None, data / "labels.csv"):
        assert mdjax.predict(paths, model, patients=patients)["melanoma_probability"].min() >= model.card.threshold


@pytest.mark.parametrize(("site", "index"), [("Forearm", 2), ("posterior torso", 4), ("palms/soles", 0), ("ear", 1)])
def test_site_names_map_to_five_categories(site, index):
    np.testing.assert_array_equal(mdjax.Patient(site=site).encode_features(), np.eye(FEATURE_MASKS.shape[1])[3 + index])


def test_packed_model_references_and_verifies_pretrained_backbone(model, hub_file, tmp_path):
    mdjax.pack(model, tmp_path / "packed", licence="For tests only.")
    backbone_paths = [
        name.split("/")
        for name in flatten_variables(serialization.read_model_directory(tmp_path / "packed")[1])
        if "backbone" in name
    ]
    assert {(path[2], path[-1]) for path in backbone_paths} == {("tuned", "down"), ("tuned", "up")}
    unpacked = mdjax.load(tmp_path / "packed", EXTENSIONS)
    chex.assert_trees_all_equal(unpacked.variables, model.variables)
    assert unpacked.card.licence == "For tests only."

    (tmp_path / "packed" / serialization.PRETRAINED_FILE).write_text(
        json.dumps({"format": 1, HUB["weights"]: "0" * 64})
    )
    with pytest.raises(mdjax.InputError, match=f"{hub_file}: is not the file"):
        mdjax.load(tmp_path / "packed", EXTENSIONS)


def test_config_without_rank_starts_from_merged_lora_kernels(model, tmp_path):
    without_rank = {"view": "whole", "name": "tuned", "hidden": []}
    config = mdjax.Config.model_validate(CONFIG | {"classifiers": [without_rank], "segmenter": None})
    write_synthetic_dataset(clinic := tmp_path / "clinic", 40, seed=1, shape=(48, 64))
    config = config.model_copy(update={"task": "melanoma"})
    child = mdjax.train(config, clinic, tmp_path / "run", start=model, extensions=EXTENSIONS, shared_ids=False)
    before, after = (flatten_variables(trained.variables["classifiers"]["tuned"]) for trained in (model, child))
    layer = "params/backbone/stages.0.blocks.0/mlp.fc1"
    lora_product = before[f"{layer}/down"] @ before[f"{layer}/up"]
    assert np.abs(lora_product).max() > 1e-3
    np.testing.assert_allclose(after[f"{layer}/kernel"], before[f"{layer}/kernel"] + lora_product, atol=1e-6)


@pytest.mark.parametrize("is_tuned", [True, False])
def test_run_holds_out_no_training_image_of_its_source_model(run, model, data, tmp_path, monkeypatch, is_tuned):
    """Without --from, data that has no masks uses the starter model's segmenter."""
    write_synthetic_dataset(clinic := tmp_path / "clinic", 40, seed=1, shape=(48, 64))
    shutil.rmtree(clinic / "masks")
    source_rows = pd.read_csv(data / "labels.csv").merge(pd.read_csv(run / "splits.csv")).query("split == 'train'")[:20]
    for name in source_rows["image"]:
        shutil.copy(data / "images" / f"{name}.jpg", clinic / "images" / f"old_{name}.jpg")
    table = pd.concat([pd.read_csv(clinic / "labels.csv"), source_rows.assign(image="old_" + source_rows["image"])])
    table.assign(label=table["diagnosis"].str.lower().str.startswith("mel"))[["image", "label"]].to_csv(
        clinic / "labels.csv"
    )
    monkeypatch.setattr("mdjax.runs.source_models.load", lambda: model)
    config = mdjax.Config.model_validate(CONFIG | {"task": "melanoma", "segmenter": {}})
    options = {"config": None, "start": model} if is_tuned else {"config": config}
    tuned = mdjax.train(data=clinic, output=tmp_path / "run", extensions=EXTENSIONS, **options)

    splits = pd.read_csv(tmp_path / "run" / "splits.csv")
    assert list(splits.loc[splits["image"].str.startswith("old_"), "split"]) == ["train"] * 20
    assert set(model.card.training_fingerprints) < set(tuned.card.training_fingerprints)
    assert tuned.card.classes == (SEVEN_CLASSES if is_tuned else ("other", "MEL"))
    chex.assert_trees_all_equal(tuned.variables["segmenter"], model.variables["segmenter"])
    before, after = (
        flatten_variables(trained.variables)["classifiers/crop/params/head/hidden0/kernel"]
        for trained in (model, tuned)
    )
    assert (0 < np.abs(before - after).max() < 0.02) == is_tuned
