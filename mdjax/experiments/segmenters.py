"""Table 1: the U-Net with and without ECA, across datasets. Each segmenter counts as one fold."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mdjax.config import SegmenterConfig
from mdjax.data.images import Mask, open_rgb_image, read_mask
from mdjax.data.overlap import match_lesions
from mdjax.errors import InputError
from mdjax.evaluation.metrics import compute_iou, compute_mask_metrics
from mdjax.experiments import paper
from mdjax.experiments.experiment_config import ExperimentConfig
from mdjax.experiments.experiment_datasets import ExperimentDatasets, MaskSet, sample_lesions
from mdjax.experiments.fold_jobs import FoldJob, FoldResult
from mdjax.experiments.fold_trainer import FoldTrainer
from mdjax.experiments.tables import Findings, Row, Table
from mdjax.model.inference import MIN_FOLDED_IMAGE_COUNT
from mdjax.model.preprocessing import Preprocessor
from mdjax.runs.run_datasets import FITTING_SPLITS
from mdjax.system.console import track_progress

CAPTION = (
    "Means over images, at the photos' own size. No scored lesion is in any segmenter's data. The paper's figures are "
    "those of the same network: trained on PH2 beside our smallest training set and on ISIC 2018 beside our largest, "
    "scored on its own data set where ours is, and otherwise on the other. Its empty rate is on ISIC 2019."
)


class _Dataset(NamedTuple):
    path: Path
    examples: pd.DataFrame


class _Segmenter(NamedTuple):
    network: str
    size: str
    settings: SegmenterConfig
    data: _Dataset


def get_settings(spec: ExperimentConfig) -> dict[str, Any]:
    if spec.config.segmenter is None:
        raise InputError("This experiment needs a config with a [segmenter].")
    return {
        "segmenter": spec.config.segmenter.model_dump(exclude={"attention"}),
        "experiment": spec.design.segmenters.model_dump(),
    }


def plan_jobs(spec: ExperimentConfig, datasets: ExperimentDatasets) -> list[FoldJob]:
    segmenters, scored_datasets = _plan_segmenters(spec, datasets)
    return [
        FoldJob("segmenter", fold, partial(_score_segmenter, segmenter, scored_datasets))
        for fold, segmenter in enumerate(segmenters, 1)
    ]


def compute_findings(spec: ExperimentConfig, datasets: ExperimentDatasets, results: Sequence[FoldResult]) -> Findings:
    segmenters, scored_datasets = _plan_segmenters(spec, datasets)
    paths = [dataset.path for dataset in datasets.mask_sets] + [dataset.path for dataset in scored_datasets]
    rows = []
    for result in results:
        segmenter = segmenters[result.fold - 1]
        reported = paper.TABLE_1.get((segmenter.network, segmenter.size))
        for dataset_number, images in result.images.groupby("data_set"):
            path = scored_datasets[int(str(dataset_number)) - 1].path
            paper_metrics: paper.Reported = {}
            metrics = {
                name: value
                for name, value in compute_mask_metrics(images["iou"].to_numpy(float)).items()
                if value is not None
            }
            if reported and metrics:
                paper_metrics |= reported.in_domain if path == segmenter.data.path else reported.cross_domain
            if reported and path == datasets.path:
                paper_metrics["empty_rate"] = reported.empty_rate
            labels: dict[str, str | int] = {
                "network": segmenter.network,
                "trained_on": _get_short_name(segmenter.data.path, paths),
                "training_images": len(segmenter.data.examples),
                "scored_on": _get_short_name(path, paths),
                "images": len(images),
            }
            rows.append(Row(labels, metrics | {"empty_rate": float(images["empty"].mean())}, paper_metrics))
    note = "The paper trains on 150 images of PH2 and on 2,075 of ISIC 2018, and scores 50 and 519 of them."
    return Findings([Table("table1", "Table 1: segmenters", CAPTION, rows)], notes=[note])


def _plan_segmenters(spec: ExperimentConfig, datasets: ExperimentDatasets) -> tuple[list[_Segmenter], list[_Dataset]]:
    """Returns the segmenters to train, and the evaluation datasets, without any lesion that a segmenter trains on."""
    config, design = spec.config, spec.design.segmenters
    assign_splits = [_Dataset(dataset.path, dataset.assign_splits(config)) for dataset in datasets.get_mask_sets()]
    training_datasets = [
        _Dataset(path, examples[examples["split"].isin(FITTING_SPLITS)]) for path, examples in assign_splits
    ]
    training_datasets.sort(key=lambda dataset: len(dataset.examples))
    if (
        len(training_datasets) == 1
        and (fraction := design.small_images / len((dataset := training_datasets[0]).examples)) < 1
    ):
        subset = dataset.examples[sample_lesions(dataset.examples, fraction, config.seed)].drop(
            columns="stated_split", errors="ignore"
        )
        training_datasets.insert(0, _Dataset(dataset.path, MaskSet(dataset.path, subset, 0).assign_splits(config)))

    assert config.segmenter
    segmenters = []
    for index, data in enumerate(training_datasets):
        size = "largest" if index == len(training_datasets) - 1 else "smallest" if index == 0 else "between"
        epochs = dict.fromkeys(("epochs", "patience"), design.small_epochs) if size == "smallest" else {}
        for network, attention in (("U-Net", False), ("U-Net+ECA", True)):
            segmenter_config = config.segmenter.model_copy(update={"attention": attention, **epochs})
            segmenters.append(_Segmenter(network, size, segmenter_config, data))

    candidates = [_Dataset(path, examples[examples["split"] == "test"]) for path, examples in assign_splits]
    candidates += [
        _Dataset(datasets.path, datasets.examples),
        *(_Dataset(*dataset[:2]) for dataset in datasets.test_sets),
    ]
    training_examples, scored_datasets = pd.concat(dataset.examples for dataset in training_datasets), []
    for path, examples in candidates:
        if len(examples) and len(held_out := examples[~match_lesions(examples, training_examples)]):
            shuffled = held_out.sample(frac=1, random_state=config.seed)
            scored_datasets.append(_Dataset(path, shuffled[: design.scored_images].sort_index()))
    if not scored_datasets:
        raise InputError(f"{datasets.path}: has no lesion left to score the segmenters on. Pass --test-data.")
    return segmenters, scored_datasets


def _score_segmenter(segmenter: _Segmenter, scored_datasets: Sequence[_Dataset], trainer: FoldTrainer) -> pd.DataFrame:
    pipeline = trainer.create_pipeline(segmenter=segmenter.settings)
    examples = pd.concat(
        dataset.examples.assign(data_set=dataset_number) for dataset_number, dataset in enumerate(scored_datasets, 1)
    )
    preprocessor = Preprocessor(
        pipeline,
        trainer.fit_segmenter(pipeline, segmenter.data.examples),
        folded=len(examples) >= MIN_FOLDED_IMAGE_COUNT,
    )

    def score_mask(example: Any, mask: Mask) -> tuple[int, str, float, bool]:
        iou = compute_iou(mask, read_mask(example.mask_path)) if example.mask_path else np.nan
        return example.data_set, example.image, iou, not mask.any()

    scores = preprocessor.iterate_masks(
        examples.itertuples(), lambda example: open_rgb_image(str(example.path)), score_mask
    )
    rows = track_progress(scores, "masks", len(examples))
    return pd.DataFrame(rows, columns=["data_set", "image", "iou", "empty"])


def _get_short_name(path: Path, all_paths: Sequence[Path]) -> str:
    """Returns the last component of `path`, or the whole path if another of `all_paths` has the same one."""
    return str(path) if any(other != path and other.name == path.name for other in all_paths) else path.name
