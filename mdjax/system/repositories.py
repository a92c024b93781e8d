"""Finds the files of a model repository: one on the Hugging Face hub, or a local directory with the same files."""

import os
import re
from pathlib import Path

from mdjax.errors import InputError

HUB_WEIGHTS_FILE = "model.safetensors"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


def is_repository(backbone: str) -> bool:
    """Returns whether the name `backbone` is "OWNER/NAME[@COMMIT]" or a path. No built-in name has a slash."""
    return "/" in backbone or os.sep in backbone


def get_repository_weights(repository: str) -> str:
    """Returns the `weights` setting that loads those of `repository`.

    A local directory gives its file's path, so the setting never names the hub, even after the directory is deleted.

    >>> get_repository_weights("timm/resnet18.a1_in1k"), get_repository_weights("./tuned")
    ('timm/resnet18.a1_in1k', 'tuned/model.safetensors')
    """
    return str(Path(repository, HUB_WEIGHTS_FILE)) if _is_local(repository) else repository


def locate_repository_file(repository: str, file_name: str) -> Path:
    """Returns the path of a repository's file. A local one may not exist."""
    if _is_local(repository):
        return Path(repository, file_name).expanduser()
    return download_hub_file(repository, file_name, alternative=f"set backbone to a directory with {file_name}")


def download_hub_file(source: str, file_name: str, *, alternative: str) -> Path:
    """Returns the path of a file of `source`, "OWNER/NAME[@COMMIT]". It is downloaded once, and never updated.

    `alternative` ends the message of the `InputError` that a failed download raises.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, _, revision = source.partition("@")
    try:
        cached = try_to_load_from_cache(repository, file_name, revision=revision or None)
        return Path(
            cached if isinstance(cached, str) else hf_hub_download(repository, file_name, revision=revision or None)
        )
    except Exception as error:  # The hub's errors share no base class.
        raise InputError(
            f'Cannot fetch "{source}" from the Hugging Face hub ({type(error).__name__}). '
            f"Check the name and the connection, or {alternative}."
        ) from error


def _is_local(repository: str) -> bool:
    return not _HUB_NAME.fullmatch(repository) or Path(repository).is_dir()
