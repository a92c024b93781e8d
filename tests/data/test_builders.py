"""TFDS builders, and `tfds:NAME`. Downloads come from a server on loopback."""

import hashlib
import os
import shutil
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openpyxl
import pytest

from mdjax.data.catalog import KNOWN_SHA256
from mdjax.data.datasets import read_checked_examples
from mdjax.data.examples import read_examples
from mdjax.data.images import read_image, read_mask
from mdjax.errors import InputError
from tests.support.datasets import create_skin_image, save_image, write_images, write_masks, write_text_file

A, B = "ISIC_0000001", "ISIC_0000002"


@pytest.fixture(autouse=True)
def mirror(tmp_path, monkeypatch):
    requested_paths = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requested_paths.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("MDJAX_ISIC_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
        yield SimpleNamespace(directory=tmp_path / "site", requested_paths=requested_paths)
        server.shutdown()


@pytest.fixture
def manual_directory(tmp_path):
    return tmp_path / "tfds/downloads/manual"


@pytest.fixture(scope="module")
def tfds():
    pytest.importorskip("tensorflow")
    from mdjax.data.builders import tfds

    return tfds


def load_records(tfds, name, split="train", **options):
    return sorted(tfds.load(name, split=split, **options).as_numpy_iterator(), key=lambda row: row["image_id"])


def get_values(rows, name):
    return [row[name] for row in rows]


def zip_directory(directory):
    shutil.make_archive(directory, "zip", directory.parent, directory.name)
    shutil.rmtree(directory)


def write_isic_2019(directory):
    write_images(directory / "ISIC_2019_Training_Input", f"{A}.jpg", f"{B}.jpg")
    zip_directory(directory / "ISIC_2019_Training_Input")
    write_text_file(directory / "ISIC_2019_Training_GroundTruth.csv", f"image,MEL,NV\n{A},0.0,1.0\n{B},1.0,0.0\n")
    write_text_file(
        directory / "ISIC_2019_Training_Metadata.csv", f"image,age_approx,lesion_id\n{A},55,\n{B},,BCN_0000001\n"
    )


def write_isic_2018(directory):
    write_images(directory, f"ISIC2018_Task3_Training_Input/{A}.jpg", f"ISIC2018_Task1-2_Training_Input/{B}.jpg")
    write_masks(directory, f"ISIC2018_Task1_Training_GroundTruth/{B}_segmentation.png")
    name = "ISIC2018_Task3_Training_GroundTruth"
    write_text_file(directory / name / f"{name}.csv", f"image,MEL,NV,BCC\n{A},0.0,0.0,1.0\n")
    for subdirectory in list(directory.iterdir()):
        zip_directory(subdirectory)
    write_text_file(directory / "ISIC2018_Task3_Training_LesionGroupings.csv", f"image,lesion_id\n{A},HAM_0000001\n")


def write_ham10000(directory, diagnosis="mel"):
    save_image(directory / f"HAM10000_images_part_1/{A}.jpg", create_skin_image(0))
    return write_text_file(directory / "HAM10000_metadata.csv", f"lesion_id,image_id,dx\nHAM_0000001,{A},{diagnosis}\n")


def test_isic_2019_is_downloaded_once_for_commands_and_tfds(tfds, mirror, monkeypatch):
    write_isic_2019(mirror.directory / "2019")
    for path in (mirror.directory / "2019").iterdir():
        monkeypatch.setitem(KNOWN_SHA256, path.name, hashlib.sha256(path.read_bytes()).hexdigest())
    assert read_checked_examples("tfds:isic2019")["melanoma"].tolist() == [False, True]
    rows = load_records(tfds, "isic2019")
    assert get_values(rows, "melanoma") == [0, 1] and get_values(rows, "lesion") == [b"", b"BCN_0000001"]
    assert get_values(rows, "veil") == [-1, -1] and rows[0]["age"] == 55 and not rows[0]["has_mask"]
    assert len(mirror.requested_paths) == 3


def test_download_that_differs_from_published_file_is_refused(tfds, mirror):
    write_isic_2019(mirror.directory / "2019")
    for load in (partial(read_examples, "tfds:isic2019"), partial(load_records, tfds, "isic2019")):
        with pytest.raises(InputError, match="expected SHA-256 5075020b"):
            load()


@pytest.mark.parametrize("name", ["GroundTruth.zip", "LesionGroupings.csv"])
def test_download_that_differs_from_first_download_is_refused(mirror, tmp_path, name):
    write_isic_2018(mirror.directory / "2018")
    assert len(read_examples("tfds:isic2018")) == 1
    shutil.rmtree(tmp_path / "tfds/downloads")
    with (mirror.directory / f"2018/ISIC2018_Task3_Training_{name}").open("ab") as file:
        file.write(b"\n")
    with pytest.raises(InputError, match=f"expected SHA-256 .* as ISIC2018_Task3_Training_{name}"):
        read_examples("tfds:isic2018")


def test_corrupt_first_download_is_not_pinned(mirror, tmp_path):
    write_isic_2018(mirror.directory / "2018")
    archive = mirror.directory / "2018/ISIC2018_Task3_Training_Input.zip"
    content = archive.read_bytes()
    archive.write_bytes(content[:100])
    with pytest.raises(InputError, match="is corrupt"):
        read_examples("tfds:isic2018")
    archive.write_bytes(content)
    shutil.rmtree(tmp_path / "tfds/downloads")
    assert len(read_examples("tfds:isic2018")) == 1


def test_manual_files_are_read_and_refreshed_without_symbolic_links(manual_directory, monkeypatch):
    def refuse_link(*_, **__):
        raise OSError("A required privilege is not held by the client")

    monkeypatch.setattr(Path, "symlink_to", refuse_link)
    write_isic_2019(manual_directory)
    write_images(manual_directory / "ISIC_2019_Training_Input", f"{A}.jpg", f"{B}.jpg")
    assert read_examples("tfds:isic2019")["melanoma"].tolist() == [False, True]

    write_text_file(
        manual_directory / "ISIC_2019_Training_GroundTruth.csv", f"image,MEL,NV\n{A},1.0,0.0\n{B},0.0,1.0\n"
    )
    save_image(manual_directory / f"ISIC_2019_Training_Input/{A}.jpg", create_skin_image(0))
    examples = read_examples("tfds:isic2019")
    assert examples["melanoma"].tolist() == [True, False]
    assert read_image(examples["path"][0]).shape == (150, 200, 3)


def test_tfds_name_requires_python_3_14_when_tfds_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow_datasets", None)
    with pytest.raises(InputError, match=r"needs Python 3\.14"):
        read_examples("tfds:isic2019")


@pytest.mark.slow
def test_isic_2018_has_a_config_for_each_task(tfds, mirror):
    write_isic_2018(mirror.directory / "2018")
    assert read_examples("tfds:isic2018")[["diagnosis", "lesion"]].to_numpy().tolist() == [["BCC", "HAM_0000001"]]
    assert get_values(load_records(tfds, "isic2018"), "diagnosis") == [2]
    ((_, mask),) = tfds.load("isic2018/task1", split="train", as_supervised=True).as_numpy_iterator()
    np.testing.assert_array_equal(mask[..., 0], read_mask(read_examples("tfds:isic2018/task1")["mask_path"][0]))


def test_manual_archive_is_not_downloaded_and_is_extracted_again_after_a_change(mirror, manual_directory):
    write_isic_2019(manual_directory)
    assert read_image(read_examples("tfds:isic2019")["path"][0]).shape == (8, 12, 3)
    for name in (A, B):
        save_image(manual_directory / f"ISIC_2019_Training_Input/{name}.jpg", create_skin_image(0))
    zip_directory(manual_directory / "ISIC_2019_Training_Input")
    assert read_image(read_examples("tfds:isic2019")["path"][0]).shape == (150, 200, 3)
    assert not mirror.requested_paths


@pytest.mark.slow
def test_derm7pt_and_ph2_load_from_one_manual_directory(tfds, manual_directory):
    write_images(manual_directory / "release_v0/images", "FCL/a.jpg", "FCL/b.jpg")
    meta = "case_num,diagnosis,blue_whitish_veil,derm\n1,melanoma,present,FCl/a.jpg\n2,melanosis,absent,FCL/b.jpg\n"
    write_text_file(manual_directory / "release_v0/meta/meta.csv", meta)
    write_text_file(manual_directory / "release_v0/meta/train_indexes.csv", "indexes\n1\n")
    write_text_file(manual_directory / "release_v0/meta/test_indexes.csv", "indexes\n0\n")
    write_images(
        directory := manual_directory / "PH2Dataset/PH2 Dataset images/IMD002", "IMD002_Dermoscopic_Image/IMD002.bmp"
    )
    write_masks(directory, "IMD002_lesion/IMD002_lesion.bmp")
    workbook = openpyxl.Workbook()
    for row in [["Image Name", "Clinical Diagnosis", None], [None, "Common Nevus", "Melanoma"], ["IMD002", None, "X"]]:
        workbook.active.append(row)
    workbook.save(manual_directory / "PH2Dataset/PH2_dataset.xlsx")
    assert [get_values(load_records(tfds, "derm7pt", split), "veil") for split in ("train", "test")] == [[0], [1]]
    (row,) = load_records(tfds, "ph2")
    assert (row["melanoma"], row["mask"].sum()) == (1, 32)


@pytest.mark.slow
def test_records_match_read_image_and_regenerate_when_files_change(tfds, manual_directory, tmp_path):
    write_ham10000(manual_directory)
    image_path = manual_directory / f"HAM10000_images_part_1/{A}.jpg"
    np.testing.assert_array_equal(load_records(tfds, "ham10000")[0]["image"], read_image(image_path))
    (shard,) = (tmp_path / "tfds").rglob("*.tfrecord*")
    original_mtime = shard.stat().st_mtime_ns
    assert len(load_records(tfds, "ham10000")) == 1 and shard.stat().st_mtime_ns == original_mtime

    original_stat = image_path.stat()
    os.utime(save_image(image_path, create_skin_image(1)), ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    with pytest.raises(InputError, match="no records of its current files"):
        load_records(tfds, "ham10000", download=False)
    np.testing.assert_array_equal(load_records(tfds, "ham10000:1.0.0")[0]["image"], read_image(image_path))

    write_ham10000(tmp_path / "elsewhere", "nv")
    config = tfds.download.DownloadConfig(manual_dir=tmp_path / "elsewhere")
    assert get_values(
        load_records(tfds, "ham10000", download_and_prepare_kwargs={"download_config": config}), "melanoma"
    ) == [0]
    assert read_examples("tfds:ham10000")["diagnosis"].tolist() == ["NV"]


def test_data_source_matches_read_image(tfds, manual_directory):
    pytest.importorskip("array_record")
    write_ham10000(manual_directory)
    image_path = read_image(manual_directory / f"HAM10000_images_part_1/{A}.jpg")
    np.testing.assert_array_equal(tfds.data_source("ham10000", split="train")[0]["image"], image_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [("mnist", "Choose from isic2018"), ("ph2", "extract it there"), ("isic2019", "cannot be downloaded .*404")],
)
def test_unavailable_dataset_raises_input_error(name, message):
    with pytest.raises(InputError, match=message):
        read_examples(f"tfds:{name}")
