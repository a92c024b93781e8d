"""Matplotlib plots, encoded as PNG."""

from collections.abc import Mapping
from io import BytesIO

import numpy as np
from jaxtyping import Bool, Float
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure

from mdjax.data.images import ImageArray, Mask
from mdjax.evaluation.metrics import CALIBRATION_BINS
from mdjax.report.rendering import MAP_OPACITY, compute_evidence_colors, downscale_image, draw_contour


def plot_evidence(
    image: ImageArray,
    evidence: Float[np.ndarray, "rows columns"],
    *,
    unit: str,
    mask: Mask | None = None,
    min_limit: float = 0.0,
    is_signed: bool = True,
) -> bytes:
    """Plots `evidence`, resized to cover `image`, in the colors of `compute_evidence_colors`, and `mask`'s contour.

    If `evidence` is all NaN, `unit` replaces the color scale.
    """
    image = downscale_image(image)
    height, width = image.shape[:2]
    colors, limit = compute_evidence_colors(evidence, opacity=MAP_OPACITY, min_limit=min_limit)
    ticks, label = ([-limit, 0, limit], f"against ← {unit} → for") if is_signed else ([0, limit], unit)
    scale_colors, _ = compute_evidence_colors(np.linspace(ticks[0], limit, 256)[None], opacity=MAP_OPACITY)
    scale = ScalarMappable(Normalize(ticks[0], limit), ListedColormap(scale_colors[0] / 255))

    figure = Figure(figsize=(4.2, 4.0 * min(height / width, 2) + 0.75), layout="constrained")
    axes = figure.subplots()
    for layer in (image if mask is None else draw_contour(image, mask), colors):
        axes.imshow(layer, extent=(0, width, height, 0))
    axes.set_axis_off()
    if np.isnan(evidence).all():
        axes.set_title(unit, fontsize="small")
    else:
        figure.colorbar(
            scale, ax=axes, location="bottom", shrink=0.85, pad=0.03, ticks=ticks, format="%.2g", label=label
        )
    return encode_figure(figure)


def plot_roc_curves(
    melanoma: Bool[np.ndarray, " n"], scores: Mapping[str, Float[np.ndarray, " n"]], referred: Bool[np.ndarray, " n"]
) -> bytes:
    """Plots an ROC curve for each of `scores`, the first in bold, and the operating point of `referred`."""
    from sklearn.metrics import roc_curve  # Slow to import, and the case page does not need it.

    figure = Figure(figsize=(5.2, 4.8), layout="constrained")
    axes = figure.subplots()
    for index, (name, values) in enumerate(scores.items()):
        false_positive_rates, true_positive_rates, _ = roc_curve(melanoma, values)
        color, width = (f"C{index - 1}", 1.0) if index else ("black", 2.2)
        axes.plot(false_positive_rates, true_positive_rates, label=name, color=color, linewidth=width)
    axes.plot(referred[~melanoma].mean(), referred[melanoma].mean(), "o", color="crimson", label="threshold")
    axes.set(xlabel="False positive rate", ylabel="Sensitivity", aspect="equal")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    return encode_figure(figure)


def plot_reliability(splits: Mapping[str, tuple[Bool[np.ndarray, " n"], Float[np.ndarray, " n"]]]) -> bytes:
    """Plots the calibration curve of each split's (labels, probabilities), above a histogram of the probabilities."""
    from sklearn.calibration import calibration_curve

    figure = Figure(figsize=(5.2, 4.8), layout="constrained")
    curve_axes, histogram_axes = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    curve_axes.plot([0, 1], [0, 1], ":", color="grey", label="calibrated")
    for name, (melanoma, probabilities) in splits.items():
        melanoma_fractions, mean_probabilities = calibration_curve(
            melanoma, probabilities, n_bins=CALIBRATION_BINS, pos_label=True, strategy="uniform"
        )
        curve_axes.plot(mean_probabilities, melanoma_fractions, "o-", label=name)
        histogram_axes.hist(probabilities, CALIBRATION_BINS, range=(0, 1), histtype="step", linewidth=1.5)
    curve_axes.set(ylabel="Share of melanomas")
    histogram_axes.set(xlabel="Probability", ylabel="Images")
    curve_axes.grid(alpha=0.3)
    curve_axes.legend(loc="upper left")
    return encode_figure(figure)


def encode_figure(figure: Figure) -> bytes:
    figure.savefig(buffer := BytesIO(), format="png", dpi=120)
    return buffer.getvalue()
