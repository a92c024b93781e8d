"""Tables 4 to 7 and Figures 4 and 5, from the fold results of `committees`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from mdjax.data.images import read_image
from mdjax.experiments import paper
from mdjax.experiments.committees import FEATURES, SOFTMAX, get_classifiers, get_seed_columns, get_variants
from mdjax.experiments.experiment_config import ExperimentConfig
from mdjax.experiments.experiment_datasets import ExperimentDatasets
from mdjax.experiments.figures import Example, plot_indications, plot_mean_curves
from mdjax.experiments.fold_jobs import FoldResult
from mdjax.experiments.fold_metrics import (
    FPR_AT_10_PERCENT_MISSES,
    GAIN_CAPTION,
    SENSITIVITY,
    aggregate_run_metrics,
    compute_auc_gain,
    compute_mean_auc,
    compute_mean_curve_metrics,
    extract_runs,
)
from mdjax.experiments.roc_curves import MeanCurve, RunScores, average_by_threshold
from mdjax.experiments.tables import Findings, ResultFigure, Row, Table, Value

OUTCOMES = {
    "true negative": (False, False),
    "true positive": (True, True),
    "false positive": (False, True),
    "false negative": (True, False),
}
"""Whether the lesion is a melanoma, and whether it is referred."""
CURVE_POINTS = 500
MEAN_CURVE_CAPTION = (
    "The AUC is the mean over runs. The next two figures are read off the curve averaged by threshold, on the very "
    "lesions that are scored, so they promise nothing. The last is read off each run's own curve."
)


def compute_findings(spec: ExperimentConfig, datasets: ExperimentDatasets, results: Sequence[FoldResult]) -> Findings:
    classifier_configs = get_classifiers(spec, datasets)
    names = [classifier.name for classifier in classifier_configs]
    views = {name: extract_runs(results, [f"{name} view"]) for name in names}
    committees = {name: extract_runs(results, get_seed_columns(spec, name)) for name in get_variants(spec, names)}
    ablations = {name: runs for name, runs in committees.items() if name.startswith("all except")}
    compared = {name: runs for name, runs in committees.items() if name not in ablations}
    whole_view_names = [
        classifier.name
        for classifier in classifier_configs
        if classifier.view == "whole" and classifier.target == "label"
    ]
    compared |= {name: views[name] for name in whole_view_names}

    compute_at_half = partial(aggregate_run_metrics, names=paper.METRICS_AT_HALF)
    tables = [
        Table(
            "table4",
            "Table 4: the views",
            "Decisions are at 0.5. A veil classifier learns the veil, and is scored here on melanoma.",
            _create_rows("classifier", views, compute_at_half, paper.TABLE_4),
        ),
        Table(
            "table5",
            "Table 5: both committees",
            "Over folds and seeds. Decisions are at 0.5.",
            _create_rows(
                "inputs",
                {input_type: committees[input_type] for input_type in (SOFTMAX, FEATURES)},
                compute_at_half,
                paper.TABLE_5,
            ),
        ),
        Table(
            "table6",
            "Table 6: the bias",
            MEAN_CURVE_CAPTION,
            _create_rows("committee", compared, compute_mean_curve_metrics, paper.TABLE_6),
        ),
        Table(
            "table7",
            "Table 7: leaving one view out",
            MEAN_CURVE_CAPTION,
            _create_rows(
                "committee", {FEATURES: committees[FEATURES]} | ablations, compute_mean_curve_metrics, paper.TABLE_7
            ),
        ),
        Table(
            "gains",
            "What each step gains",
            GAIN_CAPTION,
            _compute_gain_rows(spec, results, whole_view_names, list(ablations)),
        ),
    ]
    curves = {name: average_by_threshold(runs) for name, runs in compared.items()}
    figures = [_create_figure4(curves), _create_figure5(spec, datasets, results, names, curves[FEATURES])]
    notes = [_describe_fitting_splits(results, input_type) for input_type in (SOFTMAX, FEATURES)]
    if len(classifier_configs) < len(spec.config.classifiers):
        notes.append(
            "The data has no veil labels, so there is no blue-white veil classifier. The paper's learns on derm7pt."
        )
    if {classifier.backbone for classifier in classifier_configs} != {"densenet201"}:
        notes.append(
            "The paper's figures are for DenseNet-201. With DenseNet-169, its section 4.8 finds the same order of the "
            "whole view and both committees, each about 1% lower."
        )
    return Findings(tables, figures, notes)


def _create_rows(
    column_name: str,
    runs: Mapping[str, Sequence[RunScores]],
    compute_metrics: Callable[[Sequence[RunScores]], dict[str, Value]],
    reported: Mapping[str, paper.Reported],
) -> list[Row]:
    """Returns the rows in the paper's order, including the paper's rows for which this experiment has no run."""
    return [
        Row(
            {column_name: name, "runs": len(runs.get(name, ()))},
            compute_metrics(runs[name]) if name in runs else {},
            reported.get(name, {}),
        )
        for name in {**reported, **runs}
    ]


def _compute_gain_rows(
    spec: ExperimentConfig, results: Sequence[FoldResult], whole_view_names: Sequence[str], ablations: Sequence[str]
) -> list[Row]:
    columns = {name: get_seed_columns(spec, name) for name in (SOFTMAX, FEATURES, *ablations)}
    columns |= {f"{name} view": [f"{name} view"] for name in whole_view_names}
    aucs = {
        name: compute_mean_auc(results, column_names, seed=spec.config.seed) for name, column_names in columns.items()
    }
    pairs = [(input_type, f"{name} view") for name in whole_view_names for input_type in (SOFTMAX, FEATURES)]
    pairs += [(FEATURES, other) for other in (SOFTMAX, *ablations)]
    return [
        Row({"of": first, "over": second}, compute_auc_gain(aucs[first], aucs[second]), {}) for first, second in pairs
    ]


def _describe_fitting_splits(results: Sequence[FoldResult], input_type: str) -> str:
    counts = Counter(result.images[f"{input_type} fitted on"].iloc[0] for result in results)
    sources = " and ".join(f"the {source} part in {count}" for source, count in counts.items())
    return f"The {input_type} committees were fitted on {sources} of the folds."


def _create_figure4(curves: Mapping[str, MeanCurve]) -> ResultFigure:
    reported = {
        name: float(np.asarray(paper.TABLE_6[name][FPR_AT_10_PERCENT_MISSES]))
        for name in curves
        if name in paper.TABLE_6
    }
    names_with_std = [name for name in curves if "bias" not in name.split()]
    points = pd.concat({name: _subsample_curve(curve) for name, curve in curves.items()}, names=["curve", None])
    caption = (
        "ROC curves averaged by threshold. Left: their top quarter, with a dot at the best balanced accuracy and a "
        "ring where the paper's curve misses 10%. Right: the population standard deviation over runs, at five points."
    )
    image = plot_mean_curves(curves, names_with_std, reported, sensitivity=SENSITIVITY)
    return ResultFigure("figure4", "Figure 4: mean ROC curves", caption, image, points.reset_index("curve"))


def _subsample_curve(curve: MeanCurve) -> pd.DataFrame:
    points = pd.DataFrame(curve._asdict())
    return points.iloc[np.unique(np.linspace(0, len(points) - 1, CURVE_POINTS).astype(int))]


def _create_figure5(
    spec: ExperimentConfig,
    datasets: ExperimentDatasets,
    results: Sequence[FoldResult],
    names: Sequence[str],
    curve: MeanCurve,
) -> ResultFigure:
    threshold = curve.threshold[curve.find_sensitivity_index(SENSITIVITY)]
    images = pd.concat(result.images.assign(fold=result.fold) for result in results).sort_values("image")
    is_referred = images[get_seed_columns(spec, FEATURES)[0]] >= threshold
    first_images = pd.concat(
        images[(images["melanoma"] == melanoma) & (is_referred == is_positive)].head(1).assign(outcome=outcome)
        for outcome, (melanoma, is_positive) in OUTCOMES.items()
    )[["outcome", "image", "fold", *(f"{name} percentile" for name in names)]]
    paths = datasets.examples.set_index("image")["path"]
    examples = {
        outcome: Example(image, read_image(paths[image]), dict(zip(names, percentiles, strict=True)))
        for outcome, image, _, *percentiles in first_images.itertuples(index=False)
    }
    caption = (
        "The first image by name of each outcome, for the feature-layer committee of the first seed, at the threshold "
        "where the mean curve misses 10%. Each bar is a classifier's percentile among its fold's validation images, "
        "with both classes weighing the same. The paper's blind reading by two dermatologists is not reproduced."
    )
    image = plot_indications({outcome: examples.get(outcome) for outcome in OUTCOMES})
    return ResultFigure("figure5", "Figure 5: indications", caption, image, first_images)
