"""Selects the examples that each network of a run may train on. No calibration or test lesion is among them.

Experiments use the same checks and the same removal of overlapping lesions.
"""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from mdjax.config import Config
from mdjax.data.datasets import read_datasets, select_columns, split_datasets
from mdjax.data.label_sets import get_allowed_classes
from mdjax.data.overlap import RECOGNITION_NOTE, match_fingerprints, match_lesions
from mdjax.data.problems import format_truncated_list
from mdjax.data.splits import assign_splits
from mdjax.errors import InputError
from mdjax.evaluation.calibration import MIN_LESIONS_TO_REFIT
from mdjax.evaluation.thresholds import compute_guaranteed_sensitivity, compute_min_lesion_count
from mdjax.runs.caching import hash_example_files
from mdjax.runs.source_models import SourceModels

logger = logging.getLogger(__name__)

FITTING_SPLITS = ["train", "validation"]
RECORDED_DIGEST = "recorded_digest"
"""A column that overrides `hash_examples` in a run started by mdjax 0.1."""


class RunDatasets(NamedTuple):
    """Tables of examples, each with a `split` column."""

    main: pd.DataFrame
    segmentation: pd.DataFrame | None
    veil: pd.DataFrame | None
    notes: list[str]

    def compute_digests(self) -> dict[str, str]:
        tables = {"main": self.main, "segmentation": self.segmentation, "veil": self.veil}
        return {name: hash_examples(table) for name, table in tables.items() if table is not None}


class AuxiliaryDataset(NamedTuple):
    """One network's separate data set, before it is split."""

    path: Path
    examples: pd.DataFrame


def require_labels(path: Path | str, examples: pd.DataFrame, config: Config) -> None:
    """Raises `InputError` unless every example has a diagnosis, and a mask if `config` needs supplied masks."""
    require_diagnoses(path, examples)
    if config.segmenter is None and config.needs_mask:
        require_masks(path, examples)


def require_diagnoses(path: Path | str, examples: pd.DataFrame) -> None:
    if len(images := examples.loc[examples["melanoma"].isna(), "image"]):
        raise InputError(f"{path}: has no diagnosis for {format_truncated_list(images)}.")


def require_masks(path: Path | str, examples: pd.DataFrame) -> None:
    if len(images := examples.loc[examples["mask_path"] == "", "image"]):
        raise InputError(
            f"{path}: has no mask for {format_truncated_list(images)}, and there is no [segmenter] to make one."
        )


def require_veil_classes(path: Path | str, examples: pd.DataFrame) -> None:
    class_counts = examples.groupby("split")["veil"].nunique()
    train_count, validation_count = (class_counts.get(split, 0) for split in FITTING_SPLITS)
    if train_count < 2 or validation_count < 1:
        raise InputError(
            f"{path}: needs lesions labelled with and without a blue-white veil. Expected 2 veil classes in train and "
            f"at least 1 in validation; got {train_count} and {validation_count}. Pass a larger --veil-data."
        )


def drop_overlapping_lesions(
    path: Path, examples: pd.DataFrame, excluded: pd.DataFrame, excluded_name: str, notes: list[str]
) -> pd.DataFrame:
    """Returns the `examples` of `path` that share no lesion with `excluded`, and appends the count to `notes`."""
    is_overlapping = match_lesions(examples, excluded)
    if is_overlapping.all():
        raise InputError(f"{path}: every image shares an id or a lesion with {excluded_name}. None can be used.")
    if count := is_overlapping.sum():
        notes.append(f"{count:,} images of {path.name} match {excluded_name} lesions, and were left out.")
    return examples[~is_overlapping].reset_index(drop=True)


def get_split_indices(examples: pd.DataFrame, split: str) -> np.ndarray:
    return np.flatnonzero(examples["split"] == split)


