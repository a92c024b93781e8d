"""A classifier's score as a percentile among class-balanced validation lesions: the committee paper, section 4.7."""

import numpy as np
from jaxtyping import Bool, Float

QUANTILE_COUNT = 1000


def create_percentile_table(
    scores: Float[np.ndarray, " n"], melanoma: Bool[np.ndarray, " n"]
) -> Float[np.ndarray, " 1000"]:
    """Returns evenly spaced quantiles. Equal class weights are equivalent to the paper's minority oversampling."""
    weights = np.where(melanoma, 1 / melanoma.sum(), 1 / (~melanoma).sum())
    levels = (np.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT
    return np.quantile(scores, levels, weights=weights, method="inverted_cdf").astype(np.float32)


def compute_percentile(scores: Float[np.ndarray, " n"], table: Float[np.ndarray, " 1000"]) -> Float[np.ndarray, " n"]:
    """Returns the percentile of each score in `table`, from 0 to 100. Ties count half."""
    return 50 * (np.searchsorted(table, scores, "left") + np.searchsorted(table, scores, "right")) / len(table)
