import re
import shutil

import numpy as np
import pytest

import mdjax
from mdjax.data.checks import check_data
from tests.support.datasets import create_skin_image, save_image, write_images, write_masks, write_text_file


def test_check_data_accepts_valid_dataset(tmp_path):
    write_images(tmp_path, *(f"images/{i}.png" for i in range(8)))
    write_masks(tmp_path, *(f"masks/{i}.png" for i in range(8)))
    write_text_file(
        tmp_path / "labels.csv", "image,label,lesion_id\n" + "".join(f"{i},{i % 2},L{i}\n" for i in range(8))
    )
    examples, problems = check_data(tmp_path)
    assert (examples["digest"].nunique(), problems) == (8, [])


def test_check_data_lists_all_problems(tmp_path):
    write_images(tmp_path, *(f"{name}.png" for name in "abcdefgh"), "unlisted.png")
    shutil.copy(tmp_path / "e.png", tmp_path / "e2.png")
    shutil.copy(tmp_path / "f.png", tmp_path / "f2.png")
    write_text_file(tmp_path / "b.png", "not an image")
    save_image(tmp_path / "c_mask.png", np.eye(5, dtype=bool))
    save_image(tmp_path / "d_mask.png", np.zeros((8, 12), bool))
    save_image(tmp_path / "e_mask.png", np.ones((8, 12), bool))
    save_image(tmp_path / "f_mask.png", ~np.pad(np.ones((4, 8), bool), 2))
    rows = "gone,nv lost,nv a,maybe b,nv c,mel,L1 d,nv,l1 e,mel e2,nv f,nv f2,nv g,nv,L2 h,bkl,L2".split()  # noqa: SIM905
    write_text_file(tmp_path / "labels.csv", "\n".join(["image,label,lesion_id", *rows]))
    expected = [
        'error .*row 2: image "gone"',
        'error .*row 3: image "lost"',
        'error .*row 4: the label "maybe"',
        "error .*b.png: is not a JPEG",
        "error .*c_mask.png: is 5x5, but its image is 12x8",
        "error e, e2 are identical files, but only some",
        'error c, d show lesion "L1", but only some',
        "warning .*left out: unlisted.png",
        "warning .*d_mask.png: is empty",
        "warning .*e_mask.png: is all lesion",
        "warning .*f_mask.png: looks inverted",
        "warning f, f2 are identical files. ",
        "warning g, h .* differ in diagnosis",
        "warning .* with melanoma: 2. Too few",
        "warning Only 4 of 10 images have a lesion or patient id",
        "warning Other images have masks, but not a, b",
    ]
    lines = [" ".join(problem) for problem in check_data(tmp_path)[1]]
    for pattern, line in zip(expected, lines, strict=True):
        assert re.match(pattern, line)


def test_check_data_warns_without_lesion_ids(tmp_path):
    write_images(tmp_path, *(f"{name}/{name}{i}.png" for name in ("melanoma", "benign") for i in range(4)))
    ((severity, message),) = check_data(tmp_path)[1]
    assert severity == "warning" and "No lesion or patient ids" in message


def test_check_data_reports_missing_directory_once(tmp_path):
    examples, ((severity, message),) = check_data(tmp_path / "gone")
    assert examples.empty and severity == "error" and "no such file" in message


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("mdjax.commands.check.user_cache_path", lambda name: tmp_path / "cache")
    for index in range(8):
        save_image(tmp_path / f"data/{index}.jpg", create_skin_image(index))
    for index in range(3):
        save_image(tmp_path / f"data/{index}_mask.png", np.asarray(create_skin_image(index))[..., 2] < 110)
    rows = [f"{index},{'mel' if index < 4 else 'nv'},L{index}" for index in range(8)]
    write_text_file(tmp_path / "data/labels.csv", "\n".join(["image,label,lesion_id", *rows, ""]))
    return tmp_path / "data"


def add_row(data_directory, row):
    write_text_file(data_directory / "labels.csv", (data_directory / "labels.csv").read_text() + row + "\n")


def test_check_data_reports_near_duplicates_as_warnings(data_directory):
    for name, original, fields in [("small", 0, "nv,"), ("rotated", 4, "nv,"), ("again", 5, "nv,L5")]:
        save_image(data_directory / f"{name}.png", create_skin_image(original).rotate(180).resize((120, 90)))
        add_row(data_directory, f"{name},{fields}")
    lines = [" ".join(problem) for problem in check_data(data_directory)[1] if "duplicates" in problem.message]
    assert lines == [
        "warning 0, small are near-duplicates, but only some are labeled melanoma. Correct the labels.",
        "warning 4, rotated are near-duplicates. They count as one lesion. Give them one lesion id.",
        "warning Near-duplicates that already share a lesion or patient id: 5 and again. No change is needed.",
    ]


def test_check_counts_classes_and_writes_page_outside_dataset(data_directory, command):
    before = sorted(data_directory.iterdir())
    status, output = command("check", data_directory)
    assert status == 0 and sorted(data_directory.iterdir()) == before
    assert re.search(r"MEL +4 +4 +3\nNV +4 +4 +0\nall +8 +8 +3\n", output)
    (page,) = (data_directory.parent / "cache").rglob("*.html")
    assert f"Open {page}" in output
    assert page.read_text().count("<img") == 3 * 6 + 5  # An image with a mask also shows five views.


def test_check_lists_lesions_in_two_splits_with_other_problems(data_directory, command):
    for name, lesion in [("<b>x", "L0"), ("y", "L1")]:
        save_image(data_directory / f"{name}.jpg", create_skin_image(len(name) + 10))
        add_row(data_directory, f"{name},mel,{lesion}")
    write_text_file(data_directory / "7.jpg", "corrupt")
    rows = [f"{index},train" for index in range(8)]
    splits = write_text_file(
        data_directory.parent / "split.csv", "\n".join(["image,split", *rows, "<b>x,test", "y,val", "z,later"])
    )
    status, output = command("check", data_directory, "--splits", splits, "-o", data_directory.parent / "out")
    assert status == 1 and output.count("error: ") == 4
    for phrase in (
        "7.jpg: is not",
        '"later" is not a split',
        "0 (train) and <b>x (test)",
        "1 (train) and y (validation)",
    ):
        assert phrase in output
    assert "<b>" not in (data_directory.parent / "out/check.html").read_text()


@pytest.mark.slow
def test_check_replaces_only_unedited_page(data_directory):
    assert (
        mdjax.check(data_directory, data_directory).page
        == mdjax.check(data_directory, data_directory).page
        == data_directory / "check.html"
    )
    write_text_file(data_directory / "check.html", "my notes")
    with pytest.raises(mdjax.InputError, match="was edited after"):
        mdjax.check(data_directory, data_directory)
    assert (data_directory / "check.html").read_text() == "my notes"


def test_check_names_missing_directory(data_directory, command):
    status, output = command("check", data_directory / "gone")
    assert status == 1 and "gone: no such" in output
