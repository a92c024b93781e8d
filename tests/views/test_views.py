import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from mdjax import views
from mdjax.config import Augmentation, Config
from mdjax.data.synthetic import SIGNS, create_synthetic_lesion
from mdjax.model.pipeline import Pipeline
from mdjax.model.preprocessing import Preprocessor
from mdjax.views.frame import VIEWS
from mdjax.views.geometry import compute_centroid, dilate_mask
from mdjax.views.superpixels import compute_superpixel_labels
from tests.support.modes import every_mode

SHAPE = (301, 457)
IMAGE, MASK, _ = create_synthetic_lesion(3, SIGNS, SHAPE)
VIEW_NAMES = ["whole", "border", "color_asymmetry", "center", "lesion_only"]


def resize_with_pillow(array):
    planes = np.atleast_3d(array).astype(np.float32).transpose(2, 0, 1)
    return np.dstack([Image.fromarray(plane).resize((256, 256), Image.BILINEAR) for plane in planes]).squeeze()


def compute_reference_border(image, mask):
    lesion = resize_with_pillow(mask) >= 0.5
    band = (ndimage.distance_transform_edt(~lesion) <= 5) & (ndimage.distance_transform_edt(lesion) <= 20)
    return resize_with_pillow(image) * band[..., None]


def compute_reference_center(image, mask):
    top, left = np.clip(np.round(ndimage.center_of_mass(mask)).astype(int) - 128, 0, np.subtract(mask.shape, 256))
    return image[top : top + 256, left : left + 256]


def compute_reference_asymmetry(image, mask):
    """Finds the axes as eigenvectors, and reflects in the square pixels of the original image."""
    colors, interior = resize_with_pillow(image).astype(float), resize_with_pillow(mask) >= 0.995
    fill = colors[interior & ~ndimage.binary_erosion(interior)].mean(axis=0)
    colors[~interior] = fill
    centroid, scale = np.array(ndimage.center_of_mass(mask)), np.array(mask.shape) / 256
    axes = np.linalg.eigh(np.cov(np.argwhere(mask).T))[1]
    offsets = (np.indices((256, 256)).transpose(1, 2, 0) + 0.5) * scale - 0.5 - centroid
    total = np.zeros_like(colors)
    for signs in ((1, -1), (-1, 1), (-1, -1)):
        mirrored = (((offsets @ axes) * signs) @ axes.T + centroid + 0.5) / scale - 0.5
        for channel in range(3):
            plane, points = colors[..., channel], mirrored.transpose(2, 0, 1)
            other = ndimage.map_coordinates(plane, points, order=1, mode="grid-constant", cval=fill[channel])
            total[..., channel] += np.abs(plane - other) / 3
    return total


REFERENCES = {
    "whole": (lambda image, mask: resize_with_pillow(image), 0.01),
    "border": (compute_reference_border, 0.01),
    "color_asymmetry": (compute_reference_asymmetry, 1),  # The reference takes its axes from the full-size mask.
    "center": (compute_reference_center, 0),
    "lesion_only": (lambda image, mask: resize_with_pillow(image) * (resize_with_pillow(mask) >= 0.5)[..., None], 0.01),
}

PREPROCESSOR = Preprocessor(Pipeline(Config(classifiers=[{"view": name} for name in VIEW_NAMES], committee={})), {})


def create_ellipse(angle, shape=SHAPE):
    rows, columns = np.indices(shape)
    z = (columns - 0.45 * shape[1] + 1j * (rows - 0.52 * shape[0])) * np.exp(-1j * angle)
    radius = np.hypot(z.real / 130, z.imag / 75)
    intensity = np.where(radius < 1, 60 + 70 * radius**2, 220)
    return intensity[..., None] * np.array([1.0, 0.8, 0.6]), radius < 1, z


@pytest.mark.slow
@every_mode
@pytest.mark.parametrize("name", VIEW_NAMES)
def test_view_matches_reference(name, mode):
    reference, tolerance = REFERENCES[name]
    view = mode(getattr(views, name))(IMAGE, MASK)
    assert view.dtype == np.float32
    np.testing.assert_allclose(view, reference(IMAGE, MASK), atol=tolerance)


@pytest.mark.parametrize("name", VIEW_NAMES)
def test_view_of_host_frame_differs_only_by_rounding(name):
    frame = jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), PREPROCESSOR.lesion(IMAGE, MASK).frame)
    difference = np.abs(VIEWS[name](frame) - getattr(views, name)(IMAGE, MASK))
    assert np.mean(difference > 1.5) < 0.002


@pytest.mark.slow
def test_frame_of_large_image_matches_direct_resize():
    image, mask = (array.repeat(6, axis=0).repeat(6, axis=1)[1:, 4:] for array in (IMAGE, MASK))
    lesion = PREPROCESSOR.lesion(image, mask)
    assert np.abs(lesion.frame.overview - views.whole(image, mask)).mean() < 1
    assert np.mean((lesion.frame.coverage >= 0.5) != (resize_with_pillow(mask) >= 0.5)) < 0.001
    top, left = corner = np.round(lesion.boxes["center"][0] * mask.shape).astype(int)
    np.testing.assert_allclose(corner + 128, ndimage.center_of_mass(mask), atol=1)
    np.testing.assert_array_equal(lesion.views["center"], image[top : top + 256, left : left + 256])
    np.testing.assert_array_equal(lesion.mask, mask)


