"""Several data sets in one run: their splits, the guarantee for each, and referring other cancers."""

import json
import shutil
import tomllib
from dataclasses import replace
from types import SimpleNamespace

import chex
import numpy as np
import pandas as pd
import pytest

import mdjax
from mdjax.data.datasets import read_datasets, split_datasets
from mdjax.data.splits import assign_splits
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.model.metadata import create_unguaranteed_threshold
from mdjax.runs.guarantees import fit_thresholds
from tests.support.training import TINY_CONFIG_TOML, create_config

CLASSES = ["MEL", "NV", "BCC", "BKL"]
SPLIT_OPTIONS = {"seed": 0, "fractions": {"validation": 0.2, "test": 0.2}}


def write_clinic(directory, image_count, seed, other_labels=("nevus",)):
    """Writes a data set without masks. All clinics use the same image and lesion ids."""
    write_synthetic_dataset(directory, image_count, seed=seed, shape=(48, 64))
    shutil.rmtree(directory / "masks")
    table = pd.read_csv(directory / "labels.csv")[["image", "diagnosis", "lesion_id"]]
    labels = table["diagnosis"].where(table["diagnosis"] == "melanoma", np.resize(other_labels, image_count))
    table.assign(diagnosis=labels).to_csv(directory / "labels.csv", index=False)
    return directory


def write_split_file(path, splits):
    images = [f"drawn_{index:04d}" for index in range(len(splits))]
    pd.DataFrame({"image": images, "split": splits}).to_csv(path, index=False)
    return path


def create_calibration(source_sizes, rng):
    """Returns melanomas, whose probabilities are uniform below 1 at "easy" and below 0.1 at any other source."""
    sources = np.repeat(list(source_sizes), list(source_sizes.values()))
    examples = pd.DataFrame({"source": sources, "melanoma": True, "group": range(len(sources))})
    probabilities = rng.random(len(sources)) * np.where(sources == "easy", 1, 0.1)
    return examples, SimpleNamespace(min_probability=probabilities, other_cancer_probability=np.zeros(len(sources)))


@pytest.fixture(scope="module")
def clinics(tmp_path_factory):
    root = tmp_path_factory.mktemp("clinics")
    return [
        write_clinic(root / "north", 60, 0, ("nevus", "bcc", "bkl")),
        write_clinic(root / "south", 40, 1, ["benign"]),
    ]


@pytest.fixture(scope="module")
def run(clinics, tmp_path_factory):
    config = mdjax.Config.model_validate(
        tomllib.loads(TINY_CONFIG_TOML) | {"classes": CLASSES, "splits": {"validation": 0.25}}
    )
    mdjax.train(config, clinics, directory := tmp_path_factory.mktemp("run"), shared_ids=False)
    return directory


@pytest.mark.slow
def test_equal_lesion_ids_stay_in_one_split_unless_shared_ids_is_false(clinics):
    examples = read_datasets(clinics, None, None)
    assert examples["image"].is_unique and set(examples["source"]) == {"north", "south"}
    grouped = split_datasets(examples, (), **SPLIT_OPTIONS)
    assert grouped.groupby("lesion")["split"].nunique().max() == 1
    assert len(grouped) < len(split_datasets(examples, (), shared_ids=False, **SPLIT_OPTIONS)) == 100


@pytest.mark.slow
def test_each_dataset_follows_its_split_file_and_merged_file_restores_both(clinics, tmp_path):
    expected = [["train"] * 50 + ["test"] * 10, ["test"] * 40]
    files = [write_split_file(tmp_path / f"{index}.csv", splits) for index, splits in enumerate(expected)]
    examples, options = read_datasets(clinics, None, None), SPLIT_OPTIONS | {"shared_ids": False}
    table = split_datasets(examples, files, **options)
    assert list(table.sort_values("path")["split"] == "test") == [
        split == "test" for splits in expected for split in splits
    ]
    table[["image", "split"]].to_csv(tmp_path / "merged.csv", index=False)
    assert split_datasets(examples, [tmp_path / "merged.csv"], **options).equals(table)


@pytest.mark.slow
def test_test_image_of_one_dataset_is_not_trained_on_from_another(clinics, tmp_path):
    copy = shutil.copytree(clinics[0], tmp_path / "copy")
    splits = [["train"] * 60, ["test"] * 10 + ["train"] * 50]
    files = [write_split_file(tmp_path / f"{index}.csv", dataset_splits) for index, dataset_splits in enumerate(splits)]
    table = split_datasets(read_datasets([clinics[0], copy], None, None), files, **SPLIT_OPTIONS)
    assert list(table["split"] == "test") == [True] * 10 + [False] * 50


def test_split_file_that_lists_no_dataset_is_rejected(clinics, tmp_path):
    (tmp_path / "other.csv").write_text("image,split\nelsewhere,test\n")
    with pytest.raises(mdjax.InputError, match=r"other\.csv: is the split file of none"):
        split_datasets(read_datasets(clinics, None, None), [tmp_path / "other.csv"], **SPLIT_OPTIONS)


