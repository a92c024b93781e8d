"""A command replaces only its own unedited output, and checks that before it computes."""

import csv
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import mdjax
from mdjax.commands.baseline_predictions import read_predictions
from mdjax.data.synthetic import create_synthetic_lesion, write_synthetic_dataset
from mdjax.system.files import write_csv
from mdjax.system.outputs import MANIFEST, check_output_directory, check_output_path, write_output, write_outputs

COMMANDS = {
    "predict": (lambda model, data, output: mdjax.predict(data / "images", model, output / "a.csv"), "a.csv"),
    "segment": (lambda model, data, output: mdjax.segment(data / "a.jpg", model, output), "a_segmentation.png"),
    "evaluate": (lambda model, data, output: mdjax.evaluate(model, data / "labels.csv", output), "metrics.json"),
    "explain": (lambda model, data, output: mdjax.explain_photo(data / "a.jpg", model, output), "evidence.npy"),
    "compare": (
        lambda model, data, output: mdjax.compare(data / "a.jpg", data / "a.jpg", model, output),
        "change.json",
    ),
    "check": (lambda model, data, output: mdjax.check(data / "labels.csv", output), "check.html"),
    "pack": (lambda model, data, output: mdjax.pack(model, output), "model.json"),
    "train": (lambda model, data, output: mdjax.train("cpu", data, output), "report.html"),
    "demo": (lambda model, data, output: mdjax.demo(output), "report.html"),
    "experiment": (lambda model, data, output: mdjax.experiment("leak", data, output), "results.md"),
}


@pytest.fixture(scope="module")
def model():
    return mdjax.load(Path(__file__).parents[1] / "models" / "format-1")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    directory = tmp_path_factory.mktemp("data")
    write_synthetic_dataset(directory, 8, seed=7, shape=(48, 64))
    create_image(directory / "a.jpg", seed=0)
    return directory


def create_image(path, seed):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(create_synthetic_lesion(seed, [], (48, 64)).image).save(path)
    return path


def write_text(path, command, text):
    check_output_path(path, command)
    with write_output(path, command) as temporary_path:
        temporary_path.write_text(text)


@pytest.mark.parametrize("name", COMMANDS)
def test_command_refuses_foreign_file_url_and_unwritable_path_before_computing(
    name, model, data, tmp_path, monkeypatch, capsys
):
    run_command, file_name = COMMANDS[name]
    monkeypatch.chdir(tmp_path)
    (tmp_path / file_name).write_text("melanoma_probability, mdjax segment")
    for output, message in [
        (tmp_path, str(tmp_path)),
        ("gs://bucket/run", "URL"),
        (tmp_path / file_name / "a", "file"),
    ]:
        with pytest.raises(mdjax.InputError, match=message):
            run_command(model, data, Path(output))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["melanoma_probability, mdjax segment"]
    assert " on the " not in capsys.readouterr().err


@pytest.mark.parametrize("name", ["predict", "segment", "pack"])
def test_command_replaces_its_own_output_until_it_is_edited(name, model, data, tmp_path):
    run_command, file_name = COMMANDS[name]
    for _ in range(2):
        run_command(model, data, tmp_path)
    assert [path.name for path in tmp_path.glob(".*")] == [MANIFEST]
    path = tmp_path / file_name
    if name == "segment":
        with Image.open(path) as image:
            pixels, chunks = np.array(image), PngInfo()
            for key, value in image.text.items():
                chunks.add_text(key, value)
        pixels[0, 0] ^= 255
        Image.fromarray(pixels).save(path, pnginfo=chunks)
    else:
        path.write_text(path.read_text() + "\n")
    edited_content = path.read_bytes()
    with pytest.raises(mdjax.InputError, match=f"{file_name}: was edited"):
        run_command(model, data, tmp_path)
    assert path.read_bytes() == edited_content


@pytest.mark.slow
def test_evaluate_keeps_its_labels_and_the_files_of_other_commands(model, data, tmp_path):
    mdjax.predict(data / "images", model, submission := tmp_path / "submission_isic2020.csv", format="isic2020")
    for _ in range(2):
        mdjax.evaluate(model, data / "labels.csv", tmp_path)
    assert submission.exists()
    with pytest.raises(mdjax.InputError, match=r"predictions\.csv: is also an input"):
        mdjax.evaluate(model, tmp_path / "predictions.csv", tmp_path)
    with pytest.raises(mdjax.InputError, match=r"report\.html: was written by `mdjax evaluate`"):
        mdjax.explain_photo(data / "a.jpg", model, tmp_path)


