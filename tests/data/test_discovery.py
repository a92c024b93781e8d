"""Which files are images and masks, their ids, and the join of table rows to them."""

import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mdjax.data import image_index
from mdjax.data.examples import read_examples, read_examples_and_problems
from mdjax.data.file_discovery import create_unique_ids, find_images
from mdjax.data.image_index import ImageIndex
from mdjax.errors import InputError
from mdjax.system.checksums import hash_file
from tests.support.datasets import create_skin_image, write_dicom, write_images, write_masks, write_text_file


def pair_images_with_masks(root):
    index = ImageIndex(root)
    return {path: index.find_mask(path) for path in index.images}


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        ("a/7.jpg nv/1.jpg mel/1.jpg", "7 nv_1 mel_1"),
        ("P02/derm/1.jpg P01/derm/1.jpg P01/macro/1.jpg", "P02_derm_1 P01_derm_1 macro_1"),
        ("a/1.jpg a/1.png", "1_jpg 1_png"),
        ("1.2.840.7 1.2.840.8", "1.2.840.7 1.2.840.8"),
    ],
)
def test_ids_derive_from_relative_paths(paths, expected):
    for root in ("/data", "/mnt/moved"):
        assert create_unique_ids([Path(root, path) for path in paths.split()]) == expected.split()


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.from_regex(r"((a|A|a_a)/){0,3}(1|a_1|1_jpg)\.(jpg|JPG|png)", fullmatch=True), max_size=12))
def test_ids_are_unique_and_independent_of_order(names):
    paths = [Path("/data", name) for name in sorted(names)]
    shuffled = random.Random(0).sample(paths, len(paths))
    assert dict(zip(paths, create_unique_ids(paths), strict=True)) == dict(
        zip(shuffled, create_unique_ids(shuffled), strict=True)
    )
    assert len({name.lower() for name in create_unique_ids(paths)}) == len(paths)


@pytest.mark.parametrize(
    ("files", "name", "expected"),
    [
        ("p3/1.jpg p7/1.jpg", r"D:\study\p7\1.jpg", "p7/1.jpg"),
        ("p3/derm/1.jpg p7/derm/1.jpg", "/home/old/P7/derm/1.jpg", "p7/derm/1.jpg"),
        ("export/p3/1.jpg export/p7/1.jpg", r"D:\study\p7\1.jpg", "export/p7/1.jpg"),
        ("1.jpg p7/1.jpg", r"D:\study\p7\1.jpg", "p7/1.jpg"),
        ("images/1.jpg", r"D:\study\1.jpg", "images/1.jpg"),
        ("part_a/ISIC_0000001.jpg", "/kaggle/all/ISIC_0000001.jpg", "part_a/ISIC_0000001.jpg"),
        ("p3/1.jpg", r"D:\study\p7\1.jpg", None),
        ("anna/1.jpg", r"D:\study\bert\1.jpg", None),
        ("p3/derm/1.jpg", r"D:\study\p7\derm\1.jpg", None),
        ("anna/derm/1.jpg carl/derm/2.jpg", r"D:\bert\derm\1.jpg", None),
        ("1.jpg p7/2.jpg", r"D:\study\p7\1.jpg", None),
    ],
)
def test_absolute_path_matches_only_the_file_that_it_names(tmp_path, files, name, expected):
    write_images(tmp_path, *files.split())
    if expected:
        assert ImageIndex(tmp_path).find_image(name) == tmp_path / expected
    else:
        with pytest.raises(InputError, match="the row does not name it"):
            ImageIndex(tmp_path).find_image(name)


def test_two_foreign_paths_cannot_label_one_file(tmp_path):
    write_images(tmp_path, "1.jpg")
    with pytest.raises(InputError, match="both match"):
        read_examples(write_text_file(tmp_path / "labels.csv", "image,label\nD:/p3/1.jpg,nv\nD:/p7/1.jpg,nv\n"))


def test_ambiguous_names_hash_each_file_once(tmp_path, monkeypatch):
    hashed = []
    monkeypatch.setattr(image_index, "hash_file", lambda path: hashed.append(path) or hash_file(path))
    write_images(tmp_path, *(f"p{index}/1.jpg" for index in range(30)))
    problems = read_examples_and_problems(
        write_text_file(tmp_path / "labels.csv", "image,label\n" + "1.jpg,nv\n" * 30)
    )[1]
    assert "could be any of" in problems[0].message and "and 27 more" in problems[0].message
    assert len(hashed) == 30


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("JPEGImages/a.jpg", "SegmentationClass/a.png"),
        ("train_images/a.jpg", "train_masks/a.png"),
        ("skin_segmentation/images/a.jpg", "skin_segmentation/Ground Truth/a.png"),
        ("a.jpg", "a_gt.png"),
        ("a.jpg", "mask_a.png"),
        ("a.jpg", "a.jpg_mask.png"),
    ],
)
def test_mask_is_found_in_common_layouts(tmp_path, image, mask):
    write_images(tmp_path, image, "labels/b_gt.png")
    write_masks(tmp_path, mask, "SegmentationObject/a.png")
    assert pair_images_with_masks(tmp_path) == {tmp_path / image: tmp_path / mask, tmp_path / "labels/b_gt.png": None}