def test_calibration_takes_melanomas_and_other_cancers_from_each_validated_source():
    diagnoses = np.tile(np.repeat(["MEL", "BCC", "NV"], 200), 3)
    examples = pd.DataFrame({"diagnosis": diagnoses, "source": np.repeat(["a", "b", "train only"], 600)})
    ids = [f"image{index}" for index in range(len(examples))]
    is_validation = (examples.index % 10 == 0) & (examples["source"] != "train only")
    examples = examples.assign(image=ids, digest=ids, lesion="", patient="", veil=None, malignant=diagnoses != "NV")
    examples = examples.assign(melanoma=diagnoses == "MEL", stated_split=np.where(is_validation, "val", "train"))
    table = assign_splits(examples, other_cancers=True, **SPLIT_OPTIONS).query("split == 'calibration'")
    counts = table.query("diagnosis != 'NV'").value_counts(["source", "diagnosis"]).to_dict()
    assert counts == {(source, diagnosis): 61 for source in "ab" for diagnosis in ("MEL", "BCC")}


@pytest.mark.slow
def test_guarantee_holds_on_the_hardest_source():
    rng, config = np.random.default_rng(0), create_config()
    thresholds = [
        fit_thresholds(*create_calibration({"easy": 200, "hard": 30}, rng), config)["threshold"] for _ in range(100)
    ]
    assert np.mean(np.array(thresholds) <= 0.01) >= 0.92  # 0.01 is the hard source's 10th percentile.


def test_card_names_guaranteed_sources_and_sensitivity_when_left_out():
    examples, scores = create_calibration({"easy": 100, "hard": 40, "small": 5}, np.random.default_rng(0))
    sources = fit_thresholds(examples, scores, create_config())["sources"]
    assert [(source.calibration_lesions, source.is_guaranteed) for source in sources] == [
        (100, True),
        (40, True),
        (5, False),
    ]
    other_probabilities = scores.min_probability[examples["source"] != "hard"]
    threshold = min(
        mdjax.threshold_for_sensitivity(other_probabilities), mdjax.threshold_for_sensitivity(other_probabilities[:100])
    )
    assert sources[1].left_out_sensitivity == np.mean(scores.min_probability[100:140] >= threshold) < 0.9


@pytest.mark.parametrize(("cancer_count", "expected"), [(0, 0.3), (5, 0.3), (29, 0.8)])
def test_too_few_other_cancers_never_raise_their_threshold(cancer_count, expected):
    diagnoses = np.array(["MEL"] + ["BCC"] * cancer_count)
    examples = pd.DataFrame({"diagnosis": diagnoses, "melanoma": diagnoses == "MEL", "malignant": True, "source": ""})
    probabilities = np.full(len(examples), 0.8)
    scores = SimpleNamespace(min_probability=probabilities, other_cancer_probability=probabilities)
    previous = create_unguaranteed_threshold(0.3)
    fields = fit_thresholds(examples.assign(group=examples.index), scores, create_config(classes=CLASSES), previous)
    assert fields["other_cancers"].threshold == pytest.approx(expected, rel=1e-4)


def test_run_reports_each_source(run):
    metrics, table = json.loads((run / "metrics.json").read_text()), pd.read_csv(run / "predictions.csv")
    for source, rows in table.query("split == 'test'").groupby("source"):
        benign = rows[~rows["true_diagnosis"].isin(["MEL", "BCC"])]
        assert metrics["test"]["sources"][source]["benign"]["cleared"] == sum(benign["decision"] == "melanoma_unlikely")
        assert metrics["test"]["sources"][source]["images"] == len(rows)
    assert all(f"<th>{source}</th>" in (run / "report.html").read_text() for source in ("north", "south"))


@pytest.mark.parametrize(("factor", "decision"), [(0.99, "refer"), (1.01, "melanoma_unlikely")])
def test_suspected_other_cancer_is_referred_with_reason(run, clinics, factor, decision):
    model, image = mdjax.load(run), mdjax.read_image(clinics[0] / "images" / "drawn_0001.jpg")
    probability = model.predict(image).other_cancer_probability
    weighted = np.array(list(model.predict(image).classes.values())) * np.exp(model.variables["priors"])
    assert probability == pytest.approx(weighted[2] / weighted.sum(), rel=1e-4)
    thresholds = {"threshold": 0.999, "other_cancers": create_unguaranteed_threshold(factor * probability)}
    row = replace(model, card=model.card.model_copy(update=thresholds)).predict(image).as_row()
    assert row["decision"] == decision and ("carcinoma" in row["reason"]) == (decision == "refer")


def test_tuning_on_few_binary_labels_keeps_classes_and_committee_and_logs_it(run, tmp_path, command):
    clinic = write_clinic(tmp_path / "east", 40, 2, ["benign"])
    status, output = command("train", "--from", run, "--data", clinic, "-o", tmp_path / "run", "--no-shared-ids")
    before_training = output.partition("Training classifier")[0]
    assert status == 0 and "stay those of the source model" in before_training
    assert "the guaranteed sensitivity will be" in before_training
    source, tuned = mdjax.load(run), mdjax.load(tmp_path / "run")
    assert tuned.card.classes == tuple(CLASSES) and tuned.card.other_cancers.calibration_lesions == 0
    chex.assert_trees_all_equal(*([model.variables[name] for name in ("fusion", "platt")] for model in (source, tuned)))


