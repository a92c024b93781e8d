"""Assigns examples to train, validation, calibration and test, so that each lesion is in one split."""

from collections.abc import Mapping
from itertools import compress
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from mdjax.data.groups import find_groups
from mdjax.data.label_sets import is_other_cancer
from mdjax.data.predefined_splits import LEFT_OUT, get_predefined_splits
from mdjax.data.problems import raise_first_error
from mdjax.errors import InputError
from mdjax.system.files import write_csv

# The minimum melanoma counts at which a threshold for 90% sensitivity, at 95% confidence, may miss two, one or none.
_CALIBRATION_SIZES = (61, 46, 29)
_CALIBRATION_NEGATIVE_FRACTION = 0.02


def assign_splits(
    examples: pd.DataFrame,
    *,
    seed: int,
    fractions: Mapping[str, float],
    split_file: Path | None = None,
    by: Literal["lesion", "image"] = "lesion",
    calibrate: bool = True,
    other_cancers: bool = False,
    is_partial: bool = False,
) -> pd.DataFrame:
    """Returns `examples` with the columns `group` (see `find_groups`) and `split`, one of `SPLITS`.

    `split_file`, or else the predefined split, is kept. If it lacks validation or calibration, they are sampled from
    its train split. Of near-duplicates in two of its splits, those in the earlier one are dropped. Rows with a true
    `seen` column, which a source model was fitted on, stay in train, or are dropped if the given split holds them out.

    Args:
        fractions: The fractions of "validation" and "test".
        by: The sampling unit. "image" lets a lesion leak across splits, and is only for comparison with the papers.
        calibrate: Whether to sample calibration melanomas, from each source that has validation examples.
        other_cancers: Whether calibration takes other cancers too.
        is_partial: Whether `examples` is one of several data sets, and so may lack a train or a validation split.
    """
    validation_fraction, test_fraction = fractions["validation"], fractions.get("test", 0)
    if min(validation_fraction, test_fraction) < 0 or validation_fraction + test_fraction >= 1:
        raise InputError(f"fractions must be non-negative and sum to less than 1; got {dict(fractions)}.")
    examples = examples.assign(group=find_groups(examples), split="train", seen=examples.get("seen", False))
    predefined_splits, problems = get_predefined_splits(
        examples, split_file and Path(split_file), whole_groups=by == "lesion"
    )
    raise_first_error(problems)
    if predefined_splits is not None:
        examples = examples.assign(split=predefined_splits)
        if (is_dropped := (predefined_splits == LEFT_OUT) | (examples["seen"] & (predefined_splits != "train"))).any():
            examples = examples[~is_dropped].reset_index(drop=True)
        if validation_fraction and not is_partial and not (predefined_splits == "train").any():
            source = split_file or "The predefined split"
            raise InputError(f"{source}: puts none of these images in train.")

    unit = examples["group" if by == "lesion" else "image"]
    is_available = (examples["split"] == "train") & ~examples.pop("seen")
    train_units = _shuffle_strata(examples[is_available], unit, seed)
    counts = train_units["positive"].value_counts()
    sampled_fractions = {"test": test_fraction if predefined_splits is None else 0, "validation": validation_fraction}
    # Validation goes first, because a class with two lesions needs it more than it needs test.
    for split in ("validation", "test", "calibration"):
        if (examples["split"] == split).any():
            continue
        if split != "calibration":
            sampled_units = _sample_units(
                train_units,
                {positive: _compute_sample_size(sampled_fractions[split], count) for positive, count in counts.items()},
            )
        elif calibrate and examples["melanoma"].notna().any():
            sampled_units = _sample_calibration_units(
                train_units, set(examples.loc[examples["split"] == "validation", "source"]), other_cancers
            )
        else:
            continue
        examples.loc[unit.isin(sampled_units), "split"] = split
        train_units = train_units.drop(sampled_units)
    if validation_fraction and not is_partial and not (examples["split"] == "validation").any():
        raise InputError("Too few separate lesions or patients for a validation split. Add more examples.")
    return examples


