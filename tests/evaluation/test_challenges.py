"""Submissions, interpreted as the ISIC scorer does: above 0.5 is positive, and the unique argmax is the diagnosis."""

from io import StringIO

import numpy as np
import pandas as pd
import pytest

import mdjax
from mdjax.config import SEVEN_CLASSES
from mdjax.evaluation.challenges import isic_submission
from tests.support.datasets import REAL_DATA


def create_predictions(threshold, *, diagnoses=False):
    rng = np.random.default_rng(0)
    probabilities = np.sort(np.append(rng.random(200) ** 3, [1e-30, threshold, 1]))
    decisions = np.where(probabilities < threshold, "melanoma_unlikely", "refer")
    table = pd.DataFrame({"image": range(203), "melanoma_probability": probabilities, "decision": decisions})
    classes = rng.dirichlet(np.full(7, 0.3), 203).T
    return table.assign(**{f"class_{name}": x for name, x in zip(SEVEN_CLASSES, classes, strict=True) if diagnoses})


def round_trip_submission(table, challenge, threshold):
    text = isic_submission(table, challenge, threshold=threshold).to_csv(index=False)
    return pd.read_csv(StringIO(text), index_col=0)


@pytest.mark.parametrize("threshold", [0, 0.03, 0.5, 0.9, 1])
@pytest.mark.parametrize("challenge", ["isic2018", "isic2019"])
def test_submission_maps_threshold_to_half_and_preserves_order_and_argmax(challenge, threshold):
    table = create_predictions(threshold, diagnoses=True)
    submission = round_trip_submission(table, challenge, threshold)
    assert list(submission["MEL"] > 0.5) == list(table["decision"] == "refer")
    np.testing.assert_array_equal(np.diff(submission["MEL"])[1:] > 0, np.diff(table["melanoma_probability"])[1:] > 0)
    assert (submission.dtypes == "float64").all() and submission.stack().between(0, 1).all()
    np.testing.assert_array_equal(submission.to_numpy().argmax(1), table.filter(like="class_").to_numpy().argmax(1))
    assert submission.eq(submission.max(axis="columns"), axis="rows").sum(axis="columns").eq(1).all()


@pytest.mark.parametrize("diagnoses", [False, True])
def test_submission_marks_rejected_image_positive_without_nan(diagnoses):
    table = create_predictions(0.2, diagnoses=diagnoses)[:3]
    table.loc[:1, "decision"] = "cannot_assess"
    table.loc[0, table.filter(regex="probability|class_").columns] = np.nan
    submission = round_trip_submission(table, "isic2019", 0.2)
    assert list(submission["MEL"] > 0.5) == [True, True, False] and submission.notna().all(axis=None)
    assert round_trip_submission(table, "isic2020", 0.2)["target"].tolist() == pytest.approx(
        [1, *table["melanoma_probability"][1:]]
    )


def test_submission_of_binary_model_predicts_mel_or_nv():
    table = create_predictions(0.2)
    diagnoses = round_trip_submission(table, "isic2018", 0.2).idxmax(axis="columns")
    assert list(diagnoses) == list(np.where(table["decision"] == "refer", "MEL", "NV"))
    with pytest.raises(mdjax.InputError, match="isic2018, isic2019, isic2020"):
        isic_submission(table, "isic2017", threshold=0.2)


@pytest.mark.parametrize(
    ("challenge", "expected"),
    [("isic2018", ["NV", "MEL", "AKIEC", "AKIEC", "NV"]), ("isic2019", ["NV", "MEL", "SCC", "AK", "NV"])],
)
def test_submission_maps_custom_classes_to_challenge_columns(challenge, expected):
    classes = ["benign", "MEL", "SCC", "AK", "WART"]
    table = pd.DataFrame(0.1 + 0.5 * np.eye(5), columns=[f"class_{name}" for name in classes])
    table = table.assign(image=classes, melanoma_probability=table["class_MEL"], decision="refer")
    assert list(round_trip_submission(table, challenge, 0.15).idxmax(axis="columns")) == expected


@pytest.mark.real_data
@pytest.mark.parametrize("challenge", ["isic2018", "isic2019", "isic2020"])
def test_submission_columns_match_ground_truth(challenge):
    ground_truth_columns = pd.read_csv(
        next((REAL_DATA / "labels" / challenge).glob("*GroundTruth.csv")), nrows=0
    ).columns
    expected = ground_truth_columns[[0, -1]] if challenge == "isic2020" else ground_truth_columns
    assert list(isic_submission(create_predictions(0.2), challenge, threshold=0.2)) == list(expected)
