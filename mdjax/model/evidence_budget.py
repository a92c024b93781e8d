"""Measures the cost of evidence maps, and selects the stride, samples and views that fit a time budget."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from mdjax.data.images import Mask
from mdjax.explain.exact_sweep import get_default_chunk_size
from mdjax.explain.packed_sweep import compute_window_gap, linearize
from mdjax.explain.windows import get_window_corners
from mdjax.model.attribution import JOINT, ImageExplainer
from mdjax.model.attribution_cuts import create_cut_function
from mdjax.model.evidence_maps import DEFAULT_SAMPLES, PAPER_SAMPLES, SweepSettings, compute_evidence_map

PROBE_CHUNKS = 4
FEW_SAMPLES = 3
COST_TOLERANCE = 1.25
"""If compilation dominates the cost, a far better config takes little longer than the cheapest."""
# A packed sweep's Jacobian and exact checks cost about as much as this many of its passes, which ReLUs lengthen.
_FIXED_PASS_COUNT, _RECTIFIED_FIXED_PASS_COUNT = 170, 80


class SweepConfig(NamedTuple):
    views: Sequence[str]
    window: int
    stride: int
    samples: int


def measure_exact_cost(
    explainer: ImageExplainer, regions: Mapping[str, Mask], *, window: int, samples: int
) -> Callable[[SweepConfig], float]:
    """Times a few chunks of the first view, and returns a function that estimates the seconds of a config."""
    first_view = next(iter(regions))
    shape = regions[first_view].shape
    chunk_size = get_default_chunk_size((*shape, 3), samples, window)
    probe = np.zeros(shape, bool)
    probe[tuple(np.argwhere(explainer.find_visible_pixels(first_view))[: PROBE_CHUNKS * chunk_size].T)] = True
    start_time, timestamps = time.perf_counter(), []
    compute_evidence_map(
        explainer,
        first_view,
        SweepSettings(window, 1, samples, exact=True),
        region=probe if probe.any() else None,
        progress=lambda _: timestamps.append(time.perf_counter()),
    )
    # Dispatch is asynchronous, so some chunks finish together, and only the longest interval is a whole chunk.
    seconds_per_pass = max(np.diff(timestamps), default=0.0) / (chunk_size * samples)
    startup_seconds = timestamps[0] - start_time

    @cache
    def compute_view_cost(name: str, stride: int) -> float:
        """Returns the cost of one sample per window, in units of a window of the first view.

        It scales with the input size, not the area: a window affects a larger fraction of a smaller view.
        """
        window_count = len(get_window_corners(regions[name].shape, window, stride, regions[name]))
        return window_count * _sum_input_sizes(explainer, name) / _sum_input_sizes(explainer, first_view)

    def estimate_seconds(config: SweepConfig) -> float:
        compilation_count = len(config.views) - (config.samples == samples)
        cost = sum(compute_view_cost(name, config.stride) for name in config.views)
        return compilation_count * startup_seconds + seconds_per_pass * config.samples * cost

    return estimate_seconds


def measure_packed_cost(explainer: ImageExplainer, first_view: str, *, window: int) -> Callable[[SweepConfig], float]:
    """Times a small map of `first_view`, and returns a function that estimates the seconds of a config."""
    probe, timestamps = SweepSettings(window, window, DEFAULT_SAMPLES), [time.perf_counter()]
    for _ in range(2):  # The first run compiles.
        compute_evidence_map(explainer, first_view, probe)
        timestamps.append(time.perf_counter())
    cold_seconds, probe_seconds = np.diff(timestamps)

    fixed_pass_count, gap = _FIXED_PASS_COUNT, 0
    if cut_function := create_cut_function(explainer, first_view):
        linearized = linearize(cut_function, jnp.asarray(explainer.create_target(first_view).image, jnp.float32))
        fixed_pass_count = _RECTIFIED_FIXED_PASS_COUNT if linearized.has_rectifiers else _FIXED_PASS_COUNT
        gap = compute_window_gap(linearized)

    def count_passes(settings: SweepConfig | SweepSettings) -> float:
        if cut_function is None:  # The sweep is exact.
            return settings.samples / settings.stride**2
        return fixed_pass_count + settings.samples * max((window + gap) / settings.stride, 1) ** 2

    def estimate_seconds(config: SweepConfig) -> float:
        area = sum(_sum_input_sizes(explainer, name, power=2) for name in config.views)
        cost = area / _sum_input_sizes(explainer, first_view, power=2) * count_passes(config) / count_passes(probe)
        return (len(config.views) > 1) * max(cold_seconds - probe_seconds, 0) + cost * probe_seconds

    return estimate_seconds


def choose_sweep_config(
    estimate_seconds: Callable[[SweepConfig], float],
    budget: float,
    views: Sequence[str],
    *,
    window: int,
    stride: int | None,
    samples: int | None,
    keep_views: bool,
) -> SweepConfig:
    """Returns the best config within `budget` seconds, or else the best within `COST_TOLERANCE` of the cheapest.

    Keeps a given `stride` and `samples`, and all `views` if `keep_views`. Every pixel is covered.
    """
    configs = [
        SweepConfig(views if keep_views else config.views, window, stride or config.stride, samples or config.samples)
        for config in _generate_sweep_configs(views, window)
    ]
    costs = list(map(estimate_seconds, configs))
    max_cost = budget if min(costs) <= budget else COST_TOLERANCE * min(costs)
    return next(config for config, cost in zip(configs, costs, strict=True) if cost <= max_cost)


def _generate_sweep_configs(views: Sequence[str], window: int) -> Iterator[SweepConfig]:
    """Yields configs, best first. One reliable map is better than several noisy ones, so views are dropped first.

    Overlapping windows average out noise, so the samples are reduced before the overlap.
    """
    overlap_stride, first_view = max(window // 3, 1), views[:1]
    for count in range(len(views), 0, -1):
        yield from (
            SweepConfig(views[:count], window, stride, PAPER_SAMPLES) for stride in range(1, overlap_stride + 1)
        )
    yield from (
        SweepConfig(first_view, window, overlap_stride, samples)
        for samples in range(PAPER_SAMPLES - 1, FEW_SAMPLES, -1)
    )
    yield from (SweepConfig(first_view, window, stride, FEW_SAMPLES) for stride in range(overlap_stride, window + 1))
    yield from (SweepConfig(first_view, window, window, samples) for samples in range(FEW_SAMPLES - 1, 0, -1))


def _sum_input_sizes(explainer: ImageExplainer, name: str, power: int = 1) -> int:
    return sum(classifier.size**power for classifier in explainer.classifiers if name in (classifier.view, JOINT))
