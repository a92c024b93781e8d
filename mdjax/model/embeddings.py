"""An image's embedding: the pooled backbone features of some classifiers, concatenated, with unit length."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from mdjax.config import ClassifierConfig, Config

Embeddings = Float[np.ndarray, "images features"]


def select_embedding_classifiers(config: Config, classifier: str | None = None) -> list[ClassifierConfig]:
    """Returns the classifier named `classifier` or, for None, those of the default embedding.

    The default takes the diagnosis classifiers whose backbone was fine-tuned, or all of them if none was. Next to
    fine-tuned features, frozen ones add width and retrieve no more lesions.
    """
    if classifier is not None:
        return config.select_classifiers(classifier)
    candidates = [settings for settings in config.classifiers if settings.target == "label"] or list(config.classifiers)
    return [settings for settings in candidates if settings.frozen_stages != "all"] or candidates


def concatenate_embeddings(components: Sequence[Embeddings]) -> Embeddings:
    """Returns float32 rows of unit length, whose dot product is the mean of the components' cosine similarities.

    >>> concatenate_embeddings([np.array([[30.0, 30.0]]), np.array([[2.0, -2.0]])])
    array([[ 0.5,  0.5,  0.5, -0.5]], dtype=float32)
    """
    return normalize_rows(np.hstack([normalize_rows(component) for component in components])).astype(np.float32)


def normalize_rows(rows: Embeddings) -> Embeddings:
    """Scales each row to unit length. A row of zeros, which a ReLU can give, stays zero."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
