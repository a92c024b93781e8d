"""`mdjax train` with the smallest networks that cover every code path."""

import json
import shutil
from dataclasses import replace
from functools import partial

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mdjax
from mdjax.config import SEVEN_CLASSES
from mdjax.data.examples import read_examples
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.networks.tensors import read_variables
from mdjax.runs import classifiers, fusion, segmenter
from tests.support.training import COMMITTEE_CONFIG, EXTENSIONS, SMALL_CLASSIFIER, copy_dataset_with_edit, train

pytestmark = pytest.mark.slow

ENSEMBLE_CONFIG = {
    "task": "diagnosis",
    "splits": {"validation": 0.25, "test": 0.2},
    "every_classifier": SMALL_CLASSIFIER | {"view": "whole", "balance": "repeats"},
    "classifiers": [{"name": "vgg", "backbone": "small_vgg"}, {"name": "resnet", "backbone": "small_resnet"}],
    "trees": {"folds": 3, "rounds": 10, "min_leaf_examples": 2},
    "report": {"per_class": 1, "window": 10, "sweep": [10, 20], "stride": 20, "samples": 1},
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "drawn"
    write_synthetic_dataset(directory, 70, shape=(48, 64))
    return directory


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    train(COMMITTEE_CONFIG, data, directory, score_test=False)
    return directory


@pytest.fixture(scope="module")
def ensemble(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("ensemble")

    def assign_seven_classes(table):
        return table.assign(
            diagnosis=np.where(table["diagnosis"] == "melanoma", "MEL", np.resize(SEVEN_CLASSES[1:], 70))
        )

    train(ENSEMBLE_CONFIG, copy_dataset_with_edit(data, directory / "data", assign_seven_classes), directory / "run")
    return directory / "run"


def load_variables(run):
    return mdjax.load(run, EXTENSIONS).variables


def read_held_out_images(run):
    return pd.read_csv(run / "splits.csv").query("split in ('calibration', 'test')")["image"]


def test_score_test_scores_test_split_later_without_retraining(run, data, tmp_path, monkeypatch):
    assert "test" not in json.loads((run / "metrics.json").read_text())
    resumed_run = shutil.copytree(run, tmp_path / "again")
    monkeypatch.delattr(classifiers, "fit_with_config")
    monkeypatch.delattr(segmenter, "fit_with_config")
    monkeypatch.delattr(fusion, "fit_committees")
    model = train(COMMITTEE_CONFIG, data, resumed_run)
    chex.assert_trees_all_equal(load_variables(resumed_run), load_variables(run))
    for row in pd.read_csv(resumed_run / "predictions.csv").query("split == 'test'").head(3).itertuples():
        prediction = model.predict(mdjax.read_image(data / "images" / f"{row.image}.jpg"))
        assert prediction.melanoma_probability == pytest.approx(row.melanoma_probability, abs=1e-5)


def test_weights_do_not_depend_on_calibration_or_test_images(run, data, tmp_path):
    changed_data, rng = shutil.copytree(data, tmp_path / "data"), np.random.default_rng(0)
    for name in read_held_out_images(run):
        Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8)).save(changed_data / "images" / f"{name}.jpg")
        Image.fromarray(rng.random((48, 64)) < 0.5).save(changed_data / "masks" / f"{name}_segmentation.png")
    train(COMMITTEE_CONFIG, changed_data, tmp_path / "run", splits=run / "splits.csv", store=run / "store")
    before, after = (
        read_variables(directory / "model" / "weights.safetensors") for directory in (run, tmp_path / "run")
    )
    chex.assert_trees_all_equal(before, after)
    assert mdjax.load(run, EXTENSIONS).card.threshold != mdjax.load(tmp_path / "run", EXTENSIONS).card.threshold


