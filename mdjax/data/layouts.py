"""Classifies the tables of a data set as label tables, supplements and those that are not read."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mdjax.data.details import ID_ROLES, METADATA_ROLES, infer_id_columns
from mdjax.data.file_discovery import get_name_key, list_visible_files
from mdjax.data.predefined_splits import split_by_name_token
from mdjax.data.problems import PROBLEMS_FILE, FileListError, Problem, format_truncated_list
from mdjax.data.row_labels import has_labels
from mdjax.data.tables import Table, create_missing_column_error, read_header, require_image_column
from mdjax.errors import InputError

# Harvard Dataverse serves HAM10000's table without an extension.
_TABLE = re.compile(r".*\.(csv|tsv|xls[xm])|HAM10000_metadata(\.tab)?", re.IGNORECASE)
_UNSUPPORTED_TABLE = re.compile(r".*\.(xlsb?|ods|numbers|parquet|feather|sav|dta|[ct]sv\.(gz|zip))", re.IGNORECASE)
# Kaggle ships pixels as CSV under "hmnist", and a submission looks just like a challenge's ground truth.
_NOT_GROUND_TRUTH = re.compile(r"hmnist|submission_isic|sample_submission", re.IGNORECASE)
_PUBLISHED = re.compile(
    r"HAM10000_metadata|((ISIC|ISBI)[-_]?20\d\d|MILK10k).*(GroundTruth|Metadata|LesionGroupings|Duplicates|Supplement)",
    re.IGNORECASE,
)
_KEY_ROLE_BY_FILE_NAME = {"patient": r"patient|subject|participant|person|people|demograph", "lesion": r"lesion|case"}


class Layout(NamedTuple):
    label_tables: list[Table]  # Their rows are the examples: images, or in MILK10k lesions.
    supplements: list[Table]  # They only add metadata, such as ISIC's lesion ids.
    skip_reasons: list[str]  # Why each table that may have been meant to hold labels was not read.


def find_root(path: Path) -> Path:
    """Returns the directory that holds a data set's images, given the directory itself or its table."""
    if path.is_dir():
        return path
    # ISIC 2018 and derm7pt keep the table in a separate directory, a sibling of the image directory.
    is_in_subdirectory = path.parent.name == path.stem and (is_published(path) or path.name == "meta.csv")
    return path.parent.parent if is_in_subdirectory else path.parent


def find_layout(path: Path, columns: Mapping[str, str], image_keys: Collection[str], problems: list[Problem]) -> Layout:
    """Classifies the tables of a data set by their headers. `image_keys` holds the `get_name_key` of each image file.

    If `path` is a table, it is the only label table, and only the publishers' files and the unlabeled tables in its
    directory supplement it.
    """
    root = find_root(path)
    tables, skip_reasons, ignored_paths = _read_headers(path, columns)
    tables = [infer_id_columns(table, problems) for table in tables]
    if tables and (missing_roles := _find_missing_roles(tables, columns, path)):
        role = missing_roles[0]
        best_table = max(
            _get_tables_for_role(tables, role, path), key=lambda table: ("image" in table.roles, has_labels(table))
        )
        raise create_missing_column_error(best_table, role, columns[role])
    tables = [_resolve_generic_key(table, tables) for table in tables]
    label_tables = tables[:1] if path.is_file() else _select_label_tables(tables, image_keys, root)
    supplements = []
    for table in (table for table in tables if not any(table is label_table for label_table in label_tables)):
        if path.is_file() and has_labels(table) and not is_published(table.path):
            ignored_paths.append(table.path)
        elif supplement := _accept_supplement(table, label_tables, image_keys, skip_reasons):
            supplements.append(supplement)
    for table in label_tables:
        if "image" in table.roles or not _can_join_by_lesion(table, supplements):
            require_image_column(table)
    if ignored_paths:
        names = format_truncated_list((table_path.relative_to(root) for table_path in ignored_paths), 10)
        message = f"{root}: these tables are not read: {names}. To use one, give its path as the data set."
        problems.append(Problem("warning", message, ignored_paths))
    return Layout(label_tables, supplements, skip_reasons)


