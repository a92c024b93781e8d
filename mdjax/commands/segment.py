"""`mdjax segment`: a mask for each image."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import overload

import pandas as pd

from mdjax.commands.inputs import (
    ImageInput,
    Images,
    ModelSource,
    log_command_start,
    open_model,
    require_file_name_ids,
    resolve_images,
)
from mdjax.data.generated_masks import write_generated_mask
from mdjax.data.images import Mask
from mdjax.errors import InputError
from mdjax.system.console import track_progress
from mdjax.system.outputs import check_output_directory, write_outputs

logger = logging.getLogger(__name__)


@overload
def segment(images: Images, model: ModelSource = None, output: None = None) -> dict[str, Mask]: ...
@overload
def segment(images: Images, model: ModelSource, output: str | Path) -> pd.DataFrame: ...
@overload
def segment(images: Images, *, output: str | Path) -> pd.DataFrame: ...
def segment(
    images: Images, model: ModelSource = None, output: str | Path | None = None
) -> dict[str, Mask] | pd.DataFrame:
    """Finds the lesion in each image. An unreadable file stops no other; if all are, this raises `InputError`.

    Args:
        images: As for `predict`.
        model: A model directory, a `Model`, or None for the starter model.
        output: A directory for `<id>_segmentation.png`, 0 or 255 at the image's size.

    Returns:
        Without `output`, each readable image's mask by id, as bool [height, width]; the others are logged as warnings.
        With `output`, a table of each image's `path`, `mask` file and `error`, so that no mask stays in memory.
    """
    inputs = resolve_images(images)
    if output is not None:
        return _write_masks(inputs, model, Path(output))
    masks: dict[str, Mask] = {}
    errors = _segment_inputs(inputs, model, lambda image, mask: masks.update({image.id: mask}))
    for error in filter(None, errors):
        logger.warning(f"No mask for {error}")
    return {image.id: masks[image.id] for image in inputs if image.id in masks}


def _write_masks(inputs: Sequence[ImageInput], model: ModelSource, output: Path) -> pd.DataFrame:
    require_file_name_ids(inputs)
    names = {image: f"{image.id}_segmentation.png" for image in inputs}
    sources = {name: image.identify_source() for image, name in names.items()}
    check_output_directory(output, "segment", sources, sources=sources)
    with write_outputs(output, "segment", stale_names=sources, sources=sources) as directory:
        errors = _segment_inputs(
            inputs, model, lambda image, mask: write_generated_mask(directory / names[image], mask)
        )
    masks = ["" if error else str(output / name) for name, error in zip(sources, errors, strict=True)]
    return pd.DataFrame({"path": [str(image.path or "") for image in inputs], "mask": masks, "error": errors})


def _segment_inputs(
    inputs: Sequence[ImageInput], model: ModelSource, store_mask: Callable[[ImageInput, Mask], None]
) -> list[str]:
    """Calls `store_mask` from threads, and returns each image's error message, or ""."""
    model = open_model(model).for_photos(len(inputs))
    log_command_start("Segmenting", model.card.config.notice)
    outcomes = model.preprocessor.iterate_masks(inputs, ImageInput.open, store_mask, ImageInput.format_error)
    if all(errors := [error or "" for error in track_progress(outcomes, "Segmenting", len(inputs))]):
        raise InputError(errors[0])
    return errors
