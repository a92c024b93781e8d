"""Images, contours and overlays, encoded as JPEG or PNG."""

from io import BytesIO

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image
from scipy import ndimage

from mdjax.data.images import ImageArray, ImageLike, Mask, resample_image, resample_mask, to_pillow_image

MAX_IMAGE_SIZE = 640
THUMBNAIL_QUALITY = 78
OUTLINE_GRID_SIZE = 999
MAX_OUTLINE_CONTOURS = 16
CONTOUR_COLOR = (0, 230, 160)
FOR_COLOR, AGAINST_COLOR = (255, 0, 0), (0, 70, 255)
MAP_OPACITY = 0.85
NAN_COLOR = (128, 128, 128, 150)


def render_image(image: ImageArray, mask: Mask | None = None, *, max_size: int = MAX_IMAGE_SIZE) -> bytes:
    """Returns a JPEG of `image`, downscaled to at most `max_size` pixels, with the contour of `mask`."""
    image = downscale_image(image, max_size)
    return encode_image(image if mask is None else draw_contour(image, mask))


def render_thumbnail(image: ImageLike, max_size: int) -> bytes:
    """Returns a compact JPEG of `image`, for a page that holds many."""
    thumbnail = to_pillow_image(image).copy()
    thumbnail.thumbnail((max_size, max_size))
    thumbnail.info.clear()  # A JPEG's comment may name the patient.
    thumbnail.save(buffer := BytesIO(), "jpeg", quality=THUMBNAIL_QUALITY, optimize=True)
    return buffer.getvalue()


def trace_outline(coverage: Float[np.ndarray, "height width"]) -> str:
    """Returns the contours of `coverage` at 0.5 as SVG path data, for a square viewBox of `OUTLINE_GRID_SIZE`."""
    from skimage.measure import approximate_polygon, find_contours  # Slow to import, and only a worklist needs it.

    # The padding closes the contour of a lesion that touches the boundary.
    contours = sorted(find_contours(np.pad(coverage, 1), 0.5), key=len, reverse=True)[:MAX_OUTLINE_CONTOURS]
    polygons = ((approximate_polygon(contour, 0.6) - 0.5) * OUTLINE_GRID_SIZE / coverage.shape for contour in contours)
    return "".join("M" + " ".join(f"{column:.0f} {row:.0f}" for row, column in polygon) + "Z" for polygon in polygons)


def draw_contour(image: ImageArray, mask: Mask, color: tuple[int, int, int] = CONTOUR_COLOR) -> ImageArray:
    """Returns a copy of `image` with the boundary of `mask`, which may have another size, in `color`."""
    is_inside = resample_mask(mask, image.shape) >= 0.5
    is_boundary = ndimage.maximum_filter(is_inside, 2) != ndimage.minimum_filter(is_inside, 2)
    return np.where(
        ndimage.maximum_filter(is_boundary, 1 + max(image.shape) // 500)[..., None], np.array(color, np.uint8), image
    )


def compute_evidence_colors(
    evidence: Float[np.ndarray, "rows columns"], *, opacity: float = 1.0, min_limit: float = 0.0
) -> tuple[UInt8[np.ndarray, "rows columns 4"], float]:
    """Returns RGBA colors for `evidence`, and the magnitude at which they saturate.

    Positive values are red, negative values blue and NaN gray. The opacity is proportional to the magnitude.
    """
    limit = float(np.nanmax(np.abs(evidence), initial=min_limit)) or 1.0
    normalized = np.nan_to_num(evidence)[..., None] / limit
    colors = np.concatenate(
        [np.where(normalized > 0, FOR_COLOR, AGAINST_COLOR), 255 * opacity * np.abs(normalized)], -1
    )
    return np.where(np.isnan(evidence)[..., None], NAN_COLOR, np.round(colors)).astype(np.uint8), limit


def render_contour(mask: Mask, shape: tuple[int, ...]) -> bytes:
    """Returns a transparent PNG with the boundary of `mask`, at the aspect ratio of `shape`."""
    contour = draw_contour(np.zeros((*_scale_shape(shape[:2], MAX_IMAGE_SIZE), 3), np.uint8), mask)
    return encode_image(np.dstack([contour, np.uint8(255) * contour.any(axis=-1)]))


def downscale_image(image: ImageArray, max_size: int = MAX_IMAGE_SIZE) -> ImageArray:
    return resample_image(image, _scale_shape(image.shape[:2], min(max_size, max(image.shape[:2]))))


def encode_image(pixels: UInt8[np.ndarray, "height width channels"]) -> bytes:
    """Encodes RGB `pixels` as JPEG, or RGBA `pixels` as PNG."""
    Image.fromarray(pixels).save(buffer := BytesIO(), "png" if pixels.shape[2] == 4 else "jpeg", quality=90)
    return buffer.getvalue()


def _scale_shape(shape: tuple[float, ...], max_size: int) -> tuple[int, ...]:
    return tuple(max(round(size * max_size / max(shape)), 1) for size in shape)
