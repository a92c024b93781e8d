"""Aggregates the scores of several runs into the columns of the paper's tables."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from mdjax.evaluation.bootstrap import bootstrap_metrics, compute_percentile_interval
from mdjax.evaluation.metrics import (
    Metrics,
    Weights,
    compute_decision_outcomes,
    compute_ranking_metrics,
    create_mean_statistic,
    create_ranking_statistic,
)
from mdjax.experiments.fold_jobs import FoldResult
from mdjax.experiments.roc_curves import RunScores, average_by_threshold
from mdjax.experiments.tables import Value

SENSITIVITY = 0.9
FPR_AT_10_PERCENT_MISSES = "false_positive_rate_at_10_percent_misses"
GAIN_CAPTION = (
    "The paper has no such table. Each gain is in the mean AUC, with the ends of its 95% interval by paired bootstrap "
    "over lesions. The networks are not refitted, so the interval leaves out the luck of training."
)


def extract_runs(results: Iterable[FoldResult], columns: Sequence[str] = ("log_odds",)) -> list[RunScores]:
    """Returns one run for each fold and score column."""
    return [
        RunScores(result.images["melanoma"].to_numpy(bool), result.images[column].to_numpy(float))
        for result in results
        for column in columns
    ]


def compute_mean_and_std(values: Iterable[float]) -> Value:
    """Returns (mean, sample standard deviation), or only the mean of a single value."""
    array = np.fromiter(values, float)
    return (float(array.mean()), float(array.std(ddof=1))) if len(array) > 1 else float(array.mean())


def aggregate_run_metrics(runs: Sequence[RunScores], names: Sequence[str]) -> dict[str, Value]:
    """Returns the mean and std over `runs` of each metric in `names`. Decisions are at 0.5, as in the paper."""
    run_metrics = pd.DataFrame(map(_compute_run_metrics, runs))
    return {name: compute_mean_and_std(run_metrics[name]) for name in names if name in run_metrics}


def compute_mean_curve_metrics(runs: Sequence[RunScores]) -> dict[str, Value]:
    """Returns the columns of Tables 6 and 7. The per-run rate shows the effect of averaging by threshold."""
    curve, run_means = average_by_threshold(runs), aggregate_run_metrics(runs, ["auc", FPR_AT_10_PERCENT_MISSES])
    return {
        "auc": run_means["auc"],
        "best_balanced_accuracy": float(curve.balanced_accuracy.max()),
        FPR_AT_10_PERCENT_MISSES: float(curve.false_positive_rate[curve.find_sensitivity_index(SENSITIVITY)]),
        f"{FPR_AT_10_PERCENT_MISSES}_by_run": run_means[FPR_AT_10_PERCENT_MISSES],
    }


class MeanAuc(NamedTuple):
    value: float
    replicates: np.ndarray
    """Bootstrap replicates over lesions, which are paired for the same images and seed."""


def compute_mean_auc(results: Sequence[FoldResult], columns: Sequence[str] = ("log_odds",), *, seed: int) -> MeanAuc:
    lesions = pd.concat(result.images for result in results).set_index("image")["group"].sort_index()
    rankings = [
        (lesions.index.get_indexer(result.images["image"]), create_ranking_statistic(*run))
        for result in results
        for run in extract_runs([result], columns)
    ]

    def statistic(weights: Weights) -> Metrics:
        return {
            "auc": np.mean([compute_ranking(weights[..., rows])["auc"] for rows, compute_ranking in rankings], axis=0)
        }

    return MeanAuc(
        float(statistic(np.ones(len(lesions)))["auc"]), bootstrap_metrics(statistic, lesions, seed=seed)["auc"]
    )


def compute_auc_gain(first: MeanAuc, second: MeanAuc) -> dict[str, Value]:
    """Returns the AUC of `first` minus that of `second`, and the bounds of its paired 95% interval."""
    interval = compute_percentile_interval(first.replicates - second.replicates) or ()
    return {"auc_gain": first.value - second.value, **dict(zip(("low", "high"), interval, strict=False))}


def _compute_run_metrics(run: RunScores) -> dict[str, float | None]:
    is_positive = run.scores >= 0
    outcomes = compute_decision_outcomes(run.melanoma, is_positive) | {"accuracy": 1.0 * (is_positive == run.melanoma)}
    rates = create_mean_statistic(outcomes)(np.ones(len(is_positive)))
    return compute_ranking_metrics(*run) | {
        "accuracy": float(rates["accuracy"]),
        "balanced_accuracy": float(rates["sensitivity"] + rates["specificity"]) / 2,
        "false_negative_rate": float(1 - rates["sensitivity"]),
    }
