"""Finds binary codes at a small Hamming distance in O(n log n) time, by sorting them under many bit rotations."""

import numpy as np
from jaxtyping import Int, UInt64

_ROTATION_STEP = 4
_WINDOW = range(-2, 3)


def find_close_codes(
    queries: UInt64[np.ndarray, "queries words"], codes: UInt64[np.ndarray, "codes words"], max_distance: int
) -> Int[np.ndarray, "3 pairs"]:
    """Returns the indices into `queries` and `codes`, and the distance, of pairs within `max_distance` bits.

    The search is approximate (Charikar, 2002). Each query is compared with its neighbors in each sort order, so a
    pair is found if it agrees in any run of about log2(len(codes)) bits.
    """
    pairs = [np.empty(0, int)]
    for word, shift in np.ndindex(codes.shape[1] if len(codes) else 0, 64 // _ROTATION_STEP):
        query_keys, keys = (_rotate_bits(array[:, word], shift * _ROTATION_STEP) for array in (queries, codes))
        # Sorting the queries too keeps the memory accesses sequential.
        query_order, order = np.argsort(query_keys), np.argsort(keys, kind="stable")
        sorted_queries, sorted_codes = queries[query_order], codes[order]
        ranks = np.searchsorted(keys[order], query_keys[query_order])
        for offset in _WINDOW:
            neighbors = np.clip(ranks + offset, 0, len(codes) - 1)
            is_close = _compute_distances(sorted_queries, sorted_codes[neighbors]) <= max_distance
            pairs.append(query_order[is_close] * len(codes) + order[neighbors[is_close]])
    query_indices, code_indices = np.divmod(np.unique(np.concatenate(pairs)), len(codes))
    return np.stack([query_indices, code_indices, _compute_distances(queries[query_indices], codes[code_indices])])


def _rotate_bits(words: UInt64[np.ndarray, " count"], shift: int) -> UInt64[np.ndarray, " count"]:
    return words << shift | words >> (64 - shift)


def _compute_distances(first: np.ndarray, second: np.ndarray) -> Int[np.ndarray, " count"]:
    return np.bitwise_count(first ^ second).sum(axis=1, dtype=np.int16)
