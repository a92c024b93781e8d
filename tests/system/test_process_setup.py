"""Global state, the compilation cache, the devices of each task on a cluster, and PRNG implementations."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import mdjax
from mdjax.config_files import read_config
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.experiments.experiment_config import read_experiment_config
from mdjax.networks.head import Head
from mdjax.networks.variables import init_random_variables
from mdjax.system import hosts, runtime

DIRECTORY, MIN_SECONDS = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
MODEL = Path(__file__).parents[1] / "models" / "format-2"
GLOBAL_STATE_SCRIPT = """
import logging, signal, sys, jax, mdjax
from mdjax import cli

def get_global_state():
    logger = logging.getLogger("mdjax")
    handlers = [signal.getsignal(member) for member in (signal.SIGINT, signal.SIGTERM)]
    logging_state = logger.level, logger.propagate, [*logger.handlers, *logging.root.handlers]
    return dict(jax.config.values), logging_state, handlers, mdjax.configure_runtime.cache_info().currsize

model_path, data, output = sys.argv[1:]
initial_state = get_global_state()
mdjax.predict(data, mdjax.load(model_path), f"{output}/predictions.csv")
assert get_global_state() == initial_state
cli.app(["pack", model_path, "-o", f"{output}/packed"], standalone_mode=False)
assert jax.config.jax_compilation_cache_dir.startswith(output)
"""


@pytest.mark.slow
def test_python_api_changes_no_global_state_and_prints_only_warnings(tmp_path):
    write_synthetic_dataset(tmp_path / "data", 1, shape=(48, 64))
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    arguments = [sys.executable, "-c", GLOBAL_STATE_SCRIPT, MODEL, tmp_path / "data" / "images", tmp_path]
    environment |= {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run(arguments, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "A test fixture." in result.stderr and "Predicting on" not in result.stderr


@pytest.mark.slow
def test_help_imports_no_jax():
    script = "import sys, runpy; sys.modules['jax'] = None; runpy.run_module('mdjax', run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", script, "train", "--help"], capture_output=True, text=True)
    assert result.returncode == 0 and "--coordinator" in result.stdout, result.stderr


@pytest.mark.slow
def test_predict_imports_no_library_that_only_other_commands_need():
    script = "import sys, mdjax.commands.predict; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"matplotlib", "sklearn", "skimage", "optax", "orbax", "scipy.stats", "tensorflow"} & set(modules)


def test_only_cli_and_benchmark_subprocesses_configure_runtime():
    paths = [path for path in Path(mdjax.__file__).parent.rglob("*.py") if path.parent.name != "cli"]
    nodes = [(path.name, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    callers = {
        name for name, node in nodes if isinstance(node, ast.Call) and "configure_runtime" in ast.dump(node.func)
    }
    assert callers == {"harness.py"}


@pytest.fixture
def config_values(monkeypatch):
    """Replaces JAX's global config."""
    values = {DIRECTORY: None, MIN_SECONDS: 1.0}
    monkeypatch.setattr(type(jax.config), "values", values)
    monkeypatch.setattr(jax.config, "update", values.__setitem__)
    return values


@pytest.mark.parametrize(
    ("user_values", "is_distributed", "has_default_cache", "expected_seconds"),
    [
        ({}, False, True, 0.05),
        ({MIN_SECONDS: 7}, False, True, 7),
        ({DIRECTORY: "shared"}, False, False, 1.0),
        ({}, True, False, 1.0),
    ],
)
def test_compilation_cache_keeps_user_settings_and_is_disabled_on_multiple_hosts(
    user_values, is_distributed, has_default_cache, expected_seconds, config_values, monkeypatch, tmp_path
):
    monkeypatch.setattr(runtime, "user_cache_path", lambda _: tmp_path)
    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: is_distributed)
    config_values |= user_values
    runtime._use_compilation_cache()
    assert config_values[DIRECTORY] == (str(tmp_path / "compiled") if has_default_cache else user_values.get(DIRECTORY))
    assert config_values[MIN_SECONDS] == expected_seconds


@pytest.mark.parametrize(
    ("environment", "expected_ids"),
    [
        ({"SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": "2", "CUDA_VISIBLE_DEVICES": "4,5,6"}, [0, 1, 2]),
        ({"SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": "6", "CUDA_VISIBLE_DEVICES": "4,5,6"}, None),
        ({"SLURM_STEP_NUM_NODES": "2", "SLURM_NTASKS": "2", "JAX_LOCAL_DEVICE_IDS": "1"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, []),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4", "SLURM_JOB_NUM_NODES": "2", "SLURM_NTASKS": "2"}, None),
        ({}, None),
    ],
)
@pytest.mark.usefixtures("config_values")
def test_only_task_of_a_host_takes_all_its_gpus(environment, expected_ids, monkeypatch):
    calls = []
    monkeypatch.setattr(hosts.os, "environ", environment)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: calls.append(options))
    hosts.join_hosts()
    assert calls == [{"local_device_ids": expected_ids}]


@pytest.mark.parametrize("implementation", ["threefry2x32", "rbg", "unsafe_rbg"])
def test_init_accepts_every_prng_implementation(implementation):
    first, repeated, other = (
        init_random_variables(jax.random.key(seed, impl=implementation), Head((), 2), (3,))["params"]["logits"][
            "kernel"
        ]
        for seed in (0, 0, 1)
    )
    assert np.array_equal(first, repeated) and not np.array_equal(first, other)


def test_experiments_find_packaged_configs_by_name():
    assert read_experiment_config("paper").config.classifiers == read_config("paper").classifiers
