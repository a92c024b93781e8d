"""The commands that score a model on labeled data."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

import mdjax
from mdjax.cli.options import (
    BatchSize,
    Columns,
    Datasets,
    ModelArgument,
    OutputDirectory,
    SharedIds,
    SplitFiles,
    parse_columns,
)
from mdjax.cli.runtime import add_device_options

app = typer.Typer()


@app.command()
@add_device_options
def evaluate(
    model: ModelArgument,
    data: Datasets,
    output: OutputDirectory,
    splits: SplitFiles = None,
    part: Annotated[str | None, Option(help="The split to score. [default: test, with --splits]")] = None,
    against: Annotated[Path | None, Option(help="A baseline model, or its predictions.csv, to compare with.")] = None,
    group_by: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Also report every metric by this column's values. Repeatable.")
    ] = None,
    formats: Annotated[list[str] | None, Option("--format", help="Also write isic2018, isic2019 or isic2020.")] = None,
    columns: Columns = None,
    shared_ids: SharedIds = None,
    batch_size: BatchSize = None,
) -> None:
    """Score a trained model on held-out data, at its saved threshold."""
    mdjax.evaluate(
        model,
        data,
        output,
        columns=parse_columns(columns),
        splits=splits,
        part=part,
        against=against,
        group_by=group_by or (),
        formats=formats or (),
        batch_size=batch_size,
        shared_ids=shared_ids,
    )
    print(f"Open {output / 'report.html'}")


@app.command()
@add_device_options
def calibrate(
    model: ModelArgument,
    data: Datasets,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The directory for a calibrated copy. [default: in place]")
    ] = None,
    splits: SplitFiles = None,
    part: Annotated[str | None, Option(help="The split to use. [default: calibration, with --splits]")] = None,
    sensitivity: Annotated[float | None, Option(help="The fraction of melanomas to refer. [default: as saved]")] = None,
    confidence: Annotated[float | None, Option(help="The confidence of that guarantee. [default: as saved]")] = None,
    prevalence: Annotated[float | None, Option(help="Refit probabilities for this fraction of melanomas.")] = None,
    columns: Columns = None,
    shared_ids: SharedIds = None,
) -> None:
    """Set a new threshold on a clinic's cases. The previous one is backed up."""
    calibrated_model = mdjax.calibrate(
        model,
        data,
        output,
        columns=parse_columns(columns),
        splits=splits,
        part=part,
        sensitivity=sensitivity,
        confidence=confidence,
        prevalence=prevalence,
        shared_ids=shared_ids,
    )
    print(f"Wrote {output or model}. {calibrated_model.card.promise}")
