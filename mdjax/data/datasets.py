"""Reads one or several data sets as one checked table, and splits it so that each lesion is in one split."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mdjax.config import Config
from mdjax.data.checks import check_data
from mdjax.data.details import ID_ROLES, METADATA_ROLES
from mdjax.data.examples import read_examples_and_problems, resolve_data_path
from mdjax.data.file_discovery import normalize_text
from mdjax.data.file_errors import assign_file_errors
from mdjax.data.groups import find_copies, find_groups, normalize_ids
from mdjax.data.label_sets import apply_label_set, get_custom_labels
from mdjax.data.layouts import find_available_columns
from mdjax.data.overlap import compute_dataset_fingerprints
from mdjax.data.predefined_splits import SPLITS, read_split_file
from mdjax.data.problems import Problem, format_truncated_list, raise_first_error
from mdjax.data.source_names import PUBLIC_ID
from mdjax.data.splits import assign_splits
from mdjax.data.tables import LABEL_ROLES
from mdjax.errors import InputError

logger = logging.getLogger(__name__)

Paths = str | Path | Iterable[str | Path]

_MAX_LOGGED_WARNINGS = 5


class _FileSplits(NamedTuple):
    splits: pd.Series  # The split of each example, or "" if the file has no row for it.
    has_prefixes: bool  # A run's splits.csv has prefixed ids, and a data set's split file has not.


def convert_to_paths(paths: Paths | None) -> list[Path]:
    return [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths or ())]


def describe_paths(paths: Paths) -> str:
    return ", ".join(map(str, convert_to_paths(paths)))


def report_problems(problems: Sequence[Problem]) -> None:
    """Logs the first warnings, which may explain an error, and then raises the first error."""
    warnings = [problem for problem in problems if problem.severity == "warning"]
    for warning in warnings[:_MAX_LOGGED_WARNINGS]:
        logger.warning(warning.message)
    if len(warnings) > _MAX_LOGGED_WARNINGS:
        logger.info(f"`mdjax check` lists {len(warnings) - _MAX_LOGGED_WARNINGS} more warnings.")
    raise_first_error(problems)


def read_checked_examples(
    path: Path, columns: Mapping[str, str] | None = None, config: Config | None = None, *, keep_unreadable: bool = False
) -> pd.DataFrame:
    """Returns the examples of one data set, labeled by the label set of `config`.

    Every file is decoded, so that a corrupt one raises `InputError` before training starts. With
    `keep_unreadable`, its example stays instead, with the message under `error`.
    """
    logger.info(f"Checking {path}.")
    custom_labels = get_custom_labels(config) if config else None
    examples, problems = check_data(path, columns=columns or None, custom_labels=custom_labels)
    if keep_unreadable:
        examples, problems = assign_file_errors(examples, problems)
    report_problems(problems)
    return apply_label_set(examples, config) if config else examples


def read_datasets(
    paths: Sequence[Path], columns: Mapping[str, str] | None, config: Config | None, *, keep_unreadable: bool = False
) -> pd.DataFrame:
    """Returns the examples of all `paths`, with unique image ids, and the path of each under `dataset`.

    Of several data sets, each is the `source` of its rows that name none, and an id that two use for different files
    gets the data set's name as a `prefix`.
    """
    if len({path.resolve() for path in paths}) < max(len(paths), 1):
        raise InputError(f"data must name one or more distinct data sets; got {list(map(str, paths))}.")
    if len(paths) == 1:
        examples = read_checked_examples(paths[0], columns, config, keep_unreadable=keep_unreadable)
        return examples.assign(dataset=str(paths[0]), prefix="")
    selections = [select_columns(path, dict(columns or {}), config) for path in paths]
    for role, column_name in (columns or {}).items():
        if column_name and not any(role in selection for selection in selections):
            raise InputError(f'None of {describe_paths(paths)} has the {role} column "{column_name}".')
    tables = []
    for path, name, selection in zip(paths, _name_datasets(paths), selections, strict=True):
        table = read_checked_examples(path, selection, config, keep_unreadable=keep_unreadable)
        tables.append(table.assign(dataset=str(path), source=table["source"].replace("", name), prefix=f"{name}_"))
    examples = pd.concat(tables, ignore_index=True)
    _require_consistent_labels(examples)
    is_id_shared = examples.groupby(examples["image"].map(normalize_text))["digest"].transform("nunique") > 1
    examples["prefix"] = examples["prefix"].where(is_id_shared, "")
    examples["image"] = examples["prefix"] + examples["image"]
    return examples.assign(copy_of=find_copies(examples))


def find_dataset_groups(examples: pd.DataFrame, *, shared_ids: bool | None) -> np.ndarray:
    """Returns `find_groups` across data sets. If `shared_ids` is False, only public ids link two of them."""
    return find_groups(_scope_local_ids(examples) if shared_ids is False else examples)


def split_datasets(
    examples: pd.DataFrame, split_files: Sequence[Path], *, shared_ids: bool | None = None, **options: Any
) -> pd.DataFrame:
    """Runs `assign_splits` on each data set, under the split file that lists its images, if one does.

    A lesion that data sets share stays only in the latest of its splits, in the order of `SPLITS`, and a file that they
    share counts once. Equal ids name one lesion or patient in all data sets, unless `shared_ids` is False.
    `examples` is from `read_datasets`.
    """
    if examples["dataset"].nunique() == 1 and len(split_files) <= 1:
        return assign_splits(examples, split_file=next(iter(split_files), None), **options)
    examples = examples.assign(group=find_dataset_groups(examples, shared_ids=shared_ids))
    file_splits = {path: _read_splits(path, examples) for path in split_files}
    split_files_by_dataset = _match_split_files(examples, split_files, file_splits)
    tables = []
    for dataset, rows in examples.groupby("dataset", sort=False):
        split_file = split_files_by_dataset.get(dataset)
        if split_file:
            # A run's splits.csv has no rows for the images that it dropped in favor of another data set.
            is_listed = file_splits[split_file].splits != ""
            other_groups = examples.loc[is_listed & (examples["dataset"] != dataset), "group"]
            rows = rows[is_listed[rows.index] | ~rows["group"].isin(other_groups)]
        is_local = split_file and not file_splits[split_file].has_prefixes
        table = assign_splits(
            _remove_prefixes(rows) if is_local else rows, split_file=split_file, is_partial=True, **options
        )
        tables.append(table.assign(image=table["prefix"] + table["image"]) if is_local else table)
    merged = pd.concat(tables, ignore_index=True)
    merged["group"] = merged["image"].map(dict(zip(examples["image"], examples["group"], strict=True)))
    unit = "group" if options.get("by", "lesion") == "lesion" else "digest"
    is_shared = merged[unit].map(examples.groupby(unit)["dataset"].nunique()) > 1
    ranks = merged["split"].map(SPLITS.index)
    merged = merged[~is_shared | (ranks == ranks.groupby(merged[unit]).transform("max"))]
    is_first_copy = merged["dataset"] == merged.groupby("digest")["dataset"].transform("first")
    return merged[is_first_copy].sort_values("image", ignore_index=True)


def compute_fingerprints(examples: pd.DataFrame) -> set[str]:
    """Returns the fingerprints of `examples`. The local ids of each data set are hashed separately."""
    return {
        fingerprint
        for _, rows in examples.groupby("dataset")
        for fingerprint in compute_dataset_fingerprints(_remove_prefixes(rows))
    }


def select_columns(path: Path, columns: dict[str, str], config: Config | None = None) -> dict[str, str]:
    """Returns the entries of `columns` that apply to the data set at `path`, which may have another layout.

    Id columns always apply where they exist, as held-out lesions would leak without them.
    """
    selected = find_available_columns(resolve_data_path(path), columns) if columns else {}
    if any(map(selected.get, LABEL_ROLES)):
        return selected
    if any(map(columns.get, LABEL_ROLES)):  # In a table of another layout, the named image column may number rows.
        selected = {role: name for role, name in selected.items() if role not in ("image", *LABEL_ROLES)}
    metadata_columns = {role: name for role, name in selected.items() if role in METADATA_ROLES}
    if selected == metadata_columns:
        return selected
    custom_labels = get_custom_labels(config) if config else None
    _, problems = read_examples_and_problems(path, columns=selected, custom_labels=custom_labels)
    return metadata_columns if any(problem.severity == "error" for problem in problems) else selected


def _name_datasets(paths: Sequence[Path]) -> list[str]:
    """Returns the shortest path suffixes that distinguish the data sets."""
    components = [path.resolve().with_suffix("").parts if path.is_file() else path.resolve().parts for path in paths]
    for length in range(1, max(map(len, components))):
        if len(set(names := ["_".join(component[-length:]) for component in components])) == len(paths):
            return names
    return [path.name for path in paths]


def _require_consistent_labels(examples: pd.DataFrame) -> None:
    is_conflict = examples.groupby("digest")["melanoma"].transform("nunique") > 1
    if is_conflict.any():
        raise InputError(
            f"{format_truncated_list(examples.loc[is_conflict, 'path'])} are identical files in different data sets, "
            "but only some are labeled melanoma. Correct the labels."
        )


def _scope_local_ids(examples: pd.DataFrame) -> pd.DataFrame:
    """Prefixes lesion and patient ids with their data set, except public ones such as HAM_0000118."""
    for role in ID_ROLES:
        ids = normalize_ids(examples[role])
        is_local = (ids != "") & ~ids.str.fullmatch(PUBLIC_ID)
        examples = examples.assign(**{role: ids.mask(is_local, examples["dataset"] + "/" + ids)})
    return examples


def _remove_prefixes(examples: pd.DataFrame) -> pd.DataFrame:
    return examples.assign(image=list(map(str.removeprefix, examples["image"], examples["prefix"])))


def _read_splits(split_file: Path, examples: pd.DataFrame) -> _FileSplits:
    """Returns what `split_file` says of each example. Errors in its rows are left to `assign_splits`."""
    prefixed = examples.loc[examples["prefix"] != "", ["image"]]
    has_prefixes = len(prefixed) > 0 and bool((read_split_file(split_file, prefixed, []) != "").any())
    datasets = (examples if has_prefixes else _remove_prefixes(examples)).groupby("dataset", sort=False)
    splits = pd.concat(read_split_file(split_file, rows, []) for _, rows in datasets)
    return _FileSplits(splits.reindex(examples.index), has_prefixes)


def _find_listed_datasets(examples: pd.DataFrame, file_splits: _FileSplits) -> tuple[set[str], bool]:
    """Returns the data sets that a split file lists, and whether one of its ids names different files in them.

    An id that several data sets have does not show which one the file was written for.
    """
    is_listed = file_splits.splits != ""
    listed = (examples if file_splits.has_prefixes else _remove_prefixes(examples))[is_listed]
    listed = listed.assign(image=listed["image"].map(normalize_text))
    datasets = set(listed.loc[~listed["image"].duplicated(keep=False), "dataset"])
    # A data set that is listed in full counts too, unless its files differ from those of one that is certain.
    is_covered = (is_listed & ((examples["prefix"] == "") | (not datasets))).groupby(examples["dataset"]).all()
    datasets = datasets | set(is_covered.index[is_covered]) or set(listed["dataset"])
    digest_counts = listed[listed["dataset"].isin(datasets)].groupby("image")["digest"].nunique()
    return datasets, bool((digest_counts > 1).any())


def _match_split_files(
    examples: pd.DataFrame, split_files: Sequence[Path], file_splits: Mapping[Path, _FileSplits]
) -> dict[str, Path]:
    """Returns the split file of each data set that has one: the only one that lists it, or the one at its index."""
    datasets, matches = examples["dataset"].unique(), {}
    listed_datasets, is_ambiguous = {}, {}
    for path, splits in file_splits.items():
        listed_datasets[path], is_ambiguous[path] = _find_listed_datasets(examples, splits)
    for index, dataset in enumerate(datasets if split_files else ()):
        candidates = [path for path in listed_datasets if dataset in listed_datasets[path]]
        if not candidates and len(datasets) == len(split_files):
            splits = file_splits[split_files[index]].splits[examples["dataset"] == dataset]
            candidates = [split_files[index]] if (splits != "").all() else []
        if len(datasets) == len(split_files) and split_files[index] in candidates:
            matches[dataset] = split_files[index]
        elif len(candidates) > 1:
            names = format_truncated_list(candidates)
            raise InputError(f"{names} each list images of {dataset}. Give one --splits for each --data.")
        elif not candidates:
            logger.info(f"No split file lists {dataset}, so it keeps its predefined split or gets a new one.")
        elif is_ambiguous[candidates[0]]:
            raise InputError(
                f"{candidates[0]}: lists ids that {format_truncated_list(sorted(listed_datasets[candidates[0]]))} "
                "use for different files. Give one --splits for each --data, or list each image by a path that "
                "includes its data set's directory."
            )
        else:
            matches[dataset] = candidates[0]
    if unused := [path for path in split_files if path not in matches.values()]:
        raise InputError(f"{format_truncated_list(unused)}: is the split file of none of the data sets.")
    return matches
