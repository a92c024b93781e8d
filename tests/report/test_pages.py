"""The pages, in headless Chromium."""

import pytest
from PIL import Image

import mdjax
from mdjax.data.synthetic import create_synthetic_lesion

HTML_FILE_NAME = "<img src=x onerror=alert(1)>" + "a" * 60


@pytest.fixture(scope="module")
def pages(demo_directory, demo_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pages")
    (image_directory := directory / "photos").mkdir()
    melanoma = Image.fromarray(create_synthetic_lesion(21, ("dots", "veil")).image)
    melanoma.save(image_directory / f"{HTML_FILE_NAME}.png")
    melanoma.rotate(180).save(directory / "later.png")
    Image.fromarray(create_synthetic_lesion(12).image).save(image_directory / "a mole.png")
    Image.new("RGB", (400, 300), "tan").save(image_directory / "blank.png")
    (image_directory / "broken.jpg").write_text("not an image")
    mdjax.predict(image_directory, demo_model, report=directory / "worklist.html")
    mdjax.explain_photo(
        image_directory / f"{HTML_FILE_NAME}.png",
        demo_model,
        directory / "case",
        window=12,
        stride=12,
        samples=4,
        method=["evidence", "grad_cam"],
    )
    mdjax.compare(image_directory / f"{HTML_FILE_NAME}.png", directory / "later.png", demo_model, directory / "compare")
    reports = {name: directory / name / "report.html" for name in ("case", "compare")}
    return reports | {"worklist": directory / "worklist.html", "run": demo_directory / "report.html"}


@pytest.mark.parametrize("name", ["case", "compare", "worklist", "run"])
def test_page_works_offline_and_fits_phone_and_print_widths(open_page, pages, name):
    page = open_page(pages[name])
    assert "other skin cancers are not ruled out" in page.inner_text("body")
    assert page.evaluate("document.images.length && [...document.images].every(image => image.naturalWidth)")
    for media, width in (("screen", 360), ("print", 700)):
        page.emulate_media(media=media)
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".controls:visible").count() == 0


def test_case_page_overlays_selected_map_on_image(open_page, pages):
    page = open_page(pages["case"])
    layer, image_box = page.locator("#on-photo"), page.locator(".evidence .stack").first.bounding_box()
    assert page.inner_text("h1") == HTML_FILE_NAME and page.inner_text(".verdict") == "Refer"
    assert page.locator("meter").count() == 5 and layer.bounding_box() == image_box
    sources = {layer.get_attribute("src")}
    assert page.input_value("[name=view]") == "photo" and not page.is_visible("#beside")
    assert "Agreement with exact" in page.inner_text("#caption") and page.inner_text("#low").endswith("bits")
    page.select_option("[name=view]", "center")
    sources.add(layer.get_attribute("src"))
    image_box = page.locator(".evidence .stack").first.bounding_box()
    assert layer.bounding_box()["width"] == pytest.approx(image_box["width"] * 256 / 384, abs=1)
    page.select_option("[name=method]", "Grad-CAM")
    sources.add(layer.get_attribute("src"))
    assert len(sources) == 3 and "no evidence against" in page.inner_text("#caption")
    assert page.is_visible("#beside") and not page.is_visible(".scale .against")
    page.fill("[name=opacity]", "0.25")
    assert layer.evaluate("layer => getComputedStyle(layer).opacity") == "0.25"


def test_worklist_of_predict_has_row_for_each_file_in_order_of_risk(open_page, pages):
    page = open_page(pages["worklist"])
    assert page.locator("tbody .name").all_inner_texts() == [HTML_FILE_NAME, "blank", "broken", "a mole"]
    assert "nearly blank" in page.inner_text("tbody") and "It is not a JPEG" in page.inner_text("tbody")
    assert page.locator("tbody img").count() == 3 and page.locator("tbody tr:first-child path").count() == 1
