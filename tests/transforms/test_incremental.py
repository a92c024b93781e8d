"""Tests `incremental` against the `vmap` expression that defines it."""

from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import primitives

from mdjax.errors import InputError
from mdjax.networks.backbones import BACKBONES
from mdjax.transforms import incremental

HEIGHT, WIDTH, CHANNELS = 37, 29, 4
NHWC = ("NHWC", "HWIO", "NHWC")


def run_reference(f, image, patches, corners):
    return jax.vmap(lambda p, c: f(lax.dynamic_update_slice(image, p, (c[0], c[1], 0))))(patches, corners)


def sample_normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def create_inputs(rng, patch_shape=(4, 3), size=(HEIGHT, WIDTH)):
    """Returns an image, patches and corners: at the image's corners, out of bounds and at every offset modulo 4."""
    bottom, right = np.subtract(size, patch_shape)
    edges = [(0, 0), (0, right), (bottom, 0), (bottom, right), (1, right - 1), (-1, -9), (99, -99)]
    corners = np.array(edges + [(8 + phase, 13 - phase) for phase in range(4)], np.int32)
    return sample_normal(rng, *size, CHANNELS), sample_normal(rng, len(corners), *patch_shape, CHANNELS), corners


def assert_close(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_leaf, expected_leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (actual_leaf.shape, actual_leaf.dtype) == (expected_leaf.shape, expected_leaf.dtype)
        actual_leaf, expected_leaf = np.asarray(actual_leaf, float), np.asarray(expected_leaf, float)
        assert np.isfinite(expected_leaf).all()
        np.testing.assert_allclose(actual_leaf, expected_leaf, rtol=0, atol=tolerance * np.abs(expected_leaf).max())


def assert_matches_vmap(f, image, patches, corners, tolerance=2e-5):
    expected = jax.jit(run_reference, static_argnums=0)(f, image, patches, corners)
    assert_close(jax.jit(incremental(f))(image, patches, corners), expected, tolerance)


def convolve(rng, x, size=(3, 3), strides=(1, 1), padding="SAME", groups=1, features=CHANNELS, **options):
    kernel = sample_normal(rng, *size, x.shape[-1] // groups, features)
    kernel /= np.float32(np.sqrt(kernel[..., 0].size))
    return lax.conv_general_dilated(
        x, kernel, strides, padding, dimension_numbers=NHWC, feature_group_count=groups, **options
    )


def sample_pair(rng, low, high):
    return tuple(rng.integers(low, high + 1, 2).tolist())


def apply_random_convolution(rng, x):
    padding = [sample_pair(rng, -1, 3), sample_pair(rng, 0, 3)]
    groups = int(rng.choice([1, 2, 4]))
    return convolve(
        rng, x, sample_pair(rng, 1, 3), sample_pair(rng, 1, 2), padding, groups, rhs_dilation=sample_pair(rng, 1, 2)
    )


def apply_random_pooling(rng, x):
    pool = [nn.max_pool, nn.avg_pool, nn.pooling.min_pool][rng.integers(3)]
    return pool(x, sample_pair(rng, 2, 3), sample_pair(rng, 1, 2), [sample_pair(rng, 0, 1), sample_pair(rng, 0, 1)])


def apply_batch_norm(rng, x):
    mean, scale, offset = (jnp.expand_dims(vector, (0, 1, 2)) for vector in sample_normal(rng, 3, x.shape[-1]))
    return (x - mean) * scale + offset


def apply_dense_block(rng, x):
    for _ in range(2):
        x = jnp.concatenate([x, convolve(rng, nn.relu(apply_batch_norm(rng, x)))], axis=-1)
    return x @ sample_normal(rng, x.shape[-1], CHANNELS) / 3


def convolve_channels_first(rng, x):
    return lax.conv(x.transpose(0, 3, 2, 1), sample_normal(rng, 4, 4, 3, 2) / 5, (1, 1), "SAME").transpose(0, 3, 2, 1)


@jax.custom_vjp
def multiply_by_two(x):
    return 2 * x


multiply_by_two.defvjp(lambda x: (2 * x, None), lambda _, gradient: (2 * gradient,))


def bind_closed_call(function, x):
    return primitives.closed_call_p.bind(x, call_jaxpr=jax.make_jaxpr(function)(x))[0]


# Each maps [1, height, width, 4] to [1, new_height, new_width, 4].
LOCAL_LAYERS = {
    "convolution": apply_random_convolution,
    "pooling": apply_random_pooling,
    "batch norm": lambda rng, x: nn.relu(apply_batch_norm(rng, convolve(rng, x))),
    "residual": lambda rng, x: x + convolve(rng, nn.gelu(convolve(rng, x, (1, 4)))),
    "strided residual": lambda rng, x: convolve(rng, x, (1, 1), (2, 2)) + convolve(rng, x, (3, 3), (2, 2)),
    "dense block": apply_dense_block,
    "channels first": convolve_channels_first,
    "layer norm": lambda rng, x: nn.LayerNorm(use_bias=False, use_scale=False, epsilon=0.1).apply({}, x),
    "channel split": lambda rng, x: jnp.concatenate(jnp.split(x, [1], -1)[::-1], -1) * x[..., 2, None] + x[..., ::-1],
    "channel shuffle": lambda rng, x: x.reshape(*x.shape[:3], 2, 2).swapaxes(3, 4).reshape(x.shape),
    "channel slice": lambda rng, x: x + lax.dynamic_slice_in_dim(x.cumsum(-1), jnp.int32(2), 1, axis=3),
    "padding": lambda rng, x: jnp.pad(
        x, [(0, 0), sample_pair(rng, 0, 3), sample_pair(rng, 1, 3), (0, 0)], constant_values=0.5
    ),
    "crop": lambda rng, x: lax.slice(x, (0, 2, 1, 0), (1, x.shape[1] - 1, x.shape[2], 4), (1, 1, 2, 1)),
    "position": lambda rng, x: jnp.where(x > sample_normal(rng, *x.shape), x, sample_normal(rng, x.shape[2], 1)),
    "nested calls": lambda rng, x: jax.jit(jax.checkpoint(lambda y: multiply_by_two(convolve(rng, y))))(x),
    "closed call": lambda rng, x: bind_closed_call(jnp.tanh, x),
    "log2": lambda rng, x: jnp.log2(1 + x**2),
    "stack": lambda rng, x: jnp.stack([x, 2 * x], axis=1).sum(1) + jnp.stack(jnp.unstack(x, axis=3)[::-1], axis=3),
    "unstack": lambda rng, x: jnp.unstack(x)[0][None],
    "tile": lambda rng, x: jnp.tile(x[..., :2], (1, 1, 1, 2)),
    "einsum": lambda rng, x: (
        jnp.einsum("oc,nhwc->nhwo", sample_normal(rng, 4, 4), x) * jnp.einsum("...c,...c", x, x)[..., None]
    ),
}
GLOBAL_LAYERS = {
    "squeeze and excite": lambda rng, x: x * nn.sigmoid(x.mean((1, 2), keepdims=True)),
    "tiled rows": lambda rng, x: jnp.tile(x, (1, 2, 1, 1)),
    "row sums": lambda rng, x: x + x.cumsum(1) / 9,
    "mirror": lambda rng, x: x + x[:, :, ::-1],
    "column concatenation": lambda rng, x: jnp.concatenate([x, x[:, :, :3]], axis=2),
    "transposed convolution": lambda rng, x: convolve(rng, x, padding=[(1, 1), (2, 0)], lhs_dilation=(2, 1)),
    "reflection": lambda rng, x: jnp.pad(x, [(0, 0), (2, 1), (1, 2), (0, 0)], mode="reflect"),
    "interior padding": lambda rng, x: lax.pad(x, x.max(), [(0, 0, 0), (1, -1, 0), (0, 1, 1), (0, 0, 0)]),
    "spatial transpose": lambda rng, x: (lambda y: y + y.swapaxes(1, 2))(
        x[:, : min(x.shape[1:3]), : min(x.shape[1:3])]
    ),
    "image-dependent kernel": lambda rng, x: lax.conv_general_dilated(
        x, x[0, :2, :2, :, None] * sample_normal(rng, 1, 1, 1, 4) / 4, (1, 1), "SAME", dimension_numbers=NHWC
    ),
    "loop": lambda rng, x: lax.fori_loop(0, 2, lambda _, y: jnp.tanh(jnp.roll(y, 1, axis=1)), x),
}
LAYERS = LOCAL_LAYERS | GLOBAL_LAYERS


def create_network(names, seed=0):
    def f(image):
        rng, x = np.random.default_rng(seed), image[None]
        for name in names:
            if min(x.shape[1:3]) > 6:
                x = LAYERS[name](rng, x)
        return x[0]

    return f


@pytest.mark.parametrize("name", LAYERS)
def test_incremental_matches_vmap_for_layer(name):
    # The surrounding layers extend its box out of bounds, and would propagate any undefined values from there.
    assert_matches_vmap(create_network(["batch norm", name, "batch norm"]), *create_inputs(np.random.default_rng(0)))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8))
