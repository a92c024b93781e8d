"""Reads a data set in any supported layout as one table of examples."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from mdjax.config import TRAITS
from mdjax.data import catalog, labels, layouts, predefined_splits
from mdjax.data.class_directories import find_directory_conflicts, read_directory_labels
from mdjax.data.details import clean_metadata
from mdjax.data.file_discovery import create_unique_ids, get_name_key, get_stem
from mdjax.data.image_index import ImageIndex
from mdjax.data.label_tables import read_label_tables
from mdjax.data.labels import CustomLabels, Label
from mdjax.data.problems import Problem, Severity, collect_errors, format_truncated_list, raise_first_error
from mdjax.data.supplements import CONSISTENT_FIELDS, ExampleFields, add_supplements
from mdjax.errors import InputError

COLUMNS = ["image", "path", *CONSISTENT_FIELDS, *TRAITS, "malignant"]
_BOOLEAN_COLUMNS = ("melanoma", "malignant", "veil")


def read_examples(
    path: str | Path, *, columns: Mapping[str, str] | None = None, custom_labels: CustomLabels | None = None
) -> pd.DataFrame:
    """Returns a row per image of a data set, sorted by `image`. `path` is its directory, its table or `tfds:NAME`.

    `melanoma`, `malignant` and `veil` are nullable booleans, NA where the label does not say. `age` is a float, NaN if
    unknown. The other `COLUMNS` are text, "" if unknown. `columns` maps roles to a table's column names, as in
    {"image": "Foto", "label": "Befund"}. `custom_labels` adds label texts, as in {"spitzoid": True}: a row with one
    gets the key as `diagnosis` and the value as `melanoma`. Raises `InputError` for the first error in the data set.

    >>> from tempfile import TemporaryDirectory
    >>> from PIL import Image
    >>> with TemporaryDirectory() as directory:
    ...     for name in ("a.png", "b.png"):
    ...         Image.new("RGB", (64, 48)).save(Path(directory, name))
    ...     _ = Path(directory, "labels.csv").write_text("image,finding\\na,melanoma\\nb,blue nevus")
    ...     read_examples(directory, columns={"label": "finding"})[["image", "diagnosis", "melanoma"]]
      image diagnosis  melanoma
    0     a       MEL      True
    1     b        NV     False
    """
    examples, problems = read_examples_and_problems(path, columns=columns, custom_labels=custom_labels)
    raise_first_error(problems)
    return examples


def read_examples_and_problems(
    path: str | Path, *, columns: Mapping[str, str] | None = None, custom_labels: CustomLabels | None = None
) -> tuple[pd.DataFrame, list[Problem]]:
    """Like `read_examples`, but returns the readable examples and every problem instead of raising."""
    problems: list[Problem] = []
    fields_by_image: dict[Path, ExampleFields] = {}
    is_in_path_order = False
    with collect_errors(problems):
        path = resolve_data_path(path)
        image_index = ImageIndex(layouts.find_root(path))
        layout = layouts.find_layout(
            path, columns or {}, {get_name_key(image.name) for image in image_index.images}, problems
        )
        if layout.label_tables:
            fields_by_image = read_label_tables(layout, image_index, custom_labels or {}, problems)
            _check_class_directories(
                fields_by_image, image_index.root, layout.label_tables[0].has_named_label, problems
            )
        else:
            fields_by_image, is_in_path_order = _read_directories(image_index, custom_labels or {}, problems), True
        _add_masks(fields_by_image, image_index, problems)
        # Where nothing else annotates the images, a table that was not read was probably meant to.
        severity: Severity = "warning" if layout.label_tables or any(fields_by_image.values()) else "error"
        problems += [Problem(severity, reason) for reason in layout.skip_reasons]
        add_supplements(fields_by_image, layout, image_index.root, problems)
        _add_directory_splits(fields_by_image, image_index.root)
        if not custom_labels:
            _report_malignant_negatives(fields_by_image, problems)
        problems += image_index.list_problems(
            fields_by_image, [fields.get("mask_path", "") for fields in fields_by_image.values()]
        )
        if not any(problem.severity == "error" for problem in problems):
            _require_annotations(path, fields_by_image, problems)
    examples = clean_metadata(_create_frame(fields_by_image), problems)
    examples.attrs[predefined_splits.IS_IN_PATH_ORDER] = is_in_path_order
    return examples, problems


def resolve_data_path(data: str | Path) -> Path:
    """Returns the absolute path of a directory, a table or `tfds:NAME`. Raises `InputError` if it does not exist."""
    path = catalog.resolve_dataset(data)
    path = path.resolve() if ".." in path.parts else path.absolute()
    if not path.exists():
        raise InputError(f"{path}: no such file or directory. Correct the path.")
    return path


def get_class_names(examples: pd.DataFrame) -> pd.Series:
    """Returns the diagnosis of each example, or else "MEL", "other" or "unlabelled"."""
    binary_names = examples["melanoma"].map({True: "MEL", False: "other"}).fillna("unlabelled")
    return examples["diagnosis"].mask(examples["diagnosis"] == "", binary_names)


def _read_directories(
    image_index: ImageIndex, custom_labels: CustomLabels, problems: list[Problem]
) -> dict[Path, ExampleFields]:
    """Returns every image, with the label of its class directory if it has one."""
    directories = dict.fromkeys(image.parent for image in image_index.images)
    fields_by_directory = {
        directory: label._asdict() | {"says_malignant": any(map(labels.parse_malignancy, words))}
        for directory, (label, words) in read_directory_labels(
            directories, image_index.root, custom_labels, problems
        ).items()
    }
    return {image: dict(fields_by_directory.get(image.parent, {})) for image in image_index.images}


def _check_class_directories(
    fields_by_image: dict[Path, ExampleFields], root: Path, has_named_label: bool, problems: list[Problem]
) -> None:
    labels_by_image = {
        image: Label._make(fields[field] for field in Label._fields)
        for image, fields in fields_by_image.items()
        if "melanoma" in fields
    }
    if conflicts := find_directory_conflicts(labels_by_image, root):
        names = format_truncated_list(image.relative_to(root) for image in conflicts)
        message = f"{root}: the label table and the class directories disagree on {names}."
        if has_named_label:
            problems.append(
                Problem("warning", f"{message} The table is followed. If it is wrong, correct it.", conflicts)
            )
        else:
            remedy = "Correct one, or pass --column label=HEADING to follow the table."
            problems.append(Problem("error", f"{message} {remedy}", conflicts))


def _report_malignant_negatives(fields_by_image: dict[Path, ExampleFields], problems: list[Problem]) -> None:
    is_melanoma = {
        image: fields["melanoma"] for image, fields in fields_by_image.items() if fields.get("says_malignant")
    }
    if negatives := [image for image, value in is_melanoma.items() if not value]:
        message = f"{len(negatives):,} of {len(is_melanoma):,} images labeled malignant are not melanoma."
        message += " The default target is melanoma, so they count as negatives."
        remedy = 'To detect any cancer, train with classes = ["benign", "malignant"].'
        problems.append(Problem("warning", f"{message} {remedy}", negatives))


def _add_directory_splits(fields_by_image: dict[Path, ExampleFields], root: Path) -> None:
    """Sets `stated_split` from directory names such as train/, unless a table has set it."""
    if not any(
        predefined_splits.parse_split_name(fields.get("stated_split", "")) for fields in fields_by_image.values()
    ):
        for image, split in predefined_splits.infer_directory_splits(fields_by_image, root).items():
            fields_by_image[image]["stated_split"] = split


def _add_masks(fields_by_image: dict[Path, ExampleFields], image_index: ImageIndex, problems: list[Problem]) -> None:
    for image, fields in fields_by_image.items():
        with collect_errors(problems, file=image):
            if "mask_path" not in fields and (mask := image_index.find_mask(image)):
                fields["mask_path"] = str(mask)


def _require_annotations(path: Path, fields_by_image: dict[Path, ExampleFields], problems: list[Problem]) -> None:
    if not fields_by_image:
        raise InputError(f"{path}: has no examples. Give a directory of images with their labels, or a table of them.")
    unannotated_images = [
        image
        for image, fields in fields_by_image.items()
        if not (fields.keys() & {"melanoma", "veil"} or fields.get("mask_path"))
    ]
    if len(unannotated_images) == len(fields_by_image):
        names = sorted({image.parent.name for image in fields_by_image if image.parent != layouts.find_root(path)})
        raise InputError(
            f'{path}: has no labels or masks. Give a table with the columns "image" and "label", '
            "name other columns with --column, or give a directory per class or masks named <image>_segmentation.png."
            + (f" These directories are not named after a class: {format_truncated_list(names, 10)}." if names else "")
        )
    problems += [
        Problem("error", f"{image}: has no mask. Add {get_stem(image)}_segmentation.png.", [image])
        for image in unannotated_images
    ]


def _create_frame(fields_by_image: dict[Path, ExampleFields]) -> pd.DataFrame:
    rows = [fields | {"path": str(image)} for image, fields in fields_by_image.items()]
    frame = pd.DataFrame(rows, columns=COLUMNS, dtype=object).assign(image=create_unique_ids(list(fields_by_image)))
    text_columns = [name for name in COLUMNS if name not in _BOOLEAN_COLUMNS]
    frame[text_columns] = frame[text_columns].fillna("").astype(str)
    return frame.astype(dict.fromkeys(_BOOLEAN_COLUMNS, "boolean")).sort_values("image", ignore_index=True)
