"""Random geometric, color and camera augmentation, which runs on the device inside the training step."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Num, PRNGKeyArray

from mdjax.config import Augmentation
from mdjax.views.camera import adjust_saturation, apply_unsharp_mask, compute_field_of_view, simulate_jpeg
from mdjax.views.geometry import create_pixel_grid, sample_bilinear, transform_points

SHARPNESS_SIGMA_RANGE = (0.5, 2.0)
"""The standard deviation of the unsharp mask's Gaussian, in pixels."""
VIGNETTE_RADIUS_RANGE = (0.85, 1.35)
VIGNETTE_EDGE_WIDTH_RANGE = (0.01, 0.15)
"""Radius and edge width are in units of half the image's longer side."""


def augment(
    key: PRNGKeyArray, image: Num[Array | np.ndarray, "height width channels"], settings: Augmentation
) -> Float[Array, "height width channels"]:
    """Returns a randomly augmented float32 copy of `image`, whose first three channels are RGB in 0..255.

    Further channels, such as a mask, get only the geometric transform, and are 0 inside a vignette.

    >>> image = jnp.full((8, 12, 3), 100)
    >>> augmented = augment(jax.random.key(0), image, Augmentation(flips=True, brightness=0.2))
    >>> augmented.shape, bool(80 <= augmented.min() <= augmented.max() <= 120)
    ((8, 12, 3), True)
    """
    geometry_key, color_key, camera_key = jax.random.split(key, 3)
    warped = _apply_random_affine(geometry_key, jnp.asarray(image, jnp.float32), settings)
    colors = _apply_color_jitter(color_key, warped[..., :3], settings)
    if settings.vignette:
        transmission = _sample_vignette(jax.random.fold_in(key, 3), warped.shape, settings.vignette)[..., None]
        colors, warped = colors * transmission, warped * (transmission > 0.5)
    return warped.at[..., :3].set(_apply_camera_effects(camera_key, colors, settings))


def _sample_vignette(key: PRNGKeyArray, shape: tuple[int, ...], probability: float) -> Float[Array, "height width"]:
    low, high = jnp.array([(0, 1), VIGNETTE_RADIUS_RANGE, VIGNETTE_EDGE_WIDTH_RANGE]).T
    sample, radius, edge_width = jax.random.uniform(key, (3,), minval=low, maxval=high)
    return jnp.where(sample < probability, compute_field_of_view(shape, radius, edge_width), 1)


def _apply_random_affine(key: PRNGKeyArray, image: Array, settings: Augmentation) -> Array:
    samples = jax.random.uniform(key, (6,), minval=-1, maxval=1)
    angle = jnp.deg2rad(settings.rotation) * samples[0]
    zoom = jnp.exp(jnp.interp(samples[1], jnp.array([-1, 1]), jnp.log(jnp.array(settings.zoom))))
    flips = jnp.where(settings.flips & (samples[2:4] < 0), -1, 1)
    matrix = zoom * jnp.array([[jnp.cos(angle), -jnp.sin(angle)], [jnp.sin(angle), jnp.cos(angle)]]) * flips[None]
    max_index = jnp.array(image.shape[:2]) - 1.0
    shift = settings.shift * max_index * samples[4:]
    points = transform_points(create_pixel_grid(image.shape), matrix, max_index / 2)
    # Reflect padding looks more like skin than a constant fill does.
    reflected_points = [
        max_index[axis] - jnp.abs((points[axis] + shift[axis]) % (2 * max_index[axis]) - max_index[axis])
        for axis in (0, 1)
    ]
    return sample_bilinear(image, reflected_points)


def _apply_color_jitter(key: PRNGKeyArray, image: Array, settings: Augmentation) -> Array:
    samples = jax.random.uniform(key, (5,), minval=-1, maxval=1)
    mean = image.mean(axis=(0, 1), keepdims=True)
    contrasted = mean + (image - mean) * (1 + settings.contrast * samples[0])
    gains = (1 + settings.brightness * samples[1]) * (1 + settings.color * samples[2:])
    return jnp.clip(contrasted * gains[None, None], 0, 255)


def _apply_camera_effects(key: PRNGKeyArray, image: Array, settings: Augmentation) -> Array:
    strength_key, noise_key = jax.random.split(key)
    strengths = jax.random.uniform(strength_key, (6,), minval=-1, maxval=1)
    saturation, gamma, sharpness, sigma_strength, noise, compression = strengths
    if settings.gamma:
        image = 255 * (image / 255) ** jnp.exp(settings.gamma * gamma)
    if settings.saturation:
        image = adjust_saturation(image, 1 + settings.saturation * saturation)
    if settings.sharpness:
        sigma = jnp.interp(sigma_strength, jnp.array([-1, 1]), jnp.array(SHARPNESS_SIGMA_RANGE))
        image = apply_unsharp_mask(image, settings.sharpness * sharpness, sigma)
    if settings.noise:
        image += settings.noise * jnp.maximum(noise, 0) * jax.random.normal(noise_key, (*image.shape[:2], 1))
    if settings.jpeg_quality < 100:
        quality = 100 - (100 - settings.jpeg_quality) * jnp.abs(compression)
        image = jnp.where(compression > 0, simulate_jpeg(jnp.clip(image, 0, 255), quality), image)
    return jnp.clip(image, 0, 255)
