"""The packed sweep and its checks, against the exact sweep."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import mdjax
from mdjax.explain.checked_evidence import compute_checked_evidence
from mdjax.explain.packed_sweep import _interpolate_errors, _predict_held_out_errors, sweep_packed
from mdjax.explain.windows import get_window_corners, pack_windows, select_spread_windows

KEY, RNG = jax.random.key(3), np.random.default_rng(0)
IMAGE = RNG.uniform(0, 255, (36, 48, 3)).astype(np.float32)
WEIGHTS = 2 * gaussian_filter(RNG.normal(size=(18, 24, 3, 3)), (2, 2, 0, 0)).astype(np.float32)
SETTINGS = {"num_train": 500, "window": 4, "stride": 2}


def draw_noise(key, image, corner, samples):
    return jax.random.uniform(key, (samples, 4, 4, 3), maxval=100)


def compute_features(image):
    return jnp.square(image / 255).reshape(18, 2, 24, 2, 3).mean(axis=(1, 3))


CLEAN_FEATURES = np.asarray(compute_features(IMAGE))


def compute_logits(features):
    return jnp.tensordot(features - CLEAN_FEATURES, WEIGHTS, 3)


def create_function(suffix=compute_logits):
    return mdjax.CutFunction([(compute_features, suffix)], jax.nn.softmax)


def compute_map(f, **options):
    return np.asarray(mdjax.weight_of_evidence(KEY, f, IMAGE, draw_noise, target=1, **SETTINGS, **options).mean)


def measure_agreement(f, sampler=draw_noise, samples=4):
    corners = get_window_corners(IMAGE.shape, 4, 2)
    marginals = sweep_packed(
        KEY, f, jnp.asarray(IMAGE), jax.tree_util.Partial(sampler), corners, window=4, samples=samples
    )
    evidence = compute_checked_evidence(
        marginals, corners, np.ones(len(corners), bool), IMAGE.shape, window=4, num_train=500
    )
    return evidence.measure_agreement(1)


@pytest.mark.parametrize(("samples", "region"), [(1, None), (3, None), (4, np.tri(36, 48, -9, dtype=bool))])
def test_packed_map_equals_exact_map_for_linear_suffix(samples, region):
    counts = []
    expected = compute_map(create_function(), samples=samples, region=region)
    actual = compute_map(create_function(), samples=samples, region=region, packed=True, progress=counts.append)
    assert np.nanmax(np.abs(expected)) > 0.03 and sum(counts) == len(get_window_corners(IMAGE.shape, 4, 2, region))
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_exact_checks_correct_effect_that_linearization_misses():
    """At the clean image this suffix has no gradient, so the uncorrected estimate is 0 everywhere."""
    gains = np.linspace(-1, 1, 24, dtype=np.float32)[None, :, None]
    f = create_function(lambda features: jnp.array([0, 1]) * jnp.sum(gains * (features - CLEAN_FEATURES) ** 2))
    actual, expected = compute_map(f, samples=2, packed=True), compute_map(f, samples=2)
    assert np.corrcoef(actual.ravel(), expected.ravel())[0, 1] > 0.9


def test_agreement_is_high_for_linear_suffix_and_undefined_between_halves_of_one_sample():
    agreement = measure_agreement(create_function())
    assert agreement.exact == 1 and agreement.split_half > 0.9 and agreement.is_reliable
    assert measure_agreement(create_function(), samples=1).split_half is None


def test_agreement_is_low_for_chaotic_suffix():
    assert measure_agreement(create_function(lambda features: jnp.sin(500 * compute_logits(features)) / 9)).is_exact_low


def test_agreement_is_low_if_samples_are_noise():
    def add_noise(key, image, corner, samples):
        return jax.lax.dynamic_slice(image, (*corner, 0), (4, 4, 3))[None] + jax.random.normal(key, (samples, 4, 4, 3))

    agreement = measure_agreement(create_function(), add_noise)
    assert agreement.is_split_half_low and not agreement.is_exact_low and not agreement.is_reliable


def test_held_out_errors_equal_interpolation_from_other_windows():
    positions, errors = RNG.uniform(0, 4, (9, 2)), RNG.normal(size=(9, 3))
    expected = [
        _interpolate_errors(positions[[index]], np.delete(positions, index, 0), np.delete(errors, index, 0))[0]
        for index in range(9)
    ]
    np.testing.assert_allclose(_predict_held_out_errors(positions, errors), expected)


@pytest.mark.parametrize("seed", range(20))
def test_groups_hold_each_window_once_without_overlap(seed):
    rng = np.random.default_rng(seed)
    shape, window = rng.integers(12, 50, 2).tolist(), int(rng.integers(1, 13))
    region = rng.random(shape) < rng.choice([0.01, 1])
    region[0, 0] = True
    corners = get_window_corners(shape, window, int(rng.integers(1, window + 1)), region)
    groups = pack_windows(corners, window, gap=int(rng.integers(10)))
    assert sorted(groups[groups >= 0]) == list(range(len(corners)))
    for group in groups:
        members = corners[group[group >= 0]]
        assert (np.abs(members[:, None] - members).max(axis=-1) < window).sum() == len(members)
    selected = select_spread_windows(rng, corners, 16)
    assert len(set(selected)) == len(selected) == min(16, len(corners))


def test_selected_windows_cover_every_part_of_image():
    corners = get_window_corners((41, 41), 2)
    selected = corners[select_spread_windows(np.random.default_rng(0), corners, 16)]
    assert len(np.unique(selected // 10, axis=0)) == 16


def test_packed_sweep_rejects_plain_function_and_tracing():
    with pytest.raises(mdjax.InputError, match="CutFunction"):
        compute_map(create_function().__call__, packed=True)
    sweep = partial(
        mdjax.weight_of_evidence, KEY, create_function(), sampler=draw_noise, target=1, packed=True, **SETTINGS
    )
    with pytest.raises(mdjax.InputError, match="outside jit"):
        jax.jit(sweep)(IMAGE)
