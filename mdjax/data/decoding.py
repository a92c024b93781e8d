"""Identifies and opens image files. Every decoder error becomes an InputError that names the file."""

import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import SEEK_CUR, BytesIO
from itertools import islice
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError

from mdjax.data.image_sizes import MAX_PIXELS
from mdjax.errors import InputError

_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")
_MAX_TIFF_PREVIEWS = 32
_MAX_WEBP_CHUNKS = 8
_LOSSLESS_KEY = "mdjax:lossless"
_TRANSPOSITIONS = {
    orientation: Image.Transpose[name]
    for orientation, name in enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
}
# Pillow's plugins have no common exception class.
_DECODER_ERRORS = (OSError, SyntaxError, ValueError, EOFError, TypeError, LookupError, RuntimeError, OverflowError)

# MAX_PIXELS replaces Pillow's warning, and `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)

FORMAT_NAMES = "JPEG, PNG, BMP, TIFF, WebP, HEIC or DICOM"
_HEADER_LENGTH = 132

_SIGNATURES = {
    "DICOM": rb".{128}DICM",
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n",
    "BMP": rb"BM.{4}\0{4}",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "WebP": rb"RIFF.{4}WEBP",
    "HEIC": rb".{4}ftyp(hei[cxms]|hev[cxms]|mif1|msf1)",
}
_SIGNATURE = re.compile(b"|".join(b"(?P<%s>%s)" % (name.encode(), body) for name, body in _SIGNATURES.items()), re.S)


@contextmanager
def open_image(path: str | Path, content: bytes | None = None) -> Iterator[Image.Image]:
    """Yields the unloaded image in `content`, or else at `path`. Errors in the block are attributed to the file."""
    try:
        with Path(path).open("rb") if content is None else BytesIO(content) as file:
            image = _open_by_content(file, path)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if _has_multiple_frames(image):
                raise InputError(f"{path}: has several pages or frames. Save each image in its own file.")
            yield image
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(f"{path}: has over {MAX_PIXELS // 10**6} megapixels. Crop it or scale it down.") from error
    except UnidentifiedImageError as error:
        raise InputError(f"{path}: is not a {FORMAT_NAMES} image. Convert it to one of these.") from error
    except (*_DECODER_ERRORS, struct.error) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"{path}: {reason}. Check the path and its permissions.") from error
        raise InputError(f"{path}: is corrupt: {' '.join(str(error).split())}. Copy it again.") from error


def load_pixels(image: Image.Image, name: object) -> None:
    """Decodes `image` in place, and raises for two kinds of data loss that Pillow does not report."""
    is_16_bit_color = any(re.search("(RGB[AaX]?|LA);16", str(tile.args)) for tile in getattr(image, "tile", ())[:1])
    image.load()
    if image.format in ("JPEG", "MPO"):
        # If the data ends early with an end marker, libjpeg fills the remaining rows with the value 128.
        first, last = (np.asarray(image.crop((0, row, image.width, row + 1))) for row in (0, image.height - 1))
        if (last == 128).all() and not (first == 128).all():
            raise EOFError("its last rows are missing")
    # Pillow keeps only the high byte of 16-bit color, so the low bits are not available for rescaling.
    if is_16_bit_color and (high_byte := int(np.asarray(image)[..., :3].max())) < 64:
        raise InputError(
            f"{name}: has 16-bit color channels with no value above {256 * high_byte + 255:,} of 65,535. "
            "Rescale it to the full range, or save it with 8 bits per channel."
        )


def get_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation from 1 (upright) to 8. Pillow applies and resets a TIFF's while loading it."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in _TRANSPOSITIONS else 1


def decode_upright(path: str | Path, content: bytes | None = None) -> Image.Image:
    """Returns the decoded image in its stored color mode, with its EXIF orientation applied."""
    with open_image(path, content) as image:
        load_pixels(image, path)
        upright = apply_orientation(image, get_orientation(image))
        upright.format = image.format
        return upright


def apply_orientation(image: Image.Image, orientation: int) -> Image.Image:
    """Returns `image` upright. `ImageOps.exif_transpose` rewrites the EXIF, which fails on a tag of the wrong type."""
    return image if orientation == 1 else image.transpose(_TRANSPOSITIONS[orientation])


def _open_by_content(file: BinaryIO, name: object) -> Image.Image:
    """Selects the decoder by signature. pydicom and pillow-heif are slow to import, so they load lazily."""
    file_format = _identify_format(file.read(_HEADER_LENGTH))
    file.seek(0)
    if file_format == "DICOM":
        from mdjax.data.dicom import open_dicom

        return open_dicom(file, name)
    if file_format == "HEIC":
        from pillow_heif import HeifImageFile

        return HeifImageFile(file)
    is_lossless_webp = file_format == "WebP" and _is_lossless_webp(file)
    image = Image.open(file, formats=_PILLOW_FORMATS)
    if is_lossless_webp:
        image.info[_LOSSLESS_KEY] = True
    return image


def _is_lossless_webp(file: BinaryIO) -> bool:
    """Returns whether the bitstream is in a VP8L chunk, which Pillow does not expose. Rewinds `file`."""
    file.seek(12)
    for _ in range(_MAX_WEBP_CHUNKS):
        header = file.read(8)
        if header[:3] == b"VP8" and header[:4] != b"VP8X":
            break
        size = int.from_bytes(header[4:], "little")
        file.seek(size + size % 2, SEEK_CUR)
    file.seek(0)
    return header[:4] == b"VP8L"


def is_lossy(image: Image.Image) -> bool:
    """Returns whether the compression of the decoded `image` may have changed its pixel values."""
    return image.format in ("JPEG", "MPO", "WEBP", "HEIF") and _LOSSLESS_KEY not in image.info


def _has_multiple_frames(image: Image.Image) -> bool:
    """Ignores previews: the extra frames of an MPO file, and the reduced-resolution pages of a TIFF."""
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return False
    if image.format != "TIFF":
        return True
    pages = islice(ImageSequence.Iterator(image), _MAX_TIFF_PREVIEWS + 2)
    is_preview = [page.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1 for page in pages][1:]
    image.seek(0)
    return not all(is_preview) or len(is_preview) > _MAX_TIFF_PREVIEWS


def _identify_format(header: bytes) -> str | None:
    """Returns the supported format of a file that starts with `header`, its first `_HEADER_LENGTH` bytes."""
    return match.lastgroup if (match := _SIGNATURE.match(header)) else None


def has_image_content(path: Path) -> bool:
    """Returns whether `path` is a regular file that starts like a supported image, whatever its name."""
    if path.name.upper() == "DICOMDIR" or not path.is_file():  # DICOMDIR is the index of an export, with no pixels.
        return False
    try:
        with path.open("rb") as file:
            return _identify_format(file.read(_HEADER_LENGTH)) is not None
    except OSError:
        return True  # It may be an image, so it must be reported rather than skipped.
