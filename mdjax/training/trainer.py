"""`Trainer`: the pure functions that train and evaluate one network.

Only `variables["params"]` is trained. `variables["frozen"]` is constant. The forward pass updates every other
collection, such as "batch_stats".
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from mdjax.errors import InputError
from mdjax.networks.variables import Network, Variables, merge_variables
from mdjax.system.memory import count_bytes, require_bytes

LossFn = Callable[[Array, Array], Array]
"""`loss_fn(logits, target)` returns the scalar loss of one example."""
AugmentFn = Callable[[PRNGKeyArray, Array, Array], tuple[Array, Array]]
"""`augment_fn(key, image, target)` returns the augmented image and target of one example."""
type Optimizer = optax.GradientTransformation | optax.MultiSteps
Metrics = dict[str, Array]


class Batch(NamedTuple):
    inputs: Array
    """[batch, ...], of any dtype. The steps cast them to float32."""
    targets: Array
    """[batch] class indices, or [batch, ...] of anything that the loss takes, such as masks."""
    weights: Float[Array, " batch"] | None = None
    """The weight of each example's loss. None means 1."""


class TrainState(NamedTuple):
    step: Int[ArrayLike, ""]
    variables: Variables
    opt_state: optax.OptState
    ema_variables: Variables | None = None
    """The exponential moving average of `variables`, without "frozen"."""

    @property
    def eval_variables(self) -> Variables:
        """The variables to evaluate: the EMA, if there is one, with the "frozen" collection."""
        return {**self.variables, **(self.ema_variables or {})}


class Trainer(NamedTuple):
    init: Callable[[Variables], TrainState]
    """`init(variables)` returns the state at step 0. It copies `variables`, so that the state can be donated."""
    train_step: Callable[[PRNGKeyArray, TrainState, Batch], tuple[TrainState, Metrics]]
    """`train_step(key, state, batch)` returns the next state and {"loss": the mean of weights * losses}."""
    eval_step: Callable[[TrainState, Batch], Metrics]
    """`eval_step(state, batch)` returns each example's unweighted "loss" and, for class indices, "accuracy"."""


def is_argmax(logits: Float[Array, " classes"], target: Int[Array, ""]) -> Bool[Array, ""]:
    return logits.argmax() == target


