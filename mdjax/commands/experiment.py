"""`mdjax experiment`: reproduces the committee paper's tables, with its values beside mdjax's."""

import logging
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from mdjax.commands.inputs import Paths, log_command_start
from mdjax.commands.notebook import accept_data_frames, provide_output_directory
from mdjax.config import ClassifierConfig
from mdjax.config_files import get_packaged_config_path
from mdjax.errors import InputError
from mdjax.experiments import fold_jobs
from mdjax.experiments.catalog import WEAKER_BACKBONE, Experiment, find_experiment
from mdjax.experiments.differences import describe_data, describe_paper_differences
from mdjax.experiments.experiment_config import ConfigSource, ExperimentConfig, read_experiment_config
from mdjax.experiments.experiment_datasets import DataPaths, ExperimentDatasets, read_experiment_datasets
from mdjax.experiments.fold_jobs import FOLDS_DIRECTORY, WORK_DIRECTORY, FoldJob, FoldResult
from mdjax.experiments.fold_trainer import FoldTrainer
from mdjax.experiments.tables import write_findings
from mdjax.model.extensions import NO_EXTENSIONS, Extensions
from mdjax.model.pipeline import Pipeline
from mdjax.networks.pretrained import load_pretrained, locate_weights
from mdjax.runs.extension_keys import get_extension_keys
from mdjax.runs.run import open_run
from mdjax.system.devices import is_on_accelerator
from mdjax.system.files import write_csv
from mdjax.system.outputs import list_recorded_names, write_outputs

logger = logging.getLogger(__name__)


@accept_data_frames
def experiment(
    name: str,
    data: str | Path | pd.DataFrame,
    output: str | Path | None = None,
    *,
    config: ConfigSource | None = None,
    splits: str | Path | None = None,
    segmentation_data: Paths | None = None,
    test_data: Paths | None = None,
    veil_data: str | Path | None = None,
    backbones: str | Iterable[str] = (),
    store: str | Path | None = None,
    folds: Iterable[int] = (),
    extensions: Extensions = NO_EXTENSIONS,
) -> dict[str, pd.DataFrame]:
    """Runs the missing folds of one of the committee paper's experiments, and computes its tables.

    Args:
        name: "segmenters", "backbones", "committees", "weaker-backbone", "leak", or an alias such as "table4".
        data: A data set's path, or a DataFrame with the columns `image` and `label`.
        output: The directory for `results.md` and a CSV for each table and figure. The tables cover every fold result
            in it. With None, nothing is kept but `store`.
        config: A TOML file or its content. The default is the paper's, or on a CPU a small one.
        splits: A split file, whose test and calibration splits are in no fold.
        segmentation_data: Separate data sets for the segmenter.
        test_data: Data sets of masks that only score the segmenters.
        veil_data: A separate data set for the veil classifier.
        backbones: Each is NAME or NAME=WEIGHTS.
        store: A cache that experiments can share, by default in `output`.
        folds: The folds to run now, counted from 1. The default is all.

    Returns:
        The tables by name.
    """
    definition, store, folds = find_experiment(name), _normalize_path(store), list(folds)
    backbones = [backbones] if isinstance(backbones, str) else list(backbones)
    for option, value in {"--test-data": test_data, "--veil-data": veil_data, "--backbone": backbones}.items():
        if value and option not in definition.options:
            raise InputError(f"{option} would go unused by the experiment {definition.name}.")
    paths = DataPaths(
        _normalize_path(data),
        _normalize_path(splits),
        _normalize_path(veil_data),
        _normalize_paths(segmentation_data),
        _normalize_paths(test_data),
    )
    with provide_output_directory(output) as directory:
        names = sorted({"results.md", "predictions.csv", *list_recorded_names(directory)})
        fold_jobs.check_directories(directory, store, "experiment", names, [data, splits, veil_data])
        spec = _read_config(definition, config or _get_default_config_path(), backbones)
        settings, pipeline = definition.get_all_settings(spec), Pipeline(spec.config, extensions)
        log_command_start(f"Running {definition.name}")
        datasets = read_experiment_datasets(spec, paths)
        jobs = definition.plan_jobs(spec, datasets)
        fold_jobs.require_known_folds(jobs, folds)

        identity = {"experiment": definition.name, "settings": settings, "data": datasets.compute_digests()}
        completed = fold_jobs.read_results(folds_directory := directory / FOLDS_DIRECTORY, identity)
        runnable_jobs, warnings = _select_runnable_jobs(
            [job for job in jobs if (job.name, job.fold) not in completed], pipeline
        )
        if pending_jobs := fold_jobs.select_pending_jobs(runnable_jobs, completed, folds, folds_directory):
            keys = get_extension_keys(pipeline)
            with open_run(directory / WORK_DIRECTORY, store, spec.config.seed, identity, extension_keys=keys) as run:
                trainer = FoldTrainer(run, spec.config, extensions, datasets)
                fold_jobs.run_jobs(pending_jobs, trainer, folds_directory, identity)
            completed = fold_jobs.read_results(folds_directory, identity)
        if not completed:
            raise InputError(warnings[0] if warnings else f"Fold {folds[0]} has nothing to run.")

        if missing_folds := [job.fold for job in runnable_jobs if job not in pending_jobs]:
            warnings.insert(0, f"These results are partial. {fold_jobs.describe_missing_folds(missing_folds)}")
        results = [completed[job.name, job.fold] for job in jobs if (job.name, job.fold) in completed]
        return _write_results(directory, definition, spec, datasets, results, warnings)


