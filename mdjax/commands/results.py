"""The results of `evaluate`, `cross_validate` and `train`: what they return, write and name in a report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from mdjax.commands.case_commands import describe_model
from mdjax.commands.inputs import ModelSource
from mdjax.commands.notebook import clear_array_paths
from mdjax.config import Config
from mdjax.evaluation.groups import create_group_table
from mdjax.system.files import write_csv, write_json

GROUPS_FILE = "metrics_by_group.csv"


class Results(dict[str, Any]):
    """The content of `metrics.json` as a dict, with the CSV files as attributes.

    Attributes:
        predictions: `predictions.csv`, with a row for each scored image. The `path` of an array is "".
        metrics_by_group: `metrics_by_group.csv`, with a row for each column, group and metric. It may be empty.
    """

    def __init__(self, metrics: Mapping[str, Any], predictions: pd.DataFrame) -> None:
        super().__init__(metrics)
        self.predictions = clear_array_paths(predictions)
        self.metrics_by_group = create_group_table(metrics.get("groups", {}))


def describe_training(config: Config | str | Path | None, start: ModelSource) -> str:
    """Returns the origin of a trained model, for a report."""
    config_name = f"the config {Path(config).name}" if isinstance(config, str | Path) else "a config from Python"
    if start is None:
        return f"Trained with {config_name}"
    return f"{describe_model(start)}, fine-tuned" + ("" if config is None else f" with {config_name}")


def write_results(directory: Path, results: Results) -> None:
    write_csv(directory / "predictions.csv", results.predictions)
    write_json(directory / "metrics.json", results)
    if len(results.metrics_by_group):
        write_csv(directory / GROUPS_FILE, results.metrics_by_group)
