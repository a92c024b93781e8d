"""`mdjax cross-validate`, with tiny networks."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics import recall_score, roc_auc_score

import mdjax
from mdjax.commands import cross_validate as cross_validate_module
from mdjax.data.store import Store
from mdjax.data.synthetic import write_synthetic_dataset
from tests.support.browser import PHONE_WIDTH, get_page_width
from tests.support.training import TINY_CONFIG_TOML, copy_dataset_with_edit

pytestmark = pytest.mark.slow

SOURCE_MODEL = Path(__file__).parents[1] / "models" / "format-2"


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Three clinics of 16 images with masks. The first patient visited two of them."""
    directory = tmp_path_factory.mktemp("data") / "clinics"
    write_synthetic_dataset(directory, 48, seed=11, shape=(48, 64))
    table = pd.read_csv(directory / "labels.csv")
    table = table.assign(lesion_id="clinic_" + table["lesion_id"], patient_id=np.arange(48) + 100)
    table.loc[[2, 17], "patient_id"] = 1
    table.assign(hospital=np.repeat(["<east>", "north", "south"], 16)).to_csv(directory / "labels.csv", index=False)
    return directory


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    (path := tmp_path_factory.mktemp("config") / "tiny.toml").write_text(TINY_CONFIG_TOML)
    return path


@pytest.fixture(scope="module")
def output(config, data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("output")
    mdjax.cross_validate(config, data, directory, folds=3)
    return directory


def test_pooled_metrics_match_scikit_learn_on_each_folds_own_decisions(output):
    table, metrics = pd.read_csv(output / "predictions.csv"), json.loads((output / "metrics.json").read_text())
    assert len(table) == table["image"].nunique() == 48 and table["threshold"].nunique() == 3
    assessed = table[table["decision"] != "cannot_assess"]
    assert list(assessed["decision"] == "refer") == list(assessed["melanoma_probability"] >= assessed["threshold"])
    summaries = [(metrics["pooled"], table)]
    summaries += [(metrics["groups"]["fold"][str(fold)], rows) for fold, rows in table.groupby("fold")]
    summaries += [(metrics["groups"]["source"][source], rows) for source, rows in table.groupby("source")]
    for summary, rows in summaries:
        assert summary["auc"] == pytest.approx(roc_auc_score(rows["melanoma"], rows["melanoma_probability"]))
        is_referred = rows["decision"] != "melanoma_unlikely"
        assert summary["sensitivity"] == pytest.approx(recall_score(rows["melanoma"], is_referred))
    fold_aucs = [roc_auc_score(rows["melanoma"], rows["melanoma_probability"]) for _, rows in table.groupby("fold")]
    assert metrics["pooled"]["mean_fold_auc"] == pytest.approx(np.mean(fold_aucs))
    splits = pd.read_csv(output / "fold_splits.csv", index_col="image")
    assert list((splits == "test").idxmax(axis=1)) == [f"fold{fold}" for fold in table["fold"]]


def test_fold_equals_train_with_that_folds_splits(config, data, output, tmp_path):
    pd.read_csv(output / "fold_splits.csv").rename(columns={"fold2": "split"}).to_csv(tmp_path / "s.csv", index=False)
    model = mdjax.train(config, data, splits=tmp_path / "s.csv")
    actual = pd.read_csv(output / "predictions.csv").query("fold == 2")
    expected = mdjax.evaluate(model, data).predictions
    assert list(actual["image"]) == list(expected["image"]) and list(actual["decision"]) == list(expected["decision"])
    np.testing.assert_allclose(actual["melanoma_probability"], expected["melanoma_probability"], atol=1e-5)
    np.testing.assert_allclose(actual["threshold"], model.card.threshold)


def test_folds_share_views_and_frozen_features_and_resume(config, data, output, tmp_path, monkeypatch, command):
    kinds, write_entry = [], Store._write_entry
    monkeypatch.setattr(Store, "_write_entry", lambda *args: kinds.append(args[1]) or write_entry(*args))
    monkeypatch.delattr("mdjax.runs.model_fitting.fit_patch_gaussians")
    partial = mdjax.cross_validate(config, data, tmp_path, folds=3, only_folds=[1, 3])
    assert partial["missing_folds"] == [2] and set(partial.predictions["fold"]) == {1, 3}
    assert "These results are partial" in (tmp_path / "report.html").read_text()
    status, text = command("cross-validate", config, "--data", data, "--folds", 3, "-o", tmp_path)
    assert status == 0 and "Missing folds: 2. Found the others" in text and "Out of fold, on 48 images" in text
    assert sorted(kinds) == ["views", "whole features", *["whole outputs"] * 3]
    assert (tmp_path / "predictions.csv").read_text() == (output / "predictions.csv").read_text()


def test_copied_fold_results_need_no_training_and_must_match(config, data, output, tmp_path, monkeypatch):
    shutil.copytree(output / "folds", tmp_path / "out" / "folds")
    monkeypatch.delattr(cross_validate_module, "fit_model")
    table = pd.read_csv(data / "labels.csv")
    table = table.assign(image=[data / "images" / f"{name}.jpg" for name in table["image"]])
    table = table.assign(mask=sorted((data / "masks").iterdir()))
    results = mdjax.cross_validate(config, table, tmp_path / "out", folds=3)
    assert results["pooled"] == json.loads((output / "metrics.json").read_text())["pooled"]
    for changed_table, options, message in [
        (table, {"folds": 4}, "folds = "),
        (table[1:], {"folds": 3}, "other main data"),
        (table, {"folds": 3, "only_folds": [4]}, "no fold 4"),
        (table, {"folds": 1}, "at least 2"),
        (table, {"group_by": "hosptal"}, 'Did you mean "hospital"'),
    ]:
        with pytest.raises(mdjax.InputError, match=message):
            mdjax.cross_validate(config, changed_table, tmp_path / "out", **options)


def test_nothing_of_the_held_out_clinic_changes_what_its_fold_fits(data, tmp_path):
    def swap_labels(table):
        swapped = table["diagnosis"].map({"melanoma": "nevus", "nevus": "melanoma"})
        return table.assign(diagnosis=swapped.where(table.index.isin([*range(16), 17]), table["diagnosis"]))

    changed_data = copy_dataset_with_edit(data, tmp_path / "changed", swap_labels)
    for index in [*range(8), 17]:
        for path in changed_data.glob(f"*/drawn_{index:04}*"):
            Image.fromarray(np.roll(Image.open(path), 9, axis=1)).save(path)
    original, changed = (
        mdjax.cross_validate(None, directory, start=SOURCE_MODEL, group_by="hospital", only_folds=[1]).predictions
        for directory in (data, changed_data)
    )
    assert set(original["group_hospital"]) == {"<east>"} and (original["melanoma"] != changed["melanoma"]).all()
    fitted_columns = ["melanoma_probability", "decision", "flags", "iou", "threshold", "crop_percentile"]
    pd.testing.assert_frame_equal(original[fitted_columns][8:], changed[fitted_columns][8:], check_exact=True)
    assert (original["melanoma_probability"][:8] != changed["melanoma_probability"][:8]).any()


def test_report_shows_each_fold_on_a_phone(output, open_page):
    page = open_page(output / "report.html", PHONE_WIDTH)
    text = page.inner_text("body")
    assert get_page_width(page) <= PHONE_WIDTH and "<east>" in text and "tiny.toml" in text
    assert page.locator("td[data-label=Threshold]:visible").count() == 3 and "The weakest guarantee" in text
