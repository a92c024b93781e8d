"""Corrupt models are refused by name, corrupt store entries are recomputed, and I/O errors change nothing."""

import errno
import json
import shutil
from dataclasses import replace
from pathlib import Path

import chex
import numpy as np
import pytest

import mdjax
from mdjax.data import store
from mdjax.model import serialization
from mdjax.networks.tensors import read_variables, write_variables
from mdjax.networks.variables import flatten_variables, unflatten_variables
from mdjax.runs.run import Run
from mdjax.system import checksums
from mdjax.training.loop import FitResult

FORMAT_1 = Path(__file__).parents[1] / "models" / "format-1"
ROWS = np.arange(1, 641, dtype=np.float32).reshape(10, 64)
CORRUPTIONS = {
    "zeroed": lambda path: path.write_bytes(path.read_bytes()[:-8] + bytes(8)),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-8]),
    "empty": lambda path: path.write_bytes(b""),
    "missing": Path.unlink,
}
parametrize_corruptions = pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)


@pytest.fixture(scope="module")
def model():
    return mdjax.load(FORMAT_1)


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def raise_io_error(*_, **__):
    raise OSError(errno.EIO, "Input/output error")


@parametrize_corruptions
def test_corrupt_weights_are_refused_by_name(corrupt, model, tmp_path):
    model.save(tmp_path)
    corrupt(tmp_path / "weights.safetensors")
    with pytest.raises(mdjax.InputError, match=r"weights\.safetensors: "):
        mdjax.load(tmp_path)


@pytest.mark.parametrize("changes", [{"threshold": 0.9}, {"platt": [1.0, -9.0]}, {"format": 1}, {"checksum": None}])
def test_edited_metadata_is_refused_but_reformatted_metadata_loads(changes, model, tmp_path):
    model.save(tmp_path)
    update_json(tmp_path / "model.json")
    assert mdjax.load(tmp_path).card == model.card
    update_json(tmp_path / "model.json", **changes)
    with pytest.raises(mdjax.InputError, match=r"model\.json: fails its checksum"):
        mdjax.load(tmp_path)


@pytest.mark.parametrize("change", [lambda array: array[:-1], lambda array: array * np.nan, None])
@pytest.mark.parametrize("name", ["variables/classifiers/crop/params/head/hidden0/kernel", "screen/limits"])
def test_format_1_weights_that_do_not_fit_are_refused_by_name(name, change, tmp_path):
    path = shutil.copytree(FORMAT_1, tmp_path / "model") / "weights.safetensors"
    arrays = flatten_variables(read_variables(path))
    array = arrays.pop(name)
    write_variables(path, unflatten_variables(arrays | ({name: change(array)} if change else {})))
    with pytest.raises(mdjax.InputError, match=r"weights\.safetensors: is corrupt or does not fit"):
        mdjax.load(path.parent)


def test_previous_metadata_can_be_restored_and_failed_backup_leaves_no_file(model, tmp_path, monkeypatch):
    directory = shutil.copytree(FORMAT_1, tmp_path / "model")
    card = model.card.model_copy(update={"threshold": 0.01})
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(shutil, "copy2", lambda _, target: raise_io_error(Path(target).touch()))
        serialization.replace_metadata(directory, card, model.variables["platt"])
    assert not list(directory.glob("model-*"))
    serialization.replace_metadata(directory, card, model.variables["platt"])
    assert mdjax.load(directory).card == card
    shutil.copy(directory / "model-1.json", directory / "model.json")
    assert mdjax.load(directory).card == model.card


@pytest.mark.parametrize("source", ["other/repository", "secret.safetensors"])
def test_pins_outside_the_config_are_never_opened(source, tmp_path, monkeypatch):
    directory = shutil.copytree(FORMAT_1, tmp_path / "model")
    (directory / "pretrained.json").write_text(json.dumps({"format": 1, source: "0" * 64}))
    monkeypatch.setattr("mdjax.model.packing.locate_weights", pytest.fail)
    with pytest.raises(mdjax.InputError, match=r"pretrained\.json: pins"):
        mdjax.load(directory)


