import jax
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from mdjax.errors import InputError
from mdjax.explain.sampler import PatchGaussian, conditional_sampler, fit_patch_gaussian

KEY = jax.random.key(0)
COLOR_AXES = np.array([[1, -2, 1], [1, 0, -1], [1, 1, 1]]).T / np.sqrt([6, 2, 3])


@pytest.fixture(scope="module")
def images():
    """Returns textures that are smoother horizontally than vertically, and independent along `COLOR_AXES`."""
    rng = np.random.default_rng(0)
    shape = (60, 72, 90, 3)
    texture = gaussian_filter(rng.normal(size=shape), (0, 1.0, 2.5, 0), mode="wrap")
    return [150, 120, 100] + (texture * [30, 60, 110]) @ COLOR_AXES.T + rng.normal(0, 2, shape)


@pytest.fixture(scope="module")
def gaussian(images):
    return fit_patch_gaussian(images)


def build_pixel_covariance(gaussian, channel, patch_size):
    pixels = list(np.ndindex(patch_size, patch_size))
    table = gaussian.autocovariance[channel]
    return np.array([[table[abs(y - v), abs(x - u)] for v, u in pixels] for y, x in pixels], np.float64)


@pytest.mark.slow
def test_fit_patch_gaussian_matches_empirical_covariance(images, gaussian):
    rng = np.random.default_rng(1)
    all_patches = np.lib.stride_tricks.sliding_window_view(images, (7, 7), axis=(1, 2))
    patches = all_patches[tuple(rng.integers(size, size=20_000) for size in all_patches.shape[:3])]
    for channel in range(3):
        flat = np.tensordot(patches, COLOR_AXES[:, channel], (1, 0)).reshape(20_000, -1)
        empirical = np.cov(flat, rowvar=False)
        assert np.linalg.norm(build_pixel_covariance(gaussian, channel, 7) - empirical) < 0.06 * np.linalg.norm(
            empirical
        )
        assert gaussian.mean[channel] == pytest.approx(patches[:, channel].mean(), abs=0.3)
    np.testing.assert_allclose(np.abs(gaussian.color_axes.T @ COLOR_AXES), np.eye(3), atol=0.02)


def test_samples_keep_correlation_between_channels(images, gaussian):
    def measure_correlation(patches):
        return np.corrcoef(np.diff(patches, axis=1).reshape(-1, 3).T)[np.triu_indices(3, 1)]

    def draw_patches(gaussian):
        sampler = conditional_sampler(gaussian, 15)
        draw = jax.jit(jax.vmap(lambda key, image: sampler(key, image, np.array([9, 9]), 5)))
        return np.concatenate(draw(jax.random.split(KEY, len(images)), images.astype(np.float32)))

    expected = measure_correlation(images)
    assert expected.min() > 0.3
    np.testing.assert_allclose(measure_correlation(draw_patches(gaussian)), expected, atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corner", "origin"), [((9, 12), (7, 10)), ((0, 0), (0, 0)), ((1, 28), (0, 24)), ((19, 3), (16, 1))]
)
def test_samples_have_analytic_conditional_mean_and_covariance(images, gaussian, corner, origin):
    image = images[0, :23, :31].astype(np.float32)
    sample_patches = jax.jit(lambda sampler: sampler(KEY, image, np.array(corner), 20_000))
    samples = np.asarray(sample_patches(conditional_sampler(gaussian, 3)))

    in_window = np.zeros(image.shape[:2], bool)
    in_window[corner[0] : corner[0] + 3, corner[1] : corner[1] + 3] = True
    outer = np.s_[origin[0] : origin[0] + 7, origin[1] : origin[1] + 7]
    in_window = in_window[outer].ravel()
    image, samples = image @ gaussian.color_axes, samples @ gaussian.color_axes
    for channel, mean in enumerate(gaussian.mean @ gaussian.color_axes):
        joint = build_pixel_covariance(gaussian, channel, 7) + np.eye(49) / 12
        gain = joint[in_window][:, ~in_window] @ np.linalg.inv(joint[~in_window][:, ~in_window])
        expected_mean = mean + gain @ (image[outer][..., channel].ravel()[~in_window] - mean)
        expected_covariance = joint[in_window][:, in_window] - gain @ joint[~in_window][:, in_window]
        channel_samples = samples[..., channel].reshape(20_000, 9)
        variance = expected_covariance.max()
        np.testing.assert_allclose(channel_samples.mean(axis=0), expected_mean, atol=0.03 * np.sqrt(variance))
        np.testing.assert_allclose(np.cov(channel_samples, rowvar=False), expected_covariance, atol=0.04 * variance)


@pytest.mark.slow
def test_sampler_returns_black_patches_for_black_images():
    black = np.zeros((2, 12, 16, 3), np.uint8)
    sampler = conditional_sampler(fit_patch_gaussian(black), 8)
    samples = jax.jit(sampler, static_argnums=3)(KEY, black[0].astype(np.float32), np.array([4, 0]), 10)
    assert samples.shape == (10, 8, 8, 3)
    assert samples.min() == 0
    assert samples.max() < 2


@pytest.mark.slow
def test_sampler_factorizes_and_clips_constant_images_with_maximum_variance():
    flat = np.zeros((2, 24, 24, 1), np.float32)
    flat[1] = 255
    sampler = conditional_sampler(fit_patch_gaussian(flat), 20)
    samples = jax.jit(sampler, static_argnums=3)(KEY, flat[1], np.array([2, 2]), 10)
    assert samples.min() > 252
    assert samples.max() == 255


def test_largest_window_is_min_of_64_and_image_size_minus_padding(images, gaussian):
    assert gaussian.max_window == 64
    with pytest.raises(InputError, match="between 1 and 16"):
        conditional_sampler(fit_patch_gaussian(images[:, :20]), 17)


@pytest.mark.usefixtures("disable_type_checks")
def test_sampler_rejects_invalid_inputs(gaussian):
    with pytest.raises(InputError, match="NaN"):
        fit_patch_gaussian(np.full((1, 8, 8, 3), np.nan))
    with pytest.raises(InputError, match="count, height"):
        fit_patch_gaussian(np.zeros((8, 8, 3)))
    with pytest.raises(InputError, match="NaN"):
        conditional_sampler(PatchGaussian(gaussian.mean * np.nan, gaussian.autocovariance), 3)
    with pytest.raises(InputError, match="positive definite"):
        conditional_sampler(PatchGaussian(gaussian.mean, -gaussian.autocovariance), 3)
    with pytest.raises(InputError, match="outside jit"):
        jax.jit(lambda traced: conditional_sampler(traced, 3))(gaussian)
    with pytest.raises(InputError, match="7 px or more"):
        conditional_sampler(gaussian, 3)(KEY, np.zeros((6, 9, 3)), np.array([0, 0]), 1)
