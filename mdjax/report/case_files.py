"""Writes the outputs of `explain`: the arrays, a figure, the settings and the case page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mdjax.data.images import read_image
from mdjax.explain.checked_evidence import NEGLIGIBLE_BITS, Agreement
from mdjax.explain.zones import compute_positive_fraction
from mdjax.model.attribution import JOINT, PHOTO, ImageExplainer
from mdjax.model.cases import AttributionMaps, Case, get_target_maps
from mdjax.model.metadata import ModelMetadata
from mdjax.model.neighbors import NeighborSearch
from mdjax.model.trained_model import Prediction
from mdjax.report.figures import plot_evidence
from mdjax.report.names import CLASS_NAMES, VIEW_NAMES
from mdjax.report.pages import write_page
from mdjax.report.rendering import MAP_OPACITY, compute_evidence_colors, encode_image, render_contour, render_image
from mdjax.system.files import write_json
from mdjax.transforms.cuts import FULL_IMAGE_BOX

NEIGHBOR_IMAGE_SIZE = 480
UNRELIABLE_NOTE = "This map failed its check, so it is not drawn."
ONE_SAMPLE_NOTE = "With one sample, its noise is unknown."


class _Layer(NamedTuple):
    view: str
    target: str
    method: str
    image: bytes
    css_position: str
    """The CSS that positions the map over the image."""
    caption: str
    scale_labels: tuple[str, str]
    """At the blue and the red end of the color scale. The first is empty if the map has no negative part."""


def list_case_files(card: ModelMetadata) -> list[str]:
    """Returns the name of every file that `write_case` may write for this model."""
    arrays = [f"evidence_{name}.npy" for name in (*card.config.view_sizes, JOINT, PHOTO, "classes")]
    return ["evidence.npy", "evidence.png", "evidence.json", "report.html", *arrays]


def write_case(
    directory: Path, metadata: dict[str, Any], case: Case, prediction: Prediction, search: NeighborSearch | None
) -> None:
    """Writes `metadata`, from `describe_case`, the arrays and the figure of the first method, and a page with all."""
    classes = next(iter(case.methods[0].by_view.values()))
    np.save(directory / "evidence.npy", classes[case.target])
    if len(classes) > 2:
        np.save(directory / "evidence_classes.npy", np.stack(list(classes.values()), axis=-1))
    for view, values in get_target_maps(case).items():
        np.save(directory / f"evidence_{view}.npy", values)
    (directory / "evidence.png").write_bytes(plot_case(case))
    write_json(directory / "evidence.json", metadata)
    _write_case_page(directory / "report.html", metadata["image"], case, prediction, search)


def describe_case(name: str, case: Case, prediction: Prediction, search: NeighborSearch | None) -> dict[str, Any]:
    """Returns what `evidence.json` holds."""
    explainer, target, (maps, *_) = case
    fractions = {view: _get_fraction_outside(explainer, maps, view, target) for view in maps.by_view}
    metadata: dict[str, Any] = {
        "image": name,
        "decision": prediction.decision,
        "reason": prediction.reason,
        "melanoma_probability": prediction.melanoma_probability,
        "target": target,
        "classes": explainer.classes,
        "classifier": explainer.classifier,
        "views": [view for view in maps.by_view if view != PHOTO],
        **maps.settings,
        "unit": maps.unit,
        "share_outside_lesion": {view: fraction for view, fraction in fractions.items() if fraction is not None},
        "agreement": {view: serialize_agreement(by_class[target]) for view, by_class in maps.agreements.items()},
        "view_settings": {view: settings._asdict() for view, settings in maps.view_settings.items()},
    }
    if search is not None:
        metadata["neighbors"] = [neighbor._asdict() for neighbor in search.neighbors]
        metadata["reference"] = {
            "name": search.reference_name,
            "lesion_counts": search.lesion_counts,
            "excluded_images": search.excluded_images,
        }
    return metadata


def get_main_view(maps: AttributionMaps) -> str:
    """Returns `PHOTO` if it was mapped, and else the first view."""
    return PHOTO if PHOTO in maps.by_view else next(iter(maps.by_view))


def plot_case(case: Case) -> bytes:
    """Plots the main map of the first method."""
    explainer, target, (maps, *_) = case
    view = get_main_view(maps)
    mask = explainer.project(explainer.lesion.mask, view) if explainer.lesion.has_mask else None
    unit = maps.unit if _is_reliable(maps, view, target) else UNRELIABLE_NOTE
    return plot_evidence(
        explainer.get_background_image(view),
        _get_drawn_values(maps, view, target),
        unit=unit,
        mask=mask,
        min_limit=_get_min_limit(maps),
        is_signed=maps.is_signed,
    )


def serialize_agreement(agreement: Agreement) -> dict[str, Any]:
    """Adds `reliable`, which is None if no check failed but one sample left the noise unmeasured."""
    is_unchecked = agreement.is_reliable and agreement.split_half is None
    return agreement._asdict() | {"reliable": None if is_unchecked else agreement.is_reliable}


def has_evidence(maps: AttributionMaps, view: str, target: str) -> bool:
    """Returns whether the map passed its check, and has positive values above rounding error."""
    return bool(np.any(_get_drawn_values(maps, view, target) > _get_min_limit(maps)))


def describe_agreement(agreement: Agreement) -> str:
    exact = (
        "Every window was computed exactly."
        if agreement.exact is None
        else f"Agreement with exact recomputation: {agreement.exact:.2f}."
    )
    if agreement.split_half is None:
        return f"{exact} {ONE_SAMPLE_NOTE}"
    return f"{exact} Agreement between two halves of the samples: {agreement.split_half:.2f}."


def _write_case_page(path: Path, name: str, case: Case, prediction: Prediction, search: NeighborSearch | None) -> None:
    explainer, lesion = case.explainer, case.explainer.lesion
    layers = [layer for maps in case.methods for layer in _generate_layers(explainer, case.target, maps)]
    mapped_views = dict.fromkeys(layer.view for layer in layers if layer.view != PHOTO)
    percentiles: dict[str, list[float]] = {}
    for classifier in explainer.model.card.config.classifiers:
        percentiles.setdefault(classifier.view, []).append(prediction.indications[classifier.name])
    write_page(
        path,
        "case.html",
        explainer.model.card,
        name=name,
        prediction=prediction,
        image=render_image(explainer.image),
        contour=render_contour(lesion.mask, explainer.image.shape) if lesion.has_mask else None,
        aspect=round(float(lesion.frame.aspect), 4),
        views={view: render_image(image) for view, image in lesion.views.items()},
        percentiles=percentiles,
        inputs={
            view: render_image(
                explainer.create_target(view).image, explainer.project(lesion.mask, view) if lesion.has_mask else None
            )
            for view in mapped_views
        },
        layers=layers,
        search=search,
        neighbor_images=[
            render_image(read_image(neighbor.path), max_size=NEIGHBOR_IMAGE_SIZE)
            for neighbor in (search.neighbors if search else ())
        ],
        opacity=MAP_OPACITY,
        class_names=CLASS_NAMES,
        view_names=VIEW_NAMES,
    )


def _generate_layers(explainer: ImageExplainer, target: str, maps: AttributionMaps) -> Iterator[_Layer]:
    """Yields a layer for each view and class. With two classes, the second map is omitted: it negates the first."""
    others = [name for name in explainer.classes if name != target and len(explainer.classes) > 2]
    for view in dict.fromkeys([get_main_view(maps), *maps.by_view]):
        for name in filter(maps.by_view[view].__contains__, [target, *others]):
            colors, limit = compute_evidence_colors(_get_drawn_values(maps, view, name), min_limit=_get_min_limit(maps))
            labels = f"−{limit:.2g} {maps.unit}" if maps.is_signed else "", f"+{limit:.2g} {maps.unit}"  # noqa: RUF001
            yield _Layer(
                view,
                name,
                maps.title,
                encode_image(colors),
                _get_css_position(explainer, view),
                _describe_layer(explainer, maps, view, name),
                labels if _is_reliable(maps, view, name) else ("", ""),
            )


def _describe_layer(explainer: ImageExplainer, maps: AttributionMaps, view: str, target: str) -> str:
    class_name = CLASS_NAMES.get(target, target)
    if not _is_reliable(maps, view, target):
        sentences = [UNRELIABLE_NOTE, "Try more --samples" + ("." if maps.settings["exact"] else ", or --exact.")]
    elif maps.is_signed:
        sentences = [f"Red is evidence for {class_name}, and blue against."]
    else:
        sentences = [f"Red marks what {maps.title} ranks highest for {class_name}. It shows no evidence against."]
    if (fraction := _get_fraction_outside(explainer, maps, view, target)) is not None:
        sentences.append(f"Of the red, {fraction:.0%} lies outside the lesion.")
    if view == PHOTO:
        sentences.append("It is the sum of the views' maps.")
    if view in maps.agreements:
        sentences.append(describe_agreement(maps.agreements[view][target]))
    if settings := maps.view_settings.get(view):
        sentences.append(f"Window {settings.window}, stride {settings.stride}, samples {settings.samples}.")
    if view == PHOTO and (
        custom_views := [name for name in maps.by_view if name in explainer.pipeline.extensions.views]
    ):
        sentences.append(f"It omits {', '.join(custom_views)}, whose position in the photo is unknown.")
    if explainer.classifier:
        sentences.append(f"It explains the {explainer.classifier} classifier alone.")
    return " ".join(sentences)


def _is_reliable(maps: AttributionMaps, view: str, target: str) -> bool:
    return view not in maps.agreements or maps.agreements[view][target].is_reliable


def _get_min_limit(maps: AttributionMaps) -> float:
    """Keeps a map of rounding errors, which passes its check, from filling the color scale."""
    return 20 * NEGLIGIBLE_BITS if maps.agreements else 0.0


def _get_drawn_values(maps: AttributionMaps, view: str, target: str) -> np.ndarray:
    values = maps.by_view[view][target]
    if not _is_reliable(maps, view, target):
        return np.full_like(values, np.nan)
    return values if maps.is_signed else np.maximum(values, 0)


def _get_css_position(explainer: ImageExplainer, view: str) -> str:
    """Returns the CSS box of `view` in the image. A custom view has no known position, so its map is hidden."""
    if view in explainer.pipeline.extensions.views:
        return "display: none"
    (top, left), (height, width) = np.asarray(explainer.lesion.boxes.get(view, FULL_IMAGE_BOX))
    return f"top: {top:.2%}; left: {left:.2%}; height: {height:.2%}; width: {width:.2%}"


def _get_fraction_outside(explainer: ImageExplainer, maps: AttributionMaps, view: str, target: str) -> float | None:
    if not (explainer.lesion.has_mask and has_evidence(maps, view, target)):
        return None
    return compute_positive_fraction(maps.by_view[view][target], ~explainer.project(explainer.lesion.mask, view))
