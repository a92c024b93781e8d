"""Metrics by the values of a column."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from mdjax.evaluation.groups import MAX_GROUP_COUNT, assign_column_groups, create_group_table, summarize_groups
from mdjax.evaluation.subgroups import describe_auc_at_chance, summarize_cohort


def count_groups(values, name="column"):
    counts = assign_column_groups(pd.Series(list(map(str, values)), name=name)).value_counts(sort=False)
    return list(counts[counts > 0].items())


def test_measurements_become_quartiles_beside_text_and_blanks():
    values = [*(f"{index / 10}".replace(".", ",") for index in range(1, 41)), "in situ", ""]
    quartiles = [(name, 10) for name in ("0.1 to 1", "1.1 to 2", "2.1 to 3", "3.1 to 4")]
    assert count_groups(values) == [*quartiles, ("in situ", 1), ("unknown", 1)]
    assert count_groups([0] * 90 + list(range(1, 31))) == [("0", 90), ("1 to 30", 30)]


def test_numeric_ids_are_not_binned_and_ages_become_bands():
    assert count_groups(range(30), "camera_id") == [(str(index), 1) for index in range(30)]
    assert count_groups([80, 29.5, 30, ""], "Age") == [
        (name, 1) for name in ("under 30", "30 to 44", "75 and over", "unknown")
    ]


def test_smallest_of_many_groups_are_pooled():
    counts = dict(count_groups([*(f"v{index}" for index in range(5000)), "z", "z", ""]))
    assert len(counts) == MAX_GROUP_COUNT + 1 and sum(counts.values()) == 5003
    assert (counts["z"], counts["(4,952 other values)"], counts["unknown"]) == (2, 4952, 1)


def test_group_table_matches_scikit_learn_and_allows_a_single_class():
    rng = np.random.default_rng(0)
    melanoma, groups = np.arange(201) % 4 == 0, pd.Series(["a"] * 100 + ["b"] * 100 + ["single"], name="camera")
    groups[~melanoma & (np.arange(201) < 20)] = "benign"
    probability = rng.beta(2 + melanoma, 3 - melanoma)
    labels, predicted = rng.choice(["NV", "MEL", "BCC"], (2, 201))
    table = pd.DataFrame({"melanoma": melanoma, "melanoma_probability": probability, "lesion": np.arange(201)}).assign(
        decision=np.where(probability > 0.4, "refer", "melanoma_unlikely"), flags="", iou=np.nan, other_cancer=False
    )
    table = table.assign(true_class=labels, diagnosis=predicted)
    actual = create_group_table({"camera": summarize_groups(table, assign_column_groups(groups))})
    actual = actual.set_index(["group", "metric"])
    for group in ("a", "b"):
        rows = table[groups == group]
        expected = {
            "auc": metrics.roc_auc_score(rows["melanoma"], rows["melanoma_probability"]),
            "brier_score": metrics.brier_score_loss(rows["melanoma"], rows["melanoma_probability"]),
            "positive_predictive_value": metrics.precision_score(rows["melanoma"], rows["decision"] == "refer"),
            "diagnosis_accuracy": metrics.accuracy_score(rows["true_class"], rows["diagnosis"]),
            "diagnosis_balanced_accuracy": metrics.balanced_accuracy_score(rows["true_class"], rows["diagnosis"]),
        }
        for metric, value in expected.items():
            row = actual.loc[group, metric]
            assert row["value"] == pytest.approx(value) and row["low"] < value < row["high"]
            assert row["images"] == len(rows)
    assert actual.loc["benign"].loc[["auc", "sensitivity"], ["value", "low", "high"]].isna().all(axis=None)
    assert actual.loc["benign", "specificity"]["value"] == np.mean(probability[groups == "benign"] <= 0.4)
    assert np.ptp(actual.loc["single", "sensitivity"][["low", "high"]].to_numpy()) == pytest.approx(0.975)


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [
        ([0.9, 0.8, 0.35, 0.1, 0.2, 0.3, 0.4, 0.85], "is 0.800, but its 95% interval"),
        ([0.5] * 8, "is 0.500, which is no better than chance"),
    ],
)
def test_auc_whose_interval_includes_chance_is_not_called_chance(probabilities, expected):
    table = pd.DataFrame({"melanoma_probability": probabilities, "melanoma": np.arange(8) < 3, "lesion": range(8)})
    summary = summarize_cohort(table.assign(decision="refer", flags="", iou=np.nan, other_cancer=False))
    assert summary["is_at_chance"] and expected in describe_auc_at_chance("validation", summary)
