"""A model directory: `model.json` and `weights.safetensors`. Loading one runs no code from it.

A packed model also has `pretrained.json`, with the checksum and commit of each file on the hub that holds its other
weights. From format 2, `model.json` has a checksum of its own fields, and one of `weights.safetensors`.

The Platt map in `model.json` overrides the one in the weights. The threshold and its calibration are thus in one
small file, which `calibrate` replaces atomically and a backup restores.
"""

import json
import logging
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field, FiniteFloat, ValidationError

from mdjax.config import Settings
from mdjax.errors import InputError
from mdjax.model.metadata import ModelMetadata, create_unguaranteed_threshold
from mdjax.model.packing import Pin, list_hub_sources
from mdjax.networks.tensors import read_variables, write_variables
from mdjax.networks.variables import Variables, hash_variables
from mdjax.system.checksums import add_checksum, compute_file_checksum, has_valid_checksum
from mdjax.system.files import read_versioned_json, write_directory_atomically, write_file_atomically, write_json
from mdjax.system.settings_diagnostics import describe_validation_error

logger = logging.getLogger(__name__)

FORMAT = 2
METADATA_FILE, PRETRAINED_FILE, WEIGHTS_FILE = "model.json", "pretrained.json", "weights.safetensors"
STARTER_DIRECTORY = Path(__file__).parents[1] / "starter"
_ADVICE = "Restore it from a copy."


class _Header(Settings):
    """The fields of `model.json` that are not in `ModelMetadata`."""

    promise: str = ""
    platt: tuple[Annotated[FiniteFloat, Field(gt=0)], FiniteFloat] | None = None
    pretrained: tuple[str, ...] | None = None
    """The sources that `pretrained.json` must pin."""
    weights_checksum: str | None = None
    checksum: str | None = None


def write_model_directory(
    directory: Path, metadata: ModelMetadata, arrays: Variables, pins: Mapping[str, Pin] | None = None
) -> None:
    """Writes a model to `directory`, in place of any that is there. With `pins`, it is a packed model."""
    with write_directory_atomically(directory, stale_names=[PRETRAINED_FILE]) as temporary_directory:
        if pins is not None:
            pin_fields = {source: pin.model_dump() for source, pin in pins.items()}
            write_json(temporary_directory / PRETRAINED_FILE, {"format": FORMAT} | pin_fields)
        write_variables(temporary_directory / WEIGHTS_FILE, _reuse_stored_platt(directory / WEIGHTS_FILE, arrays))
        fields = _serialize_metadata(temporary_directory, metadata, arrays["variables"]["platt"])
        write_json(temporary_directory / METADATA_FILE, fields)
        # A pattern, as the file may be corrupt or reformatted.
        if (path := directory / METADATA_FILE).is_file() and re.search(rb'"calibrated_on"\s*:\s*"', path.read_bytes()):
            _back_up_metadata(directory)  # A clinic's threshold would otherwise be lost.


def replace_metadata(directory: Path, metadata: ModelMetadata, platt: np.ndarray) -> None:
    """Replaces `model.json` in `directory`, and backs up the previous one."""
    fields = _serialize_metadata(directory, metadata, platt)
    _back_up_metadata(directory)
    write_json(directory / METADATA_FILE, fields)


def locate_model(source: str | Path | None) -> Path:
    """Returns `source` as a path. None is the starter model, and so is "starter" unless a model has that path."""
    if source is None or (str(source) == "starter" and not contains_model(Path(source))):
        return STARTER_DIRECTORY
    return Path(source)


def get_model_directory(directory: Path) -> Path:
    """Returns `directory`, or its `model` subdirectory if it is a run."""
    return directory / "model" if (directory / "model" / METADATA_FILE).is_file() else directory


def contains_model(directory: Path) -> bool:
    return (get_model_directory(directory) / METADATA_FILE).is_file()


