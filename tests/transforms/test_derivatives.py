"""Forward-mode, reverse-mode and second derivatives of the layers and transforms that have custom rules."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mdjax.errors import InputError
from mdjax.explain.deeplift import compute_deeplift
from mdjax.networks.backbones.convnext import ConvNeXt
from mdjax.networks.backbones.depthwise import convolve_depthwise
from mdjax.networks.layers import convolve
from mdjax.networks.variables import get_variable_shapes
from mdjax.transforms import incremental, optimize_for_inference

RNG = np.random.default_rng(0)
IMAGE, PATCHES = RNG.standard_normal((6, 5, 2), np.float32), RNG.standard_normal((2, 2, 2, 2), np.float32)
CORNERS = np.array([[0, 0], [3, 2]])


@jax.custom_vjp
def reverse_gradient(x):
    return x


reverse_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))


@jax.custom_jvp
def round_straight_through(x):
    return jnp.round(x)


round_straight_through.defjvp(lambda primals, tangents: (jnp.round(*primals), *tangents))


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
@pytest.mark.parametrize(("layer", "slope"), [(reverse_gradient, -1), (round_straight_through, 1)])
def test_incremental_gradient_uses_custom_rules(layer, slope, transform):
    def compute_total(scale, image, patches):
        return incremental(lambda x: layer(scale * x).sum())(image, patches, CORNERS).sum()

    gradients = jax.grad(transform(compute_total), (0, 1, 2))(np.float32(4), IMAGE, PATCHES)
    unpatched_counts = np.full(IMAGE.shape, 2.0)
    unpatched_counts[:2, :2] = unpatched_counts[3:5, 2:4] = 1
    expected = (unpatched_counts * IMAGE).sum() + PATCHES.sum(), 4 * unpatched_counts, np.full(PATCHES.shape, 4)
    for actual, unsigned in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(actual, slope * unsigned, rtol=1e-5)


@pytest.mark.parametrize("layer", [reverse_gradient, round_straight_through])
def test_prepared_function_rejects_gradient_that_ignores_custom_rules(layer):
    def prepare(scale):
        return incremental(lambda x: (layer(scale) * layer(x)).sum()).prepare(IMAGE, (2, 2))

    for function, argument in [
        (lambda patches: prepare(1.0)(patches, CORNERS).sum(), PATCHES),
        (lambda scale: prepare(scale)(PATCHES, CORNERS).sum(), 1.0),
        (optimize_for_inference(lambda _, x: layer(x).sum(), {}, IMAGE), IMAGE),
    ]:
        with pytest.raises(InputError, match="custom derivative rules"):
            jax.grad(function)(argument)


def test_deeplift_sums_to_score_delta_through_log2():
    def compute_score(image):
        return jnp.log2(1 + image**2).sum()

    assert compute_deeplift(compute_score, IMAGE).sum() == pytest.approx(np.log2(1 + IMAGE**2).sum(), rel=1e-5)


@pytest.mark.slow
def test_convolve_depthwise_matches_lax_jvp_and_hessian():
    primals = RNG.standard_normal((1, 3, 4, 2), np.float32), RNG.standard_normal((3, 3, 1, 2), np.float32)

    def differentiate(layer):
        hessian = jax.hessian(lambda *arrays: jnp.sin(layer(*arrays)).sum(), (0, 1))
        return jax.jit(lambda *arrays: (jax.jvp(layer, arrays, arrays), hessian(*arrays)))(*primals)

    chex.assert_trees_all_close(differentiate(convolve_depthwise), differentiate(convolve), atol=1e-4)


@pytest.mark.slow
def test_convnext_with_lora_has_forward_and_second_derivatives_at_inference(monkeypatch):
    rng = np.random.default_rng(0)
    network, images = ConvNeXt(blocks=(1,), width=4, lora_rank=2), rng.uniform(0, 255, (1, 8, 8, 3)).astype("f4")
    variables = jax.tree.map(
        lambda array: rng.standard_normal(array.shape, "f4"), get_variable_shapes(network, images.shape[1:])
    )

    def compute_score(brightness):
        return network.apply(variables, brightness * images).sum()

    def compute_derivatives():
        transforms = (jax.jacfwd, jax.grad, jax.hessian)
        return jax.jit(lambda x: [transform(compute_score)(x) for transform in transforms])(1.0)

    derivatives = compute_derivatives()
    # The accelerators' path is XLA's convolution, which has no custom rule.
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    np.testing.assert_allclose(derivatives, compute_derivatives(), rtol=1e-3)
