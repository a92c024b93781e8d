"""File names that share a source, and local ids, within a data set and in a model's fingerprints."""

import pandas as pd
import pytest

from mdjax.data.checks import check_data
from mdjax.data.groups import describe_grouping, find_copies, find_groups
from mdjax.data.overlap import compute_dataset_fingerprints, match_fingerprints, match_lesions
from mdjax.errors import InputError
from tests.support.datasets import create_example_table, write_images

HASH = "0123456789abcdef" * 2
UUID = "123e4567-e89b-12d3-a456-426614174000"


def create_examples(*paths, **columns):
    """Rows without descriptors, so that only names and ids can link them."""
    return create_example_table(len(paths), **{"path": paths, "digest": paths} | columns)


def get_group_indices(examples):
    return pd.factorize(find_groups(examples.assign(copy_of=find_copies(examples))))[0].tolist()


@pytest.mark.parametrize(
    ("source", "derived"),
    [
        ("mole", f"mole_jpg.rf.{HASH}"),
        ("mole", f"mole_JPG_jpg.rf.{HASH}"),
        ("IMG_1", f"IMG_1_jpg.rf.{HASH}_jpg.rf.{HASH}"),
        ("IMG_1", f"nevus_original_IMG_1.jpg_{UUID}"),
        ("IMG_1", "IMG_1_downsampled"),
        ("IMG_1", "img_1_aug_3"),
        ("IMG_1", "IMG_1_rot-15_hflip"),
        ("IMG_1", "IMG_1 - Copy (2)"),
        ("IMG_1", "IMG_1 copy 2"),
        ("IMG_1", "Copy of IMG_1"),
        ("IMG_1", "IMG_1-300x200"),
        ("IMG_0001", "IMG_0001 (1)"),
        ("ISIC_0000001", "aug_7_ISIC_0000001_0_4711"),
    ],
)
def test_derived_name_links_to_its_source(source, derived):
    both = create_examples(f"a/{source}.jpg", f"b/{derived}.png", "a/IMG_2.jpg")
    assert get_group_indices(both) == [0, 0, 1]
    for training, new in ((both[:1], both[1:]), (both[1:2], both[::2])):
        assert match_lesions(new, training).tolist() == [True, False]
        assert match_fingerprints(new, compute_dataset_fingerprints(training), shared_ids=True).tolist() == [
            True,
            False,
        ]


@pytest.mark.parametrize(
    "stems",
    [
        ("IMG", "IMG_1", "IMG_2", "IMG_1_2"),
        ("a/1", "b/1", "c/1"),
        ("a/1_crop", "b/1_crop"),
        ("nevus", "nevus (1)", "nevus (2)"),
        ("nevus_aug_1", "nevus_aug_2"),
        ("set1_aug_0001", "set1_aug_0002"),
        ("ISIC_00000011", "ISIC_00000012"),
    ],
)
def test_unrelated_names_are_not_linked(stems):
    assert get_group_indices(create_examples(*(f"{stem}.jpg" for stem in stems))) == list(range(len(stems)))


def test_ambiguous_source_is_resolved_by_directory_and_label():
    assert get_group_indices(create_examples("a/1.jpg", "a/1_flip.jpg", "b/1.jpg", "b/1_flip.jpg")) == [0, 0, 1, 1]
    exports = [f"1_jpg.rf.{digit * 32}.jpg" for digit in "abc"]
    assert get_group_indices(create_examples(*exports, melanoma=[True, False, True])) == [0, 1, 0]


def test_check_groups_and_names_roboflow_copies_across_splits(tmp_path):
    for split, digit in zip(("train", "valid", "test"), "abc", strict=True):
        write_images(tmp_path / split / "nevus", *(f"photo_{index}_jpg.rf.{digit * 32}.jpg" for index in range(4)))
    examples, problems = check_data(tmp_path)
    assert pd.Series(find_groups(examples)).value_counts().tolist() == [3] * 4
    assert sum(problem.message.count("photo_1_jpg") == 3 for problem in problems) == 1


