"""Decodes the image in a DICOM file."""

import warnings
from io import BytesIO
from typing import BinaryIO

import pydicom
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from pydicom.encaps import generate_frames
from pydicom.pixels import apply_color_lut
from pydicom.uid import JPEGBaseline8Bit

from mdjax.data.colors import infer_bit_depth, scale_to_8_bits
from mdjax.data.image_sizes import MAX_PIXELS
from mdjax.errors import InputError

# `_decode_pixels` raises for such a file.
warnings.filterwarnings("ignore", message="End of file reached before delimiter")


def open_dicom(file: BinaryIO, name: object) -> Image.Image:
    """Returns the image in `file`. Raises ValueError if it is corrupt, and InputError if it is unsupported."""
    try:
        header = pydicom.dcmread(file, stop_before_pixels=True)
        if header.get("Rows", 0) * header.get("Columns", 0) > MAX_PIXELS:
            raise Image.DecompressionBombError
        if int(header.get("NumberOfFrames") or 1) > 1 or header.get("PixelRepresentation"):
            raise InputError(f"{name}: has several frames or signed pixels; expected one unsigned image. Export PNG.")
        file.seek(0)
        image = _decode_pixels(pydicom.dcmread(file), name)
        if profile := header.get("ICCProfile"):
            image.info["icc_profile"] = profile
        return image
    except (InputError, Image.DecompressionBombError):
        raise
    except Exception as error:  # pydicom has no exception class for corrupt files.
        raise ValueError(" ".join(str(error).split()).rstrip(".")) from error


def _decode_pixels(dataset: pydicom.Dataset, name: object) -> Image.Image:
    if "PixelData" not in dataset:
        raise ValueError("its pixels are missing or truncated")
    syntax, color_space = dataset.file_meta.TransferSyntaxUID, dataset.PhotometricInterpretation
    if syntax == JPEGBaseline8Bit and color_space.startswith(("YBR_FULL", "RGB")):
        # As in ISIC 2020: an encapsulated JPEG file, which Pillow converts to RGB like any other.
        jpeg = JpegImageFile(BytesIO(next(generate_frames(dataset.PixelData, number_of_frames=1))))
        if color_space != "RGB" or _declares_color_space(jpeg, name):
            return jpeg
    if not pydicom.pixels.get_decoder(syntax).is_available:
        raise InputError(f"{name}: is compressed as {syntax.name}, which needs pylibjpeg. Install that, or export PNG.")
    pixels, bit_depth = dataset.pixel_array, dataset.BitsStored  # pydicom converts YCbCr to RGB.
    if color_space == "PALETTE COLOR":
        pixels = apply_color_lut(pixels, dataset)
        bit_depth = 8 * pixels.itemsize
    # Converters declare the container's 16 bits, whatever the sensor had.
    levels = scale_to_8_bits(pixels, infer_bit_depth(pixels) if bit_depth == 16 else bit_depth)
    return Image.fromarray(255 - levels if color_space == "MONOCHROME1" else levels)


def _declares_color_space(jpeg: JpegImageFile, name: object) -> bool:
    """Returns whether the JPEG stream overrides the tag RGB, which many writers set whatever the stream holds."""
    ids, horizontal_sampling, vertical_sampling, quantization_tables = zip(*jpeg.layer, strict=True)
    is_subsampled = len(set(zip(horizontal_sampling, vertical_sampling, strict=True))) > 1  # Only chroma is.
    if is_subsampled or bytes(ids) == b"RGB" or jpeg.info.keys() & {"jfif", "adobe"}:
        return True
    if len(set(quantization_tables)) > 1:
        raise InputError(
            f"{name}: has PhotometricInterpretation RGB, but its JPEG is quantized like YCbCr. "
            "Set the tag to YBR_FULL if it is, or export PNG."
        )
    return False
