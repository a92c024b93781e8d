"""The baseline of a paired comparison: a second model, or its predictions."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from mdjax.data.labels import parse_flag
from mdjax.data.layouts import has_predictions
from mdjax.data.tables import Table, normalize_column_name, read_table
from mdjax.errors import InputError
from mdjax.model.serialization import contains_model, locate_model
from mdjax.model.trained_model import Model, load
from mdjax.system.files import FORMULA_PATTERN

_DECISIONS = ("refer", "melanoma_unlikely", "cannot_assess")


def open_baseline(baseline: Model | str | Path, output_directory: Path | None) -> Model | pd.DataFrame:
    """Returns the model at `baseline`, or else the predictions in that file or in its `predictions.csv`."""
    if isinstance(baseline, Model):
        return baseline
    if contains_model(path := locate_model(baseline)):
        return load(path)
    if path.is_dir():
        path /= "predictions.csv"
    if not path.is_file():
        raise InputError(f"{baseline}: is neither a model directory nor a predictions.csv.")
    if output_directory and path.resolve() == (output_directory / "predictions.csv").resolve():
        raise InputError(f"{path}: would be overwritten by the new predictions. Pass another output directory.")
    return read_predictions(path)


def read_predictions(path: Path) -> pd.DataFrame:
    """Returns the columns of a `predictions.csv` that a comparison uses. A spreadsheet may have saved the file."""
    table = read_table(path)
    if not has_predictions(table) and "iou" not in table.column_names:
        raise InputError(f'{path}: holds no predictions, as it has no column "melanoma_probability" or "iou".')
    columns = {
        name: _parse_column(table, name) for name in _PARSERS if normalize_column_name(name) in table.column_names
    }
    return pd.DataFrame(columns)


def _parse_column(table: Table, name: str) -> list[object]:
    values = []
    for row_number, row in table.rows.items():
        if (value := _PARSERS[name](cell := row[normalize_column_name(name)])) is None:
            raise InputError(f'{table.format_location(row_number)}: "{cell}" is not a valid value for {name}.')
        values.append(value)
    return values


def _parse_fraction(cell: str) -> float | None:
    try:
        value = float(cell.replace(",", ".")) if cell else np.nan
    except ValueError:
        return None
    return None if value < 0 or value > 1 else value


_PARSERS: dict[str, Callable[[str], object]] = {
    "image": lambda cell: re.sub(f"^'(?={FORMULA_PATTERN})", "", cell),  # `write_csv` escapes formulas.
    "melanoma_probability": _parse_fraction,
    "decision": lambda cell: cell if cell in _DECISIONS else None,
    "flags": str,
    "melanoma": parse_flag,
    "iou": _parse_fraction,
    "split": str,
}
