"""Result tables with the paper's values beside mdjax's, written as CSV and Markdown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from mdjax.system.files import write_csv

Value = float | tuple[float, float]
"""A metric's value, or (mean, standard deviation)."""

COLUMN_TITLES = {
    "auc": "AUC",
    "auc_gain": "AUC gain",
    "iou": "IoU",
    "thresholded_jaccard": "Thresholded Jaccard",
    "false_positive_rate_at_10_percent_misses": "False positives at 10% misses",
    "false_positive_rate_at_10_percent_misses_by_run": "The same, run by run",
}


class Row(NamedTuple):
    labels: Mapping[str, str | int]
    metrics: Mapping[str, Value]
    paper: Mapping[str, Value]


class Table(NamedTuple):
    name: str
    title: str
    caption: str
    rows: Sequence[Row]

    def get_columns(self) -> list[tuple[str, bool, list[Value | None]]]:
        """Returns (name, is_paper, values) for each metric, followed by the paper's column if it has any value."""
        names = dict.fromkeys(name for row in self.rows for name in (*row.metrics, *row.paper))
        columns = [
            (name, is_paper, [(row.paper if is_paper else row.metrics).get(name) for row in self.rows])
            for name in names
            for is_paper in (False, True)
        ]
        return [column for column in columns if not column[1] or any(value is not None for value in column[2])]

    def to_dataframe(self) -> pd.DataFrame:
        """Returns the columns NAME, NAME_sd, paper_NAME and paper_NAME_sd, omitting empty ones."""
        frame = pd.DataFrame([dict(row.labels) for row in self.rows])
        for name, is_paper, values in self.get_columns():
            column_name = f"paper_{name}" if is_paper else name
            frame[column_name] = pd.Series(
                [value[0] if isinstance(value, tuple) else value for value in values], dtype=float
            )
            if any(isinstance(value, tuple) for value in values):
                frame[f"{column_name}_sd"] = [value[1] if isinstance(value, tuple) else None for value in values]
        return frame

    def to_markdown(self) -> str:
        labels = [(_get_column_title(name), [row.labels[name] for row in self.rows]) for name in self.rows[0].labels]
        metric_columns = [
            (
                "Paper" if is_paper else _get_column_title(name),
                [_format_value(value, 1 if name == "minutes" else 4) for value in values],
            )
            for name, is_paper, values in self.get_columns()
        ]
        return _format_markdown_table(labels + metric_columns)


class ResultFigure(NamedTuple):
    name: str
    title: str
    caption: str
    png: bytes
    data: pd.DataFrame


class Findings(NamedTuple):
    tables: Sequence[Table]
    figures: Sequence[ResultFigure] = ()
    notes: Sequence[str] = ()
    """How the experiment differs from the paper."""


def write_findings(
    directory: Path, title: str, warnings: Sequence[str], findings: Findings, settings: pd.DataFrame
) -> None:
    """Writes `results.md`, the CSV files and the PNG files. `settings` lists the differences from the paper."""
    blocks = [f"# {title}", *(f"**{_escape_markdown(warning)}**" for warning in warnings)]
    for table in findings.tables:
        write_csv(directory / f"{table.name}.csv", table.to_dataframe())
        blocks += [f"## {table.title}", table.to_markdown(), table.caption]
    for figure in findings.figures:
        write_csv(directory / f"{figure.name}.csv", figure.data)
        (directory / f"{figure.name}.png").write_bytes(figure.png)
        blocks += [f"## {figure.title}", f"![{figure.title}]({figure.name}.png)", figure.caption]
    blocks += ["## Differences from the paper", "\n".join(f"- {_escape_markdown(note)}" for note in findings.notes)]
    if len(settings):
        blocks.append(
            _format_markdown_table([(_get_column_title(str(name)), values) for name, values in settings.items()])
        )
    (directory / "results.md").write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def _get_column_title(name: str) -> str:
    return COLUMN_TITLES.get(name, name if "/" in name else name.replace("_", " ").capitalize())


def _format_value(value: Value | None, digits: int) -> str:
    numbers = () if value is None else value if isinstance(value, tuple) else (value,)
    return " ± ".join(f"{number:.{digits}f}" for number in numbers)


def _format_markdown_table(columns: Sequence[tuple[str, Iterable[Any]]]) -> str:
    cells = [
        [_escape_markdown(title), "---", *(_escape_markdown(str(value)) for value in values)]
        for title, values in columns
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*cells, strict=True))


def _escape_markdown(text: str) -> str:
    """Escapes Markdown syntax. An underscore inside a word needs no escape."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
