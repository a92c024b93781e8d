import io

import numpy as np
import pytest
from PIL import Image

from mdjax.data.file_discovery import find_images
from mdjax.data.images import read_image, read_thumbnail
from mdjax.errors import InputError
from tests.support.datasets import create_skin_image, write_dicom

IMAGE = np.asarray(create_skin_image(0, (48, 64)))
GRAY = IMAGE[..., 0].copy()


def encode_jpeg(**options):
    Image.fromarray(IMAGE).save(buffer := io.BytesIO(), "jpeg", quality=95, **options)
    return buffer.getvalue()


def test_isic_2020_dicom_matches_its_jpeg(tmp_path):
    path = write_dicom(tmp_path / "a.DCM", IMAGE, jpeg=encode_jpeg(subsampling="4:2:2"))
    np.testing.assert_array_equal(read_image(path), Image.open(io.BytesIO(encode_jpeg(subsampling="4:2:2"))))
    assert read_thumbnail(path, 4)[1] == (48, 64)
    assert find_images([tmp_path]) == [path]


@pytest.mark.filterwarnings("ignore:.*Photometric Interpretation")
@pytest.mark.parametrize(
    ("pixels", "color_space", "options", "expected"),
    [
        (IMAGE, "RGB", {}, IMAGE),
        (np.asarray(Image.fromarray(IMAGE).convert("YCbCr")), "YBR_FULL", {}, IMAGE),
        (IMAGE, "RGB", {"PlanarConfiguration": 1, "PixelData": IMAGE.transpose(2, 0, 1).tobytes()}, IMAGE),
        (IMAGE, "RGB", {"jpeg": encode_jpeg(keep_rgb=True)}, IMAGE),
        (IMAGE, "RGB", {"jpeg": encode_jpeg(subsampling=0)}, IMAGE),  # Mislabeled: the JPEG inside is YCbCr.
        (GRAY.astype(np.uint16) * 16, "MONOCHROME2", {"BitsStored": 12}, np.dstack([GRAY] * 3)),
        (255 - GRAY, "MONOCHROME1", {}, np.dstack([GRAY] * 3)),
    ],
)
def test_dicom_color_encodings_decode_to_rgb(tmp_path, pixels, color_space, options, expected):
    image = read_image(write_dicom(tmp_path / "a.dcm", pixels, color_space, **options))
    assert np.abs(image - expected.astype(float)).mean() < 2


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("color_space", "jpeg"), [("RGB", None), ("YBR_FULL_422", encode_jpeg())], ids=["raw", "jpeg"])
def test_truncated_dicom_is_named_in_one_line(tmp_path, color_space, jpeg):
    content = (path := write_dicom(tmp_path / "truncated.dcm", IMAGE, color_space, jpeg=jpeg)).read_bytes()
    for length in [*range(130, 600, 37), len(content) // 2, len(content) - 20]:
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"^\S+truncated\.dcm: is (corrupt|not a).*\.$"):
            read_image(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"jpeg": encode_jpeg()[:-300]}, "truncated"),
        ({"Rows": 10_001, "Columns": 10_001}, "over 100 megapixels"),
        ({"NumberOfFrames": 2}, "several frames"),
    ],
)
def test_unsupported_or_corrupt_dicom_is_rejected(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read_image(write_dicom(tmp_path / "a.dcm", IMAGE, "YBR_FULL", **options))
