"""The arguments and options that several commands share."""

import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from mdjax.errors import InputError

DATASET_HELP = "A data set in its published layout, or a CSV of images and labels."
SPLITS_HELP = "A CSV with the columns image and split."

Images = Annotated[list[Path], Argument(help="Image files, or directories of them.")]
Datasets = Annotated[list[Path], Option(help=f"{DATASET_HELP} Repeatable.")]
SplitFiles = Annotated[list[Path] | None, Option(help=f"{SPLITS_HELP} Repeatable.")]
VeilData = Annotated[Path | None, Option(help="A separate data set for the veil classifier.")]
Columns = Annotated[list[str] | None, Option("--column", help="ROLE=HEADING, as in label=Befund. Repeatable.")]
SharedIds = Annotated[
    bool | None, Option(help="Whether equal ids in different data sets name the same lesions and patients.")
]
ModelOption = Annotated[Path | None, Option(help="A model directory, such as RUN/model. [default: the starter model]")]
ModelArgument = Annotated[Path, Argument(help='A model directory, or "starter".')]
Seed = Annotated[int, Option(min=0, max=2**32 - 1)]
Window = Annotated[int, Option(min=1, max=64, help="The window size, in pixels of the view.")]
Patients = Annotated[Path | None, Option(help="A table of image, age, sex and site, for a model that uses them.")]
BatchSize = Annotated[int | None, Option(min=1, help="[default: 32 per accelerator, or 4 on a CPU]")]
OutputDirectory = Annotated[Path, Option("--output", "-o", help="The output directory.")]


def parse_columns(columns: list[str] | None) -> dict[str, str] | None:
    if invalid_pairs := [pair for pair in columns or () if "=" not in pair]:
        raise InputError(f'--column takes ROLE=HEADING, as in label=Befund; got "{invalid_pairs[0]}".')
    return dict(pair.split("=", 1) for pair in columns) if columns else None


def report_errors_and_exit(errors: Iterable[str]) -> None:
    """Prints the non-empty per-file `errors`, and exits with status 1 if there are any."""
    for error in (errors := list(filter(None, errors))):
        print(f"error: {error}", file=sys.stderr)
    raise typer.Exit(int(bool(errors)))
