import jax
import numpy as np
import pytest
from PIL import Image, ImageFilter
from scipy.spatial.distance import mahalanobis
from skimage import data

from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.evaluation.ood_detection import CHECKS, OodDetector, fit_ood_detector
from mdjax.model.quality import Quality

LESION_IMAGE = Image.fromarray(create_synthetic_lesion(12).image)
OOD_IMAGES = {
    "blank": (Image.new("RGB", (400, 300), (226, 184, 164)), "blank"),
    "dark": (LESION_IMAGE.point(lambda value: value // 5), "too_dark"),
    "blurred": (LESION_IMAGE.filter(ImageFilter.GaussianBlur(8)), "blurred"),
    "small": (LESION_IMAGE.resize((64, 48)), "too_small"),
    "bare_skin": (LESION_IMAGE.crop((0, 0, 80, 60)).resize((400, 300), Image.Resampling.NEAREST), "empty_mask"),
    "noise": (np.random.default_rng(0).integers(0, 256, (300, 400, 3), np.uint8), "unfamiliar"),
    "portrait": (data.astronaut(), "unfamiliar"),
}


@pytest.mark.parametrize("name", OOD_IMAGES)
def test_predict_rejects_ood_image_with_reason_and_score(demo_model, name):
    image, flag = OOD_IMAGES[name]
    prediction = demo_model.predict(image)
    assert prediction.decision == "cannot_assess" and flag in prediction.flags and prediction.reason
    assert 0 <= prediction.melanoma_probability <= 1


@pytest.mark.parametrize("mask_size", [2, 3, 8])
def test_predict_rejects_tiny_mask(demo_model, mask_size):
    mask = np.zeros(LESION_IMAGE.size[::-1], bool)
    mask[30 : 30 + mask_size, 30 : 30 + mask_size] = True
    assert demo_model.predict(LESION_IMAGE, mask).decision == "cannot_assess"


@pytest.mark.parametrize(("validation_count", "empty_count"), [(100, 0), (700, 0), (700, 9), (3000, 10)])
def test_detector_rejects_at_most_two_percent_of_shifted_validation_split(validation_count, empty_count):
    rng, indices = np.random.default_rng(validation_count), np.arange(200 + validation_count)
    scales = np.repeat([0.05, 2], [200, validation_count])
    quality = {name: np.exp(rng.normal(0, scales)) for name in Quality._fields}
    embeddings = rng.standard_cauchy((len(indices), 12)) * scales[:, None]
    is_empty = (indices >= 200) & (indices < 200 + empty_count)
    detector = fit_ood_detector(quality, embeddings, indices[:200], indices[200:], empty=is_empty)
    is_rejected = np.any(list(detector.compute_rejection_flags(quality, embeddings).values()), axis=0)
    assert is_rejected[200 + empty_count :].sum() + empty_count <= 0.02 * validation_count


def test_limits_ignore_black_image_and_undefined_measure():
    rng, splits, is_empty = np.random.default_rng(0), (np.arange(45), np.arange(45, 60)), np.zeros(60, bool)
    quality = {name: rng.uniform(80, 100, 60) for name in Quality._fields} | {"lesion_contrast": np.full(60, np.nan)}
    embeddings = rng.normal(3, size=(60, 8))
    expected = fit_ood_detector(quality, embeddings, *splits, empty=is_empty).limits
    quality["brightness"][50] = quality["contrast"][50] = quality["sharpness"][50] = 0
    embeddings[50] += 30
    actual = fit_ood_detector(quality, embeddings, *splits, empty=is_empty).limits
    np.testing.assert_allclose(actual, expected, rtol=0.05)
    assert (expected > 0).tolist() == [name != "lesion_contrast" for name in CHECKS]


def test_lesion_contrast_limit_is_capped():
    indices, quality = np.arange(50), dict.fromkeys(Quality._fields, np.full(50, 150.0))
    embeddings = np.random.default_rng(0).normal(3, size=(50, 8))
    detector = fit_ood_detector(quality, embeddings, indices, indices, empty=indices < 0)
    flags = detector.compute_rejection_flags(quality | {"lesion_contrast": indices}, embeddings)
    assert flags["no_lesion"].tolist() == list(indices < 20)


def test_inverse_mahalanobis_matches_scipy():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(3, 12))
    embeddings = rng.normal(size=(4000, 3)) @ np.sign(mixing) + 0.3 * rng.normal(size=(4000, 12))
    indices, queries = np.arange(4000), rng.normal(size=(5, 12))
    quality = dict.fromkeys(Quality._fields, np.ones(4000))
    detector = fit_ood_detector(quality, embeddings, indices, indices, empty=indices < 0)
    precision = np.linalg.inv(np.cov(embeddings.T))
    expected = [mahalanobis(query, embeddings.mean(axis=0), precision) for query in queries]
    np.testing.assert_allclose(12**0.5 / detector.compute_inverse_mahalanobis(queries), expected, rtol=0.05)


@pytest.mark.parametrize("feature_count", [12, 4100])
def test_detector_under_jit_matches_numpy(feature_count):
    rng, indices = np.random.default_rng(0), np.arange(60)
    quality = {name: rng.uniform(80, 100, 60).astype(np.float32) for name in Quality._fields}
    embeddings = rng.normal(3, size=(60, feature_count)).astype(np.float32)
    detector = fit_ood_detector(quality, embeddings, indices[:40], indices[40:], empty=indices < 0)
    for row, values in enumerate(quality.values()):
        values[row], values[-1] = 0, np.nan
    embeddings[10], embeddings[11] = -embeddings[10], np.nan

    expected_flags = detector.compute_rejection_flags(quality, embeddings)
    assert all(type(values) is np.ndarray and 0 < values.sum() < 5 for values in expected_flags.values())
    np.testing.assert_equal(
        jax.device_get(jax.jit(detector.compute_rejection_flags)(quality, embeddings)), expected_flags
    )
    compute_measures = jax.jit(OodDetector.compute_measures)
    for name, expected in detector.compute_measures(quality, embeddings).items():
        np.testing.assert_allclose(compute_measures(detector, quality, embeddings)[name], expected, rtol=1e-5)
    lowered = compute_measures.lower(detector, quality, embeddings).as_text()
    assert lowered.count("dot_general") == lowered.count("precision = [HIGHEST, HIGHEST]") == 3


def test_empty_masks_of_train_split_do_not_lower_limits():
    rng, indices = np.random.default_rng(0), np.arange(3000)
    quality = {name: rng.uniform(10, 20, len(indices)) for name in Quality._fields}
    quality["lesion_contrast"][1000] = 0
    detector = fit_ood_detector(
        quality, rng.normal(size=(len(indices), 12)), indices[:2000], indices[2000:], empty=indices < 100
    )
    assert detector.limits[list(CHECKS).index("lesion_contrast")] > 10


def test_extra_embeddings_make_their_cluster_familiar():
    rng, indices = np.random.default_rng(0), np.arange(1000)
    quality = dict.fromkeys(Quality._fields, np.ones(len(indices)))
    embeddings, shifted = (rng.normal(20, size=(len(indices), 12)) + offset * np.eye(12)[0] for offset in (0, 12))
    rejection_rates = [
        fit_ood_detector(quality, embeddings, indices[:800], indices[800:], empty=indices < 0, extra_embeddings=extra)
        .compute_rejection_flags(quality, shifted)["unfamiliar"][100:]
        .mean()
        for extra in (None, shifted[:100])
    ]
    assert rejection_rates[0] == 1 and rejection_rates[1] < 0.15


def test_small_data_set_rejects_few_new_images_of_its_kind():
    rng, rejection_rates = np.random.default_rng(0), []
    for _ in range(20):
        # As with real features, there are more dimensions than rows, and each image has a direction of its own.
        embeddings = 10 + rng.normal(size=(400, 300)) * rng.lognormal(sigma=0.3, size=(400, 1))
        quality = dict.fromkeys(CHECKS.keys() - {"familiarity", "resemblance"}, np.full(400, 100.0))
        splits = np.arange(100), np.arange(100, 110)
        detector = fit_ood_detector(quality, embeddings, *splits, empty=np.zeros(400, bool))
        rejection_rates.append(detector.compute_rejection_flags(quality, embeddings)["unfamiliar"][110:].mean())
    assert np.mean(rejection_rates) < 0.02
