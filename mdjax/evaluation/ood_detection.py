"""Out-of-distribution detection: lower limits on image quality and on similarity to the training embeddings."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

MAX_REJECTION_RATE = 0.02
DEGRADED_BELOW_MEDIAN_RATIO = 0.4
MIN_DEGRADED_ALLOWANCE = 2
"""This many degraded images are rejected even if they exceed `MAX_REJECTION_RATE` of a small split."""
_DEGRADATION_MEASURES = ("brightness", "contrast", "sharpness", "familiarity")
MAX_COMPONENTS = 64
MAX_FIT_ROWS = 5000
MAX_CROSS_FITTED_ROWS, FOLD_COUNT = 1000, 5
"""A Gaussian overfits so few rows, and their validation split is too small to set the familiarity limit alone."""
MAX_FEATURES = 4096
"""Wider embeddings are subsampled with a constant stride."""

Embeddings = Float[Any, "images features"]
"""A NumPy array or a JAX array, which may be traced."""


class Check(NamedTuple):
    """How the lower limit of one measure is fitted, and the flag that a value below it sets."""

    flag: str
    margin: float
    """The limit is this fraction of the lowest inlier value, so that only distant outliers are rejected."""
    allowance: float = 1 / 12
    """The fraction of `MAX_REJECTION_RATE` that this check may use."""
    max_limit: float = np.inf
    """A value that passes regardless of the training data."""


CHECKS = {
    "brightness": Check("too_dark", 0.6),
    "contrast": Check("blank", 0.7),
    "sharpness": Check("blurred", 0.75),
    "side": Check("too_small", 0.4),
    # A segmenter may predict a mask on bare skin, and the faintest real lesions have similar contrast.
    "lesion_contrast": Check("no_lesion", 1.0, allowance=1 / 2, max_limit=20),
    "familiarity": Check("unfamiliar", 0.98),
    "resemblance": Check("unfamiliar", 0.8),
}
REJECTION_REASONS = {
    "too_dark": "The picture is far too dark.",
    "blank": "The picture is nearly blank.",
    "blurred": "The picture is blurred.",
    "too_small": "The picture has too few pixels, or is too narrow.",
    "no_lesion": "No lesion stands out from the skin.",
    "unfamiliar": "The picture is unlike the dermoscopy that the model learned from.",
    "empty_mask": "No lesion was found.",
    "no_score": "The model gave no score.",
    "unreadable": "The file cannot be read.",
}
"""The flags that make a decision `cannot_assess`."""


class OodDetector(NamedTuple):
    """A Gaussian over the backbone's standardized features (probabilistic PCA), and a limit for each of `CHECKS`.

    The methods compute with the array library of `embeddings`: NumPy, or JAX, also under `jit`.
    The field names are array names in `weights.safetensors`.
    """

    mean: Float[np.ndarray, " features"]
    deviation: Float[np.ndarray, " features"]
    axes: Float[np.ndarray, "components features"]
    variances: Float[np.ndarray, " components+1"]
    """The variance along each principal axis, followed by the isotropic residual variance."""
    limits: Float[np.ndarray, " checks"]

    def compute_inverse_mahalanobis(self, embeddings: Embeddings) -> Float[Any, " images"]:
        """Returns the inverse Mahalanobis distance, scaled to be near 1 for a training image, or 0 for NaN input."""
        xp = embeddings.__array_namespace__()
        standardized = (_subsample_features(embeddings) - self.mean[None]) / self.deviation[None]
        projections = _matmul(standardized, self.axes.T)
        squared_residual = xp.sum((standardized - _matmul(projections, self.axes)) ** 2, axis=1, keepdims=True)
        squared_components = xp.concat([projections**2, squared_residual], axis=1)
        squared_distance = xp.sum(squared_components / self.variances[None], axis=1) / len(self.mean)
        return xp.nan_to_num(1 / xp.sqrt(squared_distance + 1e-12))

    def compute_cosine_similarity(self, embeddings: Embeddings) -> Float[Any, " images"]:
        """Returns the cosine similarity to the training mean, clipped at 0.

        It is the best detector of non-dermoscopic images, but only on a pretrained backbone's features.
        """
        xp = embeddings.__array_namespace__()
        embeddings = _subsample_features(embeddings)
        norm_products = xp.linalg.norm(embeddings, axis=1) * xp.linalg.norm(self.mean)
        return xp.maximum(_matmul(embeddings, self.mean) / (norm_products + 1e-12), 0)

    def compute_measures(self, quality: Mapping[str, Any], embeddings: Embeddings) -> dict[str, Float[Any, " images"]]:
        """Returns `quality` with the two embedding measures of `CHECKS` added."""
        return {
            **quality,
            "familiarity": self.compute_inverse_mahalanobis(embeddings),
            "resemblance": self.compute_cosine_similarity(embeddings),
        }

    def compute_rejection_flags(
        self, quality: Mapping[str, Any], embeddings: Embeddings
    ) -> dict[str, Bool[Any, " images"]]:
        """Returns, for each flag of `CHECKS`, which images have a measure below its limit. NaN sets no flag."""
        measures = self.compute_measures(quality, embeddings)
        flags: dict[str, Any] = {}
        for (name, check), limit in zip(CHECKS.items(), self.limits, strict=True):
            flags[check.flag] = (measures[name] < limit) | flags.get(check.flag, False)
        return flags


def fit_ood_detector(
    quality: Mapping[str, np.ndarray],
    embeddings: Embeddings,
    train_indices: np.ndarray,
    validation_indices: np.ndarray,
    *,
    empty: np.ndarray,
    extra_embeddings: Embeddings | None = None,
) -> OodDetector:
    """Fits the Gaussian on the training rows and any `extra_embeddings`, and the limits on both splits.

    `empty` is true for rows with an empty mask. Counting those, the detector rejects at most `MAX_REJECTION_RATE` of
    the validation rows, or up to `MIN_DEGRADED_ALLOWANCE` degraded images if that is more.
    """
    train_indices = train_indices[:: 1 + len(train_indices) // MAX_FIT_ROWS]
    features = train_features = _subsample_features(embeddings)[train_indices]
    if extra_embeddings is not None:
        features = np.concatenate([features, _subsample_features(extra_embeddings)])
    detector = _fit_gaussian(features)

    def compute_split_measures(indices: np.ndarray) -> dict[str, np.ndarray]:
        return detector.compute_measures(
            {name: values[indices] for name, values in quality.items()}, embeddings[indices]
        )

    train_measures = compute_split_measures(train_indices)
    if FOLD_COUNT <= len(train_indices) <= MAX_CROSS_FITTED_ROWS:
        train_measures["familiarity"] = _compute_out_of_fold_familiarity(train_features)
    train_limits, validation_limits = (
        # If a train-only source's empty masks could use up the budget, its single worst image would set every limit.
        _fit_limits(train_measures, empty[train_indices], shares_budget=False),
        _fit_limits(compute_split_measures(validation_indices), empty[validation_indices], shares_budget=True),
    )
    limits = np.minimum(train_limits, validation_limits).clip(0, [check.max_limit for check in CHECKS.values()])
    return detector._replace(limits=np.nan_to_num(limits * (1 - 1e-6)).astype(np.float32))


def _fit_gaussian(features: Float[np.ndarray, "images features"]) -> OodDetector:
    """Returns a detector without limits."""
    mean, std = features.mean(axis=0), features.std(axis=0)
    std += 0.1 * std.mean() + 1e-6  # A feature that is constant in training must not dominate the distance.
    _, singular_values, axes = np.linalg.svd((features - mean) / std, full_matrices=False)
    rank = min(MAX_COMPONENTS, len(singular_values) // 4)
    variances = singular_values**2 / len(features)
    variances = np.append(variances[:rank], variances[rank:].sum() / (len(mean) - rank)) + 1e-6
    return OodDetector(mean, std, axes[:rank], variances.astype(np.float32), np.zeros(0))


def _compute_out_of_fold_familiarity(features: Float[np.ndarray, "images features"]) -> Float[np.ndarray, " images"]:
    """Scores each row with a Gaussian of the other folds. Folds are contiguous, as a lesion's images often are."""
    folds = np.array_split(np.arange(len(features)), FOLD_COUNT)
    return np.concatenate(
        [_fit_gaussian(np.delete(features, fold, axis=0)).compute_inverse_mahalanobis(features[fold]) for fold in folds]
    )


