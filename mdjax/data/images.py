"""Reads images and masks. Pillow is the only decoder, as decoders differ in their pixel values."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, UInt8
from numpy.typing import NDArray
from PIL import Image

from mdjax.data import colors
from mdjax.data.decoding import apply_orientation, decode_upright, get_orientation, load_pixels, open_image
from mdjax.data.legends import find_legend
from mdjax.data.mask_values import extract_lesion
from mdjax.errors import InputError
from mdjax.system.checksums import hash_file

logger = logging.getLogger(__name__)

ImageArray = UInt8[np.ndarray, "height width 3"]
Mask = Bool[np.ndarray, "height width"]
ImageLike = ImageArray | Image.Image
"""Copying a large image to NumPy takes as long as downsampling it, so decoded files stay Pillow images."""

_ORIENTATION_NAMES = {
    2: "mirrored left to right",
    3: "rotated by 180 degrees",
    4: "mirrored top to bottom",
    5: "mirrored and rotated by 270 degrees",
    6: "rotated by 90 degrees",
    7: "mirrored and rotated by 90 degrees",
    8: "rotated by 270 degrees",
}


class ImageSummary(NamedTuple):
    thumbnail: NDArray[np.float32]
    """Grayscale [size, size] of the upright image, without color management."""
    shape: tuple[int, int]
    """(height, width) of the upright image."""
    orientation: int
    inferred_bit_depth: int | None
    """Set for a 16-bit file whose values fit in fewer bits."""
    is_binary: bool
    """Whether it has the pixels of a mask rather than of a photograph."""


def read_image(path: str | Path) -> NDArray[np.uint8]:
    """Returns the upright image as sRGB uint8 [height, width, 3]. Transparent pixels are black.

    Raises InputError if the file is missing, corrupt or unsupported.

    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as directory:
    ...     Image.new("L", (3, 2), 200).save(path := Path(directory, "gray.png"))
    ...     image = read_image(path)
    >>> image.shape, image[0, 0]
    ((2, 3, 3), array([200, 200, 200], dtype=uint8))
    """
    return np.array(open_rgb_image(path))


def open_rgb_image(path: str | Path) -> Image.Image:
    """Returns `read_image(path)` as a Pillow image, which saves the copy to NumPy."""
    return colors.convert_to_srgb(decode_upright(path), path)


def decode_image(content: bytes) -> NDArray[np.uint8]:
    """Returns `read_image` of a file with the bytes `content`."""
    name = "Encoded image"
    return np.array(colors.convert_to_srgb(decode_upright(name, content), name))


def read_thumbnail(path: str | Path, size: int) -> tuple[NDArray[np.float32], tuple[int, int]]:
    """Returns the `thumbnail` and `shape` of `summarize_image`."""
    return summarize_image(path, size)[:2]


def summarize_image(path: str | Path, size: int) -> ImageSummary:
    """Returns a thumbnail and metadata, and raises where `read_image` would. JPEGs decode at down to 1/8 scale."""
    with open_image(path) as image:
        colors.get_srgb_transform(image, path)  # Raises for a corrupt profile.
        full_size = image.size
        applied_orientation = get_orientation(image) if image.format == "TIFF" else 1
        # A HEIC's draft is its embedded preview, which would not reveal a corrupt image.
        reduced_decoding = None if image.format == "HEIF" else image.draft("L", (size, size))
        load_pixels(image, path)
        width, height = full_size if reduced_decoding else image.size
        pending_orientation = get_orientation(image)
    gray = (image if reduced_decoding else colors.flatten_to_rgb(colors.convert_to_8_bits(image, path))).convert("L")
    box = reduced_decoding[1] if reduced_decoding else None
    thumbnail = gray.convert("F").resize((size, size), Image.Resampling.BICUBIC, box, reducing_gap=3)
    bit_depth = colors.infer_bit_depth(np.asarray(image)) if image.mode.startswith("I") else 16
    return ImageSummary(
        np.asarray(apply_orientation(thumbnail, pending_orientation)),
        (width, height) if pending_orientation >= 5 else (height, width),
        max(applied_orientation, pending_orientation),
        bit_depth if bit_depth < 16 else None,
        _is_binary(gray),
    )


def read_mask(path: str | Path) -> NDArray[np.bool_]:
    """Returns the lesion as bool [height, width]: the bright region, or the lesion classes of an adjacent legend.

    Raises InputError where `read_image` would, and if the mask has several classes and no legend.

    >>> from tempfile import TemporaryDirectory
    >>> with TemporaryDirectory() as directory:
    ...     Image.fromarray(np.uint8([[0, 255, 0]])).save(path := Path(directory, "mask.png"))
    ...     read_mask(path)
    array([[False,  True, False]])
    """
    return extract_lesion(decode_upright(path), find_legend(Path(path)), path)


def read_mask_with_shape(
    path: str | Path, image_shape: tuple[int, ...] | None, orientation: int = 1
) -> NDArray[np.bool_]:
    """`read_mask`, for an image with this upright (height, width), if known, and this EXIF `orientation`."""
    mask = read_mask(path)
    if not image_shape or mask.shape == image_shape:
        return mask
    mismatch = f"{path}: is {mask.shape[1]}x{mask.shape[0]}, but its image is {image_shape[1]}x{image_shape[0]}"
    if mask.shape[::-1] == image_shape and orientation >= 5:
        raise InputError(
            f"{mismatch} after EXIF orientation {orientation} ({_ORIENTATION_NAMES[orientation]} clockwise). "
            "The mask was drawn before that rotation: rotate it too, or remove the image's orientation tag."
        )
    raise InputError(f"{mismatch}. Save the mask at the image's size.")


def read_mask_for_image(path: str | Path, image_path: str | Path) -> NDArray[np.bool_]:
    """`read_mask`, validated against the size and EXIF orientation of the image at `image_path`."""
    summary = summarize_image(image_path, 1)
    mask = read_mask_with_shape(path, summary.shape, summary.orientation)
    if ambiguity := describe_orientation_ambiguity(path, summary):
        logger.warning(f"{path}: {ambiguity}.")
    return mask


def describe_orientation_ambiguity(mask_path: str | Path, image: ImageSummary) -> str:
    """Returns a warning if the mask's size fits both the stored and the upright pixels of `image`, or else ""."""
    if image.orientation == 1 or (image.orientation >= 5 and image.shape[0] != image.shape[1]):
        return ""
    with open_image(mask_path) as mask:
        if get_orientation(mask) == image.orientation:
            return ""
    return (
        f"its image has EXIF orientation {image.orientation} ({_ORIENTATION_NAMES[image.orientation]}), and the mask "
        "is read as drawn after that rotation. If it was drawn before, remove the image's orientation tag"
    )


