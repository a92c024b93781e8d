"""Reads the label of a table row from label columns, a column per class, or a publisher's taxonomy."""

import re
from collections.abc import Callable, Mapping
from functools import cache

from mdjax.data import labels
from mdjax.data.labels import CustomLabels, Label
from mdjax.data.tables import COLUMN_NAMES, LABEL_ROLES, Row, Table, normalize_column_name
from mdjax.errors import InputError

_ARCHIVE_COLUMNS = ("diagnosis1", "diagnosis2", "diagnosis3")
_DERM12345_COLUMNS = ("superclass", "malignancy", "mainclass1", "mainclass2", "subclass")
# Columns that are not the label, but must agree with it. A clinical or provisional diagnosis may rightly differ.
_CONTEXT_COLUMN = re.compile(
    r"(final|confirmed|definitive|biopsy|histo\w*|path(o\w*)?)?(diagnos[ie]s?|dx)(full|name|text|final|histo\w*)?"
    r"|(histo(log(y|ie)|path(ology)?)?|pathology)(result|report|findings?|text)?|(biopsy|path)(result|report)"
    r"|diagnostic|label|class|iddx\d|findings?|(lesion|tumou?r|cancer)type"
)
_MALIGNANCY_COLUMN = re.compile(r"malign|cancer")


class IndeterminateDiagnosisError(InputError):
    """The row has a published diagnosis that does not say whether it is melanoma."""


def has_labels(table: Table) -> bool:
    """Returns whether `table` has a label column, a column per class or an ISIC Archive diagnosis."""
    if table.roles.keys() & LABEL_ROLES or table.has_named_label:
        return bool(table.roles.keys() & LABEL_ROLES)
    return _is_archive_export(table) or bool(_find_class_columns(tuple(table.column_names)))


class LabelReader:
    """Reads labels from the rows of one table. `required_columns` lists the columns that it needs."""

    def __init__(self, table: Table, custom_labels: CustomLabels) -> None:
        self._custom_labels = custom_labels
        self._is_named = table.has_named_label
        self._melanoma_columns = table.roles.get("melanoma", [])
        self._class_columns = (
            {} if self._is_named else _find_class_columns(tuple(table.column_names), (*custom_labels,))
        )
        label_columns = [column_name for role in LABEL_ROLES for column_name in table.roles.get(role, [])]
        self._label_columns = [column_name for column_name in label_columns if column_name not in self._class_columns]
        self._has_context = table.columns.get("diagnosis") != ""
        self._context_columns = [
            column_name
            for column_name in table.column_names
            if _CONTEXT_COLUMN.fullmatch(column_name) and column_name not in label_columns and self._has_context
        ]
        self._read_taxonomy: Callable[[Row], Label] | None = None
        self._taxonomy_columns: list[str] = []
        if _is_archive_export(table):
            self._read_taxonomy = parse_archive_label
            self._taxonomy_columns = [*_ARCHIVE_COLUMNS, *COLUMN_NAMES["diagnosis"]]
        elif set(_DERM12345_COLUMNS) <= set(table.column_names):
            self._read_taxonomy = _read_derm12345_label
            self._taxonomy_columns = [*_DERM12345_COLUMNS, "label"]
        self.required_columns = [*self._class_columns, *label_columns, *self._context_columns, *self._taxonomy_columns]

    def read_words(self, row: Row) -> list[str]:
        """Returns the label cells of `row`, rewritten where the column name changes their meaning."""
        return [self._rewrite_cell(column_name, row[column_name]) for column_name in self._label_columns]

    def read_label(self, row: Row) -> Label:
        """Returns the label of `row`. Raises `IndeterminateDiagnosisError` for a row to exclude."""
        words = self.read_words(row)
        if self._read_taxonomy and (not self._is_named or set(self._label_columns) <= set(self._taxonomy_columns)):
            label = self._read_published_label(row, self._read_taxonomy)
            words = [label.diagnosis or "not melanoma"]
            context = [row[name] for name in self._context_columns if name not in self._taxonomy_columns]
        else:
            if self._class_columns:
                words.insert(0, _read_marked_class(row, self._class_columns))
            context = [row.get(name, "") for name in (*self._context_columns, *self._taxonomy_columns)]
            words += self._find_missing_diagnosis(words, context)
            label = labels.parse_label(words, self._custom_labels)
        if self._has_context:
            labels.check_context(label, words, context, self._custom_labels)
        return label

    def _find_missing_diagnosis(self, words: list[str], context: list[str]) -> list[str]:
        """Returns the first diagnosis in `context` if `words` are a label that names none, such as "malignant"."""
        if any(labels.is_diagnosis(word, self._custom_labels) for word in words):
            return []
        if not any(labels.is_label(word, self._custom_labels) for word in words):
            return []  # Context qualifies a label, and does not replace a missing one.
        return [cell for cell in context if labels.is_diagnosis(cell, self._custom_labels)][:1]

    def _rewrite_cell(self, column_name: str, cell: str) -> str:
        if column_name in self._melanoma_columns:
            is_melanoma = labels.parse_malignancy(cell)
            return "1" if is_melanoma and labels.find_custom_key(cell, self._custom_labels) is None else cell
        if (flag := labels.parse_flag(cell)) is None or "melanom" in column_name:
            return cell
        if _MALIGNANCY_COLUMN.search(column_name):
            return "malignant" if flag else "benign"
        if column_name in ("benign", "isbenign"):
            return "benign" if flag else "malignant"
        return cell

    def _read_published_label(self, row: Row, read_taxonomy: Callable[[Row], Label]) -> Label:
        # A column that the user added must agree.
        added_columns = [name for name in self._label_columns if name not in self._taxonomy_columns]
        words = [self._rewrite_cell(name, row[name]) for name in added_columns]
        added_labels = [word for word in words if labels.is_label(word, {}) and labels.parse_malignancy(word) is None]
        for cell in (row.get(name, "") for name in reversed(self._taxonomy_columns)):  # The most specific comes first.
            if self._is_custom(cell) and labels.is_diagnosis(cell, self._custom_labels):
                return labels.parse_label([cell, *added_labels], self._custom_labels)
        label = read_taxonomy(row)
        labels.parse_label([label.diagnosis or "other", *added_labels])
        return label

    def _is_custom(self, cell: str) -> bool:
        return labels.find_custom_key(cell, self._custom_labels) is not None


