import numpy as np
import pytest

from mdjax.explain.zones import compute_zone_fractions

RADII = np.hypot(*np.ogrid[-150:151, -200:201])


def test_uniform_map_gives_areas_of_disk_and_ring():
    inside, border = np.pi * np.array([85**2, 115**2 - 85**2]) / RADII.size
    fractions = compute_zone_fractions(np.ones(RADII.shape), RADII < 100)
    assert fractions == pytest.approx((inside, border, 1 - inside - border), abs=0.005)


def test_negative_and_missing_values_count_for_nothing():
    values = np.select([RADII < 50, RADII < 130], [1, np.nan], -5)
    assert compute_zone_fractions(values, RADII < 100) == (1, 0, 0)
    assert np.isnan(compute_zone_fractions(-np.ones(RADII.shape), RADII < 100)).all()


@pytest.mark.parametrize(("is_lesion", "expected"), [(True, (1, 0, 0)), (False, (0, 0, 1))])
def test_uniform_mask_has_no_border(is_lesion, expected):
    assert compute_zone_fractions(np.ones((5, 7)), np.full((5, 7), is_lesion)) == expected
