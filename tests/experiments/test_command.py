"""Planning, resuming and input validation of experiments."""

import shutil

import pandas as pd
import pytest

import mdjax
from mdjax.commands import experiment as experiment_module
from mdjax.config_files import get_packaged_config_path
from mdjax.experiments import committees
from mdjax.experiments.catalog import EXPERIMENTS
from mdjax.experiments.experiment_config import read_experiment_config
from tests.support.experiment_design import CONFIG, read_datasets
from tests.support.training import copy_dataset_with_edit

pytestmark = pytest.mark.slow


def test_folds_from_separate_machines_merge_to_same_tables(run_experiment, root, tables, tmp_path, capsys, monkeypatch):
    run_experiment("committees", tmp_path / "second", folds=[2])
    assert "Missing folds: 1." in capsys.readouterr().err
    assert "These results are partial" in (tmp_path / "second" / "results.md").read_text(encoding="utf-8")
    shutil.copytree(tmp_path / "second" / "folds", tmp_path / "all" / "folds")
    shutil.copy(root / "committees" / "folds" / "committees-fold1.json", tmp_path / "all" / "folds")
    monkeypatch.delattr(experiment_module, "FoldTrainer")
    moved = shutil.copytree(root / "drawn", tmp_path / "elsewhere")
    for name, table in run_experiment("committees", tmp_path / "all", data=moved).items():
        pd.testing.assert_frame_equal(table, tables[name])


def test_experiment_takes_a_data_frame_and_needs_no_output(run_experiment, root, tables):
    data = pd.read_csv(root / "drawn" / "labels.csv")
    data["mask"] = [root / "drawn" / "masks" / f"{name}_segmentation.png" for name in data["image"]]
    data["image"] = [root / "drawn" / "images" / f"{name}.jpg" for name in data["image"]]
    actual = run_experiment("committees", None, data=data)
    assert actual.keys() == tables.keys()
    for name, table in actual.items():
        pd.testing.assert_frame_equal(table, tables[name])


def test_experiment_rejects_mismatched_or_corrupt_fold_files(run_experiment, root, tables, tmp_path):
    folds = shutil.copytree(root / "committees" / "folds", tmp_path / "out" / "folds")
    with pytest.raises(mdjax.InputError, match=r"fold1.json: was made with settings/splits/seed = 0, not 1"):
        run_experiment("committees", tmp_path / "out", config=CONFIG | {"seed": 1})
    with pytest.raises(mdjax.InputError, match="was made with other main data"):
        run_experiment(
            "committees",
            tmp_path / "out",
            data=copy_dataset_with_edit(root / "drawn", tmp_path / "fewer", lambda table: table[:-10]),
        )
    with pytest.raises(mdjax.InputError, match="experiment = committees, not leak"):
        run_experiment("leak", tmp_path / "out")
    (folds / "committees-fold2.json").write_bytes((folds / "committees-fold2.json").read_bytes()[:999])
    with pytest.raises(mdjax.InputError, match=r"fold2.json: is not a complete fold result"):
        run_experiment("committees", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["folds"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("table9", {}, "no experiment .* one of segmenters, backbones"),
        ("leak", {"folds": [3]}, "no fold 3. They run from 1 to 2"),
        ("leak", {"veil_data": "x"}, "--veil-data would go unused"),
        ("leak", {"backbones": ["resnet5"]}, 'no backbone "resnet5"'),
        ("leak", {"backbones": ["inception_v3=random"]}, "needs a size of at least"),
        ("leak", {"config": CONFIG | {"experiment": {"fold": 2}}}, "experiment.fold: unknown key"),
        ("leak", {"config": CONFIG | {"experiment": {"leak": {"tuned": {"epoch": 1}}}}}, "leak.tuned.epoch: unknown"),
        ("committees", {"config": CONFIG | {"experiment": {"folds": 20}}}, "need 40 of each"),
        ("committees", {"config": get_packaged_config_path("ensemble")}, 'need task = "melanoma"'),
        ("segmenters", {"config": CONFIG | {"segmenter": None}}, r"needs a config with a \[segmenter\]"),
    ],
)
def test_experiment_rejects_invalid_input_before_writing(run_experiment, tmp_path, name, options, message):
    with pytest.raises(mdjax.InputError, match=message):
        run_experiment(name, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("accelerator", "config"), [(False, "cpu.toml"), (True, "paper.toml")])
def test_command_selects_default_config_by_device(command, root, tmp_path, monkeypatch, accelerator, config):
    monkeypatch.setattr(experiment_module, "is_on_accelerator", lambda: accelerator)
    data = "--data", root / "drawn", "--splits", root / "splits.csv"
    status, output = command("experiment", "table4", *data, "--fold", 6, "-o", tmp_path)
    assert status == 1 and config in output and "They run from 1 to 5" in output
    assert (
        "is not an output directory of `mdjax experiment`"
        in command("experiment", "leak", "--data", root / "drawn", "-o", root / "drawn")[1]
    )


@pytest.mark.parametrize("config", ["paper", "experiments/cpu"])
def test_packaged_configs_plan_paper_design(root, config):
    spec, datasets = read_experiment_config(get_packaged_config_path(config)), read_datasets(root)
    plans = {experiment.name: experiment.plan_jobs(spec, datasets) for experiment in EXPERIMENTS}
    first_round = [job.classifiers[0] for job in plans["backbones"] if job.name.startswith("round1")]
    assert (len(first_round), len({classifier.backbone for classifier in first_round})) == (27, 9)
    assert {classifier.balance for classifier in first_round} == {"none"}
    assert len(plans["committees"]) == len(committees.get_seed_columns(spec, "softmax")) == 5
    assert [variant.bias for variant in committees.get_variants(spec, []).values()] == [1, 5, 10, 20, 50, 100, 1]
