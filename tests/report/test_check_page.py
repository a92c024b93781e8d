"""What `check` writes and returns: the page, the CSV of problems, and results for images in memory."""

import pickle
import re

import numpy as np
import pandas as pd
import pytest

import mdjax
from mdjax.data.problems import Problem
from mdjax.data.synthetic import create_synthetic_lesion
from tests.support.browser import DESKTOP_WIDTH, PHONE_WIDTH, PRINT_WIDTH, get_page_width
from tests.support.datasets import save_image, write_images, write_text_file

LESIONS = [create_synthetic_lesion(seed, ["dots"] * (seed % 2), (96, 128)) for seed in range(4)]
IMAGES = [lesion.image for lesion in LESIONS]
LABELS = ["nevus", "melanoma", "nevus", "melanoma"]
UNLISTED_NAMES = [f"unlisted{index}.png" for index in range(45)]


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr("mdjax.commands.check.user_cache_path", lambda name: tmp_path / "cache" / name)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    names = ["=1+1", "b" * 90, "c", "d", "copy"]
    for name, image in zip(names, [*IMAGES, IMAGES[0]], strict=True):
        save_image(directory / f"{name}.png", image)
    save_image(directory / "c_segmentation.png", np.zeros((96, 128), bool))
    write_images(directory, *UNLISTED_NAMES)
    rows = [f"{name},{label}" for name, label in zip(names, [*LABELS, "nevus"], strict=True)]
    rows += [f"gone{index},nevus" for index in range(30)]
    write_text_file(directory / "labels.csv", "\n".join(["image,label", *rows]))
    return directory


@pytest.fixture(scope="module")
def result(data):
    return mdjax.check(data, data)


@pytest.mark.slow
def test_csv_lists_every_file_of_every_problem(data, result):
    table = pd.read_csv(data / "check-problems.csv", keep_default_na=False)
    expected_messages = [re.sub("^=", "'=", problem.message) for problem in result.problems]  # No cell is a formula.
    assert list(table.groupby("problem")["message"].first()) == expected_messages

    def get_files(text):
        return set(table.loc[table["message"].str.contains(text), "file"].str.removeprefix(f"{data}/"))

    assert get_files("without a row") == set(UNLISTED_NAMES)
    assert get_files("identical") == {"=1+1.png", "copy.png"}
    assert get_files("is empty") == {"c_segmentation.png"}
    assert get_files("have masks") == {"=1+1.png", "b" * 90 + ".png", "d.png", "copy.png"}
    assert get_files("is not under") == {f"labels.csv, row {number}" for number in range(7, 37)}


@pytest.mark.slow
def test_each_problem_has_remedy(result):
    for _, message in result.problems:
        assert re.search(r"\. (Add|Collect|Keep|Paint|To \w+) [^:]*\.$", message), message


@pytest.mark.slow
def test_outputs_inside_dataset_do_not_change_next_check(data, result):
    assert mdjax.check(data, data).problems == result.problems


@pytest.mark.parametrize(
    ("width", "media"), [(PHONE_WIDTH, "screen"), (DESKTOP_WIDTH, "screen"), (PRINT_WIDTH, "print")]
)
def test_page_clips_no_problem_and_keeps_names_with_images(open_page, result, width, media):
    page = open_page(result.page, width, media)
    assert get_page_width(page) <= width and page.inner_text(".verdict").startswith("30 errors, ")
    assert page.locator(".problems li").count() == len(result.problems)
    assert page.locator(".problems").evaluate("list => list.scrollHeight === list.clientHeight")
    assert page.locator("section").evaluate_all(
        "sections => sections.length && sections.every(section => getComputedStyle(section).breakInside === 'avoid'"
        " && section.querySelector('h3') && section.querySelector('img').naturalWidth)"
    )
    assert result.page.with_name(page.get_attribute("a", "href")).is_file()


def test_page_is_written_when_no_row_matches_any_image(tmp_path):
    write_images(tmp_path / "data", *UNLISTED_NAMES)
    write_text_file(tmp_path / "data" / "labels.csv", "image,label\ngone,nevus")
    result = mdjax.check(tmp_path / "data")
    assert result.examples.empty and len(pd.read_csv(result.page.with_name("check-problems.csv"))) == 46


def test_problem_is_pair_whose_files_survive_pickling():
    problem = pickle.loads(pickle.dumps(Problem("error", "message", ["a", "b"])))
    assert problem == ("error", "message") and problem.files == ("a", "b")


@pytest.mark.slow
def test_check_finds_problems_of_arrays_by_id():
    images = dict(zip(["a", "b", "c", "a_mask"], [*IMAGES[:3], IMAGES[0]], strict=True))
    result = mdjax.check(images, labels=LABELS, masks={"b": ~LESIONS[1].mask, "c": LESIONS[2].mask[1:]})
    assert list(result.examples["image"]) == ["a", "a_mask", "b", "c"] and result.page.is_file()
    assert list(result.examples["melanoma"]) == [False, True, True, False]
    messages = "\n".join(problem.message for problem in result.problems)
    for text in ("a, a_mask are identical files, but only", "\nmasks/b_segmentation.png: looks inverted", "128x95"):
        assert text in "\n" + messages


@pytest.mark.slow
@pytest.mark.parametrize(
    "labels",
    [
        np.array([0, 1, 0, 1]),
        pd.Series([False, True, False, True]),
        {3: "mel", 2: "nv", 1: "mel", 0: "nv"},
        pd.DataFrame({"label": LABELS, "lesion_id": list("wxyz")}),
        pd.DataFrame({"image": [1, 0, 3, 2], "label": [1, 0, 1, 0]}),
    ],
)
def test_check_reads_labels_of_arrays(labels):
    result = mdjax.check(np.stack(IMAGES), labels=labels)
    assert not result.has_errors and list(result.examples["melanoma"]) == [False, True, False, True]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [(IMAGES, {}, "need labels"), (IMAGES, {"labels": [1]}, "got 1 for 4"), (".", {"labels": [1]}, "in memory")],
)
def test_check_refuses_labels_that_do_not_fit(data, options, message):
    with pytest.raises(mdjax.InputError, match=message):
        mdjax.check(data, **options)
