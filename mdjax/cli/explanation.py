"""The commands that show why a model gives its score, and what it computes from an image."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import mdjax
from mdjax.cli.options import (
    BatchSize,
    Columns,
    Datasets,
    Images,
    ModelArgument,
    ModelOption,
    OutputDirectory,
    Patients,
    Seed,
    SplitFiles,
    Window,
    parse_columns,
    report_errors_and_exit,
)
from mdjax.cli.runtime import add_device_options

_METHODS = "evidence, integrated_gradients, deeplift, lime or grad_cam"

app = typer.Typer()


@app.command()
@add_device_options
def explain(
    images: Images,
    output: OutputDirectory,
    model: ModelOption = None,
    window: Window = 15,
    stride: Annotated[
        int | None, Option(min=1, help="The step between windows. [default: a third of the window; 1 with --exact]")
    ] = None,
    samples: Annotated[
        int | None, Option(min=1, max=1000, help="Samples per window. [default: 2 or more; 10 with --exact]")
    ] = None,
    exact: Annotated[bool, Option("--exact", help="Run the paper's sweep, which takes hours on a CPU.")] = False,
    views: Annotated[list[str] | None, Option("--view", help='A view to map, or "joint". Repeatable.')] = None,
    region: Annotated[str | None, Option(help='Only "lesion", or the box LEFT,TOP,RIGHT,BOTTOM of the image.')] = None,
    target: Annotated[str | None, Option(help="The class to explain. [default: MEL]")] = None,
    classifier: Annotated[str | None, Option(help="Explain this classifier's output, not the fused one.")] = None,
    methods: Annotated[list[str] | None, Option("--method", help=f"{_METHODS}. Repeatable.")] = None,
    mask: Annotated[Path | None, Option(help="A mask, or a directory of masks, instead of the segmenter's.")] = None,
    patients: Patients = None,
    seconds: Annotated[float | None, Option(min=1, help="Choose the stride and samples that take this long.")] = None,
    seed: Seed = 0,
    reference: Annotated[Path | None, Option(help="A labeled data set, whose most similar lesions to show.")] = None,
    columns: Columns = None,
    neighbors: Annotated[int, Option(min=1, help="The number of similar lesions, with --reference.")] = 6,
) -> None:
    """Map the evidence for each image's score."""
    options: dict[str, Any] = {"window": window, "stride": stride, "samples": samples, "exact": exact, "views": views}
    options |= {"region": region, "target": target, "classifier": classifier, "method": methods}
    options |= {"patients": patients, "seconds": seconds, "seed": seed}
    options |= {"reference": reference, "columns": parse_columns(columns), "neighbors": neighbors}
    if len(images) == 1 and not images[0].is_dir():
        mdjax.explain_photo(images[0], model, output, mask=mask, **options)
        print(f"Open {output / 'report.html'}")
    else:
        table = mdjax.explain_photos(images, model, output, masks=mask, **options)
        print(f"Wrote {output / 'cases.csv'}, and a directory with a report.html for each image.")
        report_errors_and_exit(table["error"])


@app.command()
@add_device_options
def study(
    model: ModelArgument,
    data: Datasets,
    output: OutputDirectory,
    splits: SplitFiles = None,
    part: Annotated[str | None, Option(help="The split to map. [default: validation, with --splits]")] = None,
    columns: Columns = None,
    per_class: Annotated[int, Option(min=1, help="The number of random lesions of each class.")] = 10,
    window: Window = 15,
    sweep: Annotated[
        list[int] | None, Option(min=1, max=64, help="A window size to compare. Repeatable. [default: 5, 10, 15, 20]")
    ] = None,
    target: Annotated[str | None, Option(help="The class to explain. [default: each image's label]")] = None,
    seed: Seed = 0,
) -> None:
    """Show where the evidence lies for each class of a data set, and find images that are judged by their skin."""
    options: dict[str, Any] = {"columns": parse_columns(columns), "splits": splits, "part": part, "target": target}
    options |= {"per_class": per_class, "window": window, "seed": seed} | ({"sweep": sweep} if sweep else {})
    table = mdjax.study_evidence(model, data, output, **options)
    outside_count, mapped_count = table["mostly_outside"].sum(), (table["error"] == "").sum()
    print(f"In {outside_count:,} of {mapped_count:,} images, most evidence lies outside the lesion.")
    print(f"Open {output / 'report.html'}")
    report_errors_and_exit(table["error"])


@app.command()
@add_device_options
def embed(
    images: Images,
    output: Annotated[Path, Option("--output", "-o", help="The .npz or .csv file to write.")],
    model: ModelOption = None,
    masks: Annotated[Path | None, Option(help="A directory of masks to use instead of the segmenter's.")] = None,
    classifier: Annotated[
        str | None, Option(help="The classifier whose features to take. [default: all the fine-tuned ones]")
    ] = None,
    batch_size: BatchSize = None,
) -> None:
    """Write a feature vector for each image, for similarity search, clustering or a model of your own."""
    table = mdjax.embed(images, model, output, masks=masks, classifier=classifier, batch_size=batch_size)
    embedded_count, feature_count = (table["error"] == "").sum(), table.columns.str.startswith("feature_").sum()
    print(f"Wrote {output}: {embedded_count:,} images, {feature_count:,} features each.")
    report_errors_and_exit(table["error"])