def read_run_datasets(
    source_models: SourceModels,
    examples: pd.DataFrame,
    split_files: Sequence[Path] = (),
    segmentation_data: Path | None = None,
    veil_data: Path | None = None,
    *,
    shared_ids: bool | None = None,
) -> RunDatasets:
    """Splits `examples`, the table from `read_datasets`, and selects the segmenter's and the veil classifier's data."""
    config, data = source_models.config, ", ".join(examples["dataset"].unique())
    notes = []
    if source_models.segmenter_source:
        notes.append("The data had no masks, so the segmenter is taken unchanged from another model.")
    segmentation, veil = read_auxiliary_datasets(config, segmentation_data, veil_data)
    require_labels(data, examples, config)
    is_seen = match_fingerprints(examples, source_models.training_fingerprints, shared_ids=shared_ids)
    fractions = {"validation": config.splits.validation, "test": config.splits.test}
    try:
        main = split_datasets(
            examples.assign(seen=is_seen),
            split_files,
            shared_ids=shared_ids,
            seed=config.seed,
            fractions=fractions,
            by=config.splits.by,
            other_cancers=bool(config.other_cancer_indices),
        )
        require_classes(data, main, config)
    except InputError as error:
        if not is_seen.any():
            raise
        raise InputError(
            f"{error} The model that this run builds on has seen {is_seen.sum():,} of these {len(is_seen):,} "
            "images, and those cannot be held out. To use them all, train without --from, and with masks or "
            "--segmentation-data."
        ) from None
    if source_models.training_fingerprints:
        logger.info(RECOGNITION_NOTE)
    for dataset, rows in examples[~is_seen].groupby("dataset", sort=False):
        notes += _describe_dropped_rows(Path(str(dataset)), rows, rows[rows["image"].isin(main["image"])])
    if is_seen.any():
        notes.append(
            f"{is_seen.sum():,} images show lesions that an earlier model has seen, and none of them is held out."
        )
    if (
        config.splits.test
        and not (main["split"] == "test").any()
        and (split_files or (examples["stated_split"] != "").any())
    ):
        logger.warning("The predefined split has no test part, so no test metrics are computed.")
    if config.splits.by == "image":
        notes.append("Split by image: lesions leak into calibration and test, so figures and the promise are inflated.")

    return create_run_datasets(data, source_models, main, segmentation, veil, notes)


def read_auxiliary_datasets(
    config: Config, segmentation_data: Path | None, veil_data: Path | None
) -> list[AuxiliaryDataset | None]:
    """Reads and checks the segmenter's and the veil classifier's separate data sets, in that order."""
    if segmentation_data and not config.segmenter:
        raise InputError(f"{segmentation_data}: would go unused, as the config has no [segmenter].")
    if veil_data and not _has_veil_classifier(config):
        raise InputError(f'{veil_data}: would go unused, as the config has no classifier with target = "veil".')
    return [
        None
        if path is None
        else AuxiliaryDataset(path, read_datasets([path], select_columns(path, dict(config.columns), config), config))
        for path in (segmentation_data, veil_data)
    ]


def create_run_datasets(
    name: str,
    source_models: SourceModels,
    main: pd.DataFrame,
    segmentation_data: AuxiliaryDataset | None,
    veil_data: AuxiliaryDataset | None,
    notes: list[str],
) -> RunDatasets:
    """Selects the segmenter's and the veil classifier's data, without the lesions that the split `main` holds out."""
    config, segmentation, veil = source_models.config, None, None
    if config.segmenter and not source_models.segmenter_source:
        masked = _split_auxiliary_dataset(main, segmentation_data, config, notes) if segmentation_data else main
        if (segmentation := select_masked_examples(masked)) is None:
            path = segmentation_data.path if segmentation_data else name
            raise InputError(f"{path}: has too few masks to train on. Pass --segmentation-data.")
    if _has_veil_classifier(config) and (veil_data or main["veil"].notna().any()):
        veil = _split_auxiliary_dataset(main, veil_data, config, notes) if veil_data else main
        require_veil_classes(veil_data.path if veil_data else name, veil)
        if veil_data and not config.segmenter and config.needs_mask:
            require_masks(veil_data.path, veil)
    elif _has_veil_classifier(config):
        notes.append("The data had no veil labels, so this model has no blue-white veil classifier.")
    return RunDatasets(main, segmentation, veil, notes)


def select_masked_examples(examples: pd.DataFrame) -> pd.DataFrame | None:
    """Returns the train and validation examples that have a mask, or None unless both splits have one."""
    masked = examples[(examples["mask_path"] != "") & examples["split"].isin(FITTING_SPLITS)]
    return masked if masked["split"].nunique() == len(FITTING_SPLITS) else None


