import struct
import unicodedata
import zlib

import numpy as np
import pytest
from PIL import Image

from mdjax.data.file_discovery import find_images, find_masks, get_name_key
from mdjax.data.images import read_image, read_mask, read_thumbnail
from mdjax.errors import InputError
from mdjax.system.checksums import hash_file
from tests.support.datasets import (
    REAL_DATA,
    create_skin_image,
    save_image,
    write_images,
    write_masks,
    write_text_file,
)

IMAGE = np.random.default_rng(0).integers(0, 256, (31, 45, 3), dtype=np.uint8)
GRAY = IMAGE[..., 0]
MASK = np.hypot(*np.ogrid[-12:19, -20:25]) < 9
BITS = MASK.astype(np.uint8)


def create_palette_image(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(colors)
    return image


@pytest.mark.parametrize(
    ("name", "pixels", "expected"),
    [
        ("a.png", IMAGE, IMAGE),
        ("Родинка.BMP", IMAGE, IMAGE),
        ("a.webp", IMAGE, IMAGE),
        ("cmyk.tif", Image.fromarray(IMAGE).convert("CMYK"), IMAGE),
        ("alpha.png", np.dstack([IMAGE, BITS * 255]), IMAGE * BITS[..., None]),
        ("gray.png", GRAY, np.dstack([GRAY] * 3)),
        ("16-bit.png", GRAY.astype(np.uint16) * 257, np.dstack([GRAY] * 3)),
        ("16-bit.tif", (GRAY.astype(np.uint16) * 257).astype(">u2"), np.dstack([GRAY] * 3)),
        (
            "palette.png",
            create_palette_image(BITS, [9, 8, 7, 1, 2, 3]),
            np.where(MASK[..., None], [1, 2, 3], [9, 8, 7]),
        ),
    ],
)
def test_read_image_decodes_every_encoding(tmp_path, name, pixels, expected):
    image = read_image(str(save_image(tmp_path / name, pixels, lossless=True)))
    assert image.dtype == np.uint8
    np.testing.assert_array_equal(image, expected)
    assert read_thumbnail(tmp_path / name, 8)[0].mean() == pytest.approx(np.mean(expected @ [0.3, 0.59, 0.11]), abs=2)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_read_image_applies_exif_rotation_once(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    np.testing.assert_array_equal(read_image(save_image(tmp_path / name, IMAGE, exif=exif)), np.rot90(IMAGE, -1))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_read_thumbnail_returns_full_upright_shape(tmp_path, name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = save_image(tmp_path / name, create_skin_image(0, (101, 135)), exif=exif)
    assert read_thumbnail(path, 8)[1] == read_image(path).shape[:2] == ((135, 101) if orientation == 6 else (101, 135))


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("0-1.png", BITS),
        ("0-255.png", BITS * 255),
        ("1-bit.bmp", MASK),
        ("16-bit.png", BITS.astype(np.uint16) * 65535),
        ("rgb.png", np.dstack([BITS * 255] * 3)),
        ("blue.png", np.dstack([BITS * 0, BITS * 0, BITS * 128])),
        ("opaque.png", np.dstack([BITS * 255] * 3 + [np.full_like(BITS, 255)])),
        ("black-on-transparent.png", np.dstack([BITS * 0] * 3 + [BITS * 255])),
        ("lossy.jpg", BITS * 255),
        ("white-first.png", create_palette_image(1 - BITS, [255, 255, 255, 0, 0, 0])),
    ],
)
def test_read_mask_decodes_every_encoding(tmp_path, name, pixels):
    mask = read_mask(save_image(tmp_path / name, pixels))
    assert mask.dtype == bool
    np.testing.assert_array_equal(mask, MASK)


@pytest.mark.parametrize("level", [0, 1, 255])
def test_constant_mask_is_empty_or_full(tmp_path, level):
    assert read_mask(save_image(tmp_path / "a.png", np.full((5, 7), level, np.uint8))).mean() == bool(level)


@pytest.mark.parametrize("pixels", [IMAGE, BITS + np.roll(BITS, 1, axis=0)])
def test_read_mask_rejects_photograph_and_class_map(tmp_path, pixels):
    with pytest.raises(InputError, match="more than two classes"):
        read_mask(save_image(tmp_path / "a.png", pixels))


@pytest.mark.parametrize("read", [read_image, lambda path: read_thumbnail(path, 2)])
@pytest.mark.parametrize(
    "name", ["truncated.jpg", "progressive.jpg", "truncated.png", "truncated.bmp", "truncated.webp", "truncated.tif"]
)
def test_truncated_file_is_named(tmp_path, name, read):
    path = save_image(tmp_path / name, IMAGE, progressive=name == "progressive.jpg")
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=name):
        read(path)


