"""The commands that train models."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import mdjax
from mdjax.cli.options import (
    DATASET_HELP,
    SPLITS_HELP,
    Columns,
    Datasets,
    OutputDirectory,
    SharedIds,
    SplitFiles,
    VeilData,
    parse_columns,
)
from mdjax.cli.runtime import add_device_options, add_host_options

_EXPERIMENTS = (
    "segmenters (Table 1), backbones (Tables 2 and 3), committees (Tables 4 to 7, Figures 4 and 5), "
    "weaker-backbone (section 4.8) or leak. An alias such as table4 works too."
)
_PRINTED_METRICS = {
    "auc": "Pooled AUC",
    "mean_fold_auc": "Mean AUC within folds",
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
}

ConfigArgument = Annotated[Path | None, Argument(help="A TOML file, or a packaged config: best, paper, cpu, ensemble.")]
SourceModel = Annotated[Path | None, Option("--from", help='A model to fine-tune, or "starter".')]
SegmentationData = Annotated[Path | None, Option(help="A separate data set for the segmenter.")]
OnlyFolds = Annotated[list[int] | None, Option("--fold", help="Run only this fold, from 1. Repeatable.")]
FoldStore = Annotated[Path | None, Option(help="A cache that runs can share. [default: DIR/work/store]")]

app = typer.Typer()


@app.command()
@add_device_options
def demo(output: OutputDirectory) -> None:
    """Run the whole pipeline on synthetic lesions, offline."""
    mdjax.demo(output)
    print(f"Open {output / 'report.html'}")
    program = shlex.quote(sys.argv[0]) if Path(sys.argv[0]).stem == "mdjax" else "python -m mdjax"
    print("To run the starter model on a dermoscopy image:")
    print(f"  {program} explain YOUR_PHOTO.jpg -o case")


@app.command()
@add_host_options
@add_device_options
def train(
    data: Datasets,
    output: OutputDirectory,
    config: ConfigArgument = None,
    start: SourceModel = None,
    splits: SplitFiles = None,
    segmentation_data: SegmentationData = None,
    veil_data: VeilData = None,
    columns: Columns = None,
    store: Annotated[Path | None, Option(help="A cache that runs can share. [default: RUN/store]")] = None,
    test: Annotated[bool, Option(help="Score the test split. Disable it while you tune settings.")] = True,
    shared_ids: SharedIds = None,
) -> None:
    """Train every stage in order, or resume an interrupted run."""
    mdjax.train(
        config,
        data,
        output,
        splits=splits,
        segmentation_data=segmentation_data,
        veil_data=veil_data,
        columns=parse_columns(columns),
        start=start,
        store=store,
        score_test=test,
        shared_ids=shared_ids,
    )
    print(f"Open {output / 'report.html'}")


@app.command()
@add_device_options
def cross_validate(
    data: Datasets,
    output: OutputDirectory,
    config: ConfigArgument = None,
    start: SourceModel = None,
    folds: Annotated[
        int | None, Option(min=2, help="The number of folds. [default: 5, or one for each value of --group-by]")
    ] = None,
    group_by: Annotated[
        str | None, Option(metavar="COLUMN", help="Hold out whole values of this column, such as source.")
    ] = None,
    only_folds: OnlyFolds = None,
    splits: Annotated[list[Path] | None, Option(help=f"{SPLITS_HELP} The test split is excluded. Repeatable.")] = None,
    segmentation_data: SegmentationData = None,
    veil_data: VeilData = None,
    columns: Columns = None,
    store: FoldStore = None,
    shared_ids: SharedIds = None,
) -> None:
    """Train a model in each fold and pool the held-out predictions, or resume."""
    results = mdjax.cross_validate(
        config,
        data,
        output,
        start=start,
        folds=folds,
        group_by=group_by,
        only_folds=only_folds or (),
        columns=parse_columns(columns),
        splits=splits,
        segmentation_data=segmentation_data,
        veil_data=veil_data,
        store=store,
        shared_ids=shared_ids,
    )
    pooled = results["pooled"]
    print(f"Out of fold, on {pooled['images']:,} images, with 95% intervals:")
    for name, label in _PRINTED_METRICS.items():
        if pooled[name] is not None:
            interval = " ({:.3f} to {:.3f})".format(*bounds) if (bounds := pooled["intervals"][name]) else ""
            print(f"  {label} {pooled[name]:.3f}{interval}")
    print(f"Open {output / 'report.html'}")


@app.command()
@add_device_options
def experiment(
    name: Annotated[str, Argument(help=_EXPERIMENTS)],
    data: Annotated[Path, Option(help=DATASET_HELP)],
    output: OutputDirectory,
    config: Annotated[Path | None, Option(help="A TOML file. [default: the paper's, or on a CPU a small one]")] = None,
    splits: Annotated[Path | None, Option(help=f"{SPLITS_HELP} The test split is excluded.")] = None,
    segmentation_data: Annotated[
        list[Path] | None, Option(help="A separate data set for the segmenter. Repeatable for segmenters.")
    ] = None,
    test_data: Annotated[list[Path] | None, Option(help="Masks that only score the segmenters. Repeatable.")] = None,
    veil_data: VeilData = None,
    backbones: Annotated[
        list[str] | None, Option("--backbone", help="NAME or NAME=WEIGHTS. Repeatable for backbones.")
    ] = None,
    store: FoldStore = None,
    folds: OnlyFolds = None,
) -> None:
    """Reproduce tables of the committee paper, or resume an interrupted experiment."""
    mdjax.experiment(
        name,
        data,
        output,
        config=config,
        splits=splits,
        segmentation_data=segmentation_data,
        test_data=test_data,
        veil_data=veil_data,
        backbones=backbones or (),
        store=store,
        folds=folds or (),
    )
    print(f"Open {output / 'results.md'}")
