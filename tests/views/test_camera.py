from io import BytesIO

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageEnhance
from scipy import ndimage
from skimage import data

from mdjax.config import Augmentation
from mdjax.views import augment
from mdjax.views.camera import adjust_saturation, apply_unsharp_mask, simulate_jpeg

IMAGE = data.coffee()[100:175, 200:301]
FLOAT_IMAGE = IMAGE.astype(np.float32)
CAMERA_SETTINGS = {"saturation": 0.4, "gamma": 0.3, "sharpness": 1, "noise": 5, "jpeg_quality": 30}


def augment_copies(image, count, **settings):
    keys = jax.random.split(jax.random.key(0), count)
    return np.asarray(jax.jit(jax.vmap(lambda key: augment(key, image, Augmentation(**settings))))(keys))


@pytest.mark.parametrize("quality", [10, 40, 75])
def test_simulate_jpeg_matches_pillow(quality):
    Image.fromarray(IMAGE).save(file := BytesIO(), "JPEG", quality=quality)
    expected = np.asarray(Image.open(file), np.float32)
    error = np.abs(np.clip(jax.jit(simulate_jpeg)(FLOAT_IMAGE, quality), 0, 255) - expected).mean()
    assert error < 0.4 * np.abs(FLOAT_IMAGE - expected).mean()


@pytest.mark.parametrize("factor", [0.5, 1.4])
def test_adjust_saturation_matches_pillow(factor):
    expected = ImageEnhance.Color(Image.fromarray(IMAGE)).enhance(factor)
    np.testing.assert_allclose(np.clip(adjust_saturation(jnp.asarray(FLOAT_IMAGE), factor), 0, 255), expected, atol=1.5)


@pytest.mark.parametrize(("amount", "sigma"), [(-1, 0.5), (-1, 2), (0.7, 1.2)])
def test_unsharp_mask_matches_scipy(amount, sigma):
    blurred = ndimage.gaussian_filter(FLOAT_IMAGE, sigma, mode="nearest", radius=5, axes=(0, 1))
    expected = FLOAT_IMAGE + amount * (FLOAT_IMAGE - blurred)
    np.testing.assert_allclose(jax.jit(apply_unsharp_mask)(FLOAT_IMAGE, amount, sigma), expected, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("key", CAMERA_SETTINGS)
def test_camera_setting_changes_colors_within_range_and_preserves_mask(key):
    mask = IMAGE[..., 0] > 128
    results = augment_copies(np.dstack([IMAGE, mask]), 8, **{key: CAMERA_SETTINGS[key]})
    assert results.min() >= 0 and results.max() <= 255 and np.abs(results[..., :3] - IMAGE).mean() > 0.3
    np.testing.assert_allclose(results[..., 3], np.broadcast_to(mask, results.shape[:3]), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("key", ["noise", "jpeg_quality"])
def test_noise_and_jpeg_apply_to_half_of_images(key):
    is_same = (
        np.abs(augment_copies(IMAGE[:16, :16], 200, **{key: CAMERA_SETTINGS[key]}) - IMAGE[:16, :16]).max((1, 2, 3))
        < 0.01
    )
    assert 0.4 < is_same.mean() < 0.6


@pytest.mark.slow
def test_vignette_blackens_corners_of_image_and_mask_at_its_probability():
    image = np.dstack([np.full((48, 64, 3), 200.0), np.ones((48, 64))])
    keys = jax.random.split(jax.random.key(0), 200)
    outputs = jax.vmap(lambda key: augment(key, image, Augmentation(vignette=0.5)))(keys)
    is_black = outputs[:, 0, 0, 0] == 0
    assert 0.2 < is_black.mean() < 0.5 and not outputs[is_black, 0, 0, 3].any()
    np.testing.assert_allclose(outputs[:, 24, 32], np.tile([200, 200, 200, 1], (200, 1)), rtol=1e-5)
