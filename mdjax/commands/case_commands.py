"""The command that makes the case page for a row of a worklist, with the same model, mask and patient."""

import re
import shlex
from pathlib import Path

from mdjax.commands.inputs import ImageInput, ModelSource
from mdjax.model.serialization import STARTER_DIRECTORY, locate_model
from mdjax.model.trained_model import Model


def describe_model(source: ModelSource) -> str:
    if isinstance(source, Model):
        return "A model that was passed from Python"
    return "The starter model" if locate_model(source) == STARTER_DIRECTORY else str(Path(source or "").absolute())


def format_case_command(image: ImageInput, model: ModelSource, cases_directory: Path, **options: object) -> str:
    """Returns a POSIX shell command, or a Python call if any argument has no file. `options` that are None are omitted.

    Paths are absolute, so that it runs in any directory and none reads as an option. In a Python call, a value in
    memory appears as the variable `image`, `model`, `mask` or `patient`.
    """
    output = cases_directory / re.sub(r"[/\\\0]|^\.(?=\.?$)", "_", image.id)
    is_starter = not isinstance(model, Model) and locate_model(model) == STARTER_DIRECTORY
    arguments = {"image": image.content, "model": None if is_starter else model, **options, "output": output}
    arguments = {name: value for name, value in arguments.items() if value is not None}
    paths = {name: str(Path(value).absolute()) for name, value in arguments.items() if isinstance(value, str | Path)}
    if paths.keys() == arguments.keys():
        words = [word for name, path in paths.items() if name != "image" for word in (f"--{name}", path)]
        return shlex.join(["mdjax", "explain", paths["image"], *words])
    keywords = (
        f"{name}={paths[name]!r}" if name in paths else f"{name}={name.removesuffix('s')}" for name in arguments
    )
    return f"mdjax.explain_photo({', '.join(keywords)}{', model=None' if is_starter else ''})"
