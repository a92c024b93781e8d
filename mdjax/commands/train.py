"""`mdjax train`: trains every stage in order, or resumes an interrupted run."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from mdjax.commands.inputs import log_command_start, open_model
from mdjax.commands.notebook import Data, accept_data_frames, describe_data, provide_output_directory
from mdjax.commands.results import Results, describe_training, write_results
from mdjax.config import Config
from mdjax.data.datasets import Paths, convert_to_paths, read_datasets
from mdjax.data.groups import describe_grouping
from mdjax.data.splits import write_splits
from mdjax.evaluation.subgroups import describe_auc_at_chance
from mdjax.model.extensions import NO_EXTENSIONS, Extensions
from mdjax.model.scoring import describe_threshold, evaluate_predictions
from mdjax.model.trained_model import Model
from mdjax.report.model_report import Subject, write_report
from mdjax.runs.config_checks import resolve_config, set_columns
from mdjax.runs.extension_keys import get_extension_keys
from mdjax.runs.fusion import SOURCE_MODEL
from mdjax.runs.model_fitting import FittedModel, create_run_pipeline, describe_run_inputs, fit_model
from mdjax.runs.run import check_run_directory, open_run
from mdjax.runs.run_datasets import get_split_indices, read_run_datasets, warn_about_small_splits
from mdjax.runs.run_upgrade import describe_examples, read_or_restore_datasets, read_recorded_config
from mdjax.runs.source_models import find_source_models
from mdjax.system import hosts
from mdjax.system.devices import describe_devices

logger = logging.getLogger(__name__)


@accept_data_frames
def train(
    config: Config | str | Path | None,
    data: Data,
    output: str | Path | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    splits: Paths | None = None,
    segmentation_data: str | Path | None = None,
    veil_data: str | Path | None = None,
    start: Model | str | Path | None = None,
    store: str | Path | None = None,
    score_test: bool = True,
    shared_ids: bool | None = None,
    extensions: Extensions = NO_EXTENSIONS,
) -> Model:
    """Trains every stage of a model, or resumes an interrupted run.

    Args:
        config: A `Config`, a TOML file or a packaged config's name. With `start`, None stands for that model's config
            at lower learning rates.
        data: A data set's path, a DataFrame with the columns `image` and `label`, or a list of them.
        output: The run's directory, for `model/`, `metrics.json`, `predictions.csv` and `report.html`. With None,
            nothing is kept but `store`, and the test split is not scored: `evaluate` the model, or `save` it.
        columns: Column names by role, as in {"label": "Befund"}.
        splits: Split files, with the columns `image` and `split`.
        segmentation_data: A separate data set for the segmenter.
        veil_data: A separate data set for the veil classifier.
        start: A model to fine-tune.
        store: A cache that runs can share, by default in `output`.
        score_test: Pass False while you tune settings. The same call with True then scores the test split, and
            retrains nothing.
        shared_ids: Whether equal ids in different data sets name the same lesions and patients.

    Returns:
        The trained model.
    """
    data_paths, split_files = convert_to_paths(data), convert_to_paths(splits)
    segmentation_data, veil_data, store = (
        None if path is None else Path(path) for path in (segmentation_data, veil_data, store)
    )
    with provide_output_directory(output) as directory:
        check_run_directory(directory, store, input_paths=[*data_paths, *split_files, segmentation_data, veil_data])
        source_model = None if start is None else open_model(start, extensions)
        # mdjax 0.1 derived another config from the source model, and its runs resume with that one.
        recorded_config = (
            read_recorded_config(directory, source_model.card.config) if source_model and config is None else None
        )
        run_config = set_columns(recorded_config or resolve_config(config, source_model, extensions), columns)
        log_command_start("Training")
        examples = read_datasets(data_paths, dict(run_config.columns), run_config)
        source_models = find_source_models(
            run_config, examples, source_model, segmentation_data, has_explicit_config=bool(config or recorded_config)
        )
        read_splits = partial(
            read_run_datasets,
            source_models,
            segmentation_data=segmentation_data,
            veil_data=veil_data,
            shared_ids=shared_ids,
        )
        datasets = read_or_restore_datasets(directory, examples, split_files, read_splits)
        for note in datasets.notes:
            logger.warning(note)
        warn_about_small_splits(datasets.main, source_models)

        pipeline = create_run_pipeline(source_models, datasets, extensions)
        inputs, listing = describe_run_inputs(pipeline, datasets, source_models), describe_examples(datasets.main)
        extension_keys = get_extension_keys(pipeline)
        with open_run(directory, store, pipeline.config.seed, inputs, listing, extension_keys=extension_keys) as run:
            if hosts.is_primary_host() and not (run.directory / "splits.csv").exists():
                write_splits(datasets.main, run.directory / "splits.csv")
            fitted = fit_model(run, pipeline, datasets, source_models, extension_keys).add_patch_gaussians()
            if not hosts.is_primary_host():
                return fitted.model
            saved_model = fitted.model if output is None else run.save_model(fitted.model)
            # The results describe training, so they never use a threshold that `calibrate` set afterwards.
            fitted = fitted if saved_model.card.calibrated_on else fitted._replace(model=saved_model)
            metrics, tables = _score_splits(fitted, score_test and output is not None)
            if output is not None:
                model_name = f"{describe_training(config, start)}, in model/ beside this report"
                subject = Subject(model_name, describe_data(data_paths), _list_notes(fitted))
                with run.write_results() as results_directory:
                    _write_files(results_directory, fitted, subject, metrics, tables)
    return saved_model


def _score_splits(fitted: FittedModel, score_test: bool) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """Returns the metrics, and the predictions of each scored split."""
    metrics: dict[str, Any] = {
        "device": describe_devices(),
        "threshold": describe_threshold(fitted.model),
        "images": fitted.examples["split"].value_counts().to_dict(),
        "fusion": {"fitted_on": fitted.fusion.fitted_on, "out_of_fold": fitted.fusion.out_of_fold_scores},
    }
    tables = {}
    for name in ("validation", "test") if score_test else ("validation",):
        if name in metrics["images"]:
            tables[name], metrics[name] = evaluate_predictions(fitted.model, *fitted.predict_split(name))
    if metrics["validation"]["is_at_chance"]:
        logger.warning(describe_auc_at_chance("validation", metrics["validation"]))
    return metrics, tables


def _list_notes(fitted: FittedModel) -> list[str]:
    split = fitted.fusion.fitted_on
    fitted_on = "is the source model's" if split == SOURCE_MODEL else f"was fitted on {split}"
    return [
        describe_grouping(fitted.examples),
        f"The committee {fitted_on}. Validation was used for early stopping, so its metrics are optimistic.",
    ]


def _write_files(
    directory: Path,
    fitted: FittedModel,
    subject: Subject,
    metrics: Mapping[str, Any],
    tables: Mapping[str, pd.DataFrame],
) -> None:
    write_results(directory, Results(metrics, pd.concat(table.assign(split=name) for name, table in tables.items())))
    validation = fitted.examples.iloc[get_split_indices(fitted.examples, "validation")]
    write_report(directory / "report.html", fitted.model, subject, metrics, tables, validation, with_evidence=True)