def create_trainer(
    apply_fn: Callable[..., Any],
    loss_fn: LossFn,
    optimizer: Optimizer,
    *,
    augment_fn: AugmentFn | None = None,
    ema_decay: float = 0.0,
    accuracy_fn: Callable[[Array, Array], Array] = is_argmax,
) -> Trainer:
    """Returns the pure functions that train `apply_fn` with `optimizer`.

    `apply_fn` has the signature of Flax's `apply` for a module that takes `(inputs, train)`, and returns logits or a
    tuple that starts with them. `loss_fn`, `augment_fn` and `accuracy_fn` take one example. The keys for augmentation
    and dropout derive from `key` and `state.step`, so every step can take the same `key`. With `ema_decay` in (0, 1),
    `eval_step` uses a moving average of the variables, which advances once for each update of `optax.MultiSteps`.

    JAX caches compilations by function identity, so reuse one trainer for equal settings.

    >>> from mdjax.networks.head import Head
    >>> key, network = jax.random.key(0), Head(hidden=(), num_classes=2)
    >>> batch = Batch(jnp.eye(2), jnp.array([0, 1]))
    >>> trainer = create_trainer(network.apply, optax.softmax_cross_entropy_with_integer_labels, optax.sgd(10.0))
    >>> state = trainer.init(network.init(key, batch.inputs))
    >>> state, metrics = jax.jit(trainer.train_step)(key, state, batch)
    >>> trainer.eval_step(state, batch)["accuracy"].tolist()
    [True, True]
    """
    if not 0 <= ema_decay < 1:
        raise InputError(f"ema_decay must be in [0, 1); got {ema_decay}.")
    init_opt_state = jax.jit(optimizer.init)  # Run eagerly, it would compile one program for each array shape.

    def init(variables: Variables) -> TrainState:
        ema_variables = omit_frozen(variables) if ema_decay else None
        state_shapes = variables, ema_variables, init_opt_state.eval_shape(variables["params"])
        require_bytes(count_bytes(state_shapes), "The optimizer's state")
        variables, ema_variables = jax.device_put((dict(variables), ema_variables), may_alias=False)
        return TrainState(jnp.int32(0), variables, init_opt_state(variables["params"]), ema_variables)

    def train_step(key: PRNGKeyArray, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        augment_key, dropout_key = jax.random.split(jax.random.fold_in(key, state.step))
        inputs, targets = batch.inputs.astype(jnp.float32), batch.targets
        if augment_fn:
            inputs, targets = jax.vmap(augment_fn)(jax.random.split(augment_key, len(inputs)), inputs, targets)
        mutable = [name for name in state.variables if name not in ("params", "frozen")]

        def compute_mean_loss(params: Any) -> tuple[Array, Variables]:
            outputs, collections = apply_fn(
                {**state.variables, "params": params},
                inputs,
                train=True,
                rngs={"dropout": dropout_key},
                mutable=mutable,
            )
            losses = _compute_losses(loss_fn, _get_logits(outputs), targets)
            return jnp.mean(losses if batch.weights is None else batch.weights * losses), collections

        params = state.variables["params"]
        (loss, collections), gradients = jax.value_and_grad(compute_mean_loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(gradients, state.opt_state, params)
        variables = {**state.variables, **collections, "params": optax.apply_updates(params, updates)}
        ema_variables: Any = state.ema_variables and optax.incremental_update(
            omit_frozen(variables), state.ema_variables, _compute_ema_step_size(ema_decay, state.step, opt_state)
        )
        return TrainState(state.step + 1, variables, opt_state, ema_variables), {"loss": loss}

    def eval_step(state: TrainState, batch: Batch) -> Metrics:
        logits = _get_logits(apply_fn(state.eval_variables, batch.inputs.astype(jnp.float32), train=False))
        metrics = {"loss": _compute_losses(loss_fn, logits, batch.targets)}
        if are_class_indices(batch.targets):
            metrics["accuracy"] = jax.vmap(accuracy_fn)(logits, batch.targets)
        return metrics

    return Trainer(init, train_step, eval_step)


@dataclass(frozen=True)
class FrozenApply:
    """An `apply_fn` that reads `variables["frozen"]`, which holds collections of its own.

    `network` gets the frozen "params" merged with the trained ones, as LoRA needs. `frozen_network` runs before it, in
    inference mode, on the frozen collections alone.

    >>> from mdjax.networks.head import Head
    >>> trained, frozen = {"logits": {"bias": jnp.ones(2)}}, {"logits": {"kernel": jnp.eye(2)}}
    >>> apply_fn = FrozenApply(Head(hidden=(), num_classes=2))
    >>> apply_fn({"params": trained, "frozen": {"params": frozen}}, jnp.array([[1.0, 2.0]])).logits.tolist()
    [[2.0, 3.0]]
    """

    network: Network
    frozen_network: Network | None = None

    def __call__(self, variables: Variables, inputs: Any, **options: Any) -> Any:
        frozen = variables.get("frozen", {})
        if self.frozen_network:
            inputs = self.frozen_network.apply(frozen, inputs)
        params = merge_variables(frozen.get("params", {}), variables["params"])
        return self.network.apply({**omit_frozen(variables), "params": params}, inputs, **options)


def set_hyperparams(state: TrainState, **hyperparams: ArrayLike) -> TrainState:
    """Returns `state` with new values for hyperparameters of `optax.inject_hyperparams`. Nothing recompiles.

    >>> optimizer = optax.inject_hyperparams(optax.sgd)(learning_rate=0.1)
    >>> state = TrainState(0, {}, optimizer.init(jnp.zeros(1)))
    >>> set_hyperparams(state, learning_rate=0.5).opt_state.hyperparams["learning_rate"]
    0.5
    """
    injected_names: set[str] = set()

    def has_hyperparams(node: Any) -> bool:
        return hasattr(node, "hyperparams")

    def update_node(node: Any) -> Any:
        if not has_hyperparams(node):
            return node
        injected_names.update(node.hyperparams)
        return node._replace(hyperparams={name: hyperparams.get(name, old) for name, old in node.hyperparams.items()})

    # This runs before every step. Unlike `optax.tree.set`, it does not visit the arrays below an injected state.
    opt_state = jax.tree.map(update_node, state.opt_state, is_leaf=has_hyperparams)
    if unknown_names := hyperparams.keys() - injected_names:
        raise InputError(
            f"Cannot set {sorted(unknown_names)}: the optimizer's hyperparameters are {sorted(injected_names)}. "
            "Create it with optax.inject_hyperparams."
        )
    return state._replace(opt_state=opt_state)


def sum_metrics(trainer: Trainer, state: TrainState, batch: Batch) -> Metrics:
    """Returns the sums of `eval_step`'s metrics over `batch`, weighted so that padding of weight 0 does not count."""
    weights = 1 if batch.weights is None else batch.weights
    return {name: jnp.sum(weights * values) for name, values in trainer.eval_step(state, batch).items()}


def omit_frozen(variables: Variables) -> dict[str, Any]:
    return {name: collection for name, collection in variables.items() if name != "frozen"}


def are_class_indices(targets: Any) -> bool:
    return targets.ndim == 1 and jnp.issubdtype(targets.dtype, jnp.integer)


def _compute_losses(loss_fn: LossFn, logits: Array, targets: Array) -> Float[Array, " batch"]:
    losses = jax.vmap(loss_fn)(logits, targets)
    if losses.ndim != 1:  # The weights would broadcast along the wrong axis.
        raise InputError(f"loss_fn must return a scalar for one example; got shape {losses.shape[1:]}.")
    return losses


def _compute_ema_step_size(decay: float, step: Int[ArrayLike, ""], opt_state: optax.OptState) -> Float[Array, ""]:
    """Returns 1 - decay if `step`, which produced `opt_state`, updated the parameters, and 0 if it only accumulated."""

    def is_accumulator(node: Any) -> bool:
        return isinstance(node, optax.MultiStepsState)

    update_index, is_update = step, True
    if accumulator := next(filter(is_accumulator, jax.tree.leaves(opt_state, is_leaf=is_accumulator)), None):
        update_index, is_update = accumulator.gradient_step - 1, accumulator.mini_step == 0
    # Warm-up: cap the decay at (update_index + 1) / (update_index + 10) to reduce bias toward the initial parameters.
    return jnp.where(is_update, jnp.maximum(1 - decay, 9 / (update_index + 10)), 0)


def _get_logits(outputs: Any) -> Array:
    return outputs[0] if isinstance(outputs, tuple) else outputs