def find_available_columns(path: Path, columns: Mapping[str, str]) -> dict[str, str]:
    """Returns `columns` without the names that no table of the data set at `path` has."""
    missing_roles = _find_missing_roles(_read_headers(path, columns)[0], columns, path)
    return {role: name for role, name in columns.items() if role not in missing_roles}


def list_raw_column_names(path: Path, columns: Mapping[str, str]) -> list[str]:
    """Returns the column names, as written, of every table of the data set at `path`."""
    return [name for table in _read_headers(path, columns)[0] for name in table.raw_names]


def has_predictions(table: Table) -> bool:
    """Returns whether `table` holds mdjax's predictions, which must never be read as ground truth."""
    return "melanomaprobability" in table.column_names


def is_published(path: Path) -> bool:
    """Returns whether `path` is named like a table of a published data set."""
    is_isic_2024 = path.name == "metadata.csv" and re.fullmatch(r"ISIC_2024_\w+_Input", path.parent.name)
    return bool(_PUBLISHED.match(path.name) or is_isic_2024)


def find_table_splits(label_tables: list[Table], root: Path) -> list[str]:
    """Returns the split of each table, if their paths differ only in it, as train.csv and test.csv do. Else []."""
    pairs = [split_by_name_token(table.path.relative_to(root).as_posix()) for table in label_tables]
    splits = [split for split, _ in pairs]
    is_one_per_split = all(splits) and len(set(splits)) == len(splits) > 1
    return splits if is_one_per_split and len({remainder for _, remainder in pairs}) == 1 else []


def _read_headers(path: Path, columns: Mapping[str, str]) -> tuple[list[Table], list[str], list[Path]]:
    """Returns the tables of a data set, a message for each unreadable one, and the paths of those out of scope."""
    root, skip_reasons, ignored_paths = find_root(path), [], []
    tables = [read_header(path, columns)] if path.is_file() else []
    if tables and has_predictions(tables[0]):
        raise InputError(f"{path}: holds a model's predictions. Give a table of true labels.")
    for table_path in list_visible_files(root):
        # The index files are derm7pt's predefined split.
        if table_path == path or table_path.name.endswith(("_indexes.csv", PROBLEMS_FILE)):
            continue
        is_in_scope = path.is_dir() or table_path.parent == path.parent or is_published(table_path)
        if _UNSUPPORTED_TABLE.fullmatch(table_path.name) and path.is_dir():
            skip_reasons.append(f"{table_path}: this format is not read. Save it as CSV or xlsx.")
        elif _TABLE.fullmatch(table_path.name) and is_in_scope and not _NOT_GROUND_TRUTH.match(table_path.name):
            try:
                tables.append(read_header(table_path, columns))
            except InputError as error:
                if is_published(table_path):
                    raise
                skip_reasons.append(f"{error} The table is not read.")
        elif _TABLE.fullmatch(table_path.name) or _UNSUPPORTED_TABLE.fullmatch(table_path.name):
            ignored_paths.append(table_path)
    ignored_paths += [table.path for table in tables if _is_output(table)]
    return [table for table in tables if not _is_output(table) and not _is_legend(table)], skip_reasons, ignored_paths


def _is_output(table: Table) -> bool:
    return has_predictions(table) or (table.path.name == "splits.csv" and table.path.with_name("run.json").exists())


def _is_legend(table: Table) -> bool:
    """Returns whether `table` is Roboflow's legend of mask values, which is read with the masks."""
    return table.column_names == ["pixelvalue", "class"]


def _has_annotations(table: Table) -> bool:
    return has_labels(table) or (not table.has_named_label and bool(table.roles.keys() & {"veil", "mask"}))


def _names_image(table: Table, image_keys: Collection[str]) -> bool:
    """Returns whether `table` has an image column. Under "id" or "name", one of the first rows must confirm it."""
    if table.has_generic_key():
        return any(get_name_key(table.get_cell(row, "image")) in image_keys for row in table.preview)
    return "image" in table.roles


