"""Estimates the rotation, scale and translation between two images of a lesion. A point is column + 1j * row.

Two round lesions overlap at any angle, so only high-frequency texture is matched, in the lesion and the nearby skin.
"""

from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, UInt8
from scipy import fft, ndimage, optimize

MIN_MATCH_SCORE = 0.25
"""Different HAM10000 lesions score up to 0.1, and different synthetic lesions, with their sharp contours, 0.2."""

_PATCH_RADIUS = 1.5  # In lesion radii.
_ANGLES, _ZOOMS = np.arange(60) * np.pi / 30, np.geomspace(0.72, 1.4, 7)
_COARSE_SIZE, _FINE_SIZE, _CANDIDATE_COUNT = 48, 96, 3

RgbImage = UInt8[np.ndarray, "height width 3"]
Mask = Bool[np.ndarray, "height width"]
Plane = Float[np.ndarray, "rows columns"]


class Alignment(NamedTuple):
    """A similarity transform: the point z of the earlier image is `factor * z + shift` in the later one."""

    factor: complex
    shift: complex
    match: float
    """The normalized correlation of the aligned textures."""

    def pull_back(self, later: np.ndarray, shape: tuple[int, ...]) -> Plane:
        """Resamples one channel of the later image on the earlier image's grid, with NaN out of bounds."""
        rows, columns = np.indices(shape[:2])
        return _interpolate(later.astype(np.float32), self.factor * (columns + 1j * rows) + self.shift)


class _Patch(NamedTuple):
    """An image's texture, filtered for a sampling interval of `step` pixels, and the center of its lesion."""

    texture: Plane
    center: complex
    step: float

    def sample(self, size: int, factor: complex = 1, offset: complex = 0) -> Plane:
        rows, columns = np.indices((size, size)) - (size - 1) / 2
        grid = columns + 1j * rows
        values = np.nan_to_num(_interpolate(self.texture, self.center + self.step * factor * (grid - offset)))
        return values * (np.abs(grid) < size / 2)


def align_images(
    before: RgbImage, before_mask: Mask, after: RgbImage, after_mask: Mask, zoom: float | None = None
) -> Alignment:
    """Returns the transform from `before` to `after` that best aligns their textures. Neither mask may be empty.

    `zoom` is the number of pixels of `after` per pixel of `before`, or None to estimate it.
    """
    (before_center, radius), (after_center, after_radius) = map(_measure_lesion, (before_mask, after_mask))
    scale = zoom or after_radius / radius

    def create_patches(size: int) -> tuple[_Patch, _Patch]:
        step = 2 * _PATCH_RADIUS * radius / size
        return _Patch(_extract_texture(before, step), before_center, step), _Patch(
            _extract_texture(after, step * scale), after_center, step * scale
        )

    candidates = _search_coarse_grid(*create_patches(_COARSE_SIZE), [1.0] if zoom else _ZOOMS)
    earlier, later = create_patches(_FINE_SIZE)
    reference = earlier.sample(_FINE_SIZE)

    def unpack_parameters(parameters: np.ndarray) -> tuple[complex, complex]:
        """Returns (factor, offset). One unit of any parameter moves the patch boundary by about one sample."""
        return np.exp(complex(parameters[0] * (not zoom), parameters[1]) / (_FINE_SIZE / 2)), complex(*parameters[2:])

    def refine_candidate(factor: complex, offset: complex) -> optimize.OptimizeResult:
        start = np.array([np.log(factor) * _FINE_SIZE / 2, offset * _FINE_SIZE / _COARSE_SIZE]).view(float)
        options = {"initial_simplex": start + np.eye(5, 4, -1), "xatol": 0.1, "fatol": 1e-3}
        return optimize.minimize(
            lambda parameters: (
                -_compute_correlation(reference, later.sample(_FINE_SIZE, *unpack_parameters(parameters)))
            ),
            start,
            method="Nelder-Mead",
            options=options,
        )

    best = min((refine_candidate(*start) for start in candidates), key=lambda result: result.fun)
    factor, offset = unpack_parameters(best.x)
    return Alignment(
        scale * factor, after_center - scale * factor * (before_center + earlier.step * offset), -float(best.fun)
    )


def _search_coarse_grid(
    earlier: _Patch, later: _Patch, zooms: Float[np.ndarray, " zooms"] | list[float]
) -> list[tuple[complex, complex]]:
    """Returns the best factors of a grid search, each with its best offset from FFT cross-correlation."""
    factors = [zoom * np.exp(1j * angle) for zoom, angle in product(zooms, _ANGLES)]
    patches = np.stack([later.sample(_COARSE_SIZE, factor) for factor in factors])
    patches /= np.linalg.norm(patches, axis=(1, 2), keepdims=True) + 1e-9
    scores = fft.irfft2(fft.rfft2(earlier.sample(_COARSE_SIZE)) * fft.rfft2(patches).conj()).reshape(len(factors), -1)
    rows, columns = np.meshgrid(*[fft.fftfreq(_COARSE_SIZE, 1 / _COARSE_SIZE)] * 2, indexing="ij")
    offsets = (columns + 1j * rows).ravel()
    scores[:, np.abs(offsets) > _COARSE_SIZE / 5] = -np.inf
    return [
        (factors[index], offsets[scores[index].argmax()])
        for index in np.argsort(-scores.max(axis=1))[:_CANDIDATE_COUNT]
    ]


def _measure_lesion(mask: Mask) -> tuple[complex, float]:
    """Returns the centroid of `mask`, and the radius of a disk of equal area."""
    rows, columns = np.nonzero(mask)
    return complex(columns.mean(), rows.mean()), max(np.sqrt(len(rows) / np.pi), 8.0)


def _extract_texture(image: RgbImage, step: float) -> Plane:
    """Band-passes `image` and normalizes local contrast, so that the contour does not outweigh skin lines."""
    gray = ndimage.gaussian_filter(np.log(image.mean(axis=-1, dtype=np.float32) + 8), 0.6 * step)
    texture = gray - ndimage.uniform_filter(gray, 1 + 2 * round(2 * step))
    # A single high-pass filter would leave a ring at a smooth contour.
    texture -= ndimage.uniform_filter(texture, 1 + 2 * round(2 * step))
    return texture / np.sqrt(ndimage.uniform_filter(texture**2, 1 + 2 * round(4 * step)).clip(0) + 1e-6)


def _interpolate(plane: Plane, points: np.ndarray) -> Plane:
    return ndimage.map_coordinates(plane, [points.imag, points.real], order=1, cval=np.nan)


def _compute_correlation(first: Plane, second: Plane) -> float:
    """Returns the cosine similarity. Pixels outside either image are 0, which lowers it."""
    return float(np.vdot(first, second) / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-9))