def test_format_1_public_ids_match_a_roboflow_export():
    stored = ["153404cc01d2c671", "6fdac52d4076a136", "8e68c49ba3eee684"]  # ISIC_0000001, of lesion HAM_0000002.
    new = create_examples(f"ISIC_0000001_jpg.rf.{HASH}.jpg", "a.jpg", "b.jpg", lesion=["", "HAM_0000002", ""])
    assert match_fingerprints(new, stored).tolist() == [True, True, False]


def test_equal_plain_names_do_not_match_across_data_sets():
    training, new = create_examples("a/IMG_0001.jpg"), create_examples("b/IMG_0001.jpg")
    assert not match_fingerprints(new, compute_dataset_fingerprints(training), shared_ids=True).any()


@pytest.mark.parametrize("kind", ["lesion", "patient"])
def test_ambiguous_ids_require_shared_ids(kind):
    stored = compute_dataset_fingerprints(create_examples("a.jpg", "b.jpg", **{kind: ["007", "x"]}))
    new = create_examples("c.jpg", "d.jpg", "e.jpg", **{kind: ["7", "8", ""]})
    with pytest.raises(InputError, match=rf"\({kind} 7\).*--shared-ids.*--no-shared-ids"):
        match_fingerprints(new, stored)
    assert match_fingerprints(new, stored, shared_ids=True).tolist() == [True, False, False]
    assert not match_fingerprints(new, stored, shared_ids=False).any()


def test_lesion_id_does_not_match_patient_id():
    assert not match_fingerprints(
        create_examples("b.jpg", patient="1"), compute_dataset_fingerprints(create_examples("a.jpg", lesion="1"))
    )


def test_file_with_the_same_id_confirms_only_its_own_data_set():
    stored = compute_dataset_fingerprints(create_examples("a.jpg", "b.jpg", lesion=["1", "2"]))
    new = create_examples("a.jpg", "c.jpg", "d.jpg", lesion=["1", "2", "3"])
    assert match_fingerprints(new, stored).tolist() == [True, True, False]
    stored += compute_dataset_fingerprints(create_examples("z.jpg", lesion="3"))
    with pytest.raises(InputError, match=r"\(lesion 3\)"):
        match_fingerprints(new, stored)
    assert match_fingerprints(new, stored, shared_ids=False).tolist() == [True, True, False]


def test_renumbered_file_confirms_nothing():
    stored = compute_dataset_fingerprints(create_examples("a.jpg", "b.jpg", lesion=["1", "2"]))
    assert match_fingerprints(create_examples("a.jpg", lesion="2"), stored).all()
    with pytest.raises(InputError, match=r"\(lesion 1\)"):
        match_fingerprints(create_examples("a.jpg", "c.jpg", lesion=["2", "1"]), stored)


@pytest.mark.parametrize("patient", [UUID, "9f86d081884c7d659a2feaa0c55ad015", "1.2.840.113619.2.55.3.604688119"])
def test_random_ids_match_without_shared_ids(patient):
    stored = compute_dataset_fingerprints(create_examples("a.jpg", patient=patient))
    assert match_fingerprints(create_examples("b.jpg", patient=patient), stored).all()


def test_fingerprints_are_salted_and_independent_of_row_order():
    first, second = (create_examples(*paths, patient="Smith") for paths in (["a.jpg", "b.jpg"], ["c.jpg"]))
    assert compute_dataset_fingerprints(first) == compute_dataset_fingerprints(first[::-1])
    assert not set(compute_dataset_fingerprints(first)) & set(compute_dataset_fingerprints(second))
    assert "smith" not in "".join(compute_dataset_fingerprints(first)).lower()


def test_describe_grouping_counts_ids_and_copies():
    examples = create_example_table(4, lesion=["1", "1", "", ""], copy_of=["", "", "c", "c"])
    assert describe_grouping(examples) == (
        "Images are grouped by lesion id (2 of 4 images) and by copies, recognized by content or file name (2 images); "
        "2 have no lesion or patient id, so their lesions may be in several splits."
    )
    assert "no lesion" not in describe_grouping(examples.assign(patient="P"))
