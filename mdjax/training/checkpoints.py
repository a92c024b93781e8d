"""Orbax checkpoints: saved asynchronously, and verified by checksums when restored."""

import errno
import json
import logging
import re
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from mdjax.errors import InputError
from mdjax.networks.variables import Variables
from mdjax.system import hosts
from mdjax.system.checksums import CHECKSUMS_FILE, find_corrupt_file, write_checksums
from mdjax.training.trainer import TrainState, omit_frozen

logger = logging.getLogger(__name__)

FORMAT = 2
_METADATA_ITEM = "facts"

History = list[dict[str, float]]
"""The metrics of each finished epoch."""


class Progress(NamedTuple):
    """The position in the training loop. The field names are stored keys."""

    history: History
    losses: list[float]
    """The loss of each finished step of the current epoch."""
    batch_size: int
    """The rows in each of those steps. In mdjax 0.1 it depended on the number of devices."""


class Checkpoint(NamedTuple):
    state: TrainState
    best_variables: Variables
    progress: Progress


class CheckpointWriter:
    """Saves checkpoints in the background, and keeps the last two. Every host must make the same calls."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory.absolute()  # Orbax refuses relative paths.
        self._executor = ThreadPoolExecutor(1)
        self._pending_save: Future[None] | None = None

    def save(self, checkpoint: Checkpoint) -> None:
        """Starts a save, after waiting for the previous one. Host arrays restore onto any number of devices."""
        import orbax.checkpoint as ocp

        self.wait_until_finished()
        arrays = _to_stored_arrays(checkpoint.state, checkpoint.best_variables)
        arrays = copy_to_host(jax.tree.map(lambda leaf: jax.random.key_data(leaf) if _is_key(leaf) else leaf, arrays))
        history, losses, batch_size = checkpoint.progress
        progress = Progress(list(history), list(losses), batch_size)  # The loop appends to its lists meanwhile.
        metadata = {"format": FORMAT, "progress": progress._asdict(), "checksum": _compute_checksums(arrays)}
        items = {"arrays": ocp.args.StandardSave(arrays), _METADATA_ITEM: ocp.args.JsonSave(metadata)}
        with self._translate_write_errors():
            step = (self._manager.latest_step() or 0) + 1
            self._manager.save(step, args=ocp.args.Composite(**items))
        self._pending_save = self._executor.submit(self._finish_save, self._directory / str(step))

    def wait_until_finished(self) -> None:
        """Blocks until the last save is on disk with its checksums. Raises `OSError` if it failed."""
        pending_save, self._pending_save = self._pending_save, None
        if pending_save:
            pending_save.result()

    def close(self) -> None:
        self._executor.shutdown()
        try:
            self.wait_until_finished()
        finally:
            if "_manager" in vars(self):
                with self._translate_write_errors():
                    self._manager.close()

    @cached_property
    def _manager(self) -> Any:
        import orbax.checkpoint as ocp  # It takes seconds to import, and a short fit never saves.

        # A directory that cannot be created then fails in `save`, and no background write waits for it.
        async_options = ocp.AsyncOptions(create_directories_asynchronously=False)
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True, async_options=async_options)
        return ocp.CheckpointManager(self._directory, options=options)

    def _finish_save(self, step_directory: Path) -> None:
        with self._translate_write_errors():
            self._manager.wait_until_finished()
        if hosts.is_primary_host():
            write_checksums(step_directory, step_directory.rglob("*"))

    @contextmanager
    def _translate_write_errors(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:  # TensorStore raises this for any failure to write.
            is_disk_full = re.search("RESOURCE_EXHAUSTED|No space left|too large|quota", str(error))
            message = f"Cannot save a checkpoint. {str(error).partition('[')[0]}"
            raise OSError(errno.ENOSPC if is_disk_full else errno.EIO, message, str(self._directory)) from error


def restore_checkpoint(directory: Path, initial_state: TrainState) -> Checkpoint | None:
    """Returns the latest intact checkpoint, with the structure and the "frozen" collection of `initial_state`.

    Only a checkpoint that is shown to be corrupt is renamed and skipped. Any other error raises, and changes nothing.
    """
    if not hosts.is_true_on_any_host(directory.exists()):
        return None
    step_directories = [path for path in directory.iterdir() if path.name.isdigit()]
    for step_directory in sorted(step_directories, key=lambda path: -int(path.name)):
        checkpoint = _read_checkpoint(step_directory, initial_state)
        if not hosts.is_true_on_any_host(checkpoint is None):
            return checkpoint
        logger.info(f"The checkpoint {step_directory} is corrupt. Resuming from the previous one, or from the start.")
        if hosts.is_primary_host():
            shutil.rmtree(step_directory.with_suffix(".damaged"), ignore_errors=True)
            step_directory.rename(step_directory.with_suffix(".damaged"))
        hosts.synchronize_hosts()
    return None


def copy_to_host(tree: Any) -> Any:
    """Copies `tree` to host memory, so that it survives buffer donation in `train_step`."""
    return jax.tree.map(np.array, jax.device_get(tree))


def _read_checkpoint(directory: Path, initial_state: TrainState) -> Checkpoint | None:
    """Returns None if the checkpoint is corrupt."""
    has_checksums = (
        directory / CHECKSUMS_FILE
    ).exists()  # Not from mdjax 0.1, nor if the process was killed just before.
    if hosts.is_true_on_any_host(has_checksums and hosts.is_primary_host() and bool(find_corrupt_file(directory))):
        return None
    try:
        metadata = json.loads((directory / _METADATA_ITEM / "metadata").read_bytes())
        if (format_version := metadata.get("format", 1)) > FORMAT:
            raise ValueError(f"its format is {format_version}, from a newer mdjax")
        read_arrays = _read_arrays if format_version == FORMAT else _read_format_1_arrays
        restored = read_arrays(directory, initial_state, metadata["checksum"])
    except MemoryError:
        raise
    except Exception as error:  # Orbax wraps TensorStore's errors in plain ones.
        if not has_checksums and _indicates_corruption(error):
            return None
        raise InputError(
            f"{directory}: cannot read this checkpoint, and nothing was changed: {type(error).__name__}: "
            f"{str(error).partition(' [')[0][:300]}. Try again, or delete it to resume from the one before."
        ) from error
    if restored is None:
        return None
    state, best_variables = restored
    state = state._replace(variables={**initial_state.variables, **state.variables})
    return Checkpoint(state, best_variables, Progress(**metadata["progress"]))


def _to_stored_arrays(state: TrainState, best_variables: Variables) -> dict[str, Any]:
    return {**state._replace(variables=omit_frozen(state.variables))._asdict(), "best_variables": best_variables}


def _read_arrays(directory: Path, state: TrainState, checksums: list[int]) -> tuple[TrainState, Variables] | None:
    arrays = _restore_tree(directory, _to_stored_arrays(state, omit_frozen(state.variables)), checksums)
    return arrays and (TrainState._make(arrays[name] for name in TrainState._fields), arrays["best_variables"])


class _Format1State(NamedTuple):
    step: Any
    variables: Variables
    moments: optax.OptState
    average: Variables | None


def _read_format_1_arrays(
    directory: Path, state: TrainState, checksums: list[int]
) -> tuple[TrainState, Variables] | None:
    """Migrates a checkpoint of mdjax 0.1 to the state of `config_trainer.create_optimizer`.

    It holds the same arrays in the same order, but without the nodes for hyperparameters and clipping.
    """
    opt_state: Any = state.opt_state
    inner_state, variables = opt_state.inner_state, omit_frozen(state.variables)
    if isinstance(inner_state, optax.MultiStepsState):
        stored_opt_state = inner_state._replace(inner_opt_state=inner_state.inner_opt_state[-1])
    else:
        stored_opt_state = inner_state[-1]
    template = _Format1State(state.step, variables, stored_opt_state, state.ema_variables), variables
    if (arrays := _restore_tree(directory, template, checksums)) is None:
        return None
    (step, variables, stored_opt_state, ema_variables), best_variables = arrays
    inner_state = jax.tree.unflatten(jax.tree.structure(inner_state), jax.tree.leaves(stored_opt_state))
    return TrainState(step, variables, opt_state._replace(inner_state=inner_state), ema_variables), best_variables


def _restore_tree(directory: Path, template: Any, checksums: list[int]) -> Any:
    """Returns host arrays with the structure and shapes of `template`, or None if they fail `checksums`."""
    import orbax.checkpoint as ocp

    def allocate_leaf(leaf: Any) -> np.ndarray:
        leaf = jax.random.key_data(leaf) if _is_key(leaf) else leaf
        return np.empty(leaf.shape, leaf.dtype)

    def wrap_key(leaf: Any, array: Any) -> Any:
        return jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf)) if _is_key(leaf) else array

    items = ocp.args.Composite(arrays=ocp.args.StandardRestore(jax.tree.map(allocate_leaf, template)))
    with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as reader:
        arrays = reader.restore(directory.absolute(), args=items)["arrays"]
    return jax.tree.map(wrap_key, template, arrays) if _compute_checksums(arrays) == checksums else None


def _indicates_corruption(error: BaseException | None) -> bool:
    """Returns whether `error` or a cause of it says that bytes were read and are invalid."""
    if error is None:
        return False
    is_invalid = isinstance(error, json.JSONDecodeError | UnicodeDecodeError)
    return is_invalid or bool(re.search("DATA_LOSS|OUT_OF_RANGE", str(error))) or _indicates_corruption(error.__cause__)


def _is_key(leaf: Any) -> bool:
    """Some optimizers, such as `optax.noisy_sgd`, keep a PRNG key in their state."""
    return jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _compute_checksums(arrays: Any) -> list[int]:
    return [zlib.crc32(np.ravel(array).view(np.uint8).data) for array in jax.tree.leaves(arrays)]
