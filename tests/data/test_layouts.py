"""Data sets in their published layouts."""

import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

from mdjax.data.examples import read_examples, read_examples_and_problems
from mdjax.errors import InputError
from tests.support.datasets import (
    REAL_DATA,
    get_rows,
    write_dicom,
    write_images,
    write_masks,
    write_text_file,
)

A, B, C = "ISIC_0000001", "ISIC_0000002", "ISIC_0000003"


def get_mask_names(examples):
    return [Path(path).name for path in examples["mask_path"]]


def test_ham10000_is_read_from_two_directories_with_copies(tmp_path):
    write_images(tmp_path, f"HAM10000_images_part_1/{A}.jpg", f"HAM10000_images_part_2/{B}.jpg")
    shutil.copytree(tmp_path / "HAM10000_images_part_1", tmp_path / "copy_of_part_1")
    write_masks(tmp_path, f"HAM10000_segmentations_lesion_tschandl/{A}_segmentation.png")
    write_text_file(
        tmp_path / "HAM10000_metadata",
        f"lesion_id,image_id,dx,dx_type,age,sex,localization\nHAM_2,{B},mel,histo,,unknown,ear\n"
        f"HAM_1,{A},bkl,histo,80.0,male,scalp\n",
    )
    examples = read_examples(tmp_path)
    assert get_rows(examples.fillna({"age": -1}), "image", "diagnosis", "melanoma", "lesion", "age", "sex", "site") == [
        [A, "BKL", False, "HAM_1", 80, "male", "scalp"],
        [B, "MEL", True, "HAM_2", -1, "", "ear"],
    ]
    assert get_mask_names(examples) == [f"{A}_segmentation.png", ""]
    assert examples["veil"].isna().all()


def test_isic_2016_keeps_its_first_row(tmp_path):
    write_images(tmp_path, f"train/{A}.jpg", f"train/{B}.jpg", f"test/{C}.jpg")
    write_text_file(tmp_path / "ISBI2016_ISIC_Part3_Training_GroundTruth.csv", f"{A},malignant\n{B},benign\n")
    write_text_file(tmp_path / "ISBI2016_ISIC_Part3_Test_GroundTruth.csv", f"{C},1.0\n")
    assert get_rows(read_examples(tmp_path), "image", "melanoma") == [[A, True], [B, False], [C, True]]


def test_isic_2017_has_no_column_for_nevi(tmp_path):
    write_images(tmp_path / "data", f"{A}.jpg", f"{B}.jpg", f"{C}.jpg", f"{A}_superpixels.png")
    write_text_file(
        tmp_path / "data/ISIC-2017_Training_Data_metadata.csv", f"image_id,age_approximate,sex\n{A},55,female\n"
    )
    write_text_file(
        tmp_path / "ISIC-2017_Training_Part3_GroundTruth.csv",
        f"image_id,melanoma,seborrheic_keratosis\n{A},0.0,0.0\n{B},1.0,0.0\n{C},0.0,1.0\n",
    )
    examples, problems = read_examples_and_problems(tmp_path)
    assert get_rows(examples, "diagnosis", "sex") == [["NV", "female"], ["MEL", ""], ["BKL", ""]]
    assert not problems


def test_isic_2018_table_path_finds_images_and_lesion_ids(tmp_path):
    name = "ISIC2018_Task3_Training_GroundTruth"
    write_images(tmp_path / "ISIC2018_Task3_Training_Input", f"{A}.jpg", f"{B}.jpg")
    table = write_text_file(tmp_path / name / f"{name}.csv", f"image,MEL,NV,AKIEC\n{A},0.0,0.0,1.0\n{B},1.0,0.0,0.0\n")
    write_text_file(
        tmp_path / "ISIC2018_Task3_Training_LesionGroupings.csv", f"image,lesion_id\n{B},HAM_2\n{A},HAM_1\n"
    )
    for path in (tmp_path, table):
        assert get_rows(read_examples(path), "diagnosis", "lesion") == [["AKIEC", "HAM_1"], ["MEL", "HAM_2"]]


