"""Selects the lesions that an experiment cross-validates on, and those that it reserves for the segmenter.

Test and calibration images are never decoded. Their files are only hashed, to exclude identical files.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from mdjax.config import Config
from mdjax.data.checks import check_examples
from mdjax.data.datasets import report_problems, select_columns
from mdjax.data.examples import read_examples_and_problems
from mdjax.data.groups import find_groups
from mdjax.data.overlap import match_lesions
from mdjax.data.splits import assign_group_folds, assign_splits
from mdjax.errors import InputError
from mdjax.experiments.experiment_config import ExperimentConfig
from mdjax.experiments.folds import require_fold_lesions
from mdjax.runs.run_datasets import FITTING_SPLITS, drop_overlapping_lesions, hash_examples, require_diagnoses
from mdjax.system.checksums import hash_file

logger = logging.getLogger(__name__)

SplitUnit = Literal["lesion", "image"]


class DataPaths(NamedTuple):
    data: Path
    splits: Path | None
    veil_data: Path | None
    segmentation_data: Sequence[Path]
    test_data: Sequence[Path]


class MaskSet(NamedTuple):
    path: Path
    examples: pd.DataFrame
    held_out: float

    def assign_splits(self, config: Config) -> pd.DataFrame:
        """Returns `examples` with a `split` of "train", "validation", or "test" for the `held_out` fraction."""
        fractions = {"validation": config.splits.validation * (1 - self.held_out), "test": self.held_out}
        try:
            return assign_splits(self.examples, seed=config.seed, fractions=fractions, calibrate=False)
        except InputError as error:
            raise InputError(f"{self.path}: cannot train a segmenter on {len(self.examples)} masks: {error}") from None


class ExperimentDatasets(NamedTuple):
    path: Path
    examples: pd.DataFrame
    """The cross-validated examples. They share no lesion with `mask_sets` or `veil`."""
    mask_sets: list[MaskSet]
    test_sets: list[MaskSet]
    veil: pd.DataFrame | None
    """The veil classifier's separate dataset, with a `split` column."""
    notes: list[str]

    def compute_digests(self) -> dict[str, list[str]]:
        return {
            "main": [hash_examples(self.examples)],
            "segmentation": [hash_examples(mask_set.examples) for mask_set in self.mask_sets],
            "test": [hash_examples(mask_set.examples) for mask_set in self.test_sets],
            "veil": [] if self.veil is None else [hash_examples(self.veil)],
        }

    def get_mask_sets(self) -> list[MaskSet]:
        if not self.mask_sets:
            raise InputError(f"{self.path}: has too few masks to train on. Pass --segmentation-data.")
        return self.mask_sets

    def create_folds(self, config: Config, count: int, by: SplitUnit) -> list[pd.DataFrame]:
        """Returns, for each of `count` folds, `examples` with a `split` of "scored", "train" or "validation"."""
        self._require_lesions(2 * count)
        fold_indices = assign_group_folds(
            self.examples["group" if by == "lesion" else "image"], self.examples["melanoma"], count, config.seed
        )
        return [_assign_fold_splits(self.examples, fold_indices == index, config, by) for index in range(count)]

    def create_single_split(self, config: Config, scored_fraction: float) -> pd.DataFrame:
        self._require_lesions(4)
        is_scored = sample_lesions(self.examples, scored_fraction, config.seed, config.splits.by)
        return _assign_fold_splits(self.examples, is_scored, config, config.splits.by)

    def _require_lesions(self, count: int) -> None:
        require_diagnoses(self.path, self.examples)
        require_fold_lesions(self.path, self.examples, count, "the folds", self.notes)


