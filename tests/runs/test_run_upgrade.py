"""Runs that mdjax 0.1 left interrupted or finished, from tests/runs/create_format_1.py."""

import json
import shutil
import tarfile
from contextlib import chdir
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import mdjax
from mdjax.config_files import read_config
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.networks.tensors import read_tensors, read_variables, write_variables
from mdjax.networks.variables import flatten_variables

pytestmark = pytest.mark.slow

ARCHIVE = Path(__file__).parent / "format-1.tar.xz"


@pytest.fixture(autouse=True)
def released_runs(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    with chdir(tmp_path):
        yield


def read_linear_config():
    config = read_config("config.toml")
    return config.model_copy(update={"segmenter": None, "classifiers": config.classifiers[:1]})


def read_files(directory):
    return {path.name: path.read_bytes() for path in Path(directory).iterdir()}


def test_interrupted_run_resumes_then_keeps_calibration_and_edits(monkeypatch, capfd):
    splits = Path("interrupted/splits.csv").read_bytes()
    mdjax.train("config.toml", "data", "interrupted")
    messages = capfd.readouterr().err
    assert "Training segmenter" not in messages and "Training classifier-linear" not in messages
    assert "classifier-deep: resuming in epoch 2, after step 2" in messages
    assert Path("interrupted/splits.csv").read_bytes() == splits
    actual, expected = (
        flatten_variables(read_variables(Path(run, "model/weights.safetensors"))) for run in ("interrupted", "finished")
    )
    for name in [name for name in expected if name.startswith(("variables/segmenter", "variables/classifiers"))]:
        np.testing.assert_allclose(actual[name], expected[name], atol=1e-3, err_msg=name)

    calibrated = mdjax.calibrate("interrupted/model", "data", sensitivity=0.5, confidence=0.5)
    model_files, metrics = read_files("interrupted/model"), Path("interrupted/metrics.json").read_bytes()
    monkeypatch.setattr("mdjax.data.keys.__version__", "9.0.0")
    assert mdjax.train("config.toml", "data", "interrupted").card == calibrated.card
    assert "Training classifier" not in capfd.readouterr().err
    assert read_files("interrupted/model") == model_files and Path("interrupted/metrics.json").read_bytes() == metrics

    pd.read_csv("interrupted/predictions.csv").assign(histology="nevus").to_csv("interrupted/predictions.csv")
    with pytest.raises(mdjax.InputError, match=r"predictions\.csv: was edited"):
        mdjax.train("config.toml", "data", "interrupted")


def test_edited_weights_file_replaces_model():
    config = read_linear_config()
    original = mdjax.train(config, "data", "run")
    tensors = read_tensors(Path("backbone.safetensors"))
    write_variables(Path("backbone.safetensors"), tensors | {"features.norm0.bias": tensors["features.norm0.bias"] + 1})
    mdjax.train(config, "data", "run")
    name = "classifiers/linear/params/backbone/features.norm0/bias"
    np.testing.assert_array_equal(
        flatten_variables(mdjax.load("run").variables)[name], flatten_variables(original.variables)[name] + 1
    )


def test_run_started_from_source_model_resumes_with_recorded_config(capfd):
    """The tuning config of the fixture's model is not the recorded one, as for a run that mdjax 0.1 tuned."""
    config = read_linear_config()
    write_synthetic_dataset(Path("clinic"), 40, seed=1, shape=(48, 64))
    original = mdjax.train(config, "clinic", "run", start="finished/model", shared_ids=False)
    record = json.loads(Path("run/run.json").read_text())
    del record["predates_checksums"]
    Path("run/run.json").write_text(json.dumps(record))
    capfd.readouterr()
    assert mdjax.train(None, "clinic", "run", start="finished/model", shared_ids=False).card == original.card
    assert "Training classifier" not in capfd.readouterr().err


def test_retrained_networks_are_not_scored_with_saved_model():
    """The store is deleted, and the saved model differs from what retraining gives, as on a GPU."""
    config = read_linear_config()
    model = mdjax.train(config, "data", "run", score_test=False)
    classifiers = jax.tree.map(lambda array: array + 1e-3, model.variables["classifiers"])
    replace(model, variables={**model.variables, "classifiers": classifiers}).save("run/model")
    shutil.rmtree("run/store")
    model_files, metrics = read_files("run/model"), Path("run/metrics.json").read_bytes()
    with pytest.raises(mdjax.InputError, match="differ from those in run/store"):
        mdjax.train(config, "data", "run")
    assert read_files("run/model") == model_files and Path("run/metrics.json").read_bytes() == metrics


def test_run_with_changed_image_is_rejected():
    Path("data/images/drawn_0001.jpg").write_bytes(Path("data/images/drawn_0001.jpg").read_bytes() + b"0")
    with pytest.raises(mdjax.InputError, match="was started with drawn_0001"):
        mdjax.train("config.toml", "data", "interrupted")


def test_finished_run_keeps_model_split_and_results_despite_new_near_duplicates(capfd, monkeypatch):
    monkeypatch.setattr(
        "mdjax.data.groups.find_near_duplicates", lambda _: np.array([[0, index] for index in range(1, 8)])
    )
    model_files, predictions = read_files("finished/model"), Path("finished/predictions.csv").read_bytes()
    mdjax.train("config.toml", "data", "finished")
    messages = capfd.readouterr().err
    assert "Training segmenter" not in messages and "Training classifier" not in messages
    assert "have a copy in another split" in messages
    assert read_files("finished/model") == model_files
    assert Path("finished/results-0.1/predictions.csv").read_bytes() == predictions
    actual, expected = (pd.read_csv(Path("finished", name, "predictions.csv")) for name in (".", "results-0.1"))
    np.testing.assert_allclose(actual["melanoma_probability"], expected["melanoma_probability"], atol=1e-3)