def warn_about_small_splits(examples: pd.DataFrame, source_models: SourceModels) -> None:
    """Logs the consequences of a validation or calibration split with too few melanoma lesions."""
    settings = source_models.config.threshold.model_dump()
    lesion_counts = examples[examples["melanoma"].to_numpy(bool)].groupby("split")["group"].nunique()
    if source_models.should_keep_committee(examples):
        logger.info(
            f"Validation has fewer than {MIN_LESIONS_TO_REFIT} lesions of a class, "
            "so the committee and the probabilities stay those of the source model."
        )
    elif lesion_counts["validation"] < MIN_LESIONS_TO_REFIT:
        logger.warning(
            f"validation has only {lesion_counts['validation']} melanoma lesions, "
            "so the probabilities that are fitted on it are imprecise."
        )
    sensitivity = compute_guaranteed_sensitivity(lesion_counts["calibration"], **settings)
    if sensitivity < settings["sensitivity"]:
        logger.warning(
            f"calibration has {lesion_counts['calibration']} melanoma lesions, so the guaranteed sensitivity "
            f"will be {sensitivity:.1%}. {settings['sensitivity']:.1%} needs {compute_min_lesion_count(**settings)}."
        )


def _has_veil_classifier(config: Config) -> bool:
    return any(classifier.target == "veil" for classifier in config.classifiers)


def _split_auxiliary_dataset(
    main: pd.DataFrame, dataset: AuxiliaryDataset, config: Config, notes: list[str]
) -> pd.DataFrame:
    """Splits one network's separate dataset, without the lesions that `main` holds out."""
    path, examples = dataset
    held_out = main[~main["split"].isin(FITTING_SPLITS)]
    examples = drop_overlapping_lesions(path, examples, held_out, "calibration or test", notes)
    fractions = {"validation": config.splits.validation, "test": 0}
    split_examples = assign_splits(examples, seed=config.seed, fractions=fractions, calibrate=False)
    notes += _describe_dropped_rows(path, examples, split_examples)
    if (is_held_out := ~split_examples["split"].isin(FITTING_SPLITS)).any():
        notes.append(f"{is_held_out.sum()} images of {path.name} are held out by its own split, and were left out.")
    split_examples = split_examples[~is_held_out].reset_index(drop=True)
    split_examples.loc[match_lesions(split_examples, main[main["split"] == "validation"]), "split"] = "validation"
    return split_examples


def _describe_dropped_rows(path: Path, before: pd.DataFrame, after: pd.DataFrame) -> list[str]:
    """Returns a note if `assign_splits` dropped any rows, and otherwise an empty list."""
    count = len(before) - len(after)
    note = f"Images of {path.name} left out, as their lesion is also in another data set or a held-out part: {count}."
    return [note] if count else []


def require_classes(path: str, examples: pd.DataFrame, config: Config) -> None:
    if len(unmapped := examples[~get_allowed_classes(examples, config).any(axis=1)]):
        raise InputError(
            f"{path}: the diagnosis of {format_truncated_list(unmapped['image'])} is none of "
            f"{', '.join(config.classes)}. Add {format_truncated_list(unmapped['label'].unique())} to the config's "
            "classes, or map it in [label_map]."
        )
    lesion_counts = examples.groupby(["split", "melanoma"])["group"].nunique()
    min_counts = {"train": (1, 1), "validation": (1, 1), "calibration": (0, 1)}
    for split, counts in min_counts.items():
        for melanoma, min_count in zip((False, True), counts, strict=True):
            if (actual_count := lesion_counts.get((split, melanoma), 0)) < min_count:
                class_name = "melanoma" if melanoma else "other"
                raise InputError(
                    f"{path}: the {split} part has {actual_count} {class_name} lesions and needs {min_count}. "
                    "Add examples, or change [splits]."
                )


def hash_examples(examples: pd.DataFrame) -> str:
    """Returns a digest of the labels, groups, splits and file contents of `examples`."""
    if RECORDED_DIGEST in examples:
        return examples[RECORDED_DIGEST].iloc[0]
    labels = examples[["image", "diagnosis", "melanoma", "veil", "group", "split"]].to_csv(index=False)
    return hashlib.sha256((labels + hash_example_files(examples)).encode()).hexdigest()[:16]
