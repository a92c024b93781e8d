"""Paired comparison of two models. Pairing cancels per-lesion difficulty, so it resolves smaller differences."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from mdjax.errors import InputError
from mdjax.evaluation.bootstrap import bootstrap_metrics, compute_percentile_interval
from mdjax.evaluation.metrics import Metrics, Weights, compute_point_estimates
from mdjax.evaluation.summary import count_examples, create_table_statistic, is_missed


def compare_predictions(
    first: pd.DataFrame, second: pd.DataFrame, *, part: str = "test", seed: int = 0
) -> dict[str, Any]:
    """Returns each metric of two `predictions.csv` tables on their common images, with first minus second.

    Each difference has a 95% interval by paired bootstrap over lesions. Of a table with a `split` column, only the rows
    of the split `part` are used. The labels and lesion ids are those of `first`.

    >>> first = pd.DataFrame({"image": list("abcd"), "lesion": list("abcd"), "melanoma": [False, False, True, True]})
    >>> first = first.assign(melanoma_probability=[0.1, 0.2, 0.7, 0.9], decision="refer")
    >>> second = first.assign(melanoma_probability=[0.1, 0.8, 0.7, 0.9])
    >>> auc = compare_predictions(first, second)["figures"]["auc"]
    >>> auc["first"], auc["second"], auc["difference"]
    (1.0, 0.75, 0.25)
    """
    first, second = pair_predictions(first, second, part=part)
    statistics = create_table_statistic(first), create_table_statistic(second)

    def compute_differences(weights: Weights) -> Metrics:
        first_values, second_values = (statistic(weights) for statistic in statistics)
        return {name: first_values[name] - second_values[name] for name in first_values}

    replicates = bootstrap_metrics(compute_differences, first["lesion"], seed=seed)
    first_metrics, second_metrics = (compute_point_estimates(statistic, len(first)) for statistic in statistics)
    comparisons = {
        name: {
            "first": first_value,
            "second": second_value,
            "difference": first_value - second_value,
            "interval": compute_percentile_interval(replicates[name]),
        }
        for name, first_value in first_metrics.items()
        if first_value is not None and (second_value := second_metrics[name]) is not None
    }
    misses = {"misses": _compare_misses(first, second)} if "melanoma" in first else {}
    return count_examples(first) | {"figures": comparisons} | misses


def pair_predictions(
    first: pd.DataFrame, second: pd.DataFrame, *, part: str = "test"
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns the rows of the images common to both tables, in the same order and with the labels of `first`."""
    first, second = _index_by_image(first, part), _index_by_image(second, part)
    if "lesion" not in first:
        raise InputError('The first table has no column "lesion". Pass a predictions.csv from `train` or `evaluate`.')
    if (common_images := first.index.intersection(second.index)).empty:
        raise InputError("The two sets of predictions have no held-out image in common.")
    first, second = first.loc[common_images], second.loc[common_images]
    if "melanoma" not in first:
        return first, second.drop(columns="melanoma", errors="ignore")
    if not {"melanoma_probability", "decision"} <= set(second):
        raise InputError('The second table must have the columns "melanoma_probability" and "decision".')
    if "melanoma" in second and len(
        conflicts := common_images[first["melanoma"].to_numpy() != second["melanoma"].to_numpy()]
    ):
        raise InputError(f'"{conflicts[0]}" has different "melanoma" labels in the two tables; they must agree.')
    return first, second.assign(melanoma=first["melanoma"])


def _index_by_image(table: pd.DataFrame, split: str) -> pd.DataFrame:
    rows = table[table["split"] == split] if "split" in table else table
    if len(duplicates := rows.loc[rows["image"].duplicated(), "image"]):
        raise InputError(f'"{duplicates.iloc[0]}" has two rows in one table; "image" must be unique.')
    return rows.assign(iou=rows.get("iou", np.nan), flags=rows.get("flags", "")).set_index("image")


def _compare_misses(first: pd.DataFrame, second: pd.DataFrame) -> dict[str, float]:
    """Counts the lesions on which one model misses more images, and runs McNemar's exact test, valid at any count."""
    miss_differences = pd.Series(1 * is_missed(first) - is_missed(second)).groupby(first["lesion"].to_numpy()).sum()
    first_count, second_count = int((miss_differences > 0).sum()), int((miss_differences < 0).sum())
    p_value = min(1.0, 2 * float(special.bdtr(min(first_count, second_count), first_count + second_count, 0.5)))
    return {"more_by_first": first_count, "more_by_second": second_count, "p_value": p_value}
