"""Experiment settings for synthetic lesions and tiny networks."""

from functools import partial

import pandas as pd

import mdjax
from mdjax.experiments.experiment_config import read_experiment_config
from mdjax.experiments.experiment_datasets import DataPaths, read_experiment_datasets
from mdjax.networks.backbones.resnet import ResNet

TINY_RESNET = partial(ResNet, blocks=(), width=4)
EXTENSIONS = mdjax.Extensions(
    backbones={"densenet201": TINY_RESNET, "densenet169": TINY_RESNET, "xception": TINY_RESNET}
)
FAST_TRAINING = {"epochs": 15, "batch_size": 16, "learning_rate": 3e-2}
DESIGN = {
    "folds": 2,
    "set_aside": 0.25,
    "segmenters": {"small_images": 12, "small_epochs": 3},
    "backbones": {
        "first_round": ["densenet201", "densenet169"],
        "second_round": ["densenet201", "xception"],
        "repeats": 2,
        "scored": 0.3,
    },
    "committees": {"seeds": 2, "biases": [10, 100]},
}
CONFIG = {
    "splits": {"validation": 0.3},
    "segmenter": FAST_TRAINING | {"epochs": 2, "widths": [2, 2], "size": [8, 8], "augmentation": None},
    "every_classifier": FAST_TRAINING
    | {"weights": "random", "size": 32, "hidden": [8], "frozen_stages": "all", "normalize": True},
    "classifiers": [{"view": "whole"}, {"view": "lesion_only", "name": "veil", "target": "veil"}],
    "committee": FAST_TRAINING | {"hidden": [4], "fit_on": "train"},
    "experiment": DESIGN,
}
IMAGE_COUNT, TEST_IMAGE_COUNT = 100, 10


def get_lesion_ids(images):
    """Returns each image's lesion id. Images n and n + 5 have the same diagnosis, and are treated as one lesion."""
    indices = pd.Series(images).str[-4:].astype(int)
    return indices // 10 * 10 + indices % 5


def read_datasets(root, segmentation=(), veil=None):
    return read_experiment_datasets(
        read_experiment_config(CONFIG), DataPaths(root / "drawn", root / "splits.csv", veil, segmentation, [])
    )