def test_incremental_matches_vmap_for_random_network(seed):
    rng = np.random.default_rng(seed)
    names = rng.choice([*LOCAL_LAYERS, *["convolution", "pooling"] * 6], 5).tolist()
    names.insert(rng.integers(3, 6), rng.choice(list(LAYERS)))
    assert_matches_vmap(
        create_network(names, seed),
        *create_inputs(rng, sample_pair(rng, 1, 7), sample_pair(rng, 25, 50)),
        tolerance=1e-4,
    )


@pytest.mark.parametrize("patch_shape", [(1, 1), (HEIGHT, 2), (HEIGHT, WIDTH)])
def test_incremental_accepts_patch_from_one_pixel_to_full_image(patch_shape):
    assert_matches_vmap(create_network(["residual", "pooling"]), *create_inputs(np.random.default_rng(0), patch_shape))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "strides", "padding", "layout"),
    [
        ((3, 3), (1, 1), "SAME", NHWC),
        ((3, 3), (1, 1), [(0, 2), (-1, 1)], ("NCWH", "OIHW", "HNCW")),
        ((3, 3), (1, 1), "VALID", NHWC),
        ((7, 5), (2, 3), "SAME", NHWC),
        ((5, 7), (1, 2), [(1, 0), (2, 3)], ("NCWH", "OIHW", "HNCW")),
    ],
)
def test_incremental_matches_vmap_for_wide_convolution(size, strides, padding, layout):
    """These convolutions have enough channels to run as matrix products on a CPU."""
    rng = np.random.default_rng(0)
    projection = sample_normal(rng, CHANNELS, 96)
    kernel = np.einsum(f"HWIO->{layout[1]}", sample_normal(rng, *size, 96, 80))

    def f(image):
        x = jnp.einsum(f"NHWC->{layout[0]}", image[None] @ projection)
        return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout)

    assert_matches_vmap(f, *create_inputs(rng))


