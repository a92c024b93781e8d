"""Reads any column of a data set's tables, to report metrics or to form folds by its values."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

import pandas as pd

from mdjax.config import TRAITS
from mdjax.data.datasets import describe_paths
from mdjax.data.details import ID_ROLES, clean_value, normalize_id
from mdjax.data.examples import resolve_data_path
from mdjax.data.file_discovery import get_name_key
from mdjax.data.layouts import find_available_columns, find_layout, find_root, list_raw_column_names
from mdjax.data.problems import format_truncated_list
from mdjax.data.supplements import create_row_matcher
from mdjax.data.table_files import require_utf8
from mdjax.data.tables import Table, normalize_column_name
from mdjax.errors import InputError

# mdjax parses these from columns of other names too, or from class directories and the names of several data sets.
_PARSED_COLUMNS = {normalize_column_name(name): name for name in (*TRAITS, "diagnosis")}
# Narrower than for ids: "none" and "-1" are values in a column such as "treatment".
_BLANK = re.compile(r"(?i)n/?a|#n/a|#(?:div/0|ref|value|num|null)!|#name\?|nan|null|unknown|[-?.]*")


def require_columns(paths: Sequence[Path], columns: Mapping[str, str] | None, names: Sequence[str]) -> None:
    """Raises `InputError` if no table of `paths` has one of `names`. It reads only headers, so a typo fails at once."""
    if not (table_columns := [name for name in names if normalize_column_name(name) not in _PARSED_COLUMNS]):
        return
    raw_names = [name for path in paths for name in list_raw_column_names(resolve_data_path(path), columns or {})]
    available = {normalize_column_name(name): name for name in raw_names if normalize_column_name(name)}
    for name in table_columns:
        if (key := normalize_column_name(name)) not in available:
            matches = get_close_matches(key, [*available, *_PARSED_COLUMNS], 1)
            hint = f' Did you mean "{(_PARSED_COLUMNS | available)[matches[0]]}"?' if matches else ""
            listing = format_truncated_list(available.values(), 20) or "none"
            raise InputError(f'{describe_paths(paths)}: has no column "{name}" to group by.{hint} Columns: {listing}.')


def read_group_columns(
    examples: pd.DataFrame, columns: Mapping[str, str] | None, names: Sequence[str], *, allow_empty: bool = False
) -> pd.DataFrame:
    """Returns a text column for each of `names`, with the index of `examples`, which is from `read_datasets`.

    An unknown value is "". Spellings that differ only in case or in leading zeros become the most frequent one.
    Raises `InputError` for a column without any value, unless `allow_empty`.
    """
    values = pd.DataFrame("", examples.index, list(names), dtype=str)
    for dataset, rows in examples.groupby("dataset") if names else ():
        path, image_keys = resolve_data_path(str(dataset)), set(rows["path"].map(get_name_key))
        layout = find_layout(path, find_available_columns(path, columns or {}), image_keys, [])
        tables = [*layout.label_tables, *layout.supplements]
        for name in names:
            values.loc[rows.index, name] = _read_column(rows, tables, find_root(path), normalize_column_name(name))
    for name in names:
        values[name] = _merge_spellings(values[name].mask(values[name].str.fullmatch(_BLANK), ""))
        if not allow_empty and (values[name] == "").all():
            raise InputError(
                f'{describe_paths(examples["dataset"].unique())}: no image has a value of "{name}" to group by. '
                "Fill in that column of the label table."
            )
    return values


def _read_column(examples: pd.DataFrame, tables: Sequence[Table], root: Path, key: str) -> pd.Series:
    """Returns the cells of the column `key`. If it holds a trait, the parsed value is used: "M" is "male"."""
    keyed_tables = [(table, name) for table in tables if (name := _find_column(table, key))]
    # The parsed source is not used, as it is the data set's name where the cell is blank.
    traits = [
        trait
        for table, name in keyed_tables
        for trait in TRAITS
        if trait != "source" and table.roles.get(trait, [])[:1] == [name]
    ]
    if traits or (not keyed_tables and key in _PARSED_COLUMNS):
        parsed = examples[traits[0] if traits else _PARSED_COLUMNS[key]]
        return parsed.map("{:g}".format).mask(parsed.isna(), "") if parsed.name == "age" else parsed
    ids_by_image = {
        Path(row["path"]): {role: row[role] for role in ID_ROLES if row[role]}
        for row in examples[["path", *ID_ROLES]].to_dict("records")
    }
    values: dict[Path, str] = {}
    for table, name in reversed(keyed_tables):  # The label table takes precedence.
        values |= _join_cells(table, name, ids_by_image, root)
    return examples["path"].map(lambda path: values.get(Path(path), ""))


def _find_column(table: Table, key: str) -> str | None:
    """Returns `key` if `table` has it. "source" also names the column in that role, such as "hospital"."""
    if key in table.column_names:
        return key
    return next(iter(table.roles.get("source", [])), None) if key == "source" else None


def _join_cells(table: Table, key: str, ids_by_image: Mapping[Path, dict[str, str]], root: Path) -> dict[Path, str]:
    """Returns each image's cell. Rows that differ, as for a patient's visits, leave it unknown."""
    if table.column_names.count(key) > 1:
        raise InputError(f'{table.path}: has two columns named "{table.get_raw_name(key)}". Rename or remove one.')
    match_row = create_row_matcher(table, ids_by_image, root)
    cells: dict[Path, dict[str, str]] = defaultdict(dict)
    for _, row in table.iterate_rows([key]):
        require_utf8(table.path, row[key])
        cell = clean_value(row[key]) if key in table.roles.get("source", []) else row[key]
        for image in match_row(row) if cell else ():
            cells[image][normalize_group_value(cell)] = cell
    return {image: next(iter(spellings.values())) for image, spellings in cells.items() if len(spellings) == 1}


def normalize_group_value(value: str) -> str:
    """Returns the text that all spellings of `value` share."""
    return normalize_id(" ".join(value.split()))


def _merge_spellings(values: pd.Series) -> pd.Series:
    """With "North" and "north" as two clinics, a fold would train on the clinic that it scores."""
    values = values.str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)  # A column with blanks is often saved as floats.
    return values.groupby(values.map(normalize_group_value)).transform(lambda spellings: spellings.mode().iloc[0])
