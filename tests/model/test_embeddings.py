"""Embeddings, against the pure pipeline and scikit-learn, on the tiny stored model."""

import weakref
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity

import mdjax
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.model.embeddings import concatenate_embeddings, select_embedding_classifiers

MODEL_DIRECTORY = Path(__file__).parents[1] / "models" / "format-2"
LESIONS = [create_synthetic_lesion(seed, shape=(70 + 9 * seed, 121 - 5 * seed)) for seed in range(6)]
IMAGES = [lesion.image for lesion in LESIONS]


@pytest.fixture(scope="module")
def model():
    return mdjax.load(MODEL_DIRECTORY)


@pytest.fixture(scope="module")
def embeddings(model):
    return model.compute_embeddings(IMAGES)


def test_embedding_is_normalized_input_of_classifier_head(model, embeddings):
    classify = jax.jit(model.pipeline.classify)
    features = np.stack([classify(model.variables, model.prepare(image).views)["crop"].embedding for image in IMAGES])
    assert embeddings.dtype == np.float32 and embeddings.shape == features.shape
    np.testing.assert_allclose(embeddings * np.linalg.norm(features, axis=1, keepdims=True), features, atol=1e-4)


def test_embedding_does_not_depend_on_input_type_order_or_batch_size(model, embeddings, tmp_path):
    Image.fromarray(IMAGES[5]).save(path := tmp_path / "image.png")
    images = iter([path, str(path), Image.fromarray(IMAGES[1]), IMAGES[0].astype(float), IMAGES[3]])
    np.testing.assert_allclose(model.compute_embeddings(images, batch_size=1), embeddings[[5, 5, 1, 0, 3]], atol=1e-5)


def test_compute_embeddings_releases_images_of_finished_batches(model):
    references, live_counts = [], []

    def generate_images():
        for _ in range(150):
            references.append(weakref.ref(image := IMAGES[0].copy()))
            live_counts.append(sum(reference() is not None for reference in references))
            yield image

    assert len(model.compute_embeddings(generate_images())) == 150 and max(live_counts) < 50


def test_supplied_mask_replaces_segmenter_mask(model, embeddings):
    corner = np.pad(np.ones((20, 20), bool), ((0, 50), (0, 101)))
    supplied = model.compute_embeddings(IMAGES[:1] * 2, [model.segment(IMAGES[0]), corner])
    assert np.allclose(supplied[0], embeddings[0], atol=1e-5) and not np.allclose(supplied[1], embeddings[0], atol=1e-2)


def test_default_embedding_concatenates_classifiers_in_config_order(model, embeddings):
    (settings,), variables = model.card.config.classifiers, model.variables["classifiers"]["crop"]
    config = model.card.config.model_copy(update={"classifiers": (settings.model_copy(update={"name": "z"}), settings)})
    classifiers = {"z": jax.tree.map(lambda array: 1.1 * array, variables), "crop": variables}
    card = model.card.model_copy(update={"config": config})
    ensemble = replace(model, card=card, variables=model.variables | {"classifiers": classifiers})
    first, second = (ensemble.compute_embeddings(IMAGES, classifier=name) for name in classifiers)
    assert np.allclose(second, embeddings, atol=1e-6) and not np.allclose(first, second, atol=1e-3)
    np.testing.assert_allclose(ensemble.compute_embeddings(IMAGES), np.hstack([first, second]) / 2**0.5, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_dot_product_is_mean_cosine_similarity_of_components(seed):
    rng = np.random.default_rng(seed)
    components = [10.0 ** rng.integers(-3, 4) * rng.normal(size=(7, rng.integers(1, 50))) for _ in range(seed + 1)]
    rows = concatenate_embeddings(components)
    np.testing.assert_allclose(rows @ rows.T, np.mean(list(map(cosine_similarity, components)), axis=0), atol=1e-6)
    assert not concatenate_embeddings([np.zeros((1, 3))]).any()


@pytest.mark.parametrize(
    ("classifiers", "expected"),
    [
        ({"whole": {"frozen_stages": "all"}, "crop": {"frozen_stages": 2}, "center": {}}, ["crop", "center"]),
        ({"whole": {"frozen_stages": "all"}, "lesion_only": {"target": "veil"}}, ["whole"]),
    ],
)
def test_default_classifiers_are_fine_tuned_ones_without_veil(classifiers, expected):
    tables = [{"view": view} | settings for view, settings in classifiers.items()]
    config = mdjax.Config.model_validate({"classifiers": tables, "committee": {}})
    assert [settings.name for settings in select_embedding_classifiers(config)] == expected


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (IMAGES[0], {}, r"pass \[image\]"),
        ("a.png", {}, r"pass \[image\]"),
        ([], {}, "at least one image"),
        (["missing.png"], {}, "missing.png"),
        ([IMAGES[0] / 255], {}, "0..255"),
        (IMAGES, {"masks": [LESIONS[0].mask]}, "one mask for each image"),
        (IMAGES[:1], {"masks": [LESIONS[0].mask] * 2}, "one mask for each image"),
        (IMAGES, {"classifier": "border"}, 'one of crop; got "border"'),
    ],
)
def test_compute_embeddings_rejects_invalid_input(model, images, options, message):
    with pytest.raises(mdjax.InputError, match=message):
        model.compute_embeddings(images, **options)


def test_embed_returns_table_for_arrays(model, embeddings):
    table = mdjax.embed({"b": IMAGES[1], "a": IMAGES[0]}, model)
    assert table[["image", "path", "error"]].to_numpy().tolist() == [["b", "", ""], ["a", "", ""]]
    np.testing.assert_allclose(table.filter(like="feature_"), embeddings[[1, 0]], atol=1e-5)


@pytest.mark.parametrize("name", ["out.npz", "OUT.NPZ", "out.csv"])
def test_embed_command_writes_ids_and_reports_unreadable_image(command, embeddings, tmp_path, name):
    (directory := tmp_path / "images").mkdir()
    Image.fromarray(IMAGES[0]).save(directory / "=a.png")
    (directory / "b.jpg").write_text("not an image")
    Image.fromarray(IMAGES[1]).save(directory / "c.png")
    status, output = command("embed", directory, "--model", MODEL_DIRECTORY, "-o", tmp_path / name)
    assert status == 1 and "2 images, 42 features" in output and f"error: {directory / 'b.jpg'}: is not a" in output
    if name.endswith(".csv"):
        table = pd.read_csv(tmp_path / name)
        ids, errors, rows = table["image"], table["error"].fillna(""), table.filter(like="feature_")
    else:
        with np.load(tmp_path / name) as arrays:
            ids, errors, rows = arrays["image"], arrays["error"], arrays["embeddings"]
    assert list(ids) == ["'=a" if name.endswith(".csv") else "=a", "b", "c"]
    assert list(map(bool, errors)) == [False, True, False]
    np.testing.assert_allclose(rows, [embeddings[0], np.full(42, np.nan), embeddings[1]], atol=1e-5)


def test_embed_writes_nothing_for_invalid_output_or_unreadable_input(model, tmp_path):
    (path := tmp_path / "mine.npz").write_text("a user's file")
    for images, output, message in (
        (IMAGES, path, "no record of being written"),
        (IMAGES, tmp_path / "out.jpg", "must be a .npz or .csv file"),
        (path, tmp_path / "out.csv", "is not a JPEG"),
    ):
        with pytest.raises(mdjax.InputError, match=message):
            mdjax.embed(images, model, output)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "a user's file"
