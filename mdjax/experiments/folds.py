"""Divides examples into folds, so that no lesion, patient or copy of a scored image is among those fitted on."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mdjax.config import Config
from mdjax.data.label_sets import is_other_cancer
from mdjax.data.splits import assign_group_folds, assign_splits
from mdjax.errors import InputError

DEFAULT_FOLD_COUNT = 5
MAX_VALUE_FOLD_COUNT = 20
"""A column with more values needs an explicit fold count, as each fold trains a whole model."""
MIN_FITTING_LESIONS = 3
"""Of each class: one each for train, validation and calibration."""
UNUSED = "unused"


class Fold(NamedTuple):
    name: str
    is_held_out: np.ndarray
    """The rows that nothing is fitted on. Those that no source model has seen are scored."""


def require_fold_lesions(name: object, examples: pd.DataFrame, count: int, purpose: str, notes: Sequence[str]) -> None:
    """Raises `InputError` unless `examples` has `count` groups with a melanoma and `count` without."""
    lesions = examples.groupby("group")["melanoma"].max()
    if min(melanoma_count := int(lesions.sum()), len(lesions) - melanoma_count) < count:
        raise InputError(
            f"{name}: {melanoma_count} melanomas and {len(lesions) - melanoma_count} other lesions are left for "
            f"{purpose}, which need {count} of each. {' '.join(notes)}".strip()
        )


def create_stratified_folds(
    name: str, examples: pd.DataFrame, count: int, seed: int, notes: Sequence[str]
) -> list[Fold]:
    """Returns `count` folds of the rows whose `is_seen` is false, balanced by class, source and diagnosis."""
    unseen = examples[~examples["is_seen"]]
    remedy = "Each patient counts once. Add examples" + (", or pass fewer --folds." if count > 3 else ".")
    min_count = 2 * max(count, MIN_FITTING_LESIONS)
    require_fold_lesions(name, unseen, min_count, f"the {count} folds", [remedy, *notes])
    strata = unseen.assign(other_cancer=is_other_cancer(unseen)).groupby(
        ["melanoma", "other_cancer", "source", "diagnosis"]
    )
    indices = np.full(len(examples), -1)
    indices[~examples["is_seen"]] = assign_group_folds(unseen["group"], strata.ngroup(), count, seed)
    return [Fold(str(index + 1), indices == index) for index in range(count)]


def create_value_folds(
    name: str, examples: pd.DataFrame, column: str, count: int | None, seed: int, notes: Sequence[str]
) -> list[Fold]:
    """Returns a fold for each `fold_value` that has unseen rows, or `count` folds of whole values.

    `column` is the user's name for `fold_value`.
    """
    values, is_seen = examples["fold_value"], examples["is_seen"]
    melanoma_counts = examples[~is_seen].groupby("fold_value")["melanoma"].sum().astype(int)
    if len(melanoma_counts) < (count or 2):
        raise InputError(
            f'{name}: {len(melanoma_counts)} values of "{column}" are left for the folds, which need {count or 2}. '
            f"Omit --group-by for folds by lesion. {' '.join(notes)}".strip()
        )
    if count is None and len(melanoma_counts) > MAX_VALUE_FOLD_COUNT:
        raise InputError(
            f'{name}: "{column}" has {len(melanoma_counts):,} values, and each would train a model. '
            f"Pass --folds {DEFAULT_FOLD_COUNT} to hold out several whole values in each fold."
        )
    if count is None:
        folds = [Fold(value, (values == value).to_numpy()) for value in melanoma_counts.index]
    else:
        indices = assign_group_folds(melanoma_counts.index, melanoma_counts, count, seed)
        folds = [
            Fold(str(index + 1), values.isin(melanoma_counts.index[indices == index]).to_numpy())
            for index in range(count)
        ]
    remedy = "Each patient counts once, and not at all if also held out. Add examples, or omit --group-by."
    for fold in folds:
        remaining = examples[_find_fitting_rows(examples, fold) & ~is_seen]
        purpose = f'train, validation and calibration in fold "{fold.name}"'
        require_fold_lesions(name, remaining, MIN_FITTING_LESIONS, purpose, [remedy, *notes])
    return folds


def assign_fold_splits(examples: pd.DataFrame, fold: Fold, config: Config) -> pd.DataFrame:
    """Returns all `examples` with a `split`: "test" if scored, `UNUSED`, or the split that `train` would sample.

    Every fold keeps every row, in order, so that the folds have one store key for their views and frozen features.
    """
    is_fitted = _find_fitting_rows(examples, fold)
    rows = examples[is_fitted].drop(columns="stated_split")
    # The groups were found on all data, where an excluded image may be the only link between two others.
    rows = rows.assign(lesion=rows["group"], patient="", seen=rows["is_seen"])
    fractions, other_cancers = {"validation": config.splits.validation}, bool(config.other_cancer_indices)
    splits = np.where(fold.is_held_out & ~examples["is_seen"], "test", UNUSED).astype(object)
    splits[is_fitted] = assign_splits(rows, seed=config.seed, fractions=fractions, other_cancers=other_cancers)["split"]
    return examples.assign(split=splits)


def _find_fitting_rows(examples: pd.DataFrame, fold: Fold) -> np.ndarray:
    """A patient may have visited two clinics. The fold that holds out one may not fit on the visit to the other."""
    return ~examples["group"].isin(examples["group"][fold.is_held_out]).to_numpy()
