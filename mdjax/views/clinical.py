"""The five views of the committee paper, section 3.2.

Each takes an image in 0..255 and a mask of the same size, and returns float32 [256, 256, 3] in 0..255. A mask is
boolean, or the fraction of each pixel that is lesion. An empty mask is treated as a full one.
"""

import chex
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Num, Shaped

from mdjax.views.geometry import (
    Shape,
    compute_centroid,
    compute_major_axis_reflection,
    convert_shape_to_array,
    create_pixel_grid,
    dilate_mask,
    resize,
    sample_bilinear,
    transform_points,
)

VIEW_SIZE = 256
VIEW_SHAPE = (VIEW_SIZE, VIEW_SIZE)
BORDER_OUTER_WIDTH = 5
BORDER_INNER_WIDTH = 20

ImageArray = Num[Array | np.ndarray, "height width 3"]
Mask = Shaped[Array | np.ndarray, "height width"]
View = Float[Array, "256 256 3"]
Box = Float[Array | np.ndarray, "2 2"]
"""[[top, left], [height, width]], as fractions of the image's height and width."""
Pair = Float[Array | np.ndarray, "2"]


def whole(image: ImageArray, mask: Mask) -> View:
    """Returns the whole image, resized.

    >>> whole(jnp.zeros((45, 60, 3)), jnp.ones((45, 60))).shape
    (256, 256, 3)
    """
    chex.assert_shape(image, (*mask.shape, 3))
    return jnp.clip(resize(image, VIEW_SHAPE), 0, 255)


def lesion_only(image: ImageArray, mask: Mask) -> View:
    """Returns the lesion on a black background, the input of the blue-white veil classifier.

    >>> mask = jnp.zeros((256, 256)).at[64:192, 64:192].set(1)
    >>> lesion_only(jnp.full((256, 256, 3), 90), mask)[128, [0, 128], 0].tolist()
    [0.0, 90.0]
    """
    return whole(image, mask) * (_compute_coverage(mask) >= 0.5)[..., None]


def border(image: ImageArray, mask: Mask) -> View:
    """Returns the band from 5 px outside the lesion's contour to 20 px inside it, on a black background.

    The contour of a full mask is the edge of the image.

    >>> mask = jnp.zeros((256, 256)).at[64:192, 64:192].set(1)
    >>> border(jnp.full((256, 256, 3), 90), mask)[128, [58, 59, 83, 84], 0].tolist()
    [0.0, 90.0, 90.0, 0.0]
    """
    lesion = _compute_coverage(mask) >= 0.5
    band = dilate_mask(lesion, BORDER_OUTER_WIDTH) & _dilate_background(lesion, BORDER_INNER_WIDTH)
    return whole(image, mask) * band[..., None]


def color_asymmetry(image: ImageArray, mask: Mask, *, aspect: Float[ArrayLike, ""] | None = None) -> View:
    """Returns the mean absolute difference between the lesion and its reflections over its major, minor and both axes.

    The background is first filled with the mean color of the lesion's perimeter, so that shape alone gives no
    asymmetry. `aspect` is the original width / height of an image that has already been resized.

    >>> mask = jnp.zeros((256, 256)).at[64:192, 32:224].set(1)
    >>> round(float(color_asymmetry(jnp.full((256, 256, 3), 90), mask).max()))
    0
    """
    aspect = mask.shape[1] / mask.shape[0] if aspect is None else aspect
    colors, coverage = whole(image, mask), _compute_coverage(mask)
    # Pixels that resizing has mixed with skin would tint the perimeter.
    interior = coverage >= 0.995 * coverage.max()
    perimeter = (interior & _dilate_background(interior, 1))[..., None]
    perimeter_color = jnp.sum(colors * perimeter, axis=(0, 1), keepdims=True) / perimeter.sum()
    residual = (colors - perimeter_color) * interior[..., None]

    # Edge clamping extends the zero padding to all points outside the image.
    padded = jnp.pad(residual, ((1, 1), (1, 1), (0, 0)))
    points = [coordinates + 1 for coordinates in create_pixel_grid(coverage.shape)]
    origin, major = jnp.asarray(compute_centroid(coverage)) + 1, compute_major_axis_reflection(coverage, aspect)
    reflections = [
        sample_bilinear(padded, transform_points(points, matrix, origin)) for matrix in (major, -major, -jnp.eye(2))
    ]
    return jnp.asarray(sum(jnp.abs(residual - reflection) for reflection in reflections)) / len(reflections)


def center(image: ImageArray, mask: Mask) -> View:
    """Returns the crop around the lesion's centroid, at the image's resolution. A smaller image is padded with black.

    >>> mask = jnp.zeros((450, 600), bool).at[200, 300].set(True)
    >>> center(255 * jnp.dstack([mask] * 3), mask)[128, 128].tolist()
    [255.0, 255.0, 255.0]
    """
    chex.assert_shape(image, (*mask.shape, 3))
    corner = _get_center_corner(compute_centroid(jnp.asarray(mask)), mask.shape)
    rows, columns = (corner[axis] + jnp.arange(VIEW_SIZE) for axis in (0, 1))
    pixels = jnp.asarray(image).at[rows[:, None], columns[None]]
    return pixels.get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(jnp.float32)


def compute_center_box(mask: Mask, shape: Shape) -> Box:
    """Returns the box of `center` in an image of `shape`, from a mask of any resolution, in the mask's library."""
    sizes = convert_shape_to_array(shape)
    centroid = (compute_centroid(mask) + 0.5) * (sizes / convert_shape_to_array(mask.shape)) - 0.5
    return mask.__array_namespace__().stack([_get_center_corner(centroid, shape) / sizes, VIEW_SIZE / sizes])


def _get_center_corner(centroid: Pair, shape: Shape) -> Int[Array | np.ndarray, "2"]:
    """Returns the top left pixel of the center view, clamped to the image, or negative if the image is smaller."""
    xp, margins = centroid.__array_namespace__(), convert_shape_to_array(shape) - VIEW_SIZE
    corner = xp.clip(xp.round(centroid).astype(int) - VIEW_SIZE // 2, 0, margins.clip(0))
    return corner - (-margins).clip(0) // 2


def _compute_coverage(mask: Mask) -> Float[Array, "256 256"]:
    coverage = resize(mask, VIEW_SHAPE)
    return jnp.where(coverage.max() >= 0.5, coverage, 1)


def _dilate_background(lesion: Bool[Array, "256 256"], radius: int) -> Bool[Array, "256 256"]:
    background = jnp.pad(~lesion, 1, constant_values=lesion.all())
    return dilate_mask(background, radius)[1:-1, 1:-1]
