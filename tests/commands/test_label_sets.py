"""The commands, on a saved model with the classes NV, MEL and BCC, and on the same networks with custom class names."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mdjax
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.evaluation.ood_detection import REJECTION_REASONS

CUSTOM_CONFIG = """
classes = ["low risk", "high risk", "BCC"]
positive_classes = ["high risk"]
classifiers = [{view = "whole"}]
committee = {}
"""
CUSTOM_LABELS = {"nevus": "low risk", "melanoma": "high risk"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Labels as in the model's training data: a lesion with a veil is a BCC. `custom.csv` has custom labels."""
    directory = tmp_path_factory.mktemp("clinic")
    write_synthetic_dataset(directory, 20, seed=7, shape=(96, 128))
    table = pd.read_csv(directory / "labels.csv").drop(columns="lesion_id")
    table["diagnosis"] = table["diagnosis"].mask(table.pop("veil") == "present", "BCC")
    table.to_csv(directory / "labels.csv", index=False)
    table.query("diagnosis != 'BCC'").to_csv(directory / "no_bcc.csv", index=False)
    table.replace(CUSTOM_LABELS).to_csv(directory / "custom.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def diagnoses(data):
    return pd.read_csv(data / "labels.csv")["diagnosis"]


@pytest.fixture(scope="module")
def model():
    """With the OOD detector disabled, so that decisions follow the thresholds."""
    model = mdjax.load(Path(__file__).parents[1] / "models" / "format-2")
    limits = np.full_like(model.ood_detector.limits, -np.inf)
    return replace(model, ood_detector=model.ood_detector._replace(limits=limits))


@pytest.fixture(scope="module")
def custom_model(model):
    classes = ("low risk", "high risk", "BCC")
    config = model.card.config.model_copy(update={"custom_classes": classes, "positive_classes": ("high risk",)})
    return replace(model, card=model.card.model_copy(update={"config": config, "classes": classes}))


@pytest.mark.slow
def test_predict_refers_other_cancers_below_melanoma_threshold(model, data):
    table = mdjax.predict(data / "images", replace(model, card=model.card.model_copy(update={"threshold": 0.999})))
    is_suspected = table["other_cancer_probability"] >= model.card.other_cancers.threshold
    assert is_suspected.any() and not is_suspected.all()
    assert list(table["decision"]) == list(np.where(is_suspected, "refer", "melanoma_unlikely"))


@pytest.mark.slow
def test_evaluate_gives_same_metrics_under_custom_class_names(model, custom_model, data, diagnoses, tmp_path, capsys):
    expected = mdjax.evaluate(model, data / "labels.csv", tmp_path / "default")["evaluation"]
    assert "Warning: A test fixture." in (log := capsys.readouterr().err) and "Warning: Left out" not in log
    metrics = mdjax.evaluate(custom_model, data / "custom.csv", tmp_path / "custom", against=model)
    assert metrics["evaluation"]["melanomas"] == (diagnoses == "melanoma").sum()
    for name in ("auc", "sensitivity", "specificity"):
        assert metrics["evaluation"][name] == expected[name]
    assert metrics["evaluation"]["diagnosis"]["balanced_accuracy"] == expected["diagnosis"]["balanced_accuracy"]
    table = pd.read_csv(tmp_path / "custom" / "predictions.csv")
    assert list(table["other_cancer"]) == list(diagnoses == "BCC") and "class_high risk" in table
    assert "Warning: The other model has positive_classes = ['MEL']" in capsys.readouterr().err


@pytest.mark.slow
def test_calibrate_sets_both_thresholds_under_custom_class_names(custom_model, data, diagnoses, tmp_path, capsys):
    mdjax.calibrate(custom_model, data / "custom.csv", tmp_path, sensitivity=0.1)
    card, table = (calibrated := mdjax.load(tmp_path)).card, mdjax.predict(data / "images", calibrated)
    assert card.calibration_lesions == (diagnoses == "melanoma").sum()
    assert card.other_cancers.calibration_lesions == (diagnoses == "BCC").sum()
    for threshold, scores in [
        (card.threshold, table["melanoma_probability"][diagnoses == "melanoma"]),
        (card.other_cancers.threshold, table["other_cancer_probability"][diagnoses == "BCC"]),
    ]:
        assert np.isclose(scores, threshold, rtol=1e-3).any()
    assert card.specificity == (table["decision"][diagnoses == "nevus"] == "melanoma_unlikely").mean()
    assert json.loads((tmp_path / "model.json").read_text())["promise"].startswith('"Melanoma" here stands for high')
    assert "other skin cancer" not in capsys.readouterr().err


def test_calibrate_without_other_cancers_keeps_their_threshold_and_warns(model, data, capsys):
    card = mdjax.calibrate(model, data / "no_bcc.csv", sensitivity=0.1).card
    assert card.other_cancers == model.card.other_cancers and card.threshold != model.card.threshold
    assert "Warning: The data has no other skin cancer" in capsys.readouterr().err


@pytest.mark.slow
def test_check_reads_custom_labels_with_config(command, data, diagnoses, tmp_path):
    (tmp_path / "config.toml").write_text(CUSTOM_CONFIG)
    assert mdjax.check(data / "custom.csv", tmp_path).has_errors
    status, output = command("check", data / "custom.csv", "--config", tmp_path / "config.toml", "-o", tmp_path)
    assert status == 0 and f"20 images, {(diagnoses == 'melanoma').sum()} of melanoma" in output


@pytest.mark.slow
def test_compare_reports_other_cancer_as_referral(model, data):
    table = mdjax.predict(data / "images", model)
    row = table[table["flags"].str.contains("other_cancer")].iloc[0]
    assert not REJECTION_REASONS.keys() & row["flags"].split()
    assert mdjax.compare(row["path"], row["path"], model)["findings"][0].startswith(f"{row['image']} is referred.")
