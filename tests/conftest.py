import gc
import json
import os
import sys

import jax
import pytest

import mdjax
from mdjax import cli
from mdjax.model.serialization import PRETRAINED_FILE, STARTER_DIRECTORY
from mdjax.networks.pretrained import locate_weights
from tests.support.browser import browser, open_page  # noqa: F401
from tests.support.datasets import REAL_DATA

jax.config.update("jax_numpy_rank_promotion", "raise")

collect_ignore_glob = ["*/create_format_1.py"]  # These scripts import mdjax 0.1.

SLOW_FIXTURES = {"demo_directory", "run", "ensemble", "tables", "wheel", "browser"}
"""They train a model, build a wheel or start a browser."""


@pytest.fixture(scope="session", autouse=True)
def configure_process(pytestconfig):
    """Configures the process as the command line does, with a compilation cache that workers and children share."""
    directory = os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(pytestconfig.cache.mkdir("compiled")))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.05")
    jax.config.update("jax_compilation_cache_dir", directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    mdjax.configure_runtime()
    mdjax.install_log_handler()


@pytest.fixture(scope="session")
def demo_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo") / "out"
    mdjax.demo(directory)
    return directory


@pytest.fixture(scope="session")
def demo_model(demo_directory):
    return mdjax.load(demo_directory / "model")


@pytest.fixture(scope="session")
def hub():
    """Downloads the starter model's backbone, or skips the test."""
    try:
        for source in json.loads((STARTER_DIRECTORY / PRETRAINED_FILE).read_text()).keys() - {"format"}:
            locate_weights(source)
    except mdjax.InputError as error:
        pytest.skip(str(error))


@pytest.fixture
def command(monkeypatch, capsys):
    """Returns a function that runs the command line, and returns its exit status and its output."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["mdjax", *map(str, arguments)])
        with pytest.raises(SystemExit) as raised:
            cli.main()
        gc.unfreeze()  # Hypothesis looks for the referrers of its PRNG, and finds no frozen ones.
        output, code = "".join(capsys.readouterr()), raised.value.code
        return (1, output + code) if isinstance(code, str) else (code or 0, output)

    return run_command


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks tests by their fixtures, and groups them so that only one worker builds each fixture."""
    for item in items:
        fixture_names = set(item.fixturenames)
        group = "experiments" if item.path.parent.name == "experiments" else item.path.stem
        item.add_marker(pytest.mark.xdist_group("demo" if "demo_directory" in fixture_names else group))
        if fixture_names & SLOW_FIXTURES:
            item.add_marker(pytest.mark.slow)
        if "hub" in fixture_names:
            item.add_marker(pytest.mark.hub)
        if item.get_closest_marker("real_data") and not REAL_DATA.is_dir():
            item.add_marker(pytest.mark.skip(reason="needs the public data sets in ../shared/data"))
