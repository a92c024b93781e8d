"""A model's decisions on out-of-distribution images, and the effect of image size on its predictions.

python -m benchmarks.screen --data HAM10000 --splits splits.csv --large isic2016
"""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import skimage
from PIL import Image, ImageFilter

import mdjax
from benchmarks.arguments import create_argument_parser
from benchmarks.validation import predict_images, read_lesions
from mdjax.data.examples import read_examples
from mdjax.data.images import open_rgb_image
from mdjax.runs.bare_skin import crop_lesion_free_corner

SIZE = (600, 450)
SAMPLE_FILES = """
    astronaut.png brick.png camera.png cell.png chelsea.png chessboard_RGB.png clock_motion.png coffee.png coins.png
    color.png grass.png gravel.png horse.png hubble_deep_field.jpg ihc.png logo.png moon.png motorcycle_left.png
    page.png phantom.png retina.jpg rocket.jpg text.png
"""
DEGRADED_COUNT, BARE_SKIN_COUNT, LARGE_IMAGE_COUNT = 12, 100, 12


def create_ood_images(validation: pd.DataFrame) -> dict[str, list[Image.Image]]:
    sample_directory = Path(skimage.__file__).parent / "data"
    images = [open_rgb_image(path) for path in validation["path"][:DEGRADED_COUNT]]
    corners = (
        crop_lesion_free_corner(open_rgb_image(row.path), mdjax.read_mask(row.mask_path), corner_index)
        for corner_index, row in enumerate(validation[: 2 * BARE_SKIN_COUNT].itertuples())
    )
    return {
        "sample pictures": [open_rgb_image(sample_directory / name).resize(SIZE) for name in SAMPLE_FILES.split()],
        "a third as bright": [image.point(lambda value: value // 3) for image in images],
        "blurred by 8 px": [image.filter(ImageFilter.GaussianBlur(8)) for image in images],
        "blurred by 4 px": [image.filter(ImageFilter.GaussianBlur(4)) for image in images],
        "bare skin": [corner.resize(SIZE) for corner, mask in corners if not mask.any()][:BARE_SKIN_COUNT],
    }


def measure_size_effect(model: mdjax.Model, data: Path) -> dict[str, float]:
    """Compares the predictions for images over 2,000 px wide with those for copies at 600 px."""
    large_images = [image for path in read_examples(data)["path"] if (image := open_rgb_image(path)).width > 2000][
        :LARGE_IMAGE_COUNT
    ]
    small_images = [image.resize((600, 600 * image.height // image.width)) for image in large_images]
    pairs = list(zip(predict_images(model, large_images), predict_images(model, small_images), strict=True))
    differences = [abs(first.melanoma_probability - second.melanoma_probability) for first, second in pairs]
    changed_count = sum(first.decision != second.decision for first, second in pairs)
    return {
        "photos": len(pairs),
        "median": np.median(differences),
        "largest": max(differences),
        "decisions changed": changed_count,
    }


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--splits", type=Path, required=True, help="Columns: image, split.")
    parser.add_argument("--large", type=Path, help="A data set with large images.")
    parser.add_argument("--model", help="By default, the starter model.")
    options = parser.parse_args()
    mdjax.configure_runtime()
    model, validation = mdjax.load(options.model), read_lesions(options.data, options.splits)
    results: dict[str, dict] = {
        name: dict(Counter(prediction.decision for prediction in predict_images(model, images)))
        for name, images in create_ood_images(validation).items()
    }
    if options.large:
        results["size"] = measure_size_effect(model, options.large)
    print(text := json.dumps(results, indent=2))
    if options.json:
        options.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
