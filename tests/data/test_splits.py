"""Sampled splits, split files and cross-validation folds."""

import numpy as np
import pandas as pd
import pytest

from mdjax.data.overlap import compute_dataset_fingerprints, match_fingerprints, match_lesions
from mdjax.data.splits import assign_group_folds, assign_splits, write_splits
from mdjax.errors import InputError
from tests.support.datasets import create_example_table, write_text_file


def split_examples(examples, seed=0, test=0.2, **options):
    return assign_splits(examples, seed=seed, fractions={"validation": 0.1, "test": test}, **options)


def create_lesions(melanoma_count, negative_count):
    """Returns two images of each lesion. One in ten negatives is a carcinoma."""
    diagnosis = np.repeat(
        ["MEL"] * melanoma_count + ["NV" if index % 10 else "BCC" for index in range(negative_count)], 2
    )
    lesion = [f"L{row // 2}" for row in range(len(diagnosis))]
    return create_example_table(len(diagnosis), diagnosis=diagnosis, melanoma=diagnosis == "MEL", lesion=lesion)


def test_groups_link_patients_lesions_and_copies_transitively_but_not_blank_ids():
    examples = create_example_table(
        8,
        image=["a", "b", "c", "d", "e", "f", "ISIC_0000001", "ISIC_0000001_downsampled"],
        patient=["7", "007", "", "", "", "", "", ""],
        lesion=["", "x", "X", "", "7", "", "", ""],
        digest=list("12334567"),
    )
    assert split_examples(examples)["group"].tolist() == [*"aaaaef", "ISIC_0000001", "ISIC_0000001"]


def test_splits_are_stratified_and_share_no_lesion():
    examples = split_examples(create_lesions(200, 1000))
    assert examples.groupby("lesion")["split"].nunique().max() == 1
    counts = pd.crosstab(examples["split"], examples["diagnosis"])[["MEL", "BCC", "NV"]] // 2
    np.testing.assert_allclose(counts.loc[["validation", "test"]], [[20, 10, 90], [40, 20, 180]], atol=1)
    assert counts.loc["calibration", "MEL"] == 61
    assert 0 < counts.loc["calibration", "NV"] < 20


def test_split_depends_on_seed_but_not_on_row_order():
    examples = create_lesions(20, 40)
    first_splits = split_examples(examples)["split"]
    assert first_splits.equals(split_examples(examples[::-1])["split"].sort_index())
    assert not first_splits.equals(split_examples(examples, seed=1)["split"])


def test_split_by_image_lets_lesions_leak():
    assert split_examples(create_lesions(20, 40), by="image").groupby("lesion")["split"].nunique().max() == 2


@pytest.mark.parametrize(("melanoma_count", "calibration_count"), [(4, 1), (40, 12), (70, 29), (110, 46), (1000, 90)])
def test_calibration_size_grows_with_melanoma_count(melanoma_count, calibration_count):
    examples = split_examples(create_lesions(melanoma_count, 4), test=0)
    counts = examples.loc[examples["melanoma"], "split"].value_counts() // 2
    assert counts["calibration"] == calibration_count < counts["train"]
    assert "test" not in counts


def test_four_lesions_of_a_class_fill_every_split():
    assert split_examples(create_lesions(4, 4)).groupby("split")["melanoma"].nunique().tolist() == [2, 2, 2, 2]


def test_segmentation_and_veil_data_get_no_calibration_split():
    assert split_examples(create_example_table(20), test=0)["split"].value_counts().to_dict() == {
        "train": 18,
        "validation": 2,
    }
    assert set(split_examples(create_lesions(20, 20), test=0, calibrate=False)["split"]) == {"train", "validation"}
    veils = split_examples(create_example_table(40, veil=[True] * 2 + [False] * 38), test=0)
    assert sorted(veils["split"][:2]) == ["train", "validation"]


def test_one_patient_cannot_be_split():
    with pytest.raises(InputError, match="Too few separate"):
        split_examples(create_lesions(5, 5).assign(patient="P1"))


@pytest.mark.parametrize("melanoma_count", [2, 30])
def test_saved_split_round_trips(tmp_path, melanoma_count):
    examples = create_lesions(melanoma_count, 30).replace(
        {"image": {"photo0000": "=1+1", "photo0001": "a,b", "photo0002": "NA"}}
    )
    write_splits(saved := split_examples(examples), tmp_path / "split.csv")
    pd.testing.assert_frame_equal(split_examples(examples, seed=5, split_file=tmp_path / "split.csv"), saved)


def test_missing_splits_are_sampled_only_from_train(tmp_path):
    examples = create_lesions(30, 30)
    is_test = examples.index % 8 < 2
    lines = [f"{image}.JPG; {'Test' if test else 'TRAIN'}" for image, test in zip(examples.image, is_test, strict=True)]
    result = split_examples(
        examples, split_file=write_text_file(tmp_path / "split.csv", "\n".join(["Image;Split", "other;val", *lines]))
    )
    np.testing.assert_array_equal(result["split"] == "test", is_test)
    assert set(result["split"]) == {"train", "validation", "calibration", "test"}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,train\nb,test\nc,val", r"a \(train\) and b \(test\) share a lesion"),
        ("a,train\nb,train", "has no row for c"),
        ("a,train\nb,train\nc,spare", 'row 4: "spare" is not a split'),
        ("a,train\nb,train\nc,", 'row 4: "" is not a split'),
        ("a,train\nb,train\nc,valid\nc.jpg,test", "row 5: .* in another split"),
        ("a,test\nb,test\nc,val", "none of these images in train"),
    ],
)
def test_invalid_split_file_is_refused(tmp_path, rows, message):
    examples = create_example_table(3, image=list("abc"), lesion=["1", "1", "2"])
    with pytest.raises(InputError, match=message):
        split_examples(examples, split_file=write_text_file(tmp_path / "split.csv", f"image,split\n{rows}"))


def test_folds_keep_groups_whole_and_distribute_a_rare_class():
    examples = create_lesions(5, 20)
    examples["fold"] = assign_group_folds(examples["lesion"], examples["melanoma"], 5, seed=0)
    assert examples.groupby("lesion")["fold"].nunique().max() == 1
    assert pd.crosstab(examples["fold"], examples["melanoma"]).to_numpy().tolist() == [[8, 2]] * 5
    assert sorted(assign_group_folds(["a", "b"], [0, 1], 5, seed=0)) == [0, 1]


def test_overlap_matches_content_and_public_ids_and_extends_to_the_patient():
    training_examples = create_example_table(
        4, image=["ISIC_0000001", "1", "2", "3"], lesion=["", "HAM_0000002", "9", ""], digest=list("abcd")
    )
    new_examples = create_example_table(
        7,
        image=["ISIC_0000001_downsampled", "same lesion", "same bytes", "same patient", "1", "plain lesion", "new"],
        lesion=["", "HAM_0000002", "", "", "", "9", ""],
        patient=["", "", "P", "P", "", "", ""],
        digest=list("tudwxyz"),
    ).set_axis(range(70, 0, -10))
    assert (
        match_fingerprints(new_examples, compute_dataset_fingerprints(training_examples), shared_ids=False).tolist()
        == [True] * 4 + [False] * 3
    )
    assert match_lesions(new_examples, training_examples).tolist() == [True] * 6 + [False]
    assert not match_lesions(new_examples, training_examples[:0]).any()
    assert not match_fingerprints(new_examples, compute_dataset_fingerprints(training_examples[:0])).any()
