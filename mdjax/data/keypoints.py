"""Detects blobs in a thumbnail, encodes each in 64 rotation- and scale-invariant bits, and matches images by them.

Blobs are the maxima of the Hessian's determinant in scale space, which is small along hairs and a vignette's boundary.
Models store these codes, so a change to any detection constant needs a new fingerprint prefix.
In matching, similar codes propose a pair of images, and one affine map must explain their positions.
"""

from itertools import combinations

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, UInt8, UInt64
from scipy import fft

from mdjax.data.hamming_search import find_close_codes

KEYPOINT = np.dtype([("code", "<u8"), ("position", "u1", 2)])
"""`position` is (row, column), in 255ths of the image's height and width."""

MAX_KEYPOINTS = 40

_SIGMAS = (1.1 * 2 ** (np.arange(8) / 3)).astype(np.float32)
_MAX_BLOBS = 64
_MIN_AMPLITUDE = 0.15  # In gray levels.
_MIN_PROMINENCE = 0.05  # Relative to the patch's standard deviation. Below it, the code describes a nearby edge.
_CONTOUR_CONTRAST = 70  # Relative to the image's median fine detail.

_RADII = np.geomspace(1.2, 5, 7)  # In units of the blob's sigma.
_POLAR_GRID = (_RADII[:, None] * np.exp(2j * np.pi * np.arange(24) / 24)).astype(np.complex64)
_RADIAL_BASIS = fft.dct(np.eye(len(_RADII), dtype=np.float32), axis=0)[:5]
# (radial, angular) frequencies of the coefficients whose signs are the code. (0, 1) sets the orientation.
_FREQUENCIES = np.array([(k, m) for k, stop in enumerate((8, 8, 8, 7, 5)) for m in range(1, stop)][1:])
_BIT_ORDER = np.arange(64) * 27 % 64  # Any run of bits then mixes robust low frequencies with high ones.
_IMAGINARY_BITS = np.packbits(64 - len(_FREQUENCIES) <= _BIT_ORDER).view("<u8")[0]

_CONTOUR_BIT = np.packbits(_BIT_ORDER == 10).view("<u8")[0]
"""Marks a patch that a sharp contour dominates. It replaces the real part of (1, 1), whose sign hardly varies."""

_MAX_PROPOSAL_DISTANCE = 12
_MAX_CANDIDATES = 8
_CHANCE_DISTANCE = 20  # The typical distance from a code to the closest one of an unrelated image.
_TRIPLES = np.array(list(combinations(range(6), 3)))  # Of the six best matches.
_MAX_POSITION_ERROR = 5  # In 255ths of the image.
_CENTER_RADIUS = 75
_MAX_SCALE = 2.5
_MAX_STRETCH = 3.3  # Positions are relative to each side, so rotating a 16:9 image stretches them by (16 / 9) ** 2.
_MIN_SCORE = 12
_MIN_TEXTURE_SCORE = 30
_MIN_CENTRAL_SCORE = 12
_BATCH_SIZE = 1024


