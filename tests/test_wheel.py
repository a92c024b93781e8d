"""The wheel, installed outside the checkout. Only its dependencies come from the test environment."""

import os
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pandas as pd
import pytest

import mdjax
from mdjax.data.synthetic import write_synthetic_dataset
from tests.support.training import TINY_CONFIG_TOML

CHECKOUT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", output_directory, CHECKOUT], check=True
    )
    return next(output_directory.glob("*.whl"))


def test_wheel_has_package_version_and_license(wheel):
    with zipfile.ZipFile(wheel) as archive:
        assert b"Apache License" in archive.read(f"mdjax-{mdjax.__version__}.dist-info/licenses/LICENSE")


def test_wheel_contains_types_configs_templates_and_small_starter_model(wheel):
    sizes = {entry.filename: entry.file_size for entry in zipfile.ZipFile(wheel).infolist()}
    expected_files = (
        "py.typed",
        "__init__.pyi",
        "configs/best.toml",
        "configs/experiments/cpu.toml",
        "report/templates/case.html",
    )
    assert {f"mdjax/{name}" for name in expected_files} < sizes.keys()
    assert 1e6 < sum(size for name, size in sizes.items() if name.startswith("mdjax/starter/")) < 25e6


@pytest.mark.usefixtures("hub")
def test_installed_wheel_trains_predicts_and_explains(wheel, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "site", wheel]
    subprocess.run(install, check=True)
    write_synthetic_dataset(tmp_path / "data", 30, shape=(48, 64))
    (tmp_path / "tiny.toml").write_text(TINY_CONFIG_TOML)
    # Without `site`, the link from the tests' environment to the checkout is not followed.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *site.getsitepackages()])}
    for command in (
        "train tiny.toml --data data -o run",
        "explain data/images/drawn_0000.jpg --model run --window 8 --stride 8 --samples 1 -o case",
        "predict data/images/drawn_0000.jpg -o starter.csv",
    ):
        subprocess.run(
            [sys.executable, "-S", "site/bin/mdjax", *command.split()], cwd=tmp_path, env=environment, check=True
        )
    assert "Weight of evidence" in (tmp_path / "case" / "report.html").read_text()
    assert "too_small" in pd.read_csv(tmp_path / "starter.csv")["flags"][0]
