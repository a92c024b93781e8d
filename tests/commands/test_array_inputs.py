"""The commands on arrays. The reference is the same command on lossless files of those arrays."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mdjax
from mdjax.commands.inputs import resolve_images, resolve_patients
from mdjax.data.synthetic import create_synthetic_lesion
from tests.support.datasets import save_image

LESIONS = [create_synthetic_lesion(seed, signs, (96, 128)) for seed, signs in enumerate([[], ["dots", "asymmetry"]])]
BATCH = np.stack([lesion.image for lesion in LESIONS])


@pytest.fixture(scope="module")
def model():
    return mdjax.load(Path(__file__).parents[1] / "models" / "format-2")


@pytest.fixture
def paths(tmp_path):
    return [save_image(tmp_path / "images" / f"{index}.png", image) for index, image in enumerate(BATCH)]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, list, iter, lambda batch: map(Image.fromarray, batch)])
def test_collections_of_arrays_keep_order_and_pixels(convert):
    inputs = resolve_images(convert(BATCH))
    assert [image.id for image in inputs] == ["0", "1"]
    np.testing.assert_array_equal([image.read() for image in inputs], BATCH)


@pytest.mark.parametrize("convert", [list, iter, np.array, pd.Series])
def test_collections_of_paths_are_sorted(paths, convert):
    assert [image.path for image in resolve_images(convert(list(map(str, paths[::-1]))))] == paths


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (BATCH / 255, "image 0: must be uint8; got float64 with values from 0"),
        ([BATCH[0], BATCH[1].astype(np.uint16)], "image 1: must be uint8; got uint16"),
        (BATCH[0, ..., 0], "grayscale"),
        ({"arm": BATCH[0, ..., :1]}, "image arm: .*grayscale"),
        (np.zeros((8, 8, 4), np.uint8), "alpha"),
        (BATCH.transpose(0, 3, 1, 2), "channels last"),
        (BATCH[None], r"got \(1, 2, 96, 128, 3\)"),
        (Image.fromarray(BATCH[0]).convert("YCbCr"), "mode YCbCr"),
        (BATCH[0].tolist(), "got list"),
        (None, "got NoneType"),
        ([BATCH[0], "a.png"], "mixes paths"),
        ({1: BATCH[0], "1": BATCH[1]}, "distinct"),
        (BATCH[:0], "empty"),
        ([], "empty"),
    ],
)
def test_invalid_images_are_refused_before_loading_model(images, message):
    with pytest.raises(mdjax.InputError, match=message):
        mdjax.predict(images, "no such model")


@pytest.mark.slow
def test_predict_on_arrays_equals_predict_on_files(model, paths):
    expected = mdjax.predict(paths, model).assign(path="")
    pd.testing.assert_frame_equal(mdjax.predict(BATCH, model), expected)
    table = mdjax.predict({"b": BATCH[1], "a": paths[0]}, model)
    assert list(table["image"]) == ["b", "a"] and list(table["path"]) == ["", str(paths[0])]
    assert list(table["melanoma_probability"]) == pytest.approx(list(expected["melanoma_probability"][::-1]), rel=1e-4)


@pytest.mark.slow
def test_predict_uses_mask_arrays_like_mask_files(model, paths, tmp_path):
    masks = [lesion.mask for lesion in LESIONS]
    for index, mask in enumerate(masks):
        save_image(tmp_path / "masks" / f"{index}_segmentation.png", mask)
    expected = mdjax.predict(paths, model, masks=tmp_path / "masks").assign(path="")
    for mask_argument in (np.stack(masks) * np.uint8(255), dict(enumerate(masks)), tmp_path / "masks"):
        pd.testing.assert_frame_equal(mdjax.predict(BATCH, model, masks=mask_argument), expected)
    for invalid_mask, message in ((~masks[1], "inverted"), (masks[1] * 0.7, "Threshold"), (masks[1][1:], "95")):
        errors = mdjax.predict(BATCH, model, masks=[masks[0], invalid_mask])["error"]
        assert errors[0] == "" and errors[1].startswith("image 1: ") and message in errors[1]
    with pytest.raises(mdjax.InputError, match="mapping by image id"):
        mdjax.predict(paths[::-1], model, masks=masks[::-1])


@pytest.mark.slow
def test_segment_without_output_returns_masks_of_files_and_writes_nothing(model, paths, tmp_path, monkeypatch, caplog):
    expected = [mdjax.read_mask(path) for path in mdjax.segment(paths, model, tmp_path / "masks")["mask"]]
    monkeypatch.chdir(tmp_path)
    masks = mdjax.segment({"z": BATCH[0], "lost": "lost.png", "a": BATCH[1]}, model)
    assert list(masks) == ["z", "a"] and "lost.png" in caplog.text and len(list(tmp_path.iterdir())) == 2
    np.testing.assert_array_equal(list(masks.values()), expected, strict=True)


@pytest.mark.slow
def test_segment_keeps_mask_of_another_array_with_same_id(model, tmp_path):
    for _ in range(2):
        mdjax.segment(BATCH[0], model, tmp_path)
    with pytest.raises(mdjax.InputError, match="computed from another"):
        mdjax.segment(BATCH[1], model, tmp_path)


@pytest.mark.parametrize("ids", [["../a"], ["a", "A"]])
def test_segment_refuses_ids_that_cannot_name_files(ids, tmp_path):
    with pytest.raises(mdjax.InputError, match="cannot name a file"):
        mdjax.segment(dict.fromkeys(ids, BATCH[0]), "no such model", tmp_path)


@pytest.mark.slow
def test_compare_on_arrays_equals_compare_on_files(model, tmp_path):
    arrays = {"before": BATCH[1], "after": np.rot90(BATCH[1], 2)}
    paths = [save_image(tmp_path / f"{name}.png", array) for name, array in arrays.items()]
    assert mdjax.compare(*arrays.values(), model) == mdjax.compare(*paths, model)


def test_patients_of_arrays_come_from_table_or_mapping_by_id(tmp_path):
    model = mdjax.load(Path(__file__).parents[1] / "models" / "format-1")
    inputs, expected = resolve_images(BATCH), mdjax.Patient(70, "female", "back")
    (tmp_path / "patients.csv").write_text("image,age,sex,site\n1,70,female,back\n")
    for patients in (tmp_path / "patients.csv", {1: expected}):
        assert resolve_patients(patients, inputs, model) == {"1": expected}
    with pytest.raises(mdjax.InputError, match=r"mdjax\.Patient"):
        resolve_patients({1: 70}, inputs, model)
