"""An export decides as `predict` does, without mdjax. Each image size is a compilation, so most tests use one."""

import json
import subprocess
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import mdjax
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.exporting import stablehlo
from mdjax.exporting.program import FLAG_NAMES, deduplicate_variables
from mdjax.exporting.verification import Probe, create_synthetic_probes, verify_probe
from mdjax.model.metadata import create_unguaranteed_threshold
from mdjax.system.outputs import write_outputs
from tests.exporting.models import STORED_MODEL_DIRECTORY, create_random_model, load_stored_model
from tests.support.color_profiles import create_adobe_rgb_profile

EXAMPLE = Path(__file__).parents[2] / "examples" / "run_exported.py"
SHAPE = (421, 199)
IMAGES = [create_synthetic_lesion(seed, signs, SHAPE).image for seed, signs in [(1, []), (2, ["dots", "asymmetry"])]]
IMAGES.append(IMAGES[0] // 40)
export_module = import_module("mdjax.commands.export")


@pytest.fixture
def one_probe_size(monkeypatch):
    monkeypatch.setattr(export_module, "create_synthetic_probes", lambda: create_synthetic_probes()[-2:])


@pytest.fixture
def image_paths(tmp_path):
    paths = [tmp_path / f"{index}.png" for index in range(len(IMAGES))]
    for image, path in zip(IMAGES, paths, strict=True):
        Image.fromarray(image).save(path, icc_profile=create_adobe_rgb_profile() if image is IMAGES[1] else None)
    return paths


@pytest.fixture(scope="module")
def tree_model():
    return create_random_model([{"view": "whole"}, {"view": "whole", "name": "copy"}], trees={})


def assert_example_matches_predict(model, directory, image_paths, blocked_modules):
    script = f"import runpy, sys; sys.modules |= dict.fromkeys({blocked_modules}); runpy.run_path(sys.argv.pop(1))"
    command = [sys.executable, "-c", script, EXAMPLE, directory, *image_paths]
    lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
    for line, expected in zip(lines, map(model.predict, map(mdjax.read_image, image_paths)), strict=True):
        decision, probability = line.split()[-2:]
        assert decision == expected.decision
        assert float(probability) == pytest.approx(expected.melanoma_probability, abs=1e-4)
    assert "cannot_assess" in lines[-1] and "cannot_assess" not in lines[0]


@pytest.mark.slow
@pytest.mark.usefixtures("one_probe_size")
def test_stablehlo_runs_without_mdjax(command, image_paths, tmp_path):
    options = ["--format", "stablehlo", "--images", image_paths[0], "-o", tmp_path / "out"]
    status, output = command("export", STORED_MODEL_DIRECTORY, *options)
    assert status == 0 and "On 3 images it gives the decisions of predict" in output
    assert_example_matches_predict(load_stored_model(), tmp_path / "out", image_paths, ["mdjax", "flax", "tensorflow"])

    description, card = json.loads((tmp_path / "out" / "export.json").read_text()), load_stored_model().card
    assert (description["threshold"], description["other_cancer_threshold"]) == (card.threshold, 0.5)
    assert description["guarantee"] == card.promise and "A test fixture." in description["notice"]
    assert description["inputs"]["image"]["shape"] == ["height", "width", 3]
    assert description["outputs"]["class_probabilities"]["shape"] == [len(description["classes"])] == [3]
    assert bytes(Path(mdjax.__file__).parent) not in (tmp_path / "out" / "program.bin").read_bytes()


@pytest.mark.slow
@pytest.mark.usefixtures("one_probe_size")
def test_saved_model_of_paper_views_and_patient_runs_without_jax(image_paths, tmp_path):
    tf = pytest.importorskip("tensorflow")
    classifiers = [{"view": name} for name in ("whole", "border", "color_asymmetry", "center")]
    classifiers.append({"view": "lesion_only", "name": "veil", "target": "veil"})
    model = create_random_model(classifiers, has_segmenter=True, committee={"patient": True})
    probe = create_synthetic_probes()[-2]
    with_patient, without_patient = (model.predict(probe.read(), patient=p) for p in (probe.patient, mdjax.Patient()))
    assert abs(with_patient.melanoma_probability - without_patient.melanoma_probability) > 2e-3

    mdjax.export(model, tmp_path / "out", format="saved_model")
    assert_example_matches_predict(model, tmp_path / "out", image_paths, ["mdjax", "jax"])
    signature = tf.saved_model.load(tmp_path / "out").signatures["serving_default"]
    assert signature.structured_input_signature[1].keys() == {"image", "patient_features"}
    assert signature.structured_outputs.keys() == {"melanoma_probability", "decision", "flags"}


@pytest.mark.slow
def test_trees_without_segmenter_export_for_each_size_with_shared_weights_once(tree_model, tmp_path):
    table = mdjax.export(tree_model, tmp_path, format="stablehlo")
    assert table["height"].nunique() == 3 and table["difference"].max() < 1e-5
    assert table["decision"].eq("cannot_assess").tolist() == [False] * 4 + [True]
    stored_classifiers = {name.split("/")[1] for name in load_file(tmp_path / "weights.safetensors") if "head" in name}
    assert len(stored_classifiers) == 1


@pytest.mark.slow
@pytest.mark.usefixtures("one_probe_size")
def test_other_cancer_is_referred_below_the_melanoma_threshold(tmp_path):
    model = create_random_model([{"view": "whole"}], classes=["NV", "MEL", "BCC"], committee={})
    low, high = sorted(model.predict(image).other_cancer_probability for image in IMAGES[:2])
    thresholds = {"threshold": 0.999, "other_cancers": create_unguaranteed_threshold((low + high) / 2)}
    model = replace(model, card=model.card.model_copy(update=thresholds))
    table = mdjax.export(model, tmp_path, format="stablehlo", images=IMAGES[:2])
    assert set(table["decision"][:2]) == {"melanoma_unlikely", "refer"}


@pytest.mark.slow
@pytest.mark.usefixtures("one_probe_size")
def test_disagreement_leaves_nothing(tree_model, monkeypatch, tmp_path):
    save = stablehlo.save
    monkeypatch.setattr(stablehlo, "save", lambda weights: save(weights | {"platt": np.float32([1, 0.1])}))
    with pytest.raises(mdjax.InputError, match="synthetic narrow lesion: the export disagrees with predict"):
        mdjax.export(tree_model, tmp_path / "new" / "out", format="stablehlo")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("decision", lambda code: 1 - code % 2, "its decision is"),
        ("flags", np.logical_not, "its flags are"),
        ("melanoma_probability", lambda value: value + 0.002, "differs by 0.002"),
        ("class_probabilities", lambda values: values * np.nan, "differs by nan"),
    ],
)
def test_verify_probe_detects_each_wrong_output(name, change, message):
    probe, expected = Probe("image", lambda: IMAGES[0]), load_stored_model().predict(IMAGES[0])
    outputs = {
        "decision": ["melanoma_unlikely", "refer", "cannot_assess"].index(expected.decision),
        "flags": np.isin(FLAG_NAMES, expected.flags),
        "melanoma_probability": expected.melanoma_probability,
        "class_probabilities": expected.scores.classes,
    }
    assert verify_probe(lambda _: outputs, probe, expected, uses_patient=False)["difference"] == 0
    with pytest.raises(mdjax.InputError, match=message):
        verify_probe(lambda _: outputs | {name: change(outputs[name])}, probe, expected, uses_patient=False)


