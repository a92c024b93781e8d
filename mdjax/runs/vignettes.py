"""Embeddings of training images with a synthetic vignette, so that the OOD detector accepts a round field of view."""

from itertools import batched

import numpy as np
from jaxtyping import Float, UInt8

from mdjax.data.images import resample_image
from mdjax.data.store import Entry
from mdjax.model.inference import NetworkApply, compile_inference
from mdjax.model.pipeline import Pipeline
from mdjax.networks.variables import Variables
from mdjax.system.devices import apply_padded, get_inference_batch_size
from mdjax.views.augmentation import VIGNETTE_EDGE_WIDTH_RANGE
from mdjax.views.camera import compute_field_of_view

MAX_IMAGE_COUNT = 500
IMAGE_FRACTION = 1 / 8
RADIUS_RANGE = (0.65, 1.1)
"""In units of half the longer side. At 0.75, the field of view touches the long edges of a 4:3 image."""


def embed_with_vignettes(
    pipeline: Pipeline, networks: Variables, views: Entry, train_indices: np.ndarray
) -> Float[np.ndarray, "images features"] | None:
    """Returns None unless the OOD classifier reads the whole view and has `vignette` in its augmentation."""
    (settings,) = (config for config in pipeline.config.classifiers if config.name == pipeline.ood_classifier_name)
    if settings.view != "whole" or not (settings.augmentation and settings.augmentation.vignette):
        return None
    rng, batch_size = np.random.default_rng(pipeline.config.seed), get_inference_batch_size()
    count = min(max(round(IMAGE_FRACTION * len(train_indices)), 1), MAX_IMAGE_COUNT)
    images = (
        add_random_vignette(rng, views.arrays["view.whole"][index]) for index in rng.permutation(train_indices)[:count]
    )
    classify = compile_inference(
        NetworkApply(pipeline.create_classifier(settings)), networks["classifiers"][settings.name], folded=False
    )
    return np.concatenate(
        [apply_padded(classify, np.stack(batch), batch_size).embedding for batch in batched(images, batch_size)]
    )


def add_random_vignette(
    rng: np.random.Generator, view: UInt8[np.ndarray, "size size 3"]
) -> UInt8[np.ndarray, "size size 3"]:
    """Blackens all but a disk of a square or a 4:3 image, which `view` holds resized to a square."""
    shape = round(rng.choice([0.75, 1]) * len(view)), len(view)
    radius, edge_width = rng.uniform(*RADIUS_RANGE), rng.uniform(*VIGNETTE_EDGE_WIDTH_RANGE)
    transmission = np.asarray(compute_field_of_view(shape, radius, edge_width), np.float32)
    return (view * resample_image(transmission, view.shape[:2])[..., None]).astype(np.uint8)
