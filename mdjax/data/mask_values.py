"""Decides which pixels of a decoded mask are lesion, and rejects masks in which that is ambiguous.

A pixel's code is its value in a single-channel mask, and its packed 0xRRGGBB color in any other.
Its level is its brightest channel.
"""

from itertools import product
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mdjax.data.colors import flatten_to_rgb
from mdjax.data.decoding import is_lossy
from mdjax.data.legends import Legend, is_lesion_class
from mdjax.errors import InputError

# Anti-aliasing produces more distinct values than this, so in a lossless file each of so few is a class.
_MAX_CLASS_COUNT = 4
_MAX_BLURRED_FRACTION = 0.15
# Blur never fills a block of this size with one value, while a class does.
_BLOCK_SIZE = 4
# JPEG noise stays within this distance of an edge: the size of a macroblock.
_NOISE_RADIUS = 16
_MIN_CLASS_FRACTION = 0.01
_VOID_VALUE = 255
_MAX_VOID_WIDTH = 16


class _Pixels(NamedTuple):
    codes: NDArray
    levels: NDArray
    is_color: bool


def extract_lesion(image: Image.Image, legend: Legend | None, name: object) -> NDArray[np.bool_]:
    """Returns the lesion in the mask `image` as bool [height, width]. `name` identifies the file in errors."""
    if image.mode == "1" and legend is None and not image.has_transparency_data:
        return np.asarray(image) != 0  # Pillow stores True as 255, which NumPy does not expect.
    pixels = _get_pixels(image, name)
    # The indices of a palette are class ids, while its colors show which is brighter: index 0 may be white.
    class_ids = np.asarray(image) if image.mode == "P" else pixels.levels
    if legend is not None and (mask := _apply_legend(legend, pixels, class_ids)) is not None:
        return mask
    mask = pixels.codes != 0
    if np.count_nonzero(pixels.codes == pixels.codes.max()) == np.count_nonzero(mask) or not mask.any():
        return mask
    if (without_void := _remove_void_boundary(class_ids)) is not None:
        return without_void
    return _threshold_blurred_mask(pixels, image.format if is_lossy(image) else None, name)


def _get_pixels(image: Image.Image, name: object) -> _Pixels:
    if len(image.getbands()) == 1 and image.mode not in ("P", "1") and not image.has_transparency_data:
        values = np.asarray(image)
        if values.dtype.kind != "u" and not (np.isfinite(values).all() and values.min() >= 0):
            raise InputError(f"{name}: has negative or non-finite pixel values. Save the lesion white on black.")
        return _Pixels(values, values, is_color=False)
    red, green, blue = (np.asarray(channel) for channel in flatten_to_rgb(image).split())
    levels = np.maximum(np.maximum(red, green), blue)
    is_gray = np.array_equal(red, green) and np.array_equal(red, blue)
    if image.has_transparency_data and not (alpha := np.asarray(image.convert("RGBA"))[..., 3]).all():
        if not levels.any():
            return _Pixels(alpha, alpha, is_color=False)  # Black on a transparent layer.
        if not is_gray and ((alpha == 255) & (levels == 0)).any():
            raise InputError(f"{name}: has black and colored regions on a transparent layer. Keep only the lesion.")
    if is_gray:
        return _Pixels(levels, levels, is_color=False)
    return _Pixels(red.astype(np.uint32) << 16 | green.astype(np.uint32) << 8 | blue, levels, is_color=True)


def _apply_legend(legend: Legend, pixels: _Pixels, class_ids: NDArray) -> NDArray[np.bool_] | None:
    """Returns None if the legend does not list the mask's values, as it then describes other files."""
    if not legend.is_by_color:
        keys = class_ids
    else:
        keys = pixels.codes if pixels.is_color else pixels.levels.astype(np.uint32) * 0x010101
    present = [key for key in np.unique(keys).tolist() if key != 0 or key in legend.names]
    if not legend.names.keys() >= set(present):
        return None
    all_names = frozenset(legend.names.values())
    return np.isin(keys, [key for key in present if is_lesion_class(legend.names[key], all_names, legend.path)])


def _remove_void_boundary(class_ids: NDArray) -> NDArray[np.bool_] | None:
    """Returns class 1 of a Pascal VOC mask, where a thin band of 255 separates it from 0. Otherwise None."""
    lesion, void, background = class_ids == 1, class_ids == _VOID_VALUE, class_ids == 0
    if not ((lesion | void | background).all() and 0 < void.sum() < lesion.sum() and background.any()):
        return None
    from scipy import ndimage  # Slow to import, and rarely needed.

    is_enclosed = not (ndimage.binary_dilation(lesion) & background).any()
    is_boundary = ndimage.maximum_filter(lesion, 2 * _MAX_VOID_WIDTH + 1)[void].all()
    return lesion if is_enclosed and is_boundary else None


