import jax
import numpy as np
import pytest
from scipy import ndimage

from mdjax.model.components import count_lesions, label_components, select_largest_lesion
from mdjax.model.flags import compute_flags
from mdjax.model.vignette import detect_vignette, remove_vignette
from tests.support import mask_reference

SKIN_COLOR, LESION_COLOR = (220, 180, 160), (20, 14, 12)


def create_disk(row, column, radius, shape=(256, 256)):
    """Returns a disk in a 4:3 image of height 1, resized to `shape`."""
    rows, columns = np.indices(shape) + 0.5
    return np.hypot(rows / shape[0] - row, (columns / shape[1] - column) * 4 / 3) < radius


def create_image(lesion, vignette=None):
    image = np.where(lesion[..., None], LESION_COLOR, SKIN_COLOR).astype(np.uint8)
    return image if vignette is None else image * ~vignette[..., None]


def get_flag_names(image, mask):
    return [name for name, value in compute_flags(image, mask.astype(np.float32))._asdict().items() if value]


@pytest.mark.parametrize("shape", [(256, 256), (192, 256), (48, 64)])
@pytest.mark.parametrize("field", [(0.5, 0.5, 0.4), (0.5, 0.5, 0.7), (0.45, 0.6, 0.55), (0.5, 0.65, 0.72)])
def test_detect_vignette_finds_circle_at_any_center(shape, field):
    vignette = ~create_disk(*field, shape)
    detected = detect_vignette(create_image(create_disk(0.5, 0.5, 0.2, shape), vignette))
    assert not (detected & ~vignette).any()
    assert detected.sum() > 0.97 * vignette.sum()


def test_detect_vignette_finds_black_frame_of_derm7pt():
    frame = np.pad(np.zeros((232, 240), bool), ((12, 12), (8, 8)), constant_values=True)
    image = create_image(lesion := create_disk(0.5, 0.5, 0.2), frame)
    np.testing.assert_array_equal(detect_vignette(image), frame)
    assert get_flag_names(image, lesion) == ["vignette"]


@pytest.mark.parametrize("radius", [None, 0.5, 0.7])
def test_detect_vignette_excludes_black_lesion_touching_edge_or_vignette(radius):
    rng = np.random.default_rng(0)
    vignette = ~create_disk(0.5, 0.5, radius or 9)
    for _ in range(60):
        lesion = create_disk(*rng.random(2), rng.uniform(0.1, 0.55)) & ~vignette
        # A thin strip along the vignette's boundary is indistinguishable from the vignette.
        interior = create_disk(0.5, 0.5, 0.92 * (radius or 9))
        assert not (detect_vignette(create_image(lesion, vignette)) & lesion & interior).any()


@pytest.mark.parametrize(
    "lesion", [create_disk(0.5, -0.2, 0.7), create_disk(0.5, -9, 12.4), create_disk(0.5, 0.5, 0.75)]
)
def test_detect_vignette_excludes_black_lesion_across_whole_side(lesion):
    assert not detect_vignette(create_image(lesion)).any()


@pytest.mark.parametrize(
    ("mask", "flags"),
    [
        (create_disk(0.5, 0.5, 0.2), []),
        (create_disk(0.5, 0.5, 0.3) | create_disk(0.1, 0.1, 0.02), []),
        (create_disk(0.5, 0.25, 0.2) | create_disk(0.5, 0.8, 0.1), ["several_lesions"]),
        (create_disk(0.5, 0.5, 0), ["empty_mask"]),
        (create_disk(0.5, 0.5, 9), ["full_mask"]),
    ],
)
def test_flags_describe_mask(mask, flags):
    assert get_flag_names(np.full((256, 256, 3), 128, np.uint8), mask) == flags


def test_full_mask_flag_is_set_when_lesion_fills_field_of_view():
    field = create_disk(0.5, 0.5, 0.5)
    assert get_flag_names(create_image(~field, ~field), field) == ["vignette", "full_mask"]


