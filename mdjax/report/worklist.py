"""The worklist page: predictions in a clinician's words, with the riskiest first."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from mdjax.data.images import ImageLike
from mdjax.errors import InputError
from mdjax.model.decisions import OTHER_CANCER_FLAG
from mdjax.model.metadata import ModelMetadata
from mdjax.report.names import CLASS_NAMES, VIEW_NAMES
from mdjax.report.pages import format_probability, write_page
from mdjax.report.rendering import OUTLINE_GRID_SIZE, render_thumbnail
from mdjax.system.console import track_progress
from mdjax.system.devices import map_in_threads

WORKLIST = "worklist.html"
ROWS_PER_PAGE = 200
"""The first page is plain HTML with large thumbnails. The other rows are compressed until they are shown."""
MAX_THUMBNAIL_COUNT = 2000
"""Later rows link to their file. This bounds the page's size, and is also the number of rows that print at once."""
LARGE_THUMBNAIL_SIZE, SMALL_THUMBNAIL_SIZE = 600, 160
MIN_ALTERNATIVE_PROBABILITY = 0.1
DECISION_ORDER = ("refer", "cannot_assess", "melanoma_unlikely")
FLAG_NOTES = {
    "vignette": "The photo has a dark border.",
    "several_lesions": "The photo may show several lesions.",
    "full_mask": "No skin shows around the lesion.",
}
"""The flags that are never the reason for a decision."""


class Photo(NamedTuple):
    """What the page needs of an image besides its row."""

    open: Callable[[], ImageLike]
    """Called only for rows that get a thumbnail, so that no image stays in memory until the order is known."""
    outline: str
    """From `trace_outline`, or ""."""
    case_command: str


def write_worklist(
    path: Path, metadata: ModelMetadata, table: pd.DataFrame, photos: Sequence[Photo], *, model_name: str
) -> None:
    """Writes the page for `table`, as from `predict`, and the photo of each of its rows."""
    rows = [
        _create_row(record, photo, metadata) for record, photo in zip(table.to_dict("records"), photos, strict=True)
    ]
    rows.sort(key=_get_sort_key)
    count = min(len(rows), MAX_THUMBNAIL_COUNT)
    thumbnails = map_in_threads(lambda index: _render_row_thumbnail(rows[index]["photo"], index), range(count))
    for index, thumbnail in enumerate(track_progress(thumbnails, "Drawing the worklist", count)):
        rows[index]["thumbnail"] = thumbnail
    directories = {row["path"].parent for row in rows if row["path"]}
    counts = Counter(group for row in rows for group in row["groups"])
    write_page(
        path,
        WORKLIST,
        metadata,
        rows=rows,
        counts=counts,
        decisions=[decision for decision in DECISION_ORDER if counts[decision]],
        directory=_find_common_directory(directories),
        model_name=model_name,
        rows_per_page=ROWS_PER_PAGE,
        max_thumbnail_count=MAX_THUMBNAIL_COUNT,
        outline_grid_size=OUTLINE_GRID_SIZE,
    )


def _create_row(record: dict[Any, Any], photo: Photo, metadata: ModelMetadata) -> dict[str, Any]:
    """A rejected image's scores are unreliable, so they are only in `unreliable_score`, and decide no order."""
    flags, is_assessed = record["flags"].split(), record["decision"] != "cannot_assess"
    probability = record["melanoma_probability"] if is_assessed else None
    has_score = pd.notna(record["melanoma_probability"])
    groups = [record["decision"], *([OTHER_CANCER_FLAG] if is_assessed and OTHER_CANCER_FLAG in flags else [])]
    classifiers = metadata.config.classifiers if is_assessed else ()
    return {
        "id": record["image"],
        "path": Path(record["path"]).absolute() if record["path"] else None,
        "photo": photo,
        "thumbnail": None,
        "decision": record["decision"],
        "groups": groups,
        "reason": _describe_decision(record, metadata),
        "notes": [FLAG_NOTES[flag] for flag in flags if flag in FLAG_NOTES],
        "has_error": bool(record["error"]),
        "probability": probability,
        "other_cancer_probability": record.get("other_cancer_probability") if is_assessed else None,
        "unreliable_score": record["melanoma_probability"] if has_score and not is_assessed else None,
        "diagnoses": _list_diagnoses(record, metadata) if is_assessed and "diagnosis" in record else [],
        "percentiles": {
            VIEW_NAMES.get(settings.name, settings.name.replace("_", " ")): record[f"{settings.name}_percentile"]
            for settings in classifiers
        },
    }


def _list_diagnoses(record: dict[Any, Any], metadata: ModelMetadata) -> list[str]:
    """Returns the likeliest class in words, and the next if it is a real alternative."""
    first, second = sorted(metadata.classes, key=lambda name: -record[f"class_{name}"])[:2]
    names = [first, second] if record[f"class_{second}"] >= MIN_ALTERNATIVE_PROBABILITY else [first]
    return [CLASS_NAMES.get(name, name.replace("_", " ")) for name in names]


def _describe_decision(record: dict[Any, Any], metadata: ModelMetadata) -> str:
    if error := record["error"]:
        name = record["path"] or f"image {record['image']}"
        cause = error.removeprefix(f"{name}: ")
        return f"It {cause}" if cause != error and cause[0].islower() else cause
    if record["decision"] == "cannot_assess":
        return f"{record['reason']} Take it again, or have the lesion seen."
    threshold = format_probability(metadata.threshold)
    if record["decision"] == "melanoma_unlikely":
        relation = "just below" if format_probability(record["melanoma_probability"]) == threshold else "below"
        return f"The probability of melanoma is {relation} the threshold of {threshold}."
    clauses = []
    is_other_cancer = OTHER_CANCER_FLAG in record["flags"].split()
    if record["melanoma_probability"] >= metadata.threshold:
        clauses.append(("melanoma", record["melanoma_probability"], threshold))
    if is_other_cancer and metadata.other_cancers:
        other_threshold = format_probability(metadata.other_cancers.threshold)
        clauses.append(("another skin cancer", record["other_cancer_probability"], other_threshold))
    texts = (
        f"{name}, {format_probability(probability)}, reaches the threshold of {limit}"
        for name, probability, limit in sorted(clauses, key=lambda clause: -clause[1])
    )
    return f"The probability of {', and that of '.join(texts)}."


def _get_sort_key(row: dict[str, Any]) -> tuple[int, float]:
    """A likely carcinoma must not rank below the nevi that barely reach the melanoma threshold."""
    other_cancer_probability = row["other_cancer_probability"] if OTHER_CANCER_FLAG in row["groups"] else 0
    return DECISION_ORDER.index(row["decision"]), -max(row["probability"] or 0, other_cancer_probability)


def _render_row_thumbnail(photo: Photo, index: int) -> bytes | None:
    try:
        return render_thumbnail(photo.open(), LARGE_THUMBNAIL_SIZE if index < ROWS_PER_PAGE else SMALL_THUMBNAIL_SIZE)
    except InputError:
        return None  # The row gives the error, unless the file was removed since it was scored.


def _find_common_directory(directories: set[Path]) -> str:
    """Returns "" for no directories, or for directories on several drives."""
    return os.path.commonpath(directories) if len({directory.anchor for directory in directories}) == 1 else ""
