"""Argument handling that the commands share: models, and images, masks and patients as paths or in memory."""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mdjax.data.file_discovery import create_unique_ids, find_images, find_masks, get_stem, normalize_text
from mdjax.data.images import (
    ImageArray,
    ImageLike,
    Mask,
    is_mask_inverted,
    open_rgb_image,
    read_mask,
    read_mask_for_image,
)
from mdjax.errors import InputError
from mdjax.model.extensions import NO_EXTENSIONS, Extensions
from mdjax.model.trained_model import Model, load
from mdjax.networks.patient import Patient
from mdjax.system.devices import describe_devices
from mdjax.system.outputs import create_source_check

logger = logging.getLogger(__name__)

ModelSource = Model | str | Path | None
Paths = str | Path | Iterable[str | Path]
ImageSource = str | Path | ImageLike
Images = ImageSource | Iterable[ImageSource] | Mapping[Any, ImageSource]
Masks = str | Path | np.ndarray | Iterable[np.ndarray] | Mapping[Any, str | Path | np.ndarray]
Patients = str | Path | Mapping[Any, Patient]


@dataclass(frozen=True, eq=False)
class ImageInput:
    """One image of a command, which is either a file or a validated array. `str` gives its name in messages."""

    id: str
    content: Path | ImageArray

    def __str__(self) -> str:
        return str(self.path or f"image {self.id}")

    @property
    def path(self) -> Path | None:
        return self.content if isinstance(self.content, Path) else None

    def open(self) -> ImageLike:
        """Returns the pixels without a copy to NumPy. Raises `InputError` for an unreadable file."""
        return open_rgb_image(self.content) if isinstance(self.content, Path) else self.content

    def read(self) -> ImageArray:
        return np.asarray(self.open())

    def identify_source(self) -> Path:
        """Returns the `source` for the output guard: the file, or for an array a virtual path named by its hash."""
        if isinstance(self.content, Path):
            return self.content
        return Path(os.sep, "array", hashlib.sha256(np.ascontiguousarray(self.content)).hexdigest()[:16])

    def format_error(self, error: InputError) -> str:
        """Returns the message of `error`, prefixed with this image's name unless it has it."""
        return str(error) if str(self) in str(error) else f"{self}: {error}"


def open_model(model: ModelSource, extensions: Extensions = NO_EXTENSIONS) -> Model:
    return model if isinstance(model, Model) else load(model, extensions)


def list_images(images: Paths) -> list[Path]:
    """Returns the image files among `images`, and below those that are directories."""
    return find_images([Path(path) for path in ([images] if isinstance(images, str | Path) else images)])


def resolve_image(image: ImageSource, image_id: str | None = None, *, default_id: str = "0") -> ImageInput:
    """Returns one file or array as an input. Its id is `image_id`, or else a file's stem, or else `default_id`."""
    if isinstance(image, str | os.PathLike):
        return ImageInput(image_id or get_stem(Path(image)), Path(image))
    return ImageInput(image_id or default_id, _validate_pixels(image, f"image {image_id or default_id}"))


def resolve_images(images: Images) -> list[ImageInput]:
    """Returns at least one input, with unique ids. Arrays are validated, and no file is decoded.

    Files and directories are sorted by path, with ids from their names. One array [height, width, 3], a batch or a
    list of arrays keep their order, with the index as id. A mapping from id to array or file keeps its order too.
    """
    if hasattr(images, "columns"):  # Iterating over a DataFrame would give its column names as paths.
        raise InputError('images must not be a table. Pass its column, as in dict(table["image"]).')
    if isinstance(images, Mapping):
        ids = list(map(str, images))
        if "" in ids or len(set(ids)) < len(ids):
            raise InputError("The keys of images must be distinct and non-empty as text, since they become the ids.")
        inputs = list(map(resolve_image, images.values(), ids))
    else:
        elements = _list_elements(images, element_ndim=3)
        is_path = [isinstance(element, str | os.PathLike) for element in elements]
        if all(is_path):
            paths = list_images(elements)
            inputs = list(map(ImageInput, create_unique_ids(paths), paths))
        elif any(is_path):
            raise InputError("images mixes paths with other values. Pass one kind, or a mapping from id to either.")
        else:
            inputs = [resolve_image(element, str(index)) for index, element in enumerate(elements)]
    if not inputs:
        raise InputError("images is empty. Pass at least one file, directory or array.")
    return inputs


