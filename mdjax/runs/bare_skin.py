"""Crops of lesion-free skin from lesion images, as the data sets have no such images."""

import numpy as np
from PIL import Image

from mdjax.data.images import Mask

CROP_FRACTIONS = (1 / 2, 2 / 5, 1 / 3, 1 / 4)
"""Of the image's height and width."""


def crop_lesion_free_corner(image: Image.Image, mask: Mask, corner_offset: int = 0) -> tuple[Image.Image, Mask]:
    """Returns the largest lesion-free corner crop and its mask, or else the one with the lowest lesion fraction.

    `corner_offset` rotates the order of the corners, which breaks ties.
    """
    height, width = mask.shape
    corners = np.roll([(0, 0), (0, 1), (1, 1), (1, 0)], corner_offset, axis=0).tolist()
    sizes = [(max(round(fraction * height), 1), max(round(fraction * width), 1)) for fraction in CROP_FRACTIONS]
    boxes = [
        (right * (width - columns), lower * (height - rows), width if right else columns, height if lower else rows)
        for rows, columns in sizes
        for lower, right in corners
    ]
    masks = [mask[top:bottom, left:right] for left, top, right, bottom in boxes]
    best_index = int(np.argmin([corner_mask.mean() for corner_mask in masks]))
    return image.crop(boxes[best_index]), masks[best_index]