@pytest.mark.slow
def test_winograd_convolution_ignores_out_of_bounds_values():
    def f(image):
        rng = np.random.default_rng(0)
        x = jnp.abs(image[None] @ sample_normal(rng, CHANNELS, 32)) + 1
        for _ in range(2):
            x = nn.avg_pool(x, (2, 2), padding=[(1, 0), (1, 0)])
        x = jnp.log(x)  # Two pixels out of bounds, the average is zero and its log is infinite.
        return convolve(rng, x, padding="VALID", features=32)

    # At this patch size, the last in-bounds output shares its tile with undefined values.
    assert_matches_vmap(f, *create_inputs(np.random.default_rng(0), patch_shape=(5, 5)))


@pytest.mark.slow
def test_incremental_returns_pytree_from_multiple_networks():
    first, second = create_network(["residual", "pooling"], seed=1), create_network(["dense block"], seed=2)

    def f(image):
        features = jnp.concatenate([first(image).mean((0, 1)), second(image).ravel()[::97]])
        return {"scores": (features, features.argmax()), "image": image, "fixed": [jnp.arange(3), 1.5, None]}

    arguments = create_inputs(np.random.default_rng(0))
    assert_close(incremental(f)(*arguments), jax.jit(partial(run_reference, f))(*arguments))


