"""Marks the masks that `mdjax segment` writes, to distinguish them from ground truth and from a user's corrections."""

import hashlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from mdjax.data.images import read_mask
from mdjax.errors import InputError

SOFTWARE = "mdjax segment"
_DIGEST_KEY = "mdjax:pixel_sha256"


def write_generated_mask(path: Path, mask: NDArray[np.bool_], metadata: Mapping[str, str] | None = None) -> None:
    """Writes `mask` as a PNG of 0 and 255, with a hash of its pixels and `metadata` in text chunks."""
    chunks = PngInfo()
    for key, value in {"Software": SOFTWARE, _DIGEST_KEY: _hash_pixels(mask), **(metadata or {})}.items():
        chunks.add_text(key, value)
    Image.fromarray(mask * np.uint8(255)).save(path, "PNG", pnginfo=chunks, compress_type=zlib.Z_RLE)


def read_mask_origin(path: Path) -> Literal["generated", "unverified", "user"]:
    """Returns the origin of the pixels of the mask at `path`.

    "generated": they match the hash that `write_generated_mask` stored. "unverified": mdjax 0.1 wrote the file, with
    no hash, so an edit cannot be detected. "user": any other file, including a generated mask that was edited.
    """
    try:
        with Image.open(path, formats=["PNG"]) as image:
            software, digest = image.info.get("Software"), image.info.get(_DIGEST_KEY)
        if digest is not None:
            return "generated" if digest == _hash_pixels(read_mask(path)) else "user"
    except (OSError, ValueError, InputError, Image.DecompressionBombError):
        return "user"  # `read_mask` reports the cause when the mask is used.
    return "unverified" if software == SOFTWARE else "user"


def _hash_pixels(mask: NDArray[np.bool_]) -> str:
    """Hashes the binary mask, so that saving it in another color mode does not count as an edit."""
    return hashlib.sha256(str(mask.shape).encode() + np.packbits(mask).tobytes()).hexdigest()
