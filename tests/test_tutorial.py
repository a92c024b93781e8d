"""Runs the tutorial's commands on synthetic lesions, with a tiny model in place of the starter model."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest

from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.exporting.verification import create_synthetic_probes
from tests.test_docs import CHECKOUT, parse_page

TUTORIAL = CHECKOUT / "docs" / "tutorial.md"
TINY_MODEL = CHECKOUT / "tests" / "models" / "format-2"
LESION_COUNT = 75  # 30 melanomas, and `calibrate` needs 29.


def write_clinic(directory):
    """The images and ids differ from those that the tiny model was trained on, which it would exclude."""
    write_synthetic_dataset(directory, LESION_COUNT, seed=1234, shape=(48, 64))
    shutil.rmtree(directory / "masks")
    labels = pd.read_csv(directory / "labels.csv")
    names = [f"IMG_{index:04}.jpg" for index in labels.index]
    for stem, name in zip(labels["image"], names, strict=True):
        (directory / "images" / f"{stem}.jpg").rename(directory / "images" / name)
    labels = labels[["diagnosis"]].assign(image=names, lesion_id=[f"L{index}" for index in labels.index])
    labels.to_csv(directory / "labels.csv", index=False)


def expand_commands(script):
    """Returns the arguments of each `mdjax` command after shell expansion, so that all can run in this process."""
    recorder = r"""mdjax() { printf '%s\0' "$@"; echo; }"""
    output = subprocess.check_output(["bash", "-eu", "-c", f"{recorder}\n{script}"], text=True)
    return [line.split("\0")[:-1] for line in output.splitlines()]


@pytest.mark.slow
def test_tutorial_commands_write_the_files_that_it_names(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Each image size in the export's self-check takes a compilation.
    monkeypatch.setattr("mdjax.commands.export.create_synthetic_probes", lambda: create_synthetic_probes()[-1:])
    write_clinic(Path("clinic"))
    installation, *scripts = (token.content for token in parse_page(TUTORIAL) if token.info == "sh")
    assert "pip install" in installation
    for script in scripts:
        for arguments in expand_commands(script):
            status, output = command(*(TINY_MODEL if argument == "starter" else argument for argument in arguments))
            assert status == 0, output

    named_paths = re.findall(r"`(\w+/[\w./-]*)`", TUTORIAL.read_text(encoding="utf-8"))
    assert "cv/report.html" in named_paths
    assert [path for path in named_paths if not Path(path).exists()] == []
    assert json.loads(Path("cv/metrics.json").read_text())["pooled"]["images"] == LESION_COUNT
    status, output = command("evaluate", "calibrated", "--data", "clinic", "-o", "leaked")
    assert status == 1
    assert "none is left to score" in output
