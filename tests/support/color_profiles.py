"""An Adobe RGB profile, and a reference conversion from it to sRGB."""

import struct

import numpy as np
from PIL import ImageCms

# Columns are the D50 XYZ of the red, green and blue primaries.
ADOBE_PRIMARIES = np.array([[0.6097, 0.2053, 0.1492], [0.3111, 0.6257, 0.0632], [0.0195, 0.0609, 0.7446]])
SRGB_PRIMARIES = np.array([[0.4361, 0.3851, 0.1431], [0.2225, 0.7169, 0.0606], [0.0139, 0.0971, 0.7141]])
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def create_adobe_rgb_profile():
    """Replaces the primaries of the sRGB profile, and keeps its transfer curve."""
    profile = bytearray(SRGB_PROFILE)
    for tag, primary in zip((b"rXYZ", b"gXYZ", b"bXYZ"), ADOBE_PRIMARIES.T, strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 2**16) for value in primary))
    return bytes(profile)


def convert_adobe_to_srgb(pixels):
    encoded = pixels / 255
    linear = np.where(encoded > 0.04045, ((encoded + 0.055) / 1.055) ** 2.4, encoded / 12.92)
    linear = (linear @ np.linalg.solve(SRGB_PRIMARIES, ADOBE_PRIMARIES).T).clip(0, 1)
    return 255 * np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
