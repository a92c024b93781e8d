"""A run's directory, which keeps its finished networks and its model across restarts of training."""

import errno
import json
import logging
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from filelock import FileLock, Timeout
from jaxtyping import PRNGKeyArray

from mdjax.data.keys import compute_content_key, compute_identity_key
from mdjax.data.store import Store
from mdjax.errors import InputError
from mdjax.model.pipeline import SEGMENTER_KEYS
from mdjax.model.serialization import contains_model, read_model_directory
from mdjax.model.trained_model import Model, load
from mdjax.networks.tensors import read_variables, write_variables
from mdjax.networks.variables import Variables, flatten_variables, hash_variables
from mdjax.runs.run_record import RECORD_FILE, read_record, record_recipe, update_record
from mdjax.system import hosts
from mdjax.system.checksums import CHECKSUMS_FILE, write_checksums
from mdjax.system.devices import get_training_dtype
from mdjax.system.files import (
    TEMPORARY_PREFIX,
    check_local_path,
    check_writable,
    write_directory_atomically,
    write_json,
)
from mdjax.system.outputs import (
    RESULT_FILES,
    check_output_directory,
    is_replaceable,
    list_recorded_names,
    write_outputs,
)
from mdjax.training.config_trainer import StageDirectories
from mdjax.training.loop import FitResult
from mdjax.training.tensorboard import write_curves

logger = logging.getLogger(__name__)

HISTORY_FILE, WEIGHTS_FILE = "history.json", "weights.safetensors"
BACKUP_DIRECTORY = "results-0.1"


@dataclass(frozen=True)
class Run:
    directory: Path
    store: Store
    seed: int

    def key(self, stage: str) -> PRNGKeyArray:
        """Returns the PRNG key of `stage`. It derives from the name, so that adding a stage changes no other key."""
        return jax.random.fold_in(jax.random.key(self.seed), zlib.crc32(stage.encode()))

    def load_or_train_stage(
        self, stage: str, depends_on: Any, fit: Callable[[StageDirectories], FitResult]
    ) -> Variables:
        """Returns the variables of `stage` from the store. If they are missing, `fit` trains them first."""
        key = self._choose_store_key(stage, [stage, self.seed, depends_on])
        entry, stage_directories = self.store.directory / key, self._get_stage_directories(stage, key)
        with self.store.lock_entry(key) as is_missing:
            if is_missing:
                logger.info(f"Training {stage}.")
                variables, history = fit(stage_directories)
                if hosts.is_primary_host():
                    with write_directory_atomically(entry) as temporary_directory:
                        write_json(temporary_directory / HISTORY_FILE, history)
                        write_variables(temporary_directory / WEIGHTS_FILE, variables)
                        write_checksums(temporary_directory, temporary_directory.iterdir())
        variables = read_variables(entry / WEIGHTS_FILE)
        if hosts.is_primary_host():
            shutil.rmtree(stage_directories.checkpoints, ignore_errors=True)
            history, name = json.loads((entry / HISTORY_FILE).read_bytes()), f"history/{stage}.json"
            if history and is_replaceable(self.directory, name, "train"):
                with write_outputs(self.directory, "train") as directory:
                    write_json(directory / name, history)
            write_curves(stage_directories.tensorboard, history)
        return variables

    def save_model(self, model: Model) -> Model:
        """Saves `model`, unless the run is finished and unchanged. Returns the model that is on disk."""
        if contains_model(model_directory := self.directory / "model") and self._is_unchanged(model):
            logger.info(f"The run was already finished, so {model_directory} is unchanged.")
            return load(model_directory, model.extensions)
        with write_outputs(self.directory, "train") as directory:
            model.save(directory / "model")
        return model

    @contextmanager
    def write_results(self) -> Iterator[Path]:
        """Yields a temporary directory for `RESULT_FILES`, which move into the run if the block succeeds."""
        with write_outputs(self.directory, "train") as directory:
            yield directory
            if names := _list_unrecorded_results(self.directory):
                (backup_directory := self.directory / BACKUP_DIRECTORY).mkdir(exist_ok=True)
                for name in names:
                    (self.directory / name).rename(backup_directory / name)
                logger.info(f"The results that mdjax 0.1 wrote are now in {backup_directory}.")

    def _is_unchanged(self, model: Model) -> bool:
        """Returns whether `model` is the saved model. The config and data are fixed, so only an extension can differ.

        Raises `InputError` if a lost store entry was retrained to other weights, as the results would then mix the
        new networks' outputs with the saved committee and threshold.
        """
        card, arrays, _ = read_model_directory(self.directory / "model")
        saved_networks, networks = _select_networks(arrays["variables"]), _select_networks(model.variables)
        if dict(card.extensions) != dict(model.card.extensions):
            # An extension's key can also change with JAX, but then the weights do not.
            return hash_variables(saved_networks) == hash_variables(networks)
        if not _are_close(saved_networks, networks):
            raise InputError(
                f"The networks in {self.directory / 'model'} differ from those in {self.store.directory}, "
                "which were trained "
                "again, so no results are written. Score the saved model with `mdjax evaluate`, or move it out of the "
                "run and rerun to save the new one."
            )
        return True

    def _get_stage_directories(self, stage: str, key: str) -> StageDirectories:
        return StageDirectories(
            self.directory / "checkpoints" / f"{stage}-{key}", self.directory / "tensorboard" / stage
        )

    def _choose_store_key(self, stage: str, depends_on: Any) -> str:
        """Returns the key under which this run began the stage, so that an upgrade or a new device loses no work."""
        identity_key = compute_identity_key(depends_on)
        key = compute_content_key([depends_on, np.dtype(get_training_dtype()).name])
        record = read_record(self.directory)
        recorded_key = record.stages.get(identity_key, identity_key if record.predates_checksums else key)
        entry = self.store.directory / recorded_key
        checkpoint_directory = self._get_stage_directories(stage, recorded_key).checkpoints
        if recorded_key != key and (entry.exists() or checkpoint_directory.exists()):
            logger.info(f"Reusing {stage}, which this run trained with another version of the code or other devices.")
            key = recorded_key
        hosts.synchronize_hosts()
        if hosts.is_primary_host():
            if key == identity_key:
                _add_missing_checksums(entry)
            if record.stages.get(identity_key) != key:
                update_record(self.directory, stages=record.stages | {identity_key: key})
        hosts.synchronize_hosts()
        return key


