"""The paper's and the starter's views with Pillow, SciPy and scikit-image, at the resolutions that mdjax uses."""

import numpy as np
from PIL import Image
from scipy import ndimage
from skimage import measure, transform

SIZE = 256


def downsample(image: Image.Image, shape: tuple[int, int] = (SIZE, SIZE)) -> np.ndarray:
    return np.asarray(image.resize(shape[::-1], Image.Resampling.BILINEAR, reducing_gap=2))


def compute_five_views(image: Image.Image, mask: np.ndarray) -> list[np.ndarray]:
    whole, lesion = downsample(image), downsample(Image.fromarray(mask * np.uint8(255))) > 127
    lesion = lesion if lesion.any() else ~lesion
    depth = ndimage.distance_transform_edt(lesion)
    band = (ndimage.distance_transform_edt(~lesion) <= 5) & (depth <= 20)
    spacing = np.array(mask.shape) / SIZE
    (region,) = measure.regionprops(lesion.astype(np.uint8), spacing=tuple(spacing))
    top, left = np.clip(np.round(region.centroid) - SIZE // 2, 0, np.array(mask.shape) - SIZE)
    center = np.asarray(image.crop((left, top, left + SIZE, top + SIZE)))

    boundary_color = whole[lesion & (depth <= max(depth[lesion].min(), 1))].mean(axis=0, dtype=np.float32)
    color_offsets = (whole - boundary_color) * lesion[..., None]
    cos, sin, aspect = np.cos(2 * region.orientation), np.sin(2 * region.orientation), spacing[1] / spacing[0]
    major_reflection = np.array([[-cos, sin / aspect], [sin * aspect, cos]])
    centroid = (region.centroid / spacing)[::-1]
    reflections = [
        np.vstack([np.c_[matrix, centroid - matrix @ centroid], [0, 0, 1]])
        for matrix in (major_reflection, -major_reflection, -np.eye(2))
    ]
    differences = [
        np.abs(color_offsets - transform.warp(color_offsets, reflection, clip=False)) for reflection in reflections
    ]
    asymmetry = (sum(differences) / 3).round().astype(np.uint8)
    return [whole, whole * band[..., None], asymmetry, center, whole * lesion[..., None]]


def compute_starter_views(image: Image.Image, mask: np.ndarray, size: int = 160) -> list[np.ndarray]:
    """Returns the whole image, a tight crop and a crop of fixed size, each with shades-of-gray color constancy."""
    rows, columns = np.nonzero(mask if mask.any() else ~mask)
    points = np.stack([columns, rows], axis=1) * np.divide(image.size, mask.shape[::-1])
    views = [downsample(image, (size, size))]
    for crop_size in (5 * points.std(axis=0).max(), SIZE * np.sqrt(np.prod(image.size) / (600 * 450))):
        crop_size = np.clip(crop_size, 1, min(image.size))
        corner = np.clip(points.mean(axis=0) - crop_size / 2, 0, np.subtract(image.size, crop_size))
        views.append(downsample(image.crop((*corner, *corner + crop_size)), (size, size)))
    illuminant = np.mean((views[0] / np.float32(255)) ** 6, axis=(0, 1)) ** (1 / 6)
    return [np.minimum(view * (illuminant.mean() / illuminant), 255).astype(np.uint8) for view in views]
