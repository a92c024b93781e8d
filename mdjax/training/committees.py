"""Trains many small committees on one table of inputs under `vmap`, each with its own early stopping.

Each ends as `fit` would have trained it alone. One call runs a whole epoch for `vmap_size` committees, and those that
have stopped are replaced by the rest.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from mdjax.config import FitConfig
from mdjax.networks.variables import Network, Variables, init_random_variables
from mdjax.system.console import show_progress
from mdjax.system.devices import is_on_accelerator
from mdjax.training.checkpoints import History
from mdjax.training.config_trainer import compute_learning_rate, create_config_trainer, get_config_trainer
from mdjax.training.limits import clamp_batch_size
from mdjax.training.loop import EarlyStopping, FitResult, get_epoch_permutation, require_finite
from mdjax.training.losses import compute_balancing_weights, compute_biased_cross_entropy
from mdjax.training.targets import TargetTable
from mdjax.training.trainer import Batch, Metrics, TrainState, set_hyperparams, sum_metrics


class Member(NamedTuple):
    """The settings that differ between the committees of one call."""

    key: PRNGKeyArray
    train_indices: Int[np.ndarray, " train"]
    validation_indices: Int[np.ndarray, " validation"]
    bias: float = 1.0
    columns: Bool[np.ndarray, " inputs"] | bool = True
    """The input columns that it sees. The others are zeroed, and must also be zero when it is applied."""
    initial_variables: Variables | None = None


class _Batches(NamedTuple):
    """Padded to the length of the whole table, so that every split of it shares one compilation."""

    indices: Int[np.ndarray, "capacity batch"]
    weights: Float[np.ndarray, "capacity batch"]
    step_count: int


class _EpochPlan(NamedTuple):
    train: _Batches
    validation: _Batches
    learning_rates: Float[np.ndarray, " capacity"]
    bias: float
    columns: Bool[np.ndarray, " inputs"]


def fit_committees(
    network: Network,
    inputs: Float[np.ndarray, "rows inputs"],
    labels: Int[np.ndarray, " rows"],
    members: Sequence[Member],
    settings: FitConfig,
    *,
    melanoma: int | tuple[int, ...],
    targets: Int[np.ndarray, " rows"] | None = None,
    target_table: TargetTable | None = None,
) -> list[FitResult]:
    """Trains each member with balanced `labels` and its own biased loss, in which the `melanoma` classes have the bias.

    The loss reads `targets`, which index `target_table`, and by default the labels.
    """
    settings = settings.model_copy(update={"batch_size": clamp_batch_size(settings.batch_size, len(labels))})
    early_stopping = EarlyStopping(settings.epochs, settings.patience, settings.monitor)
    table = jax.device_put((inputs, labels if targets is None else targets))
    init_state = get_config_trainer(network, compute_biased_cross_entropy).init  # It does not depend on the bias.
    states = [
        jax.device_get(
            init_state(member.initial_variables or init_random_variables(member.key, network, inputs.shape[1:]))
        )
        for member in members
    ]
    best_variables = [state.variables for state in states]
    histories: list[History] = [[] for _ in members]
    vmap_size = min(len(members), 32 if is_on_accelerator() else 6)  # On a CPU, more would not stay in the cache.

    queue = list(range(len(members)))
    with show_progress("committees", len(members)) as advance:
        while queue:
            active, queue = queue[:vmap_size], queue[vmap_size:]
            arguments = [
                (states[index], _plan_epoch(members[index], len(histories[index]), inputs, labels, settings))
                for index in active
            ]
            stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *(arguments * vmap_size)[:vmap_size])
            keys = jnp.stack([members[index].key for index in (active * vmap_size)[:vmap_size]])
            results = _run_epochs(network, melanoma, target_table, keys, *stacked, *table, settings.weight_decay)
            results = jax.device_get(results)
            for position, index in enumerate(active):
                states[index], metrics = jax.tree.map(partial(np.take, indices=position, axis=0), results)
                (history := histories[index]).append({name: float(value) for name, value in metrics.items()})
                require_finite("committee", len(history), *history[-1].values())
                if early_stopping.is_latest_best(history):
                    best_variables[index] = states[index].variables
                if early_stopping.should_stop(history):
                    advance(1)
                else:
                    queue.append(index)
    return list(map(FitResult, best_variables, histories))


def _plan_epoch(member: Member, epoch: int, inputs: np.ndarray, labels: np.ndarray, settings: FitConfig) -> _EpochPlan:
    capacity = math.ceil(len(labels) / settings.batch_size)

    def create_batches(indices: np.ndarray) -> _Batches:
        shape, weights = (capacity, settings.batch_size), compute_balancing_weights(labels[indices])
        return _Batches(np.resize(indices, shape), np.resize(weights, shape), math.ceil(len(indices) / shape[1]))

    train = create_batches(member.train_indices[get_epoch_permutation(member.key, epoch, len(member.train_indices))])
    validation = create_batches(member.validation_indices)
    validation.weights.flat[len(member.validation_indices) :] = 0
    fractions_done = (epoch + (np.arange(capacity) + 0.5) / train.step_count) / settings.epochs
    rates = np.array([compute_learning_rate(settings, fraction) for fraction in fractions_done])
    return _EpochPlan(train, validation, rates, member.bias, np.broadcast_to(member.columns, inputs.shape[1]))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run_epochs(
    network: Network,
    melanoma: int | tuple[int, ...],
    target_table: TargetTable | None,
    keys: PRNGKeyArray,
    states: TrainState,
    plans: _EpochPlan,
    inputs: Array,
    targets: Array,
    weight_decay: float,
) -> tuple[TrainState, Metrics]:
    def run_epoch(key: PRNGKeyArray, state: TrainState, plan: Any) -> tuple[TrainState, Metrics]:
        loss_fn = partial(compute_biased_cross_entropy, bias=plan.bias, melanoma=melanoma)
        trainer = create_config_trainer(network, loss_fn, target_table=target_table)

        def get_batch(batches: Any, step: Array) -> Batch:
            indices = batches.indices[step]
            return Batch(inputs[indices] * plan.columns[None], targets[indices], batches.weights[step])

        def run_train_step(step: Array, carry: tuple[TrainState, Array]) -> tuple[TrainState, Array]:
            state, loss_sum = carry
            state = set_hyperparams(state, learning_rate=plan.learning_rates[step], weight_decay=weight_decay)
            state, metrics = trainer.train_step(key, state, get_batch(plan.train, step))
            return state, loss_sum + metrics["loss"]

        def run_eval_step(step: Array, sums: Metrics) -> Metrics:
            return jax.tree.map(jnp.add, sums, sum_metrics(trainer, state, get_batch(plan.validation, step)))

        zero = jnp.float32(0)
        state, loss_sum = lax.fori_loop(0, plan.train.step_count, run_train_step, (state, zero))
        sums = lax.fori_loop(0, plan.validation.step_count, run_eval_step, {"loss": zero, "accuracy": zero})
        means = {name: total / plan.validation.weights.sum() for name, total in sums.items()}
        return state, {"train_loss": loss_sum / plan.train.step_count, **means}

    return jax.vmap(run_epoch)(keys, states, plans)
