"""Near-duplicates: their detection, and its effect on splits and overlap."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from mdjax.config import Config
from mdjax.data.checks import check_data, check_examples
from mdjax.data.datasets import read_datasets
from mdjax.data.examples import read_examples
from mdjax.data.hamming_search import find_close_codes
from mdjax.data.near_duplicates import find_near_duplicates
from mdjax.data.overlap import compute_dataset_fingerprints, match_fingerprints, match_lesions
from mdjax.data.splits import assign_splits, write_splits
from mdjax.data.synthetic import SIGNS, create_synthetic_lesion
from mdjax.runs.run_datasets import read_run_datasets
from mdjax.runs.source_models import SourceModels
from tests.support.datasets import REAL_DATA, create_skin_image, save_image, write_text_file

BICUBIC = Image.Resampling.BICUBIC
EDITS = {
    "re-encoded": lambda image: image,
    "resized": lambda image: image.resize((96, 96)),
    "recolored": lambda image: ImageEnhance.Color(image.point(lambda level: level**1.1 / 2)).enhance(0.5),
    "mirrored": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
    "rotated by 90 degrees": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "cropped": lambda image: image.crop((14, 0, 198, 138)),
    "cropped by 5%": lambda image: image.crop((10, 8, 190, 142)),
    "cropped to a square": lambda image: image.crop((25, 0, 175, 150)),
    "rotated": lambda image: image.rotate(127, BICUBIC),
    "rotated with reflection": lambda image: (
        Image.fromarray(np.pad(image, ((99, 99), (99, 99), (0, 0)), "reflect"))
        .rotate(-40, BICUBIC)
        .crop((99, 99, 299, 249))
    ),
    "stretched and rotated": lambda image: image.resize((224, 224)).rotate(12, BICUBIC),
    "rotated and stretched": lambda image: image.rotate(25, BICUBIC).resize((224, 224)),
    "mirrored and rotated": lambda image: image.transpose(Image.Transpose.FLIP_TOP_BOTTOM).rotate(70, BICUBIC),
}
# The hashes that version 0.1 stored for `skin(0)` to `skin(4)`.
FORMAT_1_HASHES = [
    "~13fb9e79781d718bf34da025e4272186e3c76647a18772ed704dd818de3d67fd",
    "~3fd21e71f81f180d724de766a6c76246640665a6f3e7f18c314c781a3e3c3fef",
    "~2febbe7c781eb0ceb3ece427648663c6e227e647a526b32cf08fb81b4c3b37ef",
    "~bfce8e70c81d7b0e30ce24c4a5a762276666e6c6a427b52df24ef81c5c3c0ff1",
    "~dff28e7c981bb98e70cd22c5a6866466e707a4a66666b24dd30d781f6c7a77fc",
]


def create_checked_examples(directory, images):
    for name, image in images.items():
        save_image(directory / "benign" / f"{name}.jpg", image)
    return check_data(directory)[0]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return create_checked_examples(
        tmp_path_factory.mktemp("originals"), {f"{seed:02}": create_skin_image(seed) for seed in range(40)}
    )


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """Edited copies of the first originals, and one unrelated image."""
    images = {f"edit{seed:02}": edit(create_skin_image(seed)) for seed, edit in enumerate(EDITS.values())}
    return create_checked_examples(tmp_path_factory.mktemp("copies"), images | {"new": create_skin_image(99)})


def test_find_near_duplicates_matches_only_copies_to_originals(originals, copies):
    expected = [[index, index] for index in range(len(EDITS))]
    assert find_near_duplicates(list(copies["sketch"]), list(originals["sketch"])).tolist() == expected
    assert find_near_duplicates(list(originals["sketch"]), list(copies["sketch"])).tolist() == expected
    assert set(originals["copy_of"]) == {""}


def test_shared_vignette_and_blank_images_do_not_match(tmp_path):
    is_in_field = np.hypot(*np.ogrid[-75:75, -100:100])[..., None] < 65
    vignetted = {
        f"vignette{seed}": np.asarray(create_skin_image(seed, radius=0.05)) * is_in_field for seed in range(30)
    }
    blank = {f"blank{level}": np.full((64, 64, 3), level, np.uint8) for level in (0, 90, 200)}
    assert set(create_checked_examples(tmp_path, vignetted | blank)["copy_of"]) == {""}


@pytest.mark.parametrize("shape", [(48, 64), (144, 192)])
def test_synthetic_lesions_of_similar_shape_do_not_match(tmp_path, shape):
    images = {seed: create_synthetic_lesion(seed, SIGNS[1 : seed % 4], shape=shape).image for seed in range(80)}
    assert set(create_checked_examples(tmp_path, images)["copy_of"]) == {""}


def test_shared_caption_and_lens_dust_do_not_match(tmp_path):
    images = {seed: create_skin_image(seed) for seed in range(30)}
    for image in images.values():
        draw = ImageDraw.Draw(image)
        draw.text((15, 112), "Clinic 42, x20", fill="black", font_size=20)
        for center in np.random.default_rng(0).uniform(30, 120, (8, 2)):
            draw.circle(tuple(center), 3, fill="black")
    assert set(create_checked_examples(tmp_path, images)["copy_of"]) == {""}


def test_match_lesions_and_match_fingerprints_find_copies(originals, copies):
    expected = [True] * len(EDITS) + [False]
    assert match_lesions(copies, originals).tolist() == expected
    assert match_fingerprints(copies, compute_dataset_fingerprints(originals)).tolist() == expected
    assert not match_fingerprints(originals[20:], compute_dataset_fingerprints(originals[:20])).any()


def test_format_1_hashes_match_originals_and_uncropped_copies(originals, copies):
    assert np.flatnonzero(match_fingerprints(originals, FORMAT_1_HASHES)).tolist() == [0, 1, 2, 3, 4]
    assert np.flatnonzero(match_fingerprints(copies, FORMAT_1_HASHES)).tolist() == [0, 1, 2, 3, 4]


def test_clusters_of_identical_descriptors_form_one_group(originals, copies):
    index = list(EDITS).index("rotated")
    descriptors = [originals["sketch"][index], copies["sketch"][index]] * 30
    graph = coo_array(([1] * len(pairs := find_near_duplicates(descriptors)), pairs.T), shape=(60, 60))
    assert connected_components(graph, directed=False)[0] == 1


@pytest.mark.parametrize("shape", [(31, 200), (32, 32), (40, 4000), (4000, 40)])
def test_images_of_extreme_shapes_match_nothing(tmp_path, shape):
    images = {seed: create_skin_image(seed).resize(shape[::-1]) for seed in range(2)}
    assert set(create_checked_examples(tmp_path, images)["copy_of"]) == {""}


def test_random_split_groups_copies_and_split_file_drops_earlier_copy(tmp_path):
    images = {f"{seed}": create_skin_image(seed) for seed in range(10)}
    examples = create_checked_examples(
        tmp_path, images | {f"{seed}b": EDITS["resized"](create_skin_image(seed)) for seed in range(3)}
    )
    examples.loc[examples["image"].isin(["0", "9"]), "lesion"] = "L"
    options = {"seed": 0, "fractions": {"validation": 0.3, "test": 0.3}}
    assert assign_splits(examples, **options)["group"].tolist() == [*"001122345678", "0"]

    splits = dict.fromkeys(examples["image"], "train") | {"0b": "test", "1": "test", "1b": "validation", "3": "val"}
    split_file = write_text_file(tmp_path / "split.txt", "\n".join(["image,split", *map(",".join, splits.items())]))
    assigned = assign_splits(examples, split_file=split_file, **options)
    assert set(examples["image"]) - set(assigned["image"]) == {"0", "9", "1b"}
    write_splits(assigned, tmp_path / "saved.csv")
    assert assign_splits(examples, split_file=tmp_path / "saved.csv", **options).equals(assigned)
    assert len(assign_splits(examples, split_file=split_file, by="image", **options)) == len(examples)


def test_read_run_datasets_drops_and_counts_copies_of_held_out_images(tmp_path):
    splits = ["test", "test", "calibration", "calibration", "val", "val", "train", "train"]
    for seed, split in enumerate(splits):
        save_image(
            tmp_path / f"main/{split}/{'melanoma' if seed % 2 else 'benign'}/{seed}.jpg", create_skin_image(seed)
        )
    save_image(tmp_path / "main/train/benign/again.jpg", EDITS["resized"](create_skin_image(0)))
    for seed in (1, 2, 6, 20, 21, 22):
        image = np.asarray(EDITS["cropped"](create_skin_image(seed)))
        save_image(tmp_path / f"segmented/x{seed}.jpg", image)
        save_image(tmp_path / f"segmented/x{seed}_mask.png", image[..., 2] < 110)
    config = Config.model_validate({"segmenter": {}, "classifiers": [{"view": "whole"}], "committee": {}})
    datasets = read_run_datasets(
        SourceModels(config), read_datasets([tmp_path / "main"], None, config), (), tmp_path / "segmented"
    )
    assert datasets.main["image"].tolist() == list("01234567")
    assert datasets.segmentation["image"].tolist() == ["x20", "x21", "x22", "x6"]
    assert datasets.notes[0].endswith("held-out part: 1.") and datasets.notes[1].startswith("2 images of segmented")


@pytest.mark.parametrize(("word_count", "flip_count"), [(1, 3), (4, 32)])
def test_find_close_codes_agrees_with_exhaustive_search(word_count, flip_count):
    rng = np.random.default_rng(0)
    bits, query_bits = (rng.integers(0, 2, (count, 64 * word_count), np.uint8) for count in (2000, 300))
    flips = rng.permuted(np.tile(np.arange(64 * word_count) < flip_count, (200, 1)), axis=1)
    query_bits[:200] = bits[rng.integers(0, 2000, 200)] ^ flips
    distances = cdist(query_bits, bits, "cityblock")
    expected = np.stack([*np.nonzero(distances <= flip_count), distances[distances <= flip_count]])
    assert expected.shape == (3, 200)
    queries, codes = (np.packbits(array, axis=1).view("<u8") for array in (query_bits, bits))
    np.testing.assert_array_equal(find_close_codes(queries, codes, flip_count), expected)


@pytest.mark.real_data
def test_ham10000_duplicates_under_different_lesion_ids_are_found():
    examples = read_examples(REAL_DATA / "ham10000").assign(mask_path="")
    duplicates = ["ISIC_0025387", "ISIC_0027027", "ISIC_0029036", "ISIC_0029880"]
    others = examples.drop_duplicates("lesion")[:200]
    checked = check_examples(examples[examples["image"].isin([*duplicates, *others["image"]])])[0]
    assert checked.loc[checked["copy_of"] != "", "copy_of"].tolist() == [
        duplicates[0],
        duplicates[1],
        duplicates[1],
        duplicates[0],
    ]
