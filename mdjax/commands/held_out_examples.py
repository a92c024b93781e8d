"""Selects the examples that a trained model may be evaluated or calibrated on."""

import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from mdjax.config import Config
from mdjax.data.datasets import (
    Paths,
    convert_to_paths,
    describe_paths,
    find_dataset_groups,
    read_datasets,
    split_datasets,
)
from mdjax.data.overlap import match_fingerprints
from mdjax.data.predefined_splits import SPLITS, parse_split_name
from mdjax.errors import InputError

logger = logging.getLogger(__name__)


class Selection(NamedTuple):
    """A subset of a data set. It keeps the other rows, which may link a lesion to one in a model's training data."""

    all_examples: pd.DataFrame
    is_selected: np.ndarray

    @property
    def examples(self) -> pd.DataFrame:
        return self.all_examples[self.is_selected]

    def exclude_fingerprints(self, fingerprints: Iterable[str], *, shared_ids: bool | None = None) -> Self:
        is_match = match_fingerprints(self.all_examples, fingerprints, shared_ids=shared_ids)
        return self._replace(is_selected=self.is_selected & ~is_match)

    def count_excluded(self, superset: Self) -> tuple[int, int]:
        """Returns the numbers of images and of lesions that `superset` selects and this does not."""
        groups = self.all_examples["group"][superset.is_selected & ~self.is_selected]
        return len(groups), groups.nunique()


def select_split(
    data: Paths,
    columns: Mapping[str, str] | None,
    splits: Paths | None,
    part: str | None,
    *,
    default: str,
    config: Config | None = None,
    shared_ids: bool | None = None,
    keep_unreadable: bool = False,
) -> Selection:
    """Selects the split `part`, or `default`, of the files `splits` or of the data's split column.

    With neither `splits` nor `part`, it selects every row, unless `default` is "calibration": that excludes the data's
    test split, and selects only its calibration split if it has one. Labels follow the label set of `config`.
    """
    if part is not None and part not in SPLITS:
        raise InputError(f'part must be one of {", ".join(SPLITS)}; got "{part}".')
    examples = read_datasets(convert_to_paths(data), columns, config, keep_unreadable=keep_unreadable)
    split_files = convert_to_paths(splits)
    if not split_files and part is None:
        examples = examples.assign(group=find_dataset_groups(examples, shared_ids=shared_ids))
        is_selected = _find_calibration_rows(examples) if default == "calibration" else np.ones(len(examples), bool)
        return Selection(examples, is_selected)
    # A lesion may span splits here, since training data is excluded afterwards, by lesion.
    examples = split_datasets(
        examples, split_files, shared_ids=shared_ids, seed=0, fractions={"validation": 0}, by="image", calibrate=False
    )
    if not (is_selected := (examples["split"] == (part or default)).to_numpy()).any():
        advice = "Select another with --part." if splits else "Pass a split file with --splits."
        raise InputError(f"{describe_paths(splits or data)}: has no {part or default} split. {advice}")
    return Selection(examples, is_selected)


def _find_calibration_rows(examples: pd.DataFrame) -> np.ndarray:
    stated_splits = examples["stated_split"].map(parse_split_name)
    is_selected = ~examples["group"].isin(examples.loc[stated_splits == "test", "group"])
    if (stated_splits == "calibration").any():
        is_selected &= stated_splits == "calibration"
    if excluded_count := (~is_selected).sum():
        logger.warning(f"{excluded_count:,} images are left out by the data's split column. --part selects a split.")
    return is_selected.to_numpy()