def check_run_directory(directory: Path, store: Path | None, *, input_paths: Iterable[object] = ()) -> None:
    """Raises `InputError` unless `train` may write there. Call it before reading the data."""
    if not hosts.is_primary_host():
        return
    _check_is_run_directory(directory)
    names = set(RESULT_FILES) - set(_list_unrecorded_results(directory))
    check_output_directory(directory, "train", sorted(names), input_paths=input_paths)
    if store is not None:
        check_local_path(store)
        check_writable(store / "store.json")


@contextmanager
def open_run(
    directory: Path,
    store: Path | None,
    seed: int,
    recipe: dict[str, Any],
    examples: dict[str, Any] | None = None,
    *,
    extension_keys: Mapping[str, str] | None = None,
) -> Iterator[Run]:
    """Starts or resumes a run. Raises `InputError` if it was started with another `recipe`: config or data hashes.

    `examples` describes each image behind those hashes, so that the error can name the images that changed.
    """
    with ExitStack() as exit_stack:
        if hosts.is_primary_host():
            exit_stack.enter_context(_lock_run_directory(directory))
            record_recipe(directory, store or directory / "store", recipe, examples or {})
            _record_extensions(directory, dict(extension_keys or {}))
            for stale_directory in list(directory.rglob(f"{TEMPORARY_PREFIX}*")):  # From a process that was killed.
                shutil.rmtree(stale_directory, ignore_errors=True)
        hosts.synchronize_hosts()
        try:
            yield Run(directory, Store(store or directory / "store"), seed)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            directories = " or ".join(map(str, filter(None, (directory, store))))
            raise InputError(
                f"There is no room left in {directories}. Finished work is kept: free disk space, then rerun."
            ) from error
        hosts.synchronize_hosts()


def _check_is_run_directory(directory: Path) -> None:
    if directory.is_file() or (not (directory / RECORD_FILE).exists() and any(directory.glob("[!.]*"))):
        raise InputError(
            f"Output directory {directory} is not a run: it is not empty and has no {RECORD_FILE}. "
            "Pass a new or empty directory as --output."
        )


def _lock_run_directory(directory: Path) -> AbstractContextManager:
    _check_is_run_directory(directory)
    try:
        return FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"{directory}: another process is training in this directory.") from None


def _record_extensions(directory: Path, extension_keys: dict[str, str]) -> None:
    """Records `extension_keys`. If they changed, clears the stage keys and checks that the model is replaceable."""
    if (record := read_record(directory)).extensions != extension_keys:
        if contains_model(directory) and not record.predates_checksums:
            check_output_directory(directory, "train", ["model/"])
        update_record(directory, extensions=extension_keys, stages={})


def _list_unrecorded_results(directory: Path) -> list[str]:
    """Returns the results that mdjax 0.1 wrote in a run. They have no manifest, so they may have been edited."""
    if not read_record(directory).predates_checksums:
        return []
    recorded_names = list_recorded_names(directory)
    return [name for name in RESULT_FILES if (directory / name).is_file() and name not in recorded_names]


def _add_missing_checksums(entry: Path) -> None:
    """Migrates a network that mdjax 0.1 stored. One that cannot be parsed gets none, and so counts as corrupt."""
    if not (entry / CHECKSUMS_FILE).exists():
        with suppress(FileNotFoundError, ValueError):
            json.loads((entry / HISTORY_FILE).read_bytes())
            read_variables(entry / WEIGHTS_FILE)
            write_checksums(entry, [entry / HISTORY_FILE, entry / WEIGHTS_FILE])


def _select_networks(variables: Variables) -> Variables:
    return {name: variables[name] for name in (*SEGMENTER_KEYS, "classifiers") if name in variables}


def _are_close(first: Variables, second: Variables) -> bool:
    """Returns whether the variables are equal up to rounding, in which devices may differ."""
    first, second = flatten_variables(first), flatten_variables(second)
    return first.keys() == second.keys() and all(np.allclose(first[name], second[name], atol=1e-6) for name in first)
