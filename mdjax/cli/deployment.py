"""The commands that package, export and time a model."""

from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Option

import mdjax
from mdjax.cli.options import ModelArgument, OutputDirectory

app = typer.Typer()


@app.command()
def pack(
    model: ModelArgument,
    output: OutputDirectory,
    licence: Annotated[
        str | None, Option(help="License terms for its pages, and those of models fine-tuned from it.")
    ] = None,
) -> None:
    """Copy a model without the pretrained weights that are on the Hugging Face hub."""
    mdjax.configure_runtime()
    mdjax.pack(model, output, licence=licence)
    print(f"Wrote {output}: {sum(path.stat().st_size for path in output.iterdir()) / 1e6:.1f} MB.")


@app.command()
def export(
    model: ModelArgument,
    output: OutputDirectory,
    format: Annotated[
        Literal["saved_model", "stablehlo", "timm"],
        Option(help="The whole model for TensorFlow or for JAX, or its tuned backbones for timm."),
    ],
    images: Annotated[
        list[Path] | None, Option(help="An image or a directory to also compare with predict on. Repeatable.")
    ] = None,
    classifier: Annotated[
        str | None, Option(help="For timm, the classifier to export. [default: each tuned one, in OUTPUT/NAME]")
    ] = None,
) -> None:
    """Write a model that runs without mdjax, from an image of any size to the decision."""
    mdjax.configure_runtime()
    table = mdjax.export(model, output, format=format, images=images or None, classifier=classifier)
    if format == "timm":
        for row in table.itertuples():
            print(f"Wrote {row.directory}: the {row.architecture} of the classifier {row.classifier}.")
        return
    print(
        f"Wrote {output}. On {len(table):,} images it gives the decisions of predict, "
        f"and probabilities within {table['difference'].max():.1g}."
    )


@app.command()
def benchmark(
    model: Annotated[
        Path | None, Option(help='A model directory, or "paper" for the paper\'s config. [default: the starter model]')
    ] = None,
    data: Annotated[Path | None, Option(help="A directory of images. [default: synthetic ones]")] = None,
    batch_size: Annotated[int | None, Option(min=1, help="[default: that of train, and of predict]")] = None,
    quick: Annotated[bool, Option("--quick", help="Time one repeat, without the epoch and the cached start.")] = False,
    json: Annotated[Path | None, Option(help="Also write the results to this file.")] = None,
) -> None:
    """Measure training, views, prediction and evidence on this machine."""
    from mdjax.benchmarking.suite import format_results

    print(format_results(mdjax.benchmark(model, json, data=data, batch_size=batch_size, quick=quick)))
