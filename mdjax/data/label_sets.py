"""Maps the labels of a data set onto the classes of a config.

An exact label allows one class. A partial label, such as "benign" among eight diagnoses, allows several.
"""

from functools import cache

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mdjax.config import OTHER_CANCERS, Config
from mdjax.data.labels import DIAGNOSES, is_subtype, parse_diagnosis_code
from mdjax.data.problems import FileListError, format_truncated_list, list_example_files

_BENIGN_CODES = tuple(code for code in DIAGNOSES if code not in ("MEL", *OTHER_CANCERS))
# The diagnoses that a row without one may have. A row that says melanoma has the label "MEL".
_PARTIAL_LABELS = {
    "benign": _BENIGN_CODES,
    "other cancer": OTHER_CANCERS,
    "not melanoma": (*_BENIGN_CODES, *OTHER_CANCERS),
}


def get_custom_labels(config: Config) -> dict[str, bool] | None:
    """Returns the label texts that `config` defines, and whether each is positive, as `read_examples` takes them."""
    names = [*config.custom_classes, *dict(config.label_map)]
    return {name: bool(_is_positive(name, config)) for name in names if name.upper() not in DIAGNOSES} or None


def apply_label_set(examples: pd.DataFrame, config: Config) -> pd.DataFrame:
    """Returns `examples` with a `label` column, and with `melanoma` true for any of the config's positive classes."""
    partial_labels = examples["malignant"].map({True: "other cancer", False: "benign"}).fillna("not melanoma")
    inferred_labels = partial_labels.mask(examples["melanoma"].fillna(False), "MEL")
    labels = examples["diagnosis"].mask(examples["diagnosis"] == "", inferred_labels)
    is_labeled = examples["melanoma"].notna()
    is_positive = labels.map({label: _is_positive(label, config) for label in labels[is_labeled].unique()})
    if (is_ambiguous := is_labeled & is_positive.isna()).any():
        names = format_truncated_list(examples.loc[is_ambiguous, "image"])
        raise FileListError(
            f"The label of {names} does not say whether the class is one of "
            f"positive_classes = {list(config.positive_classes)}. Give a diagnosis, or map the label in [label_map].",
            list_example_files(examples[is_ambiguous]),
        )
    return examples.assign(label=labels, melanoma=is_positive.where(is_labeled).astype("boolean"))


def get_allowed_classes(examples: pd.DataFrame, config: Config) -> Bool[np.ndarray, "examples classes"]:
    """Returns which classes the label of each example allows: none, if the config has no class for it."""
    if not config.has_label_set:
        return np.eye(2, dtype=bool)[examples["melanoma"].to_numpy(np.int32)]
    label_indices, labels = pd.factorize(examples["label"])
    return np.array([np.isin(config.classes, _resolve_label(label, config)) for label in labels])[label_indices]


def get_exact_classes(examples: pd.DataFrame, config: Config) -> np.ndarray:
    """Returns the name of each example's class, or "" if its label allows several classes or none."""
    allowed = get_allowed_classes(examples, config)
    return np.where(allowed.sum(axis=1) == 1, np.array(config.classes)[allowed.argmax(axis=1)], "")


def compute_class_fractions(
    examples: pd.DataFrame, config: Config, class_priors: np.ndarray | None = None
) -> Float[np.ndarray, "examples classes"]:
    """Divides each example among the classes that its label allows, in proportion to `class_priors`.

    The default priors are the class counts of the train split, with each partial label divided evenly.
    """
    allowed = get_allowed_classes(examples, config)
    if class_priors is None:
        train_allowed = allowed[np.broadcast_to(examples.get("split", "train") == "train", len(examples))]
        class_priors = (train_allowed / train_allowed.sum(axis=1, keepdims=True)).sum(axis=0) + 1e-6
    weights = allowed * class_priors
    return weights / weights.sum(axis=1, keepdims=True)


def get_class_indices(examples: pd.DataFrame, config: Config) -> Int[np.ndarray, " examples"]:
    """Returns one class for each example, to balance and stratify by.

    A partial label gets the most frequent class that it allows, but another cancer only if it allows nothing else.
    """
    fractions = compute_class_fractions(examples, config)
    is_cancer = np.isin(np.arange(len(config.classes)), config.other_cancer_indices)
    return np.where(fractions > 0, fractions + ~is_cancer, 0).argmax(axis=1).astype(np.int32)


def is_other_cancer(examples: pd.DataFrame) -> Bool[np.ndarray, " examples"]:
    """Returns whether each example is known to be malignant and is not in a positive class."""
    is_malignant = examples["malignant"].fillna(False) | examples["diagnosis"].str.upper().isin(OTHER_CANCERS)
    return (is_malignant & ~examples["melanoma"].fillna(False)).to_numpy(bool)


def _is_positive(label: str, config: Config) -> bool | None:
    """Returns whether `label` is positive, or None if it may be either."""
    if label in _PARTIAL_LABELS and label not in _get_classes_by_label(config):
        values = {_is_positive(code, config) for code in _PARTIAL_LABELS[label]}
    else:  # A model may be scored on diagnoses that it has no class for.
        values = {name in config.positive_classes for name in _resolve_label(label, config)} or {label == "MEL"}
    return values.pop() if len(values) == 1 else None


def _get_classes_by_label(config: Config) -> dict[str, tuple[str, ...]]:
    """Returns the classes of each case-folded name in `config.classes` and `config.label_map`."""
    entries = [*((name, (name,)) for name in config.classes), *config.label_map]
    return {name.casefold(): classes for name, classes in entries}


@cache
def _resolve_label(label: str, config: Config) -> tuple[str, ...]:
    """Returns the classes that `label` allows: by its name, else by its diagnosis code, else by its malignancy."""
    classes_by_label = _get_classes_by_label(config)
    if label.casefold() in classes_by_label:
        return classes_by_label[label.casefold()]
    if label in _PARTIAL_LABELS:
        allowed = {name for code in _PARTIAL_LABELS[label] for name in _resolve_label(code, config)}
    else:
        # A `label_map` entry for a subtype, such as "spitz nevus", must not apply to every lesion with its code.
        synonyms = [name for name in classes_by_label if parse_diagnosis_code(name) == label and not is_subtype(name)]
        allowed = {name for synonym in synonyms for name in classes_by_label[synonym]} or _get_fallback(label, config)
        allowed |= {name for name in config.classes if parse_diagnosis_code(name) == label and is_subtype(name)}
    return tuple(name for name in config.classes if name in allowed)


def _get_fallback(code: str, config: Config) -> set[str]:
    """Returns the class "benign" or "malignant" that covers `code`, else "other", or no class."""
    classes = {name.casefold(): {name} for name in config.classes}
    other = set() if code == "MEL" else classes.get("other", set())
    return classes.get("benign" if code in _BENIGN_CODES else "malignant", other)
