"""Metrics for subgroups of a table of predictions: by source, lesion type and patient trait."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mdjax.config import TRAITS
from mdjax.evaluation.bootstrap import bootstrap_metrics, compute_proportion_interval
from mdjax.evaluation.metrics import create_mean_statistic
from mdjax.evaluation.summary import is_referred, summarize_diagnoses, summarize_predictions

UNKNOWN = "unknown"
_AGE_BANDS = {"under 30": 0, "30 to 44": 30, "45 to 59": 45, "60 to 74": 60, "75 and over": 75}


def get_known_traits(table: pd.DataFrame) -> list[str]:
    """Returns the traits for which at least one image has a value."""
    return [trait for trait in TRAITS if trait in table and (_assign_groups(table, trait) != UNKNOWN).any()]


def assign_age_bands(ages: pd.Series) -> pd.Categorical:
    return pd.cut(ages.to_numpy(float), [*_AGE_BANDS.values(), np.inf], right=False, labels=[*_AGE_BANDS])


def summarize_cohort(table: pd.DataFrame, *, seed: int = 0) -> dict[str, Any]:
    """Returns `summarize_predictions` with `is_at_chance`, and the cleared rates of `benign` and `other_cancers`.

    If `table` has predicted classes under `diagnosis` and any `true_class`, it adds the `diagnosis` metrics.
    """
    is_benign = ~table["melanoma"] & ~table["other_cancer"]
    summary = summarize_predictions(table, seed=seed)
    auc_lower_bound, _ = summary["intervals"].get("auc") or (summary["auc"], None)
    if {"diagnosis", "true_class"} <= set(table) and len(labeled := table[table["true_class"] != ""]):
        summary["diagnosis"] = summarize_diagnoses(
            *labeled[["true_class", "diagnosis", "lesion"]].to_numpy(str).T, seed=seed
        )
    return summary | {
        "is_at_chance": auc_lower_bound is not None and auc_lower_bound <= 0.5,
        "benign": _summarize_cleared(table[is_benign], seed),
        "other_cancers": _summarize_cleared(table[table["other_cancer"]], seed),
    }


def describe_auc_at_chance(name: str, summary: Mapping[str, Any]) -> str:
    """Returns the warning for the `summary` of the split `name`, whose `is_at_chance` is true."""
    start = f"The {name} AUC is {summary['auc']:.3f}"
    if summary["auc"] <= 0.5:
        return f"{start}, which is no better than chance."
    low, high = summary["intervals"]["auc"]
    return (
        f"{start}, but its 95% interval, {low:.3f} to {high:.3f}, includes 0.5. "
        "It takes more lesions to tell this model from chance."
    )


def summarize_sources(table: pd.DataFrame, *, seed: int = 0) -> dict[str, dict[str, Any]]:
    """Returns `summarize_cohort` of each source, lowest AUC first, or {} for a table of one source.

    Pooled metrics reward a model for recognizing the camera, wherever the sources differ in prevalence.
    """
    if "source" not in table or table["source"].nunique() < 2:
        return {}
    sources = table.groupby(_assign_groups(table, "source"), observed=True)
    summaries = {str(name): summarize_cohort(rows, seed=seed) for name, rows in sources}
    return dict(sorted(summaries.items(), key=lambda item: np.inf if item[1]["auc"] is None else item[1]["auc"]))


def count_misses_by_group(table: pd.DataFrame, *, seed: int = 0) -> dict[str, dict[str, dict[str, Any]]]:
    """Returns the miss counts and rates by trait and group, for the traits of `get_known_traits`."""
    return {
        trait: {
            str(group): _summarize_misses(rows, seed)
            for group, rows in table.groupby(_assign_groups(table, trait), observed=True)
        }
        for trait in get_known_traits(table)
    }


def _assign_groups(table: pd.DataFrame, trait: str) -> pd.Categorical:
    """Returns each row's group for `trait`, with the categories in the report's order."""
    if trait == "age":
        groups = assign_age_bands(table[trait])
    else:
        groups = pd.Categorical(table[trait].where(~table[trait].isin(["", UNKNOWN])))
    return groups.add_categories(UNKNOWN).fillna(UNKNOWN)


def _summarize_misses(rows: pd.DataFrame, seed: int) -> dict[str, Any]:
    melanoma = rows["melanoma"].to_numpy(bool)
    cleared = _summarize_cleared(rows[melanoma], seed)
    return {
        "melanoma_lesions": cleared["lesions"],
        "melanomas": cleared["images"],
        "missed": cleared["cleared"],
        "miss_rate": cleared["rate"],
        "interval": cleared["interval"],
        "others": int(np.sum(~melanoma)),
        "others_referred": int(np.sum(is_referred(rows) & ~melanoma)),
    }


def _summarize_cleared(rows: pd.DataFrame, seed: int) -> dict[str, Any]:
    """Returns how many of `rows` are `melanoma_unlikely`, and that rate with its interval."""
    is_cleared, lesions = 1.0 * ~is_referred(rows), rows["lesion"].to_numpy()
    rate = interval = None
    if len(rows):
        replicates = bootstrap_metrics(create_mean_statistic({"cleared": is_cleared}), lesions, seed=seed)["cleared"]
        rate, interval = float(is_cleared.mean()), compute_proportion_interval(replicates, is_cleared, lesions)
    counts = {"images": len(rows), "lesions": len(set(lesions)), "cleared": int(is_cleared.sum())}
    return counts | {"rate": rate, "interval": interval}
