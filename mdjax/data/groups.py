"""Groups the images that share a patient, a lesion or a source image. No split may divide a group."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mdjax.data.details import normalize_id
from mdjax.data.near_duplicates import find_near_duplicates
from mdjax.data.source_names import compute_source_keys
from mdjax.system.checksums import hash_file


def get_identity_keys(examples: pd.DataFrame) -> pd.Series:
    """Returns the non-empty identifiers of each row as "kind:value", indexed by the row's position."""
    examples = examples.reset_index(drop=True)
    ids = {
        "digest": get_digests(examples),
        # ISIC 2019 holds smaller copies of older images.
        "image": examples["image"].str.replace(r"(?i)_downsampled$", "", regex=True),
        "lesion": examples["lesion"],
        "patient": examples["patient"],
        "copy": examples.get("copy_of", pd.Series(dtype=str)).fillna(""),
    }
    return pd.concat([f"{kind}:" + normalize_ids(values[values != ""]) for kind, values in ids.items()])


def get_digests(examples: pd.DataFrame) -> pd.Series:
    """Returns the SHA-256 of each file, computed here unless `check_data` has added it."""
    return examples["digest"] if "digest" in examples else examples["path"].map(hash_file)


def normalize_ids(ids: pd.Series) -> pd.Series:
    """Returns `ids` case-folded and without leading zeros, which spreadsheets drop."""
    return ids.map(normalize_id).astype(str)


def find_groups(examples: pd.DataFrame) -> NDArray[np.str_]:
    """Returns the group of each row: the smallest image id that shared patients, lesions or copies connect it to."""
    keys = get_identity_keys(examples)
    return _label_components(examples, keys.index.to_numpy(), len(examples) + pd.factorize(keys)[0]).to_numpy()


def find_copies(examples: pd.DataFrame) -> pd.Series:
    """Returns, for each row, the smallest image id among its copies by content or by name, or "" if it has none.

    Identical files alone do not count: like explicit ids they are certain, while copies are inferred.
    """
    distinct = np.flatnonzero(~examples["digest"].duplicated())
    starts, ends = distinct[find_near_duplicates(get_descriptors(examples.iloc[distinct]))].T
    sources = compute_source_keys(examples)
    source_nodes = len(examples) + pd.factorize(sources)[0]
    labels = _label_components(examples, np.append(starts, sources.index), np.append(ends, source_nodes))
    return labels.where(examples["digest"].groupby(labels).transform("nunique") > 1, "")


def describe_grouping(examples: pd.DataFrame) -> str:
    """Returns one sentence that states how the checked `examples` are grouped, for a report."""
    total = len(examples)
    counts = {kind: int((examples[kind] != "").sum()) for kind in ("patient", "lesion")}
    criteria = [f"{kind} id ({count:,} of {total:,} images)" for kind, count in counts.items() if count]
    copy_count = (examples["digest"].duplicated(keep=False) | (examples["copy_of"] != "")).sum()
    criteria.append(f"copies, recognized by content or file name ({copy_count:,} images)")
    sentence = f"Images are grouped by {' and by '.join(criteria)}"
    if missing_count := (examples[["patient", "lesion"]] == "").all(axis=1).sum():
        sentence += f"; {missing_count:,} have no lesion or patient id, so their lesions may be in several splits"
    return sentence + "."


def get_descriptors(examples: pd.DataFrame) -> list[bytes]:
    """Returns the near-duplicate descriptor of each row, which is empty unless `check_data` has decoded it."""
    return [value if isinstance(value, bytes) else b"" for value in examples.get("sketch", [b""] * len(examples))]


def _label_components(examples: pd.DataFrame, starts: NDArray[np.int_], ends: NDArray[np.int_]) -> pd.Series:
    """Returns the smallest image id in each row's connected component. Nodes past the last row are shared keys."""
    node_count = max(len(examples), ends.max(initial=0) + 1)
    graph = coo_array((np.ones(len(starts)), (starts, ends)), shape=(node_count, node_count))
    component = connected_components(graph, directed=False)[1][: len(examples)]
    return examples["image"].groupby(component).transform("min")
