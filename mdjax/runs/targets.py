"""The training targets of a table of examples, under a config's label set."""

from typing import Any

import numpy as np
import pandas as pd

from mdjax.config import Config
from mdjax.data.label_sets import compute_class_fractions, get_allowed_classes, get_class_indices
from mdjax.networks.variables import hash_array
from mdjax.training.losses import compute_balancing_weights
from mdjax.training.targets import TargetTable, compute_source_offsets, encode_targets


def create_targets(
    examples: pd.DataFrame, config: Config, train_indices: np.ndarray, power: float, *, mask_absent_classes: bool
) -> tuple[np.ndarray, TargetTable | None]:
    """Returns a target for each example, and their table. `power` is training's for `compute_balancing_weights`."""
    labels, weights = get_class_indices(examples, config), np.zeros(len(examples))
    weights[train_indices] = compute_balancing_weights(labels[train_indices], power)
    class_weights, sources = (
        weights[:, None] * compute_class_fractions(examples, config),
        examples["source"].to_numpy(str),
    )
    offsets = compute_source_offsets(class_weights, sources, mask_absent_classes=mask_absent_classes)
    return encode_targets(get_allowed_classes(examples, config), offsets)


def describe_targets(examples: pd.DataFrame, config: Config) -> dict[str, Any]:
    """Returns what the targets depend on beyond the diagnoses and `task`, for a store key."""
    dependencies: dict[str, Any] = config.model_dump(include={"custom_classes", "positive_classes", "label_map"})
    allowed = get_allowed_classes(examples, config)
    if dependencies or (allowed.sum(axis=1) > 1).any():
        dependencies["allowed_classes"] = hash_array(allowed)
    if examples["source"].nunique() > 1:
        dependencies["sources"] = hash_array(pd.factorize(examples["source"])[0])
    return dependencies