def test_segmentation_dataset_has_no_labels_and_requires_every_mask(tmp_path):
    write_images(tmp_path, f"ISIC2018_Task1-2_Training_Input/{A}.jpg")
    write_masks(
        tmp_path, f"ISIC2018_Task1_Training_GroundTruth/{A}_segmentation.png", f"task2/{A}_attribute_globules.png"
    )
    examples = read_examples(tmp_path)
    assert get_mask_names(examples) == [f"{A}_segmentation.png"]
    assert examples["melanoma"].isna().all()
    write_images(tmp_path, f"{B}.jpg")
    with pytest.raises(InputError, match=f"{B}.jpg: has no mask"):
        read_examples(tmp_path)


def test_isic_2019_takes_lesions_from_its_metadata(tmp_path):
    write_images(tmp_path / "ISIC_2019_Training_Input", f"{A}_downsampled.jpg", f"{B}.jpg")
    write_text_file(
        tmp_path / "ISIC_2019_Training_Metadata.csv", f"image,lesion_id\n{A}_downsampled,\n{B},BCN_0000001\n"
    )
    write_text_file(
        tmp_path / "ISIC_2019_Training_GroundTruth.csv",
        f"image,MEL,NV,AK,SCC,UNK\n{A}_downsampled,1.0,0.0,0.0,0.0,0.0\n{B},0.0,0.0,1.0,0.0,0.0\n",
    )
    assert get_rows(read_examples(tmp_path), "diagnosis", "lesion") == [["MEL", ""], ["AKIEC", "BCN_0000001"]]


def test_isic_2020_in_dicom_and_jpeg_gives_each_image_once(tmp_path):
    for name in (A, B, C):
        write_dicom(tmp_path / f"train/{name}.dcm", np.zeros((8, 12, 3), np.uint8), "RGB")
    write_images(tmp_path, f"jpeg/train/{A}.jpg", f"train/{B}.jpg")
    write_text_file(tmp_path / "ISIC_2020_Training_GroundTruth.csv", f"image_name,target\n{A},0\n{B}.dcm,1\n{C},0\n")
    examples, problems = read_examples_and_problems(tmp_path)
    assert [Path(path).name for path in examples["path"]] == [f"{A}.jpg", f"{B}.dcm", f"{C}.dcm"]
    assert not problems and set(examples["stated_split"]) == {""}


def test_isic_2020_links_its_duplicates(tmp_path):
    write_images(tmp_path / "train", f"{A}.jpg", f"{B}.jpg", f"{C}.jpg")
    write_text_file(tmp_path / "ISIC_2020_Training_Duplicates.csv", f"image_name_1,image_name_2\n{A},{B}\n")
    write_text_file(
        tmp_path / "ISIC_2020_Training_GroundTruth.csv",
        "image_name,patient_id,diagnosis,benign_malignant,target\n"
        f"{A},IP_1,unknown,benign,0\n{B},IP_2,unknown,benign,0\n{C},IP_3,melanoma,malignant,1\n",
    )
    assert get_rows(read_examples(tmp_path), "melanoma", "patient", "lesion") == [
        [False, "IP_1", A],
        [False, "IP_2", A],
        [True, "IP_3", ""],
    ]


def test_archive_export_keeps_dermoscopy_and_distinguishes_other_cancers(tmp_path):
    write_images(tmp_path, f"{A}.jpg", f"{B}.jpg", f"{C}.jpg")
    write_text_file(
        tmp_path / "metadata.csv",
        f'isic_id,diagnosis_1,diagnosis_3,image_type\n{A},Malignant,"Melanoma, NOS",dermoscopic\n'
        f"{B},Malignant,Basal cell carcinoma,dermoscopic\n{C},Benign,Nevus,clinical: close-up\n",
    )
    examples, (problem,) = read_examples_and_problems(tmp_path)
    assert get_rows(examples, "diagnosis", "melanoma") == [["MEL", True], ["BCC", False]]
    assert "not dermoscopy" in problem.message


