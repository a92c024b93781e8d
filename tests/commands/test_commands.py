"""The commands, on the model that the demo trains."""

import gzip
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import mdjax
from mdjax.data.images import resample_image
from mdjax.data.synthetic import create_synthetic_lesion, write_synthetic_dataset
from mdjax.evaluation.metrics import compute_iou

MELANOMA = create_synthetic_lesion(11, ("asymmetry", "dots", "veil"), (301, 417))
NEVUS = create_synthetic_lesion(12, (), (330, 400))


@pytest.fixture
def images(tmp_path):
    directory = tmp_path / "images"
    directory.mkdir()
    Image.fromarray(MELANOMA.image).save(directory / "melanoma.png")
    Image.fromarray(NEVUS.image).save(directory / "nevus.png")
    return directory


def test_demo_learns_and_reports_its_notice(demo_directory):
    test = json.loads((demo_directory / "metrics.json").read_text())["test"]
    assert test["auc"] > 0.95 and test["iou"] > 0.9 and len(test["classifiers"]) == 5
    page = (demo_directory / "report.html").read_text()
    for text in (
        "no use on real skin",
        "other skin cancers are not ruled out",
        "ROC",
        "color asymmetry",
        "evidence for",
    ):
        assert text in page


def test_predict_writes_one_row_per_image(command, demo_directory, demo_model, images, tmp_path):
    status, output = command("predict", images, "--model", demo_directory / "model", "-o", tmp_path / "new" / "out.csv")
    table = pd.read_csv(tmp_path / "new" / "out.csv")
    assert status == 0 and "Predicting on" in output
    assert list(table.columns[:4]) == ["image", "melanoma_probability", "decision", "whole_percentile"]
    assert table[["image", "decision"]].to_numpy().tolist() == [["melanoma", "refer"], ["nevus", "melanoma_unlikely"]]
    assert table["melanoma_probability"][1] == pytest.approx(
        demo_model.predict(NEVUS.image).melanoma_probability, abs=1e-5
    )


def test_predict_continues_after_unreadable_image(command, demo_directory, images, tmp_path):
    (images / "=bad.jpg").write_text("not an image")
    (images / "phone.HEIC").write_text("a format that is not read")
    status, output = command("predict", images, "--model", demo_directory, "-o", tmp_path / "out.csv")
    table = pd.read_csv(tmp_path / "out.csv")
    assert status == 1 and "=bad.jpg" in output
    assert list(table["decision"]) == ["cannot_assess", "refer", "melanoma_unlikely", "cannot_assess"]
    assert table["image"][0] == "'=bad"


def test_segment_continues_after_unreadable_image(command, demo_directory, images, tmp_path):
    (images / "bad.jpg").write_text("not an image")
    status, output = command("segment", images, "--model", demo_directory, "-o", tmp_path / "masks")
    assert status == 1 and "bad.jpg" in output
    assert sorted(path.stem for path in (tmp_path / "masks").glob("[!.]*")) == [
        "melanoma_segmentation",
        "nevus_segmentation",
    ]


def test_vignette_is_flagged_and_excluded_from_mask(demo_model):
    rows, columns = np.indices(NEVUS.mask.shape)
    vignette = np.hypot(rows - 165, columns - 200) > 185
    image = np.where(vignette[..., None], np.uint8(8), NEVUS.image)
    assert "vignette" in demo_model.predict(image).flags
    assert demo_model.segment(image)[vignette].mean() < 0.05


def test_folded_model_matches_unfolded_model(demo_model):
    images, folded_model = [MELANOMA.image, NEVUS.image] * 3, demo_model.for_photos(10_000)
    assert folded_model.folded
    for image, prediction in zip(images, folded_model.predict_lesions(map(folded_model.prepare, images)), strict=True):
        assert prediction.scores.opinions == pytest.approx(demo_model.predict(image).scores.opinions, abs=1e-3)


def test_predict_writes_submission_and_trace(command, demo_directory, images, tmp_path):
    arguments = "predict", images, "--model", demo_directory, "-o", tmp_path / "out.csv", "--format", "isic2019"
    assert command(*arguments, "--profile", "--device", "cpu")[0] == 0
    assert list(pd.read_csv(tmp_path / "out.csv")["MEL"] > 0.5) == [True, False]
    (trace,) = (tmp_path / "out.csv.profile").rglob("perfetto_trace.json.gz")
    assert b"hlo_op" in gzip.decompress(trace.read_bytes())


def test_empty_mask_is_rejected_but_scored(demo_model):
    empty, full = (demo_model.predict(NEVUS.image, np.full(NEVUS.mask.shape, value)) for value in (False, True))
    assert (empty.decision, empty.reason, full.flags) == ("cannot_assess", "No lesion was found.", ("full_mask",))
    assert 0 <= empty.melanoma_probability <= 1


def test_soft_mask_is_thresholded_and_inverted_mask_is_refused(demo_model):
    np.testing.assert_array_equal(demo_model.prepare(NEVUS.image, 0.1 + 0.8 * NEVUS.mask).mask, NEVUS.mask)
    with pytest.raises(mdjax.InputError, match="inverted"):
        demo_model.predict(NEVUS.image, ~NEVUS.mask)


def test_image_in_unit_range_is_refused(demo_model):
    with pytest.raises(mdjax.InputError, match=r"0\.\.255"):
        demo_model.predict(NEVUS.image / 255)


