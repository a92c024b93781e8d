"""A run loses no finished work to signals, a full disk or a change of hosts."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import chex
import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

import mdjax
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.networks.tensors import read_variables
from tests.support import processes
from tests.support.processes import CONFIG, Child, train_with_fault_injection
from tests.support.training import TINY_CONFIG_TOML, train

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data") / "synthetic"
    write_synthetic_dataset(directory, 50, shape=(48, 64))
    return directory


@pytest.fixture(scope="module")
def reference_run(data, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference_run") / "run"
    return directory, Child(train_with_fault_injection, data, directory).result()


def read_weights(run):
    return read_variables(run / "model" / "weights.safetensors")


def assert_same_run(first, second):
    chex.assert_trees_all_equal(read_weights(first), read_weights(second))
    for name in ("model/model.json", "metrics.json", "predictions.csv", "history/segmenter.json"):
        assert (first / name).read_text() == (second / name).read_text()


def test_run_killed_in_every_stage_ends_with_the_same_bits(reference_run, data, tmp_path):
    expected, events = reference_run
    assert {
        processes.FIRST_STAGE,
        "segmenter steps",
        "views",
        "classifier steps",
        "committee",
        processes.LAST_STAGE,
    } < set(events)
    rng = np.random.default_rng(0)
    for stage, count in events.items():
        at = stage, rng.integers(count) + 1
        assert (
            Child(train_with_fault_injection, data, tmp_path, at=at, fault=processes.send_sigkill).result()
            == signal.SIGKILL
        ), at
    assert "segmenter" not in Child(train_with_fault_injection, data, tmp_path).result()
    assert_same_run(tmp_path, expected)


def test_run_saves_on_sigterm_and_reports_full_disk(reference_run, data, tmp_path):
    exit_signal = Child(
        train_with_fault_injection, data, tmp_path, at=("segmenter steps", 1), fault=processes.send_sigterm
    ).result()
    assert exit_signal == signal.SIGTERM and list(tmp_path.glob("checkpoints/segmenter-*/1"))
    for stage in ("views", "classifier steps"):
        message = Child(
            train_with_fault_injection, data, tmp_path, at=(stage, 1), fault=processes.simulate_full_disk
        ).result()
        assert f"no room left in {tmp_path}. Finished work is kept" in message
    assert "views" not in Child(train_with_fault_injection, data, tmp_path).result()
    assert_same_run(tmp_path, reference_run[0])


def test_run_refuses_second_process(reference_run, data):
    with FileLock(reference_run[0] / ".lock"):
        assert "another process is training" in Child(train_with_fault_injection, data, reference_run[0]).result()


def test_run_records_config_data_and_versions(reference_run):
    record = json.loads((reference_run[0] / "run.json").read_text())
    assert record["recipe"]["config"]["seed"] == 0 and record["recipe"]["data"].keys() == {"main", "segmentation"}
    assert record["versions"]["numpy"] == np.__version__
    assert {path.name for path in reference_run[0].glob("tensorboard/*")} == {"segmenter", "classifier-whole"}


@pytest.mark.parametrize("name", ["run.json", "store/store.json"])
def test_run_refuses_newer_format(reference_run, data, tmp_path, name):
    path = shutil.copytree(reference_run[0], tmp_path / "run") / name
    path.write_text(path.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(mdjax.InputError, match=rf"{name}: is from a newer mdjax"):
        train(CONFIG, data, tmp_path / "run")


def get_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def train_on_two_hosts(data, directory, **second_host):
    address = get_free_address()
    children = [
        Child(train_with_fault_injection, data, directory, host=(address, 2, index), **options)
        for index, options in enumerate([{}, second_host])
    ]
    return [child.result() for child in children]


def assert_same_predictions(first, second):
    actual, expected = (pd.read_csv(run / "predictions.csv") for run in (first, second))
    np.testing.assert_allclose(actual["melanoma_probability"], expected["melanoma_probability"], atol=0.02)
    actual, expected = (pd.read_json(run / "history" / "segmenter.json") for run in (first, second))
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_two_hosts_shard_the_work_and_match_one_host(reference_run, data, tmp_path):
    primary_events, secondary_events = train_on_two_hosts(data, tmp_path)
    assert processes.LAST_STAGE in primary_events and processes.LAST_STAGE not in secondary_events
    assert secondary_events["views"] < 0.6 * reference_run[1]["views"]
    assert_same_predictions(tmp_path, reference_run[0])


def test_one_host_resumes_checkpoint_of_two_hosts(reference_run, data, tmp_path, capfd):
    assert (
        train_on_two_hosts(data, tmp_path, at=("segmenter steps", 1), fault=processes.send_sigterm)
        == [signal.SIGTERM] * 2
    )
    assert list(tmp_path.glob("checkpoints/segmenter-*/1"))
    train(CONFIG, data, tmp_path)
    assert "segmenter: resuming in epoch 1, after step 1" in capfd.readouterr().err
    assert_same_predictions(tmp_path, reference_run[0])


def test_error_on_primary_host_ends_both_hosts(data, tmp_path):
    (config := tmp_path / "tiny.toml").write_text(TINY_CONFIG_TOML)
    address = get_free_address()
    command = [sys.executable, "-m", "mdjax", "train", config, "--data", data, "-o", tmp_path, "--coordinator", address]
    options = {"stderr": subprocess.PIPE, "text": True, "env": os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": address}}
    hosts = [subprocess.Popen([*command, "--hosts", "2", "--host", host], **options) for host in "01"]
    try:
        messages = [host.communicate(timeout=90)[1] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
            host.wait()
            host.stderr.close()
    assert "is not a run" in messages[0] and all(host.returncode for host in hosts)
