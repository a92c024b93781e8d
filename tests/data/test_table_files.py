"""Limits of the table reader, tables that are not read, and properties over generated files."""

import csv
import io
import tracemalloc

import openpyxl
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mdjax.data import table_files
from mdjax.data.examples import read_examples, read_examples_and_problems
from mdjax.data.tables import read_table
from mdjax.errors import InputError
from tests.support.datasets import get_rows, get_warnings, write_images, write_text_file

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=100,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


@pytest.fixture
def directory(tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg")
    write_text_file(tmp_path / "labels.csv", "image,label\na,1\nb,0\n")
    return tmp_path


def measure_peak_bytes(function):
    function()  # Imports are not counted.
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("costs.csv", "Posten;Größe\nÖl;3\n".encode("cp1252")),
        ("costs.csv", "item,cost\n".encode("utf-16")),
        ("costs.csv", b'item,cost\n"open,3\n'),
        ("courses.csv", b"id,class\n7,biology\n"),
        ("broken.xlsx", b"PK"),
        ("old.xls", b""),
    ],
)
def test_unrelated_table_is_skipped_with_a_warning(directory, name, content):
    (directory / name).write_bytes(content)
    assert read_examples(directory)["melanoma"].tolist() == [True, False]
    assert name in get_warnings(directory)


def test_other_encoding_is_refused_only_in_cells_that_are_read(directory):
    (directory / "labels.csv").write_text("image,label,notes\na,1,größer\nb,0,\n", encoding="cp1252")
    assert read_examples(directory)["melanoma"].tolist() == [True, False]
    (directory / "ids.csv").write_text("image,patient\na,Müller\n", encoding="cp1252")
    with pytest.raises(InputError, match=r"ids\.csv: is not UTF-8"):
        read_examples(directory)


def test_large_unrelated_table_is_not_loaded(directory):
    write_text_file(directory / "log.csv", "time,value\n" + f"{'1' * 99},{'2' * 99}\n" * 100_000)
    assert measure_peak_bytes(lambda: read_examples(directory)) < 10_000_000  # Half of the file.


def test_formatted_cell_in_last_row_is_not_loaded(tmp_path):
    write_images(tmp_path, "a.jpg")
    sheet = (workbook := openpyxl.Workbook()).active
    sheet.append(["image", "label"])
    sheet.append(["a", 1])
    sheet["H100000"].number_format = "0.00"
    workbook.save(tmp_path / "labels.xlsx")
    assert measure_peak_bytes(lambda: read_examples(tmp_path)) < 5_000_000


@pytest.mark.parametrize(
    ("limit", "expected"), [("MAX_ROW_COUNT", "more than 2 rows"), ("MAX_CSV_BYTES", "the limit is")]
)
def test_label_table_past_a_limit_is_refused(directory, monkeypatch, limit, expected):
    monkeypatch.setattr(table_files, limit, 2)
    with pytest.raises(InputError, match=expected):
        read_examples(directory)


@pytest.mark.slow
@seeded
@given(
    cells=st.lists(
        st.text('ab,;|\t"é =', min_size=1, max_size=6).map(lambda text: f"x{text}x"), min_size=1, max_size=5
    ),
    separator=st.sampled_from(",;\t|"),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    prefix=st.sampled_from(["", "\ufeff", "Study 4\n\n"]),
)
def test_reader_returns_what_csv_writer_wrote(tmp_path, cells, separator, newline, quoting, prefix):
    writer = csv.writer(buffer := io.StringIO(), delimiter=separator, lineterminator=newline, quoting=quoting)
    writer.writerows([["Image", "Lesion ID"], *zip(cells, cells[::-1], strict=True)])
    rows = read_table(write_text_file(tmp_path / "t.csv", prefix + buffer.getvalue())).rows.values()
    assert [(row["image"], row["lesionid"]) for row in rows] == list(zip(cells, cells[::-1], strict=True))


COLUMN_NAMES = [
    "image",
    "id",
    "label",
    "dx",
    "MEL",
    "NV",
    "UNK",
    "lesion",
    "patient",
    "age",
    "split",
    "mask",
    "veil",
    "derm",
    "isic_id",
    "diagnosis_1",
    "image_type",
]
CELLS = ["a", "b.jpg", "../a", "C:\\a", "/", "0", "1", "-1", "mel", "malignant", "train", '"', "", "\0", "é" * 300]
TABLES = st.tuples(
    st.lists(st.sampled_from(COLUMN_NAMES), max_size=5, unique=True),
    st.lists(st.lists(st.sampled_from(CELLS), max_size=4), max_size=3),
).map(lambda table: "\n".join(map(",".join, [table[0], *table[1]])).encode())


@pytest.mark.slow
@seeded
@given(label_table=TABLES | st.binary(max_size=30), other_table=TABLES)
def test_any_tables_give_examples_or_errors(directory, label_table, other_table):
    (directory / "labels.csv").write_bytes(label_table)
    (directory / "patients.csv").write_bytes(other_table)
    for path in (directory, directory / "labels.csv"):
        examples, problems = read_examples_and_problems(path)
        assert all("\n" not in problem.message and problem.message.encode() for problem in problems)
        assert len(examples) or any(problem.severity == "error" for problem in problems)


@pytest.mark.slow
@seeded
@given(position=st.floats(0, 1, exclude_max=True), replacement=st.binary(max_size=4))
def test_corrupt_workbook_gives_its_rows_or_input_error(tmp_path, position, replacement):
    sheet = (workbook := openpyxl.Workbook()).active
    sheet.append(["image", "label"])
    sheet.append(["a", "mel"])
    workbook.save(buffer := io.BytesIO())
    content = bytearray(buffer.getvalue())
    start = int(position * len(content))
    content[start : start + 4] = replacement
    write_images(tmp_path, "a.jpg")
    (tmp_path / "labels.xlsx").write_bytes(content)
    try:
        examples = read_examples(tmp_path)
    except InputError as error:
        assert "labels.xlsx" in str(error)
    else:
        assert get_rows(examples, "image", "diagnosis") == [["a", "MEL"]]
