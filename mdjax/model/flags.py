"""Flags for an unusual image or mask, in the array library of the input: NumPy, or JAX, also under `jit`."""

from typing import Any, NamedTuple

from mdjax.model.components import count_lesions
from mdjax.model.vignette import detect_vignette
from mdjax.views.clinical import ImageArray
from mdjax.views.zoom import Coverage

FULL_COVERAGE = 0.99
MIN_VIGNETTE_FRACTION = 0.01


class Flags(NamedTuple):
    """Booleans, whose names appear in the `flags` column and in the store."""

    vignette: Any
    several_lesions: Any
    empty_mask: Any
    full_mask: Any
    """No skin is visible: the lesion and the vignette cover the image."""


def compute_flags(overview: ImageArray, coverage: Coverage) -> Flags:
    """Returns the flags of a 256x256 overview and its lesion coverage."""
    xp, vignette = coverage.__array_namespace__(), detect_vignette(overview[2::4, 2::4])
    return Flags(
        vignette=vignette.mean() >= MIN_VIGNETTE_FRACTION,
        several_lesions=count_lesions(coverage) > 1,
        empty_mask=coverage.max() < 0.5,
        full_mask=xp.maximum(coverage[2::4, 2::4], vignette).mean() >= FULL_COVERAGE,
    )
