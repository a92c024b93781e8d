"""Labels from class directories, and from table columns that qualify or contradict each other."""

import pytest

from mdjax.data.examples import read_examples
from mdjax.errors import InputError
from tests.support.datasets import get_rows, get_warnings, write_images, write_text_file


def create_directories(root, *directories):
    write_images(root, *(f"{directory}/image_{index}.jpg" for index, directory in enumerate(directories)))


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["melanoma/suspicious", "melanoma/harmless"], "melanoma/harmless, melanoma/suspicious"),
        (["melanoma/train/A", "melanoma/train/B"], "melanoma/train/A, melanoma/train/B"),
        (["melanoma/ruled out", "melanoma/p1", "nevus/p2"], "melanoma/ruled out: holds"),
        (["benign/maybe melanoma", "mel"], "benign/maybe melanoma: holds"),
        (["melanoma_0", "melanoma_1"], "not named after a class: melanoma_0, melanoma_1"),
        (["Melanoma (-)", "Melanoma"], r"Melanoma \(-\): holds"),
        (["benign", "malignant"], "may mean melanoma or any skin cancer"),
    ],
)
def test_unclear_directory_is_refused_by_name(tmp_path, directories, expected):
    create_directories(tmp_path, *directories)
    with pytest.raises(InputError, match=expected):
        read_examples(tmp_path)


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["melanoma/melanoma", "melanoma/nevus"], ["MEL", "NV"]),
        (["melanoma/anna", "nevus/bert"], ["MEL", "NV"]),
        (["melanoma/images"], ["MEL"]),
        (
            ["1. Eczema 1677", "2. Melanoma 15.75k", "5. Melanocytic Nevi (NV) - 7970", "0_bcc"],
            ["", "MEL", "NV", "BCC"],
        ),
    ],
)
def test_class_directories_give_diagnoses(tmp_path, directories, expected):
    create_directories(tmp_path, *directories)
    assert read_examples(tmp_path)["diagnosis"].tolist() == expected


def test_custom_labels_name_class_directories(tmp_path):
    create_directories(tmp_path, "melanoma/Suspicious", "melanoma/harmless")
    examples = read_examples(tmp_path, custom_labels={"suspicious": True, "harmless": False})
    assert get_rows(examples, "diagnosis", "melanoma") == [["suspicious", True], ["harmless", False]]


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["train_sep", "valid", "test"], ["train", "validation", "test"]),
        (["Val Smith", "Dev Rao", "Ann Lee"], [""] * 3),
    ],
)
def test_longer_directory_name_gives_a_split_only_among_other_splits(tmp_path, directories, expected):
    create_directories(tmp_path, *(f"{directory}/nevus" for directory in directories))
    assert read_examples(tmp_path)["stated_split"].tolist() == expected


def test_table_that_contradicts_class_directories_is_refused_unless_named(tmp_path):
    write_images(tmp_path, "melanoma/a.jpg", "nevus/b.jpg")
    write_text_file(tmp_path / "labels.csv", "image,label\na,0\nb,1\n")
    with pytest.raises(InputError, match=r"disagree on melanoma/a\.jpg, nevus/b\.jpg"):
        read_examples(tmp_path)
    assert read_examples(tmp_path, columns={"label": "label"})["melanoma"].tolist() == [False, True]


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("image,label\na,malignant", None, "may mean melanoma"),
        ("image,malignant\na,1", None, "may mean melanoma"),
        ("image,is_cancer\na,yes", {"label": "is_cancer"}, "may mean melanoma"),
        ("a.jpg,malignant", None, "may mean melanoma"),
        ("image,dx,y\na,bcc,1", {"label": "y"}, "disagree"),
        ("image,label,histology\na,1,Basal cell carcinoma", None, "disagree"),
        ("image,label,pathology\na,1,carcinoma of the skin", None, "disagree"),
        ("image,label,histology\na,0,melanoma", None, "disagree"),
        ("image,Melanoma (-)\na,1", None, 'no column "label"'),
    ],
)
def test_row_that_may_name_another_diagnosis_is_refused(tmp_path, text, columns, expected):
    write_images(tmp_path, "a.jpg")
    write_text_file(tmp_path / "labels.csv", text)
    with pytest.raises(InputError, match=expected):
        read_examples(tmp_path, columns=columns)


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("image,label\na,malignant", {"melanoma": "label"}, True),
        ("image,dx,verdict\na,bcc,malignant", {"label": "verdict"}, False),
        ("image,dx,verdict\na,mel,malignant", {"label": "verdict"}, True),
        ("image,dx,y\na,bcc,1", {"label": "y", "diagnosis": ""}, True),
        ("image,melanoma,malignant\na,0,1", None, False),
    ],
)
def test_other_columns_resolve_malignant(tmp_path, text, columns, expected):
    write_images(tmp_path, "a.jpg")
    examples = read_examples(write_text_file(tmp_path / "labels.csv", text), columns=columns)
    assert get_rows(examples, "melanoma", "malignant") == [[expected, True]]