def detect_keypoints(thumbnail: Float[np.ndarray, "size size"], aspect_ratio: float) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `KEYPOINT`s of `thumbnail`, stretched to a width / height of `aspect_ratio`, and their priorities."""
    pyramid = _build_scale_space(thumbnail, aspect_ratio)
    (levels, rows, columns), amplitudes = _find_blobs(pyramid)
    patches = _sample_patches(pyramid, levels, rows, columns)

    contrasts = patches.std(axis=(1, 2)) + 1e-3
    prominences = amplitudes / contrasts
    is_contour = contrasts > _CONTOUR_CONTRAST * np.median(np.abs(pyramid[0, ::3, ::3] - pyramid[2, ::3, ::3]))
    scores = amplitudes**0.5 * prominences * np.where(is_contour, 0.3, 1)
    order = np.argsort(-scores, kind="stable")
    order = order[prominences[order] > _MIN_PROMINENCE][:MAX_KEYPOINTS]

    keypoints = np.empty(len(order), KEYPOINT)
    keypoints["code"] = _encode_patches(patches[order]) & ~_CONTOUR_BIT | is_contour[order] * _CONTOUR_BIT
    keypoints["position"] = np.round(255 * (np.stack([rows, columns], axis=1)[order] + 0.5) / pyramid.shape[1:])
    # Blobs of the middle levels stay within the pyramid when a copy is zoomed in or out.
    return keypoints, scores[order] * np.exp(-(((levels[order] - 4.2) / 4) ** 2))


def _mirror_codes(codes: UInt64[np.ndarray, "*shape"]) -> UInt64[np.ndarray, "*shape"]:
    """Returns the codes of the mirrored patches, whose Fourier coefficients are the complex conjugates."""
    return codes ^ _IMAGINARY_BITS


def _build_scale_space(thumbnail: np.ndarray, aspect_ratio: float) -> Float[np.ndarray, "levels rows columns"]:
    """Resizes at a constant area and blurs by each of `_SIGMAS`, both in the cosine basis."""
    shape = [fft.next_fast_len(round(len(thumbnail) * aspect_ratio**power)) for power in (-0.5, 0.5)]
    rows, columns = (
        np.exp(-0.5 * (_SIGMAS[:, None] * np.pi / size * np.arange(min(size, len(thumbnail)), dtype=np.float32)) ** 2)
        for size in shape
    )
    spectrum = fft.dctn(thumbnail, norm="forward")[: shape[0], : shape[1]]
    return fft.idctn(spectrum * rows[:, :, None] * columns[:, None], s=shape, axes=(1, 2), norm="forward")


def _find_blobs(pyramid: np.ndarray) -> tuple[Float[np.ndarray, "3 blobs"], Float[np.ndarray, " blobs"]]:
    """Returns the sub-pixel (level, row, column) and the amplitude of the strongest blobs."""
    # Offsets into the flat array are twice as fast as slices of each axis. What wraps around lies in the margin.
    height, width = pyramid.shape[1:]
    strides = np.array([height * width, width, 1])
    center = pyramid.ravel()[strides[0] :]
    above, below = np.roll(center, width), np.roll(center, -width)
    d_y, d_yy = below - above, below + above - 2 * center
    d_xx = center[2:] + center[:-2] - 2 * center[1:-1]
    response = np.zeros_like(pyramid)
    flat = response.ravel()
    flat[strides[0] + 1 : -1] = d_yy[1:-1] * d_xx - np.square((d_y[2:] - d_y[:-2]) / 4)
    response *= _SIGMAS[:, None, None] ** 4

    maxima = flat[strides[0] :]
    for stride in strides:  # A 3x3x3 maximum filter, several times faster than SciPy's.
        maxima = np.maximum(np.maximum(maxima[: -2 * stride], maxima[stride:-stride]), maxima[2 * stride :])
    start = strides[0] + strides.sum()
    peaks = start + np.flatnonzero(flat[start : -strides.sum()] == maxima)
    levels, rows, columns = np.unravel_index(peaks, pyramid.shape)
    margins = np.minimum.reduce([rows, columns, height - 1 - rows, width - 1 - columns])
    peaks = peaks[(margins > 3.5 * _SIGMAS[levels]) & (flat[peaks] > _MIN_AMPLITUDE**2)]
    peaks = peaks[np.argsort(-flat[peaks], kind="stable")[:_MAX_BLOBS]]

    before, peak, after = flat[peaks - strides[:, None]], flat[peaks], flat[peaks + strides[:, None]]
    vertices = (after - before) / (2 * ((peak - before) + (peak - after)) + 1e-9)
    return np.array(np.unravel_index(peaks, pyramid.shape), np.float32) + vertices, np.sqrt(peak)


def _sample_patches(
    pyramid: np.ndarray, levels: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> Float[np.ndarray, "blobs radii angles"]:
    """Samples `_POLAR_GRID` bilinearly, two levels finer than each blob. `map_coordinates` would double the cost."""
    height, width = pyramid.shape[1:]
    levels, rows, columns = (values[:, None, None] for values in (levels, rows, columns))
    sigmas = _SIGMAS[0] * 2 ** (levels / 3)
    y = (rows + sigmas * _POLAR_GRID.imag).clip(0, height - 1.001)
    x = (columns + sigmas * _POLAR_GRID.real).clip(0, width - 1.001)
    top, left = np.floor(y), np.floor(x)
    indices = ((np.round(levels - 2).clip(0) * height + top) * width + left).astype(np.intp)
    corners = [pyramid.ravel()[offset:].take(indices) for offset in (0, 1, width, width + 1)]
    upper, lower = (first + (x - left) * (second - first) for first, second in (corners[:2], corners[2:]))
    return upper + (y - top) * (lower - upper)


def _encode_patches(patches: Float[np.ndarray, "blobs radii angles"]) -> UInt64[np.ndarray, " blobs"]:
    """Returns the signs of the polar Fourier coefficients, after each patch is rotated to its mean gradient."""
    spectra = fft.rfft(_RADIAL_BASIS @ patches)
    radial, angular = _FREQUENCIES.T
    coefficients = spectra[:, radial, angular] * np.exp(-1j * angular * np.angle(spectra[:, :1, 1]))
    isotropic = spectra[:, 1:, 0].real
    values = np.hstack([isotropic, coefficients.real, coefficients.imag])
    return np.packbits(np.take(values > 0, _BIT_ORDER, axis=1), axis=1).view("<u8")[:, 0]


def match_keypoints(queries: np.ndarray, references: np.ndarray) -> Int[np.ndarray, "pairs 2"]:
    """Returns the indices of the matching rows of two [images, keypoints] arrays of `KEYPOINT`, padded with zeros."""
    mirrored = references.copy()
    mirrored["code"] = _mirror_codes(references["code"])
    variants = np.concatenate([references, mirrored])
    matches = []
    pairs = _propose_pairs(queries, variants)
    for batch in np.array_split(pairs, len(pairs) // _BATCH_SIZE + 1):
        is_mirrored = batch[:, 1] >= len(references)
        is_match = _verify_pairs(queries[batch[:, 0]], variants[batch[:, 1]], is_mirrored)
        matches.append((batch - is_mirrored[:, None] * [0, len(references)])[is_match])
    return np.vstack(matches)


def _is_present(keypoints: np.ndarray) -> np.ndarray:
    return keypoints["position"][..., 0] > 0


def _propose_pairs(queries: np.ndarray, references: np.ndarray) -> Int[np.ndarray, "pairs 2"]:
    """Returns, for each query, the references whose codes are closest to the query's."""
    query_slots, reference_slots = np.nonzero(_is_present(queries)), np.nonzero(_is_present(references))
    query_indices, reference_indices, distances = find_close_codes(
        queries["code"][query_slots][:, None], references["code"][reference_slots][:, None], _MAX_PROPOSAL_DISTANCE
    )
    votes = pd.Series(_MAX_PROPOSAL_DISTANCE + 2 - distances)
    votes = votes.groupby([query_slots[0][query_indices], reference_slots[0][reference_indices]]).sum()
    candidates = votes.sort_values(ascending=False, kind="stable").groupby(level=0).head(_MAX_CANDIDATES)
    return candidates.index.to_frame().to_numpy(int)


