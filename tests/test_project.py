"""The version, the source's syntax and the Makefile."""

import ast
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import mdjax

CHECKOUT = Path(__file__).parents[1]


def list_make_commands(*arguments):
    output = subprocess.check_output(["make", "--dry-run", "--always-make", "-s", *arguments], cwd=CHECKOUT, text=True)
    return [shlex.split(line) for line in output.replace("\\\n", "").splitlines()]


@pytest.mark.parametrize("directory", ["mdjax", "benchmarks", "examples", "tests"])
def test_source_parses_as_python_3_12(directory):
    paths = list((CHECKOUT / directory).rglob("*.py"))
    assert paths
    for path in paths:
        ast.parse(path.read_bytes(), path, feature_version=(3, 12))


def test_version_option_prints_version(command):
    assert command("--version") == (0, f"mdjax {mdjax.__version__}\n")


def test_version_needs_no_installed_metadata():
    script = (
        "import importlib.metadata; importlib.metadata.Distribution.discover = lambda **_: iter(())\n"
        "import mdjax; print(mdjax.__version__)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=CHECKOUT, text=True)
    assert output.strip() == mdjax.__version__


def test_make_builds_environment_on_pinned_python():
    (create_command,) = [words for words in list_make_commands("test") if words[:2] == [".uv/bin/uv", "venv"]]
    assert create_command[create_command.index("--python") + 1] == (CHECKOUT / ".python-version").read_text().strip()


def test_make_starter_repeats_options_and_uses_given_interpreter():
    train, pack, _ = list_make_commands("starter", "PYTHON=py", "DATA=a b", "SPLITS=a.csv b.csv", "OPTIONS=--no-test")
    assert shlex.join(train) == (
        "py -m mdjax train configs/best.toml --data a --data b --splits a.csv --splits b.csv --no-test -o runs/starter"
    )
    assert "CC BY-NC 4.0" in pack[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "status"), [(["--version"], 0), (["--unknown"], 2), (["pack", "missing", "-o", "packed"], 1)]
)
def test_process_exits_with_the_status_and_the_output_of_main(arguments, status, tmp_path):
    environment = os.environ | {"PYTHONUNBUFFERED": "", "PYTHONPATH": str(CHECKOUT)}
    result = subprocess.run(
        [sys.executable, "-m", "mdjax", *arguments], capture_output=True, env=environment, cwd=tmp_path
    )
    assert result.returncode == status and (result.stderr if status else result.stdout)
