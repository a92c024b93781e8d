import jax
import numpy as np
import pytest

from mdjax.networks.backbones import BACKBONES
from mdjax.networks.backbones.architectures import ARCHITECTURES
from mdjax.networks.backbones.convnext import ConvNeXt
from mdjax.networks.backbones.vision_transformer import VisionTransformer
from mdjax.networks.classifier_cuts import ClassifierPrefix, ClassifierSuffix, find_cuts
from mdjax.networks.head import Classifier, Head
from mdjax.networks.variables import init_random_variables

IMAGE = np.random.default_rng(0).uniform(0, 255, (32, 32, 3)).astype(np.float32)


@pytest.mark.parametrize(
    ("backbone", "expected"),
    [
        (ConvNeXt(blocks=(1, 2, 3, 1), width=8), (4, 7)),
        (BACKBONES["vgg16"](), (3, 4)),
        (BACKBONES["resnet50"](), (3, 4)),
        (BACKBONES["densenet201"](blocks=(1, 1, 1, 1)), (2, 3)),
        (ConvNeXt(blocks=(1, 2, 3, 1), width=8, stop=3), (3,)),
        (ARCHITECTURES["efficientnet_b0"], (6, 12)),
        (VisionTransformer(depth=2), ()),
        (VisionTransformer(depth=2, register_count=4), ()),
    ],
)
def test_cuts_end_strides_8_and_16(backbone, expected):
    assert find_cuts(backbone, 224) == expected


@pytest.mark.parametrize(
    ("average_flips", "pool_all_stages", "cut"), [(False, True, 2), (True, False, 1), (True, True, 3)]
)
def test_suffix_of_prefix_equals_classifier(average_flips, pool_all_stages, cut):
    network = Classifier(BACKBONES["densenet_tiny"](), Head((5,), 3), average_flips, pool_all_stages)
    variables = init_random_variables(jax.random.key(0), network, IMAGE.shape)
    expected = jax.jit(network.apply)(variables, IMAGE[None])
    features = jax.jit(ClassifierPrefix.__call__)(ClassifierPrefix(variables, network, cut), IMAGE)
    for name in ("logits", "features"):
        actual = jax.jit(ClassifierSuffix.__call__)(ClassifierSuffix(variables, network, cut, name), features)
        np.testing.assert_allclose(actual, getattr(expected, name)[0], atol=1e-5)


@pytest.mark.parametrize(("average_flips", "cut"), [(False, 1), (True, 2), (False, 3)])
def test_projected_taps_of_linear_head_give_same_logits(average_flips, cut):
    network = Classifier(ConvNeXt(blocks=(1, 1, 1), width=8, stop=3), Head((), 3, normalize=True), average_flips, True)
    rng = np.random.default_rng(cut)
    variables = jax.tree.map(
        lambda array: array + rng.uniform(0, 0.2, array.shape).astype(np.float32),
        init_random_variables(jax.random.key(0), network, IMAGE.shape),
    )
    features = jax.jit(ClassifierPrefix.__call__)(ClassifierPrefix(variables, network, cut), IMAGE)
    actual = jax.jit(ClassifierSuffix.__call__)(ClassifierSuffix(variables, network, cut), features)
    assert {tap.shape[-1] for tap in features[:-1]} == {6}
    np.testing.assert_allclose(actual, jax.jit(network.apply)(variables, IMAGE[None]).logits[0], rtol=1e-5, atol=1e-5)


def test_features_of_every_flip_change_where_image_changes():
    network = Classifier(BACKBONES["densenet_tiny"](), Head((), 3), average_flips=True)
    prefix = ClassifierPrefix(init_random_variables(jax.random.key(0), network, IMAGE.shape), network, 1)
    edited = IMAGE.copy()
    edited[:4, :4] = 0
    (clean,), (changed,) = map(jax.jit(prefix.__call__), (IMAGE, edited))
    is_changed = np.any(clean != changed, axis=-1)
    assert is_changed[0, 0].all() and not is_changed[4:].any() and not is_changed[:, 4:].any()
