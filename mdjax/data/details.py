"""Parses the metadata columns of a table: lesion and patient ids, age, sex and the other traits."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd

from mdjax.config import TRAITS
from mdjax.data.file_discovery import normalize_text
from mdjax.data.problems import Problem, format_truncated_list, list_example_files
from mdjax.data.tables import Row, Table

ID_ROLES = ("lesion", "patient")
METADATA_ROLES = (*ID_ROLES, *TRAITS)

_PLACEHOLDER = re.compile(
    r"\W*((patient|lesion|subject|id)[\W_]*)?"
    r"(n\W?[ad]\W?|nan|nat|nil|none|null|unk(nown)?|missing|undefined|unspecified|unassigned|unidentified|tbd|xx+"
    r"|anon(ymous|ymi[sz]ed)?|redacted|blank|empty|not?[\W_]*(id|available|applicable|known|recorded|given|provided)"
    r"|unbekannt|inconnu|desconocido|k\.\s?a)([\W_]*(patient|lesion|subject|id))?\W*"
    r"|[\W_]*|\\n|#(ref|value|name|num|div/0)[!?]|[-\u2212](\d|9+[89])([.,]0+)?",
)
# These are real ids in some tables and placeholders in others.
_SENTINEL_ID = re.compile(r"0+|9{2,}|x")
_MIN_SENTINEL_COUNT = 4
_ID_QUALIFIER = r"anon[a-z]*?|pseudo[a-z]*?|study|trial|research|unique|internal|hashed|hospital|record"
_ID_SUFFIX = r"id|ids|identifier|code|key|nr|no|num|number|nummer|u?uid|ref|hash|pseudonym|name|index"
_PATIENT_NOUN = r"patient(?:en|in)?|paciente|paziente|subj(?:ect)?|participant|proband(?:en)?|person"
_ID_COLUMN = re.compile(
    rf"(?P<prefix>id|{_ID_QUALIFIER})?(?P<noun>{_PATIENT_NOUN}|pat|pt|lesion|case)(?:{_ID_QUALIFIER})?"
    rf"(?P<suffix>{_ID_SUFFIX})?"
)
# Names that suggest an id, but not clearly enough to read the column. The first role that matches applies.
_POSSIBLE_ID_COLUMNS = {
    "patient": re.compile(
        rf"(?:{_PATIENT_NOUN}|individual|donor).*(?:{_ID_SUFFIX}|initials)(?:\d*|{_ID_QUALIFIER}|hash)$"
        rf"|^(?:{_ID_SUFFIX}).*(?:{_PATIENT_NOUN})|mrn|medicalrecord|pseudonym|^(?:pid|ssn|(?:last|sur|full)name)$"
        rf"|^(?:{_ID_QUALIFIER}|nhs|chart|ehr|emr|insurance|medrec)(?:id|nr|no|num|number)$"
    ),
    "lesion": re.compile(r"lesion.*(?:id|nr|number)$|^id.*lesion"),
}
_YEARS = r"(\d{1,3}(?:\.\d+)?)"
_YEAR_UNIT = r"\s*(?:y|yo|y/o|y\.o\.?|yrs?\.?|years?)?(?:[ -]old)?"
_MAX_AGE = 130
_MAX_AGE_RANGE = 20


def read_metadata(table: Table, row: Row) -> dict[str, str]:
    """Returns the ids and traits that `row` gives, without placeholders."""
    metadata = {role: value for role in METADATA_ROLES if (value := clean_value(table.get_cell(row, role)))}
    if "derm" in table.column_names and "lesion" in metadata:  # derm7pt's case numbers would collide with other ids.
        metadata["lesion"] = f"derm7pt_{metadata['lesion']}"
    if clinic := re.match(r"(BCN|HAM|MSK)\d?_", metadata.get("lesion", "")):  # ISIC 2019 names its sources only here.
        metadata.setdefault("source", clinic[1])
    return metadata


def normalize_id(text: str) -> str:
    """Returns an id case-folded and without leading zeros, which spreadsheets drop from 007."""
    return re.sub(r"^0+(\d+)$", r"\1", normalize_text(text))


def infer_id_columns(table: Table, problems: list[Problem]) -> Table:
    """Returns `table` with a column such as `patient_code` in its role, and warns of other id-like columns."""
    roles = dict(table.roles)
    used_columns = {column_name for column_names in roles.values() for column_name in column_names}
    for column_name in table.column_names:
        role, is_clear = _classify_id_column(column_name)
        if not role or column_name in used_columns or role in table.roles or role in table.columns:
            continue
        raw_name = table.get_raw_name(column_name)
        if is_clear and role not in roles:
            roles[role] = [column_name]
            message = f'the column "{raw_name}" is read as patient ids. If it holds none, pass --column patient=.'
        else:
            remedy = f"To group by it, pass --column {role}={raw_name}."
            message = f'the column "{raw_name}" looks like ids but is not read. {remedy}'
        problems.append(Problem("warning", f"{table.path}: {message}", [table.path]))
    return replace(table, roles=roles)


def _classify_id_column(column_name: str) -> tuple[str, bool]:
    """Returns the role that `column_name` suggests, or "", and whether the name is clear enough to read the column."""
    if not (match := _ID_COLUMN.fullmatch(column_name)):
        return next((role for role, pattern in _POSSIBLE_ID_COLUMNS.items() if pattern.search(column_name)), ""), False
    # A wrong patient id only merges groups, but "lesion_code" may be a diagnosis and "case_name" anything.
    if match["noun"] in ("lesion", "case"):
        return "lesion", False
    return "patient", match["suffix"] not in (None, "name") or (match["prefix"] == "id" and not match["suffix"])


def clean_metadata(examples: pd.DataFrame, problems: list[Problem]) -> pd.DataFrame:
    """Returns `examples` with numeric ages, one spelling of each sex, and ids that identify one lesion or patient."""
    ages = examples["age"].map(parse_age).astype(float)
    if len(unparsed_ages := examples.loc[ages.isna() & (examples["age"] != ""), "age"]):
        values = format_truncated_list(unparsed_ages.unique())
        message = f"Ages that are not understood count as unknown ({len(unparsed_ages):,}): {values}. Give years."
        problems.append(Problem("warning", message, list_example_files(examples.loc[unparsed_ages.index])))
    examples = examples.assign(
        age=ages, sex=examples["sex"].map(parse_sex).astype(str), site=examples["site"].str.lower()
    )
    for role in ID_ROLES:
        for sentinel, count in list(_find_sentinel_ids(examples[role])):
            files = list_example_files(examples[examples[role] == sentinel])
            examples[role] = examples[role].replace(sentinel, "")
            message = f'{count:,} images have the {role} id "{sentinel}", which is taken to mean unknown.'
            problems.append(Problem("warning", f"{message} If it is a real id, rename it.", files))
    return _scope_lesion_ids(examples, problems)


@lru_cache(4096)
def parse_age(text: str) -> float:
    """Returns an age in years, or NaN. A range gives its midpoint, and an open range such as "85+" its lower bound.

    >>> [parse_age(text) for text in ("45 yo", "45-49", ">89", "18 months")]
    [45.0, 47.0, 90.0, 1.5]
    """
    text = re.sub(r"[\u2010-\u2015\u2212]", "-", normalize_text(text)).replace(",", ".").strip()
    age = np.nan
    if match := re.fullmatch(rf"(?:>=|≥|~)?\s*{_YEARS}\s*\+?{_YEAR_UNIT}", text):
        age = float(match[1])
    elif match := re.fullmatch(rf"(?:>|over)\s*{_YEARS}{_YEAR_UNIT}", text):
        age = float(match[1]) + 1
    elif match := re.fullmatch(rf"[\[(]?{_YEARS}\s*(?:-|to)\s*{_YEARS}[\])]?{_YEAR_UNIT}", text):
        lower, upper = map(float, match.groups())
        age = (lower + upper) / 2 if 0 <= upper - lower <= _MAX_AGE_RANGE else np.nan
    elif match := re.fullmatch(r"([1-9]0)'?s", text):
        age = float(match[1]) + 5
    elif match := re.fullmatch(rf"{_YEARS}\s*(?:mos?|months?)(?: old)?", text):
        age = float(match[1]) / 12
    elif re.fullmatch(r"\+?\d+(\.\d*)?(e[-+]?\d+)?", text):
        age = float(text)
    return age if age <= _MAX_AGE else np.nan  # Codes such as 999 mean unknown.


def parse_sex(text: str) -> str:
    """Returns "male" or "female" for their common spellings, and any other text normalized."""
    word = normalize_text(text).removesuffix(".")
    return {"m": "male", "man": "male", "f": "female", "woman": "female"}.get(word, word)


@lru_cache(4096)
def clean_value(cell: str) -> str:
    if len(cell) <= 40 and _PLACEHOLDER.fullmatch(normalize_text(cell)):
        return ""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", cell)  # A numeric column with blanks is often saved as floats.


def _find_sentinel_ids(ids: pd.Series) -> Iterator[tuple[str, int]]:
    """Yields ids such as 0 and 9999 with their counts, if they have over three times the images of any other id."""
    counts = Counter(ids[ids != ""])
    sentinels = {value: count for value, count in counts.items() if _SENTINEL_ID.fullmatch(value.casefold())}
    max_count = max((count for value, count in counts.items() if value not in sentinels), default=0)
    return (
        (value, count) for value, count in sentinels.items() if count >= max(_MIN_SENTINEL_COUNT, 3 * max_count + 1)
    )


def _scope_lesion_ids(examples: pd.DataFrame, problems: list[Problem]) -> pd.DataFrame:
    """Prefixes lesion numbers that several patients share, as in PAD-UFES-20, with the patient id.

    One number under two patients with the same label may be a mistyped patient id, so it takes a differing label or a
    third patient to show that numbers are reused.
    """
    rows = examples[examples["lesion"].str.fullmatch(r"(?i)(l|lesion)?[-_ ]?\d{1,5}") & (examples["patient"] != "")]
    lesions = rows.assign(patient=rows["patient"].map(normalize_id)).groupby(rows["lesion"].map(normalize_id))
    counts = lesions[["patient", "melanoma", "diagnosis"]].transform("nunique")
    is_shared = counts["patient"] > 1
    if not (is_shared & (counts[["melanoma", "diagnosis"]] > 1).any(axis=1) | (counts["patient"] > 2)).any():
        return examples
    shared_rows = rows[is_shared]
    names = format_truncated_list(shared_rows["lesion"].unique())
    message = f"Lesion ids that several patients share count as separate lesions: {names}."
    problems.append(
        Problem("warning", f"{message} If a patient id is mistyped, correct it.", list_example_files(shared_rows))
    )
    scoped_ids = shared_rows["patient"].map(normalize_id) + "/" + shared_rows["lesion"].map(normalize_id)
    return examples.assign(lesion=scoped_ids.reindex(examples.index).fillna(examples["lesion"]))
