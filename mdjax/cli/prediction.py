"""The commands that inspect and score images."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import mdjax
from mdjax.cli.options import (
    SPLITS_HELP,
    BatchSize,
    Columns,
    Images,
    ModelOption,
    OutputDirectory,
    Patients,
    parse_columns,
    report_errors_and_exit,
)
from mdjax.cli.runtime import add_device_options
from mdjax.data.problems import PROBLEMS_FILE

app = typer.Typer()


@app.command()
def check(
    data: Annotated[Path, Argument(help="A data set's directory, a table of images and labels, or tfds:NAME.")],
    splits: Annotated[Path | None, Option(help=SPLITS_HELP)] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The directory for the page and its CSV. [default: the user cache]")
    ] = None,
    columns: Columns = None,
    config: Annotated[Path | None, Option(help="A training config, whose label set and columns apply.")] = None,
) -> None:
    """Validate a data set, list every problem, and show masks and views."""
    mdjax.configure_runtime()
    result = mdjax.check(data, output, splits=splits, columns=parse_columns(columns), config=config)
    for problem in result.problems:
        print(f"{problem.severity}: {problem.message}")
    if len(examples := result.examples):
        print(result.counts.to_string())
    melanoma_count, mask_count = examples["melanoma"].sum(), (examples["mask_path"] != "").sum()
    print(f"{len(examples):,} images, {melanoma_count:,} of melanoma, {mask_count:,} with a mask.")
    if result.page:
        if result.problems:
            print(f"Every file of every problem is listed in {result.page.with_name(PROBLEMS_FILE)}")
        print(f"Open {result.page}")
    raise typer.Exit(int(result.has_errors))


@app.command()
@add_device_options
def segment(images: Images, output: OutputDirectory, model: ModelOption = None) -> None:
    """Write a lesion mask for each image."""
    table = mdjax.segment(images, model, output)
    print(f"Masks written to {output}: {(table['error'] == '').sum():,}")
    report_errors_and_exit(table["error"])


@app.command()
@add_device_options
def predict(
    images: Images,
    output: Annotated[Path, Option("--output", "-o", help="The CSV file to write.")],
    model: ModelOption = None,
    masks: Annotated[Path | None, Option(help="A directory of masks to use instead of the segmenter's.")] = None,
    patients: Patients = None,
    batch_size: BatchSize = None,
    report: Annotated[bool, Option("--report", help="Also write a sortable worklist, next to the CSV.")] = False,
    format: Annotated[str | None, Option(help="Write a submission: isic2018, isic2019 or isic2020.")] = None,
) -> None:
    """Write a row for each image: probability, decision, indications and flags."""
    report_path = output.with_suffix(".html") if report else None
    table = mdjax.predict(
        images, model, output, masks=masks, patients=patients, batch_size=batch_size, format=format, report=report_path
    )
    counts = ", ".join(f"{count:,} {decision}" for decision, count in table["decision"].value_counts().items())
    print(f"Wrote {output}: {counts}. Other skin cancers are not ruled out.")
    if report_path:
        print(f"Open {report_path}")
    report_errors_and_exit(table["error"])


@app.command()
@add_device_options
def compare(
    before: Annotated[Path, Argument(help="The earlier image.")],
    after: Annotated[Path, Argument(help="The later image of the same lesion.")],
    output: OutputDirectory = Path("comparison"),
    model: ModelOption = None,
    widths: Annotated[
        tuple[float, float] | None, Option(help="The width of each image in mm. Required to measure growth.")
    ] = None,
) -> None:
    """Align two images of one lesion, and show the change in shape, color and score."""
    print(*mdjax.compare(before, after, model, output, widths=widths)["findings"], sep="\n")
    print(f"Open {output / 'report.html'}")
