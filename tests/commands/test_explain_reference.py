"""`mdjax explain --reference`, and `explain` and `study` on arrays, with the tiny stored model."""

import json
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.metrics.pairwise import cosine_similarity

import mdjax
from mdjax.data import checks
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.model import reference as reference_module
from mdjax.model.neighbors import find_neighbors
from mdjax.model.reference import read_reference
from mdjax.system import disk_cache
from tests.exporting.models import create_random_model
from tests.support.browser import DESKTOP_WIDTH, PHONE_WIDTH, PRINT_WIDTH, get_page_width
from tests.support.datasets import create_skin_image, save_image

CHECKOUT = Path(__file__).parents[2]
MODEL_DIRECTORY = CHECKOUT / "tests" / "models" / "format-2"
HTML_ID = "<img src=x onerror=alert(1)>" + "a" * 60
LESION_BY_IMAGE = {"a1": "a", "a2": "a", "b1": "b", "b2": "b", "c": "c", "d": "d", HTML_ID: "e"}
IMAGES = {name: np.asarray(create_skin_image(seed)) for seed, name in enumerate(LESION_BY_IMAGE)}
QUERY = np.asarray(create_skin_image(99))
SWEEP = {"window": 8, "stride": 8, "samples": 2}


@pytest.fixture(scope="module")
def model():
    return mdjax.load(MODEL_DIRECTORY)


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A reference of one patient, whose lesion "a" is a melanoma, with an empty cache."""
    monkeypatch.setattr(disk_cache, "get_cache_directory", lambda: tmp_path / "cache")
    for name, image in IMAGES.items():
        save_image(tmp_path / "data" / f"{name}.png", image)
    table = pd.DataFrame(LESION_BY_IMAGE.items(), columns=["image", "lesion_id"]).assign(patient_id="p")
    table["diagnosis"] = np.where(table["lesion_id"] == "a", "melanoma", "nevus")
    table.to_csv(tmp_path / "data" / "labels.csv", index=False)
    return tmp_path / "data"


@pytest.fixture
def embedded_ids(monkeypatch):
    """The ids of the reference images that were embedded, as opposed to read from the cache."""
    ids, iterate_embeddings = [], reference_module._iterate_embeddings

    def record_ids(model, examples, classifier):
        ids.extend(examples["image"])
        return iterate_embeddings(model, examples, classifier)

    monkeypatch.setattr(reference_module, "_iterate_embeddings", record_ids)
    return ids


def search_reference(model, data, image, path=None):
    return find_neighbors(read_reference(data, model), model.compute_embeddings([image])[0], image, path, 10)


def test_neighbors_are_nearest_image_of_each_lesion(model, data):
    query, *rows = model.compute_embeddings([QUERY, *IMAGES.values()])
    similarities = pd.Series(cosine_similarity([query], rows)[0], list(IMAGES))
    expected = similarities[similarities.groupby(LESION_BY_IMAGE).idxmax()].sort_values(ascending=False)
    search = search_reference(model, data, QUERY)
    assert [neighbor.image for neighbor in search.neighbors] == list(expected.index)
    assert [neighbor.similarity for neighbor in search.neighbors] == pytest.approx(list(expected), abs=1e-5)
    assert [neighbor.label == "MEL" for neighbor in search.neighbors] == list(expected.index.isin(["a1", "a2"]))
    assert search.lesion_counts == {"NV": 4, "MEL": 1} and search.excluded_images == []


@pytest.mark.parametrize("edit", ["none", "resize", "flip", "crop", "name"])
def test_copy_of_reference_image_excludes_its_whole_lesion(model, data, tmp_path, edit):
    image = IMAGES["a1"]
    resized = np.asarray(Image.fromarray(image).resize((300, 225)))
    copy = {"none": image, "resize": resized, "flip": image[:, ::-1], "crop": image[8:-8, 16:], "name": QUERY}[edit]
    save_image(path := tmp_path / "a1_rot90.png", copy)
    search = search_reference(model, data, copy, path if edit == "name" else None)
    assert search.excluded_images == ["a1", "a2"] and [neighbor.label for neighbor in search.neighbors] == ["NV"] * 4


def test_copy_without_texture_is_excluded(model, data):
    save_image(data / "c.png", blank := np.full((60, 80, 3), (200, 150, 130), np.uint8))
    assert search_reference(model, data, blank).excluded_images == ["c"]


def test_copies_within_reference_count_as_one_lesion(model, data):
    save_image(data / "d.png", IMAGES["c"][::-1])
    assert search_reference(model, data, QUERY).lesion_counts == {"NV": 3, "MEL": 1}


def test_second_read_decodes_and_embeds_nothing(model, data, embedded_ids, monkeypatch):
    first = read_reference(data, model)
    monkeypatch.delattr(checks, "summarize_image")
    second = read_reference(data, replace(model, card=model.card.model_copy(update={"threshold": 0.123})))
    assert sorted(embedded_ids) == sorted(IMAGES) and np.array_equal(first.embeddings, second.embeddings)
    pd.testing.assert_frame_equal(first.examples, second.examples)


def test_cache_follows_image_content_labels_and_weights(model, data, embedded_ids):
    read_reference(data, model)
    embedded_ids.clear()
    save_image(data / "c.png", QUERY)
    (data / "d.png").rename(data / "f.png")
    (data / "labels.csv").write_text((data / "labels.csv").read_text().replace("d,d,p,nevus", "f,d,p,bcc"))
    _, examples, embeddings = read_reference(data, model)
    assert embedded_ids == ["c"] and examples.set_index("image").at["f", "label"] == "BCC"
    np.testing.assert_allclose(embeddings, model.compute_embeddings(examples["path"]), atol=1e-5)
    for name in ("segmenter", "classifiers"):
        embedded_ids.clear()
        variables = model.variables | {name: jax.tree.map(lambda array: 1.01 * array, model.variables[name])}
        read_reference(data, replace(model, variables=variables))
        assert len(embedded_ids) == len(IMAGES)


@pytest.mark.slow
def test_cache_follows_input_normalization(data):
    for mean in (0.5, 0.0):
        architecture = {"backbone": "owner/name", "name": "resnet10t", "mean": [mean] * 3, "std": [0.5] * 3}
        classifiers = [{"view": "whole", "backbone": "owner/name"}]
        model = create_random_model(
            classifiers, extensions=mdjax.Extensions(), committee={}, architectures=[architecture]
        )
        _, examples, embeddings = read_reference(data, model)
    np.testing.assert_allclose(embeddings, model.compute_embeddings(examples["path"]), atol=1e-5)


def test_interrupted_embedding_keeps_finished_rows(model, data, embedded_ids, monkeypatch):
    def interrupt_after_two(rows, *_):
        yield from (next(rows), next(rows))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(reference_module, "track_progress", interrupt_after_two)
        read_reference(data, model)
    embedded_ids.clear()
    read_reference(data, model)
    assert len(embedded_ids) == len(IMAGES) - 2


def test_cached_check_still_skips_unreadable_file_and_rejects_label_conflict(model, data):
    (data / "d.png").write_bytes(b"")
    for _ in range(2):
        assert set(read_reference(data, model).examples["image"]) == IMAGES.keys() - {"d"}
    shutil.copy(data / "a1.png", data / "c.png")
    with pytest.raises(mdjax.InputError, match="only some are labeled melanoma"):
        read_reference(data, model)


def test_reference_without_segmenter_uses_its_masks(model, data, embedded_ids):
    config = model.card.config.model_copy(update={"segmenter": None})
    model = replace(model, card=model.card.model_copy(update={"config": config}))
    with pytest.raises(mdjax.InputError, match="has no masks"):
        read_reference(data, model)
    for margin in (20, 50):
        mask = np.pad(np.ones((150 - 2 * margin, 200 - 2 * margin), bool), margin)
        save_image(data / "c_segmentation.png", mask)
        expected = model.compute_embeddings([IMAGES["c"]], [mask])
        np.testing.assert_allclose(read_reference(data, model).embeddings, expected, atol=1e-5)
    assert embedded_ids == ["c", "c"]


def test_reference_needs_diagnoses_and_a_destination(model, data, tmp_path):
    with pytest.raises(mdjax.InputError, match="reference needs output"):
        mdjax.explain_photo(QUERY, model, reference=data)
    (data / "labels.csv").write_text("image,veil\na1,present\nc,absent\n")
    with pytest.raises(mdjax.InputError, match="has no diagnoses"):
        mdjax.explain_photo(QUERY, model, tmp_path / "out", reference=data)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("option", [{"method": "gradcam"}, {"target": "mel"}, {"views": ["whole"]}, {"samples": 0}])
@pytest.mark.parametrize("function_name", ["explain_photo", "explain_photos"])
def test_invalid_option_fails_before_reference_is_embedded(model, data, embedded_ids, tmp_path, function_name, option):
    with pytest.raises(mdjax.InputError, match=r"^(method|target|view|samples) must be"):
        getattr(mdjax, function_name)(QUERY, model, tmp_path / "out", reference=data, **SWEEP | option)
    assert not embedded_ids


@pytest.mark.slow
def test_case_page_gives_threshold_in_percent_and_on_the_right_side_of_the_probability(model, tmp_path):
    image = create_synthetic_lesion(1, [], (150, 200)).image
    probability = model.predict(image).melanoma_probability
    model = replace(model, card=model.card.model_copy(update={"threshold": probability + 1e-6}))
    mdjax.explain_photo(image, model, tmp_path, **SWEEP)
    page, percent = (tmp_path / "report.html").read_text(), f"{probability:.1%}"
    assert f"<strong>just below {percent}</strong>, and the model refers from {percent}." in page
    assert f"at a probability of {percent} or more" in page and "at a probability of 50.0% or more" in page


def test_command_shows_neighbors_on_page_and_in_json(command, data, open_page, tmp_path):
    shutil.copy(data / "b1.png", path := tmp_path / "query.png")
    (data / "d.png").write_text("not an image")
    options = "--model", MODEL_DIRECTORY, *(f"--{name}={value}" for name, value in SWEEP.items())
    status, output = command("explain", path, *options, "--reference", data, "-o", tmp_path / "out")
    assert status == 0 and f"Left out of the reference: {data / 'd.png'}" in output
    metadata = json.loads((tmp_path / "out" / "evidence.json").read_text())
    assert sorted(LESION_BY_IMAGE[neighbor["image"]] for neighbor in metadata["neighbors"]) == ["a", "c", "e"]
    assert metadata["reference"]["excluded_images"] == ["b1", "b2"]
    names = {"MEL": "melanoma", "NV": "nevus"}
    expected_captions = [
        f"Labeled {names[neighbor['label']]}\n{neighbor['image']}\nSimilarity {neighbor['similarity']:.2f}"
        for neighbor in metadata["neighbors"]
    ]
    for width, media in ((PHONE_WIDTH, "screen"), (DESKTOP_WIDTH, "screen"), (PRINT_WIDTH, "print")):
        page = open_page(tmp_path / "out" / "report.html", width, media)
        assert page.locator(".neighbors figcaption").all_inner_texts() == expected_captions
        assert "not a diagnosis" in page.inner_text("#similar-cases .notice") and get_page_width(page) <= width
        assert page.evaluate("[...document.images].every(image => image.naturalWidth)")


@pytest.mark.slow
def test_arrays_without_output_give_same_results_as_files(model, data, tmp_path, monkeypatch):
    lesion = create_synthetic_lesion(3, ("dots",), (150, 200))
    save_image(path := tmp_path / "query.png", lesion.image)
    save_image(mask_path := tmp_path / "mask.png", lesion.mask)
    expected = mdjax.explain_photo(path, model, tmp_path / "out", mask=mask_path, reference=data, **SWEEP)
    metadata = json.loads((tmp_path / "out" / "evidence.json").read_text())
    (working_directory := tmp_path / "empty").mkdir()
    monkeypatch.chdir(working_directory)
    maps = mdjax.explain_photo(lesion.image, model, mask=lesion.mask, **SWEEP)
    masks = [lesion.mask, lesion.mask[1:]]
    table = mdjax.explain_photos([lesion.image] * 2, model, masks=masks, reference=data, neighbors=2, **SWEEP)
    np.testing.assert_equal([maps, table.at[0, "maps"]], [expected, expected])
    assert not np.array_equal(maps["crop"], mdjax.explain_photo(lesion.image, model, **SWEEP)["crop"])
    assert table.at[1, "error"].startswith("image 1: The mask has shape") and "neighbor_3" not in table
    assert table.loc[0, ["neighbor_1", "neighbor_2"]].tolist() == [row["image"] for row in metadata["neighbors"][:2]]
    assert not any(working_directory.iterdir())


def test_explain_photos_rejects_id_that_leaves_output_directory(model, tmp_path):
    with pytest.raises(mdjax.InputError, match="cannot name a file"):
        mdjax.explain_photos({"../a": QUERY}, model, tmp_path / "out")


@pytest.mark.slow
def test_study_of_arrays_equals_study_of_dataset(model, data):
    (data / "labels.csv").write_text("image,diagnosis\na1,melanoma\nc,nevus\nd,nevus\n")
    expected = mdjax.study_evidence(model, data, per_class=1, window=8)
    images = {name: IMAGES[name] for name in ("a1", "c", "d")}
    table = mdjax.study_evidence(model, images, labels=[True, "nevus", "NV"], per_class=1, window=8)
    assert table["class"].tolist() == ["MEL", "NV"]
    pd.testing.assert_frame_equal(table, expected.assign(path=""))


@pytest.mark.slow
def test_study_replaces_unreadable_image_and_reports_it(model, data, tmp_path):
    images, labels = {name: data / f"{name}.png" for name in ("c", "d")}, {"c": "nevus", "d": "nevus"}
    (first_id,) = mdjax.study_evidence(model, images, labels=labels, per_class=1, window=8)["image"]
    images[first_id].write_text("not an image")
    table = mdjax.study_evidence(model, images, tmp_path / "out", labels=labels, per_class=1, window=8, sweep=[8])
    assert table["image"].tolist() == [*(images.keys() - {first_id}), first_id] and "is not a" in table.at[1, "error"]
    assert pd.read_csv(tmp_path / "out" / "classes.csv")["images"].tolist() == [1]
    assert f"<li>{first_id}</li>" in (tmp_path / "out" / "report.html").read_text()


@pytest.mark.slow
def test_study_command_skips_unreadable_images_and_reports_those_of_its_split(command, data, tmp_path):
    for name in ("a1", "d"):
        (data / f"{name}.png").write_text(f"{name} is not an image")
    splits = pd.Series("train", list(IMAGES), name="split").mask(
        lambda values: values.index.isin(["c", "d"]), "validation"
    )
    splits.to_csv(tmp_path / "splits.csv", index_label="image")
    options = "--splits", tmp_path / "splits.csv", "--window", 8, "--sweep", 8
    status, output = command("study", MODEL_DIRECTORY, "--data", data, *options, "-o", tmp_path / "out")
    assert status == 1 and f"error: {data / 'd.png'}: is not a" in output and "a1.png" not in output
    table = pd.read_csv(tmp_path / "out" / "images.csv")
    assert table["image"].tolist() == ["c", "d"] and table["error"].notna().tolist() == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass labels too"),
        ({"labels": ["nevus"]}, "got 1 for 2"),
        ({"labels": ["nevus", "unsure"]}, 'image 1: the label "unsure" is not understood'),
        ({"labels": {0: "nevus"}}, "image 1: the label is blank"),
        ({"labels": [0, 1], "part": "test"}, "cannot be passed with labels"),
    ],
)
def test_study_rejects_arrays_without_valid_labels(model, options, message):
    with pytest.raises(mdjax.InputError, match=message):
        mdjax.study_evidence(model, [QUERY, QUERY], **options)


@pytest.mark.slow
def test_explain_model_example_draws_evidence(demo_directory, tmp_path, monkeypatch):
    lesion = create_synthetic_lesion(21, ("dots",))
    save_image(path := tmp_path / "photo.png", lesion.image)
    monkeypatch.setattr(sys, "argv", ["explain_model.py", *map(str, (path, tmp_path / "figure.png", demo_directory))])
    bits = runpy.run_path(str(CHECKOUT / "examples" / "explain_model.py"))["bits"]
    assert bits[lesion.planted["dots"]].mean() > 0 and mdjax.read_image(tmp_path / "figure.png").shape == (400, 1000, 3)
