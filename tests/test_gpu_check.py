"""`make test-gpu`'s logic, on the CPU."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import mdjax
from benchmarks.gpu_check.__main__ import run_groups
from benchmarks.gpu_check.inference import compare_evidence, compare_predictions
from benchmarks.gpu_check.training import check_demo

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture
def run_command(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    command = [sys.executable, "-m", "benchmarks.gpu_check"]
    return lambda *arguments: subprocess.run([*command, *arguments], cwd=CHECKOUT, capture_output=True, text=True)


def create_predictions(probabilities, decisions=("refer",) * 3):
    return pd.DataFrame({"melanoma_probability": probabilities, "decision": decisions})


def test_command_fails_without_accelerator(run_command):
    result = run_command()
    assert result.returncode == 1 and "no accelerator" in result.stderr


def test_reduced_checks_pass_on_cpu(run_command, tmp_path):
    names, path = ["predictions", "evidence", "unet", "densenet"], tmp_path / "results.json"
    result = run_command("--cpu", "--model", "tests/models/format-1", "--json", path, "--checks", *names)
    assert result.returncode == 0, result.stdout + result.stderr
    results = json.loads(path.read_text())
    assert results["passed"] and list(results["checks"]) == names
    assert results["checks"]["evidence"]["l2_norm_bits"] > 0


def test_demo_check_passes_for_trained_demo(demo_directory, monkeypatch, tmp_path):
    monkeypatch.setattr(mdjax, "demo", lambda directory: shutil.copy(demo_directory / "metrics.json", directory))
    assert check_demo(tmp_path)["passed"]


def test_failure_is_written_before_next_check_runs(tmp_path):
    path = tmp_path / "results.json"
    checks = {"failing": lambda: 1 / 0, "reading": lambda: {"passed": True, "snapshot": json.loads(path.read_text())}}
    assert not run_groups([checks], {}, path, jobs=1)
    results = json.loads(path.read_text())
    earlier_checks = results["checks"]["reading"]["snapshot"]["checks"]
    assert "ZeroDivisionError" in earlier_checks["failing"]["error"] and earlier_checks["reading"] is None
    assert results["passed"] is False


@pytest.mark.parametrize(
    ("actual", "should_pass"),
    [
        (create_predictions([0.500001, 0.6, 0.701]), True),
        (create_predictions([0.501, 0.601, 0.701]), False),
        (create_predictions([0.5, 0.6, 0.75]), False),
        (create_predictions([0.5, 0.6, np.nan]), False),
        (create_predictions([0.5, 0.6, 0.7], ["melanoma_unlikely", "refer", "refer"]), False),
    ],
)
def test_compare_predictions_allows_only_rounding(actual, should_pass):
    assert compare_predictions(actual, create_predictions([0.5, 0.6, 0.7]))["passed"] is should_pass


@pytest.mark.parametrize(
    ("actual", "expected", "should_pass"), [(1.001, 1, True), (1.1, 1, False), (np.nan, 1, False), (0, 0, False)]
)
def test_compare_evidence_allows_only_rounding(actual, expected, should_pass):
    assert compare_evidence(np.full((3, 5), actual), np.full((3, 5), expected))["passed"] is should_pass