def _verify_pairs(
    queries: np.ndarray, references: np.ndarray, is_mirrored: Bool[np.ndarray, " pairs"]
) -> Bool[np.ndarray, " pairs"]:
    """Returns whether one affine map explains enough evidence, counted in bits below `_CHANCE_DISTANCE`."""
    distances = np.bitwise_count(references["code"][:, :, None] ^ queries["code"][:, None])
    distances = np.where(_is_present(queries)[:, None], distances, 64)
    evidence = np.maximum(_CHANCE_DISTANCE - distances.min(axis=2).astype(np.int16), 0) * _is_present(references)
    rows = np.arange(len(queries))[:, None]
    targets = queries["position"][rows, distances.argmin(axis=2)]
    evidence *= ~_is_camera_artifact(references, targets)
    best_first = rows, np.argsort(-evidence, axis=1, kind="stable")
    references, targets, evidence = references[best_first], targets[best_first], evidence[best_first]

    inlier_evidence = _find_inliers(references["position"], targets, is_mirrored) * evidence[:, None]
    scores = np.sort(inlier_evidence, axis=-1)[..., :-3].sum(axis=-1)  # Any three matches fit some map.
    # Distinct lesions can share a smooth contour, and a ruler or caption near the border.
    is_texture = references["code"] & _CONTOUR_BIT == 0
    is_central = np.linalg.norm(references["position"] - 127.5, axis=-1) < _CENTER_RADIUS
    texture_scores, central_scores = (
        np.matvec(inlier_evidence, mask) for mask in (is_texture, is_texture & is_central)
    )
    is_match = (scores >= _MIN_SCORE) & (texture_scores >= _MIN_TEXTURE_SCORE) & (central_scores >= _MIN_CENTRAL_SCORE)
    return is_match.any(axis=1)


