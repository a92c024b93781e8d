"""Writes format-1.tar.xz, which holds an interrupted and a finished run of mdjax 0.1.0 on synthetic lesions.

Run it in this directory, with mdjax 0.1.0 on the path.
"""

import shutil
import signal
import tarfile
from contextlib import chdir, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
from mdjax.data.drawn import write_drawn_dataset
from mdjax.models.backbones import BACKBONES
from mdjax.models.variables import flatten, initialize
from mdjax.storage.pretrained import TORCH_NAMES
from safetensors.numpy import save_file

import mdjax
from mdjax.training import loop

CONFIG = """
splits = { validation = 0.25, test = 0.15 }
segmenter = { epochs = 1, batch_size = 16, learning_rate = 0.01, widths = [4, 4], size = [16, 16] }
committee = { epochs = 1, fit_on = "train", hidden = [4] }
report = { per_class = 0 }

[every_classifier]
view = "whole"
backbone = "densenet_tiny"
weights = "backbone.safetensors"
frozen_stages = "all"
size = 32

[[classifiers]]
name = "linear"
hidden = []
normalize = true
penalty = 10

[[classifiers]]
name = "deep"
hidden = [4]
epochs = 3
batch_size = 8
"""


def write_backbone(path):
    """Random weights in a file, so that the store's keys do not depend on the platform's random numbers."""
    tensors = {}
    for name, array in flatten(initialize(jax.random.key(0), BACKBONES["densenet_tiny"](), (32, 32, 3))).items():
        _, *layers, leaf = name.split("/")
        array = array.transpose(-1, -2, *range(array.ndim - 2)) if leaf == "kernel" else array
        tensors[".".join([*layers, TORCH_NAMES.get(leaf, leaf)])] = np.ascontiguousarray(np.round(array, 1))
    save_file(tensors, path)


def interrupt_classifier(settings, fraction_done, get_learning_rate=loop.learning_rate):
    if getattr(settings, "name", "") == "deep" and fraction_done > 0.4 and not Path("interrupted").exists():
        signal.raise_signal(signal.SIGINT)
    return get_learning_rate(settings, fraction_done)


with tarfile.open("format-1.tar.xz", "w:xz") as archive, TemporaryDirectory() as directory, chdir(directory):
    Path("config.toml").write_text(CONFIG)
    write_backbone("backbone.safetensors")
    write_drawn_dataset(Path("data"), 40, shape=(48, 64))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    loop.learning_rate = interrupt_classifier
    with suppress(KeyboardInterrupt):
        mdjax.train("config.toml", "data", "finished")
    shutil.copytree("finished", "interrupted")
    mdjax.train("config.toml", "data", "finished")
    for path in sorted(Path().iterdir()):
        archive.add(path, filter=lambda member: None if "events.out" in member.name else member)
