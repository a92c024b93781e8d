"""`Model.apply` and `Model.predict` compute one function."""

from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import mdjax
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.model.pipeline import Pipeline, create_frame
from mdjax.model.preprocessing import Preprocessor
from mdjax.model.quality import measure_quality

SHAPE = (300, 400)
IMAGE, MASK, _ = create_synthetic_lesion(3, ["dots"], SHAPE)


def create_disk(row, column, radius, shape=SHAPE):
    """Coordinates are fractions of the height and width, and `radius` is a fraction of the height."""
    rows, columns = np.indices(shape)
    return np.hypot(rows - row * shape[0], columns - column * shape[1]) < radius * shape[0]


def create_two_lesion_mask(shape=SHAPE):
    return create_disk(0.45, 0.27, 0.22, shape) | create_disk(0.6, 0.8, 0.14, shape)


IMAGES = {
    "default": IMAGE,
    "vignette": IMAGE * create_disk(0.5, 0.5, 0.6)[..., None],
    "two_lesions": np.where(create_two_lesion_mask()[..., None], IMAGE[MASK].mean(0), IMAGE[~MASK].mean(0)),
    "dark": IMAGE // 12,
    "blank": np.full_like(IMAGE, 200),
    "blurred": ndimage.gaussian_filter(IMAGE, (12, 12, 0)),
    "noise": np.random.default_rng(0).integers(0, 256, IMAGE.shape),
}
IMAGES = {name: image.astype(np.uint8) for name, image in IMAGES.items()}


@pytest.fixture(scope="module")
def model():
    return mdjax.load(Path(__file__).parents[1] / "models" / "format-1")


@pytest.fixture(scope="module")
def apply(model):
    return jax.jit(model.apply)


@pytest.mark.slow
def test_stages_match_predict_from_one_frame(model):
    lesion, pipeline = model.prepare(IMAGES["vignette"]), model.pipeline

    @jax.jit
    def score_frame(variables, frame):
        return pipeline.fuse_outputs(variables, pipeline.classify(variables, pipeline.compute_views(frame)))

    expected = model.predict_lesions([lesion])[0].scores._replace(is_assessable=None)
    actual = score_frame(model.variables, lesion.frame)._replace(is_assessable=None)
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_apply_matches_scores_and_rejections_of_predict(model, apply):
    predictions = {name: model.predict(image) for name, image in IMAGES.items()}
    assert "vignette" in predictions["vignette"].flags and "several_lesions" in predictions["two_lesions"].flags
    for name, expected in predictions.items():
        actual = apply(model.variables, IMAGES[name])
        assert actual.is_assessable == expected.scores.is_assessable == (expected.decision != "cannot_assess"), name
        assert actual.opinions == pytest.approx(expected.scores.opinions, rel=1e-3, abs=1e-3), name
        assert actual.probability == pytest.approx(expected.melanoma_probability, abs=1e-3), name
    assert {bool(prediction.scores.is_assessable) for prediction in predictions.values()} == {True, False}


@pytest.mark.slow
def test_apply_rejects_empty_mask_and_nan(model, apply):
    nan_variables = model.variables | {"platt": model.variables["platt"] * np.nan}
    assert apply(model.variables, IMAGE, MASK).is_assessable
    assert not apply(model.variables, IMAGE, np.zeros_like(MASK)).is_assessable
    assert not apply(nan_variables, IMAGE, MASK).is_assessable
    assert not apply(model.variables, np.full(IMAGE.shape, np.nan), MASK).is_assessable


def test_apply_raises_for_mask_of_another_shape(model):
    with pytest.raises(mdjax.InputError, match=r"mask has shape \(2, 2\)"):
        model.apply(model.variables, IMAGE, np.ones((2, 2)))


@pytest.mark.slow
def test_apply_supports_vmap_of_grad(model):
    compute_score = jax.value_and_grad(lambda image: model.apply(model.variables, image).score)
    images = np.float32([IMAGES["vignette"], IMAGES["two_lesions"]])
    scores, gradients = jax.jit(jax.vmap(compute_score))(images)
    np.testing.assert_allclose(scores, [model.predict(image).scores.score for image in images], atol=1e-3)
    assert np.isfinite(gradients).all() and gradients.any(axis=(1, 2, 3)).all()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(97, 301), (1103, 1901)])
def test_jax_frame_matches_pillow_frame(shape):
    config = mdjax.Config(classifiers=[{"view": name} for name in ("center", "crop", "fixed_center")], committee={})
    pipeline, mask = Pipeline(config), create_two_lesion_mask(shape)
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8) >> mask[..., None]

    @jax.jit
    def preprocess(image, mask):
        location = pipeline.locate_lesion(mask, shape)
        frame = create_frame(image, location)
        return frame, location.boxes, measure_quality(frame.overview, frame.coverage, shape)

    (frame, boxes, quality), expected = preprocess(image, mask), Preprocessor(pipeline, {}).lesion(image, mask)
    assert expected.flags.several_lesions
    chex.assert_trees_all_close(boxes, expected.boxes, atol=1e-6)
    np.testing.assert_allclose(frame.coverage, expected.frame.coverage, atol=1.01 / 255)
    np.testing.assert_allclose(quality, expected.quality, rtol=0.02)
    for actual_image, expected_image in zip(*map(jax.tree.leaves, (frame[:2], expected.frame[:2])), strict=True):
        difference = np.abs(actual_image - expected_image)
        assert difference.max() <= 1 and difference.mean() < 0.2


@pytest.mark.slow
def test_starter_supports_jvp_and_hessian(hub):
    starter, gains = mdjax.load(), jnp.ones(3)

    @jax.jit
    def differentiate(variables, image):
        def compute_score(gains):
            return starter.apply(variables, image * gains[None, None]).score

        return jax.jvp(compute_score, (gains,), (jnp.eye(3)[0],)), jax.hessian(compute_score)(gains)

    (score, derivative), hessian = differentiate(starter.variables, IMAGE)
    assert score == pytest.approx(starter.predict(IMAGE).scores.score, abs=5e-3)
    assert np.isfinite(derivative) and derivative != 0 and np.abs(hessian).max() > 0
    np.testing.assert_allclose(hessian, hessian.T, atol=1e-3 * np.abs(hessian).max())
