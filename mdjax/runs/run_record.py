"""`run.json`: the config and data hashes that a run was started with, and the store key of each network."""

import json
import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from mdjax import __version__
from mdjax.config import Settings
from mdjax.errors import InputError
from mdjax.system.files import read_versioned_json, write_json
from mdjax.system.settings_diagnostics import describe_validation_error, diff_settings

FORMAT = 1
RECORD_FILE, EXAMPLES_FILE = "run.json", "examples.json"
MAX_LISTED_DIFFERENCES = 5


class RunRecord(Settings):
    recipe: dict[str, Any] = Field(default_factory=dict)
    versions: dict[str, str] = Field(default_factory=dict)
    extensions: dict[str, str] = Field(default_factory=dict)
    """From `get_extension_keys`."""
    stages: dict[str, str] = Field(default_factory=dict)
    """From the identity key of each stage that has started to its key in the store."""
    predates_checksums: bool = True
    """Whether mdjax 0.1 started the run. It kept no checksums, output manifest or `stages`, and wrote no such key."""


def read_record(directory: Path) -> RunRecord:
    """Returns the record in `directory`, or an empty record if it has none."""
    path = directory / RECORD_FILE
    try:
        return RunRecord.model_validate(
            read_versioned_json(path, FORMAT) if path.exists() else {"predates_checksums": False}
        )
    except ValidationError as error:
        raise InputError(f"{path}: is corrupt: {describe_validation_error(error)}.") from error


def update_record(directory: Path, **changes: Any) -> None:
    write_json(directory / RECORD_FILE, {"format": FORMAT, **read_record(directory).model_dump(), **changes})


def record_recipe(directory: Path, store: Path, recipe: dict[str, Any], examples: dict[str, Any]) -> None:
    """Records `recipe` for a new run. Raises `InputError`, with the differences, if the run has another.

    `recipe` is the key in `run.json` for the config and the hashes of the data and the source models.
    """
    examples_path = directory / EXAMPLES_FILE
    if not (directory / RECORD_FILE).exists():
        versions = {name: version(name) for name in ("jax", "jaxlib", "flax", "optax", "numpy", "pillow")}
        versions |= {"mdjax": __version__, "python": platform.python_version()}
        update_record(directory, recipe=recipe, versions=versions)
    elif changes := _list_differences(read_record(directory).recipe, recipe):
        with suppress(FileNotFoundError, ValueError, TypeError):  # This file only improves the message.
            changes = _list_differences(json.loads(examples_path.read_bytes()), examples) + changes
        omitted_count = len(changes) - MAX_LISTED_DIFFERENCES
        description = "; ".join(changes[:MAX_LISTED_DIFFERENCES])
        description += f" ({omitted_count} more differ)" if omitted_count > 0 else ""
        raise InputError(
            f"{directory}: was started with {description}. "
            f"Pass a new directory as --output. --store {store} reuses the stages that do not change."
        )
    if examples and not examples_path.exists():
        write_json(examples_path, examples)


def _list_differences(recorded: dict[str, Any], current: dict[str, Any]) -> list[str]:
    return [
        f"{name} = {'nothing' if old is None else old}, not {'nothing' if new is None else new}"
        for name, (old, new) in diff_settings(recorded, current).items()
    ]
