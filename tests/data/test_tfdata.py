import jax
import numpy as np
import pytest

from mdjax.data import tfdata
from mdjax.errors import InputError
from mdjax.system.devices import get_matmul_precision


@pytest.fixture(params=["tensorflow", "threads"], autouse=True)
def backend(request, monkeypatch):
    if request.param == "tensorflow":
        pytest.importorskip("tensorflow")
    else:
        monkeypatch.setattr(tfdata, "find_spec", lambda _: None)


def test_batched_rows_keep_order_and_matmul_precision():
    def create_rows(batch):
        is_highest = get_matmul_precision() == "highest"
        return [{"image": np.full((2, 3), index), "size": len(batch), "is_highest": is_highest} for index in batch]

    with jax.default_matmul_precision("highest"):
        rows = list(tfdata.iterate_batched_rows(create_rows, [9, 3, 5, 0, 7], 3))
    assert [(row["image"][1, 2], row["size"]) for row in rows] == [(9, 3), (3, 3), (5, 3), (0, 2), (7, 2)]
    assert all(row["is_highest"] for row in rows)


@pytest.mark.parametrize("failing_index", [0, 4])
def test_error_keeps_its_type_and_no_later_row_is_yielded(failing_index):
    def create_row(index):
        if index == failing_index:
            raise InputError("unreadable")
        return {"index": np.asarray(index)}

    rows = []
    with pytest.raises(InputError, match=r"^unreadable$"):
        rows.extend(tfdata.iterate_parallel_rows(create_row, range(20)))
    assert [row["index"] for row in rows] == list(range(failing_index))
