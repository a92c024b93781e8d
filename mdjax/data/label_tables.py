"""Converts the rows of label tables to examples."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from mdjax.data import labels, predefined_splits
from mdjax.data.details import normalize_id, read_metadata
from mdjax.data.file_discovery import get_name_key
from mdjax.data.image_index import ImageIndex
from mdjax.data.labels import CustomLabels
from mdjax.data.layouts import Layout, find_table_splits
from mdjax.data.problems import Problem, collect_errors, format_truncated_list
from mdjax.data.row_labels import IndeterminateDiagnosisError, LabelReader, has_labels
from mdjax.data.supplements import ExampleFields, merge_fields, qualify_name
from mdjax.data.tables import Row, Table
from mdjax.errors import InputError

_PAD_UFES_COLUMNS = {"imgid", "diagnostic", "biopsed"}
_DERM7PT_CLINICAL_COLUMN = "clinic"


def read_label_tables(
    layout: Layout, image_index: ImageIndex, custom_labels: CustomLabels, problems: list[Problem]
) -> dict[Path, ExampleFields]:
    """Returns the fields of each image in `layout.label_tables`, and reports the excluded rows and images."""
    fields_by_image: dict[Path, ExampleFields] = {}
    other_image_types = _find_other_image_types([*layout.label_tables, *layout.supplements])
    listed_keys = set(other_image_types)
    table_splits = find_table_splits(layout.label_tables, image_index.root) or [""] * len(layout.label_tables)
    excluded_types: Counter[str] = Counter()
    excluded_names = []
    for table, table_split in zip(layout.label_tables, table_splits, strict=True):
        reader = LabelReader(table, custom_labels) if has_labels(table) else None
        rows = dict(table.iterate_rows([*(reader.required_columns if reader else ()), _DERM7PT_CLINICAL_COLUMN]))
        indexed_splits = predefined_splits.read_index_file_splits(table, rows, problems)
        indeterminate_diagnoses = defaultdict(list)
        for row_number, name, row in _iterate_images(table, rows, layout.supplements, problems):
            listed_keys.add(key := get_name_key(name))
            if clinical_name := row.get(_DERM7PT_CLINICAL_COLUMN):
                listed_keys.add(get_name_key(clinical_name))
            if image_type := other_image_types.get(key):
                excluded_types[image_type] += 1
                excluded_names.append(name)
                continue
            try:
                fields = _read_fields(table, row, reader, problems, table.format_location(row_number))
            except IndeterminateDiagnosisError as error:
                indeterminate_diagnoses[str(error)].append(name)
                continue
            fields["stated_split"] = fields.get("stated_split") or indexed_splits.get(row_number, table_split)
            with collect_errors(problems, table.format_location(row_number)):
                image = image_index.find_image(qualify_name(table, name, image_index.root))
                if mask_name := table.get_cell(row, "mask"):
                    fields["mask_path"] = str(
                        image_index.find_named_mask(qualify_name(table, mask_name, image_index.root), image) or ""
                    )
                merge_fields(fields_by_image.setdefault(image, {}), fields, image)
        for diagnosis, names in indeterminate_diagnoses.items():
            message = f'the diagnosis "{diagnosis}" may be melanoma, so its rows are left out ({len(names):,})'
            message += f": {format_truncated_list(names)}. To use them, give a definite diagnosis."
            problems.append(Problem("warning", f"{table.path}: {message}", names))
        if set(table.column_names) >= _PAD_UFES_COLUMNS:
            message = (
                "PAD-UFES-20's smartphone images are not dermoscopy. Use them with a model trained on such images."
            )
            problems.append(Problem("warning", f"{table.path}: {message}", [table.path]))

    if excluded_types:
        type_names = format_truncated_list(excluded_types)
        message = f"images that are not dermoscopy are left out ({excluded_types.total():,}): {type_names}."
        message += " If any is dermoscopy, correct its image_type."
        problems.append(
            Problem("warning" if fields_by_image else "error", f"{image_index.root}: {message}", excluded_names)
        )
    if unlisted := [image for image in image_index.images if get_name_key(image.name) not in listed_keys]:
        message = f"images without a row are left out: {format_truncated_list(image.name for image in unlisted)}."
        problems.append(Problem("warning", f"{image_index.root}: {message} To use them, add rows.", unlisted))
    return fields_by_image


def _read_fields(
    table: Table, row: Row, reader: LabelReader | None, problems: list[Problem], location: str
) -> ExampleFields:
    """Returns the labels and metadata in `row`. A label that cannot be read becomes a problem."""
    fields: ExampleFields = read_metadata(table, row)
    with collect_errors(problems, location):
        fields["stated_split"] = predefined_splits.get_stated_split(table, row)
    try:
        if reader:
            fields |= reader.read_label(row)._asdict()
            fields["says_malignant"] = any(map(labels.parse_malignancy, reader.read_words(row)))
        if "veil" in table.roles:
            fields["veil"] = labels.parse_veil_label(table.get_cell(row, "veil"))
    except IndeterminateDiagnosisError:
        raise
    except InputError as error:
        problems.append(Problem("error", f"{location}: {error}", [location]))
    return fields


def _iterate_images(
    table: Table, rows: dict[int, Row], supplements: list[Table], problems: list[Problem]
) -> Iterator[tuple[int, str, Row]]:
    """Yields the row number, image name and cells of each image. A row by lesion gives each image of the lesion."""
    if "image" in table.roles:
        yield from ((row_number, table.get_cell(row, "image"), row) for row_number, row in rows.items())
        return
    names_by_lesion = defaultdict(list)
    for supplement in supplements:
        for _, row in supplement.iterate_rows() if {"image", "lesion"} <= supplement.roles.keys() else ():
            metadata = read_metadata(supplement, row)
            if "lesion" in metadata:
                names_by_lesion[normalize_id(metadata["lesion"])].append(supplement.get_cell(row, "image"))
    for row_number, row in rows.items():
        if not (names := names_by_lesion.get(normalize_id(read_metadata(table, row).get("lesion", "")), [])):
            message = (
                f'no table lists an image of lesion "{table.get_cell(row, "lesion")}". Add one, or remove the row.'
            )
            problems.append(
                Problem("error", f"{table.format_location(row_number)}: {message}", [table.format_location(row_number)])
            )
        yield from ((row_number, name, row) for name in names)


def _find_other_image_types(tables: list[Table]) -> dict[str, str]:
    """Returns the `image_type` of each image that an ISIC table marks as not dermoscopic, by `get_name_key`."""
    return {
        get_name_key(row["isicid"]): row["imagetype"]
        for table in tables
        if {"isicid", "imagetype"} <= set(table.column_names)
        for _, row in table.iterate_rows(["isicid", "imagetype"])
        if row["imagetype"] and not row["imagetype"].casefold().startswith(("dermoscop", "dermatoscop"))
    }