def is_mask_inverted(mask: NDArray[np.bool_]) -> bool:
    """Returns whether `mask` is true on its whole boundary but not everywhere: no lesion encloses a patch of skin."""
    return bool(mask[[0, -1]].all() and mask[:, [0, -1]].all() and not mask.all())


def compute_mask_digest(path: str | Path) -> str:
    """Returns a key for everything that `read_mask(path)` depends on: the file and its legend."""
    legend = find_legend(Path(path))
    return hash_file(path) + ("" if legend is None else hash_file(legend.path))


def _is_binary(gray: Image.Image) -> bool:
    """Detects black with up to three flat values, or black and white with JPEG noise."""
    histogram = np.array(gray.histogram()) / (gray.width * gray.height)
    black, white = histogram[:16].sum(), histogram[240:].sum()
    has_few_values = histogram[0] > 0 and 2 <= np.count_nonzero(histogram) <= 4
    return bool(has_few_values or (min(black, white) > 0.01 and black + white > 0.9))


def resample_image(image: np.ndarray | Image.Image, shape: tuple[int, ...]) -> np.ndarray:
    """`views.geometry.resize` on the host, for uint8 or float32. A large image is first averaged in blocks."""
    return np.asarray(to_pillow_image(image).resize((shape[1], shape[0]), Image.Resampling.BILINEAR, reducing_gap=2))


def resample_mask(mask: Mask, shape: tuple[int, ...]) -> np.ndarray:
    """Returns the lesion fraction of each pixel, in [0, 1], after resizing `mask` to `shape`."""
    return resample_image(mask * np.uint8(255), shape) / np.float32(255)


def to_pillow_image(image: np.ndarray | Image.Image) -> Image.Image:
    return image if isinstance(image, Image.Image) else Image.fromarray(image)
