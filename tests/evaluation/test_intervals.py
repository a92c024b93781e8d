"""Intervals, paired comparisons and misses by group, on simulated tables of predictions."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

import mdjax
from mdjax.commands.baseline_predictions import read_predictions
from mdjax.evaluation.bootstrap import bootstrap_metrics, compute_percentile_interval, compute_proportion_interval
from mdjax.evaluation.comparison import compare_predictions
from mdjax.evaluation.metrics import create_mean_statistic
from mdjax.evaluation.subgroups import count_misses_by_group
from mdjax.evaluation.summary import (
    compute_balanced_accuracy_interval,
    compute_metrics,
    create_table_statistic,
    summarize_predictions,
)
from mdjax.system.files import write_csv


def assign_scores(table, scores, threshold=-1.0):
    decision = np.where(scores >= threshold, "refer", "melanoma_unlikely")
    return table.assign(melanoma_probability=special.expit(scores), decision=decision)


def create_predictions(count, seed=0, threshold=-1.0):
    """Returns a table with one image per lesion, 30% of them melanomas."""
    rng, names = np.random.default_rng(seed), [f"image{index:04}" for index in range(count)]
    melanoma = np.arange(count) % 10 < 3
    table = pd.DataFrame({"image": names, "lesion": names, "melanoma": melanoma, "iou": rng.random(count), "flags": ""})
    return assign_scores(table, rng.normal(1.5 * melanoma - 1.5), threshold)


def get_width(interval):
    return interval[1] - interval[0]


def compute_sklearn_metrics(table):
    melanoma, is_referred = table["melanoma"], table["decision"] != "melanoma_unlikely"
    precision, recall, _, _ = metrics.precision_recall_fscore_support(
        melanoma, is_referred, labels=[False, True], average=None, zero_division=np.nan
    )
    scored = table.dropna(subset="melanoma_probability")
    labels, probabilities = scored["melanoma"], scored["melanoma_probability"]
    fractions, bin_means = calibration_curve(labels, probabilities, n_bins=10, strategy="uniform", pos_label=True)
    bin_sizes = pd.cut(probabilities, np.linspace(0, 1, 11), include_lowest=True).value_counts(sort=False)
    ious = table["iou"].dropna()
    auc = partial_auc = rate = np.nan
    if melanoma.any():
        scores = table["melanoma_probability"].fillna(1)
        false_rates, true_rates, _ = metrics.roc_curve(melanoma, scores, drop_intermediate=False)
        auc, rate = metrics.roc_auc_score(melanoma, scores), false_rates[true_rates >= 0.9][0]
        index = np.argmax(true_rates >= 0.8)
        start = np.interp(0.8, true_rates[index - 1 : index + 1], false_rates[index - 1 : index + 1])
        partial_auc = np.trapezoid([0.8, *true_rates[index:]], [start, *false_rates[index:]])
    return {
        "auc": auc,
        "auc_above_80_percent_sensitivity": partial_auc,
        "false_positive_rate_at_10_percent_misses": rate,
        "sensitivity": recall[1],
        "specificity": recall[0],
        "balanced_accuracy": recall.mean(),
        "positive_predictive_value": precision[1],
        "negative_predictive_value": precision[0],
        "brier_score": metrics.brier_score_loss(labels, probabilities, labels=[False, True], pos_label=True),
        "log_loss": metrics.log_loss(labels, probabilities, labels=[False, True]),
        "expected_calibration_error": np.average(np.abs(fractions - bin_means), weights=bin_sizes[bin_sizes > 0]),
        "iou": ious.mean(),
        "dice": (2 * ious / (1 + ious)).mean(),
        "thresholded_jaccard": (ious * (ious >= 0.65)).mean(),
        "empty_mask_rate": (table["flags"] == "empty_mask").mean(),
    }


def test_weighted_metrics_match_sklearn_on_repeated_rows():
    rng, table = np.random.default_rng(0), create_predictions(120)
    table["melanoma_probability"] = table["melanoma_probability"].round(1)  # Ties, zeros and the edges of bins.
    table.loc[::7, "iou"] = np.nan
    table.loc[[0, 5], ["melanoma_probability", "decision"]] = np.nan, "cannot_assess"
    table.loc[[1, 6], ["flags", "decision"]] = "empty_mask", "cannot_assess"
    weights = rng.integers(0, 4, (8, len(table)))
    weights[-1] *= ~table["melanoma"].to_numpy()
    actual = create_table_statistic(table)(1.0 * weights)
    for index, repeats in enumerate(weights):
        repeated = table.loc[table.index.repeat(repeats)].reset_index(drop=True)
        expected = compute_sklearn_metrics(repeated)
        assert {name: values[index] for name, values in actual.items()} == pytest.approx(expected, nan_ok=True)
        estimates = {name: value for name, value in compute_metrics(repeated).items() if name != "missed"}
        assert estimates == pytest.approx({name: None if np.isnan(x) else x for name, x in expected.items()})


def test_intervals_match_delong_for_auc_and_wilson_for_proportion():
    table = create_predictions(1500)
    scores = table["melanoma_probability"].to_numpy()
    wins = scores[table["melanoma"], None] > scores[~table["melanoma"]]
    error = np.sqrt(sum(wins.mean(axis).var() / wins.shape[1 - axis] for axis in (0, 1)))
    summary = summarize_predictions(table)
    assert summary["intervals"]["auc"] == pytest.approx(wins.mean() + 1.96 * error * np.array([-1, 1]), abs=0.004)
    wilson = stats.binomtest(450 - summary["missed"], 450).proportion_ci(method="wilson")
    assert summary["intervals"]["sensitivity"] == pytest.approx(list(wilson), abs=0.008)


def test_intervals_are_invariant_to_duplicate_images_and_row_order():
    table = create_predictions(200)
    copies, expected = pd.concat([table] * 4).sample(frac=1, random_state=0), summarize_predictions(table)["intervals"]
    for name, interval in summarize_predictions(copies)["intervals"].items():
        assert interval == pytest.approx(expected[name])
    assert get_width(summarize_predictions(copies.assign(lesion=range(800)))["intervals"]["auc"]) < 0.6 * get_width(
        expected["auc"]
    )
    assert summarize_predictions(table, seed=1)["intervals"]["auc"] != expected["auc"]


@pytest.mark.parametrize(("lesions", "miss_rate"), [(30, 0.03), (150, 0.2)])
def test_miss_rate_interval_has_coverage_with_correlated_images(lesions, miss_rate):
    rng, covered = np.random.default_rng(0), []
    for seed in range(200):
        ids = np.repeat(np.arange(lesions), rng.integers(1, 5, lesions))
        missed = 1.0 * (
            0.96 * rng.normal(size=lesions)[ids] + 0.28 * rng.normal(size=len(ids)) < special.ndtri(miss_rate)
        )
        low, high = compute_proportion_interval(
            bootstrap_metrics(create_mean_statistic({"rate": missed}), ids, seed=seed, replicate_count=300)["rate"],
            missed,
            ids,
        )
        covered.append(low <= miss_rate <= high)
    assert np.mean(covered) >= 0.91


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lesion_counts", "recalls", "max_width"),
    [
        ([100, 100, 1, 1, 1, 1, 1], [0.95, 0.9, 0.6, 0.6, 0.6, 0.6, 0.6], 0.9),
        ([1, 1], [0.3, 0.3], 1),
        ([200, 3, 3], [0.9, 0.85, 0.85], 0.7),
        ([60, 60, 60], [0.7, 0.6, 0.8], 0.16),
    ],
)
def test_mean_recall_interval_has_its_stated_coverage(lesion_counts, recalls, max_width):
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(len(recalls)), lesion_counts)
    predictions = np.where(rng.random((200, len(labels))) < np.array(recalls)[labels], labels, -1)
    low, high = np.transpose(
        [compute_balanced_accuracy_interval(labels, row, np.arange(len(labels)), seed=0) for row in predictions]
    )
    assert np.mean((low <= np.mean(recalls)) & (np.mean(recalls) <= high)) >= 0.93
    assert np.mean(high - low) < max_width


def test_intervals_have_nonzero_width_without_misses():
    table = create_predictions(100)
    perfect = assign_scores(table, np.where(table["melanoma"], 3.0, -3.0))
    intervals = summarize_predictions(pd.concat([perfect] * 2))["intervals"]
    assert intervals["sensitivity"] == pytest.approx(list(stats.binomtest(30, 30).proportion_ci()))
    assert intervals["empty_mask_rate"] == pytest.approx(list(stats.binomtest(0, 100).proportion_ci()))
    assert intervals["balanced_accuracy"][0] < 0.95 and intervals["balanced_accuracy"][1] == 1
    assert intervals["auc"] is None


def test_summary_handles_single_class_and_single_image():
    benign = summarize_predictions(create_predictions(50).query("not melanoma"))
    assert benign["auc"] is benign["sensitivity"] is benign["intervals"]["sensitivity"] is None
    assert benign["intervals"]["specificity"][0] < benign["specificity"]
    assert get_width(summarize_predictions(create_predictions(1))["intervals"]["sensitivity"]) == pytest.approx(0.975)
    assert compute_percentile_interval(np.full(5, np.nan)) is None


def test_paired_comparison_detects_difference_despite_overlapping_intervals():
    better = create_predictions(600)
    noise = np.random.default_rng(1).normal(0, 0.5, 600)
    worse = assign_scores(better, special.logit(better["melanoma_probability"]) + noise)
    actual = compare_predictions(better, worse.sample(frac=1, random_state=0))
    auc = actual["figures"]["auc"]
    assert auc["difference"] == pytest.approx(compute_metrics(better)["auc"] - compute_metrics(worse)["auc"])
    assert 0 < auc["interval"][0] < auc["difference"] < auc["interval"][1]
    assert summarize_predictions(better)["intervals"]["auc"][0] < summarize_predictions(worse)["intervals"]["auc"][1]

    better_misses, worse_misses = (table.query("melanoma")["decision"] != "refer" for table in (better, worse))
    discordant_counts = (better_misses & ~worse_misses).sum(), (worse_misses & ~better_misses).sum()
    assert tuple(actual["misses"].values()) == pytest.approx(
        (*discordant_counts, stats.binomtest(discordant_counts[0], sum(discordant_counts)).pvalue)
    )
    assert compare_predictions(better, better)["misses"]["p_value"] == 1


def test_comparison_uses_common_images_of_requested_split():
    table = create_predictions(100)
    run = table.assign(split=np.where(table.index < 40, "validation", "test"))
    assert compare_predictions(table[:90], run)["images"] == 50
    assert compare_predictions(run, run, part="validation")["images"] == 40
    unlabeled = table[["image", "melanoma_probability", "decision"]]
    assert "iou" not in compare_predictions(table, unlabeled)["figures"]
    assert "auc" not in compare_predictions(table[["image", "lesion", "iou"]], table)["figures"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda table: table.assign(melanoma=~table["melanoma"]), 'different "melanoma" labels'),
        (lambda table: table.assign(image=table["image"] + "x"), "no held-out image in common"),
        (lambda table: pd.concat([table, table[:1]]), '"image0000" has two rows'),
        (lambda table: table.drop(columns="decision"), "must have the columns"),
    ],
)
def test_comparison_rejects_incompatible_tables(change, message):
    with pytest.raises(mdjax.InputError, match=message):
        compare_predictions(create_predictions(20), change(create_predictions(20)))


def test_read_predictions_accepts_spreadsheet_export(tmp_path):
    table = create_predictions(4).assign(image=["=1", "007", "NA", "b"]).drop(columns="lesion")
    table.loc[3, "melanoma_probability"] = np.nan
    write_csv(tmp_path / "mdjax.csv", table)
    saved = table.assign(melanoma=table["melanoma"].astype(str).str.upper())
    saved.to_csv(tmp_path / "saved.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    for name in ("mdjax.csv", "saved.csv"):
        pd.testing.assert_frame_equal(read_predictions(tmp_path / name), table, check_like=True)
    write_csv(tmp_path / "bad.csv", table.assign(melanoma_probability=[0.1, 35, 0.1, 0.1]))
    with pytest.raises(mdjax.InputError, match=r'row 3: "35\.0" is not a valid value for melanoma_probability'):
        read_predictions(tmp_path / "bad.csv")


def test_misses_by_group_match_worked_example():
    table = pd.DataFrame(
        {
            "lesion": list("aabcde"),
            "melanoma": [True, True, True, True, False, False],
            "decision": ["melanoma_unlikely"] * 2 + ["cannot_assess", "refer", "refer", "melanoma_unlikely"],
            "sex": ["male", "male", "male", "", "female", "female"],
            "age": [29.9, 30, 75, np.nan, 0, 59],
            "site": "",
            "skin_type": ["II", "II", "unknown", "", "VI", "VI"],
        }
    )
    actual = count_misses_by_group(table)
    assert list(actual) == ["sex", "age", "skin_type"]
    assert list(actual["age"]) == ["under 30", "30 to 44", "45 to 59", "75 and over", "unknown"]
    assert {group: row["melanomas"] for group, row in actual["skin_type"].items()} == {"II": 2, "VI": 0, "unknown": 2}
    male, female = actual["sex"]["male"], actual["sex"]["female"]
    assert (male["melanoma_lesions"], male["melanomas"], male["missed"], male["miss_rate"]) == (2, 3, 2, 2 / 3)
    assert (female["miss_rate"], female["others"], female["others_referred"]) == (None, 2, 1)
    assert actual["sex"]["unknown"]["interval"] == pytest.approx([0, 0.975])
