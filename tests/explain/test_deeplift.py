import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

from mdjax.errors import InputError
from mdjax.explain.deeplift import compute_deeplift
from tests.support import small_network as net
from tests.support.small_network import BASELINE, IMAGE, LINEAR


def test_deeplift_of_linear_model_is_weight_times_delta_under_jit_and_vmap():
    images = np.stack([IMAGE, BASELINE])
    attributions = jax.jit(jax.vmap(lambda image: compute_deeplift(net.compute_linear_score, image, baseline=100)))(
        images
    )
    np.testing.assert_allclose(attributions, (LINEAR * (images - 100)).sum(axis=-1), atol=1e-5)


@pytest.mark.parametrize("activation", [nn.relu, nn.sigmoid, nn.leaky_relu, nn.gelu, nn.softplus])
def test_deeplift_scales_linear_map_by_activation_secant(activation):
    def compute_preactivation(image):
        return (
            net.compute_linear_score(image)
            - (net.compute_linear_score(IMAGE) + 2 * net.compute_linear_score(BASELINE)) / 3
        )

    actual, reference = compute_preactivation(IMAGE), compute_preactivation(BASELINE)
    secant = (activation(actual) - activation(reference)) / (actual - reference)
    attribution = compute_deeplift(lambda image: activation(compute_preactivation(image)), IMAGE, baseline=BASELINE)
    np.testing.assert_allclose(attribution, secant * (LINEAR * (IMAGE - BASELINE)).sum(axis=-1), atol=1e-5)


def test_deeplift_attributes_product_by_shapley_values():
    image, baseline = np.float32([[[3], [5]]]), np.float32([[[1], [2]]])
    attribution = compute_deeplift(lambda x: x[0, 0, 0] * x[0, 1, 0], image, baseline=baseline)
    np.testing.assert_allclose(attribution, [[2 * 3.5, 3 * 2]])


def compute_composite_score(image):
    """Applies overlapping pooling, a residual, layer norm, a gate, attention and a log-softmax."""
    x = nn.max_pool(nn.relu(net.convolve(image / 128 - 1, net.CONV1_KERNEL)), (3, 3), (2, 2), "SAME")
    x = nn.silu(x + jax.nn.standardize(x))
    x = (x * nn.sigmoid(x.mean(axis=(0, 1), keepdims=True))).reshape(-1, 4)
    x = nn.softmax(x @ x.T) @ x
    return nn.log_softmax(jnp.concatenate([x.min(axis=0), x.mean(axis=0)]))[1]


@pytest.mark.slow
@pytest.mark.parametrize("score", [net.compute_score, compute_composite_score])
def test_deeplift_sums_to_score_delta(score):
    image = IMAGE.copy()
    image[:4, :6] = 0  # A masked region equals the baseline, and has ties in max pooling.
    score = jax.jit(score)
    attribution = compute_deeplift(score, image, baseline=0)
    assert attribution.sum() == pytest.approx(float(score(image) - score(0 * image)), rel=1e-3)


def test_deeplift_is_finite_where_gradient_is_infinite():
    image = np.float32([[[0], [9]]])
    np.testing.assert_allclose(compute_deeplift(lambda x: jnp.sqrt(x).sum(), image, baseline=4), [[-2, 1]], atol=1e-6)


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:Setting forward, backward hooks")
def test_deeplift_matches_captum():
    method = pytest.importorskip("captum.attr").DeepLift(net.create_torch_network())
    expected = method.attribute(net.to_torch(IMAGE), net.to_torch(BASELINE), target=1)
    np.testing.assert_allclose(
        compute_deeplift(net.compute_score, IMAGE, baseline=BASELINE), net.to_map(expected), atol=1e-6
    )


def test_deeplift_rejects_primitive_without_rule():
    with pytest.raises(InputError, match="sort"):
        compute_deeplift(lambda image: jnp.sort(image.ravel())[5], IMAGE)
