"""No experiment trains on a lesion that it scores."""

import shutil

import chex
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from mdjax.data.images import read_image
from mdjax.experiments import committees, fold_trainer, segmenters
from mdjax.experiments.experiment_config import read_experiment_config
from mdjax.runs import fusion
from mdjax.runs.run import Run
from tests.support.experiment_design import CONFIG, IMAGE_COUNT, TEST_IMAGE_COUNT, get_lesion_ids, read_datasets
from tests.support.training import copy_dataset_with_edit


def run_with_spies(run_experiment, monkeypatch, output, **options):
    """Runs fold 1, and returns all trained variables and the names of the segmenter's training images."""
    weights, segmenter_images = [], []

    def spy(owner, name, callback):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **kwargs: callback(args, original(*args, **kwargs)))

    with monkeypatch.context() as patch:
        spy(Run, "load_or_train_stage", lambda _, variables: weights.append(variables) or variables)
        spy(
            committees,
            "fit_committees",
            lambda _, fitted: weights.extend(result.variables for result in fitted) or fitted,
        )
        spy(
            fold_trainer,
            "fit_segmenter",
            lambda args, variables: segmenter_images.extend(args[2]["image"]) or variables,
        )
        run_experiment("committees", output, folds=[1], **options)
    return weights, segmenter_images


@pytest.mark.slow
def test_trained_weights_are_independent_of_scored_lesions(run_experiment, root, predictions, tmp_path, monkeypatch):
    modified_data, rng = shutil.copytree(root / "drawn", tmp_path / "drawn"), np.random.default_rng(0)
    for image in predictions.query("fold == 1")["image"]:
        Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8)).save(modified_data / "images" / f"{image}.jpg")
        Image.fromarray(rng.random((48, 64)) < 0.5).save(modified_data / "masks" / f"{image}_segmentation.png")
    before, segmenter_images = run_with_spies(run_experiment, monkeypatch, tmp_path / "before")
    after, _ = run_with_spies(
        run_experiment, monkeypatch, tmp_path / "after", data=modified_data, store=tmp_path / "store"
    )
    assert len(before) == 3 + 2 * 6
    chex.assert_trees_all_equal(before, after)

    assert set(get_lesion_ids(segmenter_images)).isdisjoint(get_lesion_ids(predictions["image"]))
    assert sorted([*segmenter_images, *predictions["image"]]) == [
        f"drawn_{n:04}" for n in range(TEST_IMAGE_COUNT, IMAGE_COUNT)
    ]


@pytest.mark.parametrize("count", [2, 3, 5])
def test_folds_score_every_example_once_and_never_split_lesions(root, count):
    folds = read_datasets(root).create_folds(read_experiment_config(CONFIG).config, count, "lesion")
    assert set(sum(fold["split"] == "scored" for fold in folds)) == {1}
    for fold in folds:
        assert set(fold["split"].groupby(get_lesion_ids(fold["image"])).nunique()) == {1}
        assert dict(fold.groupby("split")["melanoma"].nunique()) == {"scored": 2, "train": 2, "validation": 2}


@pytest.mark.slow
def test_near_duplicates_with_different_ids_share_group(root, tmp_path):
    images = shutil.copytree(root / "drawn", tmp_path / "drawn") / "images"
    Image.fromarray(read_image(images / "drawn_0022.jpg")).save(images / "drawn_0092.jpg", quality=85)
    shutil.copy(root / "splits.csv", tmp_path)
    datasets = read_datasets(tmp_path)
    groups = pd.concat([datasets.examples, datasets.mask_sets[0].examples]).set_index("image")["group"]
    assert groups["drawn_0092"] == groups["drawn_0097"] == groups["drawn_0022"]


@pytest.mark.slow
def test_lesions_shared_across_datasets_are_not_both_scored_and_trained_on(root, tmp_path):
    def select_first_images(table):
        return table[(table.index < 40) & (table.index % 10 < 5)]

    masks = copy_dataset_with_edit(root / "drawn", tmp_path / "masks", select_first_images)
    datasets = read_datasets(root, [masks])
    assert sorted(datasets.examples["image"]) == [f"drawn_{n:04}" for n in range(40, IMAGE_COUNT)]
    assert set(get_lesion_ids(datasets.mask_sets[0].examples["image"]) // 10) == {1, 2, 3}
    assert set(get_lesion_ids(read_datasets(root, [masks], root / "drawn").veil["image"]) // 10) == {1, 2, 3}


@pytest.mark.slow
def test_table_1_scores_only_lesions_outside_all_training_sets(root, tmp_path):
    small = copy_dataset_with_edit(root / "drawn", tmp_path / "small", lambda table: table[:50])
    planned, scored = segmenters._plan_segmenters(
        read_experiment_config(CONFIG), read_datasets(root, [root / "drawn", small])
    )
    assert [(segmenter.data.path.name, segmenter.settings.epochs) for segmenter in planned] == [("small", 3)] * 2 + [
        ("drawn", 2)
    ] * 2
    training_lesions = set(get_lesion_ids(pd.concat(segmenter.data.examples["image"] for segmenter in planned)))
    assert scored and all(training_lesions.isdisjoint(get_lesion_ids(dataset.examples["image"])) for dataset in scored)
    assert min(training_lesions) == TEST_IMAGE_COUNT


@pytest.mark.parametrize("held_out", [None, 0, 1, 2])
@pytest.mark.parametrize("source", ["train", "validation"])
def test_committee_training_stopping_and_selection_lesions_are_disjoint(root, source, held_out):
    config = read_experiment_config(CONFIG | {"splits": {"validation": 0.5}, "committee": {"folds": 3}}).config
    examples = read_datasets(root).create_folds(config, 3, "lesion")[0]
    fitted, stopping = (examples.iloc[rows] for rows in fusion.get_fitting_indices(examples, config, source, held_out))
    assert (set(fitted["split"]), set(stopping["split"])) == ({source}, {"validation"})
    assert set(fitted["group"]).isdisjoint(stopping["group"])
    unused = examples.drop([*fitted.index, *stopping.index]).query("split == 'validation'")
    assert unused["melanoma"].nunique() == (0 if held_out is None else 2)
    assert set(unused["group"]).isdisjoint([*fitted["group"], *stopping["group"]])
