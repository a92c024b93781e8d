"""Every metric by the values of a column, such as a camera, a clinic or a thickness."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from mdjax.evaluation.subgroups import UNKNOWN, assign_age_bands, summarize_cohort
from mdjax.evaluation.summary import summarize_predictions

MAX_DISTINCT_NUMBERS = 20
"""A column with more is a measurement, and is divided into quartiles."""
MAX_GROUP_COUNT = 50
COUNT_NAMES = ("images", "lesions", "melanomas", "melanoma_lesions", "masks", "missed", "cannot_assess")

_NUMBER = r"[-+]?(?:\d+(?:[.,]\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_ID_COLUMN = re.compile(r"(?i:(?<![a-z])(?:ids?|code|source|clinic|cent(?:er|re)|hospital))$|[a-z]I[Dd]$")
_AGE_COLUMN = re.compile(r"(?i)age([\W_]*(approx(imate)?|years))?\W*")

Summaries = dict[str, dict[str, Any]]


def assign_column_groups(values: pd.Series) -> pd.Series:
    """Returns the group of each of the text `values`, as a categorical in the report's order. "" is `UNKNOWN`.

    Numbers come first, in numeric order. Ages become bands, and more than `MAX_DISTINCT_NUMBERS` other numbers become
    quartiles, unless the column's name says that they are ids. Groups beyond the `MAX_GROUP_COUNT` largest are pooled.

    >>> assign_column_groups(pd.Series(["10", "", "9", "in situ"], name="stage")).cat.categories.tolist()
    ['9', '10', 'in situ', 'unknown']
    """
    numbers = values.where(values.str.fullmatch(_NUMBER)).str.replace(",", ".").astype(float)
    numbers, labels = numbers.where(np.isfinite(numbers)), values.replace("", UNKNOWN)
    if _AGE_COLUMN.fullmatch(str(values.name)):
        labels = labels.mask(numbers >= 0, pd.Series(assign_age_bands(numbers), values.index).astype(str))
    elif numbers.nunique() > MAX_DISTINCT_NUMBERS and not _ID_COLUMN.search(str(values.name)):
        edges = np.nanquantile(numbers, [0.25, 0.5, 0.75], method="inverted_cdf")
        quartiles = numbers.dropna().groupby(np.searchsorted(edges, numbers.dropna()))
        labels = labels.mask(numbers.notna(), quartiles.transform(_format_range))
    sort_keys = pd.DataFrame({"number": numbers.groupby(labels).min()}).drop(index=UNKNOWN, errors="ignore")
    names = list(sort_keys.sort_values("number", kind="stable").index)
    if len(names) > MAX_GROUP_COUNT:
        largest = set(labels.value_counts()[names].nlargest(MAX_GROUP_COUNT - 1).index)
        pooled_name = f"({len(names) - len(largest):,} other values)"
        labels = labels.where(labels.isin([*largest, UNKNOWN]), pooled_name)
        names = [*(name for name in names if name in largest), pooled_name]
    return labels.astype(pd.CategoricalDtype([*names, UNKNOWN]))


def summarize_groups(table: pd.DataFrame, groups: pd.Series, *, seed: int = 0) -> Summaries:
    """Returns the metrics of the rows of `table` in each of `groups`, which has one value for each row."""
    summarize = summarize_cohort if "melanoma" in table else summarize_predictions
    return {str(name): summarize(rows, seed=seed) for name, rows in table.groupby(groups.array, observed=True)}


def flatten_summary(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `summary` with its nested rates as top-level metrics, each with an entry in `intervals`."""
    values, intervals = dict(summary), dict(summary["intervals"])
    for name in ("benign", "other_cancers") if "benign" in summary else ():
        values[f"{name}_cleared"], intervals[f"{name}_cleared"] = summary[name]["rate"], summary[name]["interval"]
    for name, interval in summary["diagnosis"]["intervals"].items() if "diagnosis" in summary else ():
        values[f"diagnosis_{name}"], intervals[f"diagnosis_{name}"] = summary["diagnosis"][name], interval
    return values | {"intervals": intervals}


def create_group_table(summaries_by_column: Mapping[str, Summaries]) -> pd.DataFrame:
    """Returns a row for each column, group and metric, with the group's counts. An undefined value is NaN."""
    rows = []
    for column, summaries in summaries_by_column.items():
        for group, summary in summaries.items():
            flat = flatten_summary(summary)
            counts = {name: flat[name] for name in COUNT_NAMES if name in flat}
            for metric, interval in flat["intervals"].items():
                estimate = dict(zip(("value", "low", "high"), (flat[metric], *(interval or (None, None))), strict=True))
                rows.append({"column": column, "group": group, "metric": metric, **estimate, **counts})
    table = pd.DataFrame(rows or {name: [] for name in ("column", "group", "metric", "value", "low", "high")})
    return table.astype(dict.fromkeys(("value", "low", "high"), float))


def _format_range(numbers: pd.Series) -> str:
    return " to ".join(dict.fromkeys(f"{bound:.12g}" for bound in (numbers.min(), numbers.max())))
