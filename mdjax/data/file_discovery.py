"""Lists files, classifies them as images or masks, and derives ids and lookup keys from their names."""

import hashlib
import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from mdjax.data.decoding import FORMAT_NAMES, has_image_content
from mdjax.data.problems import format_truncated_list
from mdjax.errors import InputError

logger = logging.getLogger(__name__)

EXTENSION = re.compile(r"\.(jpe?g|jpe|jfif|png|bmp|tiff?|webp|hei[cf]|hif|dcm|dicom)$", re.IGNORECASE)
DICOM_EXTENSION = re.compile(r"\.(dcm|dicom)$", re.IGNORECASE)
_UNSUPPORTED_EXTENSION = re.compile(
    r"\.(avif|gif|jxl|jp2|j2k|p[bgp]m|psd|xcf|tga|dng|cr[23]|nef|arw|orf|raf|rw2|nii(\.gz)?|nrrd|mha)$", re.IGNORECASE
)
# Such a name identifies one image wherever the file is.
PUBLIC_ID = re.compile(r"ISIC_\d{7}", re.IGNORECASE)
# The last number of a DICOM UID, as in 1.2.840.77, is not an extension.
_ANY_EXTENSION = re.compile(r"\.[A-Za-z][\w~]*")
# Only PH2 uses the suffix "_lesion" for masks. Elsewhere, "arm_lesion.jpg" is an image.
_MASK_SUFFIX = re.compile(r"(_segmentation|_mask|(?<=^IMD\d{3})_lesion)$", re.IGNORECASE)
_MASK_DIRECTORY = re.compile(r"masks?|segmentations?|SegmentationClass(PNG|Raw|Aug)?", re.IGNORECASE)
# These names mark a mask only if its image exists too, as an image may also have them.
_POSSIBLE_MASK_AFFIX = re.compile(r"^mask[-_]|[-_. ](mask|seg|segmentation|gt|ground_?truth)$", re.IGNORECASE)
_POSSIBLE_MASK_DIRECTORY = re.compile(
    r"(.*[-_ ])?(masks?|segs?|segmentations?|gt|ground[-_ ]?truths?|labels?|annotations?|\w*annot)([-_ ].*)?",
    re.IGNORECASE,
)
_AUXILIARY_STEM = re.compile(r"_superpixels$|^ISIC_\d+_attribute_|^IMD\d{3}_R\d", re.IGNORECASE)
_AUXILIARY_DIRECTORY = re.compile(r"SegmentationObject\w*|SegmentationClassVisualization", re.IGNORECASE)


class DataFiles(NamedTuple):
    images: list[Path]
    masks: list[Path]
    auxiliary: list[Path]
    """Maps that are neither: superpixels, dermoscopic attributes, regions and instances."""
    unsupported: list[Path]
    """Images in a format that is not read, or with an unknown extension."""
    annotations: list[Path]
    """JSON, XML and text files that may contain segmentations."""
    others: list[Path]


def find_images(paths: Sequence[Path]) -> list[Path]:
    """Returns the files in `paths` and the images under its directories, sorted and without repetition."""
    images: list[Path] = []
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path}: no such file or directory.")
        images += _list_images(path) if path.is_dir() else [path]
    return sorted({path.absolute(): path for path in images}.values())


def _list_images(directory: Path) -> list[Path]:
    """Includes unsupported formats, so that the caller reports them by name and no lesion is silently skipped."""
    files = classify_files(directory)
    if not (images := files.images + files.unsupported):
        raise InputError(f"{directory}: contains no {FORMAT_NAMES} images.")
    if others := sorted(files.masks + files.auxiliary + files.annotations + files.others):
        logger.info(
            f"Files in {directory} that are not read as images: {format_truncated_list(file.name for file in others)}."
        )
    return images


def find_masks(directory: str | Path) -> dict[str, Path]:
    """Returns mask paths by the stem of their image. If no file is named like a mask, every image is a mask."""
    directory = Path(directory)
    files = classify_files(directory)
    by_stem: dict[str, Path] = {}
    for mask in files.masks or files.images:
        other = by_stem.setdefault(get_masked_image_stem(mask), mask)
        if other != mask:
            raise InputError(f"{other} and {mask} are masks of the same image. Keep one.")
    if not by_stem:
        raise InputError(f"{directory}: is not a directory with masks. Name them <image>_segmentation.png.")
    return by_stem


def classify_files(root: Path) -> DataFiles:
    """Classifies the visible files under `root` by name and directory, or by content if the extension is unknown."""
    files = DataFiles([], [], [], [], [], [])
    for path in list_visible_files(root):
        if EXTENSION.search(path.name) or (not _ANY_EXTENSION.fullmatch(path.suffix) and has_image_content(path)):
            directories = path.parts[len(root.parts) : -1]
            if _AUXILIARY_STEM.search(path.stem) or any(map(_AUXILIARY_DIRECTORY.fullmatch, directories)):
                files.auxiliary.append(path)
            elif _MASK_SUFFIX.search(path.stem) or any(map(_MASK_DIRECTORY.fullmatch, directories)):
                files.masks.append(path)
            else:
                files.images.append(path)
        else:
            is_image = _UNSUPPORTED_EXTENSION.search(path.name) or has_image_content(path)
            (files.unsupported if is_image else files.others).append(path)
    masks = _find_paired_masks(root, files.images)
    image_keys = {get_name_key(path.name) for path in files.images} if files.others else set()
    annotations = {path for path in files.others if _may_contain_segmentations(path, image_keys)}
    return files._replace(
        images=[path for path in files.images if path not in masks],
        masks=sorted([*files.masks, *masks]) if masks else files.masks,
        annotations=sorted(annotations),
        others=[path for path in files.others if path not in annotations],
    )


