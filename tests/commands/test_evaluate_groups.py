"""`evaluate` by group and from a DataFrame, and its report in Chromium."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mdjax
from mdjax.data.synthetic import write_synthetic_dataset
from tests.support.browser import DESKTOP_WIDTH, PHONE_WIDTH, PRINT_WIDTH, get_page_width

pytestmark = pytest.mark.slow

MODEL = Path(__file__).parents[1] / "models" / "format-2"
CAMERAS = ["=1+1", "<img src=x onerror=alert(1)>" + "a" * 40, ""]
LAYOUTS = [(PHONE_WIDTH, "screen"), (DESKTOP_WIDTH, "screen"), (PRINT_WIDTH, "print")]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "clinic"
    write_synthetic_dataset(directory, 24, seed=12, shape=(48, 64))
    table = pd.read_csv(directory / "labels.csv").drop(columns="lesion_id")
    table = table.assign(camera=np.resize(CAMERAS, 24), thickness=np.arange(24) / 4, source=np.resize(["a", "b"], 24))
    table.to_csv(directory / "labels.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def output(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("output")
    mdjax.evaluate(MODEL, data, directory, group_by=["camera", "thickness"])
    return directory


def list_clipped_cells(page):
    script = "cells => cells.filter(cell => cell.getBoundingClientRect().right > innerWidth).map(c => c.innerText)"
    return page.locator("td:visible, th:visible").evaluate_all(script)


def test_group_metrics_equal_those_of_evaluating_the_group_alone(data, output, tmp_path, monkeypatch):
    monkeypatch.chdir(data)
    rows = pd.read_csv("labels.csv").query("camera == '=1+1'")
    rows = rows.assign(image="images/" + rows["image"] + ".jpg", mask="masks/" + rows["image"] + "_segmentation.png")
    expected = mdjax.evaluate(MODEL, rows)["evaluation"]
    actual = pd.read_csv(output / "metrics_by_group.csv").query('group == "\'=1+1"').set_index("metric")
    for metric, interval in expected["intervals"].items():
        values = np.array([expected[metric], *(interval or [None, None])], float)
        np.testing.assert_allclose(actual.loc[metric, ["value", "low", "high"]].to_numpy(float), values, atol=1e-5)
    assert set(pd.read_csv(output / "predictions.csv")["group_camera"]) == {"'=1+1", CAMERAS[1], "unknown"}


def test_arrays_in_a_data_frame_score_like_their_files(data, output, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = pd.read_csv(data / "labels.csv", index_col="image")[:4]
    table["image"] = [mdjax.read_image(data / "images" / f"{name}.jpg") for name in table.index]
    table["mask"] = [mdjax.read_mask(data / "masks" / f"{name}_segmentation.png") for name in table.index]
    results, expected = mdjax.evaluate(MODEL, table, group_by="camera"), pd.read_csv(output / "predictions.csv")[:4]
    columns = ["image", "melanoma", "melanoma_probability", "iou"]
    pd.testing.assert_frame_equal(results.predictions[columns], expected[columns], atol=1e-5)
    assert results.metrics_by_group["group"].nunique() == 3 and json.dumps(results) and not list(tmp_path.iterdir())
    for invalid_table, message in [
        (table.assign(diagnosis="spot"), '^DataFrame.csv, row 2: .*"spot"'),
        (table.assign(image="missing.jpg"), 'index drawn_0000: the image "missing.jpg" is not a file'),
        (table.drop(columns="image"), 'needs a column "image"'),
        (table.set_axis(["a"] * 4), "cannot name a file"),
    ]:
        with pytest.raises(mdjax.InputError, match=message):
            mdjax.evaluate(MODEL, invalid_table)


def test_command_refuses_a_misspelled_column_and_removes_stale_groups(command, data, tmp_path):
    arguments = ["evaluate", MODEL, "--data", data, "-o", tmp_path]
    status, text = command(*arguments, "--group-by", "camera", "--group-by", "thicknes")
    assert status == 1 and 'Did you mean "thickness"?' in text and "Checking" not in text
    assert command(*arguments, "--group-by", "camera")[0] == 0 and (tmp_path / "metrics_by_group.csv").exists()
    assert command(*arguments)[0] == 0 and not (tmp_path / "metrics_by_group.csv").exists()


@pytest.mark.parametrize(("width", "media"), LAYOUTS)
def test_report_names_model_and_data_and_shows_every_cell(data, output, open_page, width, media):
    page = open_page(output / "report.html", width, media)
    assert str(MODEL) in page.inner_text("dl") and str(data) in page.inner_text("dl")
    assert get_page_width(page) <= width and not list_clipped_cells(page)
    groups = json.loads((output / "metrics.json").read_text())["groups"]
    low, high = groups["thickness"]["0 to 1.25"]["intervals"]["log_loss"]
    assert f"({low:.3f} to {high:.3f})" in page.inner_text("body") and CAMERAS[1] in page.inner_text("body")


def test_report_colors_meters_like_the_case_page(data, open_page, tmp_path):
    model = mdjax.load(MODEL)
    card = model.card.model_copy(update={"threshold": 1.1, "other_cancers": None})
    mdjax.evaluate(replace(model, card=card), data, tmp_path)
    meters = open_page(tmp_path / "report.html").locator("meter")
    assert set(map(tuple, meters.evaluate_all("all => all.map(m => [m.low, m.high, m.optimum])"))) == {(50, 80, 0)}


@pytest.mark.parametrize(("width", "media"), LAYOUTS)
def test_run_report_shows_the_test_split_first(demo_directory, open_page, width, media):
    page = open_page(demo_directory / "report.html", width, media)
    assert page.locator(".splits thead th").all_inner_texts() == ["", "Test", "Validation"]
    assert get_page_width(page) <= width and not list_clipped_cells(page)
    assert "demo.toml" in page.inner_text("dl") and "drawn-lesions" in page.locator("dd").all_inner_texts()


def test_masks_without_diagnoses_are_scored_by_group(data, output, tmp_path):
    table = pd.read_csv(data / "labels.csv")[["image", "camera"]][:6]
    table["mask"] = [data / "masks" / f"{name}_segmentation.png" for name in table["image"]]
    table["image"] = [data / "images" / f"{name}.jpg" for name in table["image"]]
    actual = mdjax.evaluate(MODEL, table, tmp_path, group_by="camera")["groups"]["camera"]["unknown"]
    assert actual["iou"] == pytest.approx(pd.read_csv(output / "predictions.csv")["iou"][[2, 5]].mean())
    assert "By camera" in (tmp_path / "report.html").read_text()
