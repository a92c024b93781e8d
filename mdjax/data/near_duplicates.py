"""Detects an image that was re-encoded, resized, recolored, flipped, rotated or cropped.

A descriptor is a perceptual hash followed by keypoints, best first. Its prefix is the signature that a model stores,
so a match always compares one image's whole descriptor with another's signature.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int, UInt8
from PIL import Image
from scipy.ndimage import gaussian_filter

from mdjax.data.hamming_search import find_close_codes
from mdjax.data.keypoints import KEYPOINT, MAX_KEYPOINTS, detect_keypoints, match_keypoints

THUMBNAIL_SIZE = 96
"""The height and width of the thumbnail that `compute_descriptor` takes."""

Pairs = Int[np.ndarray, "pairs 2"]

_HASH_BYTES = 32
_MIN_IMAGE_SIZE = 32
_SIGNATURE_KEYPOINTS = 15
_MIN_SEPARATION = 14  # In 255ths of the image. Closer keypoints would be the same evidence twice.
_SIGNATURE, _DESCRIPTOR = (
    np.dtype([("hash", "u1", _HASH_BYTES), ("keypoints", KEYPOINT, count)])
    for count in (_SIGNATURE_KEYPOINTS, 3 * MAX_KEYPOINTS + _SIGNATURE_KEYPOINTS)
)

# Models of every format store the hashes, so these constants are fixed.
_HASH_IMAGE_SIZE = 32
_MAX_HASH_DISTANCE = 32
# The Lanczos matrix that resamples the central 60% of an axis to 16 pixels.
_OFFSETS = (np.arange(_HASH_IMAGE_SIZE) + 0.5 - 0.2 * _HASH_IMAGE_SIZE) / 1.2 - (np.arange(16) + 0.5)[:, None]
_CENTER_RESAMPLING = (np.sinc(_OFFSETS) * np.sinc(_OFFSETS / 3) * (np.abs(_OFFSETS) < 3)).astype(np.float32)

Hashes = UInt8[np.ndarray, "images 32"]


def compute_descriptor(thumbnail: Float[np.ndarray, "size size"], shape: tuple[int, int]) -> bytes:
    """Describes an image of (height, width) `shape` from its upright grayscale `thumbnail`. Empty if it is tiny."""
    if min(shape) < _MIN_IMAGE_SIZE:
        return b""
    if min(shape) < THUMBNAIL_SIZE:  # In an enlarged thumbnail, keypoints cannot tell texture from a smooth contour.
        return _compute_hash(thumbnail)
    # Exports stretch images to a square, before or after they rotate them, so both shapes are described.
    # A square image may have been either landscape or portrait.
    aspect_ratio = float(np.clip(shape[1] / shape[0], 1 / 3, 3))
    ratios = (aspect_ratio, 4 / 3, 3 / 4) if 0.9 < aspect_ratio < 1.1 else (aspect_ratio, 1)
    detections = [detect_keypoints(thumbnail, ratio) for ratio in ratios]
    selected = _select_signature(detections[:2])
    keypoints = np.concatenate([keypoints for keypoints, _ in detections])
    signature = keypoints[selected].tobytes().ljust(_SIGNATURE_KEYPOINTS * KEYPOINT.itemsize, b"\0")
    return _compute_hash(thumbnail) + signature + np.delete(keypoints, selected).tobytes()


def get_signature(descriptor: bytes) -> bytes:
    """Returns the prefix of `descriptor` that a model stores."""
    return descriptor[: _SIGNATURE.itemsize]


def match_signatures(descriptors: Sequence[bytes], signatures: Sequence[bytes]) -> Pairs:
    """Returns the indices of the `descriptors` and `signatures` that show one image. A hash alone is a signature."""
    queries, references = _unpack(descriptors, _DESCRIPTOR), _unpack(signatures, _SIGNATURE)
    by_hash = _match_hashes(queries["hash"], references["hash"])
    return np.vstack([by_hash, match_keypoints(queries["keypoints"], references["keypoints"])])


def find_near_duplicates(descriptors: Sequence[bytes], others: Sequence[bytes] | None = None) -> Pairs:
    """Returns the indices of copies of one image in `descriptors` and `others`, or else within `descriptors`."""
    if others is None:
        return np.unique(_match_within(descriptors), axis=0)
    # Either image may be the cropped one.
    pairs = np.vstack([match_signatures(descriptors, others), match_signatures(others, descriptors)[:, ::-1]])
    return np.unique(pairs, axis=0)


def _match_within(descriptors: Sequence[bytes]) -> Pairs:
    """The search returns only the closest copies, so the clusters that they form are matched again by one member."""
    pairs = np.sort(match_signatures(descriptors, descriptors), axis=1)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    representatives = np.setdiff1d(pairs[:, 0], pairs[:, 1])
    if len(representatives) < 2:
        return pairs
    return np.vstack([pairs, representatives[_match_within([descriptors[index] for index in representatives])]])


def _select_signature(detections: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[int]:
    """Returns indices into the concatenated keypoints: strong, central and distinct ones, of each shape in turn."""
    positions = np.concatenate([keypoints["position"] for keypoints, _ in detections]) @ np.array([1, 1j])
    priorities = np.concatenate([scores for _, scores in detections])
    priorities *= np.exp(-((np.abs(positions - (127.5 + 127.5j)) / 100) ** 4))
    shape_indices = np.repeat(range(len(detections)), [len(scores) for _, scores in detections])
    priorities = priorities * np.where(shape_indices == np.arange(len(detections))[:, None], 1, 1e-3)
    selected: list[int] = []
    while len(selected) < _SIGNATURE_KEYPOINTS and priorities.any():
        selected.append(int(priorities[len(selected) % len(detections)].argmax()))
        priorities *= np.abs(positions - positions[selected[-1]]) >= _MIN_SEPARATION
    return selected


def _unpack(records: Sequence[bytes], dtype: np.dtype) -> np.ndarray:
    """Truncates or pads each record to the size of `dtype`. Zeros match nothing."""
    return np.array(records, f"S{dtype.itemsize}").view(dtype)


def _compute_hash(thumbnail: Float[np.ndarray, "size size"]) -> bytes:
    """Returns a 256-bit perceptual hash of the center, or zeros, which match nothing, if it has too little texture.

    It is invariant to resizing and recoloring. Dermoscopy images all show a dark lesion in the center, so the hash
    encodes fine detail at a normalized contrast.
    """
    gray = np.asarray(Image.fromarray(thumbnail).resize((_HASH_IMAGE_SIZE, _HASH_IMAGE_SIZE), Image.Resampling.LANCZOS))
    detail = gray - gaussian_filter(gray, 1.0)
    contrast = np.sqrt(gaussian_filter(detail**2, 1.5) + 0.5**2)  # Under half a gray level, detail is rounding.
    # The sharpest edges are down-weighted, as any two round lesions share theirs.
    detail /= contrast * np.hypot(1, contrast / (6 * np.median(contrast)))
    has_texture = np.mean(np.abs(detail) > 0.25) > 0.25
    return np.packbits(has_texture & (_CENTER_RESAMPLING @ detail @ _CENTER_RESAMPLING.T > 0)).tobytes()


def _match_hashes(queries: Hashes, references: Hashes) -> Int[np.ndarray, "pairs 2"]:
    """Returns the indices of the `queries` and `references` that match under any flip or quarter rotation."""
    query_rows, reference_rows = (np.flatnonzero(hashes.any(axis=1)) for hashes in (queries, references))
    bits = np.unpackbits(queries[query_rows]).reshape(-1, 16, 16)
    variants = [grid[:, ::y_step, ::x_step] for grid in (bits, bits.mT) for y_step in (1, -1) for x_step in (1, -1)]
    codes = np.packbits(np.stack(variants, axis=1)).view("<u8").reshape(-1, 4)
    query_indices, reference_indices, _ = find_close_codes(
        codes, references[reference_rows].view("<u8"), _MAX_HASH_DISTANCE
    )
    return np.stack([query_rows[query_indices // len(variants)], reference_rows[reference_indices]], axis=1)
