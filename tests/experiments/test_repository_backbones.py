"""`experiment --backbone` with a repository."""

from pathlib import Path

import pytest

from mdjax.commands import experiment as experiment_module
from mdjax.model.pipeline import Pipeline
from mdjax.networks import pretrained
from mdjax.networks.backbones.architectures import ARCHITECTURES
from mdjax.runs.caching import compute_backbone_key
from tests.support.backbones import create_random_variables
from tests.support.experiment_design import TINY_RESNET
from tests.support.repositories import MEAN, write_repository
from tests.support.training import create_config


@pytest.mark.slow
def test_backbones_experiment_uses_repository_weights_and_finds_its_folds(run_experiment, tmp_path, monkeypatch):
    for module in (experiment_module, pretrained):
        monkeypatch.setattr(module, "locate_weights", Path)
    monkeypatch.setitem(ARCHITECTURES, "tiny", backbone := TINY_RESNET())
    repository = write_repository(tmp_path / "net", "tiny", backbone, create_random_variables(backbone))
    tables = run_experiment("backbones", tmp_path / "out", backbones=[repository], folds=[1])
    assert tables["table2"][["backbone", "runs"]].to_numpy().tolist() == [[repository, 1]]


def test_backbone_key_changes_with_repository_normalization(tmp_path):
    config, keys = create_config(classifiers=[{"view": "whole", "backbone": str(tmp_path)}]), set()
    for std in (0.2, 0.3):
        write_repository(tmp_path, "resnet18", pretrained_cfg={"mean": MEAN, "std": [std] * 3})
        keys.add(compute_backbone_key(Pipeline(config), str(tmp_path), (32, 32, 3)))
    assert len(keys) == 2
