"""DataFrames as the data of a command."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mdjax
from tests.support.datasets import create_skin_image, save_image

MODEL = Path(__file__).parents[1] / "models" / "format-2"


@pytest.fixture
def table(tmp_path):
    """Three arrays and a file. The first two images show one lesion."""
    save_image(tmp_path / "file.png", create_skin_image(3))
    images = [*map(create_skin_image, range(3)), tmp_path / "file.png"]
    return pd.DataFrame({"image": images, "label": ["melanoma"] * 3 + ["nevus"], "lesion_id": list("aabc")})


def test_lesion_id_in_the_index_groups_its_images(table, tmp_path):
    result = mdjax.check(table.set_index("lesion_id", append=True), tmp_path / "check")
    assert not result.has_errors and result.counts.loc["all", ["images", "groups"]].tolist() == [4, 3]


def test_image_id_in_the_index_does_not_replace_the_image_column(table, tmp_path):
    result = mdjax.check(table.rename(columns={"image": "photo"}).rename_axis("image_id"), tmp_path / "check")
    assert not result.has_errors and list(result.examples["image"]) == ["0", "1", "2", "file"]


@pytest.mark.parametrize("data", [np.zeros((2, 8, 8, 3), np.uint8), {"image": [], "label": []}, None])
@pytest.mark.parametrize("name", ["evaluate", "calibrate", "train", "cross_validate"])
def test_data_of_another_type_is_refused(name, data):
    with pytest.raises(mdjax.InputError, match="data must be a path, a DataFrame or a list"):
        getattr(mdjax, name)(None, data)


def test_table_is_refused_as_images_or_with_a_repeated_column(table):
    with pytest.raises(mdjax.InputError, match="must not be a table"):
        mdjax.predict(table)
    with pytest.raises(mdjax.InputError, match='two columns named "image"'):
        mdjax.check(pd.concat([table, table["image"]], axis="columns"))


@pytest.mark.slow
def test_results_name_no_deleted_file_and_the_report_shows_missed_arrays(table, tmp_path):
    model = mdjax.load(MODEL)
    model = replace(model, card=model.card.model_copy(update={"threshold": 1.1, "other_cancers": None}))
    results = mdjax.evaluate(model, table, tmp_path / "output")
    saved = pd.read_csv(tmp_path / "output" / "predictions.csv", keep_default_na=False)
    assert list(results.predictions["path"]) == list(saved["path"]) == ["", "", "", str(tmp_path / "file.png")]
    assert (tmp_path / "output" / "report.html").read_text().count("<meter") >= results["evaluation"]["missed"] > 0


@pytest.mark.slow
def test_calibrate_takes_a_data_frame(table):
    card = mdjax.calibrate(mdjax.load(MODEL), table, sensitivity=0.2).card
    assert (card.calibrated_on, card.calibration_lesions) == ("DataFrame.csv", 2)