def test_new_image_sizes_compile_nothing(demo_model, caplog):
    demo_model.predict(NEVUS.image)
    with jax.log_compiles():
        for shape in [(97, 131), (640, 480), (256, 256)]:
            demo_model.predict(resample_image(NEVUS.image, shape))
        assert not caplog.records
        jax.jit(lambda x: x + 1)(0)
        assert caplog.records


def test_segment_writes_full_size_masks_and_keeps_edited_masks(command, demo_directory, images, tmp_path):
    arguments = "segment", images, "--model", demo_directory, "-o", tmp_path / "masks"
    assert [command(*arguments)[0] for _ in range(2)] == [0, 0]
    path = tmp_path / "masks" / "melanoma_segmentation.png"
    assert set(np.unique(Image.open(path))) == {0, 255}
    assert compute_iou(mdjax.read_mask(path), MELANOMA.mask) > 0.9

    Image.fromarray(MELANOMA.mask).save(path)
    status, output = command(*arguments)
    assert status == 1 and "was edited" in output
    np.testing.assert_array_equal(mdjax.read_mask(path), MELANOMA.mask)


def test_evaluate_uses_saved_threshold_and_excludes_training_data(demo_directory, demo_model, tmp_path):
    metrics = mdjax.evaluate(demo_model, demo_directory / "drawn-lesions", tmp_path / "metrics")
    stored = json.loads((demo_directory / "metrics.json").read_text())["test"]
    assert metrics["left_out"] == 400 - stored["images"]
    for name in ("images", "auc", "iou", "sensitivity", "specificity"):
        assert metrics["evaluation"][name] == pytest.approx(stored[name])

    write_synthetic_dataset(tmp_path / "other", 10, seed=1)
    with pytest.raises(mdjax.InputError, match="shared-ids"):  # Its lesion ids are those of the demo's data.
        mdjax.evaluate(demo_model, tmp_path / "other", tmp_path / "out")
    assert mdjax.evaluate(demo_model, tmp_path / "other", tmp_path / "out", shared_ids=False)["left_out"] == 0
    table = pd.read_csv(tmp_path / "out" / "predictions.csv").query("decision != 'cannot_assess'")
    assert len(table) >= 9
    assert list(table["decision"] == "refer") == list(table["melanoma_probability"] >= demo_model.card.threshold)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("predict nowhere.jpg --model MODEL -o out.csv", "nowhere.jpg"),
        ("predict bad.jpg --model MODEL -o out.csv", "bad.jpg"),
        ("predict images --model images -o out.csv", "images: is not a model directory"),
        ("predict images --model MODEL -o out.csv --patients labels.csv", "would go unused"),
        ("compare images/nevus.png bad.jpg --model MODEL", "bad.jpg"),
        ("compare images/nevus.png images/nevus.png --model MODEL --widths 0 3", "widths"),
        ("pack MODEL -o images", "no record of being written by `mdjax pack`"),
        ("train --data images -o out", "--from"),
        ("predict images --model MODEL -o bad.jpg", "bad.jpg: the output must be a .csv"),
        ("predict images --model MODEL -o bad.jpg/out.csv", "bad.jpg is a file"),
        ("predict images --model MODEL -o labels.csv", "labels.csv: has no record of being written"),
        ("segment bad.jpg --model MODEL -o out", "bad.jpg"),
        ("predict images --model MODEL -o out.csv --device tpu", "A TPU was asked for"),
        ("explain bad.jpg --model MODEL -o out", "bad.jpg"),
        ("explain images/nevus.png --model MODEL --window 4 --stride 5 -o out", "stride"),
        ("explain images/nevus.png --model MODEL --view edge -o out", '"edge"'),
        ("explain images/nevus.png --model MODEL --region 900,900,950,950 -o out", "region"),
        ("evaluate MODEL --data nowhere -o out", "nowhere"),
        ("train nowhere.toml --data images -o out", "nowhere.toml"),
        ("demo -o images", "not from the demo"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(
    command, demo_directory, images, monkeypatch, arguments, expected_text
):
    monkeypatch.chdir(images.parent)
    (images.parent / "bad.jpg").write_text("not an image")
    (images.parent / "labels.csv").write_text("image,label")
    before = sorted(images.parent.rglob("*"))
    status, output = command(*(demo_directory if argument == "MODEL" else argument for argument in arguments.split()))
    last_line = output.splitlines()[-1]
    assert status == 1 and last_line.startswith("error: ") and expected_text in last_line
    assert sorted(images.parent.rglob("*")) == before


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("model.json", lambda text: text.replace(b'"format": 2', b'"format": 3'), "newer mdjax"),
        ("model.json", lambda text: text[:50], "model.json: is corrupt"),
        ("weights.safetensors", lambda text: text[:-8], "weights.safetensors"),
    ],
)
def test_newer_or_corrupt_model_is_refused(demo_directory, tmp_path, name, corrupt, message):
    directory = shutil.copytree(demo_directory / "model", tmp_path / "model")
    (directory / name).write_bytes(corrupt((directory / name).read_bytes()))
    with pytest.raises(mdjax.InputError, match=message):
        mdjax.load(directory)


def test_cli_import_needs_no_jax_and_predict_needs_no_tensorflow(demo_directory, images):
    script = (
        "import sys, mdjax.cli; assert 'jax' not in sys.modules; sys.modules['tensorflow'] = None\n"
        "mdjax.explain_photo, mdjax.train; print(*mdjax.predict(*sys.argv[1:])['decision'])"
    )
    result = subprocess.run([sys.executable, "-c", script, images, demo_directory], capture_output=True, text=True)
    assert result.stdout.split() == ["refer", "melanoma_unlikely"], result.stderr
