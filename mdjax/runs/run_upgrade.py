"""Resumes a run of mdjax 0.1, which had other rules for near-duplicates, splits and tuning configs."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import pandas as pd

from mdjax.config import Config
from mdjax.data.examples import get_class_names
from mdjax.data.groups import find_groups
from mdjax.runs.run_datasets import RECORDED_DIGEST, RunDatasets
from mdjax.runs.run_record import EXAMPLES_FILE, read_record


def describe_examples(examples: pd.DataFrame) -> dict[str, str]:
    """Returns the content of `examples.json`: the class, split and file hash of each image."""
    file_hashes = examples["digest"].str[:8]
    descriptions = get_class_names(examples) + " in " + examples["split"] + " with file hash " + file_hashes
    return dict(zip(examples["image"], descriptions, strict=True))


def read_recorded_config(directory: Path, source_config: Config) -> Config | None:
    """Returns the config of the run that mdjax 0.1 started in `directory`, or None if it holds no such run.

    `train --from` without a config resumes with this one, as mdjax 0.1 derived other epochs and classes from
    `source_config`, the source model's.
    """
    record = read_record(directory)
    if not record.predates_checksums or "start" not in record.recipe.get("models", {}):
        return None
    settings = record.recipe["config"]
    classifiers = list(settings["classifiers"].values())
    return Config.model_validate(settings | {"classifiers": classifiers, "report": source_config.report})


def read_or_restore_datasets(
    directory: Path,
    examples: pd.DataFrame,
    split_files: Sequence[Path],
    read_datasets: Callable[[pd.DataFrame, Sequence[Path]], RunDatasets],
) -> RunDatasets:
    """Returns `read_datasets(examples, split_files)`, or the recorded split of an mdjax 0.1 run on this data."""
    datasets, record = read_datasets(examples, split_files), read_record(directory)
    if not record.predates_checksums or datasets.compute_digests().items() <= record.recipe.get("data", {}).items():
        return datasets
    with suppress(FileNotFoundError, ValueError):  # The data has changed, and `open_run` lists the differences.
        recorded_examples = json.loads((directory / EXAMPLES_FILE).read_bytes())
        is_in_run = examples["image"].isin([*recorded_examples, *datasets.main["image"]])
        examples = examples[is_in_run].reset_index(drop=True)
        recorded_datasets = read_datasets(examples.assign(copy_of=""), [directory / "splits.csv"])
        has_same_test = not split_files or _get_test_images(datasets) <= _get_test_images(recorded_datasets)
        if has_same_test and describe_examples(recorded_datasets.main) == recorded_examples:
            return _restore_digests(recorded_datasets, examples, record.recipe["data"])
    return datasets


def _get_test_images(datasets: RunDatasets) -> set[str]:
    return set(datasets.main.loc[datasets.main["split"] == "test", "image"])


def _restore_digests(datasets: RunDatasets, examples: pd.DataFrame, digests: dict[str, str]) -> RunDatasets:
    """Returns `datasets` with the recorded `digests` and today's groups of near-duplicates.

    The recorded digests cover the earlier groups, so they can be verified only for data without near-duplicates.
    """
    copy_ids = datasets.main["image"].map(examples.set_index("image")["copy_of"])
    has_copy, tables = copy_ids != "", {}
    for name, digest in datasets.compute_digests().items():
        table = getattr(datasets, name)
        is_unverifiable = name in digests and (has_copy.any() or (table["copy_of"] != "").any())
        tables[name] = table.assign(**{RECORDED_DIGEST: digests[name] if is_unverifiable else digest})
    main = tables["main"].assign(copy_of=copy_ids.mask(has_copy, copy_ids + "/" + datasets.main["split"]))
    notes = ["The run keeps the split that mdjax 0.1 made."]
    if leaked_count := (has_copy & (main["split"].groupby(copy_ids).transform("nunique") > 1)).sum():
        notes.append(
            f"{leaked_count:,} images have a copy in another split, which inflates the metrics. Train in a new run."
        )
    return datasets._replace(**tables | {"main": main.assign(group=find_groups(main))}, notes=[*datasets.notes, *notes])
