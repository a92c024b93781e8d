"""A fold's predictions as a table, and the metrics of all folds pooled."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mdjax.config import TRAITS, Config
from mdjax.data.label_sets import get_exact_classes
from mdjax.evaluation.bootstrap import Interval, compute_percentile_interval
from mdjax.evaluation.groups import summarize_groups
from mdjax.evaluation.metrics import compute_ranking_metrics
from mdjax.evaluation.subgroups import count_misses_by_group, get_known_traits, summarize_cohort, summarize_sources
from mdjax.evaluation.summary import get_ranking_scores
from mdjax.experiments.fold_jobs import FoldResult
from mdjax.experiments.fold_metrics import compute_mean_auc
from mdjax.model.scoring import create_results_table
from mdjax.model.trained_model import stack_scores
from mdjax.runs.model_fitting import FittedModel
from mdjax.runs.run_datasets import FITTING_SPLITS, RunDatasets

_GUARANTEE_FIELDS = ["calibration_lesions", "promised_sensitivity"]


def create_fold_table(fitted: FittedModel) -> pd.DataFrame:
    """Returns a row for each scored image, with its fold's thresholds. It has no paths, so it fits any machine."""
    examples, predictions, ious = fitted.predict_split("test")
    card, log_odds = fitted.model.card, stack_scores(predictions).opinions
    table = create_results_table(examples, predictions, ious).drop(columns=[*TRAITS, "path"], errors="ignore")
    table = table.assign(**{f"{name}_log_odds": np.asarray(values, float) for name, values in log_odds.items()})
    table = table.assign(**card.model_dump(include={"threshold", *_GUARANTEE_FIELDS}))
    return table.assign(other_cancer_threshold=card.other_cancers.threshold) if card.other_cancers else table


def pool_folds(
    config: Config, folds: Mapping[str, RunDatasets], results: Sequence[FoldResult], group_by: str | None
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Returns the out-of-fold predictions, and their metrics: `pooled`, `groups` and each of `folds`.

    The decisions are those of each row's own fold. No threshold is applied to the pooled probabilities.
    """
    names, examples = list(folds), next(iter(folds.values())).main.set_index("image")
    table = pd.concat(result.images.assign(fold=result.fold) for result in results).sort_values("image")
    examples = examples.loc[table["image"]].reset_index()
    # JSON has no NaN, so a column without any value is read as None.
    table = table.reset_index(drop=True).fillna(np.nan).infer_objects().drop(columns=_GUARANTEE_FIELDS)
    table.insert(1, "fold", table.pop("fold"))
    if group_by:
        table[f"group_{group_by}"] = examples["fold_value"]
    table = pd.concat([table, examples[[*get_known_traits(examples), "path"]]], axis="columns")

    labeled = table.assign(true_class=get_exact_classes(examples, config))
    pooled: dict[str, Any] = summarize_cohort(labeled, seed=config.seed) | {
        "classifiers": {settings.name: _rank_classifier(table, settings.name) for settings in config.classifiers},
        "misses": count_misses_by_group(table, seed=config.seed),
        "sources": summarize_sources(labeled, seed=config.seed),
    }
    pooled["mean_fold_auc"], pooled["intervals"]["mean_fold_auc"] = _compute_mean_fold_auc(results, config.seed)
    fold_names = pd.Series(pd.Categorical.from_codes(table["fold"] - 1, names))
    groups = {"fold": summarize_groups(labeled, fold_names, seed=config.seed)}
    return table, {
        "folds": {names[result.fold - 1]: _describe_fold(result, folds[names[result.fold - 1]]) for result in results},
        "pooled": pooled,
        "groups": groups | ({"source": pooled["sources"]} if pooled["sources"] else {}),
    }


def _compute_mean_fold_auc(results: Sequence[FoldResult], seed: int) -> tuple[float | None, Interval]:
    """Returns the mean AUC of the folds that have both classes, and its interval. No calibration map affects it."""
    rankable = [
        result._replace(images=images.assign(group=images["lesion"], score=get_ranking_scores(images)))
        for result in results
        if (images := result.images)["melanoma"].nunique() == 2
    ]
    if not rankable:
        return None, None
    mean_auc = compute_mean_auc(rankable, ["score"], seed=seed)
    return mean_auc.value, compute_percentile_interval(mean_auc.replicates)


def _rank_classifier(table: pd.DataFrame, name: str) -> dict[str, float | None]:
    """As with the probability, an image without a score ranks first."""
    return compute_ranking_metrics(table["melanoma"].to_numpy(bool), table[f"{name}_log_odds"].fillna(1e30).to_numpy())


def _describe_fold(result: FoldResult, datasets: RunDatasets) -> dict[str, Any]:
    image_counts = datasets.main["split"].value_counts()
    fitted_columns = result.images.columns.intersection(["threshold", "other_cancer_threshold", *_GUARANTEE_FIELDS])
    return {
        "fold": result.fold,
        **{f"{split}_images": int(image_counts[split]) for split in (*FITTING_SPLITS, "calibration", "test")},
        **result.images[fitted_columns].head(1).to_dict("records")[0],
        "device": result.device,
        "seconds": result.seconds,
    }
