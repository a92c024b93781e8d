"""NumPy and SciPy references for vignette detection and lesion selection, with which the starter was calibrated."""

import numpy as np
from PIL import Image
from scipy import ndimage


def detect_vignette(image):
    is_black = image.max(axis=-1) < 50
    margin = min(is_black.shape) // 50
    interior = is_black[margin : is_black.shape[0] - margin, margin : is_black.shape[1] - margin]
    if sum(flipped[0, 0] for flipped in _list_flips(interior)) < 2:
        return np.zeros_like(is_black)
    is_passable, corners = is_black | np.pad(interior, margin, mode="edge"), np.zeros_like(is_black)
    for flipped, flipped_corners in zip(_list_flips(is_passable), _list_flips(corners), strict=True):
        flipped_corners |= np.logical_and.accumulate(np.logical_and.accumulate(flipped, axis=0), axis=1)
    if corners[tuple(slice(3 * size // 8, 5 * size // 8 + 1) for size in is_black.shape)].any():
        return np.zeros_like(is_black)
    if not _has_elliptical_boundary(corners):
        corners = np.sum(_list_flips(corners), axis=0) >= 3
    return corners & is_black


def select_largest_lesion(mask, coverage):
    labels, lesion_labels = label_lesions(coverage)
    if len(lesion_labels) < 2:
        return mask
    return mask & np.asarray(Image.fromarray(labels == lesion_labels[0]).resize(mask.shape[::-1], Image.NEAREST))


def label_lesions(coverage):
    """Returns each pixel's label, and the labels of the components that are not noise, largest first."""
    labels, count = ndimage.label(coverage[::2, ::2] >= 0.5, np.ones((3, 3)))
    if count < 2:
        return labels, np.arange(count) + 1
    areas = np.bincount(labels.ravel())[1:]
    return labels, np.argsort(-areas, kind="stable")[: np.sum(areas >= 0.05 * areas.max())] + 1


def _list_flips(mask):
    return [mask, mask[::-1], mask[:, ::-1], mask[::-1, ::-1]]


def _has_elliptical_boundary(mask):
    points = np.argwhere((mask[1:, 1:] != mask[:-1, 1:]) | (mask[1:, 1:] != mask[1:, :-1]))
    if len(points) < 8:
        return False
    y, x = (2 * (points + 1) / mask.shape - 1).T
    features, targets = np.stack([y**2 - x**2, y, x, np.ones_like(x)], axis=1), y**2 + x**2
    penalty = np.diag([1e-3 * len(points), 0, 0, 0])
    coefficients = np.linalg.lstsq(features.T @ features + penalty, features.T @ targets)[0]
    ellipticity, squared_radius = coefficients[[0, 3]]
    is_plausible = abs(ellipticity) < 0.7 and 0 < squared_radius < 2
    return is_plausible and np.abs(features @ coefficients - targets).max() < 0.12 * squared_radius
