import os
import signal
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy
from scipy import special

from mdjax import training
from mdjax.config import Augmentation, FitConfig, NetworkFitConfig
from mdjax.errors import InputError
from mdjax.networks.backbones.densenet import DenseNet
from mdjax.networks.backbones.vgg import VGG
from mdjax.networks.head import Classifier, Head
from mdjax.networks.unet import UNet
from mdjax.networks.variables import flatten_variables, get_variable_shapes, init_random_variables
from mdjax.training import config_trainer
from mdjax.training.config_trainer import StageDirectories, fit_with_config, get_config_trainer
from mdjax.training.losses import compute_balancing_weights, compute_segmentation_loss
from mdjax.training.targets import TargetTable

KEY = jax.random.key(0)
HEAD, DETERMINISTIC_HEAD = Head((16,), 2, dropout=0.2, normalize=True), Head((16,), 2)


def create_splits(inputs, targets):
    weights = np.ones(len(inputs), np.float32) if targets.ndim > 1 else compute_balancing_weights(targets)
    return [
        training.create_dataset(inputs, targets, indices=indices, weights=weights[indices])
        for indices in np.split(np.arange(len(inputs)), [len(inputs) // 2])
    ]


def create_feature_splits(scale=1.0):
    rng = np.random.default_rng(0)
    labels = (rng.random(90) < 0.3).astype(np.int32)
    return create_splits(scale * rng.normal(labels[:, None] * 0.6, 1, (90, 12)).astype(np.float32), labels)


def fit_head(settings, network=HEAD, loss_fn=cross_entropy, *, scale=1.0, directory=None, **trainer_options):
    trainer = get_config_trainer(network, loss_fn, **trainer_options)
    variables, splits = init_random_variables(KEY, network, (12,)), create_feature_splits(scale)
    directories = directory and StageDirectories(directory / "checkpoints", directory / "tensorboard")
    return fit_with_config(KEY, trainer, variables, *splits, settings, name="head", directories=directories)


def fit_densenet(dtype=jnp.float32, optimizer=None):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=32, dtype=np.int32)
    images = rng.integers(0, 200, (32, 16, 16, 3), np.uint8) + np.uint8(50 * labels)[:, None, None, None]
    network = Classifier(DenseNet(blocks=(2,), growth=4, dtype=dtype), Head((8,), 2, 0.1, dtype=dtype))
    trainer = get_config_trainer(
        network, cross_entropy, augmentation=Augmentation(flips=True), custom_optimizer=optimizer
    )
    settings = FitConfig(learning_rate=1e-2, batch_size=8, epochs=6)
    variables = init_random_variables(KEY, network, (16, 16, 3))
    return fit_with_config(KEY, trainer, variables, *create_splits(images, labels), settings, name="net")


def compute_validation_loss(variables):
    inputs, targets, indices, weights = create_feature_splits()[1]
    log_probabilities = special.log_softmax(HEAD.apply(variables, inputs[indices]).logits, axis=1)
    return np.average(-log_probabilities[np.arange(45), targets[indices]], weights=weights)


def count_steps(monkeypatch, interrupt_at):
    """Returns a list that grows with each step, and raises SIGINT during the steps `interrupt_at`."""
    steps, compute_learning_rate = [], config_trainer.compute_learning_rate
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.

    def count_step(*arguments):
        steps.append(None)
        if len(steps) in interrupt_at:
            signal.raise_signal(signal.SIGINT)
        return compute_learning_rate(*arguments)

    monkeypatch.setattr(config_trainer, "compute_learning_rate", count_step)
    return steps


@pytest.mark.slow
def test_fit_returns_best_epoch_and_ignores_validation_padding():
    variables, history = fit_head(FitConfig(learning_rate=0.05, batch_size=8, patience=3))
    losses = [epoch["loss"] for epoch in history]
    assert len(losses) == np.argmin(losses) + 1 + 3
    assert compute_validation_loss(variables) == pytest.approx(min(losses), rel=1e-5)


def test_fit_without_monitor_returns_last_epoch():
    variables, history = fit_head(FitConfig(learning_rate=0.05, batch_size=8, epochs=30, patience=1, monitor="none"))
    assert len(history) == 30 and history[-1]["loss"] > min(epoch["loss"] for epoch in history)
    assert compute_validation_loss(variables) == pytest.approx(history[-1]["loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("trainer_options", [{}, {"micro_batches": 2, "ema_decay": 0.9, "clip": 0.5}])
def test_interrupted_fit_resumes_to_the_same_bits(trainer_options, tmp_path, monkeypatch):
    micro_batches = trainer_options.get("micro_batches", 1)
    settings = NetworkFitConfig(
        learning_rate=0.01, schedule="cosine", batch_size=8, epochs=5, micro_batches=micro_batches
    )
    expected = fit_head(settings, **trainer_options)
    steps = count_steps(monkeypatch, interrupt_at=[15])
    with pytest.raises(KeyboardInterrupt):
        fit_head(settings, directory=tmp_path, **trainer_options)
    assert len(steps) == 15
    chex.assert_trees_all_equal(fit_head(settings, directory=tmp_path, **trainer_options), expected)
    assert len(steps) == 5 * 6 * micro_batches


@pytest.mark.parametrize("corrupt", [lambda content: content[: len(content) // 2], lambda content: content[::-1]])
def test_fit_restores_previous_checkpoint_when_latest_is_corrupt(corrupt, tmp_path, monkeypatch, capsys):
    settings = FitConfig(learning_rate=0.01, batch_size=8, epochs=5)
    expected = fit_head(settings)
    steps = count_steps(monkeypatch, interrupt_at=[8, 20])
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            fit_head(settings, directory=tmp_path)
    largest = max((tmp_path / "checkpoints/2/arrays").rglob("d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(corrupt(largest.read_bytes()))
    chex.assert_trees_all_equal(fit_head(settings, directory=tmp_path), expected)
    assert len(steps) == 20 + 30 - 8
    assert "2 is corrupt" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "schedule", "count"),
    [({}, "constant", 3), ({"ema_decay": 0.9}, "constant", 4), ({"clip": 0.05}, "constant", 4), ({}, "cosine", 4)],
)
def test_micro_batches_leave_updates_ema_clipping_and_schedule_unchanged(options, schedule, count):
    settings = NetworkFitConfig(learning_rate=0.01, batch_size=12, epochs=3, schedule=schedule, monitor="none")
    expected = fit_head(settings, DETERMINISTIC_HEAD, **options)
    settings = settings.model_copy(update={"micro_batches": count})
    actual = fit_head(settings, DETERMINISTIC_HEAD, micro_batches=count, **options)
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_fit_uses_accuracy_fn_and_keeps_the_callers_state():
    trainer = training.create_trainer(
        HEAD.apply, cross_entropy, optax.sgd(0.1), accuracy_fn=lambda _, label: label == 1
    )
    state, splits = trainer.init(init_random_variables(KEY, HEAD, (12,))), create_feature_splits()
    first, second = (training.fit(KEY, trainer, state, *splits, batch_size=8, epochs=1) for _ in range(2))
    _, targets, indices, weights = splits[1]
    assert first.history[0]["accuracy"] == pytest.approx(np.average(targets[indices] == 1, weights=weights))
    chex.assert_trees_all_equal(first, second)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"epochs": 0}, "epochs must be at least 1; got 0"),
        ({"monitor": "auc"}, "monitor must be one of"),
        ({"train_data": (np.eye(2), np.arange(2))}, "train_data must come from training.create_dataset; got a tuple"),
        ({"validation_data": training.create_dataset([], [])}, "examples in validation_data must be at least 1"),
        ({"monitor": "accuracy"}, "needs 1-D integer targets"),
    ],
)
def test_fit_names_invalid_argument(changes, message):
    data = training.create_dataset(np.eye(2), np.eye(2))
    with pytest.raises(InputError, match=message):
        training.fit(KEY, None, None, **{"train_data": data, "validation_data": data} | changes)


def test_batch_too_large_for_memory_names_the_settings_to_change():
    network = Classifier(VGG(depths=(1,), widths=(2**17,), stop=1), Head((), 2))
    variables = jax.tree.map(lambda array: np.zeros(array.shape, "f4"), get_variable_shapes(network, (64, 64, 3)))
    trainer = get_config_trainer(network, cross_entropy)
    splits = create_splits(np.zeros((4, 512, 512, 3), np.uint8), np.arange(4) % 2)
    with pytest.raises(InputError, match=r"net ran out of memory.*micro_batches.*rematerialize"):
        fit_with_config(KEY, trainer, variables, *splits, FitConfig(batch_size=4096), name="net")


@pytest.mark.slow
def test_equal_settings_share_one_trace_and_one_compilation(caplog):
    chex.clear_trace_counter()
    loss_fn = chex.assert_max_traces(lambda *example: cross_entropy(*example), n=2)  # For training and validation.

    def fit_equal_objects(learning_rate):
        table = TargetTable(((True, False), (False, True)), ((0.0, 0.5), (0.0, 0.5)))
        settings = FitConfig(learning_rate=learning_rate, weight_decay=learning_rate, epochs=2)
        caplog.clear()
        with jax.log_compiles():
            history = fit_head(settings, Head((16,), 2), loss_fn, target_table=table).history
        return history, "XLA compilation" in caplog.text

    (first, first_compiled), (second, second_compiled) = fit_equal_objects(1e-2), fit_equal_objects(1e-3)
    assert first != second and first_compiled and not second_compiled


def test_fit_raises_when_loss_is_not_finite():
    with pytest.raises(InputError, match="head: the loss is not finite in epoch 1"):
        fit_head(FitConfig(batch_size=8), scale=np.inf)


@pytest.mark.slow
def test_networks_learn_in_bfloat16_and_keep_float32_weights():
    images, unet = np.random.default_rng(0).integers(0, 256, (16, 8, 8, 3), np.uint8), UNet((4, 4), dtype=jnp.bfloat16)
    splits, settings = (
        create_splits(images, images[..., 0] > 127),
        FitConfig(learning_rate=0.03, batch_size=4, epochs=10),
    )
    trainer, variables = (
        get_config_trainer(unet, compute_segmentation_loss),
        init_random_variables(KEY, unet, (8, 8, 3)),
    )
    segmenter = fit_with_config(KEY, trainer, variables, *splits, settings, name="unet")
    for variables, history in (segmenter, fit_densenet(jnp.bfloat16)):
        assert history[-1]["train_loss"] < 0.9 * history[0]["train_loss"]
        assert {array.dtype.name for array in flatten_variables(variables).values()} == {"float32"}


def fit_without_dropout():
    return fit_head(FitConfig(learning_rate=0.01, batch_size=8, epochs=3), DETERMINISTIC_HEAD)


def assert_same_losses_on_devices(fit_fn, device_count, rtol):
    """Runs `fit_fn` here and in a process with `device_count` devices. Returns that process's messages."""
    script = (
        f"import jax, logging; from {__name__} import {fit_fn.__name__} as fit_fn\n"
        f"logging.basicConfig(level='INFO'); assert jax.device_count() == {device_count}\n"
        "print(*(epoch['loss'] for epoch in fit_fn().history))"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(device_count), "JAX_PLATFORMS": "cpu"}
    process = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    expected = [epoch["loss"] for epoch in fit_fn().history]
    np.testing.assert_allclose(np.array(process.stdout.split(), float), expected, rtol=rtol)
    return process.stderr


def fit_densenet_with_sgd():
    """Adam would normalize the rounding error in near-zero gradients into full steps, which differ by device count."""
    return fit_densenet(optimizer=optax.sgd(0.05))


@pytest.mark.slow
def test_four_devices_match_one_device():
    assert_same_losses_on_devices(fit_densenet_with_sgd, 4, rtol=1e-4)


@pytest.mark.slow
def test_devices_that_do_not_divide_the_batch_match_one_device_and_log_the_padding():
    assert "3 devices do not divide a step's 8 rows" in assert_same_losses_on_devices(fit_without_dropout, 3, rtol=1e-4)
