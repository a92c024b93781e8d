"""Writes images that are in memory as a temporary data set, so that they are validated by the same code as files."""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from mdjax.commands.inputs import ImageInput, Masks, index_by_id, require_file_name_ids, resolve_masks, validate_mask
from mdjax.errors import InputError

type Labels = pd.DataFrame | Mapping[Any, Any] | Iterable[Any]


@contextmanager
def stage_dataset(inputs: Sequence[ImageInput], labels: Labels | None, masks: Masks | None) -> Iterator[Path]:
    """Yields a directory of `images/<id>.png`, `masks/<id>_segmentation.png` and `labels.csv`, until the block ends."""
    if labels is None and masks is None:
        raise InputError("Images in memory need labels or masks. Pass labels=, with one label for each image.")
    require_file_name_ids(inputs)
    rows, mask_by_id = _create_rows(labels, inputs), resolve_masks(masks, inputs)
    with TemporaryDirectory(prefix="mdjax-") as temporary_directory:
        directory = Path(temporary_directory)
        for image, row in zip(inputs, rows, strict=True):
            try:
                row["image"] = _store_image(directory, f"images/{image.id}", image.content)
                if (mask := mask_by_id.get(image.id)) is not None:
                    content = Path(mask) if isinstance(mask, str | Path) else validate_mask(mask)
                    row["mask"] = _store_image(directory, f"masks/{image.id}_segmentation", content)
            except InputError as error:
                raise InputError(image.format_error(error)) from None
        pd.DataFrame(rows, dtype=object).to_csv(directory / "labels.csv", index=False)
        yield directory


def _create_rows(labels: Labels | None, inputs: Sequence[ImageInput]) -> list[dict[Any, Any]]:
    """Returns each input's cells. A table's rows are matched by its column "image" if it has one, or else in order."""
    if labels is None:
        return [{} for _ in inputs]
    if not isinstance(labels, pd.DataFrame):
        label_by_id = index_by_id(labels, inputs, "labels")
        return [{"label": label_by_id.get(image.id)} for image in inputs]
    records = labels.to_dict("records")
    if "image" not in labels:
        return list(index_by_id(records, inputs, "labels").values())
    if len(row_by_id := {str(record["image"]): record for record in records}) < len(records):
        raise InputError('labels has several rows with one id in its column "image". Keep one row for each image.')
    return [row_by_id.get(image.id, {}) for image in inputs]


def _store_image(directory: Path, stem: str, content: Path | np.ndarray) -> str:
    """Returns the new file's path relative to `directory`."""
    name = stem + (content.suffix if isinstance(content, Path) else ".png")
    (directory / name).parent.mkdir(exist_ok=True)
    if not isinstance(content, Path):
        Image.fromarray(content).save(directory / name, compress_level=1)
    elif content.is_file():
        shutil.copyfile(content, directory / name)
    else:
        raise InputError(f"{content}: no such file. Correct the path.")
    return name
