import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, special

from mdjax.networks.backbones.densenet import DenseNet
from mdjax.networks.backbones.resnet import ResNet
from mdjax.networks.backbones.vgg import VGG
from mdjax.networks.committee import compute_log_odds, concatenate_committee_inputs
from mdjax.networks.head import Head, Outputs
from mdjax.networks.unet import ECA, UNet
from mdjax.networks.variables import flatten_variables, get_variable_shapes, init_random_variables
from tests.support.modes import every_mode

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).uniform(0, 255, (4, 32, 48, 3)).astype(np.float32)


def create_perturbed_variables(network, shape):
    """Returns variables in which no scale is 1 and no bias is 0."""
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda x: x + rng.uniform(-0.1, 0.1, x.shape).astype("f4"),
        jax.device_get(init_random_variables(KEY, network, shape)),
    )


@every_mode
@pytest.mark.parametrize(("channels", "kernel_size"), [(16, 3), (64, 3), (256, 5)])
def test_eca_gates_channels_by_neighboring_means(channels, kernel_size, mode):
    x = np.random.default_rng(0).normal(1, 2, (2, 5, 7, channels)).astype(np.float32)
    variables = ECA().init(KEY, x)
    kernel = np.ravel(variables["params"]["mix"]["kernel"])
    gates = special.expit(ndimage.correlate1d(x.mean(axis=(1, 2)), kernel, axis=1, mode="constant"))
    assert len(kernel) == kernel_size
    np.testing.assert_allclose(mode(lambda x: ECA().apply(variables, x))(x), x * gates[:, None, None], atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("attention", "gates"), [(True, 5), (False, 0)])
def test_unet_pools_to_6_by_8_and_gates_every_skip(attention, gates):
    network = UNet(attention=attention)
    variables = get_variable_shapes(network, (192, 256, 3))
    logits, state = jax.eval_shape(
        lambda variables: network.apply(variables, jnp.zeros((2, 192, 256, 3)), capture_intermediates=True), variables
    )
    assert logits.shape == (2, 192, 256)
    assert state["intermediates"]["bottom.norm2"]["__call__"][0].shape == (2, 6, 8, 1024)
    assert sum(name.startswith("skip") for name in variables["params"]) == gates


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_shared_statistics_match_reference_outputs_gradients_and_batch_stats(backend, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    shared = DenseNet(blocks=(2, 5), growth=4)
    variables = create_perturbed_variables(shared, IMAGES.shape[1:])

    def run(network):
        def compute_loss(params, images):
            features, statistics = network.apply({**variables, "params": params}, images, True, mutable="batch_stats")
            return jnp.sin(features).mean(), (features, statistics)

        return jax.tree.leaves(jax.jit(jax.grad(compute_loss, (0, 1), has_aux=True))(variables["params"], IMAGES))

    for actual, expected in zip(run(shared), run(shared.clone(share_statistics=False)), strict=True):
        assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected) + 1e-7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backbone", "size"),
    [
        (DenseNet(blocks=(1, 2), growth=4), 32),
        (ResNet(blocks=(1, 2), width=4), 32),
        (VGG(depths=(1, 2), widths=(4, 4), dense_width=8), 28),
    ],
)
def test_split_backbone_matches_full_backbone(backbone, size):
    images = IMAGES[:, :size, :size]
    variables = create_perturbed_variables(backbone, images.shape[1:])
    expected = jax.jit(backbone.apply)(variables, images)
    for split_index in (1, 2):
        first_stages, last_stages = backbone.clone(stop=split_index), backbone.clone(start=split_index)
        intermediate = jax.jit(first_stages.apply)(variables, images)
        np.testing.assert_allclose(jax.jit(last_stages.apply)(variables, intermediate), expected, rtol=1e-4, atol=1e-5)
        names = [
            *flatten_variables(get_variable_shapes(first_stages, images.shape[1:])),
            *flatten_variables(get_variable_shapes(last_stages, intermediate.shape[1:])),
        ]
        assert sorted(names) == sorted(flatten_variables(variables))


@pytest.mark.slow
def test_head_is_mlp_whose_features_are_last_hidden_layer():
    head, x = Head((128, 64, 32), 2, dropout=0.1), IMAGES[:, 0, :, 0] / 255
    variables = create_perturbed_variables(head, x.shape[1:])
    logits, features, _ = head.apply(variables, x)
    for name in ("hidden0", "hidden1", "hidden2"):
        x = np.maximum(x @ variables["params"][name]["kernel"] + variables["params"][name]["bias"], 0)
    last = variables["params"]["logits"]
    np.testing.assert_allclose(features, x, atol=1e-5)
    np.testing.assert_allclose(logits, x @ last["kernel"] + last["bias"], atol=1e-5)


def test_committee_inputs_concatenate_features_or_probabilities():
    outputs = [
        Outputs(jnp.log(jnp.array([1.0, 3.0])), jnp.array([5.0, 6.0]), None),
        Outputs(jnp.zeros(2), jnp.array([7.0]), None),
    ]
    np.testing.assert_allclose(concatenate_committee_inputs(outputs, "softmax"), [0.75, 0.5], rtol=1e-6)
    np.testing.assert_array_equal(concatenate_committee_inputs(outputs, "features"), [5, 6, 7])


def test_log_odds_do_not_saturate():
    assert compute_log_odds(np.log([0.5, 0.2, 0.3]), 1) == pytest.approx(special.logit(0.2), rel=1e-6)
    assert compute_log_odds(np.array([-40.0, 40.0]), 1) == 80


@pytest.mark.slow
@pytest.mark.parametrize("network", [DenseNet(blocks=(2,), growth=4), ResNet(blocks=(1,), width=4), UNet((4, 4))])
def test_rematerialize_preserves_gradients_and_statistics_with_fewer_residuals(network):
    variables = create_perturbed_variables(network, IMAGES.shape[1:])

    def run(network):
        def compute_loss(params):
            outputs, statistics = network.apply({**variables, "params": params}, IMAGES, True, mutable="batch_stats")
            return jnp.sin(outputs).mean(), statistics

        residuals = jax.eval_shape(lambda params: jax.vjp(compute_loss, params, has_aux=True)[1], variables["params"])
        return jax.jit(jax.grad(compute_loss, has_aux=True))(variables["params"]), sum(
            x.size for x in jax.tree.leaves(residuals)
        )

    (expected, reference_size), (actual, size) = run(network), run(network.clone(rematerialize=True))
    chex.assert_trees_all_close(actual, expected, atol=1e-5)
    assert size < reference_size / 2
