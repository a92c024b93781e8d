"""`mdjax study`: where a model's evidence lies on a labeled data set, by class."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mdjax.commands.held_out_examples import select_split
from mdjax.commands.inputs import (
    ImageInput,
    Images,
    Masks,
    ModelSource,
    create_mask_reader,
    log_command_start,
    open_model,
    resolve_image,
)
from mdjax.commands.labeled_images import Labels, create_labeled_examples
from mdjax.data.datasets import Paths, convert_to_paths, describe_paths
from mdjax.data.images import Mask, read_mask_for_image
from mdjax.errors import InputError
from mdjax.explain.zones import ZoneFractions, compute_zone_fractions
from mdjax.model.attribution import ImageExplainer
from mdjax.model.cases import Case, CaseOptions
from mdjax.model.evidence_maps import PAPER_WINDOW
from mdjax.model.pipeline import check_mask_shape
from mdjax.model.trained_model import Model
from mdjax.report.case_files import get_main_view, has_evidence
from mdjax.report.evidence_gallery import (
    compute_example_case,
    render_case_panel,
    render_window_sweep,
    select_labeled_lesions,
)
from mdjax.report.names import CLASS_NAMES
from mdjax.report.pages import Panel, write_page
from mdjax.runs.run_datasets import require_diagnoses
from mdjax.system.files import write_csv
from mdjax.system.outputs import check_output_directory, write_outputs

logger = logging.getLogger(__name__)

PAPER_WINDOWS = (5, 10, 15, 20)
GALLERY_IMAGE_COUNT = 2
MAX_SHOWN_OUTSIDE_COUNT = 24
OUTSIDE_FRACTION = 0.5
"""An image is listed if more than this fraction of its positive evidence lies on skin."""
STUDY_FILES = ("images.csv", "classes.csv", "report.html")


def study_evidence(
    model: ModelSource,
    data: Images,
    output: str | Path | None = None,
    *,
    labels: Labels | None = None,
    masks: Masks | None = None,
    columns: Mapping[str, str] | None = None,
    splits: Paths | None = None,
    part: str | None = None,
    per_class: int = 10,
    window: int = PAPER_WINDOW,
    sweep: Sequence[int] = PAPER_WINDOWS,
    target: str | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Maps `per_class` random lesions of each class, and measures where their positive evidence lies.

    An unreadable image is skipped, and another lesion replaces it. If all are unreadable, this raises `InputError`.

    Args:
        model: A model directory, a `Model`, or None for the starter model.
        data: One or several labeled data sets or, with `labels`, images as for `predict`.
        output: A directory for the table, its means by class, and a page with a gallery, the `sweep` of window sizes
            on one image, and the images whose evidence lies mostly on skin.
        labels: For each image, in order or by id: a diagnosis, "benign", or whether it is a melanoma.
        masks: With `labels`, the true masks, as for `predict`. By default, the zones follow the segmenter's.
        columns: The column names of a data set by role, as in {"label": "Befund"}.
        splits: Split files of the data sets, from which it takes the split `part`, by default validation.
        target: The class to explain. It defaults to each image's label, if the model has that class.

    Returns:
        A row for each mapped image: `image`, `class`, `target`, the fractions `inside`, `border` and `skin`,
        `skin_area`, `mostly_outside`, the map's checks, `path` and `error`. Then a row with the `error` for each
        skipped image.
    """
    if per_class < 1:
        raise InputError(f"per_class must be at least 1; got {per_class}.")
    if labels is not None and (columns or splits or part):
        raise InputError("columns, splits and part select from a data set, so they cannot be passed with labels.")
    if labels is None and masks is not None:
        raise InputError("masks needs labels. A data set has its masks among its files.")
    model, data_paths = open_model(model), _require_paths(data) if labels is None else []
    if output is not None:
        check_output_directory(Path(output), "study", STUDY_FILES, input_paths=[*data_paths, *convert_to_paths(splits)])
    if labels is None:
        examples = _read_dataset_examples(model, data_paths, columns, splits, part)
    else:
        examples = create_labeled_examples(data, labels, model.card.config).assign(error="")
    read_mask = create_mask_reader(masks, list(examples["input"]))
    readable = examples[examples["error"] == ""]
    if readable.empty:
        raise InputError(examples["error"].iloc[0])
    candidates = select_labeled_lesions(model, readable.sort_values("image").sample(frac=1, random_state=seed))
    log_command_start(f"Mapping {len(candidates.groupby('label').head(per_class)):,} images", model.card.config.notice)

    options, class_counts = CaseOptions(window=window, target=target, seed=seed), Counter[str]()
    rows: list[dict[str, Any]] = []
    errors = examples.loc[examples["error"] != "", ["image", "path", "error"]].to_dict("records")
    gallery, sweep_panels, outside_panels = dict[str, list[Panel]](), list[Panel](), list[tuple[float, Panel]]()
    for example in candidates.itertuples():
        if class_counts[example.label] == per_class:
            continue
        try:
            explainer, mask = _prepare_example(model, example, read_mask)
        except InputError as error:
            errors.append({"image": example.image, "path": example.path, "error": example.input.format_error(error)})
            continue
        if output is not None and not rows:  # The sweep runs first, so that an invalid window size fails early.
            sweep_panels = render_window_sweep(model, example, options, sweep, explainer)
        case = compute_example_case(model, example, options, explainer)
        class_counts[example.label] += 1
        rows.append(row := _measure_case(example, case, mask))
        if output is not None and class_counts[example.label] <= GALLERY_IMAGE_COUNT:
            gallery.setdefault(example.label, []).append(render_case_panel(example, case))
        if output is not None and row["mostly_outside"]:
            outside_panels.append((row["skin"], render_case_panel(example, case)))
            outside_panels = sorted(outside_panels, reverse=True)[:MAX_SHOWN_OUTSIDE_COUNT]
    if not rows:
        raise InputError(errors[0]["error"])

    table = pd.DataFrame(rows + [error | {"mostly_outside": False, "reliable": False} for error in errors])
    if output is not None:
        panels = {"gallery": gallery, "sweep_panels": sweep_panels}
        _write_study(Path(output), model, table, panels | {"outside_panels": [panel for _, panel in outside_panels]})
    return table


