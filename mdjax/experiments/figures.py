"""The committee paper's Figures 4 and 5, encoded as PNG."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from matplotlib.figure import Figure

from mdjax.data.images import ImageArray
from mdjax.experiments.roc_curves import MeanCurve
from mdjax.report.figures import encode_figure
from mdjax.report.rendering import downscale_image

ERROR_BAR_SENSITIVITIES = (0.6, 0.7, 0.8, 0.9, 0.95)


class Example(NamedTuple):
    name: str
    image: ImageArray
    percentiles: Mapping[str, float]


def plot_mean_curves(
    curves: Mapping[str, MeanCurve],
    names_with_std: Collection[str],
    reported: Mapping[str, float],
    *,
    sensitivity: float,
) -> bytes:
    """Plots Figure 4. `reported` holds the paper's false positive rates at `sensitivity`."""
    figure = Figure(figsize=(11.5, 4.8), layout="constrained")
    zoomed_axes, std_axes = figure.subplots(1, 2)
    zoomed_axes.axhline(sensitivity, color="grey", linewidth=0.8)
    for index, (name, curve) in enumerate(curves.items()):
        x, y, color = curve.false_positive_rate, curve.sensitivity, f"C{index}"
        zoomed_axes.plot(x, y, color=color, label=name, linewidth=2 if name in names_with_std else 1)
        best_index = curve.balanced_accuracy.argmax()
        zoomed_axes.plot(x[best_index], y[best_index], "o", color=color, zorder=3)
        if name in reported:
            zoomed_axes.plot(reported[name], sensitivity, "o", color=color, fillstyle="none")
        if name in names_with_std:
            indices = [curve.find_sensitivity_index(level) for level in ERROR_BAR_SENSITIVITIES]
            std_axes.plot(x, y, color=color, label=name)
            errors = curve.sensitivity_spread[indices], curve.false_positive_spread[indices]
            std_axes.errorbar(x[indices], y[indices], *errors, fmt=".", color=color, linewidth=0.9, capsize=2)
    min_marker_y = min(curve.sensitivity[curve.balanced_accuracy.argmax()] for curve in curves.values())
    for axes, min_y in ((zoomed_axes, min(0.75, min_marker_y - 0.01)), (std_axes, 0.5)):
        axes.set(xlabel="False positive rate", ylabel="Sensitivity", xlim=(0, 1), ylim=(min_y, 1.002))
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    return encode_figure(figure)


def plot_indications(examples: Mapping[str, Example | None]) -> bytes:
    """Plots Figure 5: for each outcome, an image above a bar for each classifier's percentile."""
    figure = Figure(figsize=(3.4 * len(examples), 4.4), layout="constrained")
    columns = figure.subplots(2, len(examples), height_ratios=(3, 2), squeeze=False).T
    for (image_axes, bar_axes), (outcome, example) in zip(columns, examples.items(), strict=True):
        image_axes.set_title(f"{outcome.capitalize()}\n{example.name if example else 'none'}", parse_math=False)
        image_axes.set_axis_off()
        bar_axes.set_visible(example is not None)
        if example:
            image_axes.imshow(downscale_image(example.image))
            bars = bar_axes.barh(list(example.percentiles), list(example.percentiles.values()))
            bar_axes.bar_label(bars, fmt="%.0f", padding=2)
            bar_axes.set(xlim=(0, 118), xticks=(0, 50, 100), xlabel="Percentile")
            bar_axes.spines[["top", "right"]].set_visible(False)
            bar_axes.invert_yaxis()
    return encode_figure(figure)
