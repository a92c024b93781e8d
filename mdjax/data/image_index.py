"""Matches the names in a table to the images and masks in a directory, and reports the files that are not used."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from itertools import islice
from pathlib import Path, PureWindowsPath

from mdjax.data import coco
from mdjax.data.decoding import FORMAT_NAMES
from mdjax.data.file_discovery import (
    DICOM_EXTENSION,
    PUBLIC_ID,
    classify_files,
    get_masked_image_stem,
    get_name_key,
    get_stem,
    normalize_text,
)
from mdjax.data.generated_masks import read_mask_origin
from mdjax.data.legends import LEGEND_FILE_NAMES
from mdjax.data.problems import Problem, format_truncated_list
from mdjax.data.same_stem_paths import group_by_name_key
from mdjax.errors import InputError
from mdjax.system.checksums import hash_file

logger = logging.getLogger(__name__)

# `layouts` reports spreadsheet formats. These may hold a table too, or anything else.
_POSSIBLE_TABLE = re.compile(
    r".*\.(txt|tab|dat|data|psv|json|jsonl|ndjson|xml|ya?ml|arff|arrow|pq|pkl|pickle|npy|npz|mat|h5|hdf5|rds|rdata"
    r"|sas7bdat|xpt|dbf|db|sqlite3?|mdb|accdb)(\.(gz|bz2|xz|zst|zip))?|.*\.[ct]sv\.(bz2|xz|zst)",
    re.IGNORECASE,
)
# PH2's text file repeats its workbook.
_NOT_A_TABLE = re.compile(
    r"read[-_ ]?me|licen[cs]e|^(attribution|copying|copyright|citation|notice|changelog|requirements|PH2_dataset)\.",
    re.IGNORECASE,
)
_OUTPUT_MARKERS = ("run.json", "model.json", "store.json")


class ImageIndex:
    """The images and masks under `root`, looked up by name with or without directory, extension or letter case.

    Masks that `mdjax segment` generated are not ground truth, and are never returned.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._files = files = classify_files(root)
        self._generated_masks = {mask for mask in files.masks if read_mask_origin(mask) != "user"}
        self._dicom_duplicates = _find_dicom_duplicates(files.images)
        self.images = [image for image in files.images if image not in self._dicom_duplicates]
        self.masks = [mask for mask in files.masks if mask not in self._generated_masks]
        self._images_by_key = group_by_name_key(self.images, root=root)
        self._all_by_key = group_by_name_key(files.images + files.masks, root=root)
        self._masks_by_key = group_by_name_key(self.masks, self._get_image_key)
        self._get_digest, self._find_distinct = cache(hash_file), cache(self._find_distinct_files)
        self._foreign_directories: dict[Path, PureWindowsPath] = {}
        self._annotation_problems: list[Problem] = []

    def find_image(self, name: str) -> Path:
        """Returns the image file that `name` in a table refers to. Raises InputError if there is none, or several."""
        if not name:
            raise InputError("the image name is blank. Fill it in, or remove the row.")
        image = self._find_file("image", name)
        if (table_path := PureWindowsPath(name)).anchor:
            other = self._foreign_directories.setdefault(image, table_path.parent)
            if other != table_path.parent and not PUBLIC_ID.match(image.name):
                raise InputError(f'image "{name}" and the same name in "{other}" both match {image}. Correct one path.')
        return image

    def find_named_mask(self, name: str, image: Path) -> Path | None:
        """Returns the mask that a table names for `image`, or None if that mask was generated."""
        mask = self._find_file("mask", name, excluded=image)
        if read_mask_origin(mask) != "user":
            self._generated_masks.add(mask)
            return None
        return mask

    def find_mask(self, image: Path) -> Path | None:
        """Returns the mask named after `image`, or else the mask of its COCO annotations, if it has either."""
        image = self._dicom_duplicates.get(image, image)
        if not (masks := self._masks_by_image.get(image)):
            masks = [coco.rasterize_to_cache(entry, image) for entry in self._coco_images.get(image, ())]
            return self._select_one(masks, f'the COCO mask of "{image.name}"') if masks else None
        mask = self._select_one(
            group_by_name_key(masks, lambda _: "")[""].find_nearest(image), f'the mask of "{image.name}"'
        )
        self._select_one(
            self._images_by_key[get_name_key(image.name)].find_nearest(mask), f'the image of "{mask.name}"'
        )
        return mask

    def list_problems(self, used_images: Iterable[Path], used_masks: Iterable[str]) -> list[Problem]:
        """Returns warnings that count the files which no example uses. Images that no row names are not included."""
        used = {*used_images, *map(Path, used_masks)}
        duplicates = self._find_unused_duplicates(used)
        images, masks = (
            [path for path in paths if path not in used and path not in duplicates]
            for paths in (self._files.images, self.masks)
        )
        used_keys = {get_name_key(path.name) for path in used}
        coco_paths = {entry.source for entries in self._coco_images.values() for entry in entries}
        # Publishers include these by design, so they are only logged.
        expected = {
            "duplicates of other files": sorted(duplicates),
            "superpixel, attribute, region and instance maps": self._files.auxiliary,
        }
        unexpected = [
            (
                "masks that `mdjax segment` generated are not ground truth, and",
                sorted(self._generated_masks),
                "To use one, correct it in an editor",
            ),
            ("masks that belong to no example", masks, "Name each <image>_segmentation.png, or remove it"),
            (
                "images whose name a row gives, but to another file,",
                [path for path in images if get_name_key(path.name) in used_keys],
                "To use them, add rows with their paths",
            ),
            (
                f"images that are not {FORMAT_NAMES}, or are not named so,",
                self._files.unsupported,
                "Convert them to PNG, or correct the extension",
            ),
            (
                "annotation files that are not COCO segmentations (export those, or PNG masks)",
                [path for path in self._files.annotations if path not in coco_paths],
                "If they hold no masks, no change is needed",
            ),
            (
                "files that may be tables but are not CSV, TSV or xlsx",
                self._find_possible_tables(),
                "Save any table as CSV",
            ),
        ]
        for kind, paths in expected.items():
            if paths:
                logger.info(self._describe_unused_files(kind, paths))
        return self._annotation_problems + [
            Problem("warning", f"{self._describe_unused_files(kind, paths)} {remedy}.", paths)
            for kind, paths, remedy in unexpected
            if paths
        ]

    def _find_possible_tables(self) -> list[Path]:
        """Returns the unread files that may be tables, except documentation, legends and mdjax's own directories."""
        output_directories = {path.parent for path in self._files.others if path.name in _OUTPUT_MARKERS} - {self.root}
        return [
            path
            for path in self._files.others
            if _POSSIBLE_TABLE.fullmatch(path.name)
            and not _NOT_A_TABLE.search(path.name)
            and path.name not in LEGEND_FILE_NAMES
            and output_directories.isdisjoint(path.parents)
        ]

    def _find_unused_duplicates(self, used: set[Path]) -> set[Path]:
        """Returns the unused files that repeat a used one, byte for byte under its name or in the other format."""
        used_by_key = defaultdict(list)
        for path in used:
            used_by_key[get_name_key(path.name)].append(path)
        identical = {
            path
            for path in self._files.images + self.masks
            if path not in used
            and len(matches := used_by_key[get_name_key(path.name)]) == 1
            and self._get_digest(path) == self._get_digest(matches[0])
        }
        used_originals = {self._dicom_duplicates.get(path, path) for path in used}
        converted = {path for pair in self._dicom_duplicates.items() if pair[1] in used_originals for path in pair}
        return identical | (converted - used)

    def _describe_unused_files(self, kind: str, paths: list[Path]) -> str:
        names = (path.relative_to(self.root) if path.is_relative_to(self.root) else path for path in paths)
        return f"{self.root}: {kind} are left out: {format_truncated_list(names)}."

    def _get_image_key(self, mask: Path) -> str:
        """Returns the name key of the image of `mask`. An exact match comes first: masks/7_gt.png, for 7_gt.jpg."""
        return (
            key
            if self._images_by_key[key := get_name_key(mask.name)].paths
            else normalize_text(get_masked_image_stem(mask))
        )

    @cached_property
    def _masks_by_image(self) -> dict[Path, list[Path]]:
        """If images share a stem, a mask belongs to those nearest to it in the directory tree."""
        parents = {image.parent for image in self.images}
        image_directories = parents.union(*(parent.parents for parent in parents))
        index = defaultdict(list)
        for key, masks in list(self._masks_by_key.items()):
            ambiguous_groups: set[int] = set()
            for mask in masks.paths:
                images = self._images_by_key[key].find_nearest(mask)
                if len(images) > 2:  # One mask suffices to report these as ambiguous, and keeps the index linear.
                    if id(images) in ambiguous_groups:
                        continue
                    ambiguous_groups.add(id(images))
                # p7/masks/1.png is not the mask of p3/1.jpg, if p7/ contains images.
                scope = next((parent for parent in mask.parents if parent in image_directories), self.root)
                for image in images:
                    if PUBLIC_ID.match(key) or image.parts[: len(scope.parts)] == scope.parts:
                        index[image].append(mask)
        return index

    @cached_property
    def _coco_images(self) -> dict[Path, list[coco.AnnotatedImage]]:
        index = defaultdict(list)
        for path in self._files.annotations:
            try:
                entries = coco.read_annotated_images(path)
            except InputError as error:
                self._annotation_problems.append(Problem("warning", str(error), [path]))
                continue
            unmatched = []
            for entry in entries:
                same_stem = self._images_by_key[get_name_key(entry.file_name)]
                matches = same_stem.match_path(entry.file_name)
                if len(matches) > 1:  # Roboflow keeps one file of annotations in each split's directory.
                    matches = same_stem.find_nearest(path.parent / entry.file_name)
                if len(matches) == 1:
                    index[matches[0]].append(entry)
                else:
                    unmatched.append(entry.file_name)
            if unmatched:
                names = format_truncated_list(unmatched)
                message = f"{path}: annotations that match no image, or several, are left out: {names}."
                self._annotation_problems.append(Problem("warning", f"{message} Correct their file_name.", unmatched))
        return index

    def _find_file(self, kind: str, name: str, excluded: Path | None = None) -> Path:
        table_path = PureWindowsPath(name)
        if len(table_path.parts) > 1 and (direct := self.root / table_path.as_posix()).is_file():
            return self._normalize_path(direct)
        for candidates in self._find_distinct(kind, name):
            if first_paths := list(islice((path for path in candidates if path != excluded), 3)):
                if len(first_paths) > 1:
                    raise _create_ambiguity_error(f'{kind} "{name}"', first_paths, len(candidates))
                return first_paths[0]
        raise InputError(f'{kind} "{name}" is not under {self.root}{self._describe_missing_file(name)}')

    def _normalize_path(self, path: Path) -> Path:
        """Returns `path` as it is indexed, so that its mask is found even if `root` is reached through a symlink."""
        if ".." not in path.parts and path.is_relative_to(self.root):
            return path
        if (parent := path.parent.resolve()).is_relative_to(real_root := self.root.resolve()):
            return self.root / parent.relative_to(real_root) / path.name
        return path.resolve() if ".." in path.parts else path

    def _find_distinct_files(self, kind: str, name: str) -> tuple[list[Path], list[Path]]:
        """Returns the files that have exactly this `name`, and all that it may refer to, each without copies."""
        same_stem = (self._all_by_key if kind == "mask" or DICOM_EXTENSION.search(name) else self._images_by_key)[
            get_name_key(name)
        ]
        paths, file_name = same_stem.match_path(name), PureWindowsPath(name).name
        if len(paths) < 2:
            return paths, []
        exact = [path for path in paths if file_name in (path.name, get_stem(path))]
        return self._remove_copies(exact), self._remove_copies(paths) if kind == "mask" or not exact else []

    def _remove_copies(self, paths: list[Path]) -> list[Path]:
        """Keeps one of each set of identical files: Kaggle's HAM10000 contains every image twice."""
        if len(paths) < 2:
            return paths
        return sorted({self._get_digest(path): path for path in reversed(paths)}.values())

    def _select_one(self, paths: Sequence[Path], description: str) -> Path:
        if any(self._get_digest(path) != self._get_digest(paths[0]) for path in islice(paths, 1, None)):
            raise _create_ambiguity_error(description, paths[:3], len(paths))
        return paths[0]

    def _describe_missing_file(self, name: str) -> str:
        if unsupported := self._unsupported_by_stem.get(normalize_text(PureWindowsPath(name).stem)):
            return f" in a format that is read. Convert {unsupported} to PNG."
        if same_stem := self._all_by_key[get_name_key(name)].paths:
            return f". There is {same_stem[0]}, but the row does not name it. Correct the path, or remove the row."
        return ". Add the file, or remove the row."

    @cached_property
    def _unsupported_by_stem(self) -> dict[str, Path]:
        return {normalize_text(path.stem): path for path in self._files.unsupported}


def _create_ambiguity_error(description: str, first_paths: Sequence[Path], count: int) -> InputError:
    listed = format_truncated_list(first_paths) + (f" and {count - 3} more" if count > 3 else "")
    return InputError(f"{description} could be any of {listed}. Give its path in a table, or rename the files.")


def _find_dicom_duplicates(images: list[Path]) -> dict[Path, Path]:
    """Maps each DICOM file to the same image in another format, as ISIC 2020 has a JPEG of each.

    Names other than ISIC ids identify an image only within one directory.
    """

    def get_key(image: Path) -> str | Path:
        return image.stem if re.fullmatch(r"ISIC_\d+", image.stem) else image.with_suffix("")

    if not (dicom_paths := {image for image in images if DICOM_EXTENSION.search(image.name)}):
        return {}
    others = {get_key(image): image for image in reversed(images) if image not in dicom_paths}
    return {path: others[key] for path in dicom_paths if (key := get_key(path)) in others}
