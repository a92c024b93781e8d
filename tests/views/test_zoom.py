"""The zoom views and color constancy, which the paper does not have."""

import jax
import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter

import mdjax
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.model.pipeline import Pipeline
from mdjax.model.preprocessing import Preprocessor

VIEW_NAMES = ("crop", "fixed_center")
IMAGE, MASK, _ = create_synthetic_lesion(2, ["dots"], (450, 600))


def create_preprocessor(*views, **settings):
    config = {"classifiers": [{"view": view} for view in views], "committee": {}, **settings}
    return Preprocessor(Pipeline(mdjax.Config.model_validate(config)), {})


def compute_blurred_difference(first, second):
    """Blurs out pixel noise, as a box may round to the next pixel."""
    return np.abs(gaussian_filter(np.float32(first) - np.float32(second), (2, 2, 0))).mean()


@pytest.mark.slow
def test_fixed_center_is_unscaled_crop_at_600_pixels():
    rows, columns = np.indices(MASK.shape)
    mask = np.hypot(rows - 200.4, columns - 350.4) < 60
    np.testing.assert_allclose(mdjax.views.fixed_center(IMAGE, mask), IMAGE[73:329, 223:479], atol=0.01)


def test_crop_scales_lesions_of_any_size_to_same_area():
    rows, columns = np.indices(MASK.shape)
    for radius in (70, 150):
        mask = np.hypot(rows - 230, columns - 280) < radius
        lesion = np.asarray(mdjax.views.crop(255 * np.dstack([mask] * 3), mask))[..., 0] > 127
        assert lesion.mean() == pytest.approx(np.pi / 2.4**2, abs=0.02) and not lesion[[0, -1]].any()


@pytest.mark.slow
@pytest.mark.parametrize("name", VIEW_NAMES)
@pytest.mark.parametrize("size", [(600, 450), (2000, 1500), (211, 301)])
def test_host_crop_matches_pure_view(name, size):
    image, mask = (np.asarray(Image.fromarray(array).resize(size)) for array in (IMAGE, MASK))
    for test_mask in (mask != 0, np.zeros_like(mask)):
        expected = jax.jit(getattr(mdjax.views, name))(image, test_mask)
        assert (
            compute_blurred_difference(create_preprocessor(*VIEW_NAMES).lesion(image, test_mask).views[name], expected)
            < 1.5
        )


def test_zoom_views_are_independent_of_resolution_unlike_center():
    large = [np.asarray(Image.fromarray(array).resize((3072, 2304))) for array in (IMAGE, MASK)]
    small, large = (
        create_preprocessor("center", *VIEW_NAMES).lesion(image, mask != 0).views
        for image, mask in ((IMAGE, MASK), large)
    )
    change = {name: compute_blurred_difference(small[name], large[name]) for name in small}
    assert max(change["crop"], change["fixed_center"]) < 1.5 < 10 < change["center"]


def test_fixed_center_selects_larger_of_two_lesions():
    rows, columns = np.indices(MASK.shape)
    mask = (np.hypot(rows - 225, columns - 130) < 70) | (np.hypot(rows - 225, columns - 520) < 60)
    lesion = create_preprocessor("fixed_center").lesion(np.uint8(255) * np.dstack([mask] * 3), mask)
    assert lesion.views["fixed_center"][128, 128, 0] == 255


def test_color_constancy_removes_tint():
    tinted = (IMAGE * np.array([0.85, 1, 1.15])).astype(np.uint8)
    first, second = (
        create_preprocessor("crop", color_constancy=True).lesion(array, MASK).views["crop"] for array in (IMAGE, tinted)
    )
    ratios = first.mean((0, 1)) / second.mean((0, 1))
    assert np.ptp(ratios) < 0.01
