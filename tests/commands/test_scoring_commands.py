"""`mdjax calibrate` and `mdjax evaluate`, on the model that the demo trains and a clinic with a coarser camera."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import mdjax
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.evaluation.metrics import compute_iou
from mdjax.report import model_report


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    """30 melanomas and 45 nevi. `few.csv` has 10 images of them, and two of its four melanomas show one lesion."""
    directory = tmp_path_factory.mktemp("data") / "clinic"
    write_synthetic_dataset(directory, 75, seed=7)
    table = pd.read_csv(directory / "labels.csv")
    table["lesion_id"] = "clinic_" + table["lesion_id"]  # The demo's data has the same ids.
    table = table.assign(sex=np.resize(["f", "m"], 75), age=np.arange(75) + 15, site=np.resize(["<b>back", ""], 75))
    table.to_csv(directory / "labels.csv", index=False)
    table[:10].replace({"clinic_lesion_0001": "clinic_lesion_0000"}).to_csv(directory / "few.csv", index=False)
    return directory


@pytest.fixture
def model(demo_directory, tmp_path):
    return shutil.copytree(demo_directory / "model", tmp_path / "model")


def replace_card(model, **changes):
    return replace(model, card=model.card.model_copy(update=changes))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_run_reports_guarantee_and_is_calibrated(demo_directory, demo_model):
    metrics, card = json.loads((demo_directory / "metrics.json").read_text()), demo_model.card
    assert "With 95% confidence, that refers at least 90% of melanomas like the 46" in metrics["threshold"]["promise"]
    assert card.specificity == pytest.approx(metrics["validation"]["specificity"])
    assert metrics["validation"]["expected_calibration_error"] < 0.1
    assert set() < set(card.calibration_only_fingerprints) < set(card.training_fingerprints)
    page = (demo_directory / "report.html").read_text()
    for text in (card.promise, "Reliability", "Missed melanomas: test", "Thresholded Jaccard"):
        assert text in page


def test_calibrate_in_place_backs_up_previous_threshold(command, model, demo_model, clinic, tmp_path):
    before = read_files(model)
    status, output = command("calibrate", model, "--data", clinic / "few.csv")
    # Three lesions guarantee 0.05 ** (1 / 3) = 0.368 at a confidence of 0.95.
    assert status == 1 and "needs 29" in output and "--sensitivity 0.36." in output and read_files(model) == before
    status, output = command("calibrate", model, "--data", clinic / "few.csv", "--sensitivity", 0.36)
    card = mdjax.load(model).card
    assert status == 0 and card.promise in output
    assert "at least 36% of melanomas like the 3 that set the threshold, from clinic/few.csv." in card.promise
    assert (model / "model-1.json").read_bytes() == before[model / "model.json"]
    assert (model / "weights.safetensors").read_bytes() == before[model / "weights.safetensors"]

    assert command("calibrate", model, "--data", clinic / "few.csv", "--prevalence", 0.01)[0] == 0
    shifted = mdjax.load(model)
    odds = (0.01 / 0.99) / (card.prevalence / (1 - card.prevalence))
    np.testing.assert_allclose(shifted.variables["platt"] - demo_model.variables["platt"], [0, np.log(odds)], atol=1e-5)
    assert shifted.card.calibration_lesions == 3 and "assume that 1% of lesions" in shifted.card.promise

    shifted.save(model)  # As training again would, this rewrites the weights.
    assert mdjax.load(model).card == shifted.card and (model / "model-3.json").exists()
    shutil.copy(model / "model-1.json", model / "model.json")
    assert mdjax.load(model).card == demo_model.card
    np.testing.assert_array_equal(mdjax.load(model).variables["platt"], demo_model.variables["platt"])


def test_calibrated_copy_meets_guarantee_and_evaluate_excludes_its_data(model, clinic, tmp_path):
    before = read_files(model)
    mdjax.calibrate(model, clinic / "labels.csv", tmp_path / "copy", prevalence=0.4)
    copy = mdjax.load(tmp_path / "copy")
    assert read_files(model) == before and copy.card.promised_sensitivity == 0.9

    table, melanoma = mdjax.predict(clinic / "images", copy), np.arange(75) % 5 < 2
    assert copy.card.threshold == pytest.approx(table["melanoma_probability"][melanoma].min(), rel=1e-4)
    assert (table["decision"][melanoma] != "melanoma_unlikely").all()
    assert copy.card.specificity == np.mean(table["decision"][~melanoma] == "melanoma_unlikely")
    assert copy.variables["platt"][0] != mdjax.load(model).variables["platt"][0]
    assert table["melanoma_probability"].mean() == pytest.approx(0.4, abs=0.01)
    with pytest.raises(mdjax.InputError, match="calibrated on all of these lesions"):
        mdjax.evaluate(copy, clinic / "few.csv", tmp_path / "out")


def test_calibrate_excludes_training_data(demo_directory, demo_model, tmp_path):
    data = demo_directory / "drawn-lesions"
    table = pd.read_csv(data / "labels.csv").query("diagnosis == 'melanoma'")[:30]
    table.assign(image=[data / "images" / f"{name}.jpg" for name in table["image"]]).to_csv(
        tmp_path / "labels.csv", index=False
    )
    fitted_fingerprints = set(demo_model.card.training_fingerprints) - set(
        demo_model.card.calibration_only_fingerprints
    )
    metrics = mdjax.evaluate(
        replace_card(demo_model, training_fingerprints=tuple(fitted_fingerprints)),
        tmp_path / "labels.csv",
        tmp_path / "out",
    )
    card = mdjax.calibrate(demo_model, tmp_path / "labels.csv", sensitivity=0.5).card
    assert 0 < card.calibration_lesions == metrics["evaluation"]["images"] < 30
    assert card.promised_sensitivity == 0.5 and card.specificity is None


def test_report_shows_misses_by_subgroup_and_lowest_scores(demo_model, clinic, tmp_path, monkeypatch):
    monkeypatch.setattr(model_report, "MISSES_SHOWN", 2)
    insensitive_model = replace_card(demo_model, threshold=1.1)
    summary = mdjax.evaluate(insensitive_model, clinic / "few.csv", tmp_path, formats=["isic2019"])["evaluation"]
    table, page = pd.read_csv(tmp_path / "predictions.csv"), (tmp_path / "report.html").read_text()
    assert summary["auc"] == pytest.approx(roc_auc_score(table["melanoma"], table["melanoma_probability"]))
    assert {sex: row["missed"] for sex, row in summary["misses"]["sex"].items()} == {"female": 2, "male": 2}
    by_probability = table[table["melanoma"]].sort_values("melanoma_probability")["image"]
    assert [f"{name}: probability" in page for name in by_probability] == [True, True, False, False]
    for text in ("Only the 2 with", "not reproduced", "by more than chance", "&lt;b&gt;back", "source, skin type."):
        assert text in page
    is_below_half = pd.read_csv(tmp_path / "submission_isic2019.csv")["MEL"].between(0, 0.5)
    assert list(is_below_half) == list(table["decision"] != "cannot_assess")


def test_evaluate_compares_with_baseline_model_or_predictions(command, model, clinic, tmp_path):
    names = [f"drawn_{index:04}" for index in range(10)]
    split_names = ["validation"] * 2 + ["calibration"] * 4 + ["test"] * 4
    pd.DataFrame({"image": names, "split": split_names}).to_csv(splits := tmp_path / "splits.csv", index=False)
    data, other = ["--data", clinic / "few.csv"], tmp_path / "other"
    assert command("calibrate", model, *data, "--splits", splits, "--sensitivity", 0.04, "-o", other)[0] == 0

    def evaluate(name, *arguments):
        status, output = command("evaluate", *arguments, *data, "-o", tmp_path / name)
        assert status == 0, output
        return json.loads((tmp_path / name / "metrics.json").read_text())

    assert evaluate("test", other, "--splits", splits)["evaluation"]["images"] == 4
    baseline = evaluate("baseline", other)
    assert (baseline["left_out"], baseline["threshold"]["calibrated_on"]) == (
        4,
        "the calibration part of clinic/few.csv",
    )
    metrics = evaluate("by_model", model, "--against", other)
    by_model, by_table = (
        metrics["comparison"],
        evaluate("by_table", model, "--against", tmp_path / "baseline")["comparison"],
    )
    assert (metrics["evaluation"]["images"], by_model["images"]) == (10, 6)
    assert by_model["figures"] == by_table["figures"]
    assert by_model["figures"]["specificity"]["second"] == baseline["evaluation"]["specificity"]
    assert "McNemar" in (tmp_path / "by_model" / "report.html").read_text()


def test_evaluate_scores_masks_without_diagnoses(demo_model, clinic, tmp_path):
    data, ious = tmp_path / "data", []
    data.mkdir()
    for name in ("drawn_0000", "drawn_0001", "drawn_0002"):
        image_path = shutil.copy(clinic / "images" / f"{name}.jpg", data)
        mask = shutil.copy(clinic / "masks" / f"{name}_segmentation.png", data)
        ious.append(compute_iou(demo_model.segment(mdjax.read_image(image_path)), mdjax.read_mask(mask)))
    metrics = mdjax.evaluate(demo_model, data, tmp_path / "out", against=demo_model)
    assert metrics["evaluation"]["iou"] == pytest.approx(np.mean(ious)) and "auc" not in metrics["evaluation"]
    assert metrics["evaluation"]["empty_mask_rate"] == metrics["comparison"]["figures"]["dice"]["difference"] == 0
    page = (tmp_path / "out" / "report.html").read_text()
    assert "Thresholded Jaccard" in page and "Sensitivity" not in page


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("calibrate model --data nevi.csv", "has no melanoma"),
        ("calibrate model --data FEW --prevalence 2", "0.02 for 2%"),
        ("calibrate model --data FEW --sensitivity 90", "sensitivity"),
        ("calibrate model --data FEW -o .", "holds other files"),
        ("evaluate model --data FEW -o out --part test", "--splits"),
        ("evaluate model --data FEW -o out --part tset", '"tset"'),
        ("evaluate model --data FEW -o out --format isic2017", "isic2020"),
        ("evaluate model --data FEW -o out --against nowhere", "neither a model"),
        ("evaluate model --data FEW -o out --against nevi.csv", "holds no predictions"),
        ("evaluate model --data FEW -o out --against old", "no held-out image in common"),
        ("evaluate model --data FEW -o old --against old", "would be overwritten"),
    ],
)
def test_invalid_input_prints_one_line_and_changes_nothing(
    command, model, clinic, tmp_path, monkeypatch, arguments, expected_text
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nevi.csv").write_text(f"image,label\n{clinic / 'images' / 'drawn_0002.jpg'},nevus\n")
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "predictions.csv").write_text("image,melanoma_probability,decision\nelse,0.5,refer\n")
    before = read_files(tmp_path)
    status, output = command(*(clinic / "few.csv" if argument == "FEW" else argument for argument in arguments.split()))
    last_line = output.splitlines()[-1]
    assert status == 1 and last_line.startswith("error: ") and expected_text in last_line
    assert read_files(tmp_path) == before


def test_calibrate_refuses_directory_of_another_model(model, demo_model, clinic):
    other = replace(demo_model, variables={**demo_model.variables, "fusion": {"weight": np.ones(1)}})
    with pytest.raises(mdjax.InputError, match="holds another model"):
        mdjax.calibrate(other, clinic / "few.csv", model)
