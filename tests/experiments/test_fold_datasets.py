"""What each fold of `cross-validate` fits on and scores. Nothing is trained."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mdjax
from mdjax.data.datasets import compute_fingerprints
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.experiments import fold_datasets
from mdjax.runs.run_datasets import AuxiliaryDataset
from mdjax.runs.source_models import SourceModels
from tests.support.datasets import create_example_table
from tests.support.training import create_config

FITTED_SPLITS = ["train", "validation", "calibration"]


@pytest.fixture(scope="module")
def source_model():
    return mdjax.load(Path(__file__).parents[1] / "models" / "format-2")


def create_examples(count=90, **columns):
    """Every third image is a melanoma, and each third of the images is from one clinic."""
    melanoma = np.arange(count) % 3 == 0
    defaults = {"melanoma": melanoma, "source": np.repeat(["a", "b", "c"], 30)[:count], "dataset": "data"}
    defaults |= dict.fromkeys(["mask_path", "stated_split", "copy_of", "prefix"], "")
    table = create_example_table(count, **defaults | columns)
    return table.assign(path=table["image"] + ".jpg", label=np.where(table["melanoma"], "MEL", "NV"))


def plan_folds(examples, source_models=None, group_by=None, **options):
    source_models = source_models or SourceModels(create_config())
    return fold_datasets.plan_folds("data", source_models, examples, fold_values=examples.get(group_by), **options)


def get_splits(plan):
    """Returns a row for each image and a column for each fold."""
    return pd.DataFrame({name: datasets.main.set_index("image")["split"] for name, datasets in plan.folds.items()})


def mark_as_seen(model, examples):
    card = model.card.model_copy(update={"training_fingerprints": tuple(compute_fingerprints(examples))})
    return SourceModels(create_config(), replace(model, card=card))


@pytest.mark.parametrize("group_by", [None, "source"])
@pytest.mark.parametrize("seed", range(3))
def test_no_id_of_a_scored_image_is_fitted_on(seed, group_by):
    rng = np.random.default_rng(seed)
    ids = {
        name: np.where(rng.random(90) < 0.3, rng.integers(15, size=90).astype(str), "")
        for name in ("lesion", "patient", "copy_of")
    }
    examples = create_examples(**ids).set_index("image", drop=False).rename_axis(None)
    plan = plan_folds(examples.reset_index(drop=True), SourceModels(create_config(seed=seed)), group_by)
    splits = get_splits(plan)
    assert len(splits) == 90 and ((splits == "test").sum(axis=1) == 1).all()
    for _, fold in splits.items():
        scored, fitted = examples[fold == "test"], examples[fold.isin(FITTED_SPLITS)]
        for name in [*ids, *filter(None, [group_by])]:
            assert set(scored[name]) & set(fitted[name]) <= {""}
        for name in ids:
            assert (fold[fitted.index][fitted[name] != ""].groupby(fitted[name]).nunique() == 1).all()
    assert any("does not fit on" in note for note in plan.notes) == bool(group_by)


def test_folds_balance_melanomas_and_sources():
    examples = create_examples()
    fold = (get_splits(plan_folds(examples)) == "test").idxmax(axis=1).to_numpy()
    counts = pd.crosstab(fold, [examples["melanoma"], examples["source"]])
    assert counts.to_numpy().tolist() == [[4, 4, 4, 2, 2, 2]] * 5


@pytest.mark.parametrize("is_split_file", [False, True])
def test_given_test_split_is_in_no_fold(is_split_file, tmp_path):
    given = np.resize(["train", "validation", "calibration", "train", "test"], 90)
    examples = create_examples(stated_split="" if is_split_file else given)
    examples.loc[[3, 4], "copy_of"] = "photo0003"
    examples.assign(split=given)[["image", "split"]].to_csv(tmp_path / "splits.csv", index=False)
    plan = plan_folds(examples, split_files=[tmp_path / "splits.csv"] * is_split_file)
    assert set(get_splits(plan).index) == set(examples["image"][given != "test"]) - {"photo0003"}
    assert (plan.left_out["test"], plan.left_out["duplicates"]) == (18, 1)


@pytest.mark.parametrize("group_by", [None, "source"])
def test_lesions_that_the_source_model_saw_are_never_held_out(source_model, group_by):
    examples = create_examples()
    examples.loc[[0, 40], "patient"] = "one patient"
    plan = plan_folds(examples, mark_as_seen(source_model, examples[:10]), group_by)
    splits = get_splits(plan)
    assert set(splits.iloc[[*range(10), 40]].stack()) == ({"train", "unused"} if group_by else {"train"})
    assert (splits == "test").sum(axis=None) == 79 and plan.left_out["seen"] == 11
    if group_by:
        assert set(splits["a"][:10]) == {"unused"} and any('"a" is not a new source' in note for note in plan.notes)


def test_images_without_a_group_value_are_in_no_fold():
    examples = create_examples()
    examples.loc[:4, "source"] = ""
    plan = plan_folds(examples, group_by="source")
    assert list(get_splits(plan).index) == list(examples["image"][5:]) and plan.left_out["unknown_group"] == 5


def test_fold_count_with_group_by_keeps_each_value_in_one_fold():
    examples = create_examples(day=(np.arange(90) // 3).astype(str))
    with pytest.raises(mdjax.InputError, match=r'"day" has 30 values.* --folds 5'):
        plan_folds(examples, group_by="day")
    fold = (get_splits(plan_folds(examples, group_by="day", fold_count=3)) == "test").idxmax(axis=1)
    assert fold.groupby(examples["day"].to_numpy()).nunique().max() == 1 and list(fold.value_counts()) == [30] * 3


@pytest.mark.parametrize(("fold_count", "min_count"), [(2, 6), (3, 6), (5, 10)])
def test_minimum_lesion_count_is_accepted_and_one_fewer_is_refused(fold_count, min_count):
    examples = create_examples(2 * min_count, melanoma=np.arange(2 * min_count) % 2 == 0)
    assert len(plan_folds(examples, fold_count=fold_count).folds) == fold_count
    with pytest.raises(mdjax.InputError, match=f"{min_count - 1} melanomas and {min_count} other.* need {min_count} "):
        plan_folds(examples[1:].reset_index(drop=True), fold_count=fold_count)


def test_refusal_names_the_fold_and_the_images_that_were_seen(source_model):
    with pytest.raises(mdjax.InputError, match=r'0 melanomas and 60 other .* fold "a", which need 3'):
        plan_folds(create_examples(melanoma=np.arange(90) < 10), group_by="source")
    with pytest.raises(mdjax.InputError, match='1 values of "source"'):
        plan_folds(create_examples(source="a"), group_by="source")
    examples = create_examples()
    with pytest.raises(mdjax.InputError, match=r"0 melanomas .* 90 images show lesions that an earlier model has seen"):
        plan_folds(examples, mark_as_seen(source_model, examples))


def test_segmenter_is_the_source_models_if_only_one_clinic_has_masks(source_model):
    examples, config = create_examples(mask_path=["mask.png"] * 30 + [""] * 60), source_model.card.config
    plan = plan_folds(examples, SourceModels(config, source_model), "source")
    assert plan.source_models.segmenter_source is source_model
    assert all(datasets.segmentation is None for datasets in plan.folds.values())
    with pytest.raises(mdjax.InputError, match='fold "a": has too few masks'):
        plan_folds(examples, SourceModels(config), "source")


def test_segmentation_data_has_no_held_out_lesion_or_clinic(monkeypatch):
    examples = create_examples(lesion=[f"lesion{index}" for index in range(90)])
    examples["stated_split"] = np.where(np.arange(90) == 89, "test", "train")
    masked = create_examples(mask_path="mask.png", source=["A"] * 5 + ["other"] * 85)
    names = [f"other{index}" for index in range(90)]
    masked = masked.assign(image=names, digest=names, path=names)
    masked.loc[[10, 11], "lesion"] = ["lesion31", "lesion89"]
    auxiliary_datasets = [AuxiliaryDataset(Path("masks"), masked), None]
    monkeypatch.setattr(fold_datasets, "read_auxiliary_datasets", lambda *_: auxiliary_datasets)
    monkeypatch.setattr(fold_datasets, "read_group_columns", lambda examples, *_, **__: examples)
    plan = plan_folds(examples, SourceModels(create_config(segmenter={})), "source", segmentation_data=Path("masks"))
    dropped = {name: set(masked["image"]) - set(fold.segmentation["image"]) for name, fold in plan.folds.items()}
    assert dropped["a"] - {"other10"} == {"other0", "other1", "other2", "other3", "other4", "other11"}
    assert dropped["b"] == {"other10", "other11"}


def test_segmentation_data_has_no_held_out_value_of_any_column(tmp_path):
    examples = create_examples(camera=np.repeat(["Nikon D7", "Canon", "Sony"], 30), source="")
    write_synthetic_dataset(tmp_path / "masks", 12, seed=3, shape=(48, 64))
    table = pd.read_csv(tmp_path / "masks" / "labels.csv").drop(columns="lesion_id")

    def list_dropped_images():
        table.to_csv(tmp_path / "masks" / "labels.csv", index=False)
        plan = plan_folds(
            examples, SourceModels(create_config(segmenter={})), "camera", segmentation_data=tmp_path / "masks"
        )
        return {name: set(table["image"]) - set(fold.segmentation["image"]) for name, fold in plan.folds.items()}

    assert not any(list_dropped_images().values())
    table["camera"] = ["nikon  d7"] * 3 + ["Leica"] * 9
    assert list_dropped_images() == {"Nikon D7": set(table["image"][:3]), "Canon": set(), "Sony": set()}
