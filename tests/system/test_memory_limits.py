"""Settings that cannot fit are clamped or refused from their shapes, and the others run in bounded memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

from mdjax.config import Config, FitConfig
from mdjax.errors import InputError
from mdjax.explain import exact_sweep
from mdjax.explain.sampler import _sample_conditional
from mdjax.networks.head import Head
from mdjax.networks.variables import get_variable_shapes, init_random_variables
from mdjax.system import devices, memory
from mdjax.training import datasets, linear
from mdjax.training.config_trainer import fit_with_config, get_config_trainer
from mdjax.training.datasets import create_dataset
from mdjax.training.limits import require_config_memory
from mdjax.transforms import incremental

KEY = jax.random.key(0)
LABELS = np.arange(200, dtype=np.int32) % 2
FEATURES = np.random.default_rng(0).normal(LABELS[:, None], 2, (200, 5)).astype(np.float32)
DATASET = create_dataset(FEATURES, LABELS)


@pytest.fixture(autouse=True)
def limit_memory_to_6_gb(monkeypatch):
    monkeypatch.setattr(memory, "get_host_memory", lambda: 6 * 10**9)
    monkeypatch.setattr(memory, "_get_accelerator_memory", lambda: None)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        (
            {"classifiers": [{"view": "whole", "hidden": [4096000, 4096000]}]},
            r"classifier whole with hidden = \[4096000",
        ),
        ({"committee": {"hidden": [10**6, 10**6]}}, "the committee with hidden"),
        ({"segmenter": {"size": [4096, 4096]}}, r"segmenter with size = \[4096, 4096\]"),
        ({"segmenter": {"widths": [4, 10**5]}}, r"widths = \[4, 100000\]"),
    ],
)
def test_config_that_cannot_fit_is_refused_by_setting(tables, message):
    defaults = {"classifiers": [{"view": "whole"}], "committee": {}, "segmenter": {"batch_size": 10**6}}
    require_config_memory(Config.model_validate(defaults))
    with pytest.raises(InputError, match=message + ".* needs at least .* GB, but the device has 6.0"):
        require_config_memory(Config.model_validate(defaults | tables))


def test_variables_and_optimizer_state_that_cannot_fit_are_refused_before_allocation():
    with pytest.raises(InputError, match="Initializing Head needs at least"):
        init_random_variables(KEY, Head((4096000, 4096000), 2), (5,))
    with pytest.raises(InputError, match=r"optimizer's state needs at least 10\.8 GB"):
        get_config_trainer(network := Head((30000, 30000), 2), cross_entropy).init(get_variable_shapes(network, (5,)))


@pytest.mark.slow
def test_training_batch_size_is_clamped_to_the_rows():
    trainer = get_config_trainer(Head((), 2), cross_entropy)
    variables = init_random_variables(KEY, Head((), 2), (5,))
    expected, actual = (
        fit_with_config(KEY, trainer, variables, DATASET, DATASET, FitConfig(batch_size=size, epochs=2), name="head")
        for size in (200, 10**6)
    )
    assert actual.history == expected.history


def test_inference_batch_size_is_clamped_to_memory():
    assert [devices.clamp_inference_batch_size(size, 256) for size in (3, 10**6)] == [3, 32]
    assert devices.clamp_inference_batch_size(10**6, 8) == 1024


def test_memory_advice_keeps_the_inner_advice():
    with pytest.raises(InputError, match="raise micro_batches"), devices.translate_memory_errors("Lower --batch-size."):
        raise InputError("net ran out of memory: raise micro_batches.")


@pytest.mark.slow
def test_largest_window_draws_its_default_chunk_within_the_batch_memory():
    def create_struct(*shape, dtype=np.float32):
        return jax.ShapeDtypeStruct(shape, dtype)

    arrays = [(3,), (3, 3), (3, 68**2, 68**2), (5, 5, 3, 64, 64, 528)]
    sampler = jax.tree_util.Partial(
        _sample_conditional, *(create_struct(*shape) for shape in arrays), create_struct(5, 5, 528, dtype=np.int32)
    )
    corners = create_struct(exact_sweep.get_default_chunk_size((72, 72, 3), 1, 64), 2, dtype=np.int32)
    compiled = exact_sweep._draw_patches.lower(sampler, KEY, create_struct(72, 72, 3), corners, 1, None).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**31


def test_many_samples_are_evaluated_in_groups_with_the_same_mean(monkeypatch):
    monkeypatch.setattr(exact_sweep, "estimate_batch_size", lambda _: 1)
    patches, corners = np.random.default_rng(0).random((2, 25, 2, 2, 1), np.float32), np.array([[0, 0], [1, 2]])
    prepared = incremental(lambda image: jnp.sum(image**2)[None]).prepare(np.zeros((4, 4, 1), np.float32), (2, 2))
    assert "while" in exact_sweep._compute_mean_prediction.lower(prepared, patches, corners, None).as_text()
    expected = (patches**2).sum(axis=(2, 3)).mean(axis=1)
    np.testing.assert_allclose(
        exact_sweep._compute_mean_prediction(prepared, patches, corners, None)[:, 0], expected, rtol=1e-5
    )


def test_linear_solver_reads_features_once_if_they_fit_and_streams_to_the_same_result(monkeypatch):
    head, read_batch, read_counts = Head((), 2), datasets.ArrayDataset.read_batch, []

    def count_rows(dataset, positions, weights):
        read_counts.append(len(positions))
        return read_batch(dataset, positions, weights)

    monkeypatch.setattr(datasets.ArrayDataset, "read_batch", count_rows)
    arguments = head, init_random_variables(KEY, head, (5,)), DATASET, cross_entropy, 1.0
    resident = linear.solve_linear_head(*arguments)
    assert sum(read_counts) < 2 * len(LABELS) + linear.ACCELERATOR_CHUNK_SIZE * devices.is_on_accelerator()
    read_counts.clear()
    monkeypatch.setattr(linear, "MAX_RESIDENT_FRACTION", 0)
    jax.tree.map(np.testing.assert_array_equal, linear.solve_linear_head(*arguments), resident)
    assert sum(read_counts) > 4 * len(LABELS)
