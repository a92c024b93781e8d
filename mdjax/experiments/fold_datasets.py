"""Selects what each fold of `cross-validate` fits on and scores. Every fold is validated before any is trained."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mdjax.config import Config
from mdjax.data.datasets import split_datasets
from mdjax.data.group_columns import normalize_group_value, read_group_columns
from mdjax.data.groups import describe_grouping
from mdjax.data.overlap import match_fingerprints
from mdjax.errors import InputError
from mdjax.experiments.folds import (
    DEFAULT_FOLD_COUNT,
    UNUSED,
    assign_fold_splits,
    create_stratified_folds,
    create_value_folds,
)
from mdjax.runs.run_datasets import (
    AuxiliaryDataset,
    RunDatasets,
    create_run_datasets,
    drop_overlapping_lesions,
    read_auxiliary_datasets,
    require_classes,
    require_labels,
    select_masked_examples,
)
from mdjax.runs.source_models import SourceModels, borrow_segmenter


class FoldPlan(NamedTuple):
    source_models: SourceModels
    folds: dict[str, RunDatasets]
    """By name. Each `main` has the same rows, and its "test" split is the one to score."""
    left_out: dict[str, int]
    """The numbers of images that no fold scores, by reason."""
    notes: list[str]


def plan_folds(
    name: str,
    source_models: SourceModels,
    examples: pd.DataFrame,
    *,
    split_files: Sequence[Path] = (),
    fold_count: int | None = None,
    fold_values: pd.Series | None = None,
    segmentation_data: Path | None = None,
    veil_data: Path | None = None,
    shared_ids: bool | None = None,
) -> FoldPlan:
    """Returns the data sets of each fold. `examples` is from `read_datasets`, and `name` describes it in errors.

    With `fold_values`, a named column of `read_group_columns`, each fold holds out whole values.
    """
    config = source_models.config
    require_labels(name, examples, config)
    auxiliary_datasets = read_auxiliary_datasets(config, segmentation_data, veil_data)
    is_seen = match_fingerprints(examples, source_models.training_fingerprints, shared_ids=shared_ids)
    examples = examples.assign(is_seen=is_seen, fold_value="all" if fold_values is None else fold_values)
    given = split_datasets(
        examples, split_files, shared_ids=shared_ids, seed=config.seed, fractions={"validation": 0}, calibrate=False
    )
    is_test = given["split"] == "test"
    main = given[~is_test & (given["fold_value"] != "")].reset_index(drop=True)
    left_out = {
        "test": int(is_test.sum()),
        "duplicates": len(examples) - len(given),
        "unknown_group": int((~is_test).sum()) - len(main),
        "seen": int(main["is_seen"].sum()),
    }
    column = None if fold_values is None else str(fold_values.name)
    notes = _describe_left_out(left_out, column)
    if column is None:
        folds = create_stratified_folds(name, main, fold_count or DEFAULT_FOLD_COUNT, config.seed, notes)
    else:
        folds = create_value_folds(name, main, column, fold_count, config.seed, notes)
    tables = {fold.name: assign_fold_splits(main, fold, config) for fold in folds}
    notes += _describe_group_overlap(tables, column) if column else []
    if config.splits.by == "image":
        notes.append('splits.by = "image" is ignored, as it would put scored lesions in training.')

    if not segmentation_data and _should_keep_segmenter(source_models, list(tables.values())):
        source_models = borrow_segmenter(source_models)
    if source_models.segmenter_source:
        notes.append("There are too few masks to train on, so every fold takes another model's segmenter unchanged.")
    auxiliary_datasets = [
        dataset and dataset._replace(examples=drop_overlapping_lesions(*dataset, given[is_test], "test", notes))
        for dataset in auxiliary_datasets
    ]
    auxiliary_datasets = [dataset and _add_fold_values(dataset, column, config) for dataset in auxiliary_datasets]
    datasets = {
        fold_name: _create_fold_datasets(f'{name}, fold "{fold_name}"', source_models, table, auxiliary_datasets)
        for fold_name, table in tables.items()
    }
    return FoldPlan(source_models, datasets, left_out, [*notes, *_merge_fold_notes(datasets), describe_grouping(main)])


def _add_fold_values(dataset: AuxiliaryDataset, column: str | None, config: Config) -> AuxiliaryDataset:
    examples = dataset.examples
    values = read_group_columns(examples, dict(config.columns), [column], allow_empty=True)[column] if column else ""
    return dataset._replace(examples=examples.assign(fold_value=values))


def _create_fold_datasets(
    name: str, source_models: SourceModels, main: pd.DataFrame, auxiliary_datasets: Sequence[AuxiliaryDataset | None]
) -> RunDatasets:
    require_classes(name, main, source_models.config)
    notes: list[str] = []
    segmentation, veil = (
        dataset and _drop_held_out_values(name, dataset, main, notes) for dataset in auxiliary_datasets
    )
    return create_run_datasets(name, source_models, main, segmentation, veil, notes)


def _drop_held_out_values(
    name: str, dataset: AuxiliaryDataset, main: pd.DataFrame, notes: list[str]
) -> AuxiliaryDataset:
    """A clinic or a camera that is held out must not return through the segmenter's or the veil classifier's data."""
    is_held_out, is_dropped = main["split"].isin(["test", UNUSED]), pd.Series(False, dataset.examples.index)
    for column in ("source", "fold_value"):
        values = main[column].map(normalize_group_value)
        held_out_values = set(values[is_held_out]) - {"", *values[~is_held_out]}
        is_dropped |= dataset.examples[column].map(normalize_group_value).isin(held_out_values)
    if is_dropped.all():
        raise InputError(f"{name}: every image of {dataset.path} is from the source or the group that is held out.")
    if is_dropped.any():
        notes.append(
            f"{is_dropped.sum():,} images of {dataset.path.name} are from the held-out source or group, and unused."
        )
    return dataset._replace(examples=dataset.examples[~is_dropped].reset_index(drop=True))


def _should_keep_segmenter(source_models: SourceModels, tables: Sequence[pd.DataFrame]) -> bool:
    """Returns whether a fold has too few masks, as when one clinic has them all, and the source model can stand in."""
    source_model = source_models.source_model
    can_borrow = source_models.config.segmenter and source_model and source_model.card.config.segmenter
    return bool(can_borrow) and any(select_masked_examples(table) is None for table in tables)


def _describe_left_out(counts: dict[str, int], column: str | None) -> list[str]:
    reasons = {
        "test": "of the given test split are in no fold",
        "duplicates": "are left out, as their lesion is also in another data set or a held-out split",
        "unknown_group": f'have no value of "{column}" and are left out, as they could belong to any fold',
        "seen": "show lesions that an earlier model has seen, so they may be trained on but are never scored",
    }
    return [f"{count:,} images {reasons[reason]}." for reason, count in counts.items() if count]


def _describe_group_overlap(tables: dict[str, pd.DataFrame], column: str) -> list[str]:
    notes = []
    for name, table in tables.items():
        is_held_out = table["fold_value"].isin(table.loc[table["split"] == "test", "fold_value"])
        if count := (is_held_out & table["is_seen"]).sum():
            notes.append(f'Fold "{name}" is not a new {column}: an earlier model has seen {count:,} of its images.')
        if count := (~is_held_out & (table["split"] == UNUSED)).sum():
            notes.append(
                f'Fold "{name}" does not fit on {count:,} images of another {column}, as they share a lesion, a '
                "patient id or their content with its own."
            )
    return notes


def _merge_fold_notes(folds: dict[str, RunDatasets]) -> list[str]:
    """Returns the notes that all folds have, once, and then the others with their fold's name."""
    first_notes = next(iter(folds.values())).notes
    shared = [note for note in first_notes if all(note in datasets.notes for datasets in folds.values())]
    return shared + [
        f'Fold "{name}": {note}' for name, datasets in folds.items() for note in datasets.notes if note not in shared
    ]
