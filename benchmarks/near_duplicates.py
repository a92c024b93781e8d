"""The recall of each kind of copy, the false matches, and the cost of near-duplicate detection.

Copies of sampled images are searched for among all images by content alone. A match between images that no id links is
either false or a lesion that was filed twice, so `--json` lists each for inspection.

    python -m benchmarks.near_duplicates --data HAM10000 --data clinics
"""

import json
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance

from benchmarks.arguments import create_argument_parser
from mdjax.data import near_duplicates
from mdjax.data.examples import read_examples
from mdjax.data.groups import find_copies, find_groups, get_digests
from mdjax.data.images import read_image, read_thumbnail
from mdjax.data.overlap import compute_dataset_fingerprints

BILINEAR = Image.Resampling.BILINEAR


def crop_margins(image: Image.Image, fractions: np.ndarray) -> Image.Image:
    """Removes `fractions` of the width or height from the left, top, right and bottom."""
    return image.crop(tuple(np.abs([0, 0, 1, 1] - fractions) * np.tile(image.size, 2)))


def crop_square(image: Image.Image) -> Image.Image:
    return crop_margins(image, np.tile((1 - min(image.size) / np.array(image.size)) / 2, 2))


def rotate_with_reflection(image: Image.Image, degrees: float) -> Image.Image:
    padding = [(image.height // 2,) * 2, (image.width // 2,) * 2, (0, 0)]
    padded = Image.fromarray(np.pad(np.asarray(image), padding, "reflect"))
    return crop_margins(padded.rotate(degrees, BILINEAR), np.full(4, 0.25))


TRANSFORMS: dict[str, Callable[[Image.Image, np.random.Generator], Image.Image]] = {
    "Re-encoded": lambda image, rng: image,
    "Resized to 224x224": lambda image, rng: image.resize((224, 224)),
    "Other gamma and saturation": lambda image, rng: ImageEnhance.Color(
        image.point(lambda level: 255 * (level / 255) ** 1.4)
    ).enhance(0.6),
    "Flipped or rotated by quarters": lambda image, rng: image.transpose(Image.Transpose(rng.integers(7))),
    "Cropped by 5% of each side": lambda image, rng: crop_margins(image, np.full(4, 0.05)),
    "Cropped by 0-15% of each side": lambda image, rng: crop_margins(image, rng.uniform(0, 0.15, 4)),
    "Cropped to a square": lambda image, rng: crop_square(image),
    "Rotated, black corners": lambda image, rng: image.rotate(rng.uniform(0, 360), BILINEAR),
    "Rotated, reflected corners": lambda image, rng: rotate_with_reflection(image, rng.uniform(0, 360)),
    "Rotated, enlarged canvas": lambda image, rng: image.rotate(rng.uniform(0, 360), BILINEAR, expand=True),
    "Resized to 224x224, then rotated": lambda image, rng: image.resize((224, 224)).rotate(
        rng.uniform(0, 360), BILINEAR
    ),
    "Rotated, flipped, cropped to a square and resized": lambda image, rng: (
        crop_square(image.rotate(rng.uniform(0, 360), BILINEAR))
        .transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        .resize((224, 224))
    ),
}


def compute_file_descriptor(path: str | Path) -> bytes:
    return near_duplicates.compute_descriptor(*read_thumbnail(path, near_duplicates.THUMBNAIL_SIZE))


def measure_recall(examples: pd.DataFrame, copy_count: int) -> pd.DataFrame:
    """Returns, for each of `TRANSFORMS`, the fraction of copies at JPEG quality 50 that match their original."""
    rng = np.random.default_rng(1)
    sample_indices = rng.permutation(len(examples))[:copy_count]
    copies = []
    with TemporaryDirectory() as directory:
        for source in examples["path"].iloc[sample_indices]:
            image = Image.fromarray(read_image(source))
            for transform in TRANSFORMS.values():
                transform(image, rng).save(path := Path(directory, "copy.jpg"), quality=50)
                copies.append(compute_file_descriptor(path))
    originals = list(examples["sketch"])
    searches = {
        "between data sets": near_duplicates.find_near_duplicates,
        "by fingerprints": near_duplicates.match_signatures,
    }
    recalls = {}
    for name, search in searches.items():
        copy_indices, original_indices = search(copies, originals).T
        matched_indices = np.unique(copy_indices[sample_indices[copy_indices // len(TRANSFORMS)] == original_indices])
        recalls[name] = np.bincount(matched_indices % len(TRANSFORMS), minlength=len(TRANSFORMS)) / len(sample_indices)
    return pd.DataFrame(recalls, list(TRANSFORMS))


def summarize_matches(examples: pd.DataFrame) -> dict[str, Any]:
    """Counts the matches among `examples`, and how many lesions they chain together."""
    pairs = near_duplicates.find_near_duplicates(list(examples["sketch"]))
    lesions = find_groups(examples.assign(patient="", copy_of=""))
    unlinked_pairs = pairs[np.not_equal(*lesions[pairs].T)]
    lesion_counts = pd.Series(lesions).groupby(find_groups(examples.assign(patient=""))).nunique()
    return {
        "pairs": len(pairs),
        "pairs without a shared lesion id": len(unlinked_pairs),
        "of which one side is melanoma": int(
            np.not_equal(*examples["melanoma"].to_numpy(bool)[unlinked_pairs].T).sum()
        ),
        "most lesions in one group": int(lesion_counts.max()),
        "unlinked": examples["path"].to_numpy()[unlinked_pairs].tolist(),
    }


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, action="append", required=True)
    parser.add_argument("--copies", type=int, default=200, help="copies for each transform")
    options = parser.parse_args()
    examples = pd.concat(map(read_examples, options.data), ignore_index=True)
    examples["digest"] = get_digests(examples)

    start_time = time.process_time()
    examples["sketch"] = [compute_file_descriptor(path) for path in examples["path"]]
    descriptor_end_time = time.process_time()
    examples["copy_of"] = find_copies(examples)
    results = {
        "images": len(examples),
        "CPU seconds to decode and describe": round(descriptor_end_time - start_time, 1),
        "CPU seconds to match": round(time.process_time() - descriptor_end_time, 1),
        "JSON bytes per image": len(json.dumps({"seen": compute_dataset_fingerprints(examples)}, indent=2))
        // len(examples),
    } | summarize_matches(examples)
    recall = measure_recall(examples, options.copies)
    print(pd.Series(results).drop("unlinked").to_string(), recall.to_string(float_format="{:.1%}".format), sep="\n\n")
    if options.json:
        options.json.write_text(json.dumps(results | {"recall": recall.to_dict()}, indent=2))


if __name__ == "__main__":
    main()
