"""Compares the attribution methods on real melanomas, with a random map as the baseline.

Deletion and insertion are areas under the melanoma probability as the top-ranked pixels are replaced by a baseline, or
restored to it. Deletion should be low and insertion high. The baselines are the blurred image and the mean color.
An image has two sets of scores: the mean over its views, each changed alone, and those of the map on the photo, where
all views change. For every method, that map is the sum of its views' maps. Intervals are 95% bootstrap intervals over
images, of the mean and of its paired difference from the first method.

With --randomize, `randomized` is the rank correlation of a map's magnitude with that for a model whose heads have
shuffled weights: near 1, the map depends on the image and not on the model.

    python -m benchmarks.faithfulness starter --data HAM10000 clinics --splits ham.csv clinics.csv --json results.json
"""

import argparse
import math
from dataclasses import replace

import jax
import numpy as np
import pandas as pd
from scipy import ndimage, stats

from benchmarks import explainers
from mdjax.data.images import resample_image
from mdjax.explain.checked_evidence import CheckedEvidence
from mdjax.explain.faithfulness import (
    compute_curve_area,
    compute_deletion_curve,
    compute_insertion_curve,
    compute_rank_correlation,
)
from mdjax.model.attribution import JOINT, ImageExplainer
from mdjax.model.attribution_methods import METHODS
from mdjax.model.evidence_maps import compute_evidence_maps, create_sweep_settings, sum_maps_on_photo
from mdjax.model.inference import NetworkApply
from mdjax.model.trained_model import Model
from mdjax.networks.variables import flatten_variables, unflatten_variables

BLUR_FRACTION = 1 / 25
"""The standard deviation of the blur, as a fraction of the view's size."""
CURVES = {"deletion": compute_deletion_curve, "insertion": compute_insertion_curve}


def shuffle_head_weights(model: Model) -> Model:
    rng, arrays = np.random.default_rng(0), flatten_variables(model.variables)
    for name, array in arrays.items():
        if "/head/" in name and name.endswith("/kernel"):
            arrays[name] = rng.permutation(np.ravel(array)).reshape(array.shape)
    return replace(model, variables=jax.device_put(unflatten_variables(arrays)))


def compute_attributions(
    explainer: ImageExplainer, method: str, window: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Returns a map for each view, and for `JOINT` the map on the photo, which is their sum."""
    target, views = explainer.classes.index("MEL"), explainer.views
    if method == "random":  # At window resolution, as scattered pixels would degrade any image more.
        shapes = {name: explainer.get_map_shape(name) for name in [*views, JOINT]}
        return {
            name: resample_image(rng.standard_normal([size // window for size in shape], np.float32), shape)
            for name, shape in shapes.items()
        }
    if method == "evidence":
        evidence_maps = compute_evidence_maps(explainer, views, create_sweep_settings(window), target)
        maps = {view: evidence_maps[view].evidence.bits[..., target] for view in views}
    else:
        maps = {view: np.asarray(METHODS[method].attribute(explainer, view, target, 0)) for view in views}
    summands = {}
    for view, attribution in maps.items():
        # Grad-CAM is in bits per cell, and the views' cells differ in area.
        density = attribution * (count_feature_cells(explainer, view) / attribution.size if method == "grad_cam" else 1)
        summands[view] = CheckedEvidence(np.stack([density[..., None]] * 3), np.zeros((2, 0, 1)))
    total = sum_maps_on_photo(explainer, summands, 0).evidence.bits[..., 0]
    return maps | {JOINT: resample_image(np.ascontiguousarray(total, np.float32), explainer.get_map_shape(JOINT))}


def count_feature_cells(explainer: ImageExplainer, view: str) -> int:
    (settings,) = (classifier for classifier in explainer.classifiers if classifier.view == view)
    apply = NetworkApply(explainer.pipeline.create_classifier(settings), "feature_map")
    variables = explainer.model.variables["classifiers"][settings.name]
    return math.prod(jax.eval_shape(apply, variables, explainer.lesion.views[view][None]).shape[1:3])


def measure_image(explainer: ImageExplainer, options: argparse.Namespace, rng: np.random.Generator) -> list[dict]:
    maps = {method: compute_attributions(explainer, method, options.window, rng) for method in options.methods}
    shuffled_maps = {}
    if options.randomize:
        shuffled = replace(explainer, model=shuffle_head_weights(explainer.model))
        shuffled_maps = {method: compute_attributions(shuffled, method, options.window, rng) for method in maps}
    target, rows = explainer.classes.index("MEL"), []
    for view in [*explainer.views, JOINT]:
        image, _, gaussian = attribution_target = explainer.create_target(view)
        blurred = ndimage.gaussian_filter(image.astype(np.float32), BLUR_FRACTION * len(image), axes=(0, 1))
        baselines = {"blur": blurred, "mean color": gaussian.mean}
        # One jitted function for all curves, so that the networks are traced once for each image.
        predict = jax.jit(attribution_target.predict)
        for method, by_view in maps.items():
            scores = {
                f"{curve_name}, {baseline_name}": compute_curve_area(
                    compute_curve(predict, image, by_view[view], target=target, baseline=baseline, steps=options.steps)
                )
                for baseline_name, baseline in baselines.items()
                for curve_name, compute_curve in CURVES.items()
            }
            if shuffled_maps:
                scores["randomized"] = compute_rank_correlation(abs(by_view[view]), abs(shuffled_maps[method][view]))
            rows.append({"view": view, "method": method} | {name: float(score) for name, score in scores.items()})
    return rows


def format_interval(values: pd.Series) -> str:
    if values.nunique() < 2:
        return f"{values.mean():.3f}"
    low, high = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    return f"{values.mean():.3f} ({low:.3f} to {high:.3f})"


def main() -> None:
    parser = explainers.create_argument_parser(__doc__, image_count=32)
    parser.add_argument("--methods", nargs="+", default=["evidence", *METHODS, "random"])
    parser.add_argument("--steps", type=int, default=7, help="intervals on each curve")
    parser.add_argument("--randomize", action="store_true")
    options = parser.parse_args()
    rng = np.random.default_rng(0)
    rows = [
        {"image": image_id, **row}
        for image_id, explainer in explainers.create_explainers(options)
        for row in measure_image(explainer, options, rng)
    ]
    explainers.report_rows(rows, by=["view", "method"], path=options.json)
    table = pd.DataFrame(rows)
    for level, selected in table.groupby(np.where(table["view"] == JOINT, "the photo", "the views")):
        scores = selected.groupby(["method", "image"], sort=False).mean(numeric_only=True)
        for title, values in (("Means", scores), ("Differences", scores - scores.loc[options.methods[0]])):
            print(f"{title}, {level}", values.groupby("method", sort=False).agg(format_interval).to_string(), sep="\n")


if __name__ == "__main__":
    main()