def _fit_limits(measures: Mapping[str, np.ndarray], empty: np.ndarray, *, shares_budget: bool) -> list[float]:
    """Returns the limits for one split. If it `shares_budget`, empty masks and degraded images count as rejections."""
    rejection_budget = int(MAX_REJECTION_RATE * len(empty)) - shares_budget * empty.sum()
    measures = {name: values[~empty | empty.all()] for name, values in measures.items()}
    degraded_rows = _find_degraded_rows(measures)[: max(rejection_budget, MIN_DEGRADED_ALLOWANCE)]
    remaining_budget = max(rejection_budget - shares_budget * len(degraded_rows), 0)
    # An undefined measure is NaN, which sorts last. If every value is NaN, the limit becomes 0.
    return [
        check.margin * np.sort(np.delete(measures[name], degraded_rows))[int(remaining_budget * check.allowance)]
        for name, check in CHECKS.items()
    ]


def _matmul(left: Any, right: Any) -> Any:
    """Multiplies in full precision. JAX defaults to TF32 or bfloat16 on accelerators, which could change a flag."""
    xp = left.__array_namespace__()
    # `@` would wake OpenBLAS's threads, which then spin beside the next batch's networks.
    return np.einsum("ij,j...->i...", left, right) if xp is np else xp.matmul(left, right, precision="highest")


def _subsample_features(embeddings: Embeddings) -> Embeddings:
    return embeddings[:, :: math.ceil(embeddings.shape[1] / MAX_FEATURES)]


def _find_degraded_rows(measures: Mapping[str, np.ndarray]) -> np.ndarray:
    """Returns the rows far below the median, worst first, so that one black image does not lower every limit."""
    ratios = [measures[name] / (np.median(measures[name]) + 1e-9) for name in _DEGRADATION_MEASURES]
    min_ratios = np.min(ratios, axis=0)
    return np.argsort(min_ratios)[: min(np.sum(min_ratios < DEGRADED_BELOW_MEDIAN_RATIO), len(min_ratios) // 2)]
