import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.ndimage import zoom

from mdjax.errors import InputError
from mdjax.explain.gradients import compute_grad_cam, compute_integrated_gradients
from mdjax.networks import create_classifier, init_variables
from mdjax.networks.backbone import normalize_pixels
from mdjax.networks.backbones.convnext import ConvNeXt
from tests.support import small_network as net
from tests.support.small_network import BASELINE, IMAGE, LINEAR


def test_integrated_gradients_of_linear_model_are_weight_times_delta():
    color = np.float32([200, 150, 120])
    attribution = compute_integrated_gradients(net.compute_linear_score, IMAGE, baseline=color, steps=3)
    np.testing.assert_allclose(attribution, (LINEAR * (IMAGE - color)).sum(axis=-1), atol=1e-5)


def test_integrated_gradients_are_exact_for_cubic_with_uneven_chunks_under_jit_and_vmap():
    def explain(image):
        return compute_integrated_gradients(lambda x: ((x / 255) ** 3).sum(), image, baseline=50, steps=5, chunk_size=2)

    images = np.stack([IMAGE, BASELINE])
    expected = ((images / 255) ** 3 - (50 / 255) ** 3).sum(axis=-1)
    np.testing.assert_allclose(jax.jit(jax.vmap(explain))(images), expected, atol=1e-5)


@pytest.mark.slow
def test_integrated_gradients_sum_to_score_delta():
    attribution = compute_integrated_gradients(net.compute_score, IMAGE, baseline=BASELINE, steps=300, chunk_size=50)
    assert attribution.sum() == pytest.approx(float(net.compute_score(IMAGE) - net.compute_score(BASELINE)), rel=0.02)


@pytest.mark.peers
def test_integrated_gradients_match_captum():
    method = pytest.importorskip("captum.attr").IntegratedGradients(net.create_torch_network())
    expected = method.attribute(net.to_torch(IMAGE), net.to_torch(BASELINE), target=1, n_steps=50)
    attribution = compute_integrated_gradients(net.compute_score, IMAGE, baseline=BASELINE, steps=50)
    np.testing.assert_allclose(attribution, net.to_map(expected), atol=1e-6)


def test_grad_cam_of_pooled_linear_head_equals_class_activation_map():
    weights = np.float32([1, -2, 3, -4, 5])
    attribution = compute_grad_cam(net.compute_features, lambda features: features.mean(axis=(0, 1)) @ weights, IMAGE)
    expected = zoom(np.asarray(net.compute_features(IMAGE)) @ weights / 48, 2, order=1, mode="nearest", grid_mode=True)
    assert expected.min() < 0 < expected.max()
    np.testing.assert_allclose(attribution, expected, atol=1e-6)


@pytest.mark.peers
def test_grad_cam_matches_captum():
    captum, network = pytest.importorskip("captum.attr"), net.create_torch_network()
    coarse = captum.LayerGradCam(network, network[6]).attribute(net.to_torch(IMAGE), target=1)
    expected = captum.LayerAttribution.interpolate(coarse, (12, 16), "bilinear")
    attribution = compute_grad_cam(net.compute_features, lambda features: net.compute_logits(features)[1], IMAGE)
    np.testing.assert_allclose(attribution, net.to_map(expected), atol=1e-7)


def test_gradient_methods_reject_invalid_arguments():
    with pytest.raises(InputError, match="must return a scalar"):
        compute_integrated_gradients(net.predict, IMAGE)
    with pytest.raises(InputError, match="steps"):
        compute_integrated_gradients(net.compute_score, IMAGE, steps=0)
    with pytest.raises(InputError, match="chunk_size"):
        compute_integrated_gradients(net.compute_score, IMAGE, chunk_size=0)
    with pytest.raises(InputError, match="features_fn"):
        compute_grad_cam(net.predict, np.sum, IMAGE)


@pytest.mark.peers
def test_grad_cam_matches_captum_and_sums_to_zero_if_layer_norm_follows_pooling(tmp_path):
    """Layer norm makes the score invariant to the features' scale, so only the ranking of the cells has a meaning."""
    captum, timm = pytest.importorskip("captum.attr"), pytest.importorskip("timm")
    pytest.importorskip("torch").manual_seed(0)
    options = {"depths": (1, 1, 1, 1), "dims": (8, 16, 32, 64), "ls_init_value": 1, "num_classes": 3, "norm_eps": 1e-6}
    peer = timm.create_model("convnext_tiny", **options).eval()
    save_file({name: array.numpy() for name, array in peer.state_dict().items()}, tmp_path / "peer.safetensors")
    image = np.random.default_rng(0).uniform(0, 255, (96, 128, 3)).astype(np.float32)
    expected = captum.LayerGradCam(peer, peer.stages[-1]).attribute(net.to_torch(np.array(normalize_pixels(image))), 1)

    network = create_classifier(ConvNeXt(blocks=(1, 1, 1, 1), width=8), num_classes=3)
    variables = init_variables(jax.random.key(0), network, weights=str(tmp_path / "peer.safetensors"))
    weight, bias = (array.detach().numpy() for array in peer.head.fc.parameters())
    variables["params"]["head"]["logits"] = {"kernel": weight.T, "bias": bias}
    attribution = compute_grad_cam(
        lambda image: network.apply(variables, image[None], method="feature_map")[0],
        lambda features: network.apply(variables, features[None], method="classify_feature_map").logits[0, 1],
        image,
    )
    expected = expected.detach()
    scale = float(expected.abs().max())
    assert abs(float(expected.sum())) < 1e-2 * scale
    expected_map = net.to_map(captum.LayerAttribution.interpolate(expected, (96, 128), "bilinear"))
    np.testing.assert_allclose(attribution, expected_map, atol=1e-3 * scale)
