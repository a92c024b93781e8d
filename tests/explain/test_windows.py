import jax.numpy as jnp
import numpy as np
import pytest

from mdjax.errors import InputError
from mdjax.explain.windows import get_window_corners, sum_over_windows


def test_window_corners_count_matches_paper():
    assert get_window_corners((224, 224, 3), 15, 1).shape == (44_100, 2)


def test_window_corners_add_edge_aligned_window_when_stride_overshoots():
    expected = [[row, column] for row in (0, 4) for column in (0, 4, 6)]
    assert get_window_corners((9, 11), 5, 4).tolist() == expected


def test_window_corners_keep_only_windows_overlapping_region():
    region = np.random.default_rng(0).random((23, 31)) < 0.02
    all_corners = get_window_corners(region.shape, 5, 3).tolist()
    expected = [[row, column] for row, column in all_corners if region[row : row + 5, column : column + 5].any()]
    assert 0 < len(expected) < len(all_corners)
    assert get_window_corners(region.shape, 5, 3, region).tolist() == expected


def test_sum_over_windows_matches_loop():
    corners = get_window_corners((9, 14), 4, 3)
    values = np.random.default_rng(0).normal(size=(len(corners), 2))
    expected = np.zeros((9, 14, 2))
    for (row, column), value in zip(corners, values, strict=True):
        expected[row : row + 4, column : column + 4] += value
    np.testing.assert_allclose(sum_over_windows(jnp.asarray(values), corners, (9, 14), 4), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("window", "stride", "region", "message"),
    [
        (0, 1, None, "window"),
        (10, 1, None, "window"),
        (4, 0, None, "stride"),
        (4, 5, None, "stride"),
        (4, 1, np.ones((14, 9), bool), "shape"),
        (4, 1, np.zeros((9, 14), bool), "empty"),
    ],
)
def test_window_corners_reject_invalid_arguments(window, stride, region, message):
    with pytest.raises(InputError, match=message):
        get_window_corners((9, 14), window, stride, region)
