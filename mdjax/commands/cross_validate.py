"""`mdjax cross-validate`: trains a whole model in each fold, and pools the out-of-fold predictions."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from mdjax.commands.inputs import log_command_start, open_model
from mdjax.commands.notebook import Data, accept_data_frames, describe_data, provide_output_directory
from mdjax.commands.results import GROUPS_FILE, Results, describe_training, write_results
from mdjax.config import Config
from mdjax.data.datasets import Paths, convert_to_paths, read_datasets
from mdjax.data.group_columns import read_group_columns, require_columns
from mdjax.data.keys import hash_json
from mdjax.errors import InputError
from mdjax.evaluation.subgroups import describe_auc_at_chance
from mdjax.experiments import fold_jobs
from mdjax.experiments.fold_datasets import FoldPlan, plan_folds
from mdjax.experiments.fold_jobs import FOLDS_DIRECTORY, WORK_DIRECTORY, FoldJob, FoldResult
from mdjax.experiments.out_of_fold import create_fold_table, pool_folds
from mdjax.model.extensions import NO_EXTENSIONS, Extensions
from mdjax.model.pipeline import Pipeline
from mdjax.model.trained_model import Model
from mdjax.report.model_report import Subject, write_cross_validation_report
from mdjax.runs.config_checks import resolve_config, set_columns
from mdjax.runs.extension_keys import get_extension_keys
from mdjax.runs.model_fitting import create_run_pipeline, describe_run_inputs, fit_model
from mdjax.runs.run import open_run
from mdjax.runs.run_datasets import RunDatasets, warn_about_small_splits
from mdjax.runs.source_models import find_source_models
from mdjax.system.files import write_csv
from mdjax.system.outputs import RESULT_FILES, write_outputs

logger = logging.getLogger(__name__)

COMMAND = "cross-validate"
SPLITS_FILE = "fold_splits.csv"


@accept_data_frames
def cross_validate(
    config: Config | str | Path | None,
    data: Data,
    output: str | Path | None = None,
    *,
    start: Model | str | Path | None = None,
    folds: int | None = None,
    group_by: str | None = None,
    only_folds: Iterable[int] = (),
    columns: Mapping[str, str] | None = None,
    splits: Paths | None = None,
    segmentation_data: str | Path | None = None,
    veil_data: str | Path | None = None,
    store: str | Path | None = None,
    shared_ids: bool | None = None,
    extensions: Extensions = NO_EXTENSIONS,
) -> Results:
    """Estimates how the model that `train` gives performs, by scoring each lesion with a model fitted without it.

    Each fold fits every stage, thresholds included, on the other folds. The same call resumes an interrupted one.

    Args:
        config: A `Config`, a TOML file or a packaged config's name. With `start`, None derives it as `train` does.
        data: A data set's path, a DataFrame with the columns `image` and `label`, or a list of them.
        output: The directory for `predictions.csv`, `metrics.json`, `metrics_by_group.csv`, `fold_splits.csv` and
            `report.html`. With None, nothing is kept but `store`.
        start: A model to fine-tune in each fold. Lesions that it has seen are never scored.
        folds: The number of folds: by default 5, or with `group_by` one for each value.
        group_by: A column of the data's table, such as "source". Each fold then holds out whole values.
        only_folds: The folds to run now, counted from 1. The results cover all that are in `output`.
        columns: Column names by role, as in {"label": "Befund"}.
        splits: Split files. Their test split, like one that the data set defines, is in no fold.
        segmentation_data: A separate data set for the segmenter.
        veil_data: A separate data set for the veil classifier.
        store: A cache that runs can share, by default in `output`.
        shared_ids: Whether equal ids in different data sets name the same lesions and patients.

    Returns:
        The metrics as a dict with the keys `pooled`, `folds` and `groups`, and with the tables `.predictions` and
        `.metrics_by_group`.
    """
    if folds is not None and not (isinstance(folds, int) and folds >= 2):
        raise InputError(f"folds must be an integer of at least 2; got {folds!r}.")
    if not isinstance(group_by, str | None):
        raise InputError(f"group_by must be the name of one column; got {group_by!r}.")
    data_paths, split_files, only_folds = convert_to_paths(data), convert_to_paths(splits), list(only_folds)
    segmentation_data, veil_data, store = (
        None if path is None else Path(path) for path in (segmentation_data, veil_data, store)
    )
    with provide_output_directory(output) as directory:
        input_paths = [*data_paths, *split_files, segmentation_data, veil_data]
        fold_jobs.check_directories(directory, store, COMMAND, [*RESULT_FILES, GROUPS_FILE, SPLITS_FILE], input_paths)
        source_model = None if start is None else open_model(start, extensions)
        run_config = set_columns(resolve_config(config, source_model, extensions), columns)
        columns, group_names = dict(run_config.columns), [] if group_by is None else [group_by]
        require_columns(data_paths, columns, group_names)
        log_command_start("Cross-validating")
        examples, data_name = read_datasets(data_paths, columns, run_config), describe_data(data_paths)
        plan = plan_folds(
            data_name,
            find_source_models(run_config, examples, source_model, segmentation_data, has_explicit_config=bool(config)),
            examples,
            split_files=split_files,
            fold_count=folds,
            fold_values=read_group_columns(examples, columns, group_names).get(group_by),
            segmentation_data=segmentation_data,
            veil_data=veil_data,
            shared_ids=shared_ids,
        )
        _log_plan(plan)
        pipeline = create_run_pipeline(plan.source_models, next(iter(plan.folds.values())), extensions)
        fold_results = _run_folds(directory, store, plan, pipeline, only_folds)
        predictions, metrics = pool_folds(pipeline.config, plan.folds, fold_results, group_by)
        results = Results(_describe_design(plan, fold_results, group_by) | metrics, predictions)
        if metrics["pooled"]["is_at_chance"]:
            logger.warning(describe_auc_at_chance("pooled", metrics["pooled"]))
        if output is not None:
            subject = Subject(describe_training(config, start), data_name, plan.notes)
            with write_outputs(directory, COMMAND) as temporary_directory:
                write_results(temporary_directory, results)
                _write_splits(temporary_directory / SPLITS_FILE, plan)
                report_path = temporary_directory / "report.html"
                write_cross_validation_report(report_path, pipeline.config, subject, results, predictions)
    return results


def _log_plan(plan: FoldPlan) -> None:
    """Logs the notes, and the consequences of small splits for the fold with the fewest melanomas to fit on."""
    for note in plan.notes:
        logger.warning(note)

    def count_calibration_melanomas(name: str) -> int:
        return plan.folds[name].main.query("split == 'calibration' and melanoma")["group"].nunique()

    name = min(plan.folds, key=count_calibration_melanomas)
    logger.info(f'There are {len(plan.folds)} folds, of which "{name}" has the fewest calibration melanomas.')
    warn_about_small_splits(plan.folds[name].main, plan.source_models)


def _run_folds(
    directory: Path, store: Path | None, plan: FoldPlan, pipeline: Pipeline, only_folds: Sequence[int]
) -> list[FoldResult]:
    """Runs the requested folds that `directory` lacks, and returns the results of all that it then has."""
    extension_keys, work_directory = get_extension_keys(pipeline), directory / WORK_DIRECTORY
    inputs = [describe_run_inputs(pipeline, datasets, plan.source_models) for datasets in plan.folds.values()]
    identity = _identify_folds(plan, inputs) | {"extensions": extension_keys}

    def score_fold(fold: int, datasets: RunDatasets, store: Path) -> pd.DataFrame:
        # Each fold has its own run and lock, so that processes with different `only_folds` can share the store.
        run_directory, seed = work_directory / f"fold{fold}", pipeline.config.seed
        with open_run(run_directory, store, seed, inputs[fold - 1], extension_keys=extension_keys) as run:
            return create_fold_table(fit_model(run, pipeline, datasets, plan.source_models, extension_keys))

    jobs = [
        FoldJob("model", fold, partial(score_fold, fold, datasets))
        for fold, datasets in enumerate(plan.folds.values(), 1)
    ]
    fold_jobs.require_known_folds(jobs, only_folds)
    completed = fold_jobs.read_results(directory / FOLDS_DIRECTORY, identity)
    if pending_jobs := fold_jobs.select_pending_jobs(jobs, completed, only_folds, directory / FOLDS_DIRECTORY):
        store = store or work_directory / "store"
        fold_jobs.run_jobs(pending_jobs, store, directory / FOLDS_DIRECTORY, identity, decimals=15)
        completed = fold_jobs.read_results(directory / FOLDS_DIRECTORY, identity)
    return [completed[key] for key in sorted(completed)]


def _identify_folds(plan: FoldPlan, inputs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns what every fold result depends on. One that differs in any of it is never pooled with the others."""
    digests = {name: hash_json([fold["data"][name] for fold in inputs]) for name in inputs[0]["data"]}
    digests["source"] = hash_json(next(iter(plan.folds.values())).main["source"].tolist())
    return {**inputs[0], "command": COMMAND, "folds": list(plan.folds), "data": digests}


def _describe_design(plan: FoldPlan, fold_results: Sequence[FoldResult], group_by: str | None) -> dict[str, Any]:
    missing_folds = sorted(set(range(1, len(plan.folds) + 1)) - {result.fold for result in fold_results})
    if missing_folds:
        logger.warning(f"These results are partial. {fold_jobs.describe_missing_folds(missing_folds)}")
    return {"group_by": group_by, "missing_folds": missing_folds, "left_out": plan.left_out, "notes": plan.notes}


def _write_splits(path: Path, plan: FoldPlan) -> None:
    tables = [datasets.main for datasets in plan.folds.values()]
    splits = {f"fold{fold}": table["split"] for fold, table in enumerate(tables, 1)}
    write_csv(path, tables[0][["image"]].assign(**splits))
