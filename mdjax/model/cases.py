"""The maps of one image, by each method that the user selects, with their descriptions."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mdjax.data.images import Mask
from mdjax.errors import InputError
from mdjax.explain.checked_evidence import Agreement
from mdjax.model.attribution import JOINT, ImageExplainer
from mdjax.model.attribution_methods import METHODS
from mdjax.model.evidence_budget import FEW_SAMPLES, choose_sweep_config, measure_exact_cost, measure_packed_cost
from mdjax.model.evidence_maps import (
    MAX_REFINEMENTS,
    PAPER_SAMPLES,
    PAPER_WINDOW,
    SweepSettings,
    check_sweep_settings,
    compute_evidence_maps,
    create_sweep_settings,
)
from mdjax.system.devices import is_on_accelerator

logger = logging.getLogger(__name__)


class CaseOptions(NamedTuple):
    """The options of `mdjax explain`, which docs/evidence.md describes."""

    window: int = PAPER_WINDOW
    stride: int | None = None
    samples: int | None = None
    exact: bool = False
    views: Sequence[str] | None = None
    region: str | Mask | None = None
    target: str | None = None
    classifier: str | None = None
    method: str | Sequence[str] | None = None
    seconds: float | None = None
    seed: int = 0


class AttributionMaps(NamedTuple):
    """The maps of one method."""

    title: str
    by_view: dict[str, dict[str, np.ndarray]]
    """By view name, then by class name. The views may be followed by `PHOTO`."""
    unit: str
    settings: dict[str, Any]
    agreements: Mapping[str, Mapping[str, Agreement]] = {}
    """As `by_view`, for a method that checks itself."""
    view_settings: Mapping[str, SweepSettings] = {}
    """The settings of each view's sweep, after any refinement."""
    is_signed: bool = True
    """False if only the ranking of the positive values has a meaning."""


class Case(NamedTuple):
    explainer: ImageExplainer
    target: str
    methods: list[AttributionMaps]


def compute_case(explainer: ImageExplainer, options: CaseOptions, start_time: float) -> Case:
    """Returns the maps of each method. `options.seconds` counts from `start_time`, on `time.perf_counter`."""
    target, views, methods, settings = resolve_case_options(explainer, options)
    region = _parse_region(explainer, options.region)
    regions = {view: projected for view in views if (projected := explainer.project(region, view)).any()}
    if not regions:
        raise InputError(f"region contains no pixel of the {views[0]} view.")

    # Other methods map only the first view, unless `views` is set. The sweep runs last, with the remaining time.
    selected = regions if options.views else dict([next(iter(regions.items()))])
    maps = {
        name: _compute_attribution_maps(explainer, selected, target, name, options.seed)
        for name in methods
        if name != "evidence"
    }
    if "evidence" in methods:
        if options.seconds and not (options.stride and options.samples):
            mapped, settings = _fit_time_budget(explainer, regions, options, start_time + options.seconds)
            views = views if len(mapped) == len(regions) else list(mapped)
        maps["evidence"] = _compute_evidence(explainer, views, region, target, settings, options)
    return Case(explainer, target, [maps[name] for name in methods])


def resolve_case_options(
    explainer: ImageExplainer, options: CaseOptions
) -> tuple[str, list[str], list[str], SweepSettings]:
    """Returns the target, the views, the methods and the sweep's settings. Its errors do not depend on the image."""
    positive_class = explainer.model.card.config.positive_classes[0]
    default_target = positive_class if positive_class in explainer.classes else "veil"
    target = _check_choice("target", options.target or default_target, explainer.classes)
    views = [_check_choice("view", view, [*explainer.views, JOINT]) for view in options.views or explainer.views]
    names = [options.method] if isinstance(options.method, str) else options.method or ["evidence"]
    methods = list(dict.fromkeys(_check_choice("method", name, ["evidence", *METHODS]) for name in names))
    settings = create_sweep_settings(options.window, options.stride, options.samples, exact=options.exact)
    for view in views if "evidence" in methods else ():
        check_sweep_settings(explainer, view, settings)
    return target, views, methods, settings


def get_target_maps(case: Case) -> dict[str, np.ndarray]:
    """Returns the first method's map for the target class, by view."""
    return {view: by_class[case.target] for view, by_class in case.methods[0].by_view.items()}


