import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

from mdjax.errors import InputError
from mdjax.explain.evidence import weight_of_evidence
from mdjax.explain.sampler import conditional_sampler, fit_patch_gaussian

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
IMAGES = RNG.uniform(0, 255, (8, 11, 14, 3)).astype(np.float32)
IMAGE = IMAGES[0]
WEIGHTS = RNG.normal(0, 0.1, (11 * 14 * 3, 3)).astype(np.float32)
GAUSSIAN = fit_patch_gaussian(IMAGES)
SAMPLER = conditional_sampler(GAUSSIAN, 4)
SETTINGS = {"num_train": 50, "window": 4, "stride": 3, "samples": 3}
explain = partial(weight_of_evidence, **SETTINGS)


def predict(image):
    return jax.nn.softmax((image.ravel() / 128 - 1) @ WEIGHTS)


def numpy_predict(image):
    return softmax((np.asarray(image, np.float64).ravel() / 128 - 1) @ WEIGHTS)


def compute_reference_evidence(predict_fn, image, sampler=SAMPLER, num_train=50):
    """Evaluates equations 1 and 2 of the paper, one window at a time, in float64."""

    def compute_log_odds(probabilities):
        corrected = (probabilities * num_train + 1) / (num_train + len(probabilities))
        return np.log2(corrected / (1 - corrected))

    sampler = jax.jit(sampler, static_argnums=3)
    total, visits = np.zeros((11, 14, len(predict_fn(image)))), np.zeros((11, 14), int)
    for row in (0, 3, 6, 7):
        for column in (0, 3, 6, 9, 10):
            window = np.s_[row : row + 4, column : column + 4]
            key = jax.random.fold_in(jax.random.fold_in(KEY, row), column)
            predictions = []
            for patch in np.asarray(sampler(key, image, np.array([row, column]), 3)):
                corrupted = image.copy()
                corrupted[window] = patch
                predictions.append(predict_fn(corrupted))
            total[window] += compute_log_odds(predict_fn(image)) - compute_log_odds(np.mean(predictions, axis=0))
            visits[window] += 1
    return total, visits


@pytest.fixture(scope="module")
def expected():
    return compute_reference_evidence(numpy_predict, IMAGE)


@pytest.mark.slow
def test_evidence_matches_reference_for_all_classes(expected):
    total, visits = expected
    evidence = explain(KEY, predict, IMAGE, GAUSSIAN, target=None)
    np.testing.assert_allclose(evidence.total, total, atol=2e-5)
    np.testing.assert_array_equal(evidence.visits, visits)
    np.testing.assert_allclose(evidence.mean, total / visits[..., None], atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("chunk_size", "counts"), [(7, [7, 7, 6]), (32, [20])])
def test_chunk_size_affects_only_progress_reports(expected, chunk_size, counts):
    reports = []
    evidence = explain(KEY, predict, IMAGE, SAMPLER, target=1, chunk_size=chunk_size, progress=reports.append)
    np.testing.assert_allclose(evidence.total, expected[0][..., 1], atol=2e-5)
    assert reports == counts


@pytest.mark.slow
def test_evidence_supports_jit_with_traced_target(expected):
    reports = []
    sweep = partial(explain, KEY, predict, chunk_size=7, progress=reports.append)
    evidence = jax.jit(sweep)(IMAGE, SAMPLER, target=2)
    jax.effects_barrier()
    np.testing.assert_allclose(evidence.total, expected[0][..., 2], atol=2e-5)
    assert sum(reports) == 20


@pytest.mark.slow
def test_evidence_supports_vmap(expected):
    evidence = jax.vmap(lambda image: explain(KEY, predict, image, GAUSSIAN, target=None, chunk_size=7))(IMAGES[:2])
    for mean, (total, visits) in zip(
        evidence.mean, [expected, compute_reference_evidence(numpy_predict, IMAGES[1])], strict=True
    ):
        np.testing.assert_allclose(mean, total / visits[..., None], atol=2e-5)


def test_evidence_supports_numpy_predictor_through_callback(expected):
    def predict_fn(image):
        result = jax.ShapeDtypeStruct((3,), jnp.float32)
        return jax.pure_callback(lambda x: np.float32(numpy_predict(x)), result, image, vmap_method="sequential")

    evidence = explain(KEY, predict_fn, IMAGE, SAMPLER, target=0)
    np.testing.assert_allclose(evidence.total, expected[0][..., 0], atol=2e-5)