def _is_camera_artifact(references: np.ndarray, targets: np.ndarray) -> Bool[np.ndarray, "pairs points"]:
    """Marks the matches that stay in position while many others do not, as dust on the lens does."""
    is_stationary = np.abs(references["position"].astype(np.int16) - targets).max(axis=-1) <= 2
    counts = is_stationary.sum(axis=1)  # One or two lie at the center of any rotation or zoom.
    return is_stationary & ((counts > 2) & (counts < 0.8 * _is_present(references).sum(axis=1)))[:, None]


def _find_inliers(
    sources: UInt8[np.ndarray, "pairs points 2"],
    targets: UInt8[np.ndarray, "pairs points 2"],
    is_mirrored: Bool[np.ndarray, " pairs"],
) -> Bool[np.ndarray, "pairs triples points"]:
    """Fits an affine map to each of `_TRIPLES`, and returns the points that it explains if a copy could have it."""
    source_offsets, target_offsets = (
        np.subtract(points[:, None], points[:, _TRIPLES[:, :1]], dtype=np.float32) for points in (sources, targets)
    )
    edges = np.s_[:, np.arange(len(_TRIPLES))[:, None], _TRIPLES[:, 1:]]
    maps = _invert_matrices(source_offsets[edges]) @ target_offsets[edges]
    residuals = source_offsets @ maps - target_offsets
    areas = _compute_determinants(maps) * np.where(is_mirrored, -1, 1)[:, None]
    is_plausible = (areas > _MAX_SCALE**-2) & (areas < _MAX_SCALE**2)
    is_plausible &= np.square(maps).sum(axis=(-2, -1)) < (_MAX_STRETCH + 1 / _MAX_STRETCH) * areas
    return is_plausible[..., None] & (residuals[..., 0] ** 2 + residuals[..., 1] ** 2 <= _MAX_POSITION_ERROR**2)


def _compute_determinants(matrices: Float[np.ndarray, "*batch 2 2"]) -> Float[np.ndarray, "*batch"]:
    return matrices[..., 0, 0] * matrices[..., 1, 1] - matrices[..., 0, 1] * matrices[..., 1, 0]


def _invert_matrices(matrices: Float[np.ndarray, "*batch 2 2"]) -> Float[np.ndarray, "*batch 2 2"]:
    """Returns zeros for a singular matrix, where `np.linalg.inv` would raise for the whole batch."""
    determinants = _compute_determinants(matrices)[..., None, None]
    adjugates = matrices[..., ::-1, ::-1].mT * np.array([[1, -1], [-1, 1]], np.float32)
    return adjugates / np.where(determinants == 0, np.inf, determinants)
