"""`mdjax explain`, on the model that the demo trains."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage

import mdjax
from mdjax.data.images import resample_image, resample_mask
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.explain import checked_evidence
from mdjax.model.attribution import JOINT, ImageExplainer
from mdjax.model.attribution_cuts import create_cut_function
from mdjax.model.evidence_maps import SweepSettings, compute_evidence_map

LESION = create_synthetic_lesion(21, ("dots",))


@pytest.fixture
def image_path(tmp_path):
    Image.fromarray(LESION.image).save(path := tmp_path / "<b>dots.png")
    return path


def create_explainer(model, lesion, classifier=None):
    return ImageExplainer(model, lesion.image, model.prepare(lesion.image), classifier)


@pytest.mark.parametrize(("sign", "view"), [("dots", "whole"), ("veil", "whole"), ("dots", "center")])
def test_evidence_concentrates_on_planted_sign(demo_model, sign, view):
    """The bounds are over three lesions, as a bound on each would test the demo's weights and not the map.

    Those weights vary between machines. A network that misses a sign need not favor it: for single lesions, the ratio
    was -3 where the log odds were 0, and ranged from 2.1 to 17 where they were above 1.
    """
    peak_count, inside_bits, outside_bits = 0, 0, 0
    for seed in (21, 22, 23):
        lesion = create_synthetic_lesion(seed, [sign])
        explainer = create_explainer(demo_model, lesion)
        bits = compute_evidence_map(explainer, view, SweepSettings(12, 3, 4)).bits[..., 1]
        planted = explainer.project(lesion.planted[sign], view)
        peak_count += ndimage.binary_dilation(planted, iterations=4).flat[bits.argmax()]
        inside_bits += bits[planted].mean()
        outside_bits += np.abs(bits[~planted]).mean()
    assert peak_count >= 2 and inside_bits > 2 * outside_bits


@pytest.mark.parametrize(("classifier", "min_peak_bits"), [("border", 1e-2), (None, 1e-3)])
def test_evidence_is_zero_in_masked_pixels(demo_model, classifier, min_peak_bits):
    """The fused map has a lower floor, as this view is one of five inputs to it: its measured peak was 0.0095 bits."""
    explainer = create_explainer(demo_model, LESION, classifier)
    bits = compute_evidence_map(explainer, "border", SweepSettings(12, 12, 4)).bits[..., 1]
    near_band = ndimage.maximum_filter(explainer.lesion.views["border"].any(axis=-1), 23)
    assert np.abs(bits[~near_band]).max() < 1e-5 and np.abs(bits[near_band]).max() > min_peak_bits


def test_explain_maps_every_view_and_writes_report(command, demo_directory, image_path, tmp_path):
    options = "--window", 12, "--stride", 12, "--samples", 4
    status, output = command("explain", image_path, "--model", demo_directory, *options, "-o", tmp_path / "out")
    assert status == 0 and "Mapping whole, border" in output and "takes about" not in output
    bits, metadata = (
        np.load(tmp_path / "out" / "evidence.npy"),
        json.loads((tmp_path / "out" / "evidence.json").read_text()),
    )
    assert bits.shape == (64, 64) and np.isfinite(bits).all() and bits.min() < 0 < bits.max()
    assert metadata["views"] == ["whole", "border", "color_asymmetry", "center", "lesion_only"]
    np.testing.assert_array_equal(bits, np.load(tmp_path / "out" / "evidence_whole.npy"))
    assert np.load(tmp_path / "out" / "evidence_photo.npy").shape == LESION.image.shape[:2]
    assert list(metadata["agreement"]) == [*metadata["views"], "photo"]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;b&gt;dots" in page and "<b>" not in page and "other skin cancers are not ruled out" in page


def test_default_map_repeats_and_agrees_with_exact_map(demo_model, image_path, tmp_path):
    maps, repeated_maps = (
        mdjax.explain_photo(image_path, demo_model, tmp_path, window=12, samples=4) for _ in range(2)
    )
    agreement = json.loads((tmp_path / "evidence.json").read_text())["agreement"]["photo"]
    exact_maps = mdjax.explain_photo(image_path, demo_model, tmp_path, window=12, stride=4, samples=4, exact=True)
    np.testing.assert_array_equal(maps["photo"], repeated_maps["photo"])
    assert np.corrcoef(maps["photo"].ravel(), exact_maps["photo"].ravel())[0, 1] > 0.9
    assert agreement["reliable"] and agreement["exact"] > 0.8
    assert json.loads((tmp_path / "evidence.json").read_text())["agreement"]["photo"]["exact"] is None


def test_map_that_fails_its_check_is_not_drawn(command, demo_directory, image_path, tmp_path, monkeypatch):
    monkeypatch.setattr(checked_evidence, "MIN_SPLIT_HALF_AGREEMENT", 2)
    options = "--window", 12, "--stride", 12, "--samples", 4, "--view", "whole"
    status, output = command("explain", image_path, "--model", demo_directory, *options, "-o", tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert status == 0 and "failed its check" in output and "failed its check" in page and "Red is" not in page
    assert not json.loads((tmp_path / "out" / "evidence.json").read_text())["agreement"]["whole"]["reliable"]


@pytest.fixture
def log_compiles():
    """`jax.log_compiles` would not reach other threads."""
    jax.config.update("jax_log_compiles", True)
    yield
    jax.config.update("jax_log_compiles", False)


@pytest.mark.usefixtures("log_compiles")
def test_explain_takes_directory_and_compiles_for_first_image_only(command, demo_directory, tmp_path, caplog):
    (images := tmp_path / "images").mkdir()
    for name, seed in (("a", 21), ("b", 22)):
        Image.fromarray(create_synthetic_lesion(seed, ("dots",)).image).save(images / f"{name}.png")
    (images / "c.jpg").write_text("not an image")
    options = "--model", demo_directory, "--window", 13, "--samples", 4
    command("explain", images / "a.png", *options, "-o", tmp_path / "single")
    assert "Compiling" in caplog.text
    caplog.clear()
    for _ in range(2):  # The second call finds the first one's figures among the images.
        status, output = command("explain", images, *options, "-o", images / "out")
    assert [message[:80] for message in caplog.messages if "Compiling" in message] == []
    table = pd.read_csv(images / "out" / "cases.csv", index_col="image")
    assert status == 1 and "c.jpg" in output and table["error"].notna().tolist() == [False, False, True]
    expected, first, second = (
        np.load(path / "evidence.npy") for path in (tmp_path / "single", images / "out/a", images / "out/b")
    )
    assert np.array_equal(first, expected) and not np.allclose(second, expected)


def test_map_of_one_sample_is_not_called_reliable(command, demo_directory, image_path, tmp_path):
    options = "--window", 12, "--stride", 12, "--samples", 1, "--view", "whole"
    _, output = command("explain", image_path, "--model", demo_directory, *options, "-o", tmp_path)
    assert json.loads((tmp_path / "evidence.json").read_text())["agreement"]["whole"]["reliable"] is None
    assert "noise is unknown" in output


def test_region_gives_nan_outside_and_same_values_inside(demo_model, image_path, tmp_path):
    options = {"window": 12, "stride": 3, "samples": 4, "views": ["whole"], "exact": True}
    whole = mdjax.explain_photo(image_path, demo_model, tmp_path / "a", **options)["whole"]
    left = mdjax.explain_photo(image_path, demo_model, tmp_path / "b", region="0,0,192,288", **options)["whole"]
    assert np.isnan(left[:, 33:]).all()
    np.testing.assert_allclose(left[:, :32], whole[:, :32], atol=1e-4)


@pytest.mark.parametrize("view", ["whole", "center", JOINT])
def test_attribution_target_predicts_model_probability(demo_model, view):
    explainer = create_explainer(demo_model, LESION)
    target = explainer.create_target(view)
    for predict in (target.predict, create_cut_function(explainer, view).__call__):
        probability = jax.jit(predict)(target.image.astype(np.float32))[1]
        assert probability == pytest.approx(demo_model.predict(LESION.image).melanoma_probability, abs=1e-4)


def test_joint_target_matches_prediction_on_edited_image(demo_model):
    explainer, without_dots = create_explainer(demo_model, LESION), create_synthetic_lesion(21).image
    target = explainer.create_target(JOINT)
    expected = demo_model.predict(without_dots, explainer.lesion.mask).melanoma_probability
    assert expected < 0.2 < 0.8 < demo_model.predict(LESION.image).melanoma_probability
    assert jax.jit(target.predict)(resample_image(without_dots, (256, 256)).astype(np.float32))[1] == pytest.approx(
        expected, abs=0.02
    )

    bits = compute_evidence_map(explainer, JOINT, SweepSettings(32, 32, 2)).bits[..., 1]
    dots = resample_mask(LESION.planted["dots"], bits.shape) > 0.5
    assert bits[dots].mean() > 3 * np.abs(bits[~dots]).mean()


@pytest.mark.parametrize("method", ["integrated_gradients", "deeplift", "lime", "grad_cam"])
def test_other_methods_concentrate_on_planted_sign(demo_model, image_path, tmp_path, method):
    values = mdjax.explain_photo(image_path, demo_model, tmp_path / "out", method=method, classifier="whole")["whole"]
    dots = resample_mask(LESION.planted["dots"], values.shape) > 0.5
    assert values[dots].mean() > 2 * np.abs(values[~dots]).mean()
