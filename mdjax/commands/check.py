"""`mdjax check`: validates a data set, lists every problem, and shows how it was parsed."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from platformdirs import user_cache_path

from mdjax.commands.inputs import Images, Masks, resolve_images
from mdjax.commands.notebook import stage_table
from mdjax.commands.staged_dataset import Labels, stage_dataset
from mdjax.config import Config
from mdjax.config_files import read_config
from mdjax.data.checks import check_data
from mdjax.data.examples import get_class_names
from mdjax.data.groups import find_groups
from mdjax.data.label_sets import apply_label_set, get_custom_labels
from mdjax.data.predefined_splits import LEFT_OUT, SPLITS, get_predefined_splits
from mdjax.data.problems import PROBLEMS_FILE, Problem, collect_errors, remove_directory, sort_problems
from mdjax.errors import InputError
from mdjax.report.contact_sheet import write_contact_sheet
from mdjax.system.files import write_csv, write_directory_atomically
from mdjax.system.outputs import check_output_directory, write_outputs

PAGE_FILE = "check.html"


class CheckResult(NamedTuple):
    examples: pd.DataFrame
    problems: list[Problem]
    """Errors come first."""
    counts: pd.DataFrame
    """A row for each class, and the total as "all"."""
    page: Path | None
    """`check-problems.csv` is beside it. None if the data set could not be opened, or the page not written."""

    @property
    def has_errors(self) -> bool:
        return any(problem.severity == "error" for problem in self.problems)


def check(
    data: str | Path | pd.DataFrame | Images,
    output: str | Path | None = None,
    *,
    splits: str | Path | None = None,
    columns: Mapping[str, str] | None = None,
    config: Config | str | Path | None = None,
    labels: Labels | None = None,
    masks: Masks | None = None,
) -> CheckResult:
    """Validates a data set. Its problems are returned, not raised.

    Args:
        data: A data set's directory, its table or `tfds:NAME`; a DataFrame, as for `evaluate`; or images in memory,
            as for `predict`.
        output: The directory for `check.html` and `check-problems.csv`. By default they go to the user's cache.
        splits: A CSV with the columns image and split.
        columns: The table's column name for each role, as in {"label": "Befund"}.
        config: With one, such as `model.card.config`, the labels and columns are read as `train` would read them.
        labels: For images in memory: a label for each, a mapping from id to label, or a table with a row for each.
        masks: For images in memory, as for `predict`.

    Returns:
        The examples, the problems, the counts by class, and the path of the page.
    """
    if output is not None:
        check_output_directory(Path(output), "check", [PAGE_FILE, PROBLEMS_FILE], input_paths=[data, splits])
    config = read_config(config) if isinstance(config, str | Path) else config
    columns = {**dict(config.columns if config else ()), **(columns or {})}
    if isinstance(data, str | os.PathLike | pd.DataFrame) and (labels is not None or masks is not None):
        raise InputError("labels and masks are for images in memory. A data set or a DataFrame holds its own.")
    if isinstance(data, str | os.PathLike):
        examples, problems = _inspect_dataset(Path(data), splits, columns, config)
        return _write_results(str(data), bytes(Path(data).absolute()), examples, problems, output)
    staged = (
        stage_table(data, columns)
        if isinstance(data, pd.DataFrame)
        else stage_dataset(resolve_images(data), labels, masks)
    )
    with staged as path:
        directory = path if path.is_dir() else path.parent
        examples, problems = _inspect_dataset(path, splits, columns, config)
        problems = [remove_directory(problem, directory) for problem in problems]
        result = _write_results("images in memory", "".join(examples["digest"]).encode(), examples, problems, output)
    for column in ("path", "mask_path"):
        examples[column] = examples[column].str.removeprefix(f"{directory}{os.sep}")
    return result


def _inspect_dataset(
    data: Path, splits: str | Path | None, columns: Mapping[str, str], config: Config | None
) -> tuple[pd.DataFrame, list[Problem]]:
    custom_labels = get_custom_labels(config) if config else None
    examples, problems = check_data(data, columns=columns or None, custom_labels=custom_labels)
    examples = examples.assign(group=find_groups(examples), split="", **{"class": get_class_names(examples)})
    if examples.empty:
        return examples, problems
    if config:
        with collect_errors(problems):
            examples = apply_label_set(examples, config)
    with collect_errors(problems, file=splits):
        split_names, split_problems = get_predefined_splits(examples, None if splits is None else Path(splits))
        problems += split_problems
        if split_names is not None:
            examples["split"] = split_names
            if not (split_names == "train").any():
                message = "The split has no train part, so it only serves to evaluate. To train, add one."
                problems.append(Problem("warning", message))
    return examples, sort_problems(problems)


def _write_results(
    name: str, cache_key: bytes, examples: pd.DataFrame, problems: list[Problem], output: str | Path | None
) -> CheckResult:
    """The default is the user's cache, as the data may be read-only and the working directory may be published."""
    result = CheckResult(examples, problems, _count_by_class(examples), None)
    if examples.empty and not any(problem.files for problem in problems):
        return result
    cache_directory = user_cache_path("mdjax") / "checks"
    directory = cache_directory / hashlib.sha256(cache_key).hexdigest()[:12] if output is None else Path(output)
    try:
        if output is None:
            cache_directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # The page shows patients' images.
        with (
            write_directory_atomically(directory)
            if output is None
            else write_outputs(directory, "check") as temporary_directory
        ):
            write_contact_sheet(temporary_directory / PAGE_FILE, name, examples, problems, result.counts)
            write_csv(temporary_directory / PROBLEMS_FILE, _create_problem_table(problems))
    except (OSError, InputError) as error:
        message = f"The page could not be written: {str(error).rstrip('.')}. Pass a writable directory as --output."
        return result._replace(problems=sort_problems([*problems, Problem("error" if output else "warning", message)]))
    return result._replace(page=directory / PAGE_FILE)


def _create_problem_table(problems: list[Problem]) -> pd.DataFrame:
    """Returns a row for each file of each problem, with the problems numbered as on the page."""
    rows = [
        (number, problem.severity, file, problem.message)
        for number, problem in enumerate(problems, 1)
        for file in problem.files or [""]
    ]
    return pd.DataFrame(rows, columns=["problem", "severity", "file", "message"])


def _count_by_class(examples: pd.DataFrame) -> pd.DataFrame:
    split_names = [name for name in (*SPLITS, LEFT_OUT) if (examples["split"] == name).any()]

    def count_rows(rows: pd.DataFrame) -> dict[str, int]:
        counts = {"images": len(rows), "groups": rows["group"].nunique(), "masks": (rows["mask_path"] != "").sum()}
        if examples["veil"].notna().any():
            counts["veils"] = rows["veil"].sum()
        return counts | {name: (rows["split"] == name).sum() for name in split_names}

    counts_by_class = {name: count_rows(rows) for name, rows in examples.groupby("class")}
    return pd.DataFrame.from_dict(counts_by_class | {"all": count_rows(examples)}, orient="index")
