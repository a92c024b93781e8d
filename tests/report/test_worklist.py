"""The worklist, mostly from synthetic rows, which need no inference."""

import ast
import re
import shlex
from datetime import datetime
from io import BytesIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from skimage.draw import polygon2mask

import mdjax
from mdjax.commands.case_commands import format_case_command
from mdjax.commands.inputs import resolve_image
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.evaluation.metrics import compute_iou
from mdjax.model.metadata import create_unguaranteed_threshold
from mdjax.model.trained_model import Prediction
from mdjax.report import worklist
from mdjax.report.rendering import OUTLINE_GRID_SIZE, render_thumbnail, trace_outline
from mdjax.report.worklist import Photo, write_worklist
from tests.support.browser import DESKTOP_WIDTH, PHONE_WIDTH, PRINT_WIDTH, get_page_width
from tests.support.datasets import save_image

MODEL_DIRECTORY = Path(__file__).parents[1] / "models" / "format-2"
LESION = create_synthetic_lesion(1, ["dots", "asymmetry"], (96, 128))
PHOTO = Photo(lambda: LESION.image, trace_outline(LESION.mask.astype(float)), "mdjax explain 'a b'")
HTML_ID = "</script><img src=x onerror='alert(1)'>\"" + "a" * 60


@pytest.fixture(scope="module")
def metadata():
    card = mdjax.load(MODEL_DIRECTORY).card
    classes = ("MEL", "NV", "BCC")
    return card.model_copy(
        update={
            "config": card.config.model_copy(update={"classes": classes}),
            "classes": classes,
            "threshold": 0.032414,
            "other_cancers": create_unguaranteed_threshold(0.2),
        }
    )


def create_row(metadata, image, decision, melanoma, carcinoma=0.0, flags="", reason=""):
    classes = {"MEL": melanoma, "NV": 1 - melanoma - carcinoma, "BCC": carcinoma}
    indications = {settings.name: 50.0 for settings in metadata.config.classifiers}
    row = Prediction(melanoma, decision, indications, (), classes, None, carcinoma).as_row()
    return row | {"image": image, "flags": flags, "reason": reason, "path": f"/clinic/{len(image)}/1.jpg", "error": ""}


def write_rows(path, metadata, rows):
    write_worklist(path, metadata, pd.DataFrame(rows), [PHOTO] * len(rows), model_name="/models/ours")
    return path


@pytest.fixture(scope="module")
def path(metadata, tmp_path_factory):
    rows = [
        create_row(metadata, "clear", "melanoma_unlikely", 0.0321),
        create_row(metadata, "dark", "cannot_assess", 0.777, 0.21, "too_dark other_cancer", "It is too dark."),
        create_row(metadata, "nevus", "refer", 0.05, flags="vignette"),
        create_row(metadata, "carcinoma", "refer", 0.001, 0.85, "other_cancer"),
        create_row(metadata, HTML_ID, "refer", 0.9),
    ]
    return write_rows(tmp_path_factory.mktemp("worklist") / "page.html", metadata, rows)


def get_names(page):
    return page.locator("tbody .name").all_inner_texts()


def get_row_text(page, name):
    return page.locator("tbody tr", has=page.get_by_text(name, exact=True)).inner_text()


