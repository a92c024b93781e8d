"""Reads COCO segmentations, and rasterizes them to PNG files, so that later steps read them like any other mask."""

import hashlib
from collections import defaultdict
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from platformdirs import user_cache_path
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from mdjax.data.file_discovery import get_stem
from mdjax.data.image_sizes import MAX_PIXELS
from mdjax.data.legends import is_lesion_class
from mdjax.errors import InputError
from mdjax.system.files import write_file_atomically

MAX_COCO_BYTES = 200_000_000

_Polygon = list[Annotated[float, Field(ge=-1e6, le=1e6)]]


class _RunLengths(BaseModel):
    counts: list[Annotated[int, Field(ge=0, le=MAX_PIXELS)]] | str


class _Image(BaseModel):
    id: int | str
    file_name: str
    height: PositiveInt
    width: PositiveInt


class _Category(BaseModel):
    id: int | str
    name: str


class _Annotation(BaseModel):
    image_id: int | str
    category_id: int | str
    segmentation: list[_Polygon] | _RunLengths | None = None


class _Dataset(BaseModel):
    images: list[_Image]
    annotations: list[_Annotation]
    categories: list[_Category]


class AnnotatedImage(NamedTuple):
    source: Path
    file_name: str
    shape: tuple[int, int]
    regions: list[tuple[str, list[_Polygon] | _RunLengths]]
    """(class name, segmentation) pairs."""
    class_names: frozenset[str]
    """The classes of all regions in `source`."""


def read_annotated_images(path: Path) -> list[AnnotatedImage]:
    """Returns the images that have a segmentation in the COCO file at `path`. A file of another kind has none."""
    if path.suffix.lower() != ".json":
        return []
    try:
        if (size := path.stat().st_size) > MAX_COCO_BYTES:
            raise InputError(f"{path}: is not read, as its {size:,} bytes exceed {MAX_COCO_BYTES:,}. Export PNG masks.")
        if b'"segmentation"' not in (content := path.read_bytes()):
            return []
        dataset = _Dataset.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from error
    except ValidationError as error:
        location, reason = ".".join(map(str, error.errors()[0]["loc"][:3])), error.errors()[0]["msg"]
        raise InputError(f"{path}: is not valid COCO ({location or 'JSON'}: {reason}). Export it again.") from error
    if len({image.id for image in dataset.images}) < len(dataset.images):
        raise InputError(f"{path}: is not valid COCO (several images share an id). Export it again.")
    names = {category.id: category.name for category in dataset.categories}
    regions = defaultdict(list)
    for annotation in dataset.annotations:
        if annotation.segmentation:
            name = names.get(annotation.category_id, str(annotation.category_id))
            regions[annotation.image_id].append((name, annotation.segmentation))
    class_names = frozenset(name for image_regions in regions.values() for name, _ in image_regions)
    return [
        AnnotatedImage(path, image.file_name, (image.height, image.width), regions[image.id], class_names)
        for image in dataset.images
        if image.id in regions
    ]


def rasterize_to_cache(image: AnnotatedImage, image_path: Path) -> Path:
    """Returns the path of a PNG in the user's cache with the union of the lesion regions of `image`."""
    lesions = [region for name, region in image.regions if is_lesion_class(name, image.class_names, image.source)]
    key = hashlib.sha256(repr((image.shape, lesions)).encode()).hexdigest()[:32]
    path = user_cache_path("mdjax") / "coco-masks" / key / f"{get_stem(image_path)}.png"
    if path.is_file():
        return path
    try:
        mask = _rasterize(lesions, image.shape)
    except ValueError as error:
        raise InputError(
            f'{image.source}: the segmentation of "{image.file_name}" {error}. Export it again.'
        ) from error
    with write_file_atomically(path) as temporary_path:
        Image.fromarray(mask).save(temporary_path, compress_level=1)
    return path


def _rasterize(regions: list[list[_Polygon] | _RunLengths], shape: tuple[int, int]) -> NDArray[np.bool_]:
    if shape[0] * shape[1] > MAX_PIXELS:
        raise ValueError(f"has over {MAX_PIXELS // 10**6} megapixels")
    canvas = Image.new("1", shape[::-1])
    for region in regions:
        if isinstance(region, _RunLengths):
            canvas.paste(1, mask=Image.fromarray(_decode_run_lengths(region.counts, shape)))
            continue
        for polygon in region:
            if len(polygon) < 6 or len(polygon) % 2:
                raise ValueError(f"has a polygon of {len(polygon)} coordinates; expected at least three x, y pairs")
            ImageDraw.Draw(canvas).polygon(polygon, fill=1)
    return np.asarray(canvas) != 0


def _decode_run_lengths(counts: list[int] | str, shape: tuple[int, int]) -> NDArray[np.bool_]:
    """Decodes runs that alternate between background and foreground, in column-major order."""
    lengths = _decompress_counts(counts) if isinstance(counts, str) else counts
    if sum(lengths) != shape[0] * shape[1] or min(lengths) < 0:
        raise ValueError(f"has run lengths that do not cover its {shape[1]}x{shape[0]} pixels")
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(shape, order="F")


def _decompress_counts(text: str) -> list[int]:
    """Decodes COCO's string: five bits and a continuation bit per character. Counts after the third are deltas."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        code = ord(character) - ord("0")
        if not 0 <= code < 64 or shift > 35:
            raise ValueError("has corrupt compressed run lengths")
        value, shift = value | (code & 31) << shift, shift + 5
        if not code & 32:
            signed = value - (1 << shift) if code & 16 else value
            counts.append(signed + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