@pytest.mark.slow
def test_packed_model_fetches_its_revision_after_the_hub_changes(model, tmp_path, monkeypatch):
    commit = "a" * 40
    snapshot = tmp_path / "snapshots" / commit / "model.safetensors"
    snapshot.parent.mkdir(parents=True)
    backbone = {name: tree["backbone"] for name, tree in model.variables["classifiers"]["whole"].items()}
    tensors = {}
    for name, array in flatten_variables(backbone).items():
        _, *layers, leaf = name.split("/")
        leaf_name = {"kernel": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}.get(
            leaf, leaf
        )
        tensors[".".join([*layers, leaf_name])] = np.transpose(array, (3, 2, 0, 1)) if leaf == "kernel" else array
    write_variables(snapshot, tensors)
    paths = {None: snapshot, commit: snapshot}
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_, **__: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, revision=None: paths[revision])
    whole, crop = model.card.config.classifiers
    config = model.card.config.model_copy(update={"classifiers": (whole.model_copy(update={"weights": "a/b"}), crop)})
    mdjax.pack(replace(model, card=model.card.model_copy(update={"config": config})), tmp_path / "packed")

    paths[None] = FORMAT_1 / "weights.safetensors"
    chex.assert_trees_all_equal(mdjax.load(tmp_path / "packed").variables, model.variables)
    (tmp_path / "packed" / "pretrained.json").unlink()
    with pytest.raises(mdjax.InputError, match=r"pretrained\.json: is missing"):
        mdjax.load(tmp_path / "packed")


def get_rows(directory, computed_indices, failing_index=None):
    def produce(indices):
        for index in indices:
            if index == failing_index:
                raise KeyboardInterrupt
            computed_indices.append(index)
            yield {"features": ROWS[index]}

    return store.Store(directory).get("features", [], len(ROWS), produce).array


@parametrize_corruptions
def test_corrupt_store_array_is_recomputed(corrupt, tmp_path):
    get_rows(tmp_path, computed_indices := [])
    get_rows(tmp_path, computed_indices)
    assert len(computed_indices) == 10
    corrupt(next(tmp_path.glob("*/features.npy")))
    np.testing.assert_array_equal(get_rows(tmp_path, computed_indices), ROWS)


def test_corrupt_block_of_unfinished_entry_is_recomputed(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "BLOCK_SIZE", 4)
    with pytest.raises(KeyboardInterrupt):
        get_rows(tmp_path, [], failing_index=9)
    path = next(tmp_path.rglob("features.npy"))
    path.write_bytes(path.read_bytes().replace(ROWS[5].tobytes(), bytes(ROWS[5].nbytes)))
    np.testing.assert_array_equal(get_rows(tmp_path, computed_indices := []), ROWS)
    assert computed_indices == [4, 5, 6, 7, 8, 9]


def test_io_error_leaves_store_entry_unchanged(tmp_path, monkeypatch):
    get_rows(tmp_path, [])
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Input/output"):
        patch.setattr(checksums, "compute_range_checksum", raise_io_error)
        get_rows(tmp_path, [])
    np.testing.assert_array_equal(get_rows(tmp_path, [], failing_index=0), ROWS)


@parametrize_corruptions
@pytest.mark.parametrize("name", ["history.json", "weights.safetensors"])
def test_corrupt_stored_network_is_trained_again(name, corrupt, tmp_path):
    run = Run(tmp_path, store.Store(tmp_path / "store"), 0)
    run.load_or_train_stage("head", [], lambda _: FitResult({"kernel": ROWS}, []))
    corrupt(next(tmp_path.glob(f"store/*/{name}")))
    np.testing.assert_array_equal(
        run.load_or_train_stage("head", [], lambda _: FitResult({"kernel": -ROWS}, []))["kernel"], -ROWS
    )


def test_backup_stays_valid_after_saving_same_networks_with_another_platt_map(model, tmp_path):
    model.save(tmp_path)
    serialization.replace_metadata(tmp_path, model.card, np.array([2.0, -1.0]))
    mdjax.load(tmp_path).save(tmp_path)
    np.testing.assert_array_equal(mdjax.load(tmp_path).variables["platt"], [2.0, -1.0])
    shutil.copy(tmp_path / "model-1.json", tmp_path / "model.json")
    chex.assert_trees_all_equal(mdjax.load(tmp_path).variables, model.variables)


def test_save_backs_up_reformatted_calibration(model, tmp_path):
    replace(model, card=model.card.model_copy(update={"calibrated_on": "clinic"})).save(tmp_path)
    path = tmp_path / "model.json"
    path.write_text(calibrated_text := json.dumps(json.loads(path.read_text()), separators=(",", ":")))
    model.save(tmp_path)
    assert (tmp_path / "model-1.json").read_text() == calibrated_text


@pytest.mark.parametrize(("threshold", "slope"), [(1.0, 1.0), (np.nan, 1.0), (0.5, 0.0)])
def test_calibration_that_could_not_be_loaded_is_not_saved(threshold, slope, model, tmp_path):
    model.save(tmp_path)
    card = model.card.model_copy(update={"threshold": threshold})
    with pytest.raises(mdjax.InputError, match="cannot be saved"):
        serialization.replace_metadata(tmp_path, card, np.array([slope, 0.0]))
    assert mdjax.load(tmp_path).card == model.card