def test_center_box_selects_larger_of_two_lesions():
    rows, columns = np.indices((600, 900))
    mask = (np.hypot(rows - 300, columns - 200) < 90) | (np.hypot(rows - 300, columns - 750) < 70)
    lesion = PREPROCESSOR.lesion(np.full((600, 900, 3), 200, np.uint8), mask)
    assert lesion.flags.several_lesions
    np.testing.assert_allclose(lesion.boxes["center"][0] * mask.shape + 128, [300, 200], atol=1.5)


@pytest.mark.parametrize("name", VIEW_NAMES)
@pytest.mark.parametrize("pixel_count", [0, 1, SHAPE[0] * SHAPE[1]])
def test_view_is_finite_and_nonzero_for_empty_tiny_and_full_masks(name, pixel_count):
    mask = (np.arange(MASK.size) < pixel_count).reshape(SHAPE)
    view = np.asarray(getattr(views, name)(IMAGE, mask))
    assert view.shape == (256, 256, 3)
    assert view.min() >= 0 and 0 < view.max() <= 255


def test_color_asymmetry_is_zero_for_symmetric_lesion_at_any_angle():
    for angle in np.random.default_rng(0).uniform(0, np.pi, 4):
        image, mask, z = create_ellipse(angle)
        darkened = image * np.where(z.real > 0, 0.5, 1)[..., None]
        assert views.color_asymmetry(image, mask).mean() < 0.01 * views.color_asymmetry(darkened, mask).mean()


def test_color_asymmetry_ignores_shape_and_skin():
    skin = np.random.default_rng(0).uniform(0, 255, IMAGE.shape)
    assert views.color_asymmetry(np.where(MASK[..., None], 90.0, skin), MASK).max() < 1


def test_center_clamps_at_corner_and_pads_small_image():
    mask = np.zeros(SHAPE, bool)
    mask[:9, -9:] = True
    np.testing.assert_array_equal(views.center(IMAGE, mask), IMAGE[:256, -256:])
    padded = np.pad(IMAGE[:100, -256:], ((78, 78), (0, 0), (0, 0)))
    np.testing.assert_array_equal(views.center(IMAGE[:100], mask[:100]), padded)


def test_centroid_of_24_megapixels_does_not_overflow():
    mask = np.zeros((4000, 6000), bool)
    mask[1000:, 2000:] = True
    for result in (compute_centroid(mask), jax.jit(compute_centroid)(mask)):
        np.testing.assert_allclose(result, (2499.5, 3999.5), atol=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("radius", [1, 5, 20])
def test_dilation_is_euclidean(radius):
    mask = np.random.default_rng(radius).random((61, 97)) < 0.001
    np.testing.assert_array_equal(dilate_mask(mask, radius), ndimage.distance_transform_edt(~mask) <= radius)


@pytest.mark.parametrize("name", VIEW_NAMES)
def test_view_has_finite_nonzero_gradient(name):
    gradient = jax.grad(lambda image: getattr(views, name)(image, MASK).sum())(IMAGE.astype(np.float32))
    assert np.isfinite(gradient).all() and np.abs(gradient).sum() > 0


@pytest.mark.slow
@every_mode
def test_superpixel_average_is_mean_color_of_each_label(mode):
    image = IMAGE[100:161, 150:247].astype(np.float32)
    labels, average = mode(lambda image: (compute_superpixel_labels(image, 300), views.superpixel_average(image, 300)))(
        image
    )
    expected = np.dstack([ndimage.mean(plane, labels, np.asarray(labels)) for plane in image.transpose(2, 0, 1)])
    np.testing.assert_allclose(average, expected, atol=1e-3)
    assert 250 < len(np.unique(labels)) <= 300


@pytest.mark.slow
def test_superpixel_average_smooths_noise_and_preserves_contour():
    view = np.asarray(views.lesion_only(np.random.default_rng(0).normal(150, 5, IMAGE.shape), MASK))
    average, inside = np.asarray(views.superpixel_average(view)), view.any(axis=-1)
    assert average[~inside].max() == 0
    assert average[inside].std() < 0.6 * view[inside].std()
    assert 9_500 < len(np.unique(compute_superpixel_labels(view, 10_000))) <= 10_000


@pytest.mark.slow
def test_augment_transforms_mask_with_image():
    settings = Augmentation(flips=True, rotation=180, zoom=(0.7, 1.4), shift=0.1, brightness=0.2, color=0.1)
    stacked = np.dstack([np.where(MASK, 40, 200)] * 3 + [MASK])
    for seed in range(4):
        augmented = np.asarray(views.augment(jax.random.key(seed), stacked, settings))
        assert np.corrcoef(augmented[..., 0].ravel(), augmented[..., 3].ravel())[0, 1] < -0.9999
        assert augmented[..., 3].max() == pytest.approx(1) and np.abs(augmented[..., 3] - MASK).mean() > 0.02


@pytest.mark.slow
def test_augment_with_only_flips_gives_four_reflections():
    image = IMAGE[:9, :13]
    reflections = [image, image[::-1], image[:, ::-1], image[::-1, ::-1]]
    results = jax.vmap(lambda key: views.augment(key, image, Augmentation(flips=True)))(
        jax.random.split(jax.random.key(0), 24)
    )
    matches = np.array(
        [[np.allclose(result, reflection, atol=1e-3) for reflection in reflections] for result in results]
    )
    assert matches.any(axis=0).all() and matches.any(axis=1).all()
