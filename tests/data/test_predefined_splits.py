"""Predefined splits: directories, columns, index files and split files."""

import pytest

from mdjax.data.examples import read_examples, read_examples_and_problems
from mdjax.data.predefined_splits import get_predefined_splits
from mdjax.data.splits import assign_splits
from mdjax.errors import InputError
from tests.support.datasets import write_images, write_text_file


def read_splits(path):
    return assign_splits(read_examples(path), seed=0, fractions={"validation": 0}, calibrate=False)["split"].tolist()


@pytest.mark.parametrize(
    "directories",
    [
        ("train", "val", "test"),
        ("Training_set", "data/Validation", "Test Images"),
        ("ISIC-2017_Training_Data", "ISIC2018_Task3_Validation_Input", "ISBI2016_ISIC_Part3_Test_Data"),
    ],
)
def test_directory_names_set_the_split(tmp_path, directories):
    write_images(
        tmp_path / "test",
        *(f"{directory}/benign/{name}.jpg" for directory, name in zip(directories, "abc", strict=True)),
    )
    assert read_splits(tmp_path / "test") == ["train", "validation", "test"]
    write_images(tmp_path / "test", "extra/benign/d.jpg")
    with pytest.raises(InputError, match="has no split for d"):
        read_splits(tmp_path / "test")


def test_split_column_overrides_directories_and_neither_may_divide_a_lesion(tmp_path):
    write_images(tmp_path, "train/a.jpg", "test/b.jpg")
    assert read_splits(write_text_file(tmp_path / "t.csv", "image,label,split\na,1,test\nb,1,train\n")) == [
        "test",
        "train",
    ]
    assert read_splits(write_text_file(tmp_path / "t.csv", "image,label,part\na,1,arm\nb,1,leg\n")) == ["train", "test"]
    with pytest.raises(InputError, match=r"a \(train\) and b \(test\) share a lesion"):
        read_splits(write_text_file(tmp_path / "t.csv", "image,label,lesion\na,1,L\nb,1,L\n"))


def test_derm7pt_index_files_are_zero_based(tmp_path):
    write_images(tmp_path / "images", "c.jpg", "a.jpg", "b.jpg")
    write_text_file(
        tmp_path / "meta/meta.csv", "case_num,diagnosis,derm\n1,melanoma,c.jpg\n2,melanosis,a.jpg\n3,nevus,b.jpg\n"
    )
    for name, index in {"train": 1, "valid": 2, "test": 0}.items():
        write_text_file(tmp_path / f"meta/{name}_indexes.csv", f"indexes\n{index}\n")
    assert read_splits(tmp_path) == ["train", "validation", "test"]
    for text, message in [("2\n3", 'row 3: meta.csv has no row "3"'), ("2\n0", "row 3: 0 is in another index file")]:
        write_text_file(tmp_path / "meta/valid_indexes.csv", f"indexes\n{text}\n")
        with pytest.raises(InputError, match=message):
            read_splits(tmp_path)


def test_predefined_split_is_used_or_reported(tmp_path):
    write_images(tmp_path / "folders", "train/benign/a.jpg", "hold-out/benign/b.jpg")
    assert read_splits(tmp_path / "folders") == ["train", "test"]
    write_images(tmp_path / "one", "test/benign/a.jpg", "rest/benign/b.jpg")
    with pytest.raises(InputError, match="has no split for b"):
        read_splits(tmp_path / "one")
    with pytest.raises(InputError, match='row 2: "first" is not a split'):
        read_splits(write_text_file(tmp_path / "one" / "t.csv", "image,label,split\na,0,first\nb,0,second\n"))
    write_text_file(tmp_path / "folders" / "splits.csv", "image,split\na,test\nb,train\n")
    assert "given with --splits" in read_examples_and_problems(tmp_path / "folders")[1][0].message


def test_split_file_distinguishes_equal_stems_by_directory(tmp_path):
    write_images(tmp_path / "data", "benign/1.jpg", "melanoma/1.jpg")
    splits = write_text_file(tmp_path / "splits.csv", "image,split\nbenign/1.jpg,train\nmelanoma/1.jpg,test\n")
    assert get_predefined_splits(read_examples(tmp_path / "data"), splits)[0].tolist() == ["train", "test"]


def test_split_row_does_not_apply_to_equal_stem_in_another_directory(tmp_path):
    write_images(tmp_path / "data", "nevus/1.jpg")
    splits = write_text_file(tmp_path / "splits.csv", "image,split\nmelanoma/1.jpg,test\n")
    _, (problem,) = get_predefined_splits(read_examples(tmp_path / "data"), splits)
    assert "has no row for 1" in problem.message


def read_saved_split(directory, text):
    examples = read_examples(directory / "data").sort_values("path")
    splits, problems = get_predefined_splits(
        examples, write_text_file(directory / "splits.csv", f"image,split\n{text}")
    )
    assert not problems
    return splits.tolist()


def test_numbered_ids_from_a_label_table_open_only_if_their_order_is_irrelevant(tmp_path):
    write_images(tmp_path / "data", "P1/derm/1.jpg", "P2/derm/1.jpg", "P3/skin/1.jpg")
    write_text_file(tmp_path / "data/labels.csv", "image,label\nP2/derm/1.jpg,0\nP1/derm/1.jpg,1\nP3/skin/1.jpg,0\n")
    assert read_saved_split(tmp_path, "derm_1,test\nderm_1_2,test\nskin_1,train\n") == ["test", "test", "train"]
    with pytest.raises(InputError, match="derm_1, derm_1_2 depend on the order"):
        read_saved_split(tmp_path, "derm_1,test\nderm_1_2,train\nskin_1,train\n")


def test_numbered_ids_from_class_directories_open_until_images_change(tmp_path):
    write_images(tmp_path / "data", "a/nevus/1.jpg", "b/nevus/1.jpg", "c/nevus/1.jpg", "a/mel/1.jpg")
    text = "mel_1,train\nnevus_1,test\nnevus_1_2,train\nnevus_1_3,validation\n"
    assert read_saved_split(tmp_path, text) == ["train", "test", "train", "validation"]
    for name in "ab":
        (tmp_path / f"data/{name}/nevus/1.jpg").unlink()
        with pytest.raises(InputError, match="depend on the order"):
            read_saved_split(tmp_path, text)
