"""The smallest configs that cover every code path of `mdjax.train`."""

import shutil
from functools import partial

import pandas as pd

import mdjax
from mdjax.networks.backbones.densenet import DenseNet
from mdjax.networks.backbones.resnet import ResNet
from mdjax.networks.backbones.vgg import VGG

EXTENSIONS = mdjax.Extensions(
    views={"negative": lambda image, mask: 255 - mdjax.views.lesion_only(image, mask)},
    backbones={
        "small": partial(DenseNet, blocks=(1,), growth=4),
        "small_vgg": partial(VGG, depths=(1, 1), widths=(4, 4), dense_width=8),
        "small_resnet": partial(ResNet, blocks=(1,), width=4),
    },
)
QUICK_FIT_SETTINGS = {"epochs": 2, "batch_size": 16, "learning_rate": 1e-2}
SMALL_CLASSIFIER = QUICK_FIT_SETTINGS | {"backbone": "small", "weights": "random", "size": 32, "hidden": [8]}
COMMITTEE_CONFIG = {
    "splits": {"validation": 0.25, "test": 0.15},
    "segmenter": QUICK_FIT_SETTINGS | {"widths": [4, 4], "size": [16, 16], "average_flips": True},
    "every_classifier": SMALL_CLASSIFIER,
    "classifiers": [
        {"view": "whole", "frozen_stages": 1},
        {"view": "center", "frozen_stages": 1, "augmentation": {"flips": True}},
        {"view": "negative", "frozen_stages": "all"},
        {"view": "lesion_only", "name": "veil", "target": "veil", "frozen_stages": "all", "superpixels": 100},
    ],
    "committee": QUICK_FIT_SETTINGS | {"folds": 3, "inputs": "softmax", "bias": 10},
}
TINY_CONFIG_TOML = """
[[classifiers]]
view = "whole"
backbone = "densenet_tiny"
weights = "random"
frozen_stages = "all"
size = 32
hidden = [8]
epochs = 1

[committee]
epochs = 1
fit_on = "train"
"""


def train(config, data, output, **options):
    return mdjax.train(mdjax.Config.model_validate(config), data, output, extensions=EXTENSIONS, **options)


def copy_dataset_with_edit(data, directory, edit):
    """Copies the data set `data` to `directory`, and applies `edit` to its label table."""
    shutil.copytree(data, directory)
    edit(pd.read_csv(directory / "labels.csv")).to_csv(directory / "labels.csv", index=False)
    return directory


def create_config(**label_set):
    return mdjax.Config.model_validate({"classifiers": [{"view": "whole"}], "committee": {}} | label_set)
