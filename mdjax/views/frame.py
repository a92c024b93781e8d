"""An image reduced to fixed shapes, so that one compilation computes the views of images of every size."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mdjax.views.clinical import ImageArray, Mask, View, border, color_asymmetry, lesion_only, whole

ViewFunction = Callable[[ImageArray, Mask], View]

CROP_VIEWS = ("center", "crop", "fixed_center")
"""The views that need a higher resolution than the overview has."""
SPOTLIGHT_BACKGROUND_GAIN = 0.25
MINKOWSKI_POWER = 6


class Frame(NamedTuple):
    overview: View
    """The whole image, resized."""
    crops: dict[str, View]
    """By name, for those of `CROP_VIEWS` that the model uses."""
    coverage: Float[Array, "256 256"]
    """The fraction of each pixel of the overview that is lesion."""
    probability: Float[Array, "256 256"]
    """The segmenter's output, or `coverage` if the caller supplied the mask."""
    aspect: Float[Array, ""]
    """The original width / height."""


def apply_color_constancy(frame: Frame) -> Frame:
    """Applies shades of gray (Finlayson and Trezzi, 2004), which estimates the illuminant as a power mean."""
    mean_power = jnp.mean((frame.overview / 255) ** MINKOWSKI_POWER, axis=(0, 1), keepdims=True)
    illuminant = (mean_power + 1e-9) ** (1 / MINKOWSKI_POWER)

    def correct_colors(image: View) -> View:
        return jnp.minimum(image * illuminant.mean() / illuminant, 255)

    crops = {name: correct_colors(image) for name, image in frame.crops.items()}
    return frame._replace(overview=correct_colors(frame.overview), crops=crops)


def wrap_custom_view(view: ViewFunction) -> Callable[[Frame], View]:
    """Returns a function that calls `view` on a frame's overview and boolean mask."""
    return lambda frame: view(frame.overview, frame.coverage >= 0.5)


def _compute_spotlight(frame: Frame) -> View:
    gain = SPOTLIGHT_BACKGROUND_GAIN + (1 - SPOTLIGHT_BACKGROUND_GAIN) * frame.probability
    return frame.overview * gain[..., None]


def _create_crop_getter(name: str) -> Callable[[Frame], View]:
    return lambda frame: frame.crops[name]


VIEWS: dict[str, Callable[[Frame], View]] = {
    "whole": lambda frame: whole(frame.overview, frame.coverage),
    "border": lambda frame: border(frame.overview, frame.coverage),
    "color_asymmetry": lambda frame: color_asymmetry(frame.overview, frame.coverage, aspect=frame.aspect),
    "lesion_only": lambda frame: lesion_only(frame.overview, frame.coverage),
    "spotlight": _compute_spotlight,
    **{name: _create_crop_getter(name) for name in CROP_VIEWS},
}