def _find_paired_masks(root: Path, images: list[Path]) -> set[Path]:
    """Returns those of `images` that are masks by a weaker hint in their path, and whose image is among the rest."""
    count_hints = cache(lambda directories: sum(bool(_POSSIBLE_MASK_DIRECTORY.fullmatch(name)) for name in directories))
    hint_counts = {
        path: count_hints(path.parts[len(root.parts) : -1]) + bool(_POSSIBLE_MASK_AFFIX.search(path.stem))
        for path in images
    }
    if not any(hint_counts.values()):
        return set()
    # A hint that the image has too, as in skin_segmentation/images/, does not count.
    min_counts: dict[str, int] = {}
    for path, count in hint_counts.items():
        key = get_name_key(path.name)
        min_counts[key] = min(count, min_counts.get(key, count))
    return {
        path
        for path, count in hint_counts.items()
        if count > min_counts.get(normalize_text(get_masked_image_stem(path)), count)
        # GT/1.jpg is more likely a patient's initials than ground truth, which tools save losslessly.
        and (
            path.suffix.lower() in (".png", ".bmp", ".tif", ".tiff")
            or "mask" in normalize_text(str(path.relative_to(root)))
        )
    }


def _may_contain_segmentations(path: Path, image_keys: set[str]) -> bool:
    if path.suffix.lower() not in (".json", ".xml", ".txt"):
        return False
    if get_name_key(path.stem) in image_keys:
        return True
    if path.suffix.lower() == ".xml":
        return "annotation" in path.name.lower()
    return path.suffix.lower() == ".json" and _mentions_annotations(path)


def _mentions_annotations(path: Path) -> bool:
    """Searches both ends of a JSON file, where COCO has its top-level keys whatever their order."""
    try:
        with path.open("rb") as file:
            head = file.read(2**16)
            file.seek(max(0, path.stat().st_size - 2**16))
            return bool(re.search(rb'"(annotations|category_id|file_name|shapes|regions)"', head + file.read(2**16)))
    except OSError:
        return True  # The reader reports why.


def list_visible_files(directory: Path) -> Iterator[Path]:
    """Yields the files under `directory` in order, except hidden and Office lock files. Follows symlinks once."""

    def raise_permission_error(error: OSError) -> None:
        if isinstance(error, PermissionError) and Path(error.filename).name != "lost+found":
            raise InputError(f"{error.filename}: {error.strerror}, so its files would be left out. Make it readable.")

    visited = set()
    for parent, subdirectories, files in os.walk(directory, onerror=raise_permission_error, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        for path in (Path(parent, name) for name in sorted(files) if not name.startswith((".", "~$"))):
            if EXTENSION.search(path.name) and re.search("[\udc80-\udcff]", str(path)):
                raise InputError(f"{str(path)!a}: this name is not in UTF-8, as after unpacking an old zip. Rename it.")
            yield path


def get_stem(path: Path) -> str:
    """Returns the file name of `path` without its extension, if it has one."""
    return path.stem if _ANY_EXTENSION.fullmatch(path.suffix) else path.name


def get_masked_image_stem(mask: Path) -> str:
    """Returns the stem of the image that `mask` belongs to."""
    stem = get_stem(mask)
    return EXTENSION.sub("", (_MASK_SUFFIX if _MASK_SUFFIX.search(stem) else _POSSIBLE_MASK_AFFIX).sub("", stem, 1))


def create_unique_ids(images: Sequence[Path]) -> list[str]:
    """Returns an id for each path, which does not depend on their order and is unique even ignoring case.

    A unique stem is its own id. Others take as many directories as they need, then the extension, then a hash.

    >>> create_unique_ids([Path(name) for name in ("a/7.jpg", "nv/1.jpg", "p1/derm/1.jpg", "p2/derm/1.jpg")])
    ['7', 'nv_1', 'p1_derm_1', 'p2_derm_1']
    """
    ids = {image: get_stem(image) for image in images}
    counts = Counter(map(normalize_text, ids.values()))
    colliding = {image: Path(os.path.abspath(image)) for image in ids if counts[normalize_text(ids[image])] > 1}  # noqa: PTH100
    root = Path(os.path.commonpath([path.parent for path in colliding.values()] or [Path()]))
    candidates = {image: _generate_ids(path, root) for image, path in colliding.items()}
    while longer_ids := {
        image: candidate
        for image in colliding
        if counts[normalize_text(ids[image])] > 1 and (candidate := next(candidates[image], None))
    }:
        ids |= longer_ids
        counts = Counter(map(normalize_text, ids.values()))
    return [ids[image] for image in images]


def _generate_ids(path: Path, root: Path) -> Iterator[str]:
    stem, relative = get_stem(path), path.relative_to(root)
    yield f"{path.parent.name}_{stem}"
    for depth in range(2, len(relative.parts)):
        yield "_".join([*relative.parts[-depth - 1 : -1], stem])
    yield (with_extension := "_".join(relative.parts).replace(".", "_"))
    yield f"{with_extension}_{hashlib.sha256(os.fsencode(relative.as_posix())).hexdigest()[:12]}"


def get_name_key(name: str) -> str:
    """Returns `name` without its directory and image extension, normalized by `normalize_text`."""
    return normalize_text(EXTENSION.sub("", re.split(r"[/\\]", name)[-1]))


def normalize_text(text: str) -> str:
    """Returns `text` case-folded in NFKC: macOS decomposes accents, and East Asian keyboards type full-width forms."""
    return unicodedata.normalize("NFKC", text).casefold()
