"""The reports that `train`, `evaluate` and `cross-validate` write."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from mdjax.config import TRAITS, Config
from mdjax.data.images import ImageArray, Mask, read_image
from mdjax.evaluation.bootstrap import MIN_BOOTSTRAP_LESIONS
from mdjax.evaluation.groups import Summaries, flatten_summary
from mdjax.evaluation.subgroups import describe_auc_at_chance
from mdjax.evaluation.summary import get_ranking_scores, is_missed, is_referred
from mdjax.model.cases import CaseOptions
from mdjax.model.trained_model import Model
from mdjax.report.evidence_gallery import (
    compute_example_case,
    create_example_explainer,
    render_case_panel,
    render_window_sweep,
    select_labeled_lesions,
)
from mdjax.report.figures import plot_reliability, plot_roc_curves
from mdjax.report.pages import Miss, Panel, write_page
from mdjax.report.rendering import render_image
from mdjax.system.devices import map_in_threads

MISSES_SHOWN = 24
THUMBNAIL_SIZE = 360

Segment = Callable[[ImageArray], Mask]


class Subject(NamedTuple):
    """What a report is about."""

    model_name: str
    data_name: str
    notes: Sequence[str]


def write_report(
    path: Path,
    model: Model,
    subject: Subject,
    metrics: Mapping[str, Any],
    results: Mapping[str, pd.DataFrame],
    examples: pd.DataFrame,
    *,
    with_evidence: bool = False,
) -> None:
    """Writes the report of `results`, which maps each evaluated split to its table of predictions.

    The sample images are the first `examples` of each class.
    """
    config, samples, view_panels = model.card.config, select_labeled_lesions(model, examples), []
    for row in samples.groupby("melanoma", dropna=False).head(1).itertuples():
        explainer = create_example_explainer(model, row)
        panels = [Panel(name.replace("_", " "), render_image(view)) for name, view in explainer.lesion.views.items()]
        view_panels.append([Panel(_format_caption(row), render_image(explainer.image, explainer.lesion.mask)), *panels])
    write_page(
        path,
        "report.html",
        model.card,
        **_create_context(config, subject, metrics, results, model.segment if config.segmenter else None),
        promised_sensitivity=model.card.promised_sensitivity,
        view_panels=view_panels,
        evidence_panels=_render_evidence_panels(model, samples) if with_evidence else {},
    )


def write_cross_validation_report(
    path: Path, config: Config, subject: Subject, metrics: Mapping[str, Any], predictions: pd.DataFrame
) -> None:
    """Writes the report of out-of-fold `predictions`. It needs no fold's model, which another machine may have had."""
    write_page(
        path,
        "cross_validation.html",
        None,
        **_create_context(config, subject, metrics, {"pooled": predictions}, None),
        promised_sensitivity=min(fold["promised_sensitivity"] for fold in metrics["folds"].values()),
        folds=metrics["folds"],
        missing_folds=metrics["missing_folds"],
        group_by=metrics["group_by"],
    )


def _create_context(
    config: Config,
    subject: Subject,
    metrics: Mapping[str, Any],
    results: Mapping[str, pd.DataFrame],
    segment: Segment | None,
) -> dict[str, Any]:
    """Returns the variables of `results.html`. The test split comes first, as its metrics are the ones to quote."""
    names = sorted(results, key=lambda name: name != "test")
    labeled_results = {name: results[name] for name in names if "melanoma" in results[name]}
    return subject._asdict() | {
        "config": config,
        "splits": {name: metrics[name] for name in names},
        "groups": metrics.get("groups", {}),
        "describe_auc_at_chance": describe_auc_at_chance,
        "flatten_summary": flatten_summary,
        "select_defined": _select_defined_labels,
        "min_lesion_count": MIN_BOOTSTRAP_LESIONS,
        "curves": [
            _render_roc_panel(config, name, table)
            for name, table in labeled_results.items()
            if metrics[name]["auc"] is not None
        ],
        "reliability": _render_reliability_panels(labeled_results),
        "comparison": metrics.get("comparison"),
        "traits": TRAITS,
        "misses_by_split": {
            name: _render_worst_misses(config, table, segment) for name, table in labeled_results.items()
        },
    }


def _select_defined_labels(summaries: Summaries, labels: Mapping[str, str]) -> dict[str, str]:
    """Returns the entries of `labels` whose metric has a value in at least one of `summaries`."""
    rows = list(map(flatten_summary, summaries.values()))
    return {name: label for name, label in labels.items() if any(row.get(name) is not None for row in rows)}


def _format_caption(row: Any) -> str:
    return f"{row.image} ({row.label})"


def _render_roc_panel(config: Config, name: str, results: pd.DataFrame) -> Panel:
    scores = {"ensemble" if config.trees else "committee": get_ranking_scores(results)}
    scores |= {
        classifier.name.replace("_", " "): results[f"{classifier.name}_percentile"].to_numpy()
        for classifier in config.classifiers
    }
    return Panel(f"ROC curves: {name}", plot_roc_curves(results["melanoma"].to_numpy(), scores, is_referred(results)))


def _render_reliability_panels(results: Mapping[str, pd.DataFrame]) -> list[Panel]:
    scored = {name: table.dropna(subset="melanoma_probability") for name, table in results.items()}
    splits = {
        name: (table["melanoma"].to_numpy(), table["melanoma_probability"].to_numpy())
        for name, table in scored.items()
        if len(table)
    }
    return [Panel("Reliability of the probabilities", plot_reliability(splits))] if splits else []


def _render_worst_misses(config: Config, results: pd.DataFrame, segment: Segment | None) -> list[Miss]:
    """Returns the lowest-probability misses with the segmenter's contour, since a wrong mask explains many of them."""

    def render_miss(row: dict[str, Any]) -> Miss:
        image = read_image(row["path"])
        encoded_image = render_image(image, segment(image) if segment else None, max_size=THUMBNAIL_SIZE)
        indications = {classifier.name: row[f"{classifier.name}_percentile"] for classifier in config.classifiers}
        return Miss(row["image"], encoded_image, row["melanoma_probability"], indications)

    worst = results[is_missed(results)].nsmallest(MISSES_SHOWN, "melanoma_probability")
    return list(map_in_threads(render_miss, worst.to_dict("records")))


def _render_evidence_panels(model: Model, samples: pd.DataFrame) -> dict[str, list[Panel]]:
    config, settings = model.card.config, model.card.config.report
    target = None if config.is_multiclass else config.positive_classes[0]
    options = CaseOptions(settings.window, settings.stride, settings.samples, target=target)
    gallery = samples.groupby("label").head(settings.per_class).itertuples()
    return {
        "Weight of evidence": [render_case_panel(row, compute_example_case(model, row, options)) for row in gallery],
        "Window sizes": render_window_sweep(model, next(samples.itertuples()), options, settings.sweep),
    }
