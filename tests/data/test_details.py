"""Ids, ages and sites, and joining supplementary tables to images."""

import numpy as np
import pytest

from mdjax.data.examples import read_examples
from mdjax.data.patients import read_patients
from mdjax.errors import InputError
from mdjax.networks.patient import Patient
from tests.support.datasets import get_rows, get_warnings, write_images, write_text_file


def write_column(directory, column_name, values):
    write_images(directory, *(f"{index}.jpg" for index in range(len(values))))
    write_text_file(
        directory / "labels.csv",
        f"image,label,{column_name}\n" + "".join(f"{index},0,{value}\n" for index, value in enumerate(values)),
    )


@pytest.mark.parametrize("role", ["lesion", "patient"])
def test_placeholder_ids_are_unknown(tmp_path, role):
    placeholders = ["-1", "-1.0", "-999", "N.A.", "<NA>", "not available", "patient_unknown", "#REF!", "???"]
    write_column(tmp_path, role, [*placeholders, "-8347298347"])
    assert read_examples(tmp_path)[role].tolist() == [""] * len(placeholders) + ["-8347298347"]


@pytest.mark.parametrize(
    ("ids", "expected"),
    [("0 0 0 0 1 2", ["", "1", "2"]), ("9999 9999 9999 9999", [""]), ("0 0 0 0 1 1 2 2", ["0", "1", "2"])],
)
def test_zero_is_a_placeholder_only_where_it_dominates(tmp_path, ids, expected):
    write_column(tmp_path, "patient", ids.split())
    assert read_examples(tmp_path)["patient"].unique().tolist() == expected


@pytest.mark.parametrize(("column_name", "expected"), [("patient_code", "P1"), ("Lesion Code", ""), ("MRN", "")])
def test_id_like_column_gives_a_warning(tmp_path, column_name, expected):
    write_column(tmp_path, column_name, ["P1"])
    assert f'"{column_name}"' in get_warnings(tmp_path)
    assert get_rows(read_examples(tmp_path), "patient", "lesion") == [[expected, ""]]


def test_ages_are_parsed_or_counted_as_unknown(tmp_path):
    write_column(tmp_path, "age", ["45-49", ">89", "45 yo", "045Y", "6 months", "40s", "adult", "18-65"])
    np.testing.assert_array_equal(read_examples(tmp_path)["age"], [47, 90, 45, 45, 0.5, 45, np.nan, np.nan])
    assert "count as unknown (2): adult, 18-65" in get_warnings(tmp_path)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("extensor surface of forearm", "arm"),
        ("dorsal surface of trunk", "trunk"),
        ("left-hand side of the back", "trunk"),
        ("forehead", "head"),
        ("head_neck_face", "head"),
        ("palms/soles", "acral"),
        ("toenail", "acral"),
        ("Lower extremity", "leg"),
        ("pharmacy, illegible", ""),
    ],
)
def test_site_matches_whole_words(text, expected):
    expected_inputs = [site == expected for site in ("acral", "head", "arm", "leg", "trunk")]
    assert Patient(site=text).encode_features()[3:].tolist() == expected_inputs


@pytest.mark.parametrize("entry", [".", "findings.csv"])
def test_named_label_column_keeps_ids_of_second_table(tmp_path, entry):
    write_images(tmp_path, "a.jpg", "b.jpg")
    write_text_file(tmp_path / "findings.csv", "image,finding\na,mel\nb,mel\n")
    write_text_file(tmp_path / "lesions.csv", "image,lesion_id,Nr\na,L1,P1\nb,L1,P1\n")
    examples = read_examples(tmp_path / entry, columns={"label": "finding", "patient": "Nr"})
    assert get_rows(examples, "lesion", "patient") == [["L1", "P1"]] * 2