def test_weak_mask_hints_do_not_reclassify_images(tmp_path):
    write_images(tmp_path, *(names := ["AB/1.jpg", "GT/1.jpg", "7.jpg"]), "7_gt.jpg")
    write_masks(tmp_path, "masks/7_gt.png")
    expected = {tmp_path / name: None for name in names} | {tmp_path / "7_gt.jpg": tmp_path / "masks/7_gt.png"}
    assert pair_images_with_masks(tmp_path) == expected


def test_mask_of_another_directory_is_not_joined(tmp_path):
    write_images(tmp_path, "nv/1.jpg", "mel/2.jpg")
    write_masks(tmp_path, "mel/masks/1.png")
    examples, (problem,) = read_examples_and_problems(tmp_path)
    assert set(examples["mask_path"]) == {""} and "belong to no example" in problem.message


def test_images_without_extension_are_found_by_content(tmp_path):
    expected = [
        write_dicom(tmp_path / "nv" / name, np.asarray(create_skin_image(0)), "RGB") for name in ("1.2.840.7", "IM0001")
    ]
    shutil.copy(expected[0], tmp_path / "DICOMDIR")
    write_text_file(tmp_path / "nv/README", "BMI of the patients")
    assert find_images([tmp_path]) == expected
    assert read_examples(tmp_path)["image"].tolist() == ["1.2.840.7", "IM0001"]
    table = write_text_file(tmp_path / "labels.csv", "image,label\nIM0001,nv\n1.2.840.7,nv\n")
    assert read_examples(table)["path"].tolist() == list(map(str, expected))


def test_every_unused_file_is_named(tmp_path, capsys):
    write_images(tmp_path, "p3/1.jpg", "p7/1.jpg", "p7/2.gif", "p7/1_superpixels.png")
    write_masks(tmp_path, "masks/9.png")
    shutil.copy(tmp_path / "p3/1.jpg", tmp_path / "p3/4.jpg_original")
    write_text_file(tmp_path / "annotations.xml", "<annotations/>")
    problems = read_examples_and_problems(write_text_file(tmp_path / "labels.csv", "image,label\np7/1.jpg,nv\n"))[1]
    messages = " ".join(problem.message for problem in problems)
    for name in ("p3/1.jpg", "2.gif", "9.png", "4.jpg_original", "annotations.xml"):
        assert name in messages
    assert "1_superpixels.png" in capsys.readouterr().err


def test_row_of_unsupported_format_names_the_format(tmp_path):
    write_images(tmp_path, "a.gif")
    with pytest.raises(InputError, match=r"Convert .*a\.gif to PNG"):
        ImageIndex(tmp_path).find_image("a.gif")


def test_dicom_duplicate_named_by_table_gets_the_mask(tmp_path):
    write_images(tmp_path, "a.jpg")
    write_masks(tmp_path, "masks/a.png")
    write_dicom(tmp_path / "a.dcm", np.asarray(create_skin_image(0, (8, 12))), "RGB")
    examples, problems = read_examples_and_problems(write_text_file(tmp_path / "labels.csv", "image,label\na.dcm,nv\n"))
    assert examples["mask_path"].tolist() == [str(tmp_path / "masks/a.png")] and not problems


def test_dicom_of_another_directory_is_not_a_duplicate(tmp_path):
    write_images(tmp_path, "p7/1.jpg")
    write_dicom(tmp_path / "p3/1.dcm", np.asarray(create_skin_image(0, (8, 12))), "RGB")
    _, (problem,) = read_examples_and_problems(write_text_file(tmp_path / "labels.csv", "image,label\np7/1.jpg,nv\n"))
    assert "p3/1.dcm" in problem.message


@pytest.mark.parametrize("name", ["{root}/images/a.jpg", "masks/../images/a.jpg"])
def test_mask_is_joined_when_root_is_a_symlink(tmp_path, name):
    write_images(root := tmp_path / "root", "images/a.jpg")
    write_masks(root, "masks/a.png")
    write_text_file(root / "labels.csv", f"image,label\n{name.format(root=root)},nv\n")
    (tmp_path / "link").symlink_to(root)
    examples, problems = read_examples_and_problems(tmp_path / "link")
    assert examples["mask_path"].tolist() == [str(tmp_path / "link/masks/a.png")] and not problems
