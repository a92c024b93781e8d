"""A user's label table, in the variants that spreadsheets and editors write."""

import openpyxl
import pandas as pd
import pytest

from mdjax.data.examples import read_examples
from mdjax.errors import InputError
from tests.support.datasets import get_warnings, write_images, write_masks, write_text_file

TABLE = "image,label,lesion_id\n007,1,5\nmole.2,0,\n"


@pytest.fixture
def directory(tmp_path):
    write_images(tmp_path, "images/007.jpg", "images/mole.2.PNG")
    return tmp_path


def get_main_columns(examples):
    return examples[["image", "melanoma", "lesion"]].to_numpy().tolist()


@pytest.mark.parametrize(
    "text",
    [
        TABLE,
        TABLE.replace(",", "\t"),
        TABLE.upper(),
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        "sep=;\n" + TABLE.replace(",", ";"),
        TABLE.replace(",", " , ").replace("\n", "\u00a0\n\n,,\n"),
        "Study of moles, 2024\nFile:,moles.csv\n\n" + TABLE,
        TABLE + TABLE,
        "Lesion ID;Melanoma;File name\n5.0;True;007.JPG\nNA;False;images/mole.2.png\n",
        ',image,label,lesion_id,notes\n0,007,1.0,5,"a, b\nc"\n1,C:\\old\\mole.2.PNG,0.0\n',
    ],
)
def test_csv_variants_give_the_same_examples(directory, text):
    path = write_text_file(directory / "labels.csv", text)
    assert get_main_columns(read_examples(path)) == [["007", True, "5"], ["mole.2", False, ""]]
    pd.testing.assert_frame_equal(read_examples(directory), read_examples(path))


@pytest.mark.parametrize("unknown", ["", "n/a", "-1", "999", "inf"])
def test_invalid_age_is_unknown(directory, unknown):
    write_text_file(directory / "labels.csv", f"image;label;age\n007;1;42,5\nmole.2;0;{unknown}\n")
    assert read_examples(directory)["age"].fillna(0).tolist() == [42.5, 0]


def test_workbook_is_read_from_the_sheet_that_lists_images(directory):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet()
    for row in [["Moles"], [], [None, "image", "label", "lesion"], [None, "007", True, 5], [None, "mole.2", 0]]:
        sheet.append(row)
    workbook.save(directory / "labels.xlsx")
    assert get_main_columns(read_examples(directory)) == [["007", True, "5"], ["mole.2", False, ""]]


def test_named_columns_replace_the_defaults(directory):
    write_masks(directory, "outlines/first.png")
    write_text_file(directory / "labels.csv", "Foto,label,Befund,Umriss\n007,0,mel,outlines/first.png\nmole.2,1,nv,\n")
    examples = read_examples(directory, columns={"image": "Foto", "label": "Befund", "mask": "Umriss"})
    assert examples["diagnosis"].tolist() == ["MEL", "NV"]
    assert examples["mask_path"].tolist() == [str(directory / "outlines/first.png"), ""]
    with pytest.raises(InputError, match='no lesion column "Nr"'):
        read_examples(directory, columns={"image": "Foto", "lesion": "Nr"})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\nimage,label\n007,1\nmole.2,\n", "row 5: the label is blank"),
        ("image,label\n007,1\nmole.2,2\n", 'row 3: the label "2" is not understood'),
        ("image,label,veil\n007,1,\n", "row 2: the veil label"),
        ("image,label\n7,1\n8,0\n9,0\n", 'row 2: image "7" is not under .* 2 more'),
        ("image,label\nelsewhere/007.jpg,1\n", "row 2: image .* is not under"),
        ("image,label\n007,1\n007.jpg,0\n", "row 3: .* in an earlier row"),
        ("image,label\n007,nevus, or melanoma\n", "row 2: has more cells"),
        ('image,label,notes\n007,1,"open\nmole.2,0,\n', "row 2: is not valid CSV"),
        ("image,label,Label\n007,1,0\n", 'two columns named "label"'),
        ("image,MEL,NV,UNK\n007,0,0,0\n", "row 2: 0 of the columns"),
        ("image,MEL,NV,dx\n007,0,1,mel\n", "row 2: .* disagree"),
        ("image,finding\n007,1\n", 'no column "label"'),
        ("foto,label\n007,1\n", "no column of image names"),
        ("image,label\n", "has no examples"),
    ],
)
def test_invalid_table_gives_a_one_line_error(directory, text, message):
    write_text_file(directory / "labels.csv", text)
    with pytest.raises(InputError, match=message) as error:
        read_examples(directory)
    assert "labels.csv" in str(error.value) or message == "has no examples"
    assert "\n" not in str(error.value)


def test_utf16_table_error_asks_for_utf8(directory):
    (directory / "labels.csv").write_text(TABLE, encoding="utf-16")
    with pytest.raises(InputError, match="CSV UTF-8"):
        read_examples(directory)


def test_two_label_tables_are_refused(directory):
    write_text_file(directory / "old.csv", "image,label\n007,0\n")
    write_text_file(directory / "new.csv", TABLE)
    with pytest.raises(InputError, match="several label tables"):
        read_examples(directory)
    assert read_examples(directory / "new.csv")["melanoma"].tolist() == [True, False]


def test_unlisted_image_with_the_stem_of_a_listed_one_is_counted(tmp_path):
    write_images(tmp_path, "left/1.jpg", "right/1.jpg")
    write_text_file(tmp_path / "labels.csv", "image,label\nleft/1.jpg,mel\n")
    assert "right/1.jpg" in get_warnings(tmp_path)
