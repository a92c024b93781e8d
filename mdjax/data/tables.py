"""Finds the header of a table and the role of each column, and reads its rows as text."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import zip_longest
from pathlib import Path

from mdjax.data.file_discovery import EXTENSION, get_name_key, normalize_text
from mdjax.data.labels import MINUS_SIGN
from mdjax.data.problems import format_truncated_list
from mdjax.data.table_files import Grid, clean_cell, is_workbook, iterate_cells, read_previews, require_utf8
from mdjax.errors import InputError

# The column names of each role, in order of preference, as `normalize_column_name` spells them.
COLUMN_NAMES = {
    role: column_names.split()
    for role, column_names in {
        "image": "derm imagepath imagefile imagefilename filepath filename bcnfilename image imageid imagename isicid "
        "imagename1 img imgid photo picture file path id name",
        "mask": "mask maskpath maskfile maskfilename segmentation",
        "diagnosis": "diagnosis dx diagnostic",
        "label": "label labels target class groundtruth benignmalignant malignant ismalignant malignancy",
        "melanoma": "melanoma mel ismelanoma",
        "veil": "veil bluewhiteveil bluewhitishveil bluewhitishveilap bwv",
        "lesion": "lesionid lesion lesionno lesionnumber casenum caseid case",
        "patient": "patientid patient patientno patientnumber subjectid subject",
        "age": "age ageapprox ageapproximate ageyears",
        "sex": "sex gender",
        "site": "site localization localisation location anatomsitegeneral anatomsitegeneralchallenge anatomsite1 "
        "bodysite region",
        "source": "source dataset attribution clinicid center centre hospital",
        "skin_type": "skintype fitzpatrickskintype fitzpatrick fitspatrick phototype",
        "split": "split part partition subset set",
    }.items()
}
LABEL_ROLES = ("diagnosis", "label", "melanoma")
KEY_ROLES = ("image", "lesion", "patient")
GENERIC_KEY_COLUMNS = ("id", "name")
_KNOWN_COLUMNS = {column_name for column_names in COLUMN_NAMES.values() for column_name in column_names}
_LABEL_VALUES = {"melanoma", "mel", "malignant"}  # Column names that are also common in data rows.
_MAX_HEADER_INDEX = 50
_ISIC_2016_FILE = re.compile(r"(ISBI|ISIC)[-_]?2016", re.IGNORECASE)

Row = Mapping[str, str]


class MissingColumnError(InputError):
    """The file is a table, but perhaps not the expected one."""


@dataclass(frozen=True)
class Table:
    """The header of a table, with the column names of each role. Rows are read on demand."""

    path: Path
    source: str  # The sheet of a workbook, or the separator of a text file.
    header_row_count: int  # Rows up to and including the header.
    raw_names: list[str]  # The column names as written.
    column_names: list[str]  # Normalized.
    roles: dict[str, list[str]]
    columns: Mapping[str, str]  # The columns that the user named, by role.
    preview: list[Row]

    @property
    def has_named_label(self) -> bool:
        return any(map(self.columns.get, LABEL_ROLES))

    @cached_property
    def rows(self) -> dict[int, Row]:
        """All columns of each row, by the row number in the file."""
        return dict(self.iterate_rows(self.column_names))

    def iterate_rows(self, extra_columns: Collection[str] = ()) -> Iterator[tuple[int, Row]]:
        """Yields the number of each row that is not empty, and its cells under `roles` and `extra_columns`."""
        role_columns = [column_name for column_names in self.roles.values() for column_name in column_names]
        if repeated_names := [column_name for column_name in role_columns if self.column_names.count(column_name) > 1]:
            raise InputError(f'{self.path}: has two columns named "{repeated_names[0]}". Rename or remove one.')
        kept_columns, column_count = {*role_columns, *extra_columns}, len(self.column_names)
        indices = {
            column_name: index for index, column_name in enumerate(self.column_names) if column_name in kept_columns
        }
        header = {column_name: self.raw_names[index] for column_name, index in indices.items()}
        for row_number, cells in iterate_cells(self.path, self.source, self.header_row_count, column_count):
            if any(map(clean_cell, cells[column_count:])):
                raise InputError(
                    f"{self.format_location(row_number)}: has more cells than the header. "
                    "Quote any that hold a separator."
                )
            row = {
                column_name: clean_cell(cells[index]) if index < len(cells) else ""
                for column_name, index in indices.items()
            }
            require_utf8(self.path, "".join(row.get(column_name, "") for column_name in role_columns))
            # The header repeats in files that were concatenated.
            if (any(row.values()) or any(map(clean_cell, cells))) and row != header:
                yield row_number, row

    def get_cell(self, row: Row, role: str) -> str:
        """Returns the cell of `role`, or "" if the table has no such column."""
        return row[self.roles[role][0]] if role in self.roles else ""

    def format_location(self, row_number: int) -> str:
        """Returns the location of a row, for an error message."""
        return f"{self.path}, row {row_number}"

    def get_raw_name(self, column_name: str) -> str:
        return self.raw_names[self.column_names.index(column_name)]

    def has_named_column(self, role: str) -> bool:
        """Returns whether the table has the column that the user named for `role`."""
        return self.roles.get(role) == [normalize_column_name(self.columns.get(role, ""))]

    def has_generic_key(self) -> bool:
        """Returns whether the image column is only named "id" or "name", and holds no file names to confirm it."""
        if (
            "image" not in self.roles
            or self.has_named_column("image")
            or self.roles["image"][0] not in GENERIC_KEY_COLUMNS
        ):
            return False
        return not any(_is_image_name(self.get_cell(row, "image")) for row in self.preview)

    def format_raw_names(self) -> str:
        return format_truncated_list(
            (raw_name.encode(errors="replace").decode()[:40] for raw_name in self.raw_names if raw_name), 12
        )


def read_table(path: Path, columns: Mapping[str, str] | None = None) -> Table:
    """Reads the header of a table with a row per image. `columns` maps roles to column names: {"image": "Foto"}."""
    table = read_header(path, columns or {})
    for role, name in (columns or {}).items():
        if name and not table.has_named_column(role):
            raise create_missing_column_error(table, role, name)
    require_image_column(table)
    return table


def read_header(path: Path, columns: Mapping[str, str]) -> Table:
    """Reads the header of any table. A name in `columns` that the table lacks leaves the role its defaults."""
    if unknown_roles := set(columns) - set(COLUMN_NAMES):
        raise InputError(
            f'"{min(unknown_roles)}" is not a column that mdjax reads. Choose from {", ".join(COLUMN_NAMES)}.'
        )
    previews = read_previews(path)
    scores = {source: _score_header(grid, columns) for source, grid in previews.items()}
    if is_workbook(path) and len(sheets := [sheet for sheet, (score, _) in scores.items() if score[0]]) > 1:
        raise InputError(
            f"{path}: the sheets {format_truncated_list(sheets)} all list images. Put the rows on one sheet."
        )
    if not previews:
        raise InputError(f"{path}: has no worksheet.")
    source = max(previews, key=lambda source: (scores[source][0], sum(map(len, previews[source]))))
    raw_names, header_row_count = _get_raw_names(path, previews[source], *scores[source])
    column_names = list(map(normalize_column_name, raw_names))
    preview: list[Row] = [
        dict(zip(column_names, cells + [""] * len(column_names), strict=False))
        for cells in previews[source][header_row_count:]
        if any(cells)
    ]
    return Table(
        path, source, header_row_count, raw_names, column_names, assign_roles(column_names, columns), columns, preview
    )


def require_image_column(table: Table) -> None:
    """Raises `MissingColumnError` without an image column, and `InputError` if two columns could be it."""
    other_columns = [
        column_name for column_name in table.column_names if column_name not in table.roles.get("mask", ())
    ]
    if "image" not in table.roles:
        require_utf8(table.path, "".join(table.raw_names))
        candidates = [name for name in other_columns if any(_is_image_name(row[name]) for row in table.preview)]
        suggestion = table.get_raw_name(candidates[0]) if candidates else "HEADING"
        raise MissingColumnError(
            f"{table.path}: has no column of image names. It has {table.format_raw_names() or 'no cells'}. "
            f'Name that column "image", or pass --column image={suggestion}.'
        )
    # An "id" may only number the rows. Taken for the names of 1.jpg and 2.jpg, it would shuffle the labels.
    for column_name in other_columns if table.roles["image"][0] == "id" and not table.has_named_column("image") else ():
        if any(
            EXTENSION.search(row[column_name]) and get_name_key(row[column_name]) != get_name_key(row["id"])
            for row in table.preview
        ):
            raise InputError(
                f'{table.path}: both "id" and "{column_name}" could name the images. '
                'Name the right one "image", or pass it with --column image=HEADING.'
            )


def create_missing_column_error(table: Table, role: str, name: str) -> MissingColumnError:
    require_utf8(table.path, "".join(table.raw_names))
    return MissingColumnError(f'{table.path}: has no {role} column "{name}". It has {table.format_raw_names()}.')


@lru_cache(4096)
def normalize_column_name(column_name: str) -> str:
    """Returns `column_name` without case and punctuation. A minus sign stays: "Melanoma (-)" is not "melanoma"."""
    key = re.sub(r"[\W_]+", "", normalize_text(column_name))
    return f"{key}-" if key and MINUS_SIGN.search(column_name) else key


def _is_image_name(cell: str) -> bool:
    return bool(EXTENSION.search(cell) or re.fullmatch(r"ISIC_\d+(_downsampled)?", cell, re.IGNORECASE))


def assign_roles(column_names: list[str], columns: Mapping[str, str]) -> dict[str, list[str]]:
    keys = {role: normalize_column_name(name) for role, name in columns.items()}
    named_columns = {role: [key] if key else [] for role, key in keys.items() if key in column_names or not key}
    if any(map(columns.get, LABEL_ROLES)):  # A label column that the user names is the only one.
        named_columns = {role: [] for role in LABEL_ROLES} | named_columns
    available = set(column_names) - set(keys.values())
    roles = {role: [name for name in names if name in available] for role, names in COLUMN_NAMES.items()}
    return {role: names for role, names in (roles | named_columns).items() if names}


def _score_header(grid: Grid, columns: Mapping[str, str]) -> tuple[tuple[bool, int], int]:
    """Returns the score and index of the row most like a header: one with an image column, and most known names."""
    named_columns = {normalize_column_name(name) for name in columns.values()} - {""}
    image_columns = {*COLUMN_NAMES["image"], normalize_column_name(columns.get("image", ""))} - {""}

    def score_row(cells: set[str]) -> tuple[bool, int]:
        keys = set() if any(map(_is_image_name, cells)) else set(map(normalize_column_name, cells))
        has_image = bool(keys & image_columns)
        return has_image, len(keys & (_KNOWN_COLUMNS | named_columns) - (set() if has_image else _LABEL_VALUES))

    scores = [score_row(set(cells)) for cells in grid[:_MAX_HEADER_INDEX]] or [(False, 0)]
    return max(scores), scores.index(max(scores))


def _get_raw_names(path: Path, grid: Grid, score: tuple[bool, int], index: int) -> tuple[list[str], int]:
    """Returns the column names as written, and the number of rows up to and including them."""
    top_index = next((index for index, cells in enumerate(grid) if any(cells)), None)
    if top_index is None:
        return [], 0
    if not score[0] and len(top_row := grid[top_index]) == 2 and _is_image_name(top_row[0]):
        # ISIC 2016 has no header, and its "malignant" means melanoma.
        return ["image", "melanoma" if _ISIC_2016_FILE.match(path.name) else "label"], 0
    if score < (False, 2):
        index = top_index
    next_row = grid[index + 1] if index + 1 < len(grid) else []
    if "commonnevus" in map(normalize_column_name, next_row) and not next_row[0]:  # PH2's header has two rows.
        return [lower or upper for upper, lower in zip_longest(grid[index], next_row, fillvalue="")], index + 2
    return grid[index], index + 1
