"""With a symbolic height and width, preprocessing gives the pixels that Pillow gives."""

import chex
import jax
import numpy as np
import pytest
from PIL import Image

import mdjax
from mdjax.data.image_sizes import is_degenerate_size
from mdjax.model.pipeline import Pipeline, create_frame
from mdjax.model.quality import measure_quality
from mdjax.model.symbolic_resampling import resample_region

pytestmark = pytest.mark.slow

IMAGE_SPEC = jax.ShapeDtypeStruct(jax.export.symbolic_shape("height, width, 3"), np.uint8)
PIPELINE = Pipeline(
    mdjax.Config(classifiers=[{"view": name} for name in ("center", "crop", "fixed_center")], committee={})
)
ROWS, COLUMNS = np.indices((64, 80))
SEGMENTATION = np.float32(
    np.maximum(1 - np.hypot(ROWS - 25, COLUMNS - 24) / 31, 1 - np.hypot(ROWS - 44, COLUMNS - 65) / 17).clip(0)
)
"""Two lesions."""


def create_noise(shape):
    return np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)


def preprocess(image, segmentation):
    with jax.enable_x64(True):
        frame = create_frame(image, PIPELINE.locate_lesion(segmentation, image.shape[:2]))
    return frame, measure_quality(frame.overview, frame.coverage, image.shape[:2]).side


@pytest.fixture(scope="module")
def exported_preprocess():
    flat_preprocess = jax.jit(lambda *inputs: jax.tree.leaves(preprocess(*inputs)))
    return jax.export.export(flat_preprocess)(IMAGE_SPEC, SEGMENTATION).call


@pytest.mark.parametrize("shape", [(7, 80), (1603, 2301)])
def test_symbolic_frame_equals_pillow_frame(exported_preprocess, shape):
    image = create_noise(shape)
    *actual, side = exported_preprocess(image, SEGMENTATION)
    expected = jax.tree.leaves(preprocess(image, SEGMENTATION)[0])
    chex.assert_trees_all_close(actual, [np.float32(array) for array in expected], atol=1e-6)
    assert side == (-1 if is_degenerate_size(*shape) else min(shape))


def test_resample_region_equals_pillow_on_random_regions():
    image, rng = create_noise((300, 400)), np.random.default_rng(1)
    resample = jax.jit(
        lambda corner, extent: resample_region(jax.numpy.asarray(image), (12, 20), region=(corner, extent))
    )
    for _ in range(200):
        corner, extent = rng.integers(-20, 100, 2), rng.integers(1, [301, 401])
        region = Image.fromarray(image).crop(np.ravel([corner[::-1], (corner + extent)[::-1]]).tolist())
        expected = region.resize((20, 12), Image.Resampling.BILINEAR, reducing_gap=2)
        np.testing.assert_array_equal(resample(corner, extent), expected)
