"""Effects of cameras and their software. Unless training varies them, a network learns them as a shortcut."""

from functools import cache
from io import BytesIO

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float, Real
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

FloatImage = Float[Array, "height width 3"]
Scalar = Real[Array, ""] | float

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
RGB_TO_YCBCR = np.stack([LUMA, (np.eye(3)[2] - LUMA) / 1.772, (np.eye(3)[0] - LUMA) / 1.402]).astype(np.float32)
JPEG_BLOCK_SIZE = 8
GAUSSIAN_RADIUS = 5
"""In pixels, which suffices for a sigma of up to 2."""


def adjust_saturation(image: FloatImage, factor: Scalar) -> FloatImage:
    """Scales the distance of each pixel from its luma by `factor`, so that 0 gives grayscale."""
    gray = (image @ LUMA)[..., None]
    return gray + factor * (image - gray)


def compute_field_of_view(shape: tuple[int, ...], radius: Scalar, edge_width: Scalar) -> Float[Array, "height width"]:
    """Returns 1 inside a centered circle and 0 outside it. Lengths are in units of half the longer side."""
    rows, columns = ((np.arange(size) - (size - 1) / 2) / (max(shape[:2]) / 2) for size in shape[:2])
    return jnp.clip(0.5 + (radius - np.hypot(rows[:, None], columns)) / edge_width, 0, 1)


def apply_unsharp_mask(image: FloatImage, amount: Scalar, sigma: Scalar) -> FloatImage:
    """Returns `image + amount * (image - gaussian_blur(image, sigma))`, so that an `amount` of -1 blurs."""
    kernel = jnp.exp(-((np.arange(-GAUSSIAN_RADIUS, GAUSSIAN_RADIUS + 1) / sigma) ** 2) / 2)
    kernel = kernel / kernel.sum()
    blurred = jnp.pad(image, [(GAUSSIAN_RADIUS, GAUSSIAN_RADIUS)] * 2 + [(0, 0)], "edge")
    for axis, size in enumerate(image.shape[:2]):
        # A banded matrix product: with shifted sums, XLA would recompute the first axis for each term of the second.
        band = sum(weight * jnp.eye(size, size + 2 * GAUSSIAN_RADIUS, offset) for offset, weight in enumerate(kernel))
        blurred = jnp.einsum(("ar,rcf->acf", "ac,rcf->raf")[axis], band, blurred, precision="highest")
    return image + amount * (image - blurred)


def simulate_jpeg(image: FloatImage, quality: Scalar) -> FloatImage:
    """Returns `image` after JPEG compression at `quality` in 1..100, with 4:2:0 chroma subsampling."""
    height, width, _ = image.shape
    padded = jnp.pad(image, [(0, -size % (2 * JPEG_BLOCK_SIZE)) for size in (height, width)] + [(0, 0)], "edge")
    planes = jnp.einsum("pf,rcf->prc", RGB_TO_YCBCR, padded - 128)
    scale = jnp.where(quality < 50, 50 / quality, 2 - quality / 50)
    luma_table, chroma_table = jnp.clip(jnp.round(scale * _get_quantization_tables()), 1, 255)
    subsampled = planes[1:].reshape(2, len(padded) // 2, 2, -1, 2).mean((2, 4))
    chroma = jax.image.resize(_quantize_dct_blocks(subsampled, chroma_table), planes[1:].shape, "linear")
    planes = jnp.concatenate([_quantize_dct_blocks(planes[:1], luma_table), chroma])
    return jnp.einsum("fp,prc->rcf", np.linalg.inv(RGB_TO_YCBCR), planes)[:height, :width] + 128


def _quantize_dct_blocks(
    planes: Float[Array, "planes height width"], table: Float[Array, "8 8"]
) -> Float[Array, "planes height width"]:
    basis = scipy.fft.dct(np.eye(JPEG_BLOCK_SIZE, dtype=np.float32), axis=0, norm="ortho")
    blocks = planes.reshape(len(planes), planes.shape[1] // JPEG_BLOCK_SIZE, JPEG_BLOCK_SIZE, -1, JPEG_BLOCK_SIZE)
    coefficients = jnp.einsum("ur,parbc,vc->pabuv", basis, blocks, basis)
    steps = jnp.broadcast_to(table, coefficients.shape)
    quantized = jnp.round(coefficients / steps) * steps
    return jnp.einsum("ur,pabuv,vc->parbc", basis, quantized, basis).reshape(planes.shape)


@cache
def _get_quantization_tables() -> Float[np.ndarray, "2 8 8"]:
    """Returns the JPEG standard's luma and chroma tables, which Pillow writes unscaled at quality 50."""
    Image.new("RGB", (1, 1)).save(file := BytesIO(), "JPEG", quality=50)
    return np.array(list(JpegImageFile(BytesIO(file.getvalue())).quantization.values()), np.float32).reshape(2, 8, 8)