def test_calibrate_refuses_too_few_melanomas_and_never_takes_test_rows(run, tmp_path):
    clinic = write_clinic(tmp_path / "east", 40, 2)
    table = pd.read_csv(clinic / "labels.csv").assign(split=["test"] * 20 + ["train"] * 20)
    table.to_csv(clinic / "labels.csv", index=False)
    model, melanoma_count = mdjax.load(run), sum(table["diagnosis"][20:] == "melanoma")
    with pytest.raises(mdjax.InputError, match=rf"has {melanoma_count} melanoma lesions.* needs 29") as raised:
        mdjax.calibrate(model, clinic, shared_ids=False)
    sensitivity = float(str(raised.value).split()[-1].removesuffix("."))
    card = mdjax.calibrate(model, clinic, sensitivity=sensitivity, shared_ids=False).card
    assert (card.calibration_lesions, card.promised_sensitivity) == (melanoma_count, sensitivity)


@pytest.mark.slow
def test_collapsed_model_is_reported_as_no_better_than_chance(clinics, tmp_path, command):
    (tmp_path / "config.toml").write_text(TINY_CONFIG_TOML.replace("[committee]", "[committee]\nlearning_rate = 1e3"))
    _, output = command("train", tmp_path / "config.toml", "--data", clinics[0], "-o", tmp_path / "run")
    assert "no better than chance" in output
    assert "no better than chance" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.parametrize("change", [{"threshold": 7}, {"prevalence": -1}, {"classes": ["MEL", "other"]}])
def test_metadata_out_of_bounds_is_rejected(run, change):
    card = mdjax.load(run).card
    with pytest.raises(ValueError, match=next(iter(change))):
        card.model_validate(card.model_dump() | change)


def test_model_rejects_image_with_degenerate_aspect_ratio(run):
    image = np.random.default_rng(0).integers(0, 256, (50, 2000, 3), np.uint8)
    assert "too_small" in mdjax.load(run).predict(image).flags


def test_model_repr_is_short(run):
    assert len(repr(mdjax.load(run))) < 200


def create_amelanotic_calibration(amelanotic_fraction, rng, melanoma_count=100):
    """Returns 29 carcinomas and some melanomas. The amelanotic ones score below 0.001, and resemble carcinomas."""
    diagnoses = np.repeat(["MEL", "BCC"], [melanoma_count, 29])
    examples = pd.DataFrame({"diagnosis": diagnoses, "melanoma": diagnoses == "MEL", "malignant": True, "source": ""})
    is_pink = (diagnoses == "BCC") | (rng.random(len(examples)) < amelanotic_fraction)
    probabilities = rng.random(len(examples)) * np.where(is_pink, 0.001, 1)
    scores = SimpleNamespace(min_probability=probabilities, other_cancer_probability=is_pink * 0.8)
    return examples.assign(group=examples.index), scores


def test_guarantee_counts_melanomas_that_are_referred_as_other_cancers():
    rng, config = np.random.default_rng(0), create_config(classes=CLASSES)
    thresholds = [fit_thresholds(*create_amelanotic_calibration(0.2, rng), config)["threshold"] for _ in range(100)]
    miss_rates = 0.8 * np.array(thresholds)  # The pigmented 80% score uniformly, and only they can be missed.
    assert np.mean(miss_rates <= 0.1) >= 0.92
    assert miss_rates.mean() == pytest.approx(5 / 101, abs=0.01)  # The expectation of the 5th lowest of 100.


def test_threshold_is_at_most_the_median_if_all_melanomas_are_referred_as_other_cancers():
    examples, scores = create_amelanotic_calibration(1, np.random.default_rng(0))
    threshold = fit_thresholds(examples, scores, create_config(classes=CLASSES))["threshold"]
    assert threshold == pytest.approx(np.median(scores.min_probability[:100]), rel=1e-4)


def test_left_out_source_does_not_set_the_threshold_for_other_cancers():
    """Only the carcinomas of "south" lower that threshold enough to refer its 10 amelanotic melanomas."""
    rows = [("north", "MEL", 0.6, 0.0)] * 40 + [("north", "BCC", 0.0, 0.9)] * 40 + [("south", "MEL", 0.7, 0.0)] * 30
    rows += [("south", "MEL", 0.01, 0.3)] * 10 + [("south", "BCC", 0.0, 0.2)] * 40
    examples = pd.DataFrame(rows, columns=["source", "diagnosis", "min_probability", "other_cancer_probability"])
    examples = examples.assign(melanoma=examples["diagnosis"] == "MEL", malignant=True, group=examples.index)
    fields = fit_thresholds(examples, examples, create_config(classes=CLASSES))
    assert (fields["threshold"], fields["other_cancers"].threshold) == pytest.approx((0.6, 0.2), rel=1e-4)
    assert {source.name: source.left_out_sensitivity for source in fields["sources"]} == {"north": 0, "south": 0.75}
