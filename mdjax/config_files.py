"""Reads a config from a TOML file, or from the package."""

import tomllib
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from mdjax.config import Config
from mdjax.errors import InputError
from mdjax.system.settings_diagnostics import describe_validation_error


def read_config(path: str | Path) -> Config:
    """Reads a TOML file, or a packaged config by name, such as "best". Raises `InputError` if it is invalid."""
    try:
        return Config.model_validate(read_config_tables(path))
    except ValidationError as error:
        raise InputError(f"{path}: {describe_validation_error(error)}.") from error


def read_config_tables(path_or_name: str | Path, subdirectory: str = "") -> dict[str, Any]:
    """Returns the unvalidated tables of a TOML file, or raises `InputError`.

    If no file has that path, it is the name of a packaged config, in `configs/subdirectory` or else in `configs`.
    """
    packaged_paths = (get_packaged_config_path(str(Path(parent, path_or_name))) for parent in (subdirectory, ""))
    path = next(filter(Path.is_file, [Path(path_or_name), *packaged_paths]), Path(path_or_name))
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: cannot read this config: {error.strerror}.") from error
    except ValueError as error:
        raise InputError(f"{path}: not a TOML file in UTF-8: {error}.") from error


def get_packaged_config_path(name: str) -> Path:
    """Returns the path of `configs/NAME.toml`, which is inside the package in a wheel and beside it in a clone."""
    package = Path(__file__).parent
    directory = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return directory / f"{name}.toml"
