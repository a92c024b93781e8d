"""`fit`: the loop that trains every network, with early stopping, on all devices of all hosts.

Shuffles derive from the epoch and keys from the step, so a fit that resumes from a checkpoint ends with the same bits.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Int, PRNGKeyArray

from mdjax.config import Monitor
from mdjax.errors import InputError
from mdjax.networks.variables import Variables
from mdjax.system.console import show_progress
from mdjax.system.devices import (
    BATCH_PARTITION_SPEC,
    get_global_mesh,
    map_in_threads,
    replicate,
    round_up_batch_size,
    shard_batch,
    translate_memory_errors,
)
from mdjax.training.checkpoints import Checkpoint, CheckpointWriter, History, Progress, copy_to_host, restore_checkpoint
from mdjax.training.compilation import compile_train_step, limit_heap_growth
from mdjax.training.datasets import ArrayDataset
from mdjax.training.limits import clamp_batch_size
from mdjax.training.preemption import handle_preemption
from mdjax.training.tensorboard import write_curves
from mdjax.training.trainer import (
    Batch,
    Trainer,
    TrainState,
    are_class_indices,
    omit_frozen,
    set_hyperparams,
    sum_metrics,
)

logger = logging.getLogger(__name__)

MAX_STEPS_IN_FLIGHT = 4
_RESTART_ADVICE = "For a run, then pass a new --output, and this run's store as --store to keep the finished stages."

HyperparamsFn = Callable[[float], Mapping[str, float]]

_sum_metrics = jax.jit(sum_metrics, static_argnums=0)


class FitResult(NamedTuple):
    variables: Variables
    """The `eval_variables` of the best epoch, in host memory, without the "frozen" collection."""
    history: History
    """For each epoch: "train_loss", and the validation "loss" and, for class indices, "accuracy"."""


class EarlyStopping(NamedTuple):
    epochs: int
    patience: int
    monitor: Monitor

    def is_latest_best(self, history: History) -> bool:
        return self._count_epochs_since_best(history) == 0

    def should_stop(self, history: History) -> bool:
        return bool(history) and (
            len(history) >= self.epochs or self._count_epochs_since_best(history) >= self.patience
        )

    def _count_epochs_since_best(self, history: History) -> int:
        """Accuracy is discrete, so the loss breaks its ties."""
        if self.monitor == "none":
            return 0
        ranks = [(-metrics["accuracy"] if self.monitor == "accuracy" else 0, metrics["loss"]) for metrics in history]
        return len(history) - 1 - ranks.index(min(ranks))


def fit(
    key: PRNGKeyArray,
    trainer: Trainer,
    state: TrainState,
    train_data: ArrayDataset,
    validation_data: ArrayDataset,
    *,
    batch_size: int = 32,
    epochs: int = 200,
    patience: int = 10,
    monitor: Monitor = "loss",
    micro_batches: int = 1,
    hyperparams_fn: HyperparamsFn | None = None,
    checkpoint_directory: str | Path | None = None,
    tensorboard_directory: str | Path | None = None,
    name: str = "fit",
) -> FitResult:
    """Trains a copy of `state` for `epochs`, or until `monitor` has not improved on validation for `patience` epochs.

    Args:
        batch_size: The examples in one update, over all devices.
        monitor: "loss", "accuracy", or "none" to keep the last epoch.
        micro_batches: The steps in one update. It must equal the `every_k_schedule` of an `optax.MultiSteps`.
        hyperparams_fn: Maps the completed fraction of `epochs` to keywords for `set_hyperparams`, before each step.
        checkpoint_directory: Receives a checkpoint each minute, and on SIGTERM or SIGINT. `fit` resumes from it.
        tensorboard_directory: Receives the curves, with each checkpoint and at the end.
        name: Labels the progress bar and the messages.

    >>> import optax
    >>> from mdjax import training
    >>> from mdjax.networks.head import Head
    >>> key, network, data = jax.random.key(0), Head((), 2), training.create_dataset(np.eye(2), [0, 1])
    >>> loss_fn = optax.softmax_cross_entropy_with_integer_labels
    >>> trainer = training.create_trainer(network.apply, loss_fn, optax.sgd(10.0))
    >>> variables, history = fit(key, trainer, trainer.init(network.init(key, np.eye(2))), data, data, epochs=2)
    >>> len(history), history[-1]["accuracy"]
    (2, 1.0)
    """
    counts = {"batch_size": batch_size, "epochs": epochs, "patience": patience, "micro_batches": micro_batches}
    _check_arguments(train_data, validation_data, monitor, counts)
    mesh = get_global_mesh()
    micro_batch_size = math.ceil(clamp_batch_size(batch_size, len(train_data.indices)) / micro_batches)
    if (padded_size := round_up_batch_size(micro_batch_size, mesh)) != micro_batch_size:
        logger.info(
            f"{name}: {mesh.size} devices do not divide a step's {micro_batch_size} rows, so it is padded to "
            f"{padded_size} with repeats of weight 0. batch_size = {padded_size * micro_batches} would need no padding."
        )
    advice = f"{name} ran out of memory. Raise micro_batches or set rematerialize = true. {_RESTART_ADVICE}"
    with translate_memory_errors(advice):
        checkpoint = restore_checkpoint(Path(checkpoint_directory), state) if checkpoint_directory else None
        state, best_variables, progress = checkpoint or (state, {}, Progress([], [], micro_batch_size))
        if checkpoint:
            logger.info(f"{name}: resuming in epoch {len(progress.history) + 1}, after step {len(progress.losses)}.")
        loop = _Loop(
            name=name,
            key=key,
            trainer=trainer,
            early_stopping=EarlyStopping(epochs, patience, monitor),
            hyperparams_fn=hyperparams_fn,
            micro_batches=micro_batches,
            micro_batch_size=micro_batch_size,
            padded_size=padded_size,
            tensorboard_directory=Path(tensorboard_directory) if tensorboard_directory else None,
            state=replicate(jax.device_put(state, may_alias=False), mesh),  # The steps donate it.
            best_variables=best_variables,
            history=progress.history,
            losses=np.resize(progress.losses, len(progress.losses) * progress.batch_size // micro_batch_size).tolist(),
        )
        del state, best_variables, checkpoint
        return loop.run(train_data, validation_data, Path(checkpoint_directory) if checkpoint_directory else None)


def get_epoch_permutation(key: PRNGKeyArray, epoch: int, count: int) -> Int[np.ndarray, " count"]:
    return np.random.default_rng([*np.asarray(jax.random.key_data(key)).tolist(), epoch]).permutation(count)


def require_finite(name: str, epoch: int, *losses: float) -> None:
    if not all(map(math.isfinite, losses)):
        raise InputError(f"{name}: the loss is not finite in epoch {epoch}. Lower its learning_rate. {_RESTART_ADVICE}")


def _check_arguments(
    train_data: ArrayDataset, validation_data: ArrayDataset, monitor: str, counts: dict[str, int]
) -> None:
    for name, dataset in {"train_data": train_data, "validation_data": validation_data}.items():
        if not isinstance(dataset, ArrayDataset):
            raise InputError(f"{name} must come from training.create_dataset; got a {type(dataset).__name__}.")
        counts = counts | {f"The number of examples in {name}": len(dataset.indices)}
    for name, count in counts.items():
        if count < 1:
            raise InputError(f"{name} must be at least 1; got {count}.")
    if monitor not in get_args(Monitor):
        raise InputError(f"monitor must be one of {get_args(Monitor)}; got {monitor!r}.")
    if monitor == "accuracy" and not are_class_indices(targets := validation_data.targets):
        raise InputError(f'monitor "accuracy" needs 1-D integer targets; got {targets.dtype} of shape {targets.shape}.')


@dataclass
class _Loop:
    name: str
    key: PRNGKeyArray
    trainer: Trainer
    early_stopping: EarlyStopping
    hyperparams_fn: HyperparamsFn | None
    micro_batches: int
    micro_batch_size: int
    """The examples in one step, whatever the number of devices."""
    padded_size: int
    """`micro_batch_size`, rounded up to a multiple of the number of devices."""
    tensorboard_directory: Path | None
    state: TrainState
    best_variables: Variables
    history: History
    losses: list[Any]
    """The loss of each step of the current epoch. The last few may still be pending on the device."""
    hyperparams: dict[str, float] = field(default_factory=dict)
    """The values that were last set in `state`."""

    def run(
        self, train_data: ArrayDataset, validation_data: ArrayDataset, checkpoint_directory: Path | None
    ) -> FitResult:
        update_count = math.ceil(len(train_data.indices) / (self.micro_batch_size * self.micro_batches))
        steps_per_epoch, epochs = update_count * self.micro_batches, self.early_stopping.epochs
        abstract_batch = _create_abstract_batch(train_data, self.padded_size)
        train_step = limit_heap_growth(compile_train_step(self.trainer, self.key, self.state, abstract_batch))
        with (
            show_progress(self.name, epochs * steps_per_epoch) as advance,
            self._enable_checkpoints(checkpoint_directory) as save_if_due,
        ):
            advance(len(self.history) * steps_per_epoch + len(self.losses))
            while not self.early_stopping.should_stop(self.history):
                for batch in self._read_remaining_batches(train_data, steps_per_epoch):
                    update_midpoint = (len(self.losses) // self.micro_batches + 0.5) * self.micro_batches
                    fraction_done = (len(self.history) + update_midpoint / steps_per_epoch) / epochs
                    self._run_train_step(train_step, batch, fraction_done)
                    advance(1)
                    save_if_due()
                self._end_epoch(self._validate(validation_data, save_if_due))
        self._write_curves()
        return FitResult(self.best_variables, self.history)

    def _run_train_step(self, train_step: Callable[..., Any], batch: Batch, fraction_done: float) -> None:
        hyperparams = self.hyperparams_fn(fraction_done) if self.hyperparams_fn else {}
        # Unchanged values are already on the device, and each transfer is a large part of a small network's step.
        if changes := {name: value for name, value in hyperparams.items() if self.hyperparams.get(name) != value}:
            self.state = set_hyperparams(self.state, **{name: np.float32(value) for name, value in changes.items()})
            self.hyperparams |= changes
        self.state, metrics = train_step(self.key, self.state, batch)
        self.losses.append(metrics["loss"])
        # The host reads ahead while the device works, but not without bound.
        self._sync_losses(slice(-MAX_STEPS_IN_FLIGHT, 1 - MAX_STEPS_IN_FLIGHT))

    def _sync_losses(self, steps: slice = slice(None)) -> None:
        self.losses[steps] = map(float, self.losses[steps])
        require_finite(self.name, len(self.history) + 1, *self.losses[steps])

    def _read_remaining_batches(self, dataset: ArrayDataset, steps_per_epoch: int) -> Iterator[Batch]:
        """The epoch's first examples fill its last batch, because batch norm would treat padding as data."""
        permutation = get_epoch_permutation(self.key, len(self.history), len(dataset.indices))
        batches = np.resize(permutation, (steps_per_epoch, self.micro_batch_size))[len(self.losses) :]
        # Repeats of weight 0 fill the devices. The other weights grow, so that the step's mean loss stays the same.
        columns = np.arange(self.padded_size)
        scale = (columns < self.micro_batch_size) * self.padded_size / self.micro_batch_size
        batches = batches[:, columns % self.micro_batch_size]
        return _prefetch_batches(dataset, [(positions, dataset.weights[positions] * scale) for positions in batches])

    def _validate(self, dataset: ArrayDataset, save_if_due: Callable[[], None]) -> dict[str, float]:
        batch_sums = []
        for batch in _prefetch_batches(dataset, dataset.get_padded_batches(self.padded_size)):
            batch_sums.append(jax.device_get(_sum_metrics(self.trainer, self.state, batch)))
            save_if_due()
        return {name: float(sum(sums[name] for sums in batch_sums) / dataset.weights.sum()) for name in batch_sums[0]}

    def _end_epoch(self, validation_metrics: dict[str, float]) -> None:
        self._sync_losses()
        require_finite(self.name, len(self.history) + 1, *validation_metrics.values())
        self.history.append({"train_loss": float(np.mean(self.losses)), **validation_metrics})
        self.losses = []
        if self.early_stopping.is_latest_best(self.history):
            self.best_variables = copy_to_host(omit_frozen(self.state.eval_variables))

    @contextmanager
    def _enable_checkpoints(self, directory: Path | None) -> Iterator[Callable[[], None]]:
        if directory is None:
            yield lambda: None
            return
        with (
            closing(CheckpointWriter(directory)) as writer,
            handle_preemption(partial(self._start_save, writer), writer.wait_until_finished) as save_if_due,
        ):
            yield save_if_due

    def _start_save(self, writer: CheckpointWriter) -> None:
        self._sync_losses()
        best_variables = self.best_variables or omit_frozen(self.state.variables)  # A placeholder in the first epoch.
        writer.save(Checkpoint(self.state, best_variables, Progress(self.history, self.losses, self.micro_batch_size)))
        self._write_curves()
        metric = "accuracy" if self.early_stopping.monitor == "accuracy" else "loss"
        latest = f" Validation {metric} was {self.history[-1][metric]:.4f}." if self.history else ""
        logger.info(f"{self.name}: saving in epoch {len(self.history) + 1}, after step {len(self.losses)}.{latest}")

    def _write_curves(self) -> None:
        if self.tensorboard_directory:
            write_curves(self.tensorboard_directory, self.history)


