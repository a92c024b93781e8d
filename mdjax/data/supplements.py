"""Joins the tables that only add ids and traits onto the images of a data set."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from mdjax.data.details import ID_ROLES, normalize_id, read_metadata
from mdjax.data.file_discovery import get_name_key, normalize_text
from mdjax.data.layouts import Layout, is_published
from mdjax.data.problems import Problem, collect_errors, format_truncated_list
from mdjax.data.same_stem_paths import SameStemPaths, group_by_name_key
from mdjax.data.tables import KEY_ROLES, Row, Table
from mdjax.errors import InputError
from mdjax.system.checksums import hash_file

ExampleFields = dict[str, Any]
"""The known values of one image, keyed by the column names of `read_examples`."""

CONSISTENT_FIELDS = ("mask_path", "diagnosis", "melanoma", "veil", "lesion", "patient", "stated_split")
_DUPLICATE_COLUMNS = ("imagename1", "imagename2")


def add_supplements(
    fields_by_image: dict[Path, ExampleFields], layout: Layout, root: Path, problems: list[Problem]
) -> None:
    """Adds the metadata in `layout.supplements` to `fields_by_image`. Values from a label table take precedence."""
    images_by_name = group_by_name_key(fields_by_image, root=root)
    added_fields: dict[Path, ExampleFields] = defaultdict(dict)
    # Tables by lesion or patient need the ids that the tables before them give.
    for table in sorted(layout.supplements, key=lambda table: KEY_ROLES.index(_get_key_role(table))):
        key_role = _get_key_role(table)
        try:
            if key_role == "image":
                _require_confirmed_key(table, layout.label_tables)
                match_row = _create_image_matcher(table, images_by_name, root)
            else:
                match_row = _create_id_matcher(
                    table, {image: added_fields[image] | fields_by_image[image] for image in fields_by_image}
                )
            _join_table(table, match_row, added_fields, problems)
        except InputError as error:
            # Without its ids, the images of one lesion could fall in two splits.
            gives_ids = bool(table.roles.keys() & set(ID_ROLES) - {key_role})
            problems.append(
                Problem("error" if gives_ids else "warning", f"{error} The table is not read.", [table.path])
            )
    for image, metadata in added_fields.items():
        fields_by_image[image] = metadata | fields_by_image[image]
    for table in layout.supplements:
        if set(_DUPLICATE_COLUMNS) <= set(table.column_names):
            _link_duplicates(table, fields_by_image, images_by_name)


def create_row_matcher(
    table: Table, fields_by_image: Mapping[Path, ExampleFields], root: Path
) -> Callable[[Row], list[Path]]:
    """Returns a function from a row of `table` to its images: by name, or else by lesion or patient id."""
    if _get_key_role(table) == "image":
        return _create_image_matcher(table, group_by_name_key(fields_by_image, root=root), root)
    return _create_id_matcher(table, fields_by_image)


def merge_fields(fields: ExampleFields, new_fields: Mapping[str, Any], image: Path) -> None:
    """Adds `new_fields` to `fields`. Raises `InputError` if they differ in a label, an id, the mask or the split."""
    for name, value in new_fields.items():
        if fields.get(name) in ("", None):
            fields[name] = value
        elif (
            name in CONSISTENT_FIELDS
            and value != ""
            and normalize_text(str(value)) != normalize_text(str(fields[name]))
        ):
            raise InputError(
                f'"{image.name}" has {name} "{value}" here and "{fields[name]}" in an earlier row. Correct one.'
            )


def qualify_name(table: Table, name: str, root: Path) -> str:
    """Returns `name` with the directory of `table` in front, if the file is there: train/1.jpg, not test/1.jpg."""
    if table.path.parent == root or PureWindowsPath(name).anchor:
        return name
    path = table.path.parent / PureWindowsPath(name).as_posix()
    return path.relative_to(root).as_posix() if path.is_file() else name


def match_images(name: str, images_by_name: Mapping[str, SameStemPaths]) -> list[Path]:
    """Returns the image that `name` fits, with its identical copies. Raises `InputError` if different images fit."""
    if (same_stem_paths := images_by_name.get(get_name_key(name))) is None:
        return []
    images = same_stem_paths.match_path(name)
    images = [image for image in images if image.name == PureWindowsPath(name).name] or images
    if any(hash_file(image) != hash_file(images[0]) for image in images[1:]):
        raise InputError(f'"{name}" could be any of {format_truncated_list(images)}. Give its directory.')
    return images


def require_file_names(table: Table) -> None:
    """Raises `InputError` if the image column is named "id" and holds numbers, which may count patients or rows."""
    if table.has_generic_key() and any(table.get_cell(row, "image").isdecimal() for row in table.preview):
        raw_name = table.get_raw_name(table.roles["image"][0])
        raise InputError(
            f'{table.path}: the numbers under "{raw_name}" may stand for images, lesions or patients. '
            'Rename the column to "image", "lesion_id" or "patient_id".'
        )


def _get_key_role(table: Table) -> str:
    return next(role for role in KEY_ROLES if role in table.roles)


def _require_confirmed_key(table: Table, label_tables: Collection[Table]) -> None:
    if not any(label_table.roles.get("image", [])[:1] == table.roles["image"][:1] for label_table in label_tables):
        require_file_names(table)


def _create_image_matcher(
    table: Table, images_by_name: Mapping[str, SameStemPaths], root: Path
) -> Callable[[Row], list[Path]]:
    def match_row(row: Row) -> list[Path]:
        name = table.get_cell(row, "image")
        return (
            match_images(qualify_name(table, name, root), images_by_name)
            if get_name_key(name) in images_by_name
            else []
        )

    return match_row


def _create_id_matcher(table: Table, fields_by_image: Mapping[Path, ExampleFields]) -> Callable[[Row], list[Path]]:
    key_role = _get_key_role(table)
    images_by_id: dict[tuple[str, str | None], list[Path]] = defaultdict(list)  # By id and patient; None is any.
    for image, fields in fields_by_image.items():
        if key_role in fields:
            images_by_id[normalize_id(fields[key_role]), normalize_id(fields.get("patient", ""))].append(image)
            images_by_id[normalize_id(fields[key_role]), None].append(image)

    def match_row(row: Row) -> list[Path]:
        metadata = read_metadata(table, row)
        key, patient = (normalize_id(metadata.get(role, "")) for role in (key_role, "patient"))
        # Lesions may be numbered for each patient.
        patients = (patient, "") if patient else (None,)
        return [image for patient_key in patients for image in images_by_id.get((key, patient_key), [])]

    return match_row


def _join_table(
    table: Table,
    match_row: Callable[[Row], list[Path]],
    added_fields: dict[Path, ExampleFields],
    problems: list[Problem],
) -> None:
    traits: dict[Path, ExampleFields] = defaultdict(dict)
    key_role = _get_key_role(table)
    for row_number, row in table.iterate_rows():
        with collect_errors(problems, table.format_location(row_number)):
            for image in match_row(row):
                metadata, image_traits = read_metadata(table, row), traits[image]
                for role, value in metadata.items():
                    if role not in ID_ROLES:  # Rows that differ, as for a patient's visits, leave a trait unknown.
                        image_traits[role] = value if image_traits.get(role, value) == value else ""
                ids = {role: metadata[role] for role in ID_ROLES if role in metadata and role != key_role}
                merge_fields(added_fields[image], ids, image)
    for image, metadata in traits.items():
        merge_fields(added_fields[image], metadata, image)
    if not traits and not is_published(table.path):
        problems.append(
            Problem(
                "warning",
                f"{table.path}: no row matches the {key_role} of an example, so it adds nothing. Correct or remove it.",
                [table.path],
            )
        )


def _link_duplicates(
    table: Table, fields_by_image: dict[Path, ExampleFields], images_by_name: Mapping[str, SameStemPaths]
) -> None:
    """Gives each pair in ISIC 2020's list of duplicates one lesion id."""
    for _, row in table.iterate_rows(_DUPLICATE_COLUMNS):
        names = [row[column_name] for column_name in _DUPLICATE_COLUMNS]
        duplicates = [fields_by_image[image] for name in names for image in match_images(name, images_by_name)]
        lesion = next((fields["lesion"] for fields in duplicates if "lesion" in fields), names[0])
        for fields in duplicates:
            fields.setdefault("lesion", lesion)
