"""Finds the labeled lesions of a reference data set whose embeddings are nearest to an image's."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from PIL import Image

from mdjax.data.images import ImageArray
from mdjax.data.near_duplicates import THUMBNAIL_SIZE, compute_descriptor
from mdjax.data.overlap import match_lesions
from mdjax.model.embeddings import Embeddings
from mdjax.system.checksums import hash_file

DEFAULT_NEIGHBOR_COUNT = 6
COPY_SIMILARITY = 1 - 1e-5
"""Equal pixels reach this despite rounding. It finds the copies that have too little texture for a descriptor."""


class Reference(NamedTuple):
    """A labeled data set, as from `read_reference`."""

    name: str
    examples: pd.DataFrame
    """Checked examples, with `label`, a `group` for each lesion, and no patient ids."""
    embeddings: Embeddings
    """A row for each of `examples`."""


class Neighbor(NamedTuple):
    image: str
    label: str
    similarity: float
    """The cosine similarity of the embeddings, from -1 to 1."""
    path: str


class NeighborSearch(NamedTuple):
    """The neighbors of one image, and what they were selected from."""

    reference_name: str
    neighbors: list[Neighbor]
    """The most similar image of each of the most similar lesions, by descending similarity."""
    lesion_counts: dict[str, int]
    """The number of searched lesions by label, in descending order."""
    excluded_images: list[str]
    """The ids of the image's copies, and of the other images of their lesions."""


def find_neighbors(
    reference: Reference, embedding: Float[np.ndarray, " features"], image: ImageArray, path: Path | None, count: int
) -> NeighborSearch:
    """Returns at most `count` neighbors of `image`, whose file, if it has one, is `path`.

    A lesion that has a copy of the image, by content or by name, is excluded: its label is the image's own, and would
    look like independent support for the decision.
    """
    examples = reference.examples.assign(similarity=np.clip(reference.embeddings @ embedding, -1, 1))
    copies = pd.concat([_create_query_example(image, path), examples[examples["similarity"] >= COPY_SIMILARITY]])
    is_excluded = match_lesions(examples, copies)
    lesions = examples[~is_excluded & examples["similarity"].notna()]
    lesions = lesions.sort_values("similarity", ascending=False, kind="stable").drop_duplicates("group")
    return NeighborSearch(
        reference.name,
        list(map(Neighbor._make, lesions[list(Neighbor._fields)].head(count).itertuples(index=False))),
        {str(label): lesion_count for label, lesion_count in lesions["label"].value_counts().items()},
        examples.loc[is_excluded, "image"].tolist(),
    )


def _create_query_example(image: ImageArray, path: Path | None) -> pd.DataFrame:
    """Returns the one row that `match_lesions` needs. An array has no name or digest to match."""
    gray = Image.fromarray(image).convert("L").convert("F")
    thumbnail = gray.resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.BICUBIC, reducing_gap=3)
    row = dict.fromkeys(("image", "path", "digest", "lesion", "patient"), "")
    if path is not None:
        row |= {"image": path.stem, "path": str(path), "digest": hash_file(path)}
    return pd.DataFrame([row]).assign(sketch=[compute_descriptor(np.asarray(thumbnail), (gray.height, gray.width))])