def require_file_name_ids(inputs: Sequence[ImageInput]) -> None:
    """Raises `InputError` unless each id can name its own output file, also on a case-insensitive file system."""
    counts = Counter(normalize_text(image.id) for image in inputs)
    for image in inputs:
        is_own_stem = image.path is not None and image.id == get_stem(image.path)
        if counts[normalize_text(image.id)] > 1 or (not is_own_stem and re.search(r"[/\\\0]|^\.\.?$", image.id)):
            raise InputError(f"The id {image.id!r} cannot name a file. Use ids without slashes, unique ignoring case.")


def resolve_masks(masks: Masks | None, inputs: Sequence[ImageInput]) -> dict[str, Any]:
    """Returns each mask's file or unvalidated array by image id. See `create_mask_reader`."""
    if masks is None:
        return {}
    return find_masks(masks) if isinstance(masks, str | Path) else index_by_id(masks, inputs, "masks", 2)


def create_mask_reader(masks: Masks | None, inputs: Sequence[ImageInput]) -> Callable[[ImageInput], Mask | None]:
    """Returns a function that reads an input's mask, or gives None without `masks`. A bad mask raises `InputError`.

    `masks` is a directory, a mapping from id to array or file, or arrays [height, width] in the order of `inputs`.
    """
    if masks is None:
        return lambda _: None
    mask_by_id, check_source = resolve_masks(masks, inputs), create_source_check()

    def read_image_mask(image: ImageInput) -> Mask:
        if (source := mask_by_id.get(image.id)) is None:
            location = f"{image.id}_segmentation.png in {masks}" if isinstance(masks, str | Path) else "in masks"
            raise InputError(f"has no mask {location}.")
        if isinstance(source, str | Path):
            check_source(Path(source), image.identify_source())
            mask = read_mask_for_image(source, image.path) if image.path else read_mask(source)
        else:
            mask = validate_mask(source)
        if is_mask_inverted(mask):
            raise InputError("The mask looks inverted. The lesion must be white on black.")
        return mask

    return read_image_mask


def index_by_id(values: Any, inputs: Sequence[ImageInput], name: str, element_ndim: int = 0) -> dict[str, Any]:
    """Returns the argument `name` by image id. `values` is a mapping by id, or has one element for each input."""
    if isinstance(values, Mapping):
        return {str(image_id): value for image_id, value in values.items()}
    if len(elements := _list_elements(values, element_ndim)) != len(inputs):
        raise InputError(f"{name} must have one element for each image; got {len(elements):,} for {len(inputs):,}.")
    if len(inputs) > 1 and any(image.path for image in inputs):
        raise InputError(f"{name} must be a mapping by image id when images are files, as files are sorted by path.")
    return {image.id: element for image, element in zip(inputs, elements, strict=True)}


def resolve_patients(patients: Patients | None, inputs: Sequence[ImageInput], model: Model) -> dict[str, Patient]:
    """Returns patients by image id, from a table or a mapping by id. A table names an array by its id."""
    if not isinstance(patients, Mapping):
        paths = {image.id: image.path or Path(image.id) for image in inputs}
        patient_by_path = read_patient_table(patients, list(paths.values()), model)
        return {image_id: patient_by_path[path] for image_id, path in paths.items() if path in patient_by_path}
    _require_patient_features(model, "patients")
    patient_by_id = index_by_id(patients, inputs, "patients")
    if not all(isinstance(patient, Patient) for patient in patient_by_id.values()):
        raise InputError("patients must be a table's path, or map each id to an mdjax.Patient(age, sex, site).")
    _warn_of_missing_patients(sum(image.id not in patient_by_id for image in inputs), "patients")
    return patient_by_id