def _can_join_by_lesion(table: Table, other_tables: list[Table]) -> bool:
    return "lesion" in table.roles and any(
        {"image", "lesion"} <= other_table.roles.keys() for other_table in other_tables
    )


def _get_tables_for_role(tables: list[Table], role: str, path: Path) -> list[Table]:
    """Returns the tables that may hold `role`. If `path` is a table, the others hold only metadata."""
    return tables[:1] if path.is_file() and role not in METADATA_ROLES else tables


def _find_missing_roles(tables: list[Table], columns: Mapping[str, str], path: Path) -> list[str]:
    return [
        role
        for role, name in columns.items()
        if name and not any(table.has_named_column(role) for table in _get_tables_for_role(tables, role, path))
    ]


def _resolve_generic_key(table: Table, tables: list[Table]) -> Table:
    """Reads `id` in patients.csv or lesions.csv as a patient or lesion id, even if an image 1.jpg exists."""
    for role, pattern in _KEY_ROLE_BY_FILE_NAME.items():
        if table.has_generic_key() and re.search(pattern, table.path.stem, re.IGNORECASE):
            is_joinable = any(role in other_table.roles for other_table in tables if other_table is not table)
            if is_joinable or not (_has_annotations(table) or role in table.roles):
                return _remove_image_role(replace(table, roles={role: table.roles["image"][:1]} | table.roles))
    return table


def _remove_image_role(table: Table) -> Table:
    return replace(table, roles={role: column_names for role, column_names in table.roles.items() if role != "image"})


def _select_label_tables(tables: list[Table], image_keys: Collection[str], root: Path) -> list[Table]:
    """Returns the annotated tables that fit best: by the columns that the user named, then by what their rows name."""

    def rank_table(table: Table) -> tuple[int, bool, bool]:
        named_count = sum(table.has_named_column(role) for role in table.columns if role not in METADATA_ROLES)
        return named_count, _names_image(table, image_keys), "image" in table.roles

    candidates = [
        table
        for table in tables
        if _has_annotations(table) and ("image" in table.roles or _can_join_by_lesion(table, tables))
    ]
    best_rank = max(map(rank_table, candidates), default=None)
    label_tables = [table for table in candidates if rank_table(table) == best_rank]
    if len(label_tables) > 1 and not (
        all(is_published(table.path) for table in label_tables) or find_table_splits(label_tables, root)
    ):
        names = format_truncated_list(table.path.relative_to(root) for table in label_tables)
        raise FileListError(
            f"{root}: holds several label tables ({names}). Give the path of the one to use.",
            (table.path for table in label_tables),
        )
    return label_tables


def _accept_supplement(
    table: Table, label_tables: list[Table], image_keys: Collection[str], skip_reasons: list[str]
) -> Table | None:
    """Returns `table` with the key to join it by, or None. Appends to `skip_reasons` if any of it is not read."""
    if not _names_image(table, image_keys):
        table = _remove_image_role(table)
    metadata_count = len(table.roles.keys() & METADATA_ROLES)
    if "image" not in table.roles:
        is_joinable = bool(table.roles.keys() & ID_ROLES) and metadata_count > 1
        if has_labels(table) or not is_joinable:
            try:
                require_image_column(table)
            except InputError as error:
                if is_published(table.path) and not label_tables:
                    raise
                skip_reasons.append(f"{error} The table is not read.")
        return table if is_joinable else None
    if "split" in table.roles and not has_labels(table):
        skip_reasons.append(f"{table.path}: holds a split, which counts only when it is given with --splits.")
    elif has_labels(table) and not is_published(table.path):
        skip_reasons.append(
            f"{table.path}: its labels are not read, as another table fits the named columns. To use it, give its path."
        )
    elif not metadata_count and not is_published(table.path):
        skip_reasons.append(
            f'{table.path}: has no column "label". It has {table.format_raw_names()}. '
            "Name one with --column label=HEADING."
        )
    return table if metadata_count or is_published(table.path) or "imagetype" in table.column_names else None
