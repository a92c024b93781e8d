import numpy as np
import pytest
from PIL import Image

from mdjax.runs.bare_skin import crop_lesion_free_corner


def create_image(mask):
    return Image.fromarray(mask * np.uint8(255)).convert("RGB")


@pytest.mark.parametrize("seed", range(8))
def test_corner_matches_its_mask_and_is_lesion_free_if_any_corner_is(seed):
    rng = np.random.default_rng(seed)
    rows, columns = np.ogrid[:60, :80]
    mask = np.hypot(rows - rng.uniform(20, 40), columns - rng.uniform(20, 60)) < rng.uniform(5, 60)
    corner, corner_mask = crop_lesion_free_corner(create_image(mask), mask, seed)
    np.testing.assert_array_equal(np.asarray(corner)[..., 0] > 0, corner_mask)
    flipped_masks = [mask[::row_step, ::column_step] for row_step in (1, -1) for column_step in (1, -1)]
    assert corner_mask.any() == all(flipped[:15, :20].any() for flipped in flipped_masks)


def test_corner_is_largest_lesion_free_crop():
    mask = np.zeros((60, 80), bool)
    mask[22:38, 28:52] = True
    assert crop_lesion_free_corner(create_image(mask), mask)[0].size == (27, 20)
