"""Caches the preprocessed images of a run: the segmenter's inputs and masks, and the classifiers' views."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from jaxtyping import Array

from mdjax.data.blocks import Row
from mdjax.data.images import compute_mask_digest, open_rgb_image, read_mask, resample_image, resample_mask
from mdjax.data.keys import CodeKey, compute_identity_key, compute_program_key
from mdjax.data.store import Entry, Store
from mdjax.data.tfdata import iterate_batched_rows, iterate_parallel_rows
from mdjax.model.inference import MIN_FOLDED_IMAGE_COUNT
from mdjax.model.pipeline import Pipeline
from mdjax.model.preprocessing import Preprocessor
from mdjax.model.scoring import iterate_example_lesions
from mdjax.networks.fusion_hints import omit_fusion_hints
from mdjax.networks.variables import Variables, get_variable_shapes, hash_variables
from mdjax.runs.bare_skin import crop_lesion_free_corner
from mdjax.system.devices import get_preprocessing_batch_size
from mdjax.views.clinical import VIEW_SHAPE
from mdjax.views.frame import CROP_VIEWS, VIEWS, Frame, wrap_custom_view


def hash_example_files(examples: pd.DataFrame) -> str:
    """Returns a hash of the images and masks, in order."""
    masks = [compute_mask_digest(path) if path else "none" for path in examples["mask_path"]]
    return hashlib.sha256(" ".join([*examples["digest"], *masks]).encode()).hexdigest()


def cache_masks(store: Store, examples: pd.DataFrame, size: tuple[int, int], corner_rows: np.ndarray) -> Entry:
    """Returns the arrays `image` and `mask`: a row for each example, then a corner crop for each of `corner_rows`."""
    rows = np.append(np.arange(len(examples)), corner_rows)
    paths, mask_paths = list(examples["path"].iloc[rows]), list(examples["mask_path"].iloc[rows])

    def create_row(index: int) -> Row:
        image, mask = open_rgb_image(paths[index]), read_mask(mask_paths[index])
        if index >= len(examples):
            image, mask = crop_lesion_free_corner(image, mask, index)
        return {"image": resample_image(image, size), "mask": resample_mask(mask, size) >= 0.5}

    depends_on = ["masks", hash_example_files(examples), size, corner_rows.tolist()]
    return store.get("the segmenter's inputs", depends_on, len(paths), partial(iterate_parallel_rows, create_row))


def cache_views(store: Store, examples: pd.DataFrame, pipeline: Pipeline, variables: Variables) -> Entry:
    """Returns an array `view.NAME` for each view, one for each of `Lesion.measurements`, and `iou`."""
    paths, mask_paths = examples["path"].to_numpy(), examples["mask_path"].to_numpy()
    preprocessor = Preprocessor(pipeline, variables, folded=len(paths) >= MIN_FOLDED_IMAGE_COUNT)

    def create_rows(indices: Sequence[int]) -> Iterator[Row]:
        for lesion, iou in iterate_example_lesions(preprocessor, list(paths[indices]), list(mask_paths[indices])):
            views = {f"view.{name}": view for name, view in lesion.views.items()}
            yield views | {name: np.asarray(value) for name, value in (lesion.measurements | {"iou": iou}).items()}

    config = pipeline.config
    segmenter = config.segmenter and [
        config.segmenter.model_dump() | {"guide": compute_guide_key(pipeline)},
        hash_variables(variables),
    ]
    custom_view_keys = {name: compute_view_key(pipeline, name) for name in pipeline.extensions.views}
    depends_on = ["views", hash_example_files(examples), segmenter, config.color_constancy, custom_view_keys]
    programs = {
        name: [depends_on, custom_view_keys.get(name) or compute_view_key(pipeline, name)] for name in config.view_sizes
    }
    produce_rows = partial(iterate_batched_rows, create_rows, batch_size=get_preprocessing_batch_size())
    entry = store.get("views", [programs, config.view_sizes], len(paths), produce_rows)
    return entry._replace(key=CodeKey(compute_identity_key(depends_on), programs))


def select_view(views: Entry, name: str) -> Entry:
    """Returns one view's entry. Its key is independent of the other views, so configs can share its features."""
    array, (identity, programs) = views.arrays[f"view.{name}"], views.key
    return Entry(CodeKey(f"{identity}/{name}/{array.shape[1]}", programs[name]), {"view": array})


def compute_view_key(pipeline: Pipeline, name: str) -> CodeKey:
    """Identifies a custom or built-in view by the program that it compiles to."""
    image, mask, aspect = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((*VIEW_SHAPE, 3), VIEW_SHAPE, ()))
    if name in pipeline.extensions.views:
        view, crops = wrap_custom_view(pipeline.extensions.views[name]), {}
    else:
        view, crops = VIEWS[name], {name: image} if name in CROP_VIEWS else {}
    return compute_program_key(view, Frame._make([image, crops, mask, mask, aspect]))


def compute_backbone_key(pipeline: Pipeline, name: str, shape: tuple[int, ...]) -> CodeKey | str:
    """Identifies a custom backbone by the programs that it compiles to, in inference and in training.

    A built-in one is identified by its name, as every content key covers its source code. A repository's config may
    change under its name, so its `Architecture` identifies it.
    """
    if architecture := pipeline.config.get_architecture(name):
        return architecture.model_dump_json()
    if name not in pipeline.extensions.backbones:
        return name
    backbone = pipeline.create_backbone(name)

    def apply_in_both_modes(variables: Variables, images: Array, key: Array) -> Any:
        return [
            backbone.apply(variables, images, train, rngs={"dropout": key}, mutable="batch_stats")
            for train in (False, True)
        ]

    arguments = get_variable_shapes(backbone, shape), np.zeros((1, *shape), np.float32), jax.random.key(0)
    with omit_fusion_hints():
        return compute_program_key(apply_in_both_modes, *arguments)


def compute_guide_key(pipeline: Pipeline) -> Any:
    """Returns everything that the guide's features depend on, except its weights."""
    settings = pipeline.segmenter_config
    return settings.guide and settings.guide.model_dump() | {
        "backbone": compute_backbone_key(pipeline, settings.guide.backbone, (*settings.input_size, 3))
    }
