"""Published data sets whose labels span several tables, or use a custom vocabulary."""

import pytest

from mdjax.data.examples import read_examples, read_examples_and_problems
from mdjax.errors import InputError
from tests.support.datasets import get_rows, get_warnings, write_images, write_masks, write_text_file

A, B, C, D = (f"ISIC_000000{number}" for number in range(1, 5))


@pytest.mark.parametrize("columns", [None, {"label": "malignant"}])
@pytest.mark.parametrize("entry", [".", "ISIC_2024_Training_GroundTruth.csv"])
def test_isic_2024_tiles_are_refused(tmp_path, entry, columns):
    write_images(tmp_path / "ISIC_2024_Training_Input", f"{A}.jpg")
    write_text_file(
        tmp_path / "ISIC_2024_Training_Input/metadata.csv", f"isic_id,patient_id,image_type\n{A},P,TBP tile: close-up"
    )
    write_text_file(tmp_path / "ISIC_2024_Training_GroundTruth.csv", f"isic_id,malignant\n{A},1.0\n")
    with pytest.raises(InputError, match=r"not dermoscopy .* TBP tile"):
        read_examples(tmp_path / entry, columns=columns)


@pytest.mark.parametrize("columns", [None, {"label": "malignancy"}])
def test_derm12345_is_read_by_its_taxonomy_in_its_predefined_split(tmp_path, columns):
    write_images(tmp_path, "part_1/anm/a.jpg", "part_1/jb/b.jpg", "part_2/bcc/c.jpg", "part_2/ks/d.jpg")
    header = "image_id,split,super_class,malignancy,main_class_1,main_class_2,sub_class,label\n"
    write_text_file(
        tmp_path / "derm12345_metadata_train.csv",
        f"{header}a,train,melanocytic,malignant,melanoma,melanoma,acral_nodular,anm\n"
        "b,train,melanocytic,benign,banal,junctional,junctional,jb\n",
    )
    write_text_file(
        tmp_path / "derm12345_metadata_test.csv",
        f"{header}c,test,nonmelanocytic,malignant,keratinocytic,keratinocytic,basal_cell_carcinoma,bcc\n"
        "d,test,nonmelanocytic,malignant,vascular,vascular,kaposi_sarcoma,ks\n",
    )
    assert get_rows(read_examples(tmp_path, columns=columns), "diagnosis", "melanoma", "malignant", "stated_split") == [
        ["MEL", True, True, "train"],
        ["NV", False, False, "train"],
        ["BCC", False, True, "test"],
        ["", False, True, "test"],
    ]


def test_milk10k_labels_the_dermoscopic_image_of_each_lesion(tmp_path):
    write_images(tmp_path, f"IL_1/{A}.jpg", f"IL_1/{B}.jpg", f"IL_2/{C}.jpg", f"IL_3/{D}.jpg")
    write_text_file(
        tmp_path / "MILK10k_Training_GroundTruth.csv",
        "lesion_id,BEN_OTH,MAL_OTH,MEL,SCCKA\nIL_3,0,0,0,1\nIL_2,0,1,0,0\nIL_1,0,0,1,0\n",
    )
    write_text_file(
        tmp_path / "MILK10k_Training_Metadata.csv",
        f"lesion_id,image_type,isic_id\nIL_1,clinical: close-up,{A}\nIL_1,dermoscopic,{B}\n"
        f"IL_2,dermoscopic,{C}\nIL_3,dermoscopic,{D}\n",
    )
    assert get_rows(read_examples(tmp_path), "image", "diagnosis", "malignant", "lesion") == [
        [B, "MEL", True, "IL_1"],
        [C, "", True, "IL_2"],
        [D, "SCC", True, "IL_3"],
    ]
    assert "not dermoscopy are left out (1)" in get_warnings(tmp_path)


def test_bcn20000_is_read_and_an_unknown_image_column_is_suggested(tmp_path):
    write_images(tmp_path, "BCN_01.jpg")
    write_text_file(tmp_path / "bcn_20k_train.csv", "bcn_filename,diagnosis,lesion_id\nBCN_01.jpg,MEL,BCN_7\n")
    assert get_rows(read_examples(tmp_path), "diagnosis", "lesion") == [["MEL", "BCN_7"]]
    write_text_file(tmp_path / "bcn_20k_train.csv", "Archivo,diagnosis,lesion_id\nBCN_01.jpg,MEL,BCN_7\n")
    with pytest.raises(InputError, match="--column image=Archivo"):
        read_examples(tmp_path)


@pytest.mark.parametrize(
    ("text", "diagnosis"),
    [
        (f"image,MEL,NV,UNK\n{A},1,0,0\n{B},0,0,1\n", "UNK"),
        (f"isic_id,diagnosis_1,diagnosis_2\n{A},Malignant,(Melanoma)\n{B},Malignant,Collision\n", "Collision"),
    ],
)
def test_row_with_indeterminate_diagnosis_is_excluded_and_counted(tmp_path, text, diagnosis):
    write_images(tmp_path, f"{A}.jpg", f"{B}.jpg")
    examples, (problem,) = read_examples_and_problems(write_text_file(tmp_path / "metadata.csv", text))
    assert get_rows(examples, "image", "melanoma") == [[A, True]]
    assert problem.severity == "warning"
    assert f'"{diagnosis}"' in problem.message and f"(1): {B}" in problem.message


def test_pad_ufes_lesion_numbers_are_scoped_by_patient(tmp_path):
    write_images(tmp_path, "a.png", "b.png", "c.png")
    write_text_file(
        tmp_path / "metadata.csv",
        "patient_id,lesion_id,diagnostic,img_id,biopsed\nP1,7,MEL,a.png,True\nP2,7,SEK,b.png,True\nP2,7,SEK,c.png,True\n",
    )
    assert get_rows(read_examples(tmp_path), "diagnosis", "lesion") == [
        ["MEL", "p1/7"],
        ["BKL", "p2/7"],
        ["BKL", "p2/7"],
    ]
    assert "not dermoscopy" in get_warnings(tmp_path)


def test_table_in_a_split_directory_labels_only_that_directory(tmp_path):
    write_images(tmp_path, "train/1.jpg", "valid/1.jpg")
    write_text_file(tmp_path / "train/_classes.csv", "filename, melanoma, nevus\n1.jpg, 1, 0")
    write_text_file(tmp_path / "valid/_classes.csv", "filename, melanoma, nevus\n1.jpg, 0, 1")
    assert get_rows(read_examples(tmp_path), "diagnosis", "stated_split") == [["MEL", "train"], ["NV", "validation"]]


def test_table_per_split_sets_the_split_and_sample_submission_is_not_read(tmp_path):
    write_images(tmp_path / "images", "a.jpg", "b.jpg")
    write_text_file(tmp_path / "train.csv", "image,target\na,0\n")
    write_text_file(tmp_path / "test.csv", "image,target\nb,1\n")
    write_text_file(tmp_path / "sample_submission.csv", "image,target\nb,0\n")
    assert get_rows(read_examples(tmp_path), "melanoma", "stated_split") == [[False, "train"], [True, "test"]]
    assert "not read: sample_submission.csv" in get_warnings(tmp_path)


def test_mask_legend_is_not_a_label_table(tmp_path):
    write_images(tmp_path, "a.jpg")
    write_masks(tmp_path, "a_mask.png")
    write_text_file(tmp_path / "_classes.csv", "Pixel Value, Class\n0, background\n255, lesion")
    examples, problems = read_examples_and_problems(tmp_path)
    assert examples["mask_path"].tolist() == [str(tmp_path / "a_mask.png")]
    assert not problems
