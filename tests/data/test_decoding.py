"""Color profiles, bit depths, containers and multi-frame files."""

import struct
import zlib
from io import BytesIO

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from mdjax.data.checks import check_data
from mdjax.data.examples import read_examples
from mdjax.data.images import decode_image, read_image, read_thumbnail
from mdjax.errors import InputError
from tests.support.color_profiles import SRGB_PROFILE, convert_adobe_to_srgb, create_adobe_rgb_profile
from tests.support.datasets import create_skin_image, save_image, write_dicom, write_text_file

IMAGE = np.asarray(create_skin_image(0, (48, 64)))
GRAY = IMAGE[..., 0].copy()
READERS = [read_image, lambda path: read_thumbnail(path, 8)]


def encode(pixels, file_format, **options):
    Image.fromarray(pixels).save(buffer := BytesIO(), file_format, **options)
    return buffer.getvalue()


def write_heic(path, **options):
    pillow_heif.from_pillow(Image.fromarray(IMAGE)).save(path, quality=-1, chroma=444, **options)
    return path


def write_16_bit_png(path, pixels, color_type=2):
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, color_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


@pytest.mark.parametrize("extension", ["png", "tif", "webp", "dcm", "heic"])
def test_read_image_converts_icc_profile_to_srgb(tmp_path, extension):
    path, profile = tmp_path / f"a.{extension}", create_adobe_rgb_profile()
    if extension == "dcm":
        write_dicom(path, IMAGE, "RGB", ICCProfile=profile)
    elif extension == "heic":
        write_heic(path, icc_profile=profile)
    else:
        save_image(path, IMAGE, icc_profile=profile, lossless=True)
    expected = convert_adobe_to_srgb(IMAGE)
    assert np.abs(expected - IMAGE).mean() > 4
    assert np.abs(read_image(path) - expected).mean() < 1
    np.testing.assert_array_equal(decode_image(path.read_bytes()), read_image(path))


def test_icc_conversion_follows_rotation_and_keeps_transparency(tmp_path):
    alpha = np.where(GRAY > 170, 255, 0).astype(np.uint8)
    (exif := Image.Exif())[0x0112] = 6
    path = save_image(tmp_path / "a.png", np.dstack([IMAGE, alpha]), icc_profile=create_adobe_rgb_profile(), exif=exif)
    expected = np.rot90(convert_adobe_to_srgb(IMAGE) * (alpha[..., None] > 0), -1)
    assert np.abs(read_image(path) - expected).max() < 2


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_srgb_profile_leaves_pixels_unchanged(tmp_path, mode):
    image = Image.fromarray(IMAGE).convert(mode)
    tagged, untagged = (
        save_image(tmp_path / "a.jpg", image, icc_profile=SRGB_PROFILE),
        save_image(tmp_path / "b.jpg", image),
    )
    np.testing.assert_array_equal(read_image(tagged), read_image(untagged))


@pytest.mark.parametrize("read", READERS)
def test_unusable_color_metadata_is_rejected(tmp_path, read):
    with pytest.raises(InputError, match=r"a\.jpg: has a corrupt ICC"):
        read(save_image(tmp_path / "a.jpg", IMAGE, icc_profile=b"truncated"))
    with pytest.raises(InputError, match="wide-gamut"):
        read(write_heic(tmp_path / "a.heic", color_primaries=9))


def test_heic_is_listed_and_rotated_once(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    write_heic(tmp_path / "a.HEIC", exif=exif.tobytes())
    (path,) = read_examples(write_text_file(tmp_path / "labels.csv", "image,label\na.HEIC,mel\n"))["path"]
    assert np.abs(read_image(path) - np.rot90(IMAGE, -1).astype(float)).mean() < 1
    assert read_thumbnail(path, 8)[1] == (64, 48)


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14])
def test_unscaled_sensor_values_are_scaled_and_reported(tmp_path, bit_depth):
    pixels = GRAY.astype(np.uint16) << (bit_depth - 8)
    for path in (
        save_image(tmp_path / "nv/a.png", pixels),
        write_dicom(tmp_path / "b.dcm", pixels, "MONOCHROME2", BitsStored=16),
    ):
        np.testing.assert_array_equal(read_image(path)[..., 0], GRAY)
    (tmp_path / "b.dcm").unlink()
    assert any(f"read as {bit_depth}-bit" in problem.message for problem in check_data(tmp_path)[1])


