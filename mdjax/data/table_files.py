"""Streams the cells of CSV and xlsx files, so that memory depends on the cells that are kept."""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from mdjax.errors import InputError

MAX_ROW_COUNT = 1_048_576  # As in Excel.
MAX_CSV_BYTES = 500_000_000
MAX_WORKBOOK_BYTES = 200_000_000  # Uncompressed.
MAX_LINE_LENGTH = 1_000_000
PREVIEW_ROW_COUNT = 100

_SEPARATORS = ",;\t|"
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u202a\u202c\u2060\ufeff")) | {ord("\n"): " "}
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_MERGED_RANGE = re.compile(rb"""<(?:\w+:)?mergeCell\s[^>]*?ref=["']([A-Z]+\d+:[A-Z]+\d+)""")

Grid = list[list[str]]


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm")


def read_previews(path: Path) -> dict[str, Grid]:
    """Returns the first rows of each sheet of a workbook, or of a text file as split at each possible separator."""
    if is_workbook(path):
        with _open_workbook(path) as workbook:
            return {
                sheet.title: [_trim_cells(row) for row in islice(_iterate_values(sheet), PREVIEW_ROW_COUNT)]
                for sheet in workbook.worksheets
            }
    with _open_text(path) as file:
        preview_text = file.read(MAX_LINE_LENGTH)
    if "\0" in preview_text[:1000]:  # UTF-16 or binary.
        require_utf8(path, preview_text)
    return {separator: _split_preview(preview_text, separator) for separator in _SEPARATORS}


def iterate_cells(
    path: Path, source: str, header_row_count: int, column_count: int
) -> Iterator[tuple[int, Sequence[object]]]:
    """Yields the row number and raw cells of each row after the first `header_row_count`.

    `source` is a key of `read_previews`: the sheet or the separator. `column_count` is the number of columns.
    """
    rows = (
        _iterate_sheet(path, source, header_row_count, column_count)
        if is_workbook(path)
        else _iterate_text(path, source)
    )
    for row_number, cells in rows:
        if row_number > MAX_ROW_COUNT:
            raise InputError(f"{path}: has more than {MAX_ROW_COUNT:,} rows. Keep only the rows of your images.")
        if row_number > header_row_count:
            yield row_number, cells


def clean_cell(cell: object) -> str:
    """Returns a cell as one line of text, without invisible characters."""
    text = "" if cell is None else str(cell)
    return (text if text.isascii() and "\n" not in text else text.translate(_INVISIBLE_CHARACTERS)).strip()


def require_utf8(path: Path, text: str) -> None:
    """Raises `InputError` if `text` holds bytes of `path` that could not be decoded."""
    if _UNDECODED.search(text):
        raise InputError(f'{path}: is not UTF-8 text. Save it as "CSV UTF-8" or as xlsx.')


def _trim_cells(values: Sequence[object]) -> list[str]:
    """Returns the cells of a sheet's row up to the last filled one."""
    cells = list(map(clean_cell, values))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _split_preview(preview_text: str, separator: str) -> Grid:
    grid: Grid = []
    try:
        for cells in islice(
            csv.reader(io.StringIO(preview_text), delimiter=separator, skipinitialspace=True), PREVIEW_ROW_COUNT
        ):
            grid.append(list(map(clean_cell, cells)))
    except csv.Error:  # `_iterate_text` reports it, if this is the right separator.
        pass
    return grid


@contextmanager
def _open_text(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        # Bytes that are not UTF-8 matter only in the cells that are read.
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}.") from error


def _iterate_text(path: Path, separator: str) -> Iterator[tuple[int, Sequence[object]]]:
    def iterate_lines(file: io.TextIOWrapper) -> Iterator[str]:
        while line := file.readline(MAX_LINE_LENGTH + 1):
            if len(line) > MAX_LINE_LENGTH:
                raise csv.Error(f"a line is longer than {MAX_LINE_LENGTH:,} characters")
            yield line

    row_number = 0
    with _open_text(path) as file:
        _require_size(path, path.stat().st_size, MAX_CSV_BYTES)
        # Strict, because an open quote would swallow the rows after it.
        reader = csv.reader(iterate_lines(file), delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for row_number, cells in enumerate(reader, start=1):
                yield row_number, cells
        except csv.Error as error:
            raise InputError(f"{path}, row {row_number + 1}: is not valid CSV ({error}). Check its quotes.") from error


@contextmanager
def _open_workbook(path: Path) -> Iterator[Any]:
    import openpyxl  # Slow to load, and few tables need it.

    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # About formatting that it cannot write back.
            _require_size(
                path,
                sum(member.file_size for member in ZipFile(file).infolist() if member.filename.endswith(".xml")),
                MAX_WORKBOOK_BYTES,
            )
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
                yield workbook
    except (InputError, MemoryError):
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror}.") from error
    except Exception as error:  # A corrupt workbook fails in zipfile, zlib, the XML parser or openpyxl.
        raise InputError(f"{path}: is not an xlsx workbook. Save it again, or as CSV.") from error


def _iterate_values(sheet: Any, column_count: int | None = None) -> Iterator[tuple[object, ...]]:
    sheet.reset_dimensions()  # They include cells that are only formatted, and some writers understate them.
    return sheet.iter_rows(max_col=column_count, values_only=True)


def _iterate_sheet(
    path: Path, sheet_name: str, header_row_count: int, column_count: int
) -> Iterator[tuple[int, Sequence[object]]]:
    """Yields the filled rows. A cell that is merged down, such as a patient id, belongs to each of its rows."""
    from openpyxl.utils import range_boundaries

    with _open_workbook(path) as workbook:
        with workbook[sheet_name]._get_source() as source:  # openpyxl's streaming mode does not expose merged cells.
            ranges = [range_boundaries(match.decode()) for match in _MERGED_RANGE.findall(source.read())]
        last_rows = {(top, left - 1): bottom for left, top, _, bottom in ranges if top > header_row_count}
        merged_cells: dict[int, tuple[int, object]] = {}
        for row_number, values in enumerate(_iterate_values(workbook[sheet_name], column_count), start=1):
            if values.count(None) == len(values) and row_number <= MAX_ROW_COUNT:
                continue
            cells = list(values)
            for index, value in enumerate(values) if last_rows else ():
                if last_row := last_rows.get((row_number, index)):
                    merged_cells[index] = last_row, value
                elif index in merged_cells and row_number <= merged_cells[index][0]:
                    cells[index] = merged_cells[index][1]
            yield row_number, cells


def _require_size(path: Path, byte_count: int, max_byte_count: int) -> None:
    if byte_count > max_byte_count:
        raise InputError(
            f"{path}: holds {byte_count / 1e6:,.0f} MB, and the limit is {max_byte_count / 1e6:,.0f} MB. "
            "Remove the rows and columns that are not needed."
        )
