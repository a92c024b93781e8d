"""Tests the backbones' shapes, stages and attributions. test_pretrained.py compares their outputs with timm's."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage, special

from mdjax.errors import InputError
from mdjax.explain.deeplift import compute_deeplift
from mdjax.explain.gradients import compute_grad_cam
from mdjax.networks.backbones import BACKBONES, DEFAULT_WEIGHTS
from mdjax.networks.backbones.convnext import GlobalResponseNorm
from mdjax.networks.backbones.depthwise import convolve_depthwise
from mdjax.networks.backbones.inception_resnet import InceptionResNetV2
from mdjax.networks.backbones.token_layers import gelu
from mdjax.networks.backbones.vision_transformer import VisionTransformer
from mdjax.networks.guided_unet import Guide
from mdjax.networks.layers import convolve
from mdjax.networks.pooling import average_pool
from mdjax.networks.pretrained import load_pretrained
from mdjax.networks.variables import flatten_variables
from mdjax.transforms import incremental, optimize_for_inference
from tests.support.backbones import IMAGES, TINY_BACKBONES, create_random_variables


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "min_size", "features", "parameters"),
    [  # The parameter counts of timm's networks without their classifiers.
        ("convnext_tiny", 32, (1, 1, 768), 27_820_128),
        ("dinov2_small", 14, (1, 18, 768), 22_056_192),
        ("inception_resnet_v2", 75, (1, 6, 1536), 54_306_464),
        ("inception_v3", 75, (1, 6, 2048), 21_785_568),
        ("xception", 7, (1, 8, 2048), 20_806_952),
    ],
)
def test_backbone_has_published_parameter_count_and_enforces_min_size(name, min_size, features, parameters):
    initialize = partial(BACKBONES[name](dtype=jnp.bfloat16).init_with_output, jax.random.key(0), train=True)
    output, variables = jax.eval_shape(initialize, np.zeros((2, min_size, 256, 3), np.uint8))
    assert (output.shape, output.dtype) == ((2, *features), jnp.bfloat16)
    assert sum(array.size for array in jax.tree.leaves(variables["params"])) == parameters
    assert {array.dtype.name for array in jax.tree.leaves(variables)} == {"float32"}
    with pytest.raises(InputError, match=f"needs a size of at least {min_size}, but it is {min_size - 1}"):
        initialize(np.zeros((2, 256, min_size - 1, 3), np.uint8))


def test_only_xception_and_densenet_tiny_lack_default_weights():
    assert set(BACKBONES) ^ set(DEFAULT_WEIGHTS) == {"densenet_tiny", "xception"}


@pytest.mark.parametrize("size", [3, 7])
def test_convolve_depthwise_matches_reference_values_and_gradients(size):
    rng = np.random.default_rng(size)
    x, cotangent = rng.standard_normal((2, 2, 5, 9, 3), np.float32)
    kernel = rng.standard_normal((size, size, 1, 3), np.float32)

    @partial(jax.jit, static_argnums=0)
    def run(function):
        y, vjp_fn = jax.vjp(function, x, kernel)
        return y, *vjp_fn(cotangent)

    outputs = run(convolve_depthwise)
    assert_close(outputs[0][1, :, :, 2], ndimage.correlate(x[1, :, :, 2], kernel[:, :, 0, 2], mode="constant"), 1e-5)
    for actual, expected in zip(outputs, run(convolve), strict=True):
        assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(("size", "padded", "shape"), [(3, True, (6, 5)), (5, "SAME", (7, 4)), (3, "SAME", (1, 2))])
def test_strided_convolve_depthwise_matches_lax_values_and_gradients(size, padded, shape):
    rng = np.random.default_rng(size)
    x, kernel = rng.standard_normal((2, *shape, 3), np.float32), rng.standard_normal((size, size, 1, 3), np.float32)

    def convolve_with_lax(x, kernel):
        padding = "SAME" if padded == "SAME" else [(size // 2, size // 2)] * 2
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (2, 2), padding, dimension_numbers=layout, feature_group_count=3)

    @partial(jax.jit, static_argnums=0)
    def run(function):
        y, vjp_fn = jax.vjp(function, x, kernel)
        return y, *vjp_fn(jnp.sin(y))

    outputs = run(partial(convolve_depthwise, stride=2, padded=padded))
    for actual, expected in zip(outputs, run(convolve_with_lax), strict=True):
        assert_close(actual, expected, 1e-5)


def test_global_response_norm_has_finite_gradient_for_channel_of_zeros():
    x, variables = IMAGES * np.float32([1, 0, 1]), {"params": {"scale": np.ones(3), "bias": np.zeros(3)}}
    assert np.isfinite(jax.jit(jax.grad(lambda x: GlobalResponseNorm().apply(variables, x).sum()))(x)).all()


@pytest.mark.slow
def test_folding_and_deeplift_support_efficientnet():
    backbone, _ = TINY_BACKBONES["efficientnet"]
    variables, apply = create_random_variables(backbone), jax.jit(backbone.apply)
    assert_close(optimize_for_inference(backbone.apply, variables, IMAGES)(IMAGES), apply(variables, IMAGES))

    def compute_score(image):
        return apply(variables, image[None]).mean()

    score_delta = compute_score(IMAGES[0]) - compute_score(0 * IMAGES[0])
    assert compute_deeplift(compute_score, IMAGES[0]).sum() == pytest.approx(float(score_delta), rel=1e-2)


def test_gelu_matches_input_times_normal_cdf():
    x = np.linspace(-8, 8, 401, dtype=np.float32)
    np.testing.assert_allclose(jax.jit(gelu)(x), x * special.ndtr(x), atol=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY_BACKBONES)
def test_split_backbone_under_incremental_matches_full_backbone(name):
    backbone, split_index = TINY_BACKBONES[name]
    variables, corners = create_random_variables(backbone), [(0, 0), (19, 7), (39, 26)]
    patches, patched_images = IMAGES[:, :5, :5][::-1], np.stack([IMAGES[0]] * 3)
    for image, patch, (top, left) in zip(patched_images, patches, corners, strict=True):
        image[top : top + 5, left : left + 5] = patch
    expected = jax.jit(backbone.apply)(variables, patched_images)
    assert np.ptp(expected, axis=0).max() > 0.01 * np.abs(expected).max()

    first_stages, last_stages = backbone.clone(stop=split_index), backbone.clone(start=split_index)
    run_incrementally = incremental(
        lambda image: last_stages.apply(variables, first_stages.apply(variables, image[None]))[0]
    )
    assert_close(run_incrementally(IMAGES[0], patches, np.array(corners)), expected)


@pytest.mark.slow
def test_optimize_for_inference_preserves_inception_block_outputs():
    """This block has average pooling that excludes padding, between a convolution and its batch norm."""
    block = InceptionResNetV2(start=1, stop=2)
    variables, inputs = create_random_variables(block, IMAGES.shape[1:]), IMAGES[:, :6, :5] / 255
    prepared = optimize_for_inference(block.apply, variables, inputs)
    assert_close(prepared(inputs), jax.jit(block.apply)(variables, inputs))


@pytest.mark.slow
@pytest.mark.parametrize(("register_count", "prefix_rows"), [(0, 1), (4, 2)])
def test_dinov2_taps_and_guide_maps_exclude_class_token(register_count, prefix_rows):
    backbone, images = (
        VisionTransformer(depth=2, width=8, heads=2, register_count=register_count),
        np.random.default_rng(0).uniform(0, 255, (1, 28, 42, 3)),
    )
    stages, variables = backbone.init_with_output(jax.random.key(0), images, method="stages")
    assert [stage.tap.shape[1:3] for stage in stages] == [(2, 3)] * 3
    (patches,) = Guide(backbone.clone(stop=2)).apply({"params": {"backbone": variables["params"]}}, images).maps
    np.testing.assert_array_equal(patches, stages[1].output[:, prefix_rows:])


@pytest.mark.slow
def test_dinov2_distributes_class_token_by_attention():
    backbone, _ = TINY_BACKBONES["dinov2"]
    run = partial(backbone.apply, capture_intermediates=True)
    features, state = jax.device_get(jax.jit(run)(create_random_variables(backbone), IMAGES))
    layers = {
        name.removesuffix("/__call__"): calls[0] for name, calls in flatten_variables(state["intermediates"]).items()
    }
    query, key = (
        layers[f"encoder.layer.1/attention.attention.{name}"].reshape(3, 7, 2, 4) for name in ("query", "key")
    )
    attention = special.softmax(np.einsum("bhd,bphd->bhp", query[:, 0], key[:, 1:]) / 2, axis=-1).mean(axis=1)
    tokens = layers["layernorm"]
    assert features.shape == (3, 3, 2, 16)
    assert_close(features[..., :8].mean(axis=(1, 2)), tokens[:, 0])
    assert_close(features[..., :8].reshape(3, 6, 8), 6 * attention[:, :, None] * tokens[:, :1])
    assert_close(features[..., 8:].reshape(3, 6, 8), tokens[:, 1:])


@pytest.mark.peers
@pytest.mark.parametrize("name", ["convnext_tiny", "dinov2_small", "inception_resnet_v2", "inception_v3"])
def test_grad_cam_localizes_spot_with_pretrained_weights(name):
    """The score projects the features onto the direction from those of bare skin to those of the spotted image."""
    backbone, spot = BACKBONES[name](), np.hypot(*(np.indices((256, 256)) - np.array([[[80]], [[170]]]))) < 30
    variables, split_index = load_pretrained(backbone, DEFAULT_WEIGHTS[name]), backbone.num_spatial_stages
    skin = np.random.default_rng(0).normal((220, 170, 150), 4, (256, 256, 3)).astype(np.float32)
    spotted = np.where(spot[..., None], skin / 4, skin)

    def compute_pooled_features(features):
        return average_pool(backbone.clone(start=split_index).apply(variables, features[None]))[0]

    first_stages = partial(jax.jit(backbone.clone(stop=split_index).apply), variables)
    direction = compute_pooled_features(first_stages(spotted[None])[0]) - compute_pooled_features(
        first_stages(skin[None])[0]
    )
    heatmap = compute_grad_cam(
        lambda image: first_stages(image[None])[0],
        lambda features: compute_pooled_features(features) @ direction,
        spotted,
    )
    peak = np.unravel_index(np.argmax(heatmap), spot.shape)
    assert ndimage.distance_transform_edt(~spot)[peak] < 16