def test_malignant_rows_that_become_negatives_are_counted(tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg", "c.jpg", "d.jpg")
    write_text_file(
        tmp_path / "t.csv", "image,dx,label\na,mel,malignant\nb,bcc,malignant\nc,scc,malignant\nd,nv,benign\n"
    )
    assert "2 of 3 images labeled malignant are not melanoma. The default target is melanoma" in get_warnings(tmp_path)


@pytest.mark.parametrize("columns", [None, {"label": "target"}])
@pytest.mark.parametrize(
    ("column_names", "cells"),
    [
        ("final_diagnosis", "nevus,melanoma"),
        ("histology", "melanoma,basal cell carcinoma"),
        ("histology", "melanoma,benign"),
        ("histology", "melanoma,compound nevus with mild atypia"),
        ("histology", "nevus,nodular BCC"),
        ("histology", "benign,malignant"),
        ("histology", "1,nodular BCC"),
        ("histology", "1,SCC in situ"),
        ("histology", "1,Basaliom"),
        ("histology", "0,melanoma pT1a"),
        ("pathology_report", "0,SSM pT1a"),
        ("finding,histology", "0,nevus,melanoma"),
    ],
)
def test_context_column_that_contradicts_label_is_refused(tmp_path, column_names, cells, columns):
    write_images(tmp_path, "a.jpg")
    write_text_file(tmp_path / "labels.csv", f"image,target,{column_names}\na,{cells}")
    with pytest.raises(InputError, match=f'"{cells.split(",")[-1]}" disagree'):
        read_examples(tmp_path, columns=columns)
    assert len(read_examples(tmp_path, columns={"label": "target", "diagnosis": ""})) == 1


@pytest.mark.parametrize(
    ("text", "custom_labels"),
    [
        ("image,MEL,NV,histology\na,0,1,melanoma", None),
        ("isic_id,diagnosis_1,diagnosis_3,histology\na,Benign,Nevus,melanoma", None),
        ("image,label,histology\na,low risk,melanoma pT1a", {"low risk": False}),
    ],
)
def test_context_column_is_compared_with_every_kind_of_label(tmp_path, text, custom_labels):
    write_images(tmp_path, "a.jpg")
    with pytest.raises(InputError, match="disagree"):
        read_examples(write_text_file(tmp_path / "labels.csv", text), custom_labels=custom_labels)


@pytest.mark.parametrize(
    ("column_name", "cells", "expected"),
    [
        ("clinical_diagnosis", "nevus,melanoma", False),
        ("provisional_dx", "melanoma,nodular BCC", True),
        ("histology", "1,pending", True),
        ("histology", "melanoma,SSM without associated nevus", True),
        ("histology", "nevus,no signs of atypia or malignancy", False),
        ("histology", "akiec,squamous cell carcinoma in situ", False),
        ("findings", "melanoma,atypical network and vascular pattern", True),
        ("histology", "high risk,nodular BCC", True),
    ],
)
def test_compatible_or_clinical_column_keeps_label(tmp_path, column_name, cells, expected):
    write_images(tmp_path, "a.jpg")
    write_text_file(tmp_path / "labels.csv", f"image,label,{column_name}\na,{cells}")
    assert read_examples(tmp_path, custom_labels={"high risk": True})["melanoma"].tolist() == [expected]


@pytest.mark.parametrize(
    "directory",
    [
        *[f"melanoma/{name}" for name in ("nodular_bcc", "scc_in_situ", "dysplastic", "NodularBCC", "junctional")],
        *[f"nevus/{name}" for name in ("malignant_on_histology", "ssm_pT1a", "in_situ", "nodular_bcc")],
        *["melanoma/dysplastic/1", "bcc/benign_on_histology", "other/malignant_on_histology"],
    ],
)
def test_subdirectory_with_conflicting_word_is_refused(tmp_path, directory):
    create_directories(tmp_path, "melanoma", "nevus", directory)
    with pytest.raises(InputError, match=f"{directory}: holds"):
        read_examples(tmp_path)


def test_subdirectory_with_compatible_words_takes_its_class(tmp_path):
    expected = {
        "melanoma/in_situ": "MEL",
        "melanoma/spitzoid": "MEL",
        "melanoma/0a1b2c3d-df12-4bcc-bcc1-0123456789ab": "MEL",
        "nevus/dysplastic": "NV",
        "nevus/over_6_mm": "NV",
        "nevus/melanie": "NV",
        "bcc/nodular_bcc": "BCC",
        "other/nodular_bcc": "",
    }
    create_directories(tmp_path, *expected)
    assert read_examples(tmp_path)["diagnosis"].tolist() == list(expected.values())
