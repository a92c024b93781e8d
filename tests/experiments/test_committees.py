"""Tables 4 to 7, Figures 4 and 5, and section 4.8."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import mdjax
from mdjax.experiments.catalog import find_experiment
from mdjax.experiments.experiment_config import read_experiment_config
from mdjax.experiments.fold_jobs import FoldResult
from mdjax.runs import fusion
from tests.support.experiment_design import CONFIG, TEST_IMAGE_COUNT, read_datasets


def test_tables_match_predictions_and_include_paper_values(tables, predictions):
    def approx_mean_and_std(metric, *columns):
        values = [metric(fold["melanoma"], fold[name]) for _, fold in predictions.groupby("fold") for name in columns]
        return pytest.approx([np.mean(values), np.std(values, ddof=1)])

    def compute_miss_rate(melanoma, scores):
        return np.mean(scores[melanoma] < 0)

    get_whole_view_classifier = tables["table4"].set_index("classifier").loc["whole"]
    assert list(get_whole_view_classifier[["auc", "auc_sd"]]) == approx_mean_and_std(roc_auc_score, "whole view")
    assert list(get_whole_view_classifier[["false_negative_rate", "false_negative_rate_sd"]]) == approx_mean_and_std(
        compute_miss_rate, "whole view"
    )
    assert list(get_whole_view_classifier[["paper_auc", "paper_auc_sd"]]) == [0.9335, 0.0099]
    for table, name in [("table6", "softmax, bias 10"), ("table7", "all except veil")]:
        row = tables[table].set_index("committee").loc[name]
        assert list(row[["auc", "auc_sd"]]) == approx_mean_and_std(roc_auc_score, f"{name}, seed 1", f"{name}, seed 2")
    gain = tables["gains"].set_index(["of", "over"]).loc["feature layer", "whole view"]
    assert gain["auc_gain"] == pytest.approx(tables["table5"]["auc"].iloc[1] - get_whole_view_classifier["auc"])
    assert gain["low"] < gain["auc_gain"] < gain["high"]


def test_results_page_lists_differences_from_paper(predictions, root):
    page = (root / "committees" / "results.md").read_text(encoding="utf-8")
    for text in (
        f"drawn gives {len(predictions)} images of {len(predictions) // 2} lesions",
        f"The {TEST_IMAGE_COUNT} images of the test part are unused",
        "| classifiers | frozen_stages | all | 0 |",
        "| border | 0 |  | 0.8297 ± 0.0209 |",
    ):
        assert text in page
    assert "partial" not in page and "| classifiers | dropout" not in page


def test_classifiers_learn_injected_color_cast(tables):
    assert tables["table4"]["auc"].iloc[0] > 0.8
    assert tables["table5"]["auc"].min() > 0.7


def test_bias_raises_scores_and_seeds_differ(predictions):
    means = [predictions.filter(like=f"{name}, seed").mean(axis=None) for name in ("softmax", "bias 100")]
    assert means[0] + 0.3 < means[1]
    assert not np.allclose(predictions["softmax, seed 1"], predictions["softmax, seed 2"])


def test_figure_5_shows_first_image_by_name_per_outcome(predictions, root):
    def compute_mean_sensitivity(threshold):
        melanomas = predictions[predictions["melanoma"]]
        return (
            (melanomas.filter(like="feature layer, seed") >= threshold)
            .groupby(melanomas["fold"])
            .mean()
            .mean(axis=None)
        )

    scores = predictions.filter(like="feature layer, seed").to_numpy().ravel()
    is_referred = predictions["feature layer, seed 1"] >= max(
        score for score in scores if compute_mean_sensitivity(score) > 0.8999
    )
    outcomes = (is_referred == predictions["melanoma"]).map({True: "true ", False: "false "}) + is_referred.map(
        {True: "positive", False: "negative"}
    )
    figure_rows = pd.read_csv(root / "committees" / "figure5.csv").set_index("outcome")
    assert dict(figure_rows["image"]) == dict(predictions["image"].groupby(outcomes).min())
    assert list(figure_rows["veil percentile"]) == list(
        predictions.set_index("image").loc[figure_rows["image"], "veil percentile"]
    )
    assert all(mdjax.read_image(root / "committees" / f"figure{n}.png").shape[1] > 1000 for n in (4, 5))


@pytest.mark.slow
def test_excluded_view_does_not_affect_committee(run_experiment, predictions, tmp_path):
    other_veil = [CONFIG["classifiers"][0], CONFIG["classifiers"][1] | {"learning_rate": 1e-3}]
    run_experiment("committees", tmp_path, config=CONFIG | {"classifiers": other_veil}, folds=[1])
    before, after = predictions.query("fold == 1"), pd.read_csv(tmp_path / "predictions.csv")
    assert np.allclose(before["all except veil, seed 1"], after["all except veil, seed 1"])
    assert not np.allclose(before["all except whole, seed 1"], after["all except whole, seed 1"])


@pytest.mark.slow
def test_weaker_backbone_accepts_override_and_selects_fitting_split(run_experiment, predictions, tmp_path, monkeypatch):
    with pytest.raises(mdjax.InputError, match=r'densenet169 is skipped. Cannot fetch "timm/densenet169'):
        run_experiment("Section 4.8", tmp_path / "out")
    # Five folds of validation lesions and the final fit make six committees, which are compiled already.
    config = CONFIG | {"splits": {"validation": 0.7}, "committee": CONFIG["committee"] | {"fit_on": "best"}}
    validation_scores = iter([{"train": 0, "validation": 1}] * 2 + [{"train": 1, "validation": 0}] * 2)
    monkeypatch.setattr(fusion, "_score_splits", lambda *_: next(validation_scores))
    run_experiment("weaker-backbone", tmp_path / "out", config=config, backbones="xception=random", folds=[1])
    page = (tmp_path / "out" / "results.md").read_text(encoding="utf-8")
    assert "| backbone | xception | densenet169 |" in page
    assert "softmax committees were fitted on the validation part" in page
    assert "layer committees were fitted on the train part" in page


@pytest.mark.slow
def test_missing_veil_labels_omit_veil_classifier_with_note(root, predictions):
    spec, datasets, experiment = read_experiment_config(CONFIG), read_datasets(root), find_experiment("committees")
    datasets = datasets._replace(examples=datasets.examples.assign(veil=pd.NA))
    assert [classifier.name for classifier in experiment.plan_jobs(spec, datasets)[0].classifiers] == ["whole"]
    findings = experiment.compute_findings(spec, datasets, [FoldResult("committees", 1, predictions, "", 0)])
    assert list(findings.tables[0].to_dataframe().query("runs > 0")["classifier"]) == ["whole"]
    assert any("no veil labels" in note for note in findings.notes)