def _threshold_blurred_mask(pixels: _Pixels, lossy_format: str | None, name: object) -> NDArray[np.bool_]:
    """Thresholds a two-class mask that compression or resizing gave more values. Raises if it has more classes."""
    codes, levels, _ = pixels
    peak = float(levels.max())
    mask = levels > peak / 2
    distinct, counts = np.unique(codes, return_counts=True)
    if len(distinct) > _MAX_CLASS_COUNT or lossy_format:
        classes, counts = _count_solid_blocks(codes)
    else:
        classes = distinct
    channels = _unpack_channels(classes, pixels.is_color)
    is_dark = channels.max(axis=1) <= peak / 8
    bright = channels[~is_dark]
    has_multiple_bright = len(bright) > 0 and (np.ptp(bright, axis=0).max() > peak / 8 or bright.max() <= peak / 2)
    # Next to 255, class 1 looks like noise on the background, but noise covers no large solid area.
    min_class_area = 0 if classes is distinct else 0.1 * mask.sum()
    has_multiple_dark = int(np.count_nonzero(counts[is_dark] > min_class_area)) > 1
    if lossy_format and has_multiple_dark:
        # WebP and HEIC predict each block from its neighbors, so their noise reaches the whole background.
        has_multiple_dark = lossy_format in ("JPEG", "MPO") and _has_distant_dark_classes(codes, mask)
    # Levels as low as 0, 1, 2 are class ids, not blur.
    max_blurred_count = 0 if 1 < peak < 8 else _MAX_BLURRED_FRACTION * levels.size
    blurred_count = np.count_nonzero((levels > peak / 8) & (levels <= peak * 7 / 8))
    if blurred_count > max_blurred_count:
        _raise_ambiguity_error(distinct, pixels.is_color, name)
    if has_multiple_bright or has_multiple_dark:
        _raise_ambiguity_error(classes, pixels.is_color, name)
    if classes is not distinct and (bright_codes := _find_two_colors(pixels, mask) or _find_two_levels(pixels, mask)):
        _raise_ambiguity_error(np.array([distinct[0], *bright_codes]), pixels.is_color, name)
    return mask


def _has_distant_dark_classes(codes: NDArray, mask: NDArray[np.bool_]) -> bool:
    """Returns whether two values each fill a large solid area out of the reach of the noise around `mask`."""
    from scipy import ndimage  # Slow to import, and rarely needed.

    is_near = ndimage.maximum_filter(mask, 2 * _NOISE_RADIUS + 1)
    excluded_code = codes.max()
    classes, areas = _count_solid_blocks(np.where(is_near, excluded_code, codes))
    min_area = max(0.1 * mask.sum(), _MIN_CLASS_FRACTION * mask.size)
    return bool(np.count_nonzero(areas[classes != excluded_code] > min_area) > 1)


def _find_two_colors(pixels: _Pixels, mask: NDArray[np.bool_]) -> list[float]:
    """Returns the codes of two classes in `mask` that differ in color, or [] if it has one.

    In a small or noisy file, a thin class fills no solid block. Blur and chroma subsampling only move a color's luma
    and chroma towards those of black, so a pixel outside that range belongs to another class.
    """
    distinct, counts = np.unique(pixels.codes[mask], return_counts=True)
    colors = _unpack_channels(distinct, pixels.is_color)
    luma = _compute_luma(colors)
    chroma = colors - luma[:, None]
    main_index = np.argmax(counts)
    main_chroma = chroma[main_index]
    scale = np.clip(chroma @ main_chroma / max(main_chroma @ main_chroma, 1), 0, 1)
    chroma_error = np.abs(chroma - scale[:, None] * main_chroma).max(axis=1)
    is_outlier = np.maximum(chroma_error, luma - luma[main_index]) > colors.max() / 4
    if counts[is_outlier].sum() <= _get_min_class_area(mask):
        return []
    return [distinct[main_index], distinct[np.argmax(counts * is_outlier)]]


def _find_two_levels(pixels: _Pixels, mask: NDArray[np.bool_]) -> list[float]:
    """Returns the median codes of two connected components of `mask` that differ in luma, or [] if none do."""
    from scipy import ndimage  # Slow to import, and rarely needed.

    components, _ = ndimage.label(ndimage.minimum_filter(mask, 3))  # Erosion removes the blurred boundary.
    indices = np.flatnonzero(np.bincount(components.ravel())[1:] > _get_min_class_area(mask)) + 1
    if len(indices) < 2:
        return []
    codes = np.array([np.quantile(pixels.codes[components == index], 0.5, method="lower") for index in indices])
    luma = _compute_luma(_unpack_channels(codes, pixels.is_color))
    return [codes[luma.argmin()], codes[luma.argmax()]] if np.ptp(luma) > pixels.levels.max() / 5 else []


def _get_min_class_area(mask: NDArray[np.bool_]) -> float:
    return max(_MIN_CLASS_FRACTION * np.count_nonzero(mask), 2 * _BLOCK_SIZE**2)


def _compute_luma(colors: NDArray[np.float64]) -> NDArray[np.float64]:
    return colors @ [0.299, 0.587, 0.114] if colors.shape[1] == 3 else colors[:, 0]


def _count_solid_blocks(codes: NDArray) -> tuple[NDArray, NDArray[np.int_]]:
    """Returns the codes that fill an aligned block, and the area in pixels of each one's blocks."""
    height, width = (length - length % _BLOCK_SIZE for length in codes.shape)
    corners, *others = (
        codes[row:height:_BLOCK_SIZE, column:width:_BLOCK_SIZE] for row, column in product(range(_BLOCK_SIZE), repeat=2)
    )
    solid, counts = np.unique(corners[np.all([other == corners for other in others], axis=0)], return_counts=True)
    return solid, counts * _BLOCK_SIZE**2


def _unpack_channels(codes: NDArray, is_color: bool) -> NDArray[np.float64]:
    return (codes[:, None] >> np.array([16, 8, 0]) & 255 if is_color else codes[:, None]).astype(float)


def _raise_ambiguity_error(codes: NDArray, is_color: bool, name: object) -> NoReturn:
    colors = _unpack_channels(codes[:6], is_color)
    values = [
        f"({', '.join(f'{channel:g}' for channel in color)})" if is_color else f"{color[0]:g}" for color in colors
    ]
    listed = ", ".join(values) + (f" and {len(codes) - len(values):,} more" if len(codes) > len(values) else "")
    raise InputError(
        f"{name}: has more than two classes or no black background (values {listed}), so the lesion is ambiguous. "
        "Save the lesion white on black, or add a legend such as labelmap.txt that lists every value."
    )