def parse_archive_label(row: Row) -> Label:
    """Returns the label in an ISIC Archive export, whose three levels of diagnosis come from a fixed vocabulary."""
    malignancy, family, name = (row.get(column_name, "").casefold() for column_name in _ARCHIVE_COLUMNS)
    if name.startswith("melanoma") or "(melanoma)" in family:
        return labels.create_label("MEL")
    if code := labels.parse_diagnosis_code(name) or (
        "VASC" if family.endswith("vascular") and malignancy == "benign" else ""
    ):
        return labels.create_label(code)
    may_be_melanoma = not family or "melanocytic" in family or "collision" in family
    if malignancy != "benign" and may_be_melanoma:
        raise IndeterminateDiagnosisError(
            row.get("diagnosis3") or row.get("diagnosis2") or row.get("diagnosis1") or "blank"
        )
    return Label("", False, labels.parse_malignancy(malignancy))


def _read_derm12345_label(row: Row) -> Label:
    """Reads the taxonomy, which expands the 40 codes of the `label` column."""
    super_class, malignancy, *class_names = (row[column_name].casefold() for column_name in _DERM12345_COLUMNS)
    is_malignant = labels.parse_malignancy(malignancy)
    if super_class not in ("melanocytic", "nonmelanocytic") or (super_class == "melanocytic" and is_malignant is None):
        raise InputError(f'the class "{super_class}" with malignancy "{malignancy}" is not understood. Correct either.')
    if super_class == "melanocytic" and is_malignant:
        return labels.create_label("MEL")
    if (code := labels.parse_diagnosis_code(class_names[-1])) and code != "MEL":
        return labels.create_label(code)
    if super_class == "melanocytic" and "lentigo" not in " ".join(class_names):
        return labels.create_label("NV")
    if "vascular" in class_names and is_malignant is False:
        return labels.create_label("VASC")
    return Label("", False, is_malignant)


def _is_archive_export(table: Table) -> bool:
    return "isicid" in table.column_names and bool({"diagnosis1", "diagnosis3"} & set(table.column_names))


@cache
def _find_class_columns(column_names: tuple[str, ...], custom_keys: tuple[str, ...] = ()) -> dict[str, str]:
    """Returns the label text of each class column, if the table is one-hot, as in ISIC 2017 to 2019 and PH2."""
    words = {
        column_name: label.diagnosis or {True: "mal oth", False: "ben oth", None: "other"}[label.malignant]
        for column_name in column_names
        for label, pattern in labels.LABEL_PATTERNS.items()
        if re.fullmatch(pattern.replace(" ?", "").replace(" ", ""), column_name)
    }
    codes = set(words.values()) & set(labels.DIAGNOSES)
    custom_words = {
        normalize_column_name(key): key for key in custom_keys if normalize_column_name(key) in column_names
    }
    if "MEL" not in codes or len(codes | set(custom_words)) < 2:
        return {}
    return words | dict.fromkeys({"unk", "unknown", "unlabeled"} & set(column_names), "UNK") | custom_words


def _read_marked_class(row: Row, class_columns: Mapping[str, str]) -> str:
    """Returns the label text of the one class column that `row` marks, with 1 or, in PH2, with X."""
    marks = {
        name: {"": False, "x": True}.get(row[name].casefold(), labels.parse_flag(row[name])) for name in class_columns
    }
    # A column such as "scar" or "other" may hold a feature or notes, so it counts only where no other is marked.
    primary_columns = [
        name for name, word in class_columns.items() if word != "UNK" and labels.parse_diagnosis_code(word) != ""
    ]
    for name in primary_columns:
        if marks[name] is None:
            raise InputError(f'"{row[name]}" in the column "{name}" is not understood. Use 1 or 0.')
    marked_columns = [name for name in primary_columns if marks[name]] or [name for name in marks if marks[name]]
    marked_words = [class_columns[name] for name in marked_columns]
    if not marked_words and set(marks) == {"melanoma", "seborrheickeratosis"} and all(row[name] for name in marks):
        return "NV"  # ISIC 2017 has no column for its third class.
    if len(marked_words) != 1:
        raise InputError(
            f"{len(marked_words)} of the columns {', '.join(marks)} are marked. Mark one, or remove the row."
        )
    if marked_words == ["UNK"]:
        raise IndeterminateDiagnosisError("UNK")
    return marked_words[0]
