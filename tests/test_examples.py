"""Runs the scripts in `examples/` unmodified. `exporting/test_export.py` runs `run_exported.py`."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mdjax
from mdjax.data.synthetic import create_synthetic_lesion, write_synthetic_dataset

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"
MELANOMA, NEVUS = (create_synthetic_lesion(5, signs, (450, 600)) for signs in (["dots", "asymmetry"], []))


@pytest.fixture
def run_example(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(str(EXAMPLES / name))

    return run


@pytest.fixture
def image_paths(tmp_path):
    for name, lesion in {"melanoma": MELANOMA, "nevus": NEVUS}.items():
        Image.fromarray(lesion.image).save(tmp_path / f"{name}.png")
    return tmp_path / "melanoma.png", tmp_path / "nevus.png"


@pytest.mark.parametrize(
    ("name", "extension_name"), [("own_view.py", "surroundings"), ("own_backbone_and_loss.py", "three")]
)
def test_model_with_extensions_trains_saves_and_loads(run_example, tmp_path, name, extension_name):
    write_synthetic_dataset(tmp_path / "data", 30, shape=(48, 64))
    model = run_example(name, tmp_path / "data", tmp_path / "run")["model"]
    assert 0 < model.predict(NEVUS.image, NEVUS.mask).melanoma_probability < 1
    with pytest.raises(mdjax.InputError, match=extension_name):
        mdjax.load(tmp_path / "run")


def test_per_example_gradient_norm_is_larger_for_mislabeled_nevus(run_example, demo_directory, image_paths):
    melanoma, nevus = run_example("per_example_gradients.py", demo_directory, *image_paths)["norms"]
    assert nevus > 3 * melanoma > 0


def test_input_gradient_increases_melanoma_log_odds(run_example, demo_directory, demo_model, image_paths):
    gradient = np.asarray(run_example("gradient_to_photo.py", demo_directory, image_paths[1])["gradient"])
    ascended, descended = (np.clip(NEVUS.image + step * np.sign(gradient), 0, 255) for step in (2, -2))
    assert demo_model.predict(ascended).scores.score > demo_model.predict(descended).scores.score + 0.1


@pytest.mark.usefixtures("hub")
def test_custom_train_loop_prints_three_finite_losses(run_example, capsys):
    run_example("custom_train_loop.py")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(losses) == 3 and np.isfinite(losses).all()


def test_incremental_network_equals_full_forward_pass(run_example):
    namespace = run_example("incremental_network.py")
    expected = namespace["compute_features"](namespace["image"].at[8:16, 16:24].set(0))
    np.testing.assert_allclose(namespace["occluded"][10], expected, atol=1e-6)


def test_draw_evidence_writes_four_panels(run_example, demo_directory, tmp_path):
    run_example("draw_evidence.py", demo_directory, tmp_path / "figure.jpg")
    with Image.open(tmp_path / "figure.jpg") as figure:
        assert figure.size == (2 * 384 + 2 * 288, 288)