def test_derm7pt_gives_dermoscopic_images_with_veil_labels(tmp_path):
    write_images(tmp_path / "release_v0/images", "FCL/Fcl001.jpg", "FCL/Fcl002.JPG", "NEL/Nel003.jpg", "NEL/Nel004.jpg")
    write_text_file(tmp_path / "release_v0/meta/train_indexes.csv", "indexes\n0\n")
    table = write_text_file(
        tmp_path / "release_v0/meta/meta.csv",
        "case_num,diagnosis,blue_whitish_veil,clinic,derm,case_id\n"
        "1,melanoma (in situ),present,FCL/Fcl001.jpg,FCl/Fcl002.jpg,\n"
        "2,melanosis,absent,NEL/Nel003.jpg,NEL/Nel004.jpg,\n",
    )
    for path in (tmp_path, table):
        examples, problems = read_examples_and_problems(path)
        assert not problems
        assert get_rows(examples, "image", "melanoma", "veil", "lesion") == [
            ["Fcl002", True, True, "derm7pt_1"],
            ["Nel004", False, False, "derm7pt_2"],
        ]


def test_ph2_gives_diagnoses_veil_labels_and_masks(tmp_path):
    for name in ("IMD002", "IMD003"):
        directory = tmp_path / "PH2Dataset/PH2 Dataset images" / name
        write_images(directory, f"{name}_Dermoscopic_Image/{name}.bmp")
        write_masks(directory, f"{name}_lesion/{name}_lesion.bmp", f"{name}_roi/{name}_R1_Label4.bmp")
    workbook = openpyxl.Workbook()
    for row in [
        *[["Legend"]] * 11,
        ["Image Name", "Histological Diagnosis", "Clinical Diagnosis", None, None, "Blue-Whitish Veil\n(A/P)"],
        [None, None, "Common Nevus", "Atypical Nevus", "Melanoma"],
        ["IMD002", None, None, "X", None, "A"],
        ["IMD003", "Nodular Melanoma", None, None, "X", "P"],
    ]:
        workbook.active.append(row)
    workbook.save(tmp_path / "PH2Dataset/PH2_dataset.xlsx")
    examples, problems = read_examples_and_problems(tmp_path)
    assert not problems
    assert get_rows(examples, "diagnosis", "veil") == [["NV", False], ["MEL", True]]
    assert get_mask_names(examples) == ["IMD002_lesion.bmp", "IMD003_lesion.bmp"]


def test_class_directories_give_equal_stems_distinct_ids(tmp_path):
    write_images(
        tmp_path, "train/benign/1.jpg", "test/benign/1.jpg", "train/Melanoma/1.jpg", "train/malignant/bcc/2.jpg"
    )
    write_masks(tmp_path, "train/Melanoma/1_mask.png")
    examples = read_examples(tmp_path)
    assert get_rows(examples, "image", "melanoma") == [
        ["2", False],
        ["Melanoma_1", True],
        ["test_benign_1", False],
        ["train_benign_1", False],
    ]
    assert get_mask_names(examples) == ["", "1_mask.png", "", ""]
    write_images(tmp_path, "train/unsure/3.jpg")
    with pytest.raises(InputError, match="unsure: holds images but is not named after a class"):
        read_examples(tmp_path)


def test_unsupported_image_in_class_directory_is_reported(tmp_path):
    write_images(tmp_path, "benign/1.jpg")
    write_text_file(tmp_path / "melanoma/2.gif", "")
    assert "2.gif" in read_examples_and_problems(tmp_path)[1][0].message


def test_equal_stems_in_patient_directories_keep_their_masks_and_ids(tmp_path):
    write_images(tmp_path, *(f"{name}/images/1.jpg" for name in ("benign/p1", "benign/p2", "melanoma/p3")))
    write_masks(tmp_path, "benign/p2/masks/1.png", "melanoma/p3/masks/1.png")
    write_text_file(tmp_path / "ids.csv", "image,patient\n" + "".join(f"P{n}/images/1,{n}\n" for n in (1, 2, 3)))
    examples = read_examples(tmp_path).sort_values("path")
    assert examples["patient"].tolist() == ["1", "2", "3"]
    assert [path and Path(path).parts[-3] for path in examples["mask_path"]] == ["", "p2", "p3"]


