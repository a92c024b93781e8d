"""Reading any column of a data set's tables."""

import pytest

from mdjax.data.datasets import read_datasets
from mdjax.data.examples import read_examples
from mdjax.data.group_columns import read_group_columns, require_columns
from mdjax.errors import InputError
from tests.support.datasets import create_skin_image, save_image, write_images, write_text_file

LABELS = """image;label;patient_id;Camera Model;Gender;hospital;depth;notes
p2/1.png;nevus;7;Nikon;M;North;1.0;
p1/1.png;melanoma;07;nikon ;male;north;n/a;
b.png;nevus;8;Nikon;f;north;;
c.png;nevus;9;none;;South;-1;
"""


def read_columns(path, *names):
    require_columns([path], None, names)
    values = read_group_columns(read_examples(path).assign(dataset=str(path)), None, names)
    return values.T.to_numpy().tolist()


@pytest.fixture
def data(tmp_path):
    write_images(tmp_path, "p1/1.png", "p2/1.png", "b.png", "c.png")
    write_text_file(tmp_path / "labels.csv", LABELS)
    return tmp_path


def test_values_follow_their_images_with_one_spelling_each(data):
    assert read_columns(data, "camera_model", "depth", "gender", "source") == [
        ["Nikon", "none", "Nikon", "Nikon"],
        ["", "-1", "", "1"],
        ["female", "", "male", "male"],
        ["north", "South", "north", "north"],
    ]


def test_column_of_a_table_by_patient_is_joined_unless_its_rows_differ(data):
    write_text_file(data / "patients.csv", "patient_id,age,smoker\n7,50,yes\n8,60,no\n8,60,yes\n")
    assert read_columns(data, "smoker", "age") == [["", "", "yes", "yes"], ["60", "", "50", "50"]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("camra model", 'no column "camra model" to group by. Did you mean "Camera Model"'),
        ("xyz", "Columns: image, label, patient_id"),
        ("", 'no column ""'),
        ("notes", 'no image has a value of "notes"'),
        ("skin_type", 'no image has a value of "skin_type"'),
    ],
)
def test_missing_or_empty_column_is_refused(data, name, message):
    with pytest.raises(InputError, match=message):
        read_columns(data, name)


def test_data_set_without_the_column_is_unknown_and_is_its_own_source(tmp_path):
    for seed, (name, table) in enumerate({"a": "image,label,camera\n1,nevus,x", "b": "image,label\n1,nevus"}.items()):
        save_image(tmp_path / name / "1.png", create_skin_image(seed))
        write_text_file(tmp_path / name / "labels.csv", table)
    examples = read_datasets([tmp_path / "a", tmp_path / "b"], None, None)
    assert read_group_columns(examples, None, ["camera", "source"]).to_numpy().tolist() == [["x", "a"], ["", "b"]]


@pytest.mark.parametrize("cell", ["", "none", "#REF!"])
def test_missing_hospital_is_unknown_among_several_data_sets(tmp_path, cell):
    for seed, name in enumerate(["a/1.png", "a/2.png", "b/3.png"]):
        save_image(tmp_path / name, create_skin_image(seed))
    write_text_file(tmp_path / "a" / "labels.csv", f"image,label,hospital\n1,nevus,north\n2,nevus,{cell}")
    write_text_file(tmp_path / "b" / "labels.csv", "image,label\n3,nevus")
    values = read_group_columns(
        read_datasets([tmp_path / "a", tmp_path / "b"], None, None), None, ["hospital", "source"]
    )
    assert values.T.to_numpy().tolist() == [["north", "", ""], ["north", "", "b"]]