def _check_choice(parameter: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise InputError(f'{parameter} must be one of {", ".join(choices)}; got "{value}".')
    return value


def _parse_region(explainer: ImageExplainer, region: str | Mask | None) -> Mask:
    height, width = shape = explainer.lesion.mask.shape
    if region is None or not isinstance(region, str):
        region_mask = np.ones(shape, bool) if region is None else np.asarray(region, bool)
        if region_mask.shape != shape:
            raise InputError(f"region must have the image's shape, {shape}; got {region_mask.shape}.")
        return region_mask
    if region == "lesion":
        if not explainer.lesion.has_mask:
            raise InputError('This model has no segmenter, so the region "lesion" needs --mask.')
        return explainer.lesion.mask
    try:
        left, top, right, bottom = map(int, region.split(","))
    except ValueError:
        raise InputError(f'region must be "lesion" or LEFT,TOP,RIGHT,BOTTOM in pixels; got "{region}".') from None
    rows, columns = np.ogrid[:height, :width]
    return (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right)


def _fit_time_budget(
    explainer: ImageExplainer, regions: dict[str, Mask], options: CaseOptions, deadline: float
) -> tuple[Sequence[str], SweepSettings]:
    """Returns the views and the settings at which the maps are done by `deadline`."""
    window, stride, samples, exact, *_ = options
    if exact:
        probe_samples = samples or (PAPER_SAMPLES if is_on_accelerator() else FEW_SAMPLES)
        estimate_seconds = measure_exact_cost(explainer, regions, window=window, samples=probe_samples)
    else:
        estimate_seconds = measure_packed_cost(explainer, next(iter(regions)), window=window)
    config = choose_sweep_config(
        estimate_seconds,
        deadline - time.perf_counter(),
        list(regions),
        window=window,
        stride=stride,
        samples=samples,
        keep_views=bool(options.views) or not exact,
    )
    logger.info(f"The maps take about {math.ceil(estimate_seconds(config)):,} s.")
    if skipped := [view for view in regions if view not in config.views]:
        logger.info(f"Left out to save time: {', '.join(skipped)}. Pass --view or more --seconds to map them.")
    return config.views, SweepSettings(window, config.stride, config.samples, exact)


def _compute_evidence(
    explainer: ImageExplainer,
    views: Sequence[str],
    region: Mask,
    target: str,
    settings: SweepSettings,
    options: CaseOptions,
) -> AttributionMaps:
    window, stride, samples, exact, *_ = settings
    estimator = "exact" if exact else "packed"
    logger.info(f"Mapping {', '.join(views)}: {estimator}, window {window}, stride {stride}, samples {samples}.")
    maps = compute_evidence_maps(
        explainer,
        views,
        settings,
        explainer.classes.index(target),
        region=None if options.region is None else region,
        seed=options.seed,
        keep_samples=options.samples is not None,
        max_refinements=0 if options.seconds or exact else MAX_REFINEMENTS,
    )
    classes = list(enumerate(explainer.classes))
    return AttributionMaps(
        "Weight of evidence",
        {view: {name: maps[view].evidence.bits[..., index] for index, name in classes} for view in maps},
        "bits",
        {
            "method": "evidence",
            "window": window,
            "stride": stride,
            "samples": samples,
            "exact": exact,
            "seed": options.seed,
        },
        {view: {name: maps[view].evidence.measure_agreement(index) for index, name in classes} for view in maps},
        {view: view_settings for view, (_, _, view_settings) in maps.items() if view_settings},
    )


def _compute_attribution_maps(
    explainer: ImageExplainer, regions: dict[str, Mask], target: str, method: str, seed: int
) -> AttributionMaps:
    """Returns the maps of `method` for `target`. Only Grad-CAM is cheap enough to run for every class."""
    title, unit, attribute = METHODS[method]
    classes = explainer.classes if method == "grad_cam" and len(explainer.classes) > 2 else [target]
    by_view = {
        view: {
            name: np.where(region, attribute(explainer, view, explainer.classes.index(name), seed), np.nan)
            for name in classes
        }
        for view, region in regions.items()
    }
    return AttributionMaps(title, by_view, unit, {"method": method, "seed": seed}, is_signed=method != "grad_cam")
