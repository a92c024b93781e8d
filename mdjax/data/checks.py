"""Validates the files and labels of a data set before training or evaluation starts."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from mdjax.data import near_duplicates
from mdjax.data.examples import read_examples_and_problems
from mdjax.data.groups import find_copies, find_groups, normalize_ids
from mdjax.data.image_sizes import MAX_ASPECT_RATIO, MIN_IMAGE_SIZE, is_degenerate_size
from mdjax.data.images import (
    ImageSummary,
    describe_orientation_ambiguity,
    is_mask_inverted,
    read_mask_with_shape,
    summarize_image,
)
from mdjax.data.predefined_splits import SPLITS
from mdjax.data.problems import Problem, collect_errors, format_truncated_list, list_example_files, sort_problems
from mdjax.errors import InputError
from mdjax.system import hosts
from mdjax.system.checksums import hash_file
from mdjax.system.console import track_progress
from mdjax.system.devices import count_usable_cores, map_in_threads

# Each thread may hold a decoded image of 300 MB.
_MAX_THREADS = 8


class _Inspection(NamedTuple):
    digest: str
    sketch: bytes
    """The near-duplicate descriptor. The fields are column names."""
    mask_warning: str
    problems: list[Problem]


def check_data(
    path: str | Path, *, columns: Mapping[str, str] | None = None, custom_labels: Mapping[str, bool] | None = None
) -> tuple[pd.DataFrame, list[Problem]]:
    """Returns the examples at `path`, with the columns of `check_examples`, and all table and file problems."""
    examples, table_problems = read_examples_and_problems(path, columns=columns, custom_labels=custom_labels)
    examples, file_problems = check_examples(examples)
    return examples, sort_problems(table_problems + file_problems)


def check_examples(examples: pd.DataFrame) -> tuple[pd.DataFrame, list[Problem]]:
    """Decodes every image and mask once, compares the labels, and returns the examples and their problems.

    Adds the columns `digest`, `sketch` and `copy_of`, which identify duplicates, and `mask_warning`.
    """
    inspections = hosts.map_across_hosts(
        _inspect_examples, list(zip(examples["path"], examples["mask_path"], strict=True))
    )
    columns = pd.DataFrame(inspections, examples.index, _Inspection._fields, dtype=object)
    problems = [problem for row_problems in columns.pop("problems") for problem in row_problems]
    examples = examples.assign(**columns.astype({"digest": str, "mask_warning": str}))
    examples, conflicts = compare_examples(examples)
    return examples, sort_problems([*problems, *conflicts, *_find_coverage_problems(examples)])


def compare_examples(examples: pd.DataFrame) -> tuple[pd.DataFrame, list[Problem]]:
    """Recomputes `copy_of`, and reports duplicates and conflicting labels. Decodes no file.

    `examples` has the columns that `check_examples` adds and a unique index. It may concatenate several data sets.
    """
    examples = examples.assign(copy_of=find_copies(examples))
    problems = [*_find_id_problems(examples), *_find_near_duplicate_problems(examples)] if len(examples) else []
    return examples, sort_problems(problems)


def _inspect_examples(files: Sequence[tuple[str, str]]) -> Iterator[_Inspection]:
    inspections = map_in_threads(lambda pair: _inspect_example(*pair), files, min(count_usable_cores(), _MAX_THREADS))
    return track_progress(inspections, "Checking", len(files))


def _inspect_example(path: str, mask_path: str) -> _Inspection:
    problems: list[Problem] = []
    digest, descriptor, image, warning = "", b"", None, ""
    with collect_errors(problems, file=path):
        digest = hash_file(path)
        image = summarize_image(path, near_duplicates.THUMBNAIL_SIZE)
        _validate_image(path, image)
        descriptor = near_duplicates.compute_descriptor(image.thumbnail, image.shape)
        if depth := image.inferred_bit_depth:
            message = f"{path}: has 16-bit values of at most {2**depth - 1:,}, so it is read as {depth}-bit."
            problems.append(
                Problem("warning", f"{message} If it is that dark, save it with 8 bits per channel.", [path])
            )
    if mask_path:
        with collect_errors(problems, file=mask_path):
            warning = _check_mask(mask_path, image)
    if warning:
        problems.append(Problem("warning", f"{mask_path}: {warning}.", [mask_path]))
    return _Inspection(digest, descriptor, warning, problems)


def _validate_image(path: str, image: ImageSummary) -> None:
    if is_degenerate_size(*image.shape):
        raise InputError(
            f"{path}: is {image.shape[1]}x{image.shape[0]}; expected sides of at least {MIN_IMAGE_SIZE} pixels and an "
            f"aspect ratio of at most {MAX_ASPECT_RATIO}. Remove it, or export the whole image."
        )
    if image.is_binary:
        raise InputError(
            f"{path}: has the binary pixel values of a mask, but is listed as an image. "
            "Move it to a directory masks/, or name it <image>_segmentation.png."
        )


def _check_mask(mask_path: str, image: ImageSummary | None) -> str:
    """Returns a warning about the mask, or "". `image` is None if it could not be decoded."""
    mask = (
        read_mask_with_shape(mask_path, None)
        if image is None
        else read_mask_with_shape(mask_path, image.shape, image.orientation)
    )
    if mask.all():
        return "is all lesion. Unless the lesion fills the image, paint the skin black"
    if not mask.any():
        return "is empty. Paint the lesion white, or remove the mask"
    if is_mask_inverted(mask):
        return "looks inverted. The lesion must be white on black, so invert it"
    return "" if image is None else describe_orientation_ambiguity(mask_path, image)


def _find_id_problems(examples: pd.DataFrame) -> Iterator[Problem]:
    examples = examples.assign(patient=normalize_ids(examples["patient"])).replace(
        {"diagnosis": "", "patient": ""}, None
    )
    for column in ("digest", "lesion"):
        ids = normalize_ids(examples[column])
        repeated = examples[(ids != "") & ids.duplicated(keep=False)].groupby(ids)
        distinct_counts = repeated[["melanoma", "diagnosis", "patient"]].nunique()
        for key, counts in distinct_counts[(distinct_counts.max(axis=1) > 1) | (column == "digest")].iterrows():
            rows = repeated.get_group(key)
            relation = "are identical files" if column == "digest" else f'show lesion "{rows["lesion"].iloc[0]}"'
            summary = f"{format_truncated_list(rows['image'])} {relation}"
            if counts["melanoma"] > 1:
                fix = "Correct the labels" + (", or give each lesion a distinct id" if column == "lesion" else "")
                yield Problem(
                    "error", f"{summary}, but only some are labeled melanoma. {fix}.", list_example_files(rows)
                )
            else:
                differing = " and ".join(counts.index[counts > 1])
                difference = f", but differ in {differing}" if differing else ""
                remedy = "Correct the rows that differ" if differing else "Keep one, so that it counts once"
                yield Problem(
                    "warning",
                    f"{summary}{difference}. They are assigned to one split. {remedy}.",
                    list_example_files(rows),
                )


def _find_near_duplicate_problems(examples: pd.DataFrame) -> Iterator[Problem]:
    """Yields only warnings: near-duplicates are inferred, and a user could not override a false match."""
    if not (has_copy := examples["copy_of"] != "").any():
        return
    copies = examples.assign(id_group=find_groups(examples.drop(columns="copy_of")))[has_copy]
    already_grouped, grouped_files = [], []
    for _, rows in copies.groupby("copy_of"):
        summary = f"{format_truncated_list(rows['image'], 10)} are near-duplicates"
        if rows["melanoma"].nunique() > 1:
            yield Problem(
                "warning",
                f"{summary}, but only some are labeled melanoma. Correct the labels.",
                list_example_files(rows),
            )
        elif rows["id_group"].nunique() > 1:
            yield Problem(
                "warning", f"{summary}. They count as one lesion. Give them one lesion id.", list_example_files(rows)
            )
        else:
            already_grouped.append(" and ".join(rows["image"]))
            grouped_files += list_example_files(rows)
    if already_grouped:
        yield Problem(
            "warning",
            f"Near-duplicates that already share a lesion or patient id: {format_truncated_list(already_grouped)}. "
            "No change is needed.",
            grouped_files,
        )


def _find_coverage_problems(examples: pd.DataFrame) -> Iterator[Problem]:
    if examples.empty:
        return
    groups = pd.Series(find_groups(examples), index=examples.index)
    for label in ("melanoma", "veil"):
        if examples[label].isna().all():
            continue
        for value, preposition in ((True, "with"), (False, "without")):
            count = groups[examples[label].eq(value).fillna(False)].nunique()
            if count < len(SPLITS):
                message = f"Separate lesions or patients {preposition} {label}: {count}. Too few to split for training."
                yield Problem(
                    "warning", f"{message} Collect at least {len(SPLITS)}, or use this data only to evaluate."
                )
    without_ids = examples[(examples[["lesion", "patient"]] == "").all(axis="columns")]
    if 0 < len(without_ids) < len(examples):
        yield Problem(
            "warning",
            f"Only {len(examples) - len(without_ids):,} of {len(examples):,} images have a lesion or patient id, so "
            f"images of one lesion could be in different splits. "
            f"Add ids for {format_truncated_list(without_ids['image'])}.",
            list_example_files(without_ids),
        )
    elif len(without_ids) and examples["melanoma"].notna().any():
        yield Problem(
            "warning",
            "No lesion or patient ids, so images of one lesion could be in different splits. "
            "Add a lesion_id column, or ISIC's Metadata or LesionGroupings file.",
        )
    unmasked = examples[examples["mask_path"] == ""]
    if 0 < len(unmasked) < len(examples):
        yield Problem(
            "warning",
            f"Other images have masks, but not {format_truncated_list(unmasked['image'])}. "
            "To train or score a segmenter on them too, add <image>_segmentation.png.",
            list_example_files(unmasked),
        )