@pytest.mark.parametrize(
    ("width", "media"), [(PHONE_WIDTH, "screen"), (DESKTOP_WIDTH, "screen"), (PRINT_WIDTH, "print")]
)
def test_page_shows_diagnoses_reasons_and_origin_at_every_width(open_page, path, width, media):
    page = open_page(path, width, media)
    assert get_page_width(page) <= width
    assert get_names(page) == [HTML_ID, "carcinoma", "nevus", "dark", "clear"]
    assert page.inner_text(".verdict") == "3 refer (1 may be another skin cancer), 1 cannot assess, 1 melanoma unlikely"
    for text in ("Basal cell carcinoma", "then nevus", "cancer, 85.0%, reaches the threshold of 20.0%.", "0.1%"):
        assert text in get_row_text(page, "carcinoma")
    assert (
        page.locator(".reason").nth(2).inner_text()
        == "The probability of melanoma, 5.0%, reaches the threshold of 3.2%."
    )
    assert "just below the threshold of 3.2%" in get_row_text(page, "clear")
    text = page.inner_text("body")
    assert "0.032" not in text and "at a probability of 3.2% or more" in text and "vignette" not in text
    assert "5, in /clinic\n" in text and "/models/ours" in text
    written = datetime.fromisoformat(re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d", text)[0])
    assert abs(written.timestamp() - path.stat().st_mtime) < 120
    assert page.locator("thead th:visible").count() == 5 and page.locator("thead button").count() == 0


@pytest.mark.parametrize("width", [PHONE_WIDTH, DESKTOP_WIDTH])
def test_rejected_photo_shows_score_only_on_request_and_never_sorts_by_it(open_page, path, width):
    page = open_page(path, width)
    page.locator("summary").nth(3).click()
    assert "mdjax explain 'a b'" in (text := get_row_text(page, "dark")) and not re.search("%|Melanoma", text)
    page.check("[name=unreliable]")
    assert "77.7%, unreliable" in get_row_text(page, "dark") and get_page_width(page) <= width
    for expected in ([HTML_ID, "nevus", "clear", "carcinoma"], ["carcinoma", "clear", "nevus", HTML_ID]):
        page.click("th >> text=Melanoma")
        assert get_names(page) == [*expected, "dark"]
    page.select_option("[name=group]", "other_cancer")
    assert get_names(page) == ["carcinoma"] and "1 that match, among 5" in page.locator("output").first.inner_text()


@pytest.mark.parametrize("width", [PHONE_WIDTH, DESKTOP_WIDTH])
def test_thumbnail_enlarges_with_outline_on_lesion(open_page, path, width):
    page = open_page(path, width)
    thumbnail_width = page.locator("tbody img").nth(1).bounding_box()["width"]
    page.get_by_label("Enlarge carcinoma").click()
    image, outline = (page.locator(f"dialog {name}").bounding_box() for name in ("img", "path"))
    assert 2 * thumbnail_width < image["width"] <= width and page.inner_text("dialog .name") == "carcinoma"
    center = np.mean([np.argwhere(LESION.mask).min(axis=0), np.argwhere(LESION.mask).max(axis=0) + 1], axis=0)
    for axis, size, fraction in zip("yx", ("height", "width"), center / LESION.mask.shape, strict=True):
        assert (outline[axis] + outline[size] / 2 - image[axis]) / image[size] == pytest.approx(fraction, abs=0.01)
    page.uncheck("[name=outline]")
    assert not page.is_visible("dialog svg")
    page.click("dialog button")
    assert not page.is_visible("dialog")


def test_long_list_lays_out_one_page_and_reaches_every_row(open_page, metadata, tmp_path, monkeypatch):
    monkeypatch.setattr(worklist, "ROWS_PER_PAGE", 20)
    monkeypatch.setattr(worklist, "MAX_THUMBNAIL_COUNT", 40)
    names = [f"photo {index}" for index in range(49)] + [HTML_ID]
    rows = [create_row(metadata, name, "refer", 0.9 - index / 100) for index, name in enumerate(names)]
    page = open_page(write_rows(tmp_path / "page.html", metadata, rows[::-1]))
    page.wait_for_selector("body[data-loaded]")
    for start in (0, 20):
        assert get_names(page) == names[start : start + 20] and page.locator("tbody img").count() == 20
        page.get_by_text("Next").first.click()
    assert get_names(page) == names[40:] and page.get_by_text("Next").first.is_disabled()
    assert page.locator("tbody img").count() == 0 and page.locator("tbody a[href^='file:///clinic/']").count() == 10
    page.fill("[name=query]", "PHOTO 4")
    assert get_names(page) == ["photo 4", *names[40:49]]
    page.fill("[name=query]", "")
    page.evaluate("addEventListener('beforeprint', () => window.printedCount = body.rows.length)")
    page.pdf()
    assert page.evaluate("printedCount") == 40 and get_names(page) == names[:20]


def test_page_grows_little_beyond_thumbnail_limit(metadata, tmp_path, monkeypatch):
    monkeypatch.setattr(worklist, "ROWS_PER_PAGE", 5)
    monkeypatch.setattr(worklist, "MAX_THUMBNAIL_COUNT", 10)
    scores = np.random.default_rng(0).uniform(0.1, 1, 510)
    rows = [create_row(metadata, f"ISIC_{index:07}", "refer", score) for index, score in enumerate(scores)]
    small, large = (write_rows(tmp_path / "page.html", metadata, rows[:count]).stat().st_size for count in (10, 510))
    assert large - small < 500 * 100


@pytest.mark.parametrize("seed", range(3))
def test_outline_encloses_mask_that_touches_boundary(seed):
    mask = create_synthetic_lesion(seed, ["asymmetry"], (150, 200)).mask[:, : 100 + 10 * seed]
    points = np.array(trace_outline(mask.astype(float)).strip("MZ").split(), float).reshape(-1, 2)[:, ::-1]
    assert compute_iou(polygon2mask(mask.shape, points * mask.shape / OUTLINE_GRID_SIZE - 0.5), mask) > 0.97


def test_thumbnail_keeps_aspect_ratio_and_drops_comment():
    image = Image.fromarray(LESION.image)
    image.info["comment"] = b"the patient's name"
    thumbnail = render_thumbnail(image, 64)
    assert Image.open(BytesIO(thumbnail)).size == (64, 48) and b"patient" not in thumbnail and image.size == (128, 96)


def test_case_command_quotes_paths_for_shell_or_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = resolve_image(name := "-it's $(date) `id`; a.jpg")
    expected = [str(tmp_path / name), "--output", str(tmp_path / "cases" / name.removesuffix(".jpg"))]
    assert shlex.split(format_case_command(image, None, Path("cases"), mask=None)) == ["mdjax", "explain", *expected]
    call = ast.parse(format_case_command(image, "run", Path("cases"), mask=LESION.mask)).body[0].value
    keywords = {keyword.arg: keyword.value for keyword in call.keywords}
    assert keywords["image"].value == expected[0] and keywords["mask"].id == "mask"


@pytest.mark.slow
def test_case_command_on_page_makes_case_page_with_same_score(open_page, command, tmp_path):
    for name in ("anna", "o'neil"):
        save_image(tmp_path / "photos" / name / "1.png", LESION.image)
        save_image(tmp_path / "masks" / f"{name}_1_segmentation.png", np.roll(LESION.mask, 4 * len(name), axis=1))
    mdjax.predict(tmp_path / "photos", MODEL_DIRECTORY, masks=tmp_path / "masks", report=tmp_path / "page.html")
    row = open_page(tmp_path / "page.html").locator("tbody tr", has_text="o'neil_1")
    arguments = shlex.split(row.locator("code").text_content())[1:]
    assert command(*arguments, "--method", "grad_cam")[0] == 0
    score = row.locator("[data-label=Melanoma]").text_content().removesuffix(", unreliable")
    assert score and score in open_page(tmp_path / "cases" / "o'neil_1" / "report.html").inner_text(".lead")
