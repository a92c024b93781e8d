"""Describes how an experiment's data and settings differ from the paper's."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from mdjax.experiments import paper
from mdjax.experiments.experiment_datasets import ExperimentDatasets, SplitUnit


def describe_data(datasets: ExperimentDatasets, by: SplitUnit) -> list[str]:
    examples, notes = datasets.examples, []
    if len(labels := examples["melanoma"].dropna()):
        notes.append(
            f"{datasets.path.name} gives {len(examples):,} images of {examples['group'].nunique():,} "
            f"lesions or patients, and {labels.mean():.1%} are of melanoma. The paper has ISIC 2019's "
            f"{paper.IMAGE_COUNT:,}, with {paper.MELANOMA_PREVALENCE:.0%}. "
            "Plain accuracy depends on that share and on the other diagnoses."
        )
    leak_note = "The config splits by image: lesions leak into what is scored, and the figures are inflated."
    return [
        *notes,
        *datasets.notes,
        leak_note if by == "image" else "Parts are split by lesion. The paper mentions no grouping.",
    ]


def describe_paper_differences(
    actual: Mapping[str, Mapping[str, Any]], reference: Mapping[str, Mapping[str, Any]]
) -> pd.DataFrame:
    """Returns a row for each setting that differs. Both arguments map sections to settings by name."""
    rows = [
        (section, name, _format_value(value), _format_value(reference.get(section, {}).get(name)))
        for section, settings in actual.items()
        for name, value in settings.items()
        if value != reference.get(section, {}).get(name)
    ]
    return pd.DataFrame(rows, columns=["part", "setting", "this run", "configs/paper.toml"])


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return "; ".join(f"{name} {_format_value(item)}" for name, item in value.items())
    if isinstance(value, list):
        return ", ".join(map(_format_value, value))
    return f"{value:g}" if isinstance(value, float) else "none" if value is None else str(value)