def test_missing_file_and_text_file_are_named(tmp_path):
    with pytest.raises(InputError, match=r"gone\.jpg: No such file"):
        read_image(tmp_path / "gone.jpg")
    with pytest.raises(InputError, match=r"page\.jpg: is not a JPEG"):
        read_image(write_text_file(tmp_path / "page.jpg", "<html>"))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [10_001, 50_000])
def test_oversized_image_is_rejected_from_header(tmp_path, size):
    path = save_image(tmp_path / "huge.png", IMAGE)
    data = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", size, size) + data[24:29]
    path.write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(InputError, match="over 100 megapixels"):
        read_image(path)


def test_find_images_skips_masks_and_hidden_files(tmp_path):
    expected = ["a/1.JPG", "arm_lesion.png", "b/1.jpg"]
    write_images(
        tmp_path, *expected, "._x.jpg", ".cache/x.jpg", "x_superpixels.png", "x_Segmentation.png", "masks/x.png"
    )
    write_text_file(tmp_path / "notes.txt", "")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_images([tmp_path / "b/1.jpg", tmp_path]) == [tmp_path / name for name in expected]


def test_find_images_rejects_missing_path_and_empty_directory(tmp_path):
    with pytest.raises(InputError, match="gone: no such"):
        find_images([tmp_path / "gone"])
    with pytest.raises(InputError, match="contains no"):
        find_images([tmp_path])


def test_find_masks_indexes_by_image_stem(tmp_path):
    write_images(tmp_path, "mixed/a.jpg")
    write_masks(tmp_path, "mixed/a_Segmentation.png", "plain/b.png")
    assert find_masks(tmp_path / "mixed") == {"a": tmp_path / "mixed/a_Segmentation.png"}
    assert find_masks(tmp_path / "plain") == {"b": tmp_path / "plain/b.png"}
    write_masks(tmp_path, "mixed/a_mask.png")
    with pytest.raises(InputError, match="masks of the same image"):
        find_masks(tmp_path / "mixed")


def test_name_key_ignores_directory_extension_case_and_unicode_form():
    assert (
        get_name_key(unicodedata.normalize("NFD", r"C:\Fotos\MÜLLER.1.JPG"))
        == get_name_key("müller.1")
        != get_name_key("müller")
    )


def test_hash_file_is_sha256(tmp_path):
    assert hash_file(write_text_file(tmp_path / "a", "abc")).startswith("ba7816bf8f01cfea")


@pytest.mark.real_data
def test_real_palette_masks_are_not_inverted():
    def read_mode(path):
        with Image.open(path) as image:
            return image.mode

    paths = [path for path in sorted((REAL_DATA / "ham10000/masks").iterdir())[:600] if read_mode(path) == "P"]
    assert len(paths) > 5
    mean = np.mean([read_mask(path) for path in paths], axis=0)
    assert mean[225, 300] > 0.9 and mean[0, 0] < 0.1


def test_read_image_rotates_despite_mistyped_exif_tag(tmp_path):
    entries = struct.pack(">HHIHH", 0x112, 3, 1, 6, 0) + struct.pack(">HHI4s", 0x11A, 2, 3, b"72")
    exif = b"Exif\0\0MM\0*" + struct.pack(">IH", 8, 2) + entries + bytes(4)
    assert read_image(save_image(tmp_path / "a.jpg", np.zeros((8, 12, 3), np.uint8), exif=exif)).shape == (12, 8, 3)


def test_jpeg_with_early_end_marker_is_rejected(tmp_path):
    path = save_image(tmp_path / "a.jpg", np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] + b"\xff\xd9")
    for read in (read_image, lambda path: read_thumbnail(path, 32)):
        with pytest.raises(InputError, match="last rows are missing"):
            read(path)
