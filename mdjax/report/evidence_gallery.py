"""The evidence paper's Figures 3 and 4: maps of images of each class, and of one image at several window sizes."""

import logging
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mdjax.data.examples import get_class_names
from mdjax.data.images import read_image
from mdjax.data.label_sets import get_allowed_classes
from mdjax.model.attribution import ImageExplainer
from mdjax.model.cases import Case, CaseOptions, compute_case
from mdjax.model.scoring import iterate_example_lesions
from mdjax.model.trained_model import Model
from mdjax.report.case_files import describe_agreement, get_main_view, plot_case
from mdjax.report.names import CLASS_NAMES
from mdjax.report.pages import Panel

logger = logging.getLogger(__name__)


def select_labeled_lesions(model: Model, examples: pd.DataFrame) -> pd.DataFrame:
    """Returns one example per lesion, melanomas first, with a `label` column for captions."""
    config, labels = model.card.config, get_class_names(examples.assign(diagnosis=""))
    if config.has_label_set:
        allowed_classes = get_allowed_classes(examples, config)
        exact_labels = np.array(config.classes)[allowed_classes.argmax(axis=1)]
        labels = examples["label"].mask(allowed_classes.sum(axis=1) == 1, exact_labels)
    samples = examples.assign(label=labels).drop_duplicates("group")
    return samples.sort_values(["melanoma", "label"], ascending=[False, True], kind="stable")


def create_example_explainer(model: Model, row: Any) -> ImageExplainer:
    ((lesion, _),) = iterate_example_lesions(model.preprocessor, [row.path], [row.mask_path])
    return ImageExplainer(model, read_image(row.path), lesion)


def compute_example_case(model: Model, row: Any, options: CaseOptions, explainer: ImageExplainer | None = None) -> Case:
    """Maps the evidence for the example's label if the model has that class, and else for the default class.

    Without an `explainer` of the example's image, it reads the example's files.
    """
    logger.info(f"Computing the evidence map of {row.image}, window {options.window}.")
    options = options._replace(
        target=options.target or (row.label if row.label in model.card.classes else None),
        stride=options.stride and min(options.stride, options.window),
    )
    return compute_case(explainer or create_example_explainer(model, row), options, time.perf_counter())


def render_case_panel(row: Any, case: Case) -> Panel:
    maps = case.methods[0]
    sweep = "Window {window}, stride {stride}.".format(**maps.settings)
    agreement = describe_agreement(maps.agreements[get_main_view(maps)][case.target])
    target = CLASS_NAMES.get(case.target, case.target)
    return Panel(f"{row.image} ({row.label}): evidence for {target}. {sweep} {agreement}", plot_case(case))


def render_window_sweep(
    model: Model, row: Any, options: CaseOptions, windows: Sequence[int], explainer: ImageExplainer | None = None
) -> list[Panel]:
    cases = (compute_example_case(model, row, options._replace(window=size), explainer) for size in windows)
    return [render_case_panel(row, case) for case in cases]
