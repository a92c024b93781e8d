"""Lets a command take a DataFrame as `data` and no output directory, through temporary files."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from PIL import Image

from mdjax.commands.inputs import ImageInput, require_file_name_ids, resolve_image, validate_mask
from mdjax.data.tables import assign_roles, normalize_column_name
from mdjax.errors import InputError
from mdjax.system import hosts
from mdjax.system.files import TEMPORARY_PREFIX

type Data = str | Path | pd.DataFrame | Iterable[str | Path | pd.DataFrame]

_TABLE_DIRECTORY_PREFIX = "mdjax-table-"


def accept_data_frames[**Parameters, Result](command: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Replaces each DataFrame in the argument `data` by a CSV's path, so that one reader validates both.

    A cell of the image or the mask column is a path, relative to the working directory, or an array. The id of an
    array is its row's index label.
    """

    @wraps(command)
    def run_command(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        bound = inspect.signature(command).bind(*args, **kwargs)
        data, columns = bound.arguments["data"], bound.arguments.get("columns") or {}
        with ExitStack() as stack:

            def stage(source: Any, name: str = "DataFrame") -> Any:
                if isinstance(source, pd.DataFrame):
                    return stack.enter_context(stage_table(source, columns, name))
                if not isinstance(source, str | os.PathLike):
                    raise InputError(
                        f"data must be a path, a DataFrame or a list of them; got {type(source).__name__}. "
                        'For arrays, pass pd.DataFrame({"image": list(images), "label": labels}).'
                    )
                return source

            if isinstance(data, Iterable) and not isinstance(data, str | pd.DataFrame | Mapping):
                bound.arguments["data"] = [stage(source, f"DataFrame_{index}") for index, source in enumerate(data)]
            else:
                bound.arguments["data"] = stage(data)
            return command(*bound.args, **bound.kwargs)

    return run_command


def describe_data(paths: Sequence[Path]) -> str:
    """Returns the names of data sets for a report, without the temporary directory of a DataFrame or the demo."""
    return ", ".join(path.stem if is_temporary(path) else str(path) for path in paths)


def is_temporary(path: Path) -> bool:
    return any(part.startswith((_TABLE_DIRECTORY_PREFIX, TEMPORARY_PREFIX)) for part in path.parts)


def clear_array_paths(table: pd.DataFrame) -> pd.DataFrame:
    """Returns `table` with the `path` "" for each array, as in `predict`. Its file is deleted when the command ends."""
    return table.assign(
        path=table["path"].mask(table["path"].str.contains(os.sep + _TABLE_DIRECTORY_PREFIX, regex=False), "")
    )


@contextmanager
def provide_output_directory(output: str | Path | None) -> Iterator[Path]:
    """Yields `output`, or for None a temporary directory, for a command that needs a store and checkpoints."""
    if output is not None:
        yield Path(output)
        return
    if hosts.is_multihost():
        raise InputError("output must be a directory that all hosts share; got None.")
    with TemporaryDirectory(prefix="mdjax-") as directory:
        yield Path(directory)


@contextmanager
def stage_table(table: pd.DataFrame, columns: Mapping[str, str] | None, name: str = "DataFrame") -> Iterator[Path]:
    """Yields the path of `table` as a CSV, which is deleted with its arrays' files when the block ends."""
    if len(repeated_names := table.columns[table.columns.duplicated()]):
        raise InputError(f'data has two columns named "{repeated_names[0]}". Rename or remove one.')
    table, file_name = _copy_index_levels(table, columns or {}), f"{name}.csv"
    names = {normalize_column_name(str(name)): name for name in table}
    roles = assign_roles(list(names), columns or {})
    if "image" not in roles:
        raise InputError(
            f'data needs a column "image" of paths or arrays; got the columns {list(table)}. '
            'To use another, pass columns={"image": NAME}.'
        )
    with TemporaryDirectory(prefix=_TABLE_DIRECTORY_PREFIX) as directory:
        for role in roles.keys() & {"image", "mask"}:
            column = names[roles[role][0]]
            table[column] = _store_cells(table[column], role, Path(directory))
        table.to_csv(Path(directory, file_name), index=False)
        try:
            yield Path(directory, file_name)
        except InputError as error:
            raise InputError(str(error).replace(f"{directory}{os.sep}", "")) from error.__cause__


def _copy_index_levels(table: pd.DataFrame, columns: Mapping[str, str]) -> pd.DataFrame:
    """Returns a copy with a column for each named index level. Without a lesion id there, lesions would leak."""
    table = table.copy()
    for level in filter(None, table.index.names):
        key, keys = normalize_column_name(str(level)), [normalize_column_name(str(name)) for name in table]
        if key not in keys and "image" not in assign_roles([key], columns):  # Image ids would replace the paths.
            table[level] = table.index.get_level_values(level)
    return table


def _store_cells(cells: pd.Series, role: str, directory: Path) -> list[str]:
    """Returns an absolute path for each cell, or "" for a blank one. Arrays are written as PNG files."""
    paths, array_inputs = [], []
    for label, cell in cells.items():
        if pd.api.types.is_scalar(cell) and (pd.isna(cell) or cell == ""):
            paths.append("")
        elif isinstance(cell, str | os.PathLike):
            if not Path(cell).is_file():
                raise InputError(f'data, index {label}: the {role} "{cell}" is not a file. Give its path or an array.')
            paths.append(str(Path(cell).absolute()))
        else:
            array_inputs.append(ImageInput(str(label), cell))
            require_file_name_ids(array_inputs[-1:])
            pixels = validate_mask(cell) if role == "mask" else resolve_image(cell, str(label)).read()
            (path := directory / f"{role}s" / f"{label}.png").parent.mkdir(exist_ok=True)
            Image.fromarray(pixels).save(path, compress_level=1)
            paths.append(str(path))
    require_file_name_ids(array_inputs)
    return paths
