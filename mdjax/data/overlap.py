"""Finds the lesions of one data set in another. Public data sets overlap: ISIC 2019 contains all of HAM10000.

Local ids are valid only within one data set: a clinic's lesion ids, patient ids and file names. Their fingerprints
have the form `@<salt>:<hash>`, with one salt for each data set, so that a confirmed match applies to that one alone.
"""

import hashlib
from base64 import b85decode, b85encode
from collections.abc import Callable, Collection, Iterable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from mdjax.data.groups import find_groups, get_descriptors, get_digests, get_identity_keys
from mdjax.data.near_duplicates import find_near_duplicates, get_signature, match_signatures
from mdjax.data.problems import format_truncated_list
from mdjax.data.source_names import PUBLIC_ID, parse_file_names
from mdjax.errors import InputError

RECOGNITION_NOTE = "Lesions are recognized by image content, source file names, and lesion and patient ids."

# Identifiers that mean the same in every data set, unlike a user's lesion "1".
_GLOBAL_ID = rf"digest:.+|(?:image|lesion|patient):(?:{PUBLIC_ID})"
# By prefix. Format 1 stored only the perceptual hash, which is the start of a signature.
_SIGNATURE_PREFIX = "+"
_SIGNATURE_DECODERS: dict[str, Callable[[str], bytes]] = {_SIGNATURE_PREFIX: b85decode, "~": bytes.fromhex}

_LOCAL_ID_PREFIX = "@"
# UUIDs, long random hex strings and DICOM UIDs do not collide by chance.
_UNIQUE_ID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=[0-9a-f]{16})(?:\d+[a-f]+){3}|(?:\.\d+){7}"


def compute_dataset_fingerprints(examples: pd.DataFrame) -> list[str]:
    """Returns the sorted hashes of the files, their content and their ids, which a model stores for its data."""
    signatures = (
        _SIGNATURE_PREFIX + b85encode(get_signature(descriptor)).decode()
        for descriptor in get_descriptors(examples)
        if descriptor
    )
    return sorted({*_get_global_ids(examples).map(_hash_text), *signatures, *_compute_local_id_fingerprints(examples)})


def match_fingerprints(
    examples: pd.DataFrame, fingerprints: Iterable[str], *, shared_ids: bool | None = None
) -> NDArray[np.bool_]:
    """Returns, for each row of `examples`, whether any image or id of its group is in `fingerprints`.

    `shared_ids` says whether local ids that match, but could be a coincidence, name the same lesions and patients.
    If it is None and the result depends on it, this raises an `InputError`.
    """
    fingerprints = set(fingerprints)
    signatures = [decode(entry[1:]) for entry in sorted(fingerprints) if (decode := _SIGNATURE_DECODERS.get(entry[:1]))]
    is_content_match = np.isin(np.arange(len(examples)), match_signatures(get_descriptors(examples), signatures)[:, 0])
    global_ids = _get_global_ids(examples)
    global_ids = global_ids[global_ids.map(_hash_text).isin(fingerprints)]
    certain, ambiguous = _match_local_ids(examples, fingerprints, is_content_match)

    groups = pd.Series(find_groups(examples))
    is_match = _expand_to_groups(groups, [*np.flatnonzero(is_content_match), *global_ids.index, *certain.index])
    ambiguous = ambiguous[~is_match[ambiguous.index]]
    if len(ambiguous) and shared_ids is None:
        ids = format_truncated_list(ambiguous.str.replace(":", " ", n=1).unique())
        raise InputError(
            f"{ambiguous.index.nunique():,} images have ids that also occur in the data that the model was fitted or "
            f"calibrated on ({ids}), which could be a coincidence. "
            "Pass --shared-ids if equal ids mean the same lesion, patient or image, or --no-shared-ids if the data "
            "sets were numbered independently (in Python, shared_ids=True or False)."
        )
    return is_match | _expand_to_groups(groups, ambiguous.index if shared_ids else [])


