"""The contact sheet: a page for verifying before training that images, masks and labels match."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from mdjax.config_files import get_packaged_config_path, read_config
from mdjax.data.images import read_image, read_mask_with_shape
from mdjax.data.layouts import find_root
from mdjax.data.problems import PROBLEMS_FILE, Problem, remove_directory
from mdjax.errors import InputError
from mdjax.model.pipeline import Pipeline
from mdjax.model.preprocessing import Preprocessor
from mdjax.report.pages import Panel, write_page
from mdjax.report.rendering import render_image

TEMPLATE_NAME = "check.html"
MAX_EXAMPLES = 16
MAX_WARNING_EXAMPLES = 8
MAX_LISTED_FILES = 40
"""For each problem. The CSV has all of them."""
_IMAGE_SIZE = 256


class Strip(NamedTuple):
    title: str
    panels: list[Panel]
    warning: str = ""


def write_contact_sheet(
    path: Path, name: str, examples: pd.DataFrame, problems: list[Problem], counts: pd.DataFrame
) -> None:
    """Writes the page. `examples` is the table from `check_data`, with a `class` column added."""
    shuffled = examples.sample(frac=1, random_state=0)
    has_mask_warning = shuffled["mask_warning"] != ""
    # Round-robin over the classes, so that rare classes are shown too.
    ranks = shuffled[~has_mask_warning].groupby("class").cumcount().sort_values(kind="stable")
    samples = shuffled.loc[ranks.index[:MAX_EXAMPLES]].sort_values(["class", "image"])
    sections = {
        "Doubtful masks": _render_examples(shuffled[has_mask_warning].head(MAX_WARNING_EXAMPLES)),
        "Near-duplicates": _render_near_duplicates(examples),
        "Examples of each class": _render_examples(samples),
    }
    strips_by_title = {title: list(strips) for title, strips in sections.items()}
    # Every message would otherwise repeat the directory, which the title names.
    root = find_root(Path(name).absolute())
    write_page(
        path,
        TEMPLATE_NAME,
        None,
        name=name,
        problems=[remove_directory(problem, root) for problem in problems],
        problems_file=PROBLEMS_FILE,
        max_listed_files=MAX_LISTED_FILES,
        counts=counts,
        sections=strips_by_title,
    )


def _render_examples(examples: pd.DataFrame) -> Iterator[Strip]:
    preprocessor = Preprocessor(Pipeline(read_config(get_packaged_config_path("paper"))), {})
    for row in examples.to_dict("records"):
        with suppress(InputError):  # `problems` already reports this file.
            image = read_image(row["path"])
            mask = read_mask_with_shape(row["mask_path"], image.shape[:2]) if row["mask_path"] else None
            lesion = preprocessor.lesion(image, np.ones(image.shape[:2], bool) if mask is None else mask)
            flags = lesion.flags._asdict()
            panels = [
                Panel("photo, no mask" if mask is None else "mask", render_image(image, mask, max_size=_IMAGE_SIZE))
            ]
            if mask is None:
                flags = {"vignette": flags["vignette"]}
            else:
                panels += [Panel(name.replace("_", " "), render_image(view)) for name, view in lesion.views.items()]
            notes = [name.replace("_", " ") for name, is_set in flags.items() if is_set]
            warning = f"The mask {row['mask_warning']}." if row["mask_warning"] else ""
            yield Strip(", ".join([f"{row['image']}: {row['class']}", *notes]), panels, warning)


def _render_near_duplicates(examples: pd.DataFrame) -> Iterator[Strip]:
    """Yields the near-duplicate groups, starting with those that span the most lesion ids."""
    duplicates = examples[examples["copy_of"] != ""]
    ids = duplicates["lesion"].mask(duplicates["lesion"] == "", duplicates["image"])
    for original_id in ids.groupby(duplicates["copy_of"]).nunique().nlargest(MAX_WARNING_EXAMPLES).index:
        rows = duplicates[duplicates["copy_of"] == original_id].head(6).to_dict("records")
        panels = [
            Panel(f"{row['image']}: {row['class']}", render_image(read_image(row["path"]), max_size=_IMAGE_SIZE))
            for row in rows
        ]
        yield Strip(f"Like {original_id}", panels)