def test_name_that_matches_two_different_images_is_refused(tmp_path):
    write_images(tmp_path, "left/1.jpg", "right/1.jpg")
    with pytest.raises(InputError, match='image "1" could be any of'):
        read_examples(write_text_file(tmp_path / "labels.csv", "image,label\n1,mel\n"))


def test_images_without_annotations_are_refused(tmp_path):
    write_images(tmp_path, "1.jpg")
    with pytest.raises(InputError, match="has no labels or masks"):
        read_examples(tmp_path)


@pytest.mark.real_data
@pytest.mark.parametrize(("name", "image_count", "melanoma_count"), [("ham10000", 5054, 888), ("isic2016", 80, 40)])
def test_real_datasets_have_expected_counts(name, image_count, melanoma_count):
    examples = read_examples(REAL_DATA / name)
    assert (len(examples), examples["melanoma"].sum()) == (image_count, melanoma_count)
    assert (examples["mask_path"] != "").all()


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("name", "image_count", "melanoma_count", "blank_lesion_count"),
    [
        ("isic2017", 2000, 374, 2000),
        ("isic2018", 5054, 888, 5054),
        ("isic2019", 25331, 4522, 2084),
        ("isic-archive", 298, 44, 0),
    ],
)
def test_real_label_files_have_expected_counts(tmp_path, name, image_count, melanoma_count, blank_lesion_count):
    tables = [shutil.copy(table, tmp_path) for table in (REAL_DATA / "labels" / name).iterdir()]
    for image in pd.read_csv(tables[0]).iloc[:, 0]:
        (tmp_path / f"{image}.jpg").touch()  # Listing a data set decodes nothing.
    examples = read_examples(tmp_path)
    assert (len(examples), examples["melanoma"].sum()) == (image_count, melanoma_count)
    assert (examples["lesion"] == "").sum() == blank_lesion_count


def test_id_column_is_ambiguous_when_another_column_has_file_names(tmp_path):
    write_images(tmp_path, "1.jpg", "2.jpg")
    table = write_text_file(tmp_path / "labels.csv", "id,foto,label\n1,2.jpg,1\n2,1.jpg,0\n")
    with pytest.raises(InputError, match='both "id" and "foto"'):
        read_examples(table)
    assert get_rows(read_examples(table, columns={"image": "foto"}), "image", "melanoma") == [["1", False], ["2", True]]


def test_workbook_fills_merged_cells_and_parses_metadata(tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg")
    sheet = (workbook := openpyxl.Workbook()).active
    sheet.append(["image", "label", "patient_id", "age", "sex", "Fitzpatrick", "lesion_id"])
    sheet.append(["a", 1, "P1", "45 years", "Woman", "II", "BCN_0000001"])
    sheet.append(["b", 0, None, "85+", "male.", None, "L2"])
    sheet.merge_cells("C2:C3")
    workbook.save(tmp_path / "labels.xlsx")
    assert get_rows(read_examples(tmp_path), "patient", "age", "sex", "skin_type", "source") == [
        ["P1", 45, "female", "II", "BCN"],
        ["P1", 85, "male", "", ""],
    ]


@pytest.mark.parametrize(("diagnosis", "custom_labels"), [("", None), ("Nevus", {"nevus": False})])
def test_label_added_to_archive_export_must_agree(tmp_path, diagnosis, custom_labels):
    write_images(tmp_path, f"{A}.jpg")
    write_text_file(
        tmp_path / "metadata.csv", f"isic_id,diagnosis_1,diagnosis_3,label\n{A},Benign,{diagnosis},melanoma\n"
    )
    with pytest.raises(InputError, match="disagree"):
        read_examples(tmp_path / "metadata.csv", custom_labels=custom_labels)