def write_splits(examples: pd.DataFrame, path: Path) -> None:
    """Writes the columns `image` and `split` as a split file for `assign_splits`."""
    write_csv(Path(path), examples[["image", "split"]])


def assign_group_folds(groups: ArrayLike, labels: ArrayLike, folds: int, seed: int) -> NDArray[np.int_]:
    """Returns a fold index for each row. Whole groups are assigned round-robin by class, so a class may be tiny.

    >>> assign_group_folds(["a", "a", "b"], [0, 0, 1], 2, seed=0).tolist()
    [0, 0, 1]
    """
    group_labels = pd.Series(np.asarray(labels)).groupby(np.asarray(groups)).max()
    order = group_labels.sample(frac=1, random_state=seed).sort_values(kind="stable").index
    return order.get_indexer(np.asarray(groups)) % folds


def _shuffle_strata(examples: pd.DataFrame, unit: pd.Series, seed: int) -> pd.DataFrame:
    """Returns a row per unit, sorted by stratum and shuffled within it. `positive` is melanoma, or else the veil."""
    positive = examples["melanoma" if examples["melanoma"].notna().any() else "veil"]
    strata = examples[["source", "diagnosis"]].assign(
        positive=positive.fillna(False), veil=examples["veil"].fillna(False), other_cancer=is_other_cancer(examples)
    )
    shuffled = strata.groupby(unit).max().sample(frac=1, random_state=seed)
    return shuffled.sort_values(["positive", "diagnosis", "veil"], kind="stable")


def _sample_units(train_units: pd.DataFrame, sizes: Mapping[bool, int]) -> list[str]:
    """Returns `sizes` units of each class, evenly spaced to keep the strata's proportions. At least one is left."""
    sampled_units: list[str] = []
    for positive, size in sizes.items():
        units = train_units.index[train_units["positive"] == positive]
        size = min(size, len(units) - 1)
        sampled_units += [units[int((step + 0.5) * len(units) / size)] for step in range(size)]
    return sampled_units


def _sample_calibration_units(train_units: pd.DataFrame, validated_sources: set[str], other_cancers: bool) -> list[str]:
    """Returns the calibration units of each source in `validated_sources`.

    A source that a predefined split only trains on gives none, as its author may know that it overlaps another.
    """
    eligible = train_units[train_units["source"].isin(validated_sources)] if validated_sources else train_units
    sources = [units for _, units in eligible.groupby("source")]
    # Sources that are too small for a separate guarantee are sampled as one.
    is_large = [units["positive"].sum() > 2 * min(_CALIBRATION_SIZES) for units in sources]
    large_sources = list(compress(sources, is_large))
    remainder = eligible.drop([unit for units in large_sources for unit in units.index])
    sampled_units: list[str] = []
    for units in [*large_sources, remainder]:
        is_cancer = units["other_cancer"] & ~units["positive"] & other_cancers
        for subset in (units[~is_cancer], units[is_cancer].assign(positive=True)):
            sampled_units += _sample_units(subset, _compute_calibration_sizes(subset))
    return sampled_units


def _compute_sample_size(fraction: float, count: int) -> int:
    return max(1, round(fraction * count)) if fraction else 0


def _compute_calibration_sizes(train_units: pd.DataFrame) -> dict[bool, int]:
    """Returns the number of positive and negative units to take from `train_units` for calibration."""
    melanoma_count = int(train_units["positive"].sum())
    if melanoma_count < 2:
        return {}
    size = next(
        (size for size in _CALIBRATION_SIZES if size < melanoma_count / 2), _compute_sample_size(1 / 3, melanoma_count)
    )
    return {
        True: max(size, melanoma_count // 10),
        False: _compute_sample_size(_CALIBRATION_NEGATIVE_FRACTION, len(train_units) - melanoma_count),
    }