def test_select_largest_lesion_keeps_resolution_of_mask():
    def create_two_lesions(shape):
        return create_disk(0.5, 0.2, 0.1, shape) | create_disk(0.4, 0.75, 0.2, shape)

    largest = create_disk(0.4, 0.75, 0.2, (451, 601))
    selected = select_largest_lesion(create_two_lesions((451, 601)), create_two_lesions((256, 256)))
    assert not (selected & ~largest).any() and selected.sum() > 0.97 * largest.sum()
    assert select_largest_lesion(largest, create_disk(0.4, 0.75, 0.2)) is largest


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(64, 64), (96, 128)])
def test_vignette_matches_reference_in_numpy_and_jax(shape):
    rng = np.random.default_rng(0)
    lesions = [create_disk(*rng.uniform(-0.2, 1.2, 2), rng.uniform(0.1, 0.7), shape) for _ in range(146)]
    vignettes = [~create_disk(*rng.uniform(0.4, 0.6, 2), rng.uniform(0.3, 0.95), shape) for _ in range(146)]
    vignettes += [np.indices(shape)[0] < row_count for row_count in (0, 1, 9, 999)]  # Degenerate ellipse fits.
    images = np.stack(list(map(create_image, lesions + [create_disk(0, 0, 0, shape)] * 4, vignettes)))
    expected = np.stack(list(map(mask_reference.detect_vignette, images)))
    assert 0.3 < expected.any(axis=(1, 2)).mean() < 0.9
    np.testing.assert_array_equal(list(map(detect_vignette, images)), expected)
    np.testing.assert_array_equal(jax.jit(jax.vmap(detect_vignette))(images), expected)


@pytest.mark.slow
@pytest.mark.parametrize("transform", [lambda function, **_: function, jax.jit])
def test_remove_vignette_zeroes_vignette_and_margin(transform):
    vignette = ~create_disk(0.5, 0.5, 0.6, (48, 64))
    image, probabilities = create_image(create_disk(0.5, 0.5, 0.2, (48, 64)), vignette), np.full((48, 64), 0.75)
    actual = transform(remove_vignette, static_argnums=2)(image, probabilities, 2)
    np.testing.assert_array_equal(actual, np.where(ndimage.maximum_filter(vignette, 5), 0, probabilities))


def test_label_components_matches_scipy():
    masks = [np.random.default_rng(0).random((37, 53)) < density for density in (0, 0.1, 0.4, 0.45, 0.6, 1)]
    serpentine = np.indices((37, 53))[0] % 2 == 0
    serpentine[1::4, -1] = serpentine[3::4, 0] = True
    masks = np.stack([*masks, serpentine, serpentine[::-1, ::-1]])
    for mask, labels in zip(masks, np.asarray(jax.jit(jax.vmap(label_components))(masks)), strict=True):
        consecutive_labels = np.searchsorted(np.union1d(labels, [0]), labels)
        np.testing.assert_array_equal(consecutive_labels, ndimage.label(mask, np.ones((3, 3)))[0])


@pytest.mark.slow
def test_largest_lesion_matches_reference_in_numpy_and_jax():
    rng, counts = np.random.default_rng(0), set()
    for disk_count in [0, 1, *[2, 3, 4] * 6]:
        disks = [(*rng.random(2), rng.uniform(0.01, 0.2)) for _ in range(disk_count)] + [(0, 0, 0)]
        mask, coverage = (
            np.any([create_disk(*disk, shape) for disk in disks], axis=0) for shape in [(301, 457), (256, 256)]
        )
        expected = mask_reference.select_largest_lesion(mask, coverage)
        np.testing.assert_array_equal(select_largest_lesion(mask, coverage), expected)
        np.testing.assert_array_equal(jax.jit(select_largest_lesion)(mask, coverage), expected)
        counts.add(count := len(mask_reference.label_lesions(coverage)[1]))
        assert count_lesions(coverage) == jax.jit(count_lesions)(coverage) == count
    assert counts >= {0, 1, 2, 3}
