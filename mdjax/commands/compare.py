"""`mdjax compare`: the change between two images of one lesion."""

import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from mdjax.commands.inputs import ImageInput, ImageSource, ModelSource, log_command_start, open_model, resolve_image
from mdjax.data.images import ImageArray, Mask, resample_image, resample_mask
from mdjax.errors import InputError
from mdjax.evaluation.alignment import MIN_MATCH_SCORE, Alignment, align_images
from mdjax.evaluation.change import compute_area, compute_relative_colors, is_lesion_truncated
from mdjax.evaluation.metrics import compute_iou
from mdjax.model.trained_model import Model, Prediction
from mdjax.model.vignette import detect_vignette
from mdjax.report.pages import Panel, write_page
from mdjax.report.rendering import compute_evidence_colors, draw_contour, encode_image, render_image
from mdjax.system.files import write_json
from mdjax.system.outputs import check_output_directory, write_outputs
from mdjax.views.zoom import get_standard_shape

TEMPLATE = "compare.html"
LATER_COLOR = (255, 60, 220)
MIN_COLOR_SCALE = 20.0
"""In CIELAB units. A smaller full scale of the difference map would make noise look like change."""


class _Visit(NamedTuple):
    name: str
    image: ImageArray
    mask: Mask
    colors: np.ndarray | None
    prediction: Prediction


def compare(
    before: ImageSource,
    after: ImageSource,
    model: ModelSource = None,
    output: str | Path | None = None,
    *,
    widths: tuple[float, float] | None = None,
) -> dict[str, Any]:
    """Aligns two images of one lesion, and measures the change in shape, size, color and score.

    Args:
        before: The earlier image: a file, or an RGB uint8 array [height, width, 3].
        after: The later image, of any size.
        model: A model directory, a `Model`, or None for the starter model.
        output: A directory for `change.json` and `report.html`.
        widths: The images' widths in mm. Without them, growth is indistinguishable from a closer camera.

    Returns:
        The fields of `change.json`: the measurements, None where one cannot be made, and their `findings` as text.
    """
    if widths is not None and not all(0 < width < math.inf for width in widths):
        raise InputError(f"widths must be positive and finite, in mm; got {widths}.")
    if output is not None:
        check_output_directory(Path(output), "compare", ["change.json", "report.html"])
    inputs = resolve_image(before, default_id="before"), resolve_image(after, default_id="after")
    pixels, model = [image.read() for image in inputs], open_model(model)
    log_command_start("Comparing", model.card.config.notice)
    first, second = map(partial(_assess_visit, model), inputs, pixels)
    zoom = widths and (second.mask.shape[1] / widths[1]) / (first.mask.shape[1] / widths[0])
    alignment = align_images(first.image, first.mask, second.image, second.mask, zoom)
    change = _measure_change(first, second, alignment, widths)
    change["findings"] = _describe_change(change, first, second, has_scale=widths is not None)
    if output is not None:
        with write_outputs(Path(output), "compare") as temporary_directory:
            write_json(temporary_directory / "change.json", change)
            rendered_images = (
                _render_alignment(first, second, alignment) if change["aligned"] else {"aligned_images": None}
            )
            visits = [(visit, render_image(visit.image, visit.mask)) for visit in (first, second)]
            write_page(
                temporary_directory / "report.html",
                TEMPLATE,
                model.card,
                change=change,
                visits=visits,
                **rendered_images,
            )
    return change


def _assess_visit(model: Model, source: ImageInput, image: ImageArray) -> _Visit:
    lesion, shape = model.prepare(image), get_standard_shape(image.shape[:2])
    if not lesion.has_mask:
        raise InputError("The model has no segmenter, and a comparison needs masks. Pass another --model.")
    image, mask = resample_image(image, shape), resample_mask(lesion.mask, shape) >= 0.5
    if not mask.any():
        raise InputError(f"{source}: no lesion was found, so there is nothing to compare.")
    return _Visit(source.id, image, mask, compute_relative_colors(image, mask), model.predict_lesions([lesion])[0])


