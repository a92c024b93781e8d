"""Converts decoded pixels of any bit depth, color mode and ICC profile to 8-bit sRGB."""

from functools import lru_cache
from io import BytesIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from mdjax.errors import InputError

_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16)
# ITU-T H.273 codes of BT.709 (as in sRGB), "unspecified" and the two nearly identical BT.601 gamuts.
_SRGB_PRIMARIES = (1, 2, 5, 6)


def convert_to_srgb(image: Image.Image, name: object) -> Image.Image:
    """Returns `image` as 8-bit sRGB, with transparent pixels black. `name` identifies the file in errors."""
    transform = get_srgb_transform(image, name)
    image = convert_to_8_bits(image, name)
    if transform is not None:
        alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
        image = transform.apply((image if alpha is None else image.convert("RGBA")).convert(transform.input_mode))
        if alpha is not None:
            image.putalpha(alpha)
    return flatten_to_rgb(image)


def flatten_to_rgb(image: Image.Image) -> Image.Image:
    """Returns `image` in mode RGB, composited on black."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def convert_to_8_bits(image: Image.Image, name: object) -> Image.Image:
    """Scales 16-bit grayscale by its inferred bit depth. Pillow's own conversion would clip it at 255."""
    if not image.mode.startswith(("I", "F")):
        return image
    pixels = np.asarray(image)
    if image.mode == "F" or pixels.min() < 0 or pixels.max() > 65535:
        raise InputError(f"{name}: has float or 32-bit pixels. Save it with 8 or 16 bits per channel.")
    return Image.fromarray(scale_to_8_bits(pixels, infer_bit_depth(pixels)))


def infer_bit_depth(pixels: NDArray) -> int:
    """Returns the smallest sensor bit depth that holds `pixels`. Cameras store 10 to 14 bits unscaled in 16.

    >>> infer_bit_depth(np.array([0, 3000]))
    12
    """
    return next((depth for depth in _SENSOR_BIT_DEPTHS if int(pixels.max()) < 2**depth), 16)


def scale_to_8_bits(pixels: NDArray, bit_depth: int) -> NDArray[np.uint8]:
    """Maps the range [0, 2**bit_depth) to [0, 256)."""
    return (pixels >> (bit_depth - 8) if bit_depth >= 8 else pixels * (255 // (2**bit_depth - 1))).astype(np.uint8)


def get_srgb_transform(image: Image.Image, name: object) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform from the embedded ICC profile to sRGB, or None if the pixels are sRGB already."""
    if not (profile := image.info.get("icc_profile")):
        if (primaries := image.info.get("nclx_profile", {}).get("color_primaries", 1)) not in _SRGB_PRIMARIES:
            raise InputError(
                f"{name}: has wide-gamut color primaries (code {primaries}) and no ICC profile. Export it as sRGB."
            )
        return None
    try:
        return _build_srgb_transform(profile, "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode))
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError) as error:
        raise InputError(f"{name}: has a corrupt ICC color profile ({error}). Export it as sRGB.") from error


@lru_cache(maxsize=32)
def _build_srgb_transform(profile_bytes: bytes, base_mode: str) -> ImageCms.ImageCmsTransform | None:
    profile = ImageCms.ImageCmsProfile(BytesIO(profile_bytes))
    mode = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}.get(profile.profile.xcolor_space.strip())
    # Converting a file's mode can leave a stale profile, which viewers ignore. An RGB profile also covers gray.
    if mode is None or not (mode == base_mode or (mode == "RGB" and base_mode != "CMYK")):
        return None
    srgb, intent = ImageCms.createProfile("sRGB"), ImageCms.Intent.RELATIVE_COLORIMETRIC
    flags = ImageCms.Flags.BLACKPOINTCOMPENSATION
    transform = ImageCms.buildTransform(profile, srgb, mode, "RGB", intent, flags)
    # The many variants of the sRGB profile differ only by rounding, so their pixels are not converted.
    lattice = Image.fromarray(17 * np.indices((16, 16, 16), np.uint8).reshape(3, 64, 64).T).convert(mode)
    difference = np.asarray(transform.apply(lattice), int) - np.asarray(lattice.convert("RGB"))
    return None if np.abs(difference).mean() < 0.25 else transform
