"""Samples a window's pixels conditionally on those around it. Images are [height, width, channels] in 0..255."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, ArrayLike, Float, Int, Num, PRNGKeyArray

from mdjax.errors import InputError
from mdjax.system.blas import use_one_blas_thread

PADDING = 2
MAX_WINDOW = 64
# The ridge is the variance of uint8 quantization, which keeps a constant image's covariance invertible, plus a
# fraction of the image's variance, which dominates the rounding of the stored covariance to float32.
_RIDGE = 1 / 12
_RELATIVE_RIDGE = 1e-5
_TEXTURE_LAG = 4
"""In pixels: about the mean distance from a pixel of the paper's window to its boundary."""

Sampler = Callable[
    [PRNGKeyArray, Float[Array, "height width channels"], Int[Array, "2"], int],
    Float[Array, "samples window window channels"],
]
"""`sampler(key, image, corner, samples)` returns replacements for the window whose top left pixel is `corner`."""


class PatchGaussian(NamedTuple):
    """A stationary Gaussian along each of three independent color axes, so that one fit covers every window size.

    `autocovariance[axis, dy, dx]` is the covariance of two pixels `dy` rows and `dx` columns apart.
    The field names are keys in `weights.safetensors`.
    """

    mean: Float[np.ndarray | Array, " channels"]
    autocovariance: Float[np.ndarray | Array, "channels lags lags"]
    color_axes: Float[np.ndarray | Array, "channels channels"] | None = None
    """Orthonormal columns. None stands for the channels themselves, as in models of format 1."""

    @property
    def max_window(self) -> int:
        return self.autocovariance.shape[-1] - 2 * PADDING


def fit_patch_gaussian(images: Num[np.ndarray | Array, "images height width channels"] | Sequence) -> PatchGaussian:
    """Fits a stationary Gaussian to all patches of `images`. A few hundred training images are sufficient.

    The autocovariance is that of the images extended by mirroring. It is the transform of a power spectrum, so every
    covariance matrix built from it is positive semi-definite. The color axes are the principal axes of the differences
    between nearby pixels, so that a sample's texture has the colors of the images' texture.

    Args:
        images: [count, height, width, channels] in 0..255, of any numeric dtype. Height and width must exceed 4.

    Returns:
        The `mean`, [channels], `autocovariance`, [channels, lags, lags], where `lags` is min(68, height, width), and
        `color_axes`, [channels, channels].

    >>> gaussian = fit_patch_gaussian(np.full((2, 12, 16, 3), 100, np.uint8))
    >>> gaussian.mean.tolist(), gaussian.autocovariance.shape
    ([100.0, 100.0, 100.0], (3, 12, 12))
    """
    images = np.asarray(images)
    if images.ndim != 4 or len(images) == 0 or min(images.shape[1:3]) <= 2 * PADDING:
        raise InputError(
            f"images must be [count, height, width, channels], with count > 0 and height and width > {2 * PADDING}; "
            f"got shape {images.shape}."
        )
    image_count, height, width, _ = images.shape
    # NumPy is several times faster at reducing one leading axis than three.
    mean = images.mean(axis=0, dtype=np.float64).mean(axis=(0, 1)).astype(np.float32)
    if not np.isfinite(mean).all():
        raise InputError("images must be finite to fit a PatchGaussian; got NaN or infinite pixels.")

    color_axes = _fit_color_axes(images)
    # The cosine transform is the Fourier transform of the mirrored image.
    power = np.zeros((len(mean), height, width))
    for image in images:
        planes = np.tensordot(color_axes, image.astype(np.float32) - mean, axes=(0, 2))
        power += scipy.fft.dctn(planes, axes=(1, 2), norm="ortho") ** 2

    lags = np.arange(min(MAX_WINDOW + 2 * PADDING, height, width))
    row_basis, column_basis = (np.cos(np.pi * np.outer(lags, np.arange(size)) / size) for size in (height, width))
    autocovariance = row_basis @ power @ column_basis.T / (image_count * height * width)
    return PatchGaussian(mean, autocovariance.astype(np.float32), color_axes)