@pytest.mark.parametrize("column_name", ["id", "patient_id"])
def test_patient_table_joins_by_patient(tmp_path, column_name):
    write_images(tmp_path, "1.jpg", "2.jpg")
    write_text_file(tmp_path / "labels.csv", "image,label,patient\n1,0,2\n2,1,1\n")
    write_text_file(tmp_path / "patients.csv", f"{column_name},age,sex\n1,30,f\n2,70,m\n")
    assert get_rows(read_examples(tmp_path), "age", "sex") == [[70, "male"], [30, "female"]]


def test_lesion_table_labels_by_lesion(tmp_path):
    write_images(tmp_path, "1.jpg", "2.jpg")
    write_text_file(tmp_path / "images.csv", "image,lesion\n1,2\n2,1\n")
    write_text_file(tmp_path / "lesions.csv", "id,dx\n1,mel\n2,nv\n")
    assert read_examples(tmp_path)["diagnosis"].tolist() == ["NV", "MEL"]


def test_numbers_under_id_are_not_taken_for_image_names(tmp_path):
    write_column(tmp_path, "notes", ["", ""])
    table = write_text_file(tmp_path / "info.csv", "id,age\n0,30\n1,70\n")
    assert read_examples(tmp_path)["age"].isna().all()
    assert "may stand for images, lesions or patients" in get_warnings(tmp_path)
    with pytest.raises(InputError, match="may stand for images"):
        read_patients(table, [tmp_path / "1.jpg"])


def test_supplement_row_applies_only_to_the_file_that_it_names(tmp_path):
    write_images(tmp_path, "melanoma/1.jpg", "nevus/1.jpg")
    write_text_file(tmp_path / "ids.csv", "image,lesion\nbcc/1.jpg,L1\nnevus/1.jpg,L2\n")
    assert read_examples(tmp_path)["lesion"].tolist() == ["", "L2"]
    write_text_file(tmp_path / "ids.csv", "image,lesion\n1.jpg,L1\n")
    with pytest.raises(InputError, match="could be any of"):
        read_examples(tmp_path)


@pytest.mark.parametrize(
    ("column_name", "expected"),
    [
        *[(name, "P1") for name in ("patient_pseudo_id", "patient_study_id", "subj_id", "Patienten-ID", "id_paciente")],
        *[(name, "") for name in ("medical_record_number", "NHS No", "patient_clinic_id", "pseudonym", "study_id")],
    ],
)
def test_patient_id_column_beside_lesion_id_is_read_or_named(tmp_path, column_name, expected):
    write_column(tmp_path, f"lesion_id,{column_name}", ["L1,P1"])
    assert f'"{column_name}"' in get_warnings(tmp_path)
    assert get_rows(read_examples(tmp_path), "patient", "lesion") == [[expected, "L1"]]


def test_second_inferred_patient_column_is_named(tmp_path):
    write_column(tmp_path, "subj_id,patient_code", ["S1,P1"])
    assert '"patient_code" looks like ids but is not read' in get_warnings(tmp_path)


@pytest.mark.parametrize("column_name", ["patient_age", "patient_notes", "pathology_no", "personal_history", "pattern"])
def test_other_patient_column_is_not_taken_for_ids(tmp_path, column_name):
    write_column(tmp_path, column_name, ["7"])
    assert column_name not in get_warnings(tmp_path)


@pytest.mark.parametrize("entry", [".", "labels.csv"])
@pytest.mark.parametrize("name", ["patients.txt", "labels.json", "meta/ids.jsonl", "ids.tab", "ids.xml", "ids.csv.xz"])
def test_unread_table_is_named_in_a_warning(tmp_path, name, entry):
    write_column(tmp_path, "lesion_id", ["L1"])
    for other_name in ("README.dataset.txt", "LICENSE.txt", "ATTRIBUTION.txt", "labelmap.txt", "run/run.json"):
        write_text_file(tmp_path / other_name, "text")
    assert not get_warnings(tmp_path / entry)
    write_text_file(tmp_path / name, "image\tpatient_id\n0\tP1\n")
    assert f"not CSV, TSV or xlsx are left out: {name}." in get_warnings(tmp_path / entry)
