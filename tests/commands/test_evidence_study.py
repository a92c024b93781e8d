"""`mdjax study`, on the model that the demo trains."""

import re

import numpy as np
import pandas as pd
import pytest

import mdjax
from mdjax.commands import evidence_study
from mdjax.data.synthetic import write_synthetic_dataset


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_synthetic_dataset(directory := tmp_path_factory.mktemp("study"), 12, seed=1)
    return directory


def test_study_finds_evidence_on_planted_signs_and_writes_tables(command, demo_directory, data, tmp_path):
    options = "--per-class", 2, "--window", 12, "--sweep", 8, "--sweep", 12, "--target", "MEL"
    status, output = command("study", demo_directory, "--data", data, *options, "-o", tmp_path)
    images, classes = pd.read_csv(tmp_path / "images.csv"), pd.read_csv(tmp_path / "classes.csv", index_col="class")
    assert status == 0 and "of 4 images" in output and classes["images"].tolist() == [2, 2]
    assert images.loc[images["reliable"], ["inside", "border", "skin"]].sum(axis=1).to_numpy() == pytest.approx(1)
    assert classes.at["MEL", "skin"] < classes.at["MEL", "skin_area"] / 2
    page = (tmp_path / "report.html").read_text()
    windows = re.findall(r"<figcaption>.*?Window (\d+),", page)
    assert sorted(windows) == ["12"] * (5 + images["mostly_outside"].sum()) + ["8"]


def test_study_lists_images_with_evidence_outside_lesion(demo_model, data, tmp_path, monkeypatch):
    """Every mask is replaced by a corner of the image, so the planted signs lie outside it."""
    corner = np.pad(np.ones((40, 40), bool), ((0, 248), (0, 344)))
    monkeypatch.setattr(evidence_study, "read_mask_for_image", lambda *_: corner)
    table = mdjax.study_evidence(demo_model, data, tmp_path, per_class=1, window=12, sweep=())
    melanoma = table.set_index("class").loc["MEL"]
    assert melanoma["mostly_outside"] and f"<li>{melanoma['image']} (MEL)" in (tmp_path / "report.html").read_text()