def _require_paths(data: Any) -> list[Path]:
    is_collection = isinstance(data, Iterable) and not isinstance(data, str | Mapping)
    elements = list(data) if is_collection else [data]
    if not all(isinstance(element, str | Path) for element in elements):
        raise InputError("data must be the paths of labeled data sets. With images in memory, pass labels too.")
    return convert_to_paths(elements)


def _read_dataset_examples(
    model: Model, paths: list[Path], columns: Mapping[str, str] | None, splits: Paths | None, part: str | None
) -> pd.DataFrame:
    config = model.card.config
    examples = select_split(
        paths, columns, splits, part, default="validation", config=config, keep_unreadable=True
    ).examples
    require_diagnoses(describe_paths(paths), examples)
    if config.segmenter is None and (examples := examples[examples["mask_path"] != ""]).empty:
        raise InputError(f"{describe_paths(paths)}: has no masks, and the model has no segmenter.")
    return examples.assign(input=list(map(resolve_image, examples["path"], examples["image"])))


def _prepare_example(
    model: Model, example: Any, read_mask: Callable[[ImageInput], Mask | None]
) -> tuple[ImageExplainer, Mask]:
    """Returns the explainer, and the mask that the zones follow: the true one, or else the segmenter's."""
    config, image = model.card.config, example.input.read()
    mask = read_mask_for_image(example.mask_path, example.path) if example.mask_path else read_mask(example.input)
    if mask is not None:
        check_mask_shape(mask, image)
    elif config.segmenter is None:
        raise InputError("has no mask, and the model has no segmenter. Pass masks.")
    lesion = model.preprocessor.lesion(image, mask if config.segmenter is None and config.needs_mask else None)
    return ImageExplainer(model, image, lesion), lesion.mask if mask is None else mask


def _write_study(output: Path, model: Model, table: pd.DataFrame, panels: Mapping[str, Any]) -> None:
    by_class = _summarize_classes(table[table["error"] == ""])
    with write_outputs(output, "study") as directory:
        write_csv(directory / "images.csv", table)
        write_csv(directory / "classes.csv", by_class)
        write_page(
            directory / "report.html",
            "study.html",
            model.card,
            classes=by_class.astype(object).where(by_class.notna(), None).to_dict("records"),
            outside=table[table["mostly_outside"]].sort_values("skin", ascending=False).to_dict("records"),
            skipped_images=table.loc[table["error"] != "", "image"].tolist(),
            class_names=CLASS_NAMES,
            **panels,
        )


def _measure_case(example: Any, case: Case, mask: Mask) -> dict[str, Any]:
    """Returns a row of `images.csv`, with zones that follow `mask`."""
    explainer, target, (maps, *_) = case
    view = get_main_view(maps)
    mask, agreement = explainer.project(mask, view), maps.agreements[view][target]
    is_measured = has_evidence(maps, view, target) and mask.any()
    fractions = (
        compute_zone_fractions(maps.by_view[view][target], mask) if is_measured else ZoneFractions(*[np.nan] * 3)
    )
    return {
        "image": example.image,
        "class": example.label,
        "target": target,
        **fractions._asdict(),
        "skin_area": compute_zone_fractions(np.ones(mask.shape), mask).skin,
        "mostly_outside": fractions.skin > OUTSIDE_FRACTION,
        **{f"{name}_agreement": value for name, value in agreement._asdict().items()},
        "reliable": agreement.is_reliable,
        "path": example.path,
        "error": "",
    }


def _summarize_classes(table: pd.DataFrame) -> pd.DataFrame:
    groups = table.groupby("class", sort=False)
    counts = groups.agg(images=("image", "size"), measured=("skin", "count"), mostly_outside=("mostly_outside", "sum"))
    return counts.join(groups[[*ZoneFractions._fields, "skin_area"]].mean()).reset_index()