def read_model_directory(directory: Path) -> tuple[ModelMetadata, Variables, dict[str, Pin]]:
    """Returns the metadata, the arrays and the pins. Raises `InputError`, with the file's name, if one is corrupt."""
    if not contains_model(directory):
        raise InputError(
            f"{directory}: is not a model directory, as it has no {METADATA_FILE}. `mdjax train` writes RUN/model."
        )
    directory = get_model_directory(directory)
    header, metadata = _read_metadata(directory / METADATA_FILE)
    if metadata.config.other_cancer_indices and not metadata.other_cancers:
        # Format 1 has no such threshold, and would clear a carcinoma that the model recognizes.
        metadata = metadata.model_copy(update={"other_cancers": create_unguaranteed_threshold()})
    pins = _read_pins(pins_path := directory / PRETRAINED_FILE)
    if unused := pins.keys() - list_hub_sources(metadata.config):
        raise InputError(f'{pins_path}: pins "{min(unused)}", which is not a hub repository in the config. {_ADVICE}')
    if unpinned := set(header.pretrained or ()) - pins.keys():
        raise InputError(f'{pins_path}: is missing, or lacks the pin of "{min(unpinned)}". {_ADVICE}')
    arrays = read_variables(weights_path := directory / WEIGHTS_FILE)
    if header.weights_checksum and header.weights_checksum != compute_file_checksum(weights_path):
        raise InputError(
            f"{weights_path}: is corrupt or from another model: it fails the checksum in {METADATA_FILE}. {_ADVICE}"
        )
    if header.platt and "variables" in arrays:
        arrays["variables"]["platt"] = np.array(header.platt, np.float32)
    return metadata, arrays, pins


def has_checksums(directory: Path) -> bool:
    return "checksum" in read_versioned_json(get_model_directory(directory) / METADATA_FILE, FORMAT)


def _read_metadata(path: Path) -> tuple[_Header, ModelMetadata]:
    fields = read_versioned_json(path, FORMAT)
    stored_fields = json.loads(path.read_bytes())
    is_format_1 = stored_fields["format"] == 1 and not {"checksum", "weights_checksum"} & fields.keys()
    try:
        header = _Header.model_validate({name: fields.pop(name) for name in _Header.model_fields if name in fields})
        metadata = ModelMetadata.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{path}: is corrupt: {describe_validation_error(error)}.") from error
    if not is_format_1 and not has_valid_checksum(stored_fields):
        raise InputError(
            f"{path}: fails its checksum, so it is corrupt or edited. {_ADVICE} `mdjax calibrate` sets a threshold."
        )
    return header, metadata


def _read_pins(path: Path) -> dict[str, Pin]:
    fields = read_versioned_json(path, FORMAT) if path.exists() else {}
    try:
        return {  # A pin in format 1 is only the checksum.
            source: Pin.model_validate({"sha256": pin} if isinstance(pin, str) else pin)
            for source, pin in fields.items()
        }
    except ValidationError as error:
        raise InputError(f"{path}: is corrupt: {describe_validation_error(error)}.") from error


def _serialize_metadata(directory: Path, metadata: ModelMetadata, platt: Any) -> dict[str, Any]:
    """Returns the fields of `model.json` for the weights and pins in `directory`."""
    header = {"format": FORMAT, "promise": metadata.promise, "platt": np.asarray(platt).tolist()}
    files = {
        "pretrained": sorted(_read_pins(directory / PRETRAINED_FILE)),
        "weights_checksum": compute_file_checksum(directory / WEIGHTS_FILE),
    }
    fields = metadata.model_dump(mode="json")
    try:  # `model_copy` skips validation, and an invalid file would replace a model with one that cannot be loaded.
        _Header.model_validate({"platt": header["platt"]})
        ModelMetadata.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"The model cannot be saved: {describe_validation_error(error)}.") from error
    return add_checksum(header | files | fields)


def _reuse_stored_platt(weights_path: Path, arrays: Variables) -> Variables:
    """Returns the arrays in `weights_path` if only their Platt map differs from `arrays`, and else `arrays`.

    The file's checksum then stays the same, so the backups of `model.json` remain valid.
    """
    with suppress(InputError, KeyError):  # The file is missing or corrupt.
        stored = read_variables(weights_path)
        candidate = {**arrays, "variables": {**arrays["variables"], "platt": stored["variables"]["platt"]}}
        if hash_variables(candidate) == hash_variables(stored):
            return stored
    return arrays


def _back_up_metadata(directory: Path) -> None:
    backup_path = next(path for index in count(1) if not (path := directory / f"model-{index}.json").exists())
    with write_file_atomically(backup_path) as temporary_path:
        shutil.copy2(directory / METADATA_FILE, temporary_path)
    logger.info(f"The previous threshold is saved in {backup_path}. To restore it, copy it over {METADATA_FILE}.")
