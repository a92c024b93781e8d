"""Measures of a lesion's shape and color that are robust to camera distance and illumination."""

import numpy as np
from jaxtyping import Float
from scipy import ndimage
from skimage.color import rgb2lab

from mdjax.evaluation.alignment import Mask, RgbImage

_REFERENCE_SKIN_COLOR = np.array([0.85, 0.68, 0.6])


def compute_relative_colors(image: RgbImage, mask: Mask) -> Float[np.ndarray, "height width 3"] | None:
    """Returns `image` in CIELAB with the nearby skin normalized to one color, or None with too little skin."""
    distance = ndimage.distance_transform_edt(~mask) / np.sqrt(mask.sum() / np.pi)
    if (is_skin := (distance > 0.1) & (distance < 0.8) & (image.max(axis=-1) > 50)).mean() < 0.02:
        return None
    return rgb2lab(np.clip(image * (_REFERENCE_SKIN_COLOR / np.median(image[is_skin], axis=0).clip(1)), 0, 1))


def is_lesion_truncated(mask: Mask, vignette: Mask) -> bool:
    """Returns whether `mask` touches the image border or the vignette, which is dilated as the segmenter avoids it."""
    dilated_vignette = ndimage.maximum_filter(vignette, 1 + min(mask.shape) // 10)
    return bool(mask[[0, -1]].any() or mask[:, [0, -1]].any() or (mask & dilated_vignette).any())


def compute_area(mask: Mask, width: float) -> float:
    """Returns the area of `mask`, in the square of the unit of the image's physical `width`."""
    return float(mask.sum() * (width / mask.shape[1]) ** 2)
