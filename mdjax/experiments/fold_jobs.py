"""An experiment or a cross-validation is a list of fold jobs.

Each writes one small JSON file, which can be copied between machines.
"""

import json
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import pandas as pd

from mdjax.config import ClassifierConfig
from mdjax.errors import InputError
from mdjax.system.devices import describe_devices
from mdjax.system.files import check_local_path, check_writable, write_file_atomically
from mdjax.system.outputs import check_output_directory
from mdjax.system.settings_diagnostics import diff_settings

logger = logging.getLogger(__name__)

FOLDS_DIRECTORY, WORK_DIRECTORY = "folds", "work"


class FoldJob[Context](NamedTuple):
    name: str
    fold: int
    """Counted from 1."""
    compute: Callable[[Context], pd.DataFrame]
    """Returns a row for each scored image, from what the jobs share, such as a `FoldTrainer`."""
    classifiers: Sequence[ClassifierConfig] = ()

    @property
    def file_name(self) -> str:
        # A backbone's name may be a repository, with slashes.
        return f"{quote(self.name, safe='')}-fold{self.fold}.json"


class FoldResult(NamedTuple):
    """The field names are keys in the fold's file."""

    name: str
    fold: int
    images: pd.DataFrame
    device: str
    seconds: float


def check_directories(
    output: Path, store: Path | None, command: str, names: Iterable[str], input_paths: Iterable[object]
) -> None:
    """Raises `InputError` unless `command` may write its folds and `names` in `output`. Call it before any work."""
    has_folds = any((output / subdirectory).is_dir() for subdirectory in (FOLDS_DIRECTORY, WORK_DIRECTORY))
    if output.is_file() or (any(output.glob("[!.]*")) and not has_folds):
        raise InputError(
            f"{output}: is not an output directory of `mdjax {command}`, as it has no {FOLDS_DIRECTORY}/. "
            f"Pass a new or empty directory as --output, and copy any fold results into its {FOLDS_DIRECTORY}/."
        )
    check_output_directory(output, command, names, input_paths=input_paths)
    if store is not None:
        check_local_path(store)
        check_writable(store / "store.json")


def require_known_folds(jobs: Sequence[FoldJob], folds: Collection[int]) -> None:
    if unknown := set(folds) - {job.fold for job in jobs}:
        raise InputError(f"There is no fold {min(unknown)}. They run from 1 to {max(job.fold for job in jobs)}.")


def select_pending_jobs(
    jobs: Sequence[FoldJob], completed: Collection[tuple[str, int]], folds: Collection[int], directory: Path
) -> list[FoldJob]:
    """Returns the jobs of `folds`, by default all, that are not among those `completed` in `directory`."""
    missing_jobs = [job for job in jobs if (job.name, job.fold) not in completed]
    pending_jobs = [job for job in missing_jobs if not folds or job.fold in folds]
    if pending_jobs and completed:
        logger.info(f"{describe_missing_folds(job.fold for job in missing_jobs)} Found the others in {directory}.")
    return pending_jobs


def describe_missing_folds(folds: Iterable[int]) -> str:
    return f"Missing folds: {', '.join(map(str, sorted(set(folds))))}."


def run_jobs[Context](
    jobs: Sequence[FoldJob[Context]], context: Context, directory: Path, identity: Mapping[str, Any], decimals: int = 6
) -> None:
    """Runs `jobs` in order, and writes each result as it finishes, with floats rounded to `decimals`."""
    for job_number, job in enumerate(jobs, 1):
        logger.info(f"{job.name}, fold {job.fold} ({job_number} of {len(jobs)}).")
        start, images = time.monotonic(), job.compute(context)
        result = FoldResult(job.name, job.fold, images, describe_devices(), time.monotonic() - start)
        _write_result(directory / job.file_name, identity, result, decimals)


def _write_result(path: Path, identity: Mapping[str, Any], result: FoldResult, decimals: int) -> None:
    images = json.loads(result.images.to_json(orient="split", index=False, double_precision=decimals))
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(
            json.dumps({"identity": identity, "result": result._replace(images=images)._asdict()})
        )


def read_results(directory: Path, identity: Mapping[str, Any]) -> dict[tuple[str, int], FoldResult]:
    """Returns the results by (name, fold). Raises `InputError` if a file's data or settings differ from `identity`."""
    results = {}
    for path in sorted(directory.glob("[!.]*.json")):
        try:
            content = json.loads(path.read_bytes())
            differences, result = diff_settings(content["identity"], identity), FoldResult(**content["result"])
            results[result.name, result.fold] = result._replace(images=pd.DataFrame(**result.images))
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path}: is not a complete fold result. Copy it again, or remove it.") from None
        if differences:
            # A changed setting, such as the seed, can also change the data's digests, so it is reported first.
            key = min(differences, key=lambda key: key.startswith("data/"))
            stored, expected = differences[key]
            is_data = key.startswith("data/")
            cause = f"other {key.removeprefix('data/')} data" if is_data else f"{key} = {stored}, not {expected}"
            raise InputError(f"{path}: was made with {cause}. Remove it, or pass another directory as --output.")
    return results