@pytest.mark.parametrize("read", READERS)
def test_48_bit_color_must_fill_its_range(tmp_path, read):
    np.testing.assert_array_equal(read_image(write_16_bit_png(tmp_path / "a.png", IMAGE * np.uint16(257))), IMAGE)
    with pytest.raises(InputError, match="16-bit color channels"):
        read(write_16_bit_png(tmp_path / "b.png", IMAGE * np.uint16(16)))


def test_16_bit_gray_with_alpha_must_fill_its_range(tmp_path):
    pixels = np.dstack([GRAY * np.uint16(16), np.full(GRAY.shape, 65535)])
    with pytest.raises(InputError, match="16-bit color channels"):
        read_image(write_16_bit_png(tmp_path / "a.png", pixels, color_type=4))


@pytest.mark.parametrize("read", READERS)
@pytest.mark.parametrize("name", ["a.tif", "a.png", "a.webp"])
def test_multi_page_file_is_rejected(tmp_path, name, read):
    with pytest.raises(InputError, match=f"{name}: has several pages"):
        read(
            save_image(
                tmp_path / name,
                IMAGE,
                save_all=True,
                append_images=[create_skin_image(1, (48, 64)), create_skin_image(2, (48, 64))],
            )
        )


def test_tiff_preview_page_is_ignored(tmp_path):
    preview = Image.fromarray(IMAGE).reduce(4)
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    path = save_image(tmp_path / "a.tif", IMAGE, save_all=True, append_images=[preview])
    np.testing.assert_array_equal(read_image(path), IMAGE)


@pytest.mark.parametrize("read", READERS)
def test_truncated_multi_picture_jpeg_is_rejected(tmp_path, read):
    path = save_image(
        tmp_path / "a.jpg",
        create_skin_image(0),
        format="MPO",
        save_all=True,
        append_images=[create_skin_image(0).reduce(4)],
        quality=95,
    )
    assert read_image(path).shape == (150, 200, 3)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] + b"\xff\xd9")
    with pytest.raises(InputError, match="last rows are missing"):
        read(path)


def test_dicom_tagged_rgb_follows_its_jpeg_stream(tmp_path):
    def write_without_jfif(subsampling):
        jpeg = encode(IMAGE, "JPEG", quality=95, subsampling=subsampling)
        return write_dicom(tmp_path / "a.dcm", IMAGE, "RGB", jpeg=jpeg[:2] + jpeg[jpeg.index(b"\xff\xdb") :])

    assert np.abs(read_image(write_without_jfif("4:2:0")) - IMAGE.astype(float)).mean() < 2
    with pytest.raises(InputError, match="RGB, but its JPEG is quantized like YCbCr"):
        read_image(write_without_jfif("4:4:4"))


def test_thumbnail_is_upright(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    rotated, upright = (
        save_image(tmp_path / "a.png", IMAGE, exif=exif),
        save_image(tmp_path / "b.png", np.rot90(IMAGE, -1)),
    )
    np.testing.assert_allclose(read_thumbnail(rotated, 16)[0], read_thumbnail(upright, 16)[0], atol=0.01)


@pytest.mark.parametrize(("height", "width"), [(1, 1), (1, 65_000), (50, 20_000), (7, 12)])
def test_check_names_degenerate_size(tmp_path, height, width):
    save_image(tmp_path / "nv/a.png", np.full((height, width, 3), 150, np.uint8))
    severity, message = check_data(tmp_path)[1][0]
    assert severity == "error" and f"a.png: is {width}x{height}" in message