def test_held_out_lesions_are_excluded_from_segmentation_and_veil_data(run, data, tmp_path, monkeypatch):
    main = copy_dataset_with_edit(data, tmp_path / "main", lambda table: table.drop(columns="veil"))
    shutil.rmtree(main / "masks")
    options = {"splits": run / "splits.csv", "segmentation_data": data, "veil_data": data}
    cache_calls, cache_masks = [], segmenter.cache_masks
    monkeypatch.setattr(segmenter, "cache_masks", lambda *args: cache_calls.append(args[1::2]) or cache_masks(*args))
    model = train(COMMITTEE_CONFIG, main, tmp_path / "run", **options)
    assert (
        model.card.notes
        == (f"{len(read_held_out_images(run))} images of drawn match calibration or test lesions, and were left out.",)
        * 2
    )
    assert "veil" in model.variables["classifiers"]
    ((masks, corners),) = cache_calls
    assert len(masks) == 70 - len(read_held_out_images(run)) and set(masks["image"]).isdisjoint(
        read_held_out_images(run)
    )
    assert set(masks["split"].iloc[corners]) == {"train"}


def test_model_without_veil_labels_or_segmenter_reports_it_and_requires_masks(data, tmp_path):
    main = copy_dataset_with_edit(data, tmp_path / "main", lambda table: table.drop(columns="veil"))
    model = train(
        COMMITTEE_CONFIG | {"segmenter": None, "classifiers": COMMITTEE_CONFIG["classifiers"][2:]},
        main,
        tmp_path / "run",
    )
    assert "no blue-white veil classifier" in (tmp_path / "run" / "report.html").read_text()
    table = mdjax.predict(data / "images" / "drawn_0000.jpg", model, masks=data / "masks")
    assert list(table.filter(like="percentile")) == ["negative_percentile"]
    with pytest.raises(mdjax.InputError, match="no segmenter"):
        mdjax.predict(data / "images" / "drawn_0000.jpg", model)


def test_only_unfrozen_stages_change_parameters_and_batch_statistics(run, data, tmp_path):
    low_rate_config = COMMITTEE_CONFIG | {"every_classifier": SMALL_CLASSIFIER | {"learning_rate": 1e-3}}
    before, after = load_variables(run), train(low_rate_config, data, tmp_path / "run", store=run / "store").variables
    for name, is_last_stage_frozen in {"whole": False, "center": False, "negative": True}.items():
        for collection in ("params", "batch_stats"):
            first, second = (variables["classifiers"][name][collection]["backbone"] for variables in (before, after))
            chex.assert_trees_all_equal(first["features.norm0"], second["features.norm0"])
            leaves = (jax.tree.leaves(backbone["features.norm5"]) for backbone in (first, second))
            assert np.array_equal(*leaves) == is_last_stage_frozen


def test_edited_view_or_loss_retrains_classifier(run, data, tmp_path):
    def train_head_kernel(extensions):
        directory = shutil.copytree(run, tmp_path / str(id(extensions)))
        model = mdjax.train(mdjax.Config.model_validate(COMMITTEE_CONFIG), data, directory, extensions=extensions)
        return model.variables["classifiers"]["negative"]["params"]["head"]["logits"]["kernel"]

    edits = [
        replace(EXTENSIONS, views={"negative": mdjax.views.whole}),
        replace(EXTENSIONS, loss=lambda logits, label: -logits[label]),
    ]
    original = load_variables(run)["classifiers"]["negative"]["params"]["head"]["logits"]["kernel"]
    assert not any(np.allclose(train_head_kernel(edit), original) for edit in edits)


def test_custom_lesion_column_excludes_predefined_test_lesions_from_veil_data(data, tmp_path):
    """The veil data has other images of the same lesions, which only the custom column identifies."""

    def select_main_rows(table):
        splits = ["test"] * 5 + ["val"] * 5 + ["train"] * 20
        return table[:30].rename(columns={"lesion_id": "Laesion"}).assign(split=splits)

    def select_veil_rows(table):
        return table[30:].drop(columns="lesion_id").assign(Laesion=list(table["lesion_id"][:40]))

    main = copy_dataset_with_edit(data, tmp_path / "main", select_main_rows)
    veil = copy_dataset_with_edit(data, tmp_path / "veil", select_veil_rows)
    config = COMMITTEE_CONFIG | {"segmenter": None, "classifiers": COMMITTEE_CONFIG["classifiers"][2:]}
    model = train(config | {"columns": {"lesion": "Laesion"}}, main, main / "run", veil_data=veil)
    assert list(pd.read_csv(main / "run" / "splits.csv")["split"] == "test") == [True] * 5 + [False] * 25
    assert model.card.notes[0].startswith(f"{len(read_held_out_images(main / 'run'))} images of veil match")
    assert model.card.promised_sensitivity < 0.9
    assert len(read_examples(main)) == 30  # The run's predictions.csv is no label table.