def test_evidence_is_unchanged_inside_region_and_nan_outside(expected):
    total, visits = expected
    region = np.zeros((11, 14), bool)
    region[2:5, 8:] = True
    evidence = explain(KEY, predict, IMAGE, SAMPLER, target=1, region=region, chunk_size=7)
    np.testing.assert_allclose(evidence.mean, np.where(region, total[..., 1] / visits, np.nan), atol=2e-5)
    np.testing.assert_array_equal(np.isnan(evidence.total), ~region)
    np.testing.assert_array_equal(evidence.visits, visits * region)


def test_evidence_is_accurate_for_saturated_probabilities():
    def sample_gray(key, image, corner, samples):
        return jnp.full((samples, 4, 4, 3), 128.0)

    def compute_logits(image):
        return (image.ravel() / 128 - 1) @ WEIGHTS + np.float32([20, 0, 0])

    total, _ = compute_reference_evidence(
        lambda image: softmax(np.float64(compute_logits(image))), IMAGE, sample_gray, num_train=10**9
    )
    predict_saturated = lambda image: jax.nn.softmax(compute_logits(image))  # noqa: E731
    assert predict_saturated(IMAGE)[0] == 1
    evidence = explain(KEY, predict_saturated, IMAGE, sample_gray, target=None, num_train=10**9)
    assert np.abs(total[..., 0]).max() > 0.5
    np.testing.assert_allclose(evidence.total, total, atol=1e-4)


def test_evidence_localizes_synthetic_spot():
    image = np.full((11, 14, 3), 128, np.float32)
    image[4:6, 4:6] = 0

    def predict_from_spot(image):
        return jax.nn.softmax(jnp.array([0, 1]) * (128 - image[4:6, 4:6].mean()) / 32)

    mean = np.asarray(explain(KEY, predict_from_spot, image, SAMPLER, target=1).mean)
    assert mean[4:6, 4:6].min() > 1
    np.testing.assert_allclose(mean[:, 7:], 0, atol=1e-6)


@pytest.mark.slow
def test_trace_count_is_independent_of_chunk_count():
    def count_traces(stride):
        traces = []

        def sampler(*arguments):
            traces.append("sampler")
            return SAMPLER(*arguments)

        def predict_fn(image):
            traces.append("predictor")
            return predict(image)

        explain(KEY, predict_fn, IMAGE, sampler, target=0, stride=stride, chunk_size=12)
        return traces

    assert count_traces(stride=1) == count_traces(stride=4)


@pytest.mark.slow
def test_jitted_sweep_does_not_store_all_corrupted_images():
    sweep = jax.jit(partial(explain, KEY, predict, target=0, stride=1, samples=50, chunk_size=2))
    memory = sweep.lower(IMAGE, SAMPLER).compile().memory_analysis().temp_size_in_bytes
    assert memory < 88 * 50 * IMAGE.nbytes / 8


@pytest.mark.slow
def test_evidence_shards_windows_over_four_devices(expected, tmp_path):
    script = f"""
import jax, numpy as np
from tests.explain.test_evidence import IMAGE, KEY, SAMPLER, explain, predict

devices, reports = set(), []
def sampler(key, image, corner, samples):
    if not jax.sharding.get_abstract_mesh().empty:
        jax.debug.callback(lambda device: devices.add(int(device)), jax.lax.axis_index("batch"))
    return SAMPLER(key, image, corner, samples)

evidence = explain(KEY, predict, IMAGE, sampler, target=None, chunk_size=7, progress=reports.append)
jax.effects_barrier()
assert devices == {{0, 1, 2, 3}} and reports == [8, 8, 4], (devices, reports)
np.save({str(tmp_path / "total.npy")!r}, evidence.total)
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "total.npy"), expected[0], atol=2e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"target": 3}, "target"),
        ({"target": -1}, "target"),
        ({"samples": 0}, "samples"),
        ({"num_train": 0}, "num_train"),
        ({"chunk_size": 0}, "chunk_size"),
        ({"window": 5}, "sampler must return shape"),
        ({"image": IMAGES}, "one image"),
        ({"predict_fn": jnp.mean}, "two or more classes"),
    ],
)
@pytest.mark.usefixtures("disable_type_checks")
def test_evidence_rejects_invalid_arguments(overrides, message):
    with pytest.raises(InputError, match=message):
        explain(KEY, **{"predict_fn": predict, "image": IMAGE, "sampler": SAMPLER, "target": 0} | overrides)