def read_patient_table(table_path: str | Path | None, image_paths: list[Path], model: Model) -> dict[Path, Patient]:
    """Returns the patient of each of `image_paths` that has a row in the table."""
    if table_path is None:
        return {}
    from mdjax.data.patients import read_patients  # The table readers are slow to import.

    _require_patient_features(model, table_path)
    patients = read_patients(Path(table_path), image_paths)
    _warn_of_missing_patients(len(set(image_paths)) - len(patients), table_path)
    return patients


def log_command_start(activity: str, notice: str = "") -> None:
    """Logs `activity` with the devices, and the model's `notice` as a warning."""
    logger.info(f"{activity} on {describe_devices()}.")
    if notice:
        logger.warning(notice)


def _require_patient_features(model: Model, name: object) -> None:
    if not model.card.config.fusion.patient:
        raise InputError(f"{name}: would go unused, as the model's config has patient = false.")


def _warn_of_missing_patients(missing_count: int, name: object) -> None:
    if missing_count:
        logger.warning(f"{missing_count:,} images have no row in {name}, so age, sex and site count as unknown.")


def _list_elements(values: Any, element_ndim: int) -> list[Any]:
    """Returns the elements of a collection or a batch, or `[values]` if it is a single element."""
    if isinstance(values, str | bytes | os.PathLike) or not isinstance(values, Iterable):
        return [values]
    if hasattr(values, "ndim") and (array := np.asarray(values)).dtype.kind in "biufc":
        return list(array) if array.ndim == element_ndim + 1 else [array]
    return list(values)


def _validate_pixels(image: Any, name: str) -> ImageArray:
    """Converts nothing: a guess at the range or the axis order could silently change a decision."""
    if isinstance(image, Image.Image) and image.mode != "RGB":
        raise InputError(f'{name}: has Pillow mode {image.mode}; expected RGB. Call .convert("RGB"), or pass its path.')
    if not isinstance(image, Image.Image) and not hasattr(image, "shape"):
        raise InputError(f"{name}: must be a path or a uint8 array [height, width, 3]; got {type(image).__name__}.")
    pixels = np.asarray(image)
    if pixels.ndim != 3 or pixels.shape[2] != 3 or not pixels.size:
        raise InputError(f"{name}: must have shape [height, width, 3]; got {pixels.shape}. {_suggest_reshape(pixels)}")
    if pixels.dtype != np.uint8:
        raise InputError(
            f"{name}: must be uint8; got {pixels.dtype} with values from {pixels.min():.3g} to {pixels.max():.3g}. "
            "Undo any normalization, scale to 0..255, and convert with .round().astype(np.uint8)."
        )
    return pixels


def _suggest_reshape(pixels: np.ndarray) -> str:
    match pixels.shape:
        case (_, _) | (_, _, 1):
            return "It is grayscale, but a diagnosis needs color. Pass the RGB image."
        case (_, _, 4):
            return "Remove the alpha channel with image[..., :3]."
        case (3, _, _):
            return "Move the channels last with np.moveaxis(image, 0, -1)."
    return "Pass RGB pixels, as from mdjax.read_image."


def validate_mask(mask: Any) -> Mask:
    """Returns a binary array [height, width] as bool, or raises `InputError`."""
    mask = np.asarray(mask)
    if mask.ndim != 2 or not mask.size or mask.dtype.kind not in "biuf":
        raise InputError(f"The mask must be a bool array [height, width]; got {mask.dtype} with shape {mask.shape}.")
    if not ((mask == 0) | (mask == (255 if mask.max() == 255 else 1))).all():
        raise InputError("The mask must be bool, 0 and 1, or 0 and 255. Threshold it first, as in mask > 0.5.")
    return mask.astype(bool)