@pytest.mark.slow
def test_incremental_broadcasts_corner_over_samples():
    rng, f = np.random.default_rng(0), create_network(["strided residual", "pooling"])
    image, _, corners = create_inputs(rng)
    patches = sample_normal(rng, len(corners), 2, 4, 3, CHANNELS)
    expected = jnp.stack([run_reference(f, image, patches[:, sample], corners) for sample in range(2)], axis=1)
    assert_close(incremental(f)(image, patches, corners), expected)


class SmallNetwork(nn.Module):
    dtype: jnp.dtype = jnp.float32

    @nn.compact
    def __call__(self, x):
        for layer in (nn.Conv(8, (3, 3), dtype=self.dtype), nn.Dense(8, dtype=self.dtype)):
            x = nn.relu(nn.BatchNorm(use_running_average=True, dtype=self.dtype)(layer(x)))
        return nn.max_pool(x, (2, 2), (2, 2))


def bind_random_weights(module, seed=0, size=(HEIGHT, WIDTH), channels=CHANNELS):
    rng = np.random.default_rng(seed)

    def sample_array(abstract_array):
        fan_in = np.prod(abstract_array.shape[:-1])
        values = (
            rng.uniform(0.5, 1.5, abstract_array.shape)
            if abstract_array.ndim == 1
            else rng.normal(0, fan_in**-0.5, abstract_array.shape)
        )
        return values.astype(np.float32)

    variables = jax.tree.map(
        sample_array, jax.eval_shape(module.init, jax.random.key(0), jnp.zeros((1, *size, channels)))
    )
    return lambda image: module.apply(variables, image[None])[0]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 2e-5), (jnp.bfloat16, 3e-2)])
def test_prepare_folds_batch_norm_into_weights(dtype, tolerance):
    f = bind_random_weights(SmallNetwork(dtype))
    image, patches, corners = create_inputs(np.random.default_rng(0))
    prepared = incremental(f).prepare(image, patches.shape[1:3])
    assert_close(prepared(patches, corners), run_reference(f, image, patches, corners), tolerance)

    def count_multiplications(function, *arguments):
        return jax.jit(function).lower(*arguments).as_text().count("stablehlo.multiply")

    assert count_multiplications(f, image) > 0
    assert count_multiplications(call_prepared, prepared, patches, corners) == 0


@pytest.mark.parametrize(
    "epilogue",
    [
        lambda y, scale: (y * scale, y),
        lambda y, scale: y * scale + y,
        lambda y, scale: (scale - y) * scale,
        lambda y, scale: scale / (y + 9),
        lambda y, scale: (scale + 2 * y) / scale - 1,
        lambda y, scale: y * np.linspace(1, 2, WIDTH, dtype=np.float32)[None, None, :, None],
        lambda y, scale: (y * 4).astype(jnp.int32) * 3,
    ],
)
def test_folding_preserves_outputs(epilogue):
    def f(image):
        return epilogue(convolve(np.random.default_rng(0), image[None]), np.float32([[[[1, -2, 3, 0.5]]]]))

    assert_matches_vmap(f, *create_inputs(np.random.default_rng(0)))


def call_prepared(prepared, patches, corners):
    return prepared(patches, corners)


def count_flops(function, *arguments):
    return jax.jit(function).lower(*arguments).cost_analysis()["flops"]


