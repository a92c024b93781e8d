import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mdjax.errors import InputError
from mdjax.explain.lime import compute_lime
from tests.support import small_network as net
from tests.support.small_network import BASELINE, IMAGE, LINEAR

KEY = jax.random.key(0)
TILES = np.arange(12).reshape(3, 4).repeat(4, axis=0).repeat(4, axis=1)


@pytest.mark.slow
def test_lime_recovers_linear_model_with_mean_color_baseline():
    def predict(image):
        probability = 0.5 + net.compute_linear_score(image) / 1000
        return jnp.stack([1 - probability, probability])

    attribution = compute_lime(
        KEY, predict, IMAGE, target=1, segments=3 * TILES + 5, samples=50, ridge=0, chunk_size=16
    )
    for tile in range(12):
        pixels, weights = IMAGE[tile == TILES], LINEAR[tile == TILES]
        expected = np.sum(weights * (pixels - pixels.mean(axis=0))) / 1000
        np.testing.assert_allclose(attribution[tile == TILES], expected, atol=1e-6)


@pytest.mark.slow
def test_lime_localizes_synthetic_spot_with_superpixels():
    rows, columns = np.ogrid[:40, :56]
    spot = np.hypot(rows - 14, columns - 37) < 7
    image = np.where(spot[..., None], [60, 40, 30], [220, 170, 150]).astype(np.uint8)

    def predict(image):
        return jax.nn.softmax(jnp.array([0, 1]) * (140 - image[..., 0].mean(where=spot)) / 80)

    attribution = np.asarray(compute_lime(KEY, predict, image, target=1, segments=12, samples=200, baseline=220))
    assert attribution[spot].mean() > 10 * np.abs(attribution[~spot]).mean()


@pytest.mark.peers
def test_lime_matches_captum_on_same_samples():
    captum, torch = pytest.importorskip("captum.attr"), pytest.importorskip("torch")
    from captum._utils.models.linear_model import SkLearnRidge

    visible = np.array(jax.random.bernoulli(KEY, shape=(40, 12)), np.float32)
    visible[0] = 1
    rows, network = iter(torch.tensor(visible)[:, None]), net.create_torch_network()

    def compute_similarity(original, perturbed, interpretable, **_):
        distance = 1 - torch.cosine_similarity(interpretable, torch.ones(1, 12))
        return torch.exp(-(distance**2) / (2 * 0.25**2))

    method = captum.Lime(
        lambda x: network(x).softmax(1), SkLearnRidge(alpha=1), compute_similarity, lambda *_, **__: next(rows)
    )
    expected = method.attribute(
        net.to_torch(IMAGE),
        net.to_torch(BASELINE),
        target=2,
        feature_mask=torch.tensor(TILES)[None, None],
        n_samples=40,
    )
    attribution = compute_lime(KEY, net.predict, IMAGE, target=2, segments=TILES, samples=40, baseline=BASELINE)
    np.testing.assert_allclose(attribution, expected[0, 0].numpy(), atol=1e-6)


@pytest.mark.parametrize(
    "setting", [{"target": 3}, {"segments": 0}, {"segments": TILES.T}, {"samples": 0}, {"kernel_width": 0}]
)
@pytest.mark.usefixtures("disable_type_checks")
def test_lime_rejects_invalid_arguments(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        compute_lime(
            KEY, net.predict, IMAGE, **{"target": 0, "segments": TILES, "samples": 40, "baseline": 0} | setting
        )