def match_lesions(examples: pd.DataFrame, others: pd.DataFrame) -> NDArray[np.bool_]:
    """Like `match_fingerprints`, but any equal id counts: dropping a training image costs less than a leak."""
    copies = find_near_duplicates(get_descriptors(examples), get_descriptors(others))[:, 0]
    keys = pd.concat([get_identity_keys(examples), _get_global_ids(examples), _get_name_queries(examples)])
    other_keys = {*get_identity_keys(others), *_get_global_ids(others), *_get_name_keys(others)}
    return _expand_to_groups(pd.Series(find_groups(examples)), [*keys.index[keys.isin(other_keys)], *copies])


def _get_global_ids(examples: pd.DataFrame) -> pd.Series:
    ids = pd.concat([get_identity_keys(examples), "image:" + parse_file_names(examples)["source"]])
    return ids[ids.str.fullmatch(_GLOBAL_ID)]


def _expand_to_groups(groups: pd.Series, indices: Iterable[int]) -> NDArray[np.bool_]:
    return groups.isin(groups.iloc[list(indices)]).to_numpy(copy=True)


def _hash_text(text: str) -> str:
    """Returns the first 64 bits of the SHA-256 of `text`, in hex."""
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _compute_local_id_fingerprints(examples: pd.DataFrame) -> set[str]:
    """Returns salted hashes of the local ids. The salt derives from the files, so that it is reproducible."""
    ids = _get_local_ids(examples)
    keys = pd.concat([ids, _bind_to_files(examples, ids), _get_name_keys(examples)])
    return set(_hash_keys(keys, _hash_text("".join(sorted(get_digests(examples))))[:8]))


def _match_local_ids(
    examples: pd.DataFrame, fingerprints: Collection[str], is_content_match: NDArray[np.bool_]
) -> tuple[pd.Series, pd.Series]:
    """Returns the local ids among `fingerprints`, indexed by position: the certain matches, and the ambiguous ones.

    The lesion and patient ids of a data set are certain once one file has the same id in both. Its file names are
    certain once a name matches for a row of `is_content_match`, which marks the rows that were recognized by content.
    """
    ids, names = _get_local_ids(examples), _get_name_queries(examples)
    bound_ids = _bind_to_files(examples, ids)
    certain, ambiguous = [ids[:0]], [ids[:0]]
    for salt in sorted({entry[1:].partition(":")[0] for entry in fingerprints if entry.startswith(_LOCAL_ID_PREFIX)}):
        matched_ids, matched_names, matched_files = (
            keys[np.array([entry in fingerprints for entry in _hash_keys(keys, salt)], bool)]
            for keys in (ids, names, bound_ids)
        )
        (certain if len(matched_files) else ambiguous).append(matched_ids)
        (certain if is_content_match[matched_names.index].any() else ambiguous).append(matched_names)
    remaining = pd.concat(ambiguous)
    is_unique = remaining.str.contains(_UNIQUE_ID)
    return pd.concat([*certain, remaining[is_unique]]), remaining[~is_unique]


def _get_name_keys(examples: pd.DataFrame) -> pd.Series:
    """Returns "name:<source>" for each local file name, or "source:<source>" if it has an affix."""
    names = parse_file_names(examples).query("~is_public")
    return ("name:" + names["source"]).mask(names["is_derived"], "source:" + names["source"])


def _get_name_queries(examples: pd.DataFrame) -> pd.Series:
    """Returns the `_get_name_keys` that each row matches. One side needs an affix: every camera has an `IMG_0001`."""
    names = parse_file_names(examples).query("~is_public")
    return pd.concat(["source:" + names["source"], "name:" + names.loc[names["is_derived"], "source"]])


def _get_local_ids(examples: pd.DataFrame) -> pd.Series:
    ids = get_identity_keys(examples)
    return ids[ids.str.match("lesion:|patient:") & ~ids.str.fullmatch(rf"\w+:(?:{PUBLIC_ID})")]


def _bind_to_files(examples: pd.DataFrame, ids: pd.Series) -> pd.Series:
    return ids + ":" + get_digests(examples).to_numpy()[ids.index]


def _hash_keys(keys: pd.Series, salt: str) -> list[str]:
    return [f"{_LOCAL_ID_PREFIX}{salt}:{_hash_text(salt + key)}" for key in keys]