def test_images_with_one_name_get_distinct_ids_and_keep_their_masks(model, tmp_path):
    paths = [create_image(tmp_path / name / "IMG_1.jpg", seed) for seed, name in enumerate(["anna", "bert"])]
    assert list(mdjax.predict(paths, model)["image"]) == ["anna_IMG_1", "bert_IMG_1"]
    mdjax.segment(paths[0], model, tmp_path / "masks")
    with pytest.raises(mdjax.InputError, match="was computed from another file"):
        mdjax.segment(paths[1], model, tmp_path / "masks")
    mdjax.segment(shutil.move(paths[0].parent, tmp_path / "moved"), model, tmp_path / "masks")


def test_predict_and_explain_refuse_mask_of_another_image(model, tmp_path):
    anna, bert = (create_image(tmp_path / name / "IMG_1.jpg", seed) for seed, name in enumerate(["anna", "bert"]))
    mask = Path(mdjax.segment(anna, model, masks := tmp_path / "masks")["mask"][0])
    for _ in ("unedited", "edited"):
        with pytest.raises(mdjax.InputError, match="was computed from another file"):
            mdjax.predict(bert.parent, model, masks=masks)
        with pytest.raises(mdjax.InputError, match="was computed from another file"):
            mdjax.explain_photo(bert, model, tmp_path / "case", mask=mask)
        Image.fromarray(np.pad(np.full((20, 20), 255, np.uint8), [(14, 14), (22, 22)])).save(mask)
    moved_directory = shutil.move(anna.parent, tmp_path / "moved")
    assert mdjax.predict(moved_directory, model, masks=masks)["error"].tolist() == [""]
    (masks / MANIFEST).unlink()
    assert mdjax.predict(bert, model, masks=masks)["error"].tolist() == [""]


def test_only_unedited_stale_files_are_deleted(tmp_path):
    for name in ("stale", "edited"):
        write_text(tmp_path / name, "explain", "output")
    for name in ("edited", "foreign"):
        (tmp_path / name).write_text("notes")
    with write_outputs(tmp_path, "explain", stale_names=["stale", "edited", "foreign"]):
        pass
    assert {path.name for path in tmp_path.iterdir()} == {MANIFEST, "edited", "foreign"}


def test_edit_during_computation_survives(tmp_path):
    write_text(path := tmp_path / "a.csv", "predict", "first")
    with pytest.raises(mdjax.InputError, match="was edited"), write_output(path, "predict") as temporary_path:
        temporary_path.write_text("second")
        path.write_text("notes")
    assert path.read_text() == "notes"


def test_truncated_manifest_only_makes_guard_stricter(tmp_path):
    for name in "ab":
        write_text(tmp_path / name, "predict", name)
    (tmp_path / MANIFEST).write_bytes((tmp_path / MANIFEST).read_bytes()[:-20])
    write_text(tmp_path / "c", "predict", "c")
    check_output_directory(tmp_path, "predict", "ac")
    with pytest.raises(mdjax.InputError, match="has no record"):
        check_output_path(tmp_path / "b", "predict")


def test_sigterm_leaves_no_temporary_directory(tmp_path):
    script = f"""
import signal, pathlib, mdjax.system.files
with mdjax.system.files.write_directory_atomically(pathlib.Path({str(tmp_path)!r})) as directory:
    (directory / "mask.png").touch()
    signal.raise_signal(signal.SIGTERM)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 128 + signal.SIGTERM
    assert not list(tmp_path.iterdir())


def test_csv_has_no_formula_for_comma_or_semicolon_readers(tmp_path):
    names = ["x;=1+1;y", "  =1+1", "@a", 'a"b,c', "name"]
    write_csv(path := tmp_path / "a.csv", pd.DataFrame({"image": names, "melanoma_probability": 0.5}))
    for delimiter in ",;\t":
        cells = [cell for row in csv.reader(path.read_text().splitlines(), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(("=", "@"))]
    assert list(read_predictions(path)["image"]) == names
