import numpy as np
import pytest

from mdjax.runs.vignettes import add_random_vignette


@pytest.mark.parametrize("seed", range(5))
def test_vignette_darkens_the_corners_and_keeps_the_center(seed):
    view = np.full((64, 64, 3), 200, np.uint8)
    vignetted = add_random_vignette(np.random.default_rng(seed), view)
    assert vignetted.shape == view.shape and vignetted[::63, ::63].max() < 100
    np.testing.assert_allclose(vignetted[28:36, 28:36], 200, atol=1)