def test_deduplicate_variables_keeps_arrays_that_differ_in_shape_or_dtype():
    zeros = np.zeros(4, np.float32)
    variables = {"a": {"x": zeros}, "b": zeros.copy(), "c": zeros.reshape(2, 2), "d": zeros.astype(np.int32)}
    weights, names = deduplicate_variables(variables)
    assert list(weights) == ["a/x", "c", "d"]
    jax.tree.map(lambda name, array: np.testing.assert_array_equal(weights[name], array, strict=True), names, variables)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "onnx"}, 'format must be saved_model, stablehlo or timm; got "onnx"'),
        ({"format": "saved_model"}, "needs TensorFlow.* or use the format stablehlo"),
        ({"format": "stablehlo", "classifier": "crop"}, "classifier applies only to the format timm"),
        ({"format": "stablehlo", "images": "missing.jpg"}, "missing.jpg"),
        ({"format": "timm", "images": IMAGES}, "images would go unused"),
        ({"format": "timm", "classifier": "whole"}, 'must be one of crop; got "whole"'),
        ({"format": "timm"}, 'classifier "crop" cannot be exported: timm has no architecture'),
    ],
)
def test_invalid_options_raise_and_write_nothing(options, message, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(mdjax.InputError, match=message):
        mdjax.export(load_stored_model(), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_model_that_needs_a_supplied_mask_is_refused(tmp_path):
    with pytest.raises(mdjax.InputError, match=r"no segmenter, but its views \(border\) need a mask"):
        mdjax.export(create_random_model([{"view": "border"}]), tmp_path, format="stablehlo")


def test_export_does_not_replace_the_weights_of_a_model(tmp_path):
    load_stored_model().save(tmp_path)
    with pytest.raises(mdjax.InputError, match=r"weights\.safetensors: has no record"):
        mdjax.export(tmp_path, tmp_path, format="stablehlo")


def test_export_keeps_an_export_in_another_format(tmp_path):
    with write_outputs(tmp_path, "export") as directory:
        for name in ("saved_model.pb", "export.json"):
            (directory / name).write_text("in use")
    for options in ({"format": "stablehlo"}, {"format": "timm", "classifier": "crop"}):
        with pytest.raises(mdjax.InputError, match=r"another format \(saved_model\.pb\)"):
            mdjax.export(load_stored_model(), tmp_path, **options)
    assert (tmp_path / "saved_model.pb").read_text() == (tmp_path / "export.json").read_text() == "in use"
