"""The public training API, against NumPy and against optax used directly."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy
from safetensors.numpy import save_file
from scipy import special

from mdjax import InputError, networks, training
from mdjax.networks.head import Head
from mdjax.networks.torch_tensors import TORCH_NAMES
from mdjax.networks.variables import flatten_variables
from mdjax.training.datasets import ConcatenatedArray

KEY = jax.random.key(0)
LINEAR = Head((), 2)
RNG = np.random.default_rng(0)
BATCH = training.Batch(RNG.normal(size=(6, 3)).astype(np.float32), np.arange(6, dtype=np.int32) % 2)
KERNEL = "params/logits/kernel"


def init_state(trainer, network=LINEAR):
    return trainer.init(networks.init_variables(KEY, network, input_shape=(3,)))


def get_kernel(variables):
    return np.array(flatten_variables(variables)[KERNEL])


@pytest.mark.parametrize("weights", [None, np.float32([2, 0, 1, 1, 3, 0.5])])
def test_train_step_matches_closed_form_gradient(weights):
    trainer = training.create_trainer(LINEAR.apply, cross_entropy, optax.sgd(0.5))
    state, factors = init_state(trainer), np.ones(6) if weights is None else weights
    probabilities = special.softmax(BATCH.inputs @ get_kernel(state.variables), axis=1)
    losses = -np.log(probabilities[np.arange(6), BATCH.targets])
    gradient = BATCH.inputs.T @ (factors[:, None] * (probabilities - np.eye(2)[BATCH.targets])) / 6
    next_state, metrics = trainer.train_step(KEY, state, BATCH._replace(weights=weights))
    np.testing.assert_allclose(get_kernel(next_state.variables), get_kernel(state.variables) - gradient / 2, atol=1e-6)
    assert metrics["loss"] == pytest.approx(np.mean(factors * losses), rel=1e-5)
    expected = {"loss": losses, "accuracy": probabilities.argmax(axis=1) == BATCH.targets}
    chex.assert_trees_all_close(trainer.eval_step(state, BATCH), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    [optax.adagrad(0.1), optax.inject_hyperparams(optax.lion)(0.1), optax.contrib.schedule_free_adamw(0.1)],
    ids=["nonzero state", "injected", "state holds params"],
)
def test_donating_step_matches_optax_and_keeps_the_callers_variables(optimizer):
    trainer = training.create_trainer(LINEAR.apply, cross_entropy, optimizer, ema_decay=0.9)
    variables = networks.init_variables(KEY, LINEAR, input_shape=(3,))
    state, train_step = trainer.init(variables), jax.jit(trainer.train_step, donate_argnums=1)
    for _ in range(3):
        state, _ = train_step(KEY, state, BATCH)

    def compute_loss(params):
        return cross_entropy(LINEAR.apply({"params": params}, BATCH.inputs).logits, BATCH.targets).mean()

    params, opt_state = variables["params"], optimizer.init(variables["params"])
    for _ in range(3):
        updates, opt_state = optimizer.update(jax.grad(compute_loss)(params), opt_state, params)
        params = optax.apply_updates(params, updates)
    chex.assert_trees_all_close(state.variables["params"], params, atol=1e-5)


@pytest.mark.parametrize("micro_batches", [1, 3])
def test_ema_follows_its_formula_once_for_each_update(micro_batches):
    optimizer = optax.MultiSteps(optax.adam(0.1), micro_batches) if micro_batches > 1 else optax.adam(0.1)
    trainer = training.create_trainer(LINEAR.apply, cross_entropy, optimizer, ema_decay=0.5)
    state, train_step = init_state(trainer), jax.jit(trainer.train_step)
    expected = get_kernel(state.variables)
    for update_index in range(12):
        for _ in range(micro_batches):
            state, _ = train_step(KEY, state, BATCH)
        decay = min(0.5, (1 + update_index) / (10 + update_index))
        expected = decay * expected + (1 - decay) * get_kernel(state.variables)
    np.testing.assert_allclose(get_kernel(state.eval_variables), expected, atol=1e-6)


def test_frozen_collection_is_read_but_neither_trained_nor_averaged():
    trainer = training.create_trainer(training.FrozenApply(LINEAR), cross_entropy, optax.adamw(0.1), ema_decay=0.5)
    frozen = {"params": {"logits": {"kernel": np.float32([[1, 0], [0, 2], [3, 0]])}}}
    state = trainer.init({"params": {"logits": {"bias": np.zeros(2, np.float32)}}, "frozen": frozen})
    state, metrics = trainer.train_step(KEY, state, BATCH)
    assert metrics["loss"] == pytest.approx(cross_entropy(BATCH.inputs @ get_kernel(frozen), BATCH.targets).mean())
    chex.assert_trees_all_equal(state.variables["frozen"], frozen)
    assert state.variables["params"]["logits"]["bias"].all() and state.ema_variables.keys() == {"params"}


def test_augment_fn_gets_a_new_key_for_each_example_and_step_and_only_in_training():
    def replace_target(key, image, target):
        return image, jax.random.uniform(key)

    trainer = training.create_trainer(LINEAR.apply, lambda _, target: target, optax.sgd(0.0), augment_fn=replace_target)
    states = [init_state(trainer)._replace(step=step) for step in (0, 1)]
    batches = [BATCH._replace(weights=weights) for weights in np.eye(6, dtype=np.float32)]
    train_step = jax.jit(trainer.train_step)
    assert len({train_step(KEY, state, batch)[1]["loss"].item() for state in states for batch in batches}) == 12
    np.testing.assert_array_equal(trainer.eval_step(states[0], BATCH)["loss"], BATCH.targets)


def test_invalid_arguments_are_named():
    with pytest.raises(InputError, match=r"ema_decay must be in \[0, 1\); got 1"):
        training.create_trainer(LINEAR.apply, cross_entropy, optax.sgd(0.1), ema_decay=1)
    trainer = training.create_trainer(LINEAR.apply, lambda logits, _: logits**2, optax.sgd(0.1))
    with pytest.raises(InputError, match=r"loss_fn must return a scalar for one example; got shape \(2,\)"):
        trainer.train_step(KEY, init_state(trainer), BATCH)
    with pytest.raises(InputError, match=r"Cannot set \['learning_rate'\].*inject_hyperparams"):
        training.set_hyperparams(init_state(trainer), learning_rate=0.1)
    with pytest.raises(InputError, match=r"backbone must be .*resnet50.*got \"resnet\""):
        networks.create_classifier("resnet", num_classes=2)
    with pytest.raises(InputError, match="equal lengths; got 6 and 5"):
        training.create_dataset(BATCH.inputs, BATCH.targets[:5])
    with pytest.raises(InputError, match=r"weights must have shape \(2,\)"):
        training.create_dataset(BATCH.inputs, BATCH.targets, indices=[0, 1], weights=np.ones(6))


@pytest.mark.slow
def test_init_variables_loads_the_backbone_and_adds_a_head(tmp_path):
    network, tensors = networks.create_classifier("densenet_tiny", num_classes=3, hidden=[5]), {}
    expected = networks.init_variables(jax.random.key(1), network.backbone, input_shape=(32, 32, 3))
    for name, array in flatten_variables(expected).items():
        _, *layers, leaf = name.split("/")
        array = array.transpose(3, 2, 0, 1) if leaf == "kernel" else array
        tensors[".".join([*layers, TORCH_NAMES.get(leaf, leaf)])] = np.ascontiguousarray(array)
    save_file(tensors, path := tmp_path / "backbone.safetensors")
    variables = networks.init_variables(KEY, network, weights=str(path))
    chex.assert_trees_all_equal({name: tree["backbone"] for name, tree in variables.items()}, expected)
    assert jax.eval_shape(network.apply, variables, jnp.zeros((2, 40, 48, 3))).logits.shape == (2, 3)


def test_concatenated_array_matches_numpy():
    arrays, indices = [RNG.random((length, 2)) for length in (3, 0, 1, 4)], np.array([7, 0, 3, 4, 2, 3])
    np.testing.assert_array_equal(ConcatenatedArray(arrays)[indices], np.concatenate(arrays)[indices])
