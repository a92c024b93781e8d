import json

import numpy as np
import pytest
from PIL import Image
from skimage.transform import SimilarityTransform, warp

import mdjax
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.evaluation.alignment import MIN_MATCH_SCORE, align_images
from mdjax.evaluation.change import is_lesion_truncated

LESION = create_synthetic_lesion(4, ["dots"])


def transform_lesion(lesion, degrees, zoom, shift=(0, 0)):
    """Returns the transformed image and mask, and the transform of (column, row) coordinates."""
    center = SimilarityTransform(translation=np.array(lesion.mask.shape[::-1]) / 2)
    transform = (
        center.inverse + SimilarityTransform(scale=zoom, rotation=np.deg2rad(degrees), translation=shift) + center
    )
    image = warp(lesion.image, transform.inverse, mode="reflect", preserve_range=True).astype(np.uint8)
    return image, warp(lesion.mask, transform.inverse), transform


@pytest.mark.parametrize("seed", range(3))
def test_alignment_recovers_transform_despite_mask_and_lighting_errors(seed):
    rng = np.random.default_rng(seed)
    image, mask, transform = transform_lesion(
        LESION, rng.uniform(-180, 180), rng.uniform(0.75, 1.2), rng.uniform(-15, 15, 2)
    )
    alignment = align_images(
        LESION.image, LESION.mask, (image * [0.7, 0.8, 0.9]).astype(np.uint8), np.roll(mask, 9, axis=0)
    )
    points = np.argwhere(LESION.mask)[::500, ::-1]
    assert np.abs(alignment.factor * (points @ [1, 1j]) + alignment.shift - transform(points) @ [1, 1j]).max() < 2
    assert alignment.match > 2 * MIN_MATCH_SCORE


def test_alignment_of_different_lesions_scores_low():
    other = create_synthetic_lesion(8, ["dots"])
    assert align_images(LESION.image, LESION.mask, other.image, other.mask).match < MIN_MATCH_SCORE


@pytest.fixture
def compare(demo_model, tmp_path):
    def run(later_image, **options):
        for name, image in {"before": LESION.image, "after": later_image}.items():
            Image.fromarray(image).save(tmp_path / f"{name}.png")
        return mdjax.compare(tmp_path / "before.png", tmp_path / "after.png", demo_model, tmp_path / "out", **options)

    return run


def test_compare_ignores_zoom_and_dimmer_light(compare, tmp_path):
    zoomed_image = (transform_lesion(LESION, 40, 1.2)[0] * 0.85).astype(np.uint8)
    change = compare(zoomed_image)
    assert change["aligned"] and change["turn_degrees"] == pytest.approx(40, abs=1)
    assert change["outline_overlap"] > 0.9 and change["color_difference"] < 2 and change["areas_mm2"] is None
    assert "Size: not measured, as the scale is unknown" in (tmp_path / "out" / "report.html").read_text()
    assert json.loads((tmp_path / "out" / "change.json").read_text()) == change

    before, after = compare(zoomed_image, widths=(12, 10))["areas_mm2"]
    assert (before, after) == pytest.approx([LESION.mask.sum() * (12 / 384) ** 2] * 2, rel=0.08)


def test_compare_measures_growth_and_darkening(compare):
    before, after = compare(transform_lesion(LESION, 0, 1.2)[0], widths=(12, 12))["areas_mm2"]
    assert after / before == pytest.approx(1.44, rel=0.08)
    assert compare(create_synthetic_lesion(4, ["dots", "asymmetry"]).image)["darkening"] > 3


def test_lesion_at_vignette_boundary_is_truncated():
    distance = np.hypot(*(np.indices((300, 400)) - [[[150]], [[200]]]))
    assert [is_lesion_truncated(distance < radius, distance > 145) for radius in (100, 138)] == [False, True]


def test_compare_reports_poor_alignment_and_omits_shape(compare):
    change = compare(create_synthetic_lesion(8).image)
    assert change["outline_overlap"] is None and "The alignment is poor" in change["findings"][0]
