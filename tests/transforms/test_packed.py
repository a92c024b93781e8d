"""`packed`, against writing each patch into its own copy of the image."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from mdjax import CutFunction, InputError, packed
from mdjax.transforms import Branch, packed_estimator
from mdjax.transforms.packed_estimator import NO_CORNER

RNG = np.random.default_rng(0)
IMAGE = RNG.normal(size=(40, 56, 2)).astype(np.float32)
KERNEL = RNG.normal(size=(3, 3, 2, 4)).astype(np.float32)
WEIGHTS = RNG.normal(size=(20, 28, 4, 11)).astype(np.float32) / 20
PATCHES = RNG.normal(size=(3, 4, 4, 6, 2)).astype(np.float32)
CORNERS = np.array([[[0, 0], [1, 50], [36, 3], [30, 30]], [[9, 9], [9, 35], [33, 13], [34, 47]]])[[0, 1, 0]]


def compute_features(image):
    return jnp.tanh(
        lax.conv_general_dilated(image[None], KERNEL, (2, 2), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))[0]
    )


def compute_logits(features):
    return jnp.tensordot(features, WEIGHTS, 3)


def evaluate_one_by_one(f, patches=PATCHES, corners=CORNERS):
    return jax.vmap(jax.vmap(lambda patch, corner: f(lax.dynamic_update_slice(IMAGE, patch, (*corner, 0)))))(
        patches, corners
    )


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_packed_is_exact_for_linear_suffix_and_any_readout(transform):
    """There are more outputs than one batch of the Jacobian holds, and the readout has no gradient."""
    f = CutFunction([(compute_features, compute_logits)], lambda logits: {"logits": logits, "best": jnp.argmax(logits)})
    actual, expected = transform(packed(f))(IMAGE, PATCHES, CORNERS), evaluate_one_by_one(f)
    assert np.ptp(expected["logits"], axis=(0, 1)).min() > 0.1
    np.testing.assert_allclose(actual["logits"], expected["logits"], atol=1e-4)
    np.testing.assert_array_equal(actual["best"], expected["best"])


def test_packed_is_first_order_for_nonlinear_suffix():
    f = CutFunction([(compute_features, lambda features: jnp.sin(compute_logits(features)))], lambda outputs: outputs)
    change = evaluate_one_by_one(lambda image: compute_logits(compute_features(image) - compute_features(IMAGE)))
    logits = compute_logits(compute_features(IMAGE))[None, None]
    expected = jnp.sin(logits) + jnp.cos(logits) * change
    np.testing.assert_allclose(packed(f)(IMAGE, PATCHES, CORNERS), expected, atol=1e-4)


def test_branches_may_cover_parts_of_image():
    def sum_features(features):
        return features.sum(axis=(0, 1))

    crop = Branch(lambda image: image[20:, 28:] ** 2, sum_features, np.array([[0.5, 0.5], [0.5, 0.5]]))
    f = CutFunction([(jnp.tanh, sum_features), crop], jnp.subtract)
    np.testing.assert_allclose(packed(f)(IMAGE, PATCHES, CORNERS), evaluate_one_by_one(f), atol=1e-3)


def test_unused_window_gets_clean_outputs():
    f = CutFunction([(compute_features, compute_logits)], lambda logits: logits)
    outputs = packed(f)(IMAGE, PATCHES, np.where(np.arange(4)[:, None] == 2, NO_CORNER, CORNERS))
    np.testing.assert_allclose(outputs[:, 2], np.tile(f(IMAGE), (3, 1)), atol=1e-4)
    np.testing.assert_allclose(outputs[:, :2], evaluate_one_by_one(f)[:, :2], atol=1e-4)


def test_pytree_callables_are_traced_once_for_all_images_and_weights():
    trace_count = 0

    def scale_image(factor, image):
        nonlocal trace_count
        trace_count += 1
        return factor * compute_features(image)

    for factor in np.float32([1, 2]):
        f = CutFunction([(jax.tree_util.Partial(scale_image, factor), compute_logits)], jnp.sum)
        packed(f).prepare(factor * IMAGE, len(PATCHES))(PATCHES, CORNERS)
    assert trace_count == 1


def test_packed_rejects_invalid_arguments():
    with pytest.raises(InputError, match="CutFunction"):
        packed(compute_features)
    with pytest.raises(InputError, match="feature maps"):
        packed(CutFunction([(jnp.ravel, jnp.tanh)], jnp.sum))(IMAGE, PATCHES, CORNERS)
    with pytest.raises(InputError, match="a vector"):
        packed(CutFunction([(jnp.tanh, jnp.sum)], jnp.sum))(IMAGE, PATCHES, CORNERS)
    with pytest.raises(InputError, match="corners of shape"):
        packed(CutFunction([(compute_features, compute_logits)], jnp.sum))(IMAGE, PATCHES, CORNERS[0])


def compute_rectified_logits(features):
    hidden = jax.nn.relu(jax.nn.relu(features[None]) @ KERNEL[0].reshape(6, 4)[:4] - 0.1)
    return compute_logits(jnp.maximum(hidden[0] + features, 0))


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit])
def test_packed_is_exact_for_suffix_with_local_rectifiers(transform):
    f = CutFunction([(compute_features, compute_rectified_logits)], lambda logits: logits)
    np.testing.assert_allclose(transform(packed(f))(IMAGE, PATCHES, CORNERS), evaluate_one_by_one(f), atol=1e-4)


def test_single_window_is_exact_through_rectifiers_that_mix_positions():
    def compute_deep_logits(features):
        for _ in range(2):
            features = jax.nn.relu(jnp.roll(features, 5, axis=0) - features.mean(axis=(0, 1), keepdims=True))
        return compute_logits(features)

    f, patches, corners = (
        CutFunction([(compute_features, compute_deep_logits)], jnp.exp),
        PATCHES[:, :1],
        CORNERS[:, :1],
    )
    np.testing.assert_allclose(packed(f)(IMAGE, patches, corners), evaluate_one_by_one(f, patches, corners), rtol=1e-4)


def test_rectifiers_past_the_jacobian_limit_stay_linearized(monkeypatch):
    monkeypatch.setattr(packed_estimator, "_MAX_RECTIFIER_JACOBIAN_SIZE", WEIGHTS.size)

    def compute_partly_linearized_logits(image):
        is_active = jax.nn.relu(compute_features(IMAGE)) > 0.5
        return compute_logits(is_active * (jax.nn.relu(compute_features(image)) - 0.5))

    f = CutFunction([(compute_features, lambda x: compute_logits(jax.nn.relu(jax.nn.relu(x) - 0.5)))], jnp.asarray)
    expected = evaluate_one_by_one(compute_partly_linearized_logits)
    np.testing.assert_allclose(packed(f)(IMAGE, PATCHES, CORNERS), expected, atol=1e-4)
