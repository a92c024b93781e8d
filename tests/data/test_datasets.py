"""Several data sets in one table: their columns, their split files and the lesions that they share."""

import shutil

import pandas as pd
import pytest

from mdjax.data.datasets import read_datasets, split_datasets
from mdjax.data.splits import write_splits
from mdjax.errors import InputError
from tests.support.datasets import create_skin_image, save_image, write_text_file

SPLIT_OPTIONS = {"seed": 0, "fractions": {"validation": 0.2, "test": 0.2}}


@pytest.fixture
def write_dataset(tmp_path):
    """Returns a function that writes a data set with a distinct image for each id, and alternating labels."""

    def write_files(name, ids, **columns):
        ids = list(ids)
        for index, image_id in enumerate(ids):
            save_image(tmp_path / name / f"{image_id}.png", create_skin_image([ord(name), index], (48, 64)))
        table = pd.DataFrame({"image": ids, "label": [index % 2 for index in range(len(ids))]} | columns)
        table.to_csv(tmp_path / name / "labels.csv", index=False)
        return tmp_path / name

    return write_files


def write_split_file(path, ids, test_count):
    rows = (f"{image_id},{'test' if index < test_count else 'train'}\n" for index, image_id in enumerate(ids))
    return write_text_file(path, "image,split\n" + "".join(rows))


def split_paths(paths, *split_files, **options):
    return split_datasets(read_datasets(paths, None, None), split_files, **SPLIT_OPTIONS | options)


def get_test_ids(examples, path):
    return set(examples.loc[(examples["dataset"] == str(path)) & (examples["split"] == "test"), "image"])


@pytest.mark.parametrize(("count_a", "count_b"), [(8, 6), (6, 8)])
def test_split_file_does_not_apply_to_another_dataset_with_colliding_ids(write_dataset, tmp_path, count_a, count_b):
    paths = [
        write_dataset("a", range(count_a)),
        write_dataset("b", range(count_b), split="test"),
        write_dataset("c", "uvwxyz"),
    ]
    examples = split_paths(paths, write_split_file(tmp_path / "a.csv", range(count_a), 2))
    assert get_test_ids(examples, paths[0]) == {"a_0", "a_1"}
    assert len(get_test_ids(examples, paths[1])) == count_b
    assert len(examples) == count_a + count_b + 6


@pytest.mark.slow
def test_split_file_that_fits_two_datasets_is_refused_until_its_ids_are_qualified(write_dataset, tmp_path):
    paths = [write_dataset("a", range(6)), write_dataset("b", range(6), split="test")]
    with pytest.raises(InputError, match="use for different files"):
        split_paths(paths, write_split_file(tmp_path / "a.csv", range(6), 2))
    for template in ("a_{}", "a/{}.png"):
        examples = split_paths(paths, write_split_file(tmp_path / "a.csv", map(template.format, range(6)), 2))
        assert [len(get_test_ids(examples, path)) for path in paths] == [2, 6]


def test_split_files_match_ids_that_also_collide_within_each_dataset(write_dataset, tmp_path):
    paths = [write_dataset(name, ["x/1", "y/1", "2", "3"]) for name in "ab"]
    files = [write_split_file(tmp_path / f"{count}.csv", ["x_1", "y_1", "2", "3"], count) for count in (1, 2)]
    examples = split_paths(paths, *files)
    assert [get_test_ids(examples, path) for path in paths] == [{"a_x_1"}, {"b_x_1", "b_y_1"}]


def test_split_files_with_extra_rows_match_by_position(write_dataset, tmp_path):
    paths = [write_dataset("a", range(4)), write_dataset("b", range(6))]
    examples = split_paths(paths, *(write_split_file(tmp_path / f"{count}.csv", range(9), count) for count in (1, 2)))
    assert [get_test_ids(examples, path) for path in paths] == [{"a_0"}, {"b_0", "b_1"}]


def test_split_file_of_a_subset_does_not_apply_to_the_superset(write_dataset, tmp_path):
    superset = write_dataset("a", range(10))
    subset = shutil.copytree(superset, tmp_path / "b")
    pd.read_csv(subset / "labels.csv")[:4].to_csv(subset / "labels.csv", index=False)
    examples = split_paths([superset, subset], write_split_file(tmp_path / "b.csv", range(4), 4))
    assert len(examples) == 10 and set(examples.loc[examples["split"] == "test", "image"]) >= set("0123")


@pytest.mark.slow
def test_saved_split_of_three_datasets_reads_back_without_its_dropped_rows(write_dataset, tmp_path):
    paths = [
        write_dataset("a", range(10), lesion=range(10)),
        write_dataset("b", range(4), lesion=[0, 1, 20, 21], split="test"),
        write_dataset("c", range(10), lesion=range(20, 30), split="train"),
    ]
    examples = split_paths(paths)
    assert len(examples) < 24 and examples.groupby("lesion")["split"].nunique().max() == 1
    write_splits(examples, tmp_path / "splits.csv")
    for options in ({"seed": 1}, {"by": "image", "fractions": {"validation": 0}, "calibrate": False}):
        restored = split_paths(paths, tmp_path / "splits.csv", **options)
        pd.testing.assert_frame_equal(restored[["image", "split"]], examples[["image", "split"]])


def test_unshared_ids_still_link_public_ids_and_spellings_of_one_id(write_dataset):
    paths = [
        write_dataset("a", "pqrs", lesion=["HAM_0000001", "1", "7", "007"], label=0, split="train"),
        write_dataset("b", "xy", lesion=["HAM_0000001", "1"], split="test"),
    ]
    groups = split_paths(paths, shared_ids=False).set_index("image")["group"]
    assert groups.index.tolist() == list("qrsxy") and groups["r"] == groups["s"]


def test_public_image_id_stays_in_one_split_when_it_gets_a_prefix(write_dataset):
    paths = [write_dataset("a", ["ISIC_0000001"], split="train"), write_dataset("b", ["ISIC_0000001"], split="test")]
    assert split_paths(paths)["image"].tolist() == ["b_ISIC_0000001"]


def test_test_only_dataset_is_dropped_if_the_source_model_has_seen_it(write_dataset):
    examples = read_datasets([write_dataset("a", range(8)), write_dataset("b", "xy", split="test")], None, None)
    examples = split_datasets(examples.assign(seen=examples["source"] == "b"), (), **SPLIT_OPTIONS)
    assert examples["source"].tolist() == ["a"] * 8


def test_named_columns_apply_to_each_dataset_that_has_them(write_dataset):
    paths = [write_dataset("a", "pq", Befund=["mel", "nv"]), write_dataset("b", "xy", Nr="P1")]
    examples = read_datasets(paths, {"label": "Befund", "patient": "Nr"}, None)
    assert examples["melanoma"].tolist() == [True, False, False, True]
    assert examples["patient"].tolist() == ["", "", "P1", "P1"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [({"label": "Befund"}, '"unklar" is not understood'), ({"patient": "Nr"}, 'has the patient column "Nr"')],
)
def test_named_column_is_never_replaced_by_the_default(write_dataset, columns, message):
    paths = [write_dataset("a", "pq", Befund=["mel", "unklar"]), write_dataset("b", "xy")]
    with pytest.raises(InputError, match=message):
        read_datasets(paths, columns, None)
