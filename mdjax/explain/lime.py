"""LIME (Ribeiro et al., 2016): a linear model of a class's probability as superpixels are masked."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray, Shaped
from skimage.segmentation import slic
from sklearn.linear_model import Ridge

from mdjax.errors import InputError
from mdjax.explain.batches import predict_blends
from mdjax.explain.predictors import Baseline, ClassIndex, Image, Predictor, check_positive, convert_image

_DEFAULT_SEGMENT_COUNT = 64


def compute_lime(
    key: PRNGKeyArray,
    predict_fn: Predictor,
    image: Image,
    *,
    target: ClassIndex,
    segments: int | np.integer | Shaped[np.ndarray | Array, "height width"] | None = None,
    samples: int = 1000,
    baseline: Baseline | None = None,
    kernel_width: int | float = 0.25,
    ridge: int | float = 1.0,
    chunk_size: int | None = None,
) -> Float[Array, "height width"]:
    """Returns, at each pixel, the regression coefficient of its segment on the probability of `target`.

    Segmentation and regression run on the host, so this function cannot be traced. It jits `predict_fn` itself.

    Args:
        key: Samples each segment's visibility with probability 0.5. In the first sample all are visible.
        predict_fn: Maps one float32 image to probabilities, [classes].
        image: [height, width, channels] in 0..255, of any numeric dtype.
        target: A class index.
        segments: A label per pixel, [height, width], or the approximate number of SLIC superpixels. Defaults to 64.
        samples: The number of masked images in the regression.
        baseline: The scalar, color or image that replaces a masked segment. Defaults to the segment's mean color.
        kernel_width: The standard deviation of the sample weights, in cosine distance from the unmasked image.
        ridge: The L2 penalty on the coefficients.
        chunk_size: The number of images per batch, which bounds memory.

    Returns:
        A float32 map, [height, width], in units of probability. It is positive where a segment raises `target`'s.

    >>> def predict_fn(image):
    ...     probability = (3 * image[0, 0, 0] + image[0, 1, 0]) / (4 * 255)
    ...     return jnp.stack([1 - probability, probability])
    >>> image, segments = np.full((1, 2, 1), 255, np.uint8), np.array([[0, 1]])
    >>> attribution = compute_lime(
    ...     jax.random.key(0), predict_fn, image, target=1, segments=segments, samples=16, baseline=0, ridge=0
    ... )
    >>> [round(value, 2) for value in attribution[0].tolist()]
    [0.75, 0.25]
    """
    check_positive(samples=samples)
    if kernel_width <= 0 or ridge < 0:
        raise InputError(f"kernel_width must be positive and ridge non-negative; got {kernel_width} and {ridge}.")
    image = convert_image(image)
    labels = _compute_segment_labels(np.asarray(image), _DEFAULT_SEGMENT_COUNT if segments is None else segments)
    segment_count = int(labels.max()) + 1
    if baseline is None:
        sums = jax.ops.segment_sum(image.reshape(labels.size, -1), labels.ravel(), segment_count)
        baseline = (sums / np.bincount(labels.ravel())[:, None])[labels]

    visible = np.array(jax.random.bernoulli(key, shape=(samples, segment_count)), np.float64)
    visible[0] = 1
    probabilities = predict_blends(predict_fn, image, baseline, labels, visible, target, chunk_size)
    distances = 1 - np.sqrt(visible.mean(axis=1))
    weights = np.exp(-0.5 * (distances / kernel_width) ** 2)
    regression = Ridge(alpha=ridge).fit(visible, np.asarray(probabilities), sample_weight=weights)
    return jnp.asarray(regression.coef_[labels], jnp.float32)


def _compute_segment_labels(
    image: np.ndarray, segments: int | np.integer | np.ndarray | Array
) -> Int[np.ndarray, "height width"]:
    """Returns consecutive segment labels from 0, running SLIC if `segments` is a count."""
    if np.ndim(segments) == 0:
        check_positive(segments=int(segments))
        # SLIC's default compactness, 10, is for Lab colors. Images without three channels stay in 0..1.
        segments = slic(image / 255, n_segments=int(segments), compactness=10 if image.shape[2] == 3 else 0.1, sigma=1)
    if np.shape(segments) != image.shape[:2]:
        raise InputError(f"segments must have the image's shape, {image.shape[:2]}; got {np.shape(segments)}.")
    return np.unique_inverse(segments).inverse_indices.reshape(image.shape[:2]).astype(np.int32)
