"""Experiments that mdjax 0.1 finished. `create_format_1.py` created the archive."""

import json
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest

from mdjax.commands import experiment as experiment_module
from mdjax.experiments.fold_jobs import read_results


@pytest.fixture(scope="module")
def archive_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format-1")
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(directory, filter="data")
    return directory


def test_read_results_opens_released_fold_file(archive_directory):
    directory = archive_directory / "committees" / "folds"
    content = json.loads((directory / "committees-fold2.json").read_text())
    result, expected = read_results(directory, content["identity"])["committees", 2], content["result"]
    assert (result.device, result.seconds) == (expected["device"], expected["seconds"])
    assert result.images.to_dict("split", index=False) == expected["images"]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "csv_count"), [("committees", 8), ("leak", 3)])
def test_released_experiment_reproduces_tables_without_training(
    run_experiment, archive_directory, tmp_path, monkeypatch, name, csv_count
):
    monkeypatch.delattr(experiment_module, "FoldTrainer")
    # The upgrade step: keep only folds/, since no command replaces a file that has no manifest record.
    shutil.copytree(archive_directory / name / "folds", tmp_path / "folds")
    expected = {path.name: pd.read_csv(path) for path in (archive_directory / name).glob("*.csv")}
    assert len(expected) == csv_count
    run_experiment(name, tmp_path, data=archive_directory / "drawn", splits=archive_directory / "splits.csv")
    for file_name, table in expected.items():
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / file_name), table, rtol=1e-9, obj=file_name)
    assert (tmp_path / "results.md").read_bytes() == (archive_directory / name / "results.md").read_bytes()
