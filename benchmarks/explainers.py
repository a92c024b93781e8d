"""Options, inputs and reports of the benchmarks that explain a trained model on real images."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

import mdjax
from benchmarks import arguments
from benchmarks.validation import read_lesions
from mdjax.benchmarking import harness
from mdjax.model.attribution import ImageExplainer


def create_argument_parser(description: str | None, image_count: int) -> argparse.ArgumentParser:
    parser = arguments.create_argument_parser(description)
    parser.add_argument("model", type=Path)
    parser.add_argument("--data", type=Path, nargs="+", required=True)
    parser.add_argument("--splits", type=Path, nargs="+", required=True, help="one file for each data set")
    parser.add_argument("--images", type=int, default=image_count, help="the number of validation melanomas")
    parser.add_argument("--skip", type=int, default=0, help="leave out this many, such as those used for tuning")
    parser.add_argument("--classifier", help="explain this classifier's output instead of the fused output")
    parser.add_argument("--window", type=int, default=15)
    return parser


def create_explainers(options: argparse.Namespace) -> Iterator[tuple[str, ImageExplainer]]:
    """Yields an explainer for each of some validation melanomas, from each source in turn."""
    mdjax.configure_runtime()
    model = mdjax.load(options.model)
    lesions = pd.concat(map(read_lesions, options.data, options.splits), ignore_index=True)
    melanomas = lesions[lesions["melanoma"].astype(bool)]
    order = melanomas.groupby("source").cumcount().sort_values(kind="stable").index
    for row in melanomas.loc[order[options.skip : options.skip + options.images]].itertuples():
        image = mdjax.read_image(row.path)
        yield row.image, ImageExplainer(model, image, model.prepare(image), options.classifier)


def report_rows(rows: list[dict], *, by: str | list[str], path: Path | None) -> None:
    """Prints the mean and the range over the images, and writes every row to `path`."""
    table = pd.DataFrame(rows)
    print(table.drop(columns="image").groupby(by, sort=False).agg(["mean", "min", "max"]).round(3).T.to_string())
    if path:
        results = {"machine": harness.describe_machine(), "rows": json.loads(table.to_json(orient="records"))}
        path.write_text(json.dumps(results, indent=2) + "\n")
