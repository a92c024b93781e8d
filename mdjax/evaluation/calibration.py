"""Platt scaling from scores to probabilities, which corrects for class weights and the biased loss."""

import numpy as np
from jaxtyping import Bool, Float
from scipy import optimize, special

MIN_SLOPE = 0.01
"""Positive, so that calibration preserves the order of scores on any validation data."""
MIN_LESIONS_TO_REFIT = 29
"""Per class. A slope fitted on fewer lesions is likely to be worse than the model's existing one."""


def fit_platt(scores: Float[np.ndarray, " n"], melanoma: Bool[np.ndarray, " n"]) -> Float[np.ndarray, "2"]:
    """Returns the slope and intercept of sigmoid(slope * score + intercept), at the prevalence of these examples."""
    positive_count, negative_count = melanoma.sum(), (~melanoma).sum()
    # Platt's label smoothing keeps the slope finite if the classes are separable.
    targets = np.where(melanoma, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2))
    design_matrix = np.stack([scores, np.ones(len(scores))], axis=1)

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design_matrix @ coefficients
        return np.sum(np.logaddexp(0, logits) - targets * logits), design_matrix.T @ (special.expit(logits) - targets)

    bounds = [(MIN_SLOPE, None), (None, None)]
    return optimize.minimize(compute_loss_and_gradient, [1.0, 0.0], jac=True, bounds=bounds).x.astype(np.float32)


def shift_prevalence(platt: Float[np.ndarray, "2"], *, before: float, after: float) -> Float[np.ndarray, "2"]:
    """Shifts the intercept from the prevalence `before` to `after` by Bayes' rule, assuming only label shift."""
    return (platt + np.array([0, special.logit(after) - special.logit(before)])).astype(np.float32)