def test_run_rejects_changed_config_changed_data_and_non_empty_directory(run, data, tmp_path):
    with pytest.raises(mdjax.InputError, match=r"config/committee/bias = 10\.0, not 1\.0"):
        train(COMMITTEE_CONFIG | {"committee": COMMITTEE_CONFIG["committee"] | {"bias": 1}}, data, run)
    with pytest.raises(mdjax.InputError, match=r"started with drawn_0000 = MEL in \w+ with file hash \w+, not nothing"):
        train(COMMITTEE_CONFIG, copy_dataset_with_edit(data, tmp_path / "fewer", lambda table: table[1:]), run)
    with pytest.raises(mdjax.InputError, match="is not a run"):
        train(COMMITTEE_CONFIG, data, data)


def test_too_few_melanomas_are_rejected_before_anything_is_written(data, tmp_path):
    with pytest.raises(mdjax.InputError, match=r"part has 0 melanoma lesions and needs 1"):
        train(
            COMMITTEE_CONFIG, copy_dataset_with_edit(data, tmp_path / "few", lambda table: table[:5]), tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


def test_average_flips_makes_segmenter_flip_equivariant(run):
    model, image = mdjax.load(run, EXTENSIONS), np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    unflipped, mirrored = (
        model.pipeline.compute_lesion_probabilities(model.variables, pixels) for pixels in (image, image[::-1])
    )
    assert unflipped.std() > 1e-3
    np.testing.assert_allclose(mirrored[::-1], unflipped, atol=1e-6)


def test_load_requires_extensions_of_model(run):
    with pytest.raises(mdjax.InputError, match='no backbone "small"'):
        mdjax.load(run)


def test_ensemble_report_has_tables_sweep_and_gallery(ensemble):
    test = json.loads((ensemble / "metrics.json").read_text())["test"]
    table = pd.read_csv(ensemble / "predictions.csv").query("split == 'test'")
    assert test["diagnosis"]["accuracy"] == pytest.approx(np.mean(table["diagnosis"] == table["true_diagnosis"]))
    page = (ensemble / "report.html").read_text()
    for text in (
        "<th>vgg</th>",
        "<th>ensemble</th>",
        "Precision",
        "Window 20",
        "evidence for melanoma",
        "evidence for basal",
    ):
        assert text in page


def test_jitted_ensemble_apply_equals_predict(ensemble, data):
    model, image = mdjax.load(ensemble, EXTENSIONS), np.full((256, 256, 3), 90, np.uint8)
    expected = list(model.predict(image).classes.values())
    np.testing.assert_allclose(jax.jit(model.apply)(model.variables, image).classes, expected, atol=1e-5)


def test_evidence_covers_every_class_and_gradient_methods_reject_trees(ensemble, data, tmp_path):
    explain = partial(
        mdjax.explain_photo, data / "images" / "drawn_0000.jpg", mdjax.load(ensemble, EXTENSIONS), tmp_path / "out"
    )
    maps = explain(window=10, stride=10, samples=1, target="BCC")
    np.testing.assert_array_equal(np.load(tmp_path / "out" / "evidence_classes.npy")[..., 2], maps["whole"])
    for method in ("integrated_gradients", "deeplift", "grad_cam"):
        with pytest.raises(mdjax.InputError, match=r"no gradient.*--classifier vgg or resnet"):
            explain(method=method)
    assert np.abs(explain(method="grad_cam", classifier="vgg")["whole"]).max() > 0
    explain(method="integrated_gradients", classifier="vgg")
    assert not (tmp_path / "out" / "evidence_classes.npy").exists()
