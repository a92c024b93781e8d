"""Checked evidence maps of a model's views, and their sum on the photo."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mdjax.data.images import Mask
from mdjax.errors import InputError
from mdjax.explain.checked_evidence import Agreement, CheckedEvidence, compute_checked_evidence
from mdjax.explain.exact_sweep import sweep_exactly
from mdjax.explain.marginals import Marginals
from mdjax.explain.packed_sweep import CHECK_COUNT, sweep_packed
from mdjax.explain.sampler import conditional_sampler
from mdjax.explain.windows import find_overlapping_windows, get_window_corners
from mdjax.model.attribution import PHOTO, ImageExplainer
from mdjax.model.attribution_cuts import create_cut_function
from mdjax.system.blas import use_one_blas_thread
from mdjax.system.console import show_progress
from mdjax.transforms.cuts import FULL_IMAGE_BOX

logger = logging.getLogger(__name__)

PAPER_WINDOW, PAPER_STRIDE, PAPER_SAMPLES = 15, 1, 10
DEFAULT_SAMPLES = 2
MAX_REFINEMENTS = 3
REFINEMENT_FACTOR = 2
MAX_FALLBACK_PASSES_PER_PIXEL = 1 / 3
"""Refinement starts no denser exact sweep, which would take from minutes to hours on a CPU."""


class SweepSettings(NamedTuple):
    """The fields are keys of `evidence.json`."""

    window: int
    stride: int
    samples: int
    exact: bool = False
    cut_index: int = 0
    check_count: int = CHECK_COUNT


class EvidenceMap(NamedTuple):
    evidence: CheckedEvidence
    agreement: Agreement
    settings: SweepSettings | None
    """None for the map on the photo, as its views may differ in them."""


def create_sweep_settings(
    window: int = PAPER_WINDOW, stride: int | None = None, samples: int | None = None, *, exact: bool = False
) -> SweepSettings:
    """Fills in the defaults: the paper's for the exact sweep, and else three windows over each row and column."""
    default_stride, default_samples = (PAPER_STRIDE, PAPER_SAMPLES) if exact else (max(window // 3, 1), DEFAULT_SAMPLES)
    return SweepSettings(
        window, default_stride if stride is None else stride, default_samples if samples is None else samples, exact
    )


def check_sweep_settings(explainer: ImageExplainer, name: str, settings: SweepSettings) -> None:
    """Raises `InputError` unless `settings` fit the view `name`."""
    target = explainer.create_target(name)
    get_window_corners(target.image.shape, settings.window, settings.stride)
    if settings.window > (max_window := target.gaussian.max_window):
        raise InputError(f"window must be at most {max_window} for this model's {name} view; got {settings.window}.")
    if settings.samples < 1:
        raise InputError(f"samples must be at least 1; got {settings.samples}.")


def compute_evidence_map(
    explainer: ImageExplainer,
    name: str,
    settings: SweepSettings,
    *,
    region: Mask | None = None,
    seed: int = 0,
    progress: Callable[[int], object] | None = None,
) -> CheckedEvidence:
    """Returns the evidence for a view or `JOINT`, on the grid of that input, which is also that of `region`."""
    target, (window, stride, samples, *_) = explainer.create_target(name), settings
    shape = target.image.shape
    corners = get_window_corners(shape, window, stride)
    is_swept = np.ones(len(corners), bool)
    # Windows that cover only masked pixels change nothing, so they are neither run nor estimated.
    for pixels in (explainer.find_visible_pixels(name), *([] if region is None else [region])):
        is_swept &= find_overlapping_windows(corners, window, pixels)
    is_swept[0] |= not is_swept.any()

    sweep: Callable[..., Marginals] = sweep_exactly
    predict_fn: Any = target.predict
    if not settings.exact and (cut_function := create_cut_function(explainer, name, settings.cut_index)):
        sweep, predict_fn = partial(sweep_packed, check_count=settings.check_count), cut_function
    image, sampler = jnp.asarray(target.image, jnp.float32), conditional_sampler(target.gaussian, window)
    with (
        show_progress(f"Evidence: {name}", int(is_swept.sum())) as advance,
        jax.default_matmul_precision(explainer.precision),
    ):
        marginals = sweep(
            jax.random.key(seed),
            predict_fn,
            image,
            sampler,
            corners[is_swept],
            window=window,
            samples=samples,
            progress=progress or advance,
        )
    num_train = explainer.model.card.num_train
    evidence = compute_checked_evidence(marginals, corners, is_swept, shape, window=window, num_train=num_train)
    return evidence if region is None else _restrict_to_region(evidence, region)


def refine_evidence_map(
    compute_map: Callable[[SweepSettings], CheckedEvidence],
    settings: SweepSettings,
    target: int,
    *,
    keep_samples: bool = False,
    max_refinements: int = MAX_REFINEMENTS,
) -> EvidenceMap:
    """Computes a map, and again with costlier settings while its agreement for the class `target` is low."""
    evidence = compute_map(settings)
    agreement, refined = evidence.measure_agreement(target), settings
    # A higher `check_count` also corrects the map, and unlike another `cut_index` it compiles nothing.
    if agreement.is_exact_low and settings.check_count > CHECK_COUNT:
        refined = refined._replace(exact=bool(settings.cut_index) and _is_exact_affordable(settings), cut_index=1)
    if agreement.is_split_half_low and not keep_samples:
        doubled = refined._replace(samples=REFINEMENT_FACTOR * settings.samples)
        is_fallback = refined.exact and bool(refined.cut_index)
        refined = refined if is_fallback and not _is_exact_affordable(doubled) else doubled
    if not agreement.is_reliable and agreement.exact is not None and not refined.exact:
        refined = refined._replace(check_count=REFINEMENT_FACTOR * settings.check_count)
    if refined == settings or not max_refinements:
        return EvidenceMap(evidence, agreement, settings._replace(exact=agreement.exact is None))
    method = "the exact sweep" if refined.exact else f"cut {refined.cut_index} and {refined.check_count} checks"
    logger.info(f"A map failed a check, and is computed again with {method}, at {refined.samples} samples.")
    return refine_evidence_map(
        compute_map, refined, target, keep_samples=keep_samples, max_refinements=max_refinements - 1
    )


def compute_evidence_maps(
    explainer: ImageExplainer,
    names: Sequence[str],
    settings: SweepSettings,
    target: int,
    *,
    region: Mask | None = None,
    seed: int = 0,
    keep_samples: bool = False,
    max_refinements: int = MAX_REFINEMENTS,
) -> dict[str, EvidenceMap]:
    """Returns the refined map of each of `names`. `region` is a mask of the photo.

    If they are all the explained views, the last entry is `PHOTO`: the sum of those with a known position.
    """
    maps = {}
    for name in names:
        view_region = None if region is None else explainer.project(region, name)
        if view_region is None or view_region.any():
            compute_map = partial(compute_evidence_map, explainer, name, region=view_region, seed=seed)
            maps[name] = refine_evidence_map(
                compute_map, settings, target, keep_samples=keep_samples, max_refinements=max_refinements
            )
    positioned = {name: maps[name].evidence for name in maps if name not in explainer.pipeline.extensions.views}
    if set(names) == set(explainer.views) and positioned:
        maps[PHOTO] = sum_maps_on_photo(explainer, positioned, target, region)
    return maps


def sum_maps_on_photo(
    explainer: ImageExplainer, maps: Mapping[str, CheckedEvidence], target: int, region: Mask | None = None
) -> EvidenceMap:
    """Returns the sum of the views' `maps`, each at its position in the photo. `region` is a mask of the photo.

    To first order, removing a part of the photo has the sum of the effects of removing it from each view. A window of
    a magnified view covers less of the photo, so each map is scaled to the area of the smallest windows.
    """
    shape = explainer.get_map_shape(PHOTO)
    boxes = {name: np.asarray(explainer.lesion.boxes.get(name, FULL_IMAGE_BOX)) for name in maps}
    pixel_areas = {name: np.prod(boxes[name][1] / evidence.bits.shape[:2]) for name, evidence in maps.items()}
    scales = {name: np.float32(min(pixel_areas.values()) / area) for name, area in pixel_areas.items()}
    total = CheckedEvidence(
        np.sum(
            [scales[name] * _project_maps(evidence.maps, boxes[name], shape) for name, evidence in maps.items()], axis=0
        ),
        np.concatenate([scales[name] * evidence.spot_checks for name, evidence in maps.items()], axis=1),
    )
    if region is not None:
        total = _restrict_to_region(total, explainer.project(region, PHOTO))
    return EvidenceMap(total, total.measure_agreement(target), None)


def _is_exact_affordable(settings: SweepSettings) -> bool:
    return settings.samples / settings.stride**2 <= MAX_FALLBACK_PASSES_PER_PIXEL


def _restrict_to_region(evidence: CheckedEvidence, region: Mask) -> CheckedEvidence:
    return evidence._replace(maps=np.where(np.asarray(region, bool)[..., None], evidence.maps, np.nan))


@use_one_blas_thread()
def _project_maps(
    maps: Float[np.ndarray, "3 rows columns classes"], box: np.ndarray, shape: tuple[int, ...]
) -> Float[np.ndarray, "3 height width classes"]:
    """Resamples `maps`, which cover `box`, bilinearly to a grid of `shape` over the photo, with 0 outside the box."""
    is_unmeasured = np.isnan(maps).all(axis=(1, 2, 3), keepdims=True)
    maps = np.nan_to_num(maps)
    for axis, size, start, extent in zip((1, 2), shape, *box, strict=True):
        fractions, length = ((np.arange(size) + 0.5) / size - start) / extent, maps.shape[axis]
        distances = np.clip(fractions * length - 0.5, 0, length - 1)[:, None] - np.arange(length)
        weights = np.maximum(1 - np.abs(distances), 0) * (np.abs(fractions - 0.5) <= 0.5)[:, None]
        maps = np.moveaxis(np.tensordot(weights.astype(np.float32), maps, (1, axis)), 0, axis)
    return np.where(is_unmeasured, np.nan, maps)
