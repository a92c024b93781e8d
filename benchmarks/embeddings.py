"""How often a second image of a lesion is its nearest neighbor, and how often another lesion's has its diagnosis.

python -m benchmarks.embeddings --data HAM10000 --splits splits.csv

Each image is a query, and all the others are candidates. Similarity is the cosine. Copies of an image count once, as
they are not second images. Intervals are 95%, by bootstrap over the queries' lesions, with the candidates fixed.
"""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import hypergeom

import mdjax
from benchmarks.arguments import create_argument_parser
from mdjax.commands.held_out_examples import select_split
from mdjax.data.examples import get_class_names
from mdjax.data.groups import find_groups
from mdjax.data.images import open_rgb_image, resample_image
from mdjax.evaluation.bootstrap import bootstrap_metrics, compute_proportion_interval
from mdjax.model.embeddings import Embeddings, normalize_rows

TOP_COUNTS = (1, 5)
PIXEL_SHAPE = (16, 16)

Outcomes = dict[str, np.ndarray]
"""By metric, a value for each query: 1 for a hit, 0 for a miss, and NaN where the metric does not apply."""


def compute_pixel_embeddings(paths: pd.Series) -> Embeddings:
    """The baseline: downsampled RGB pixels, less their mean over the images."""
    pixels = np.stack([resample_image(open_rgb_image(path), PIXEL_SHAPE).ravel() for path in paths])
    return normalize_rows(pixels - pixels.mean(axis=0))


def compute_outcomes(embeddings: Embeddings, lesions: np.ndarray, diagnoses: np.ndarray) -> Outcomes:
    hits = np.zeros((len(lesions), max(TOP_COUNTS)), bool)
    is_same_diagnosis = np.zeros(len(lesions), bool)
    for query, embedding in enumerate(embeddings):
        ranking = np.argsort(-(embeddings @ embedding), kind="stable")
        ranking = ranking[ranking != query]
        is_same_lesion = lesions[ranking] == lesions[query]
        hits[query, np.flatnonzero(is_same_lesion[: max(TOP_COUNTS)])] = True
        is_same_diagnosis[query] = diagnoses[ranking[~is_same_lesion][0]] == diagnoses[query]
    top_hits = {count: hits[:, :count].any(axis=1) for count in TOP_COUNTS}
    return _name_outcomes(top_hits, is_same_diagnosis, lesions, diagnoses)


def compute_chance_outcomes(lesions: np.ndarray, diagnoses: np.ndarray) -> Outcomes:
    """Returns the expected value of `compute_outcomes` under a random ranking."""
    image_count, lesion_sizes = len(lesions), _count_equal_rows(lesions)
    top_hits = {
        count: hypergeom.sf(0, image_count - 1, lesion_sizes - 1, min(count, image_count - 1)) for count in TOP_COUNTS
    }
    match_counts = _count_equal_rows(diagnoses) - _count_equal_rows(lesions, diagnoses)
    return _name_outcomes(top_hits, match_counts / (image_count - lesion_sizes), lesions, diagnoses)


def summarize_outcomes(outcomes: Outcomes, lesions: np.ndarray) -> dict[str, dict]:
    """Returns each metric's mean over its queries, with the interval."""

    def compute_means(weights: np.ndarray) -> Outcomes:
        with np.errstate(invalid="ignore"):  # A replicate may hold no query of a metric.
            return {
                name: weights @ np.nan_to_num(values) / (weights @ ~np.isnan(values))
                for name, values in outcomes.items()
            }

    replicates = bootstrap_metrics(compute_means, lesions, seed=0)
    return {
        name: {"mean": np.nanmean(values), "interval": compute_proportion_interval(replicates[name], values, lesions)}
        for name, values in outcomes.items()
    }


def _name_outcomes(
    top_hits: Mapping[int, np.ndarray], is_same_diagnosis: np.ndarray, lesions: np.ndarray, diagnoses: np.ndarray
) -> Outcomes:
    """Sets NaN for the queries that a metric excludes, and omits a metric without queries."""
    has_second_image = _count_equal_rows(lesions) > 1
    outcomes = {f"same lesion, top {count}": np.where(has_second_image, top_hits[count], np.nan) for count in top_hits}
    outcomes["same diagnosis"] = is_same_diagnosis.astype(float)
    outcomes["same diagnosis, melanomas"] = np.where(diagnoses == "MEL", is_same_diagnosis, np.nan)
    return {name: values for name, values in outcomes.items() if not np.isnan(values).all()}


def _count_equal_rows(*columns: np.ndarray) -> np.ndarray:
    return pd.Series(columns[0]).groupby(list(columns)).transform("size").to_numpy()


def _format_result(result: dict) -> str:
    interval = " ({:.1%} to {:.1%})".format(*result["interval"]) if result.get("interval") else ""
    return f"{result['mean']:.1%}{interval}"


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="A data set with lesion ids.")
    parser.add_argument("--splits", type=Path, required=True, help="Columns: image, split.")
    parser.add_argument("--part", default="validation", help="The split to use.")
    parser.add_argument("--model", help="By default, the starter model.")
    parser.add_argument("--classifier", help="Use this classifier's embedding instead of the default one.")
    options = parser.parse_args()
    mdjax.configure_runtime()
    selected = select_split(options.data, None, options.splits, options.part, default="").examples
    examples = selected[~selected["copy_of"].mask(selected["copy_of"] == "", selected["digest"]).duplicated()]
    lesions, diagnoses = find_groups(examples.assign(patient="")), get_class_names(examples).to_numpy()
    if len(set(lesions)) < 2:
        parser.error(f"The {options.part} split must hold at least 2 lesions.")
    has_second_image = _count_equal_rows(lesions) > 1
    counts = {
        "images": len(examples),
        "copies dropped": len(selected) - len(examples),
        "lesions": len(set(lesions)),
        "images with a second image": int(has_second_image.sum()),
        "lesions with a second image": len(set(lesions[has_second_image])),
        "melanoma images": int((diagnoses == "MEL").sum()),
    }
    embeddings = {
        "mdjax": mdjax.load(options.model).compute_embeddings(examples["path"], classifier=options.classifier),
        "pixels": compute_pixel_embeddings(examples["path"]),
    }
    results = {
        name: summarize_outcomes(compute_outcomes(rows, lesions, diagnoses), lesions)
        for name, rows in embeddings.items()
    }
    chance_outcomes = compute_chance_outcomes(lesions, diagnoses)
    results["chance"] = {name: {"mean": np.nanmean(values)} for name, values in chance_outcomes.items()}
    print(", ".join(f"{count:,} {name}" for name, count in counts.items()))
    print(pd.DataFrame(results).map(_format_result).to_string())
    if options.json:
        options.json.write_text(json.dumps({"counts": counts, "results": results}, indent=2) + "\n")


if __name__ == "__main__":
    main()
