"""A tiny model in each format, trained on synthetic lesions, with its predictions from when it was saved."""

import json
from pathlib import Path

import numpy as np
import pytest

import mdjax
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.model.serialization import FORMAT

MODELS = Path(__file__).parents[1] / "models"


def predict_rows(model):
    images = [
        create_synthetic_lesion(seed, signs, (96, 128)).image for seed, signs in enumerate([[], ["dots", "asymmetry"]])
    ]
    return [model.predict(image).as_row() for image in [*images, np.full((96, 128, 3), 9, np.uint8)]]


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_saved_model_reproduces_its_predictions(version):
    expected_rows = json.loads((MODELS / f"format-{version}" / "answers.json").read_text())
    for row, expected_row in zip(predict_rows(mdjax.load(MODELS / f"format-{version}")), expected_rows, strict=True):
        assert {name: row[name] for name in expected_row} == pytest.approx(expected_row, abs=2e-3)


def test_saving_current_format_reproduces_its_metadata_and_checksums(tmp_path):
    mdjax.load(directory := MODELS / f"format-{FORMAT}").save(tmp_path)
    assert json.loads((tmp_path / "model.json").read_text()) == json.loads((directory / "model.json").read_text())
