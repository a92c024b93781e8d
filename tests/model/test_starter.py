"""The model that ships. Its backbone comes from the Hugging Face hub."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageEnhance, ImageFilter
from skimage import data

import mdjax
from benchmarks.cameras import add_vignette
from mdjax.data.images import open_rgb_image
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.evaluation.metrics import compute_iou, compute_ranking_metrics
from mdjax.model.attribution import ImageExplainer
from mdjax.model.attribution_cuts import create_cut_function
from mdjax.networks.variables import flatten_variables
from mdjax.runs.bare_skin import crop_lesion_free_corner
from tests.support.datasets import REAL_DATA

pytestmark = pytest.mark.usefixtures("hub")


@pytest.fixture(scope="module")
def starter():
    return mdjax.load()


def list_validation_images(diagnoses):
    """Returns the paths of the first six HAM10000 validation lesions that have any of `diagnoses`."""
    splits = pd.read_csv(REAL_DATA / "ham10000-split.csv").set_axis(["image_id", "split"], axis=1)
    rows = splits.merge(pd.read_csv(REAL_DATA / "ham10000" / "HAM10000_metadata.csv"))
    rows = rows[rows["split"].str.startswith("val")].drop_duplicates("lesion_id")
    return [
        REAL_DATA / "ham10000" / "images" / f"{name}.jpg" for name in rows["image_id"][rows["dx"].isin(diagnoses)][:6]
    ]


def read_reference_mask(path):
    return mdjax.read_mask(path.parents[1] / "masks" / f"{path.stem}_segmentation.png")


@pytest.fixture(scope="module")
def melanoma_paths():
    return list_validation_images(["mel"])


@pytest.fixture(scope="module")
def paths(melanoma_paths):
    """Six melanomas, then six other lesions."""
    return melanoma_paths + list_validation_images(["nv", "bkl", "bcc", "akiec", "df", "vasc"])


def test_starter_samples_colors_jointly(starter):
    assert all(gaussian.color_axes is not None for gaussian in starter.gaussians.values())


def test_starter_has_best_config_and_states_its_license(starter):
    assert starter.card.config == mdjax.read_config("best")
    assert "CC BY-NC 4.0" in starter.card.licence and not starter.card.has_weaker_guarantee


@pytest.mark.parametrize("name", ["astronaut", "coffee", "chelsea", "page", "moon", "immunohistochemistry"])
def test_starter_rejects_images_other_than_dermoscopy(starter, name):
    assert starter.predict(Image.fromarray(getattr(data, name)()).convert("RGB")).decision == "cannot_assess"


def test_starter_with_merged_lora_gives_same_logits(starter):
    lesion = starter.prepare(create_synthetic_lesion(0).image)
    assert any(name.endswith("/down") for name in flatten_variables(starter.variables))
    assert not any(name.endswith("/down") for name in flatten_variables(starter.merged_variables))
    expected, actual = (model.classify([lesion], 1) for model in (starter, starter.for_photos(1000)))
    for name, outputs in expected.items():
        np.testing.assert_allclose(actual[name].logits, outputs.logits, atol=1e-4)


def test_starter_cut_function_equals_unmerged_model(starter):
    image = create_synthetic_lesion(0).image
    explainer = ImageExplainer(starter, image, starter.prepare(image))
    view = explainer.lesion.views["crop"][::-1].astype(np.float32)
    actual, expected = create_cut_function(explainer, "crop")(view), explainer.create_target("crop").predict(view)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_starter_cannot_be_calibrated_in_place(tmp_path):
    with pytest.raises(mdjax.InputError, match="stays as it is"):
        mdjax.calibrate("starter", tmp_path)


@pytest.mark.real_data
def test_starter_ranks_and_segments_real_lesions_at_any_size(starter, paths):
    images = list(map(Image.fromarray, map(mdjax.read_image, paths)))
    scores = np.array(
        [[starter.predict(image.resize(size)).scores.score for image in images] for size in [(600, 450), (3072, 2304)]]
    )
    assert compute_ranking_metrics(np.arange(len(paths)) < 6, scores[0])["auc"] > 0.8
    assert np.abs(scores[0] - scores[1]).mean() < 0.15 * scores[0].std()
    assert np.mean(list(map(compute_iou, map(starter.segment, images), map(read_reference_mask, paths)))) > 0.8


@pytest.mark.real_data
@pytest.mark.parametrize(("enhancer", "factor"), [(ImageEnhance.Contrast, 0.7), (ImageEnhance.Color, 0.65)])
def test_referred_melanoma_is_still_referred_in_a_fainter_image(starter, melanoma_paths, enhancer, factor):
    images = list(map(Image.fromarray, map(mdjax.read_image, melanoma_paths)))
    before = [starter.predict(image) for image in images]
    after = [starter.predict(enhancer(image).enhance(factor)) for image in images]
    assert {prediction.decision for prediction in before} == {"refer"}
    assert min(prediction.melanoma_probability for prediction in after) >= starter.card.threshold
    assert np.mean([old.scores.score - new.scores.score for old, new in zip(before, after, strict=True)]) < 1.2


@pytest.mark.real_data
def test_starter_refers_carcinomas_that_it_recognizes(starter):
    predictions = [starter.predict(mdjax.read_image(path)) for path in list_validation_images(["bcc"])]
    recognized = [prediction for prediction in predictions if prediction.other_cancer_probability >= 0.5]
    assert any(prediction.melanoma_probability < starter.card.threshold for prediction in recognized)
    assert all(prediction.decision == "refer" and "carcinoma" in prediction.reason for prediction in recognized)


@pytest.mark.real_data
def test_starter_rejects_skin_without_a_lesion(starter, paths):
    with_second_lesion = ("ISIC_0024315", "ISIC_0024545")  # In a corner, and not in the mask.
    for path in (path for path in paths if path.stem not in with_second_lesion):
        corner, _ = crop_lesion_free_corner(Image.fromarray(mdjax.read_image(path)), read_reference_mask(path))
        assert starter.predict(corner.resize((600, 450))).decision == "cannot_assess"


@pytest.mark.real_data
def test_starter_recognizes_dermoscopy_with_a_wide_vignette(starter, paths):
    for path in paths:
        assert "unfamiliar" not in starter.predict(add_vignette(open_rgb_image(path), 1)).flags


@pytest.mark.real_data
def test_starter_rejects_degraded_real_image(starter, paths):
    image = Image.fromarray(mdjax.read_image(paths[0]))
    assert starter.predict(image).decision != "cannot_assess"
    degraded_images = {
        "too_dark": image.point(lambda value: value // 5),
        "blurred": image.filter(ImageFilter.GaussianBlur(6)),
        "too_small": image.resize((100, 75)),
    }
    for flag, degraded_image in degraded_images.items():
        assert flag in starter.predict(degraded_image).flags
