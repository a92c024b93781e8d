"""Tables 1 to 3, and the leak."""

import json

import numpy as np
import pandas as pd
import pytest

import mdjax
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.experiments import segmenters
from mdjax.experiments.experiment_config import read_experiment_config
from tests.support.experiment_design import CONFIG, IMAGE_COUNT, TEST_IMAGE_COUNT, get_lesion_ids, read_datasets

pytestmark = pytest.mark.slow


def test_backbones_skips_missing_weights_and_reuses_store(run_experiment, tables, tmp_path, capsys):
    results = run_experiment("table2", tmp_path)
    assert "Computing views" not in (stderr := capsys.readouterr().err)
    assert (
        'densenet169 is skipped. Cannot fetch "timm/densenet169' in stderr
        and "xception is skipped. No weights" in stderr
    )
    assert list(results["table2"]["runs"]) == list(results["table3"]["runs"]) == [2, 0]
    assert list(results["table2"]["paper_auc"]) == [0.927, 0.924]
    assert results["table3"]["auc"].iloc[0] == tables["table4"]["auc"].iloc[0]
    first, second = (
        rows
        for _, rows in pd.read_csv(tmp_path / "predictions.csv").query("piece == 'round1-densenet201'").groupby("fold")
    )
    assert list(first["image"]) == list(second["image"])
    assert not np.allclose(first["log_odds"], second["log_odds"])


def test_leak_counts_scored_melanomas_with_image_in_training(run_experiment, root, tmp_path):
    tables = run_experiment("leak", tmp_path)
    leaked_fractions = []
    for fold in read_datasets(root).create_folds(read_experiment_config(CONFIG).config, 2, "image"):
        lesions = get_lesion_ids(fold["image"])
        scored = lesions[(fold["split"] == "scored") & fold["melanoma"]]
        leaked_fractions.append(scored.isin(lesions[fold["split"] == "train"]).mean())
    assert np.mean(leaked_fractions) > 0.1
    leak = tables["leak"].set_index(["network", "split_by"])
    assert list(leak["share_of_melanomas_leaked"]) == pytest.approx([0, np.mean(leaked_fractions)] * 2)
    assert list(tables["gains"]["auc_gain"]) == pytest.approx(
        list(leak["auc"].xs("image", level=1) - leak["auc"].xs("lesion", level=1))
    )
    settings = json.loads((tmp_path / "folds" / "tuned-by-image-fold1.json").read_text())["identity"]["settings"]
    assert [settings[f"{name} classifier"]["frozen_stages"] for name in ("frozen", "tuned")] == ["all", 0]


def test_table_1_scores_both_networks_at_both_sizes_on_held_out_lesions(
    run_experiment, predictions, tmp_path, monkeypatch, capsys
):
    other = tmp_path / "a|b"
    write_synthetic_dataset(other, 4, seed=1, shape=(40, 56))
    for file in list(other.glob("*/*")):
        file.rename(file.with_name(file.name.replace("drawn", "other")))
    (other / "labels.csv").unlink()
    # Fixed masks: empty without attention, and the whole image with it.
    monkeypatch.setattr(
        segmenters.Preprocessor,
        "_compute_masks",
        lambda self, samples: [
            np.full(image.size[::-1], self.pipeline.create_segmenter().attention) for image, _ in samples
        ],
    )
    table = run_experiment("table1", tmp_path / "out", test_data=other)["table1"]

    assert capsys.readouterr().err.count("Training segmenter") == 3  # The fourth is already in the store.
    assert list(table["network"]) == ["U-Net", "U-Net", "U-Net+ECA", "U-Net+ECA"] * 2
    assert list(table["training_images"]) == [12] * 4 + [IMAGE_COUNT - TEST_IMAGE_COUNT - len(predictions)] * 4
    assert list(table["images"]) == [len(predictions), 4] * 4
    assert list(table["empty_rate"]) == [1, 1, 0, 0] * 2
    areas = [mdjax.read_mask(path).mean() for path in other.glob("masks/*")]
    assert list(table["iou"][[1, 3]]) == pytest.approx([0, np.mean(areas)], abs=1e-5)
    np.testing.assert_equal(list(table["paper_iou"]), [0.853, 0.589, 0.851, 0.6, np.nan, np.nan, 0.812, 0.822])
    assert "| a\\|b |" in (tmp_path / "out" / "results.md").read_text(encoding="utf-8")