def _prefetch_batches(dataset: ArrayDataset, batches: list[tuple[np.ndarray, np.ndarray]]) -> Iterator[Batch]:
    """Yields a sharded `Batch` for each pair of positions and weights. Each host reads only its own devices' rows."""

    def read_local_shard(batch: tuple[np.ndarray, np.ndarray]) -> Batch:
        positions, weights = (np.split(array, jax.process_count())[jax.process_index()] for array in batch)
        return shard_batch(dataset.read_batch(positions, weights), get_global_mesh())

    # Pooled features are so small that a thread would cost more than it saves.
    map_fn: Any = map_in_threads if math.prod(dataset.inputs.shape[1:]) > 2**14 else map
    return map_fn(read_local_shard, batches)


def _create_abstract_batch(dataset: ArrayDataset, batch_size: int) -> Batch:
    """Returns the shapes, dtypes and sharding of a batch, without reading or allocating it."""
    sharding = NamedSharding(get_global_mesh(), BATCH_PARTITION_SPEC)
    return Batch._make(
        jax.ShapeDtypeStruct(
            (batch_size, *array.shape[1:]), jax.dtypes.canonicalize_dtype(array.dtype), sharding=sharding
        )
        for array in (dataset.inputs, dataset.targets, dataset.weights.astype(np.float32))
    )
