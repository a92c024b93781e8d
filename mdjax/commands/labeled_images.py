"""Builds a table of examples from images and labels that are passed as values, instead of as a data set."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from mdjax.commands.inputs import ImageInput, Images, index_by_id, resolve_images
from mdjax.config import Config
from mdjax.data.label_sets import apply_label_set, get_custom_labels
from mdjax.data.labels import Label, parse_label
from mdjax.errors import InputError

Labels = Iterable[str | int] | Mapping[Any, str | int]


def create_labeled_examples(images: Images, labels: Labels, config: Config) -> pd.DataFrame:
    """Returns a row for each image, with its `ImageInput` under `input`. Each image counts as a separate lesion.

    `labels` has one for each image, in order or by id: a diagnosis, "benign", a class of `config`, or whether the
    lesion is a melanoma.
    """
    inputs, custom_labels = resolve_images(images), get_custom_labels(config)
    label_by_id = index_by_id(labels, inputs, "labels", element_ndim=0)

    def parse_image_label(image: ImageInput) -> Label:
        try:
            return parse_label([str(label_by_id.get(image.id, ""))], custom_labels)
        except InputError as error:
            raise InputError(image.format_error(error)) from error

    ids, paths = [image.id for image in inputs], [str(image.path or "") for image in inputs]
    examples = pd.DataFrame(map(parse_image_label, inputs)).astype({"melanoma": "boolean", "malignant": "boolean"})
    return apply_label_set(examples.assign(image=ids, group=ids, path=paths, mask_path="", input=inputs), config)
