"""Reads patient features from a table of examples, or from a user's table with a row per image."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from mdjax.data.details import parse_age, parse_sex, read_metadata
from mdjax.data.problems import format_truncated_list
from mdjax.data.same_stem_paths import group_by_name_key
from mdjax.data.supplements import match_images, require_file_names
from mdjax.data.tables import read_table
from mdjax.errors import InputError
from mdjax.networks.patient import UNKNOWN_PATIENT, Patient

logger = logging.getLogger(__name__)


def get_patients(examples: pd.DataFrame) -> list[Patient]:
    """Returns the age, sex and site of each example."""
    return list(map(Patient._make, examples[list(Patient._fields)].itertuples(index=False)))


def read_patients(path: Path, image_paths: Sequence[Path]) -> dict[Path, Patient]:
    """Returns the age, sex and site of each of `image_paths` that has a row in the table at `path`."""
    table, images_by_name = read_table(path), group_by_name_key(image_paths)
    if not table.roles.keys() & set(Patient._fields):
        raise InputError(f"{path}: has no column age, sex or site. It has {table.format_raw_names()}.")
    require_file_names(table)
    patients: dict[Path, Patient] = {}
    unknown_values: dict[str, set[str]] = defaultdict(set)
    for row_number, row in table.iterate_rows():
        name = table.get_cell(row, "image")
        try:
            images = match_images(name, images_by_name)
        except InputError as error:
            raise InputError(f"{table.format_location(row_number)}: {error}") from None
        for image in images:
            cells = dict.fromkeys(Patient._fields, "") | read_metadata(table, row)
            patient = Patient(parse_age(cells["age"]), parse_sex(cells["sex"]), cells["site"])
            for field, value in patient._asdict().items():
                if cells[field] and not UNKNOWN_PATIENT._replace(**{field: value}).encode_features().any():
                    unknown_values[field].add(cells[field])
            if (patients.setdefault(image, patient).encode_features() != patient.encode_features()).any():
                raise InputError(
                    f'{table.format_location(row_number)}: "{name}" has different values in an earlier row. Keep one.'
                )
    for field, values in unknown_values.items():
        logger.warning(f"{path}: these values of {field} count as unknown: {format_truncated_list(sorted(values))}.")
    if not patients:
        raise InputError(f"{path}: lists none of the given images.")
    return patients
