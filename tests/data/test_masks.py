"""Masks with several classes, legends, COCO annotations and generated masks."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from PIL.PngImagePlugin import PngInfo
from scipy import ndimage

from mdjax.data.checks import check_data
from mdjax.data.examples import read_examples, read_examples_and_problems
from mdjax.data.generated_masks import read_mask_origin, write_generated_mask
from mdjax.data.images import compute_mask_digest, read_mask
from mdjax.errors import InputError
from tests.support.datasets import create_skin_image, save_image, write_text_file

LESION = np.hypot(*np.ogrid[-35:61, -50:78]) < 27
RULER = np.zeros_like(LESION)
RULER[80:90, 10:120] = True
BROWN, YELLOW = (102, 51, 0), (250, 250, 55)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=120)


@pytest.fixture(autouse=True)
def isolate_cache(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("mdjax.data.coco.user_cache_path", lambda _: directory)


def create_class_map(lesion_value, ruler_value):
    pixels = np.zeros(LESION.shape + np.shape(lesion_value), np.uint8)
    pixels[LESION], pixels[RULER] = lesion_value, ruler_value
    return pixels


def compute_iou(actual, expected):
    return (actual & expected).sum() / (actual | expected).sum()


@pytest.mark.parametrize(
    ("legend_name", "legend", "pixels"),
    [
        (
            "labelmap.txt",
            "# label:color\nbackground:0,0,0::\nmole:102,51,0::\nruler:250,250,55::",
            create_class_map(BROWN, YELLOW),
        ),
        ("label_colors.txt", "0 0 0 Void\n102 51 0 Skin lesion\n250 250 55 Hair", create_class_map(BROWN, YELLOW)),
        ("masks/_classes.csv", "Pixel Value, Class\n0, Hintergrund\n1, Fleck\n2, ink_marker", create_class_map(1, 2)),
        ("class_names.txt", "_background_\nruler\nmelanoma", create_class_map(2, 1)),
    ],
)
def test_legend_selects_lesion_class(tmp_path, legend_name, legend, pixels):
    path = save_image(tmp_path / "masks/a.png", pixels)
    digest = compute_mask_digest(path)
    write_text_file(tmp_path / legend_name, legend)
    np.testing.assert_array_equal(read_mask(path), LESION)
    assert compute_mask_digest(path) != digest
    assert not read_mask(save_image(path, (pixels.T * RULER.T).T)).any()


def test_unknown_class_is_rejected_and_unrelated_legend_is_ignored(tmp_path):
    write_text_file(tmp_path / "_classes.csv", "Pixel Value, Class\n0, background\n1, lesion\n2, globules")
    with pytest.raises(InputError, match='"globules"'):
        read_mask(save_image(tmp_path / "a.png", create_class_map(1, 2)))
    np.testing.assert_array_equal(read_mask(save_image(tmp_path / "b.png", create_class_map(255, 0))), LESION)


@pytest.mark.parametrize("name", ["lesion with hair", "Melanoma patch", "lesion_marker", "skin around lesion"])
def test_class_named_like_lesion_and_background_is_rejected(tmp_path, name):
    write_text_file(tmp_path / "class_names.txt", f"_background_\nnevus\n{name}\nartifact {name}\nnon-lesion")
    with pytest.raises(InputError, match=f'"{name}"'):
        read_mask(save_image(tmp_path / "a.png", create_class_map(1, 2)))
    for background_id in (3, 4):
        np.testing.assert_array_equal(
            read_mask(save_image(tmp_path / "a.png", create_class_map(1, background_id))), LESION
        )


@pytest.mark.parametrize("is_resized", [False, True])
@pytest.mark.parametrize("values", [(BROWN, YELLOW), ((255, 0, 0), (0, 255, 0)), (1, 255), (128, 255), (255, 200)])
def test_two_classes_without_legend_are_rejected(tmp_path, values, is_resized):
    image = Image.fromarray(create_class_map(*values))
    with pytest.raises(InputError, match=r"a\.png: has more than two classes.*values"):
        read_mask(save_image(tmp_path / "a.png", image.resize((200, 150)) if is_resized else image))


@pytest.mark.parametrize("options", [{}, {"icc_profile": b"odd"}])
@pytest.mark.parametrize("is_resized", [False, True])
def test_lossless_webp_is_read_like_png(tmp_path, is_resized, options):
    image = Image.fromarray(create_class_map(1, 255))
    image = image.resize((200, 150)) if is_resized else image
    with pytest.raises(InputError, match="has more than two classes"):
        read_mask(save_image(tmp_path / "a.webp", image, lossless=True, **options))
    path = save_image(tmp_path / "b.webp", create_class_map(1, 0), lossless=True, **options)
    np.testing.assert_array_equal(read_mask(path), LESION)


@pytest.mark.parametrize(("name", "quality"), [("a.jpg", 50), ("a.jpg", 75), ("a.jpg", 95), ("a.webp", 90)])
@pytest.mark.parametrize("size", [(128, 96), (256, 192)])
@pytest.mark.parametrize(
    "values", [((255, 0, 0), (0, 255, 0)), ((255,) * 3, (255, 0, 0)), ((255, 0, 0), (255,) * 3), (255, 180), (180, 255)]
)
def test_thin_second_class_in_small_lossy_mask_is_rejected(tmp_path, values, size, name, quality):
    pixels = create_class_map(values[0], 0)
    pixels[81:86, 10:120] = values[1]
    image = Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)
    with pytest.raises(InputError, match="has more than two classes"):
        read_mask(save_image(tmp_path / name, image, quality=quality))


def test_jpeg_with_dark_lesion_and_bright_ruler_is_rejected(tmp_path):
    with pytest.raises(InputError, match="has more than two classes"):
        read_mask(save_image(tmp_path / "a.jpg", create_class_map(1, 255), quality=90))


@pytest.mark.parametrize("name", ["a.jpg", "a.webp"])
@pytest.mark.parametrize("color", [255, (255, 0, 0), YELLOW])
def test_two_components_of_one_class_survive_compression(tmp_path, color, name):
    mask = read_mask(save_image(tmp_path / name, create_class_map(color, color), quality=50))
    assert compute_iou(mask, LESION | RULER) > 0.9


@pytest.mark.parametrize("has_palette", [False, True])
def test_void_boundary_is_not_lesion(tmp_path, has_palette):
    image = Image.fromarray(np.select([LESION, ndimage.binary_dilation(LESION, iterations=3)], [1, 255]).astype("u1"))
    if has_palette:
        image.putpalette([0, 0, 0, 128, 0, 0, *[9] * 3 * 253, 224, 224, 192])
    np.testing.assert_array_equal(read_mask(save_image(tmp_path / "a.png", image)), LESION)


@pytest.mark.parametrize("color", [255, (255, 255, 255), (250, 50, 83), (0, 0, 255)])
@pytest.mark.parametrize("quality", [30, 75, 95])
def test_compression_and_resizing_are_not_classes(tmp_path, color, quality):
    image = Image.fromarray(create_class_map(color, 0)).resize((384, 288), Image.Resampling.LANCZOS)
    with Image.open(jpeg := save_image(tmp_path / "a.jpg", image, quality=quality)) as decoded:
        paths = [jpeg, save_image(tmp_path / "b.png", image), save_image(tmp_path / "c.png", decoded)]
    for path in paths:
        assert compute_iou(read_mask(path), np.kron(LESION, np.ones((3, 3))) > 0) > 0.95


@seeded
@given(
    arrays(bool, st.tuples(st.integers(1, 12), st.integers(1, 12))),
    st.tuples(*[st.integers(0, 255)] * 3).filter(any),
    st.sampled_from(["a.png", "a.bmp", "a.tif"]),
    st.sampled_from(["RGB", "P", "red channel"]),
)
def test_any_single_color_on_black_gives_the_mask(tmp_path_factory, expected, color, name, mode):
    image = Image.fromarray(expected.astype(np.uint8))
    image.putpalette([0, 0, 0, *color])
    if mode == "red channel":
        image, expected = image.convert("RGB").getchannel("R"), expected & (color[0] > 0)
    path = save_image(tmp_path_factory.getbasetemp() / name, image.convert("RGB") if mode == "RGB" else image)
    np.testing.assert_array_equal(read_mask(path), expected)


@seeded
@given(
    arrays(st.sampled_from(["u1", "u2", "i4", "f4"]), st.tuples(st.integers(1, 9), st.integers(1, 9)))
    | arrays("u1", st.tuples(st.integers(1, 9), st.integers(1, 9), st.integers(2, 4))),
    st.sampled_from(["labelmap.txt", "_classes.csv", "class_names.txt"]),
    st.lists(st.sampled_from(["Pixel Value, Class", "1, a", "a:1,1,1", "background", "9" * 30]) | st.text()),
)
def test_any_pixels_and_legend_give_a_mask_or_input_error(tmp_path_factory, pixels, legend_name, lines):
    directory = tmp_path_factory.mktemp("pixels")
    write_text_file(directory / legend_name, "\n".join(lines))
    with suppress(InputError):
        mask = read_mask(save_image(directory / "a.tif", pixels))
        assert (mask.dtype, mask.shape) == (bool, pixels.shape[:2])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.bmp", "a.tif", "a.webp"])
def test_any_corrupt_file_gives_a_mask_or_input_error(tmp_path, name):
    rng, path = np.random.default_rng(0), save_image(tmp_path / name, create_class_map(255, 0)[::4, ::4])
    original = np.fromfile(path, np.uint8)
    for _ in range(150):
        content = original[: rng.choice([len(original), rng.integers(1, len(original))])].copy()
        content[rng.integers(min(200, len(content)), size=2)] = rng.integers(256, size=2)
        content.tofile(path)
        with suppress(InputError):
            assert read_mask(path).dtype == bool


@pytest.mark.parametrize(
    ("orientation", "severity", "angle"), [(3, "warning", "180 degrees"), (6, "error", "90 degrees")]
)
def test_mask_drawn_before_exif_rotation_is_named(tmp_path, orientation, severity, angle):
    def list_orientation_problems():
        return [problem for problem in check_data(tmp_path)[1] if "EXIF" in problem.message]

    (exif := Image.Exif())[0x0112] = orientation
    save_image(tmp_path / "a.jpg", create_skin_image(0, LESION.shape), exif=exif)
    save_image(tmp_path / "a_mask.png", LESION)
    (problem,) = list_orientation_problems()
    assert problem.severity == severity and angle in problem.message
    save_image(tmp_path / "a_mask.png", LESION, exif=exif)
    assert not list_orientation_problems()


def write_coco(path, segmentations):
    content = {
        "images": [{"id": 5, "file_name": "a.jpg", "height": 8, "width": 10}],
        "categories": [{"id": 0, "name": "project"}, {"id": 1, "name": "Nevus"}, {"id": 2, "name": "ruler"}],
        "annotations": [{"image_id": 5, "category_id": key, "segmentation": value} for key, value in segmentations],
    }
    write_text_file(path, json.dumps(content))


@pytest.mark.parametrize(
    "segmentation",
    [[[2, 1, 4, 1, 4, 3, 2, 3]], {"counts": [17, 3, 5, 3, 5, 3, 44]}, {"counts": "a035000W1"}],
)
def test_coco_segmentation_becomes_the_mask(tmp_path, segmentation):
    for index, split in enumerate(("train", "test")):
        save_image(tmp_path / split / "a.jpg", create_skin_image(index, (8, 10)))
    write_coco(tmp_path / "train/_annotations.coco.json", [(1, segmentation), (2, [[0, 6, 9, 6, 9, 7]])])
    write_coco(tmp_path / "test/_annotations.coco.json", [(1, {"counts": [0, 80]})])
    expected = np.zeros((8, 10), bool)
    expected[1:4, 2:5] = True
    test_mask, train_mask = map(read_mask, read_examples(tmp_path)["mask_path"])
    np.testing.assert_array_equal(train_mask, expected)
    assert test_mask.all()


@pytest.mark.parametrize("segmentation", [[[1, 2, 3]], {"counts": [5]}, {"counts": "~"}, [["x"]], []])
def test_unusable_coco_file_is_named(tmp_path, segmentation):
    save_image(tmp_path / "nv/a.jpg", create_skin_image(0, (8, 10)))
    write_coco(tmp_path / "instances.json", [(1, segmentation)])
    examples, problems = read_examples_and_problems(tmp_path)
    assert examples["mask_path"].tolist() == [""] and "instances.json" in problems[0].message


@pytest.mark.parametrize(
    "table", ["image,label\na,nv\nb,nv\nc,nv", "image,label,mask\na,nv,masks/a\nb,nv,masks/b\nc,nv,masks/c"]
)
def test_generated_mask_is_ground_truth_only_after_correction(tmp_path, table):
    (tmp_path / "masks").mkdir()
    for index, name in enumerate("abc"):
        save_image(tmp_path / f"{name}.jpg", create_skin_image(index, LESION.shape))
        write_generated_mask(tmp_path / f"masks/{name}.png", LESION)
    corrected_chunks, legacy_chunks = PngInfo(), PngInfo()
    with Image.open(tmp_path / "masks/b.png") as image:
        for key, value in image.text.items():
            corrected_chunks.add_text(key, value)
    legacy_chunks.add_text("Software", "mdjax segment")
    save_image(tmp_path / "masks/b.png", LESION | RULER, pnginfo=corrected_chunks)
    save_image(tmp_path / "masks/c.png", LESION, pnginfo=legacy_chunks)
    assert [read_mask_origin(tmp_path / f"masks/{name}.png") for name in "abc"] == ["generated", "user", "unverified"]
    examples, (problem,) = read_examples_and_problems(write_text_file(tmp_path / "labels.csv", table))
    assert examples["mask_path"].tolist() == ["", str(tmp_path / "masks/b.png"), ""]
    assert "generated" in problem.message and "a.png, masks/c.png" in problem.message


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_mask_in_unknown_directory_is_not_trained_on(tmp_path, name):
    save_image(tmp_path / "outlines" / name, create_class_map(255, 0))
    write_text_file(tmp_path / "labels.csv", "image,label\na,nv")
    assert "pixel values of a mask" in check_data(tmp_path)[1][0].message