def compute_flop_fraction(f, size, channels, window):
    """Returns the FLOPs for one patched image divided by those of a full pass, without running either."""
    image = jax.ShapeDtypeStruct((*size, channels), jnp.float32)
    prepared = jax.eval_shape(lambda image: incremental(f).prepare(image, (window, window)), image)
    patches, corners = np.zeros((1, window, window, channels), np.float32), np.zeros((1, 2), np.int32)
    return count_flops(call_prepared, prepared, patches, corners) / count_flops(f, image)


@pytest.mark.parametrize(
    ("name", "is_local"), [*((name, True) for name in LOCAL_LAYERS), ("squeeze and excite", False)]
)
def test_incremental_reduces_flops_only_after_local_layer(name, is_local):
    def f(image):
        return convolve(np.random.default_rng(0), create_network([name])(image)[None], (5, 5), features=64)[0, 0, 0, 0]

    flop_fraction = compute_flop_fraction(f, (200, 160), CHANNELS, window=3)
    assert flop_fraction < 0.05 if is_local else flop_fraction > 0.9


@pytest.mark.slow
def test_incremental_reduces_vgg16_flops_fivefold():
    f = bind_random_weights(BACKBONES["vgg16"](dense_width=8), size=(224, 224), channels=3)
    assert compute_flop_fraction(f, (224, 224), 3, window=15) < 0.2


def test_prepared_function_traces_once_for_different_weights_and_images():
    chex.clear_trace_counter()
    run_chunk = jax.jit(chex.assert_max_traces(call_prepared, n=1))
    for seed in range(2):
        f = bind_random_weights(SmallNetwork(), seed)
        image, patches, corners = create_inputs(np.random.default_rng(seed))
        prepared = incremental(f).prepare(image, patches.shape[1:3])
        assert_close(run_chunk(prepared, patches, corners), run_reference(f, image, patches, corners))


def test_incremental_supports_vmap_and_traced_weights():
    rng = np.random.default_rng(0)
    image, patches, corners = create_inputs(rng)
    images, kernels = np.stack([image, -image]), sample_normal(rng, 2, 3, 3, CHANNELS, 2)

    def run(transform):
        def run_example(image, kernel):
            def f(x):
                return 3 * lax.conv_general_dilated(x[None], kernel, (2, 1), "SAME", dimension_numbers=NHWC)

            return transform(f)(image, patches, corners)

        return jax.jit(jax.vmap(run_example))(images, kernels)

    assert_close(run(incremental), run(lambda f: partial(run_reference, f)))


@pytest.mark.slow
def test_incremental_supports_integer_images_random_keys_and_callbacks():
    key = jax.random.key(0)

    def f(image):
        jax.debug.callback(lambda pixel: None, image[0, 0, 0])
        noisy = image + jax.random.normal(jax.random.fold_in(key, image[0, 0, 0]), image.shape)
        return jax.pure_callback(np.sort, noisy, noisy, vmap_method="sequential")

    image, patches, corners = create_inputs(np.random.default_rng(0))
    assert_matches_vmap(f, (image > 0).astype(np.uint8), (patches > 0).astype(np.uint8), corners)


@pytest.mark.parametrize(
    ("image", "patches", "corners", "message"),
    [
        (np.ones((1, 8, 8, 3)), np.ones((2, 3, 3, 3)), np.ones((2, 2), int), "one image"),
        (np.ones((8, 8, 3)), np.ones((2, 9, 3, 3)), np.ones((2, 2), int), "does not fit"),
        (np.ones((8, 8, 3)), np.ones((2, 3, 3, 1)), np.ones((2, 2), int), "patches of shape"),
        (np.ones((8, 8, 3), np.uint8), np.ones((2, 3, 3, 3)), np.ones((2, 2), int), "uint8 patches"),
        (np.ones((8, 8, 3)), np.ones((2, 3, 3, 3)), np.ones((3, 2), int), "corners of shape"),
        (np.ones((8, 8, 3)), np.ones((2, 3, 3, 3)), np.ones((2, 2)), "integer corners"),
    ],
)
def test_incremental_rejects_invalid_arguments(image, patches, corners, message):
    with pytest.raises(InputError, match=message):
        incremental(jnp.sum)(image, patches, corners)
