"""One dataset and one store, shared by all experiment tests."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mdjax
from mdjax.commands import experiment as experiment_module
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.experiments import committee_results
from mdjax.networks import pretrained
from tests.support.experiment_design import CONFIG, EXTENSIONS, IMAGE_COUNT, TEST_IMAGE_COUNT, get_lesion_ids


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    directory = tmp_path_factory.mktemp("experiments")
    write_synthetic_dataset(directory / "drawn", IMAGE_COUNT, shape=(48, 64))
    table = pd.read_csv(directory / "drawn" / "labels.csv")
    table.assign(lesion_id="L" + get_lesion_ids(table["image"]).astype(str)).to_csv(
        directory / "drawn" / "labels.csv", index=False
    )
    table[["image"]].assign(split=["test"] * TEST_IMAGE_COUNT + ["train"] * (IMAGE_COUNT - TEST_IMAGE_COUNT)).to_csv(
        directory / "splits.csv", index=False
    )
    for image in table.query("diagnosis == 'melanoma'")["image"]:  # A color cast that tiny networks can learn.
        path = directory / "drawn" / "images" / f"{image}.jpg"
        Image.fromarray((mdjax.read_image(path) * [0.85, 0.85, 1]).astype(np.uint8)).save(path)
    for image in table["image"][:TEST_IMAGE_COUNT]:  # Decoding a test image fails.
        (directory / "drawn" / "images" / f"{image}.jpg").write_text(image)
    return directory


@pytest.fixture(scope="package")
def run_experiment(root):
    def run_experiment(name, output, data=root / "drawn", **options):
        defaults = {"config": CONFIG, "splits": root / "splits.csv", "store": root / "store", "extensions": EXTENSIONS}
        return mdjax.experiment(name, data, output, **(defaults | options))

    return run_experiment


@pytest.fixture(scope="package")
def tables(run_experiment, root):
    return run_experiment("table4", root / "committees")


@pytest.fixture(scope="package")
def predictions(tables, root):
    return pd.read_csv(root / "committees" / "predictions.csv")


@pytest.fixture(autouse=True)
def disable_hub(monkeypatch):
    def raise_fetch_error(source):
        raise mdjax.InputError(f'Cannot fetch "{source}".')

    monkeypatch.setattr(experiment_module, "locate_weights", raise_fetch_error)
    monkeypatch.setattr(pretrained, "locate_weights", raise_fetch_error)


@pytest.fixture(autouse=True)
def disable_plots(monkeypatch):
    """Plotting takes a second, and the `tables` fixture covers it."""
    for name in ("plot_mean_curves", "plot_indications"):
        monkeypatch.setattr(committee_results, name, lambda *_, **__: b"")
