"""Views of a lesion, and augmentation. Pure JAX; images are [height, width, 3] in 0..255."""

from mdjax.views.augmentation import augment
from mdjax.views.clinical import border, center, color_asymmetry, lesion_only, whole
from mdjax.views.superpixels import superpixel_average
from mdjax.views.zoom import crop, fixed_center

__all__ = [
    "augment",
    "border",
    "center",
    "color_asymmetry",
    "crop",
    "fixed_center",
    "lesion_only",
    "superpixel_average",
    "whole",
]