@use_one_blas_thread()
def conditional_sampler(gaussian: PatchGaussian, window: int) -> Sampler:
    """Returns a sampler of windows conditioned on the boundary of `PADDING` pixels around them.

    At an image edge the outer patch shifts inward, so the boundary is thicker on the opposite side. The matrices are
    factorized here, in float64 on the host, so this function cannot be traced.

    Args:
        gaussian: The result of `fit_patch_gaussian`.
        window: The window size in pixels, from 1 to `gaussian.max_window`.

    Returns:
        `sampler(key, image, corner, samples)`, a pytree that can be passed to `jit`. Given a float32 `image`,
        [height, width, channels], and the window's top left (row, column), it returns patches of shape
        [samples, window, window, channels], clipped to 0..255.

    >>> images = np.full((1, 8, 8, 3), 100, np.float32)
    >>> sampler = conditional_sampler(fit_patch_gaussian(images), window=2)
    >>> patches = jax.jit(sampler, static_argnums=3)(jax.random.key(0), images[0], np.array([3, 3]), 5)
    >>> patches.shape, round(float(patches.mean()))
    ((5, 2, 2, 3), 100)
    """
    if any(isinstance(array, jax.core.Tracer) for array in gaussian):
        raise InputError("gaussian is traced, so cannot be factorized. Call conditional_sampler outside jit and vmap.")
    if not 1 <= window <= gaussian.max_window:
        raise InputError(f"window must be between 1 and {gaussian.max_window} for this sampler; got {window}.")
    if not all(np.isfinite(array).all() for array in jax.tree.leaves(gaussian)):
        raise InputError("gaussian has NaN or infinite values. Fit it again with fit_patch_gaussian.")

    patch_size = window + 2 * PADDING
    window_indices, boundary_indices = _get_window_and_boundary_indices(window)
    channels = len(gaussian.mean)
    cholesky_factors = np.empty((channels, patch_size**2, patch_size**2), np.float32)
    gains = np.empty((*boundary_indices.shape[:2], channels, window, window, boundary_indices.shape[-1]), np.float32)
    for channel, autocovariance in enumerate(np.asarray(gaussian.autocovariance, np.float64)):
        covariance = _compute_patch_covariance(autocovariance, patch_size)
        try:
            cholesky_factors[channel] = np.linalg.cholesky(covariance)
        except np.linalg.LinAlgError as error:
            raise InputError(
                f"gaussian's covariance is not positive definite in channel {channel}. Fit it again."
            ) from error
        for offset in np.ndindex(boundary_indices.shape[:2]):
            interior, boundary = window_indices[offset], boundary_indices[offset]
            gain = covariance[np.ix_(interior, boundary)] @ np.linalg.inv(covariance[np.ix_(boundary, boundary)])
            gains[offset][channel] = gain.reshape(window, window, -1)
    color_axes = np.eye(channels, dtype=np.float32) if gaussian.color_axes is None else gaussian.color_axes
    arrays = gaussian.mean, color_axes, cholesky_factors, gains, boundary_indices
    return Partial(_sample_conditional, *map(jnp.asarray, arrays))


def estimate_sampler_bytes(window: int, channels: int) -> int:
    """Returns the bytes needed per window: each gathers its float32 gain matrices, which XLA copies once more."""
    boundary_pixel_count = (window + 2 * PADDING) ** 2 - window**2
    return 2 * 4 * channels * window**2 * boundary_pixel_count


