"""LightGBM over the classifiers' feature layers, as in the evidence paper."""

from types import ModuleType
from typing import Any

from mdjax.config import TreesConfig
from mdjax.errors import InputError
from mdjax.networks.trees import Forest, convert_lightgbm_booster
from mdjax.training.datasets import ArrayDataset


def import_lightgbm() -> ModuleType:
    try:
        import lightgbm
    except (ImportError, OSError) as error:
        raise InputError(
            f"[trees] needs LightGBM, which fails to load: {error}. Install lightgbm and the OpenMP runtime: "
            "libgomp1 on Debian or Ubuntu, libomp with Homebrew."
        ) from error
    return lightgbm


def fit_forest(
    train_data: ArrayDataset, validation_data: ArrayDataset, settings: TreesConfig, *, num_classes: int, seed: int
) -> Forest:
    lightgbm = import_lightgbm()

    def convert_dataset(dataset: ArrayDataset) -> Any:
        return lightgbm.Dataset(
            dataset.inputs[dataset.indices], dataset.targets[dataset.indices], weight=dataset.weights
        )

    parameters = {
        "objective": "multiclass",
        "num_class": num_classes,
        "learning_rate": settings.learning_rate,
        "num_leaves": settings.leaves,
        "min_data_in_leaf": settings.min_leaf_examples,
        "feature_fraction": settings.feature_fraction,
        "early_stopping_round": settings.patience,
        "seed": seed,
        "deterministic": True,
        "force_col_wise": True,
        "verbosity": -1,
    }
    booster = lightgbm.train(
        parameters, convert_dataset(train_data), settings.rounds, valid_sets=[convert_dataset(validation_data)]
    )
    return convert_lightgbm_booster(booster)
