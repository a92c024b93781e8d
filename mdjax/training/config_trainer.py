"""The trainer and the `fit` call that a table of a config describes."""

import math
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, PRNGKeyArray

from mdjax.config import Augmentation, FitConfig
from mdjax.networks.variables import Network, Variables
from mdjax.training.datasets import ArrayDataset
from mdjax.training.loop import FitResult, fit
from mdjax.training.targets import MarginalLoss, TargetTable
from mdjax.training.trainer import AugmentFn, FrozenApply, LossFn, Optimizer, Trainer, create_trainer, is_argmax
from mdjax.views import augment

WARMUP_FRACTION = 0.05


class StageDirectories(NamedTuple):
    checkpoints: Path
    tensorboard: Path


def create_config_trainer(
    network: Network,
    loss_fn: LossFn,
    *,
    frozen_network: Network | None = None,
    target_table: TargetTable | None = None,
    augmentation: Augmentation | None = None,
    micro_batches: int = 1,
    ema_decay: float = 0.0,
    clip: float | None = None,
    custom_optimizer: Optimizer | None = None,
    custom_augment_fn: AugmentFn | None = None,
) -> Trainer:
    """Returns a trainer for targets that index `target_table`, or for plain targets if it is None."""
    return create_trainer(
        FrozenApply(network, frozen_network),
        MarginalLoss(loss_fn, target_table) if target_table else loss_fn,
        create_optimizer(micro_batches, clip, custom_optimizer),
        augment_fn=partial(_augment_example, augmentation, custom_augment_fn, target_table),
        ema_decay=ema_decay,
        accuracy_fn=target_table.is_correct if target_table else is_argmax,
    )


get_config_trainer = cache(create_config_trainer)
"""Equal arguments return the same trainer, so that views and folds share its compilations."""


def create_optimizer(micro_batches: int, clip: float | None, custom_optimizer: Optimizer | None) -> Optimizer:
    """Returns AdamW or `custom_optimizer`, applied to the clipped mean gradient of `micro_batches` steps.

    AdamW's `learning_rate` and `weight_decay` are in the state, so that all their values share a compilation.
    """

    def build_optimizer(learning_rate: float, weight_decay: float) -> Any:
        inner: Any = custom_optimizer or optax.adamw(learning_rate, weight_decay=weight_decay)
        optimizer = optax.chain(optax.clip_by_global_norm(clip) if clip else optax.identity(), inner)
        return optax.MultiSteps(optimizer, micro_batches).gradient_transformation() if micro_batches > 1 else optimizer

    return optax.inject_hyperparams(build_optimizer, hyperparam_dtype=jnp.float32)(learning_rate=0.0, weight_decay=0.0)


def fit_with_config(
    key: PRNGKeyArray,
    trainer: Trainer,
    variables: Variables,
    train_data: ArrayDataset,
    validation_data: ArrayDataset,
    settings: FitConfig,
    *,
    name: str,
    directories: StageDirectories | None = None,
) -> FitResult:
    """Calls `fit` with the schedule and the limits of `settings`, for a trainer from `create_config_trainer`."""

    def compute_hyperparams(fraction_done: float) -> dict[str, float]:
        return {"learning_rate": compute_learning_rate(settings, fraction_done), "weight_decay": settings.weight_decay}

    # The state is a temporary, and no keywords are unpacked, so that `fit` holds the only reference and can free it.
    return fit(
        key,
        trainer,
        trainer.init(variables),
        train_data,
        validation_data,
        batch_size=settings.batch_size,
        epochs=settings.epochs,
        patience=settings.patience,
        monitor=settings.monitor,
        micro_batches=getattr(settings, "micro_batches", 1),
        hyperparams_fn=compute_hyperparams,
        checkpoint_directory=directories.checkpoints if directories else None,
        tensorboard_directory=directories.tensorboard if directories else None,
        name=name,
    )


def compute_learning_rate(settings: FitConfig, fraction_done: float) -> float:
    if settings.schedule == "constant":
        return settings.learning_rate
    warmup = min(fraction_done / WARMUP_FRACTION, 1)
    return settings.learning_rate * warmup * (1 + math.cos(math.pi * fraction_done)) / 2


def _augment_example(
    augmentation: Augmentation | None,
    custom_augment_fn: AugmentFn | None,
    target_table: TargetTable | None,
    key: PRNGKeyArray,
    image: Array,
    target: Array,
) -> tuple[Array, Array]:
    """Applies `augmentation`, which moves a mask with its image, and then `custom_augment_fn`."""
    if augmentation and target.ndim:
        channels = augment(key, jnp.concatenate([image, target[..., None]], axis=-1), augmentation)
        image, target = channels[..., :3], channels[..., 3]
    elif augmentation:
        image = augment(key, image, augmentation)
    if not custom_augment_fn:
        return image, target
    custom_key = jax.random.fold_in(key, 4)  # `augment` uses 0 to 3.
    if target_table:  # The target is a row of the table, which the user's function does not know.
        label = jnp.array(target_table.allowed_classes)[target].argmax()
        return custom_augment_fn(custom_key, image, label)[0], target
    return custom_augment_fn(custom_key, image, target)