def _get_default_config_path() -> Path:
    path = get_packaged_config_path("paper" if is_on_accelerator() else "experiments/cpu")
    logger.info(f"Using {path}, " + ("the paper's settings." if is_on_accelerator() else "which is sized for a CPU."))
    return path


def _read_config(definition: Experiment, config: ConfigSource, backbones: Sequence[str] = ()) -> ExperimentConfig:
    spec = read_experiment_config(config, backbones)
    if definition is WEAKER_BACKBONE and not backbones:
        return spec._replace(backbones=[spec.design.committees.weaker_backbone])
    return spec


def _normalize_path(path: Any) -> Any:
    """Makes a path without a name, such as ".", absolute, since the results identify each dataset by its name."""
    return path and (Path(path) if Path(path).name else Path(path).absolute())


def _normalize_paths(paths: Paths | None) -> list[Path]:
    return list(dict.fromkeys(map(_normalize_path, [paths] if isinstance(paths, str | Path) else paths or ())))


def _select_runnable_jobs(jobs: Sequence[FoldJob], pipeline: Pipeline) -> tuple[list[FoldJob], list[str]]:
    """Returns the runnable jobs, and why the others are skipped. An invalid backbone, size or file raises at once."""

    @cache
    def get_skip_reason(settings: ClassifierConfig) -> str | None:
        single_classifier_pipeline = Pipeline(
            pipeline.config.model_copy(update={"classifiers": (settings,)}), pipeline.extensions
        )
        backbone, name = single_classifier_pipeline.create_backbone(settings.backbone), settings.backbone
        if settings.size < backbone.min_size:
            raise InputError(f"{name} needs a size of at least {backbone.min_size}, but it is {settings.size}.")
        if not settings.weights:
            return f"{name} is skipped. No weights are known for it. Pass --backbone {name}=WEIGHTS."
        if settings.weights != "random":
            try:
                locate_weights(settings.weights)
            except InputError as error:
                return f"{name} is skipped. {error}"
            load_pretrained(backbone, settings.weights)
        return None

    reasons = [list(filter(None, map(get_skip_reason, job.classifiers))) for job in jobs]
    runnable = [job for job, job_reasons in zip(jobs, reasons, strict=True) if not job_reasons]
    return runnable, list(dict.fromkeys(reason for job_reasons in reasons for reason in job_reasons))


def _write_results(
    output: Path,
    definition: Experiment,
    spec: ExperimentConfig,
    datasets: ExperimentDatasets,
    results: Sequence[FoldResult],
    warnings: list[str],
) -> dict[str, pd.DataFrame]:
    findings = definition.compute_findings(spec, datasets, results)
    devices = " and ".join(dict.fromkeys(result.device for result in results))
    time_taken = f"The folds took {sum(result.seconds for result in results) / 60:.1f} minutes on {devices}."
    notes = [*describe_data(datasets, spec.config.splits.by), *findings.notes, time_taken]
    paper_config = _read_config(definition, get_packaged_config_path("paper"))
    settings = describe_paper_differences(definition.get_all_settings(spec), definition.get_all_settings(paper_config))
    notices = list(filter(None, [spec.config.notice, *warnings]))
    with write_outputs(output, "experiment") as temporary_directory:
        write_findings(temporary_directory, definition.title, notices, findings._replace(notes=notes), settings)
        images_by_job = {(result.name, result.fold): result.images for result in results}
        write_csv(
            temporary_directory / "predictions.csv",
            pd.concat(images_by_job, names=["piece", "fold", None]).reset_index([0, 1]),
        )
    for notice in notices:
        logger.info(notice)
    return {table.name: table.to_dataframe() for table in findings.tables}
