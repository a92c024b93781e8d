"""Reads and scores the validation images on which benchmarks probe a trained model."""

from collections.abc import Iterable
from pathlib import Path

import pandas as pd

import mdjax
from mdjax.data.examples import read_examples
from mdjax.data.images import ImageLike
from mdjax.data.predefined_splits import parse_split_name
from mdjax.model.trained_model import Prediction
from mdjax.system.devices import map_in_threads


def read_lesions(data: Path, splits: Path, split: str = "validation") -> pd.DataFrame:
    """Returns one image of each lesion of `split`, in a seeded random order."""
    split_table = pd.read_csv(splits, dtype=str).set_axis(["image", "split"], axis=1)
    is_selected = split_table["split"].map(parse_split_name) == split
    examples = read_examples(data).merge(split_table.loc[is_selected, ["image"]], on="image")
    is_repeat = examples["lesion"].duplicated() & (examples["lesion"] != "")
    return examples[~is_repeat].sample(frac=1, random_state=0)


def predict_images(model: mdjax.Model, images: Iterable[ImageLike]) -> list[Prediction]:
    return model.predict_lesions(map_in_threads(model.prepare, images))