def _measure_change(
    first: _Visit, second: _Visit, alignment: Alignment, widths: tuple[float, float] | None
) -> dict[str, Any]:
    """Returns the fields of `change.json`. A value that cannot be measured is None."""
    visits, is_aligned = (first, second), alignment.match >= MIN_MATCH_SCORE
    change: dict[str, Any] = {
        "images": [visit.name for visit in visits],
        "decisions": [visit.prediction.decision for visit in visits],
        "melanoma_probabilities": [visit.prediction.melanoma_probability for visit in visits],
        "match": alignment.match,
        "aligned": is_aligned,
        **dict.fromkeys(["turn_degrees", "outline_overlap", "color_difference", "darkening", "areas_mm2"]),
    }
    if is_aligned:
        later = alignment.pull_back(second.mask, first.mask.shape)
        change["turn_degrees"] = float(np.angle(alignment.factor, deg=True))
        change["outline_overlap"] = float(compute_iou(first.mask & ~np.isnan(later), later >= 0.5))
    if first.colors is not None and second.colors is not None:
        difference = second.colors[second.mask].mean(axis=0) - first.colors[first.mask].mean(axis=0)
        change |= {"color_difference": float(np.linalg.norm(difference)), "darkening": float(-difference[0])}
    if widths and not any(
        is_lesion_truncated(visit.mask, np.asarray(detect_vignette(visit.image))) for visit in visits
    ):
        change["areas_mm2"] = [compute_area(visit.mask, width) for visit, width in zip(visits, widths, strict=True)]
    return change


def _describe_change(change: dict[str, Any], first: _Visit, second: _Visit, *, has_scale: bool) -> list[str]:
    findings = []
    for visit in (first, second):
        if reason := visit.prediction.reason:
            outcome = "cannot be assessed" if visit.prediction.decision == "cannot_assess" else "is referred"
            findings.append(f"{visit.name} {outcome}. {reason}")
    if change["aligned"]:
        findings.append(f"Shape: once aligned, the outlines share {change['outline_overlap']:.0%} of their area.")
    else:
        findings.append(
            f"The alignment is poor (match {change['match']:.2f}, where {MIN_MATCH_SCORE} is needed), so shapes "
            "are not compared. These may be different lesions, or the lesion or the image has changed greatly."
        )
    if areas := change["areas_mm2"]:
        findings.append(f"Size: from {areas[0]:.1f} to {areas[1]:.1f} mm², a change of {areas[1] / areas[0] - 1:+.0%}.")
    elif has_scale:
        findings.append("Size: not measured, as the lesion extends beyond an image.")
    else:
        findings.append("Size: not measured, as the scale is unknown. Growth cannot be told from a closer camera.")
    if change["color_difference"] is None:
        findings.append("Color: not measured, as too little skin shows to correct for the light.")
    else:
        tone = "darker" if change["darkening"] > 2 else "lighter" if change["darkening"] < -2 else "about as dark"
        findings.append(
            f"Color: against its skin, it differs by {change['color_difference']:.1f} CIELAB units, and is {tone}."
        )
    predictions = (visit.prediction for visit in (first, second))
    scores = (
        f"{prediction.melanoma_probability:.1%} ({prediction.decision.replace('_', ' ')})" for prediction in predictions
    )
    return [*findings, "Score: from {} to {}. Other skin cancers are not ruled out.".format(*scores)]


def _render_alignment(first: _Visit, second: _Visit, alignment: Alignment) -> dict[str, Any]:
    shape = first.mask.shape
    aligned_image = np.stack(
        [alignment.pull_back(channel, shape) for channel in np.moveaxis(second.image, -1, 0)], axis=-1
    )
    contours = draw_contour(
        draw_contour(first.image, first.mask), alignment.pull_back(second.mask, shape) >= 0.5, LATER_COLOR
    )
    panels = [Panel("The contour before, in green, and after, in pink", encode_image(contours))]
    if first.colors is not None and second.colors is not None:
        earlier, later = (ndimage.gaussian_filter(colors[..., 0], 2) for colors in (first.colors, second.colors))
        colors, limit = compute_evidence_colors(earlier - alignment.pull_back(later, shape), min_limit=MIN_COLOR_SCALE)
        overlay = first.image + colors[..., 3:] / 255 * (colors[..., :3] - first.image.astype(float))
        caption = f"Red is darker and blue lighter, fully so at {limit:.0f} CIELAB units. Gray is in one image only"
        panels.append(Panel(caption, encode_image(overlay.astype(np.uint8))))
    return {
        "aligned_images": (encode_image(first.image), encode_image(np.nan_to_num(aligned_image).astype(np.uint8))),
        "panels": panels,
    }
