"""`mdjax evaluate`: scores a trained model on held-out data, at its saved threshold."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mdjax.commands.baseline_predictions import open_baseline
from mdjax.commands.case_commands import describe_model
from mdjax.commands.held_out_examples import Selection, select_split
from mdjax.commands.inputs import ModelSource, log_command_start, open_model
from mdjax.commands.notebook import Data, accept_data_frames, describe_data
from mdjax.commands.results import GROUPS_FILE, Results, write_results
from mdjax.config import Config
from mdjax.data.datasets import Paths, convert_to_paths
from mdjax.data.group_columns import read_group_columns, require_columns
from mdjax.data.label_sets import get_exact_classes
from mdjax.data.overlap import RECOGNITION_NOTE
from mdjax.errors import InputError
from mdjax.evaluation.challenges import FORMATS, isic_submission, require_format
from mdjax.evaluation.comparison import compare_predictions, pair_predictions
from mdjax.evaluation.groups import Summaries, assign_column_groups, summarize_groups
from mdjax.evaluation.summary import summarize_predictions
from mdjax.model.scoring import (
    create_mask_table,
    create_results_table,
    describe_threshold,
    evaluate_predictions,
    predict_examples,
)
from mdjax.model.trained_model import Model
from mdjax.report.model_report import Subject, write_report
from mdjax.runs.run_datasets import require_labels
from mdjax.system.devices import describe_devices
from mdjax.system.files import write_csv
from mdjax.system.outputs import RESULT_FILES, check_output_directory, write_outputs

logger = logging.getLogger(__name__)


@accept_data_frames
def evaluate(
    model: ModelSource,
    data: Data,
    output: str | Path | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    splits: Paths | None = None,
    part: str | None = None,
    against: Model | str | Path | None = None,
    group_by: str | Iterable[str] = (),
    formats: Sequence[str] = (),
    batch_size: int | None = None,
    shared_ids: bool | None = None,
) -> Results:
    """Scores `model` on labeled data, without the lesions that it was trained or calibrated on.

    Args:
        model: A `Model`, its directory, or None for the starter model.
        data: A data set's path, a DataFrame with the columns `image` and `label`, or a list of them. Data without
            diagnoses is scored on its masks alone.
        output: The directory for `metrics.json`, `predictions.csv`, `metrics_by_group.csv` and `report.html`.
            With None, nothing is written.
        columns: Column names by role, as in {"label": "Befund"}.
        splits: Split files. Only the split `part` is then scored, by default test.
        against: A baseline model, or its `predictions.csv`, for a paired comparison.
        group_by: Columns of the data's table. Every metric is also computed for each of their values.
        formats: ISIC submissions to write in `output`, such as "isic2019".
        shared_ids: Whether equal ids in different data sets name the same lesions and patients.

    Returns:
        The metrics as a dict, with the tables `.predictions` and `.metrics_by_group`.
    """
    model_name, model, data_paths = describe_model(model), open_model(model), convert_to_paths(data)
    data_name, output = describe_data(data_paths), None if output is None else Path(output)
    group_by = list(dict.fromkeys([group_by] if isinstance(group_by, str) else group_by))
    for name in formats:
        require_format(name)
    if formats and output is None:
        raise InputError("formats are written as files, so they need an output. Or call mdjax.isic_submission.")
    baseline = None if against is None else open_baseline(against, output)
    optional_names = [*map(_get_submission_name, formats), *([GROUPS_FILE] if group_by else [])]
    if output is not None:
        input_paths = [*data_paths, *convert_to_paths(splits)]
        check_output_directory(output, "evaluate", [*RESULT_FILES, *optional_names], input_paths=input_paths)
    require_columns(data_paths, columns, group_by)
    selection = select_split(
        data_paths, columns, splits, part, default="test", config=model.card.config, shared_ids=shared_ids
    )
    held_out = _exclude_training_data(selection, model, data_name, "the model", shared_ids)
    examples, (image_count, lesion_count) = held_out.examples, held_out.count_excluded(selection)
    if formats and _has_only_masks(examples):
        raise InputError(f"{data_name}: has no diagnoses, so only masks are scored. `mdjax predict` classifies images.")
    group_values = read_group_columns(held_out.all_examples, columns, group_by)[held_out.is_selected]
    exclusion_note = (
        f"Left out, as the model was fitted or calibrated on them: {image_count:,} images of {lesion_count:,} lesions."
    )
    is_warning_by_note = {exclusion_note: image_count > 0, RECOGNITION_NOTE: False}
    if isinstance(baseline, Model):
        paired = _exclude_training_data(held_out, baseline, data_name, "the other model", shared_ids)
        unpaired_count, _ = paired.count_excluded(held_out)
        note = f"The comparison leaves out {unpaired_count:,} more, which the other model has seen."
        is_warning_by_note |= {note: unpaired_count > 0} | dict.fromkeys(
            _compare_positive_classes(model, baseline), True
        )
    elif baseline is not None:
        is_warning_by_note |= dict.fromkeys(_check_pairing(examples, baseline, against), True)
    log_command_start("Evaluating", model.card.config.notice)
    for note, is_warning in is_warning_by_note.items():
        logger.log(logging.WARNING if is_warning else logging.INFO, note)

    predictions, summary = _score_examples(model, examples, batch_size)
    metrics = {
        "device": describe_devices(),
        "threshold": describe_threshold(model),
        "left_out": image_count,
        "left_out_lesions": lesion_count,
        "evaluation": summary,
    }
    if isinstance(baseline, Model):
        baseline = _predict_baseline(baseline, paired.examples, batch_size)
    if baseline is not None:
        comparison = compare_predictions(predictions, baseline, seed=model.card.config.seed)
        baseline_name = "the other model" if isinstance(against, Model) else str(against)
        metrics["comparison"] = {"against": baseline_name, **comparison}
    if group_by:
        groups = {name: assign_column_groups(values) for name, values in group_values.items()}
        metrics["groups"] = _summarize_columns(model.card.config, examples, predictions, groups)
        predictions = predictions.assign(**{f"group_{name}": groups[name].to_numpy(str) for name in groups})
    results = Results(metrics, predictions)
    if output is not None:
        data_name += f", {part or 'test'} split" if splits or part else ""
        subject = Subject(model_name, data_name, list(is_warning_by_note))
        _write_files(output, model, results, predictions, examples, subject, formats)
    return results


def _summarize_columns(
    config: Config, examples: pd.DataFrame, predictions: pd.DataFrame, groups: Mapping[str, pd.Series]
) -> dict[str, Summaries]:
    if "diagnosis" in predictions:
        predictions = predictions.assign(true_class=get_exact_classes(examples, config))
    return {name: summarize_groups(predictions, groups[name], seed=config.seed) for name in groups}


def _write_files(
    output: Path,
    model: Model,
    results: Results,
    predictions: pd.DataFrame,
    examples: pd.DataFrame,
    subject: Subject,
    formats: Sequence[str],
) -> None:
    """Unlike `results.predictions`, `predictions` has a file for each array, which the report may show."""
    with write_outputs(output, "evaluate", stale_names=[GROUPS_FILE, *map(_get_submission_name, FORMATS)]) as directory:
        write_results(directory, results)
        for name in formats:
            submission = isic_submission(results.predictions, name, threshold=model.card.threshold)
            write_csv(directory / _get_submission_name(name), submission)
        write_report(directory / "report.html", model, subject, results, {"evaluation": predictions}, examples)


def _get_submission_name(challenge: str) -> str:
    return f"submission_{challenge}.csv"


def _has_only_masks(examples: pd.DataFrame) -> bool:
    return examples["melanoma"].isna().all() and (examples["mask_path"] != "").any()


def _exclude_training_data(
    selection: Selection, model: Model, data_name: str, model_name: str, shared_ids: bool | None
) -> Selection:
    """Raises `InputError` if `model` can score none of the remaining examples."""
    if not _has_only_masks(selection.examples):
        require_labels(data_name, selection.examples, model.card.config)
    elif model.card.config.segmenter is None:
        raise InputError(f"{data_name}: has masks but no diagnoses, and {model_name} has no segmenter to score.")
    held_out = selection.exclude_fingerprints(model.card.training_fingerprints, shared_ids=shared_ids)
    if not held_out.is_selected.any():
        raise InputError(
            f"{data_name}: {model_name} was fitted or calibrated on all of these lesions, so none is left to score."
        )
    return held_out


def _compare_positive_classes(model: Model, baseline: Model) -> list[str]:
    """Returns a note if the models detect different classes, since both are scored on the labels of `model`."""
    expected, actual = (sorted(card.config.positive_classes) for card in (model.card, baseline.card))
    note = f"The other model has positive_classes = {actual}, but is scored on this model's, {expected}."
    return [] if actual == expected else [note]


def _check_pairing(examples: pd.DataFrame, baseline: pd.DataFrame, source: object) -> list[str]:
    """Returns notes on `baseline`. Raises `InputError`, before any scoring, if it predicts other data."""
    labels = examples[["image", "melanoma"]].assign(lesion=examples["group"]).dropna(axis="columns")
    try:
        pair_predictions(labels, baseline)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    return [] if "iou" in baseline else [f"{source} does not say which lesions its model was fitted on."]


def _score_examples(
    model: Model, examples: pd.DataFrame, batch_size: int | None
) -> tuple[pd.DataFrame, dict[str, Any]]:
    if _has_only_masks(examples):
        results = create_mask_table(model, examples, "Segmenting")
        return results, summarize_predictions(results, seed=model.card.config.seed)
    return evaluate_predictions(model, examples, *predict_examples(model, examples, "Evaluating", batch_size))


def _predict_baseline(baseline: Model, examples: pd.DataFrame, batch_size: int | None) -> pd.DataFrame:
    if _has_only_masks(examples):
        return create_mask_table(baseline, examples, "Comparing")
    return create_results_table(examples, *predict_examples(baseline, examples, "Comparing", batch_size))
