"""How a model's predictions change when validation images are perturbed to simulate another camera.

python -m benchmarks.cameras --data HAM10000 --splits splits.csv

It takes one image of each melanoma, and of as many other lesions. Pillow applies each perturbation to the whole image.
"""

import json
from collections.abc import Callable
from io import BytesIO
from itertools import count, repeat
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageFilter

import mdjax
from benchmarks.arguments import create_argument_parser
from benchmarks.validation import predict_images, read_lesions
from mdjax.data.images import open_rgb_image
from mdjax.evaluation.metrics import compute_ranking_metrics

Perturbation = Callable[[Image.Image, float], Image.Image]
"""Takes an image and a strength from 0, which changes little or nothing, to 1."""


def compress_jpeg(image: Image.Image, strength: float) -> Image.Image:
    image.save(file := BytesIO(), "JPEG", quality=round(95 - 50 * strength))
    return Image.open(file).convert("RGB")


def zoom_out(image: Image.Image, strength: float) -> Image.Image:
    """Shrinks `image` within its frame. The margin fades to the median color of the image's edge."""
    resized = np.asarray(image.resize([round(size * (1 - strength / 3)) for size in image.size]), np.float32)
    edge_color = np.median(np.concatenate([resized[0], resized[-1], resized[:, 0], resized[:, -1]]), axis=0)
    margins = [
        ((full_size - size) // 2,) * 2 for full_size, size in zip(image.size[::-1], resized.shape[:2], strict=True)
    ]
    return Image.fromarray(
        (np.pad(resized - edge_color, [*margins, (0, 0)], "linear_ramp") + edge_color).round().astype(np.uint8)
    )


def add_noise(image: Image.Image, strength: float) -> Image.Image:
    noise = np.random.default_rng(0).normal(0, 4 * strength, (image.height, image.width, 1))
    return Image.fromarray(np.clip(np.asarray(image) + noise, 0, 255).round().astype(np.uint8))


def add_vignette(image: Image.Image, strength: float) -> Image.Image:
    """Blackens all but a disk, whose diameter shrinks from the image's diagonal to its shorter side."""
    rows, columns = np.ogrid[: image.height, : image.width]
    radius = np.interp(strength, (0, 1), (np.hypot(*image.size), min(image.size))) / 2
    gain = np.clip((radius - np.hypot(rows - image.height / 2, columns - image.width / 2)) / 8, 0, 1)
    return Image.fromarray((np.asarray(image) * gain[..., None]).astype(np.uint8))


PERTURBATIONS: dict[str, Perturbation] = {
    "A third smaller in the frame": zoom_out,
    "Inside a vignette": add_vignette,
    "30% less contrast": lambda image, strength: ImageEnhance.Contrast(image).enhance(1 - 0.3 * strength),
    "35% less saturation": lambda image, strength: ImageEnhance.Color(image).enhance(1 - 0.35 * strength),
    "Blurred by 1 px": lambda image, strength: image.filter(ImageFilter.GaussianBlur(strength)),
    "Sharpened": lambda image, strength: image.filter(ImageFilter.UnsharpMask(2, round(100 * strength), 0)),
    "Noise of 4 grey levels": add_noise,
    "JPEG quality 45": compress_jpeg,
}


def apply_random_perturbations(image: Image.Image, seed: int) -> Image.Image:
    """Applies about half of `PERTURBATIONS`, each at a random strength."""
    strengths = np.random.default_rng(seed).uniform(-1, 1, len(PERTURBATIONS)).tolist()
    for perturbation, strength in zip(PERTURBATIONS.values(), strengths, strict=True):
        image = perturbation(image, strength) if strength > 0 else image
    return image


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--splits", type=Path, required=True, help="Columns: image, split.")
    parser.add_argument("--model", help="By default, the starter model.")
    parser.add_argument("--only", nargs="+", choices=[*PERTURBATIONS, "A random mix"], metavar="CHANGE")
    options = parser.parse_args()
    mdjax.configure_runtime()
    lesions = read_lesions(options.data, options.splits)
    lesions = lesions.groupby("melanoma").head(lesions["melanoma"].sum())
    images, melanoma = list(map(open_rgb_image, lesions["path"])), lesions["melanoma"].to_numpy(bool)
    model, results = mdjax.load(options.model).for_photos(len(images) * len(PERTURBATIONS)), {}
    perturbed_sets = {name: map(perturbation, images, repeat(1)) for name, perturbation in PERTURBATIONS.items()}
    perturbed_sets["A random mix"] = map(apply_random_perturbations, images, count())
    for name in ["None", *(options.only or perturbed_sets)]:
        perturbed_images = perturbed_sets.get(name, images)
        predictions = predict_images(model, perturbed_images)
        scores = np.array([prediction.scores.score for prediction in predictions])
        decisions = np.array([prediction.decision for prediction in predictions])
        results[name] = {
            "auc": compute_ranking_metrics(melanoma, scores)["auc"],
            "melanomas' mean log odds": float(scores[melanoma].mean()),
            "melanomas missed": int((decisions[melanoma] == "melanoma_unlikely").sum()),
            "others cleared": int((decisions[~melanoma] == "melanoma_unlikely").sum()),
            "declined": int((decisions == "cannot_assess").sum()),
        }
        print(name, json.dumps(results[name]), flush=True)
    print(f"{melanoma.sum()} melanomas and {(~melanoma).sum()} others\n{pd.DataFrame(results).T.to_string()}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