def _fit_color_axes(images: Num[np.ndarray, "images height width channels"]) -> Float[np.ndarray, "channels channels"]:
    """Uses differences, as the pixels' own principal axes would follow the color casts that the boundary removes."""
    scatter = np.zeros((images.shape[-1],) * 2)
    for image in images:
        lattice = image[::_TEXTURE_LAG, ::_TEXTURE_LAG].astype(np.float64)
        for axis in (0, 1):
            differences = np.diff(lattice, axis=axis).reshape(-1, len(scatter))
            scatter += differences.T @ differences
    return np.linalg.eigh(scatter).eigenvectors.astype(np.float32)


def _compute_patch_covariance(
    autocovariance: Float[np.ndarray, "lags lags"], patch_size: int
) -> Float[np.ndarray, "pixels pixels"]:
    """Returns the covariance of a square patch's pixels in row-major order, with the ridge added."""
    lag = scipy.linalg.toeplitz(np.arange(patch_size))
    covariance = autocovariance[lag[:, None, :, None], lag[None, :, None, :]].reshape(patch_size**2, patch_size**2)
    covariance[np.diag_indices(patch_size**2)] += _RIDGE + _RELATIVE_RIDGE * autocovariance[0, 0]
    return covariance


def _get_window_and_boundary_indices(
    window: int,
) -> tuple[Int[np.ndarray, "offsets offsets interior"], Int[np.ndarray, "offsets offsets boundary"]]:
    """Returns the outer patch's flat pixel indices inside and outside the window, for each offset of the window."""
    patch_size, offset_count = window + 2 * PADDING, 2 * PADDING + 1
    position = np.arange(patch_size) - np.arange(offset_count)[:, None]
    covered = (position >= 0) & (position < window)
    is_in_window = (covered[:, None, :, None] & covered[None, :, None, :]).reshape(offset_count, offset_count, -1)
    pixels = np.argsort(~is_in_window, axis=-1, stable=True).astype(np.int32)
    return pixels[..., : window**2], pixels[..., window**2 :]


def _sample_conditional(
    mean: Float[Array, " channels"],
    color_axes: Float[Array, "channels channels"],
    cholesky_factors: Float[Array, "channels pixels pixels"],
    gains: Float[Array, "offsets offsets channels window window boundary"],
    boundary_indices: Int[Array, "offsets offsets boundary"],
    key: PRNGKeyArray,
    image: Num[np.ndarray | Array, "height width channels"],
    corner: Int[ArrayLike, "2"] | Sequence,
    samples: int,
) -> Float[Array, "samples window window channels"]:
    """Samples by Matheron's rule: draws an outer patch from the prior, then corrects it by the boundary's residual."""
    channels, window = gains.shape[2:4]
    patch_size = window + 2 * PADDING
    if image.shape[2] != channels or min(image.shape[:2]) < patch_size:
        raise InputError(
            f"window={window} requires an image of {channels} channels and {patch_size} px or more; got {image.shape}."
        )
    corner = jnp.asarray(corner)
    origin = jnp.clip(corner - PADDING, 0, jnp.array(image.shape[:2]) - patch_size)
    row, column = corner - origin
    outer_patch = lax.dynamic_slice(image, (origin[0], origin[1], 0), (patch_size, patch_size, channels))
    observed = jnp.matmul(outer_patch.reshape(1, -1, channels) - mean[None, None], color_axes, precision="highest")

    noise = jax.random.normal(key, (samples, patch_size**2, channels), cholesky_factors.dtype)
    prior_samples = jnp.einsum("cpq,sqc->spc", cholesky_factors, noise, precision="highest")
    residual = (observed - prior_samples)[:, boundary_indices[row, column]]
    correction = jnp.einsum("cyxr,src->syxc", gains[row, column], residual, precision="highest")
    prior_windows = lax.dynamic_slice(
        prior_samples.reshape(samples, patch_size, patch_size, channels), (0, row, column, 0), correction.shape
    )
    deviations = jnp.matmul(prior_windows + correction, color_axes.T, precision="highest")
    return jnp.clip(mean[None, None, None] + deviations, 0, 255)