def read_experiment_datasets(spec: ExperimentConfig, paths: DataPaths) -> ExperimentDatasets:
    """Reads and checks the datasets, and removes every lesion that would be both trained on and scored."""
    config, notes = spec.config, []
    main = _read_without_decoding(paths.data, dict(config.columns))
    main = assign_splits(
        main,
        seed=config.seed,
        fractions={"validation": 0},
        split_file=paths.splits,
        by=config.splits.by,
        calibrate=False,
    )
    is_usable = main["split"].isin(FITTING_SPLITS)
    held_out = main[~is_usable]
    examples = _decode_and_group(paths.data, _select_rows(main, is_usable).drop(columns="stated_split"))
    if len(held_out):
        notes.append(
            f"The {len(held_out):,} images of the {' and '.join(sorted(set(held_out['split'])))} part are unused."
        )
    if (examples[["lesion", "patient"]] == "").all(axis=None):
        notes.append("The data has no lesion or patient ids, so photos of one lesion can fall on both sides of a fold.")

    def read_auxiliary_dataset(path: Path, annotation: Literal["masks", "veil labels"]) -> pd.DataFrame:
        auxiliary = _read_without_decoding(path, select_columns(path, dict(config.columns)))
        auxiliary = _select_rows(
            auxiliary, auxiliary["mask_path"] != "" if annotation == "masks" else auxiliary["veil"].notna()
        )
        if auxiliary.empty:
            raise InputError(f"{path}: has no {annotation}.")
        return _decode_and_group(
            path, drop_overlapping_lesions(path, auxiliary, held_out, "calibration or test", notes)
        )

    mask_sets = [
        MaskSet(path, read_auxiliary_dataset(path, "masks"), spec.design.segmenters.held_out)
        for path in paths.segmentation_data
    ]
    masked = examples[examples["mask_path"] != ""]
    if config.segmenter and not mask_sets and masked["group"].nunique() > 2:
        is_reserved = sample_lesions(masked, spec.design.set_aside, config.seed)
        mask_sets = [MaskSet(paths.data, _select_rows(masked, is_reserved), 0)]
    for mask_set in mask_sets:
        if len(examples) and (is_overlapping := match_lesions(examples, mask_set.examples)).any():
            count = is_overlapping.sum()
            notes.append(f"{count:,} images show lesions that are set aside for the segmenter, and are in no fold.")
            examples = _select_rows(examples, ~is_overlapping)

    veil = None
    if paths.veil_data:
        veil = read_auxiliary_dataset(paths.veil_data, "veil labels")
        veil = drop_overlapping_lesions(paths.veil_data, veil, examples, "cross-validation", notes)
        veil = assign_splits(
            veil, seed=config.seed, fractions={"validation": config.splits.validation}, calibrate=False
        )
    test_sets = [MaskSet(path, read_auxiliary_dataset(path, "masks"), 1) for path in paths.test_data]
    return ExperimentDatasets(paths.data, examples, mask_sets, test_sets, veil, notes)


def sample_lesions(examples: pd.DataFrame, fraction: float, seed: int, by: SplitUnit = "lesion") -> np.ndarray:
    """Returns a boolean mask of the images of a random `fraction` of the lesions, stratified by diagnosis."""
    examples = examples.drop(columns="stated_split", errors="ignore").reset_index(drop=True)
    assigned = assign_splits(examples, seed=seed, fractions={"validation": fraction}, by=by, calibrate=False)
    return (assigned["split"] == "validation").to_numpy()


def _assign_fold_splits(examples: pd.DataFrame, is_scored: np.ndarray, config: Config, by: SplitUnit) -> pd.DataFrame:
    """Assigns the "scored" split, and divides the other examples into "train" and "validation"."""
    split = np.full(len(examples), "scored", object)
    is_validation = sample_lesions(examples[~is_scored], config.splits.validation, config.seed, by)
    split[~is_scored] = np.where(is_validation, "validation", "train")
    return examples.assign(split=split)


def _read_without_decoding(path: Path, columns: dict[str, str]) -> pd.DataFrame:
    """Reads the table and hashes the files, without decoding any image."""
    examples, problems = read_examples_and_problems(path, columns=columns or None)
    report_problems(problems)
    return examples.assign(digest=examples["path"].map(hash_file))


def _decode_and_group(path: Path, examples: pd.DataFrame) -> pd.DataFrame:
    """Decodes the images, to report corrupt files before training and to group near-duplicates as one lesion."""
    if examples.empty:
        raise InputError(f"{path}: has no image outside the test and calibration splits.")
    logger.info(f"Checking {path}.")
    examples, problems = check_examples(examples)
    report_problems(problems)
    return examples.assign(group=find_groups(examples), split="train")


def _select_rows(examples: pd.DataFrame, is_selected: pd.Series | np.ndarray) -> pd.DataFrame:
    return examples[is_selected].reset_index(drop=True)
