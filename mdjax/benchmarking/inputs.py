"""Synthetic inputs: random weights, and synthetic lesions as JPEG files."""

import shutil
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SMALL_SHAPE, LARGE_SHAPE = (450, 600), (2304, 3072)
DISTINCT_IMAGE_COUNT = 10


def create_random_variables(network: Any, shape: tuple[int, ...]) -> Any:
    """Returns random variables for `network`. They are sampled in NumPy, so that nothing is compiled."""
    import jax

    from mdjax.networks.variables import get_variable_shapes

    rng = np.random.default_rng(0)

    def sample_array(path: Any, shape_dtype: Any) -> np.ndarray:
        if shape_dtype.ndim == 1:
            low, high = (0.9, 1.0) if path[-1].key in ("scale", "var") else (0.0, 0.01)
            return rng.uniform(low, high, shape_dtype.shape).astype(np.float32)
        return rng.standard_normal(shape_dtype.shape, np.float32) / np.float32(np.prod(shape_dtype.shape[:-1]) ** 0.5)

    return jax.tree.map_with_path(sample_array, get_variable_shapes(network, shape))


def write_random_model(config_name: str, directory: Path) -> None:
    """Writes a model with random weights for a packaged config, including its veil classifier."""
    from mdjax.config_files import get_packaged_config_path, read_config
    from mdjax.evaluation.ood_detection import fit_ood_detector
    from mdjax.explain.sampler import fit_patch_gaussian
    from mdjax.model.metadata import ModelMetadata
    from mdjax.model.pipeline import Pipeline
    from mdjax.model.quality import Quality
    from mdjax.model.trained_model import Model
    from mdjax.networks.patient import FEATURE_MASKS

    config = read_config(get_packaged_config_path(config_name))
    pipeline, rng = Pipeline(config), np.random.default_rng(0)
    variables = {
        "priors": np.zeros(2, np.float32),
        "details": np.zeros(FEATURE_MASKS.shape[1], np.float32),
        "segmenter": create_random_variables(pipeline.create_segmenter(), (*pipeline.segmenter_config.size, 3)),
        "classifiers": {
            classifier.name: create_random_variables(pipeline.create_classifier(classifier), classifier.shape)
            for classifier in config.classifiers
        },
        "fusion": create_random_variables(
            pipeline.create_committee(), (sum(classifier.hidden[-1] for classifier in config.classifiers),)
        ),
        "platt": np.array([1, 0], np.float32),
    }
    guarantee: dict[str, Any] = {
        "threshold": 0.5,
        "calibration_lesions": 61,
        "promised_sensitivity": 0.9,
        "prevalence": 0.2,
    }
    metadata = ModelMetadata(config=config, classes=config.classes, num_train=1000, notes=(), seen=(), **guarantee)
    percentiles = {classifier.name: np.linspace(-1, 1, 1000, dtype=np.float32) for classifier in config.classifiers}
    gaussian = fit_patch_gaussian(rng.uniform(0, 255, (2, 32, 32, 3)))
    gaussians, rows = dict.fromkeys([*config.view_sizes, "photo"], gaussian), np.arange(300)
    embeddings = rng.random((len(rows), 1920), np.float32)
    ood_detector = fit_ood_detector(dict.fromkeys(Quality._fields, rows), embeddings, rows, rows, empty=rows < 0)
    Model(metadata, variables, percentiles, gaussians, ood_detector).save(directory)


def write_dataset(directory: Path, image_count: int, shape: tuple[int, int] = SMALL_SHAPE) -> None:
    """Writes a data set with masks. Synthesis is slow, so `DISTINCT_IMAGE_COUNT` lesions repeat."""
    from mdjax.data.synthetic import write_synthetic_dataset

    write_synthetic_dataset(directory, min(image_count, DISTINCT_IMAGE_COUNT), shape=SMALL_SHAPE)
    rng = np.random.default_rng(0)
    for path in sorted(directory.glob("*/drawn_*")):
        image = Image.open(path).resize(shape[::-1])
        if path.suffix == ".jpg":  # Sensor noise accounts for most of a real JPEG's decoding time.
            image = Image.fromarray((np.asarray(image) + rng.normal(0, 2, (*shape, 1))).clip(0, 255).astype(np.uint8))
        image.save(path, quality=90)
    header, *rows = (directory / "labels.csv").read_text().splitlines()
    for index in range(DISTINCT_IMAGE_COUNT, image_count):
        source_id, copy_id = f"drawn_{index % DISTINCT_IMAGE_COUNT:04}", f"drawn_{index:04}"
        rows.append(rows[index % DISTINCT_IMAGE_COUNT].replace(source_id, copy_id))
        for pattern in ("images/{}.jpg", "masks/{}_segmentation.png"):
            shutil.copy(directory / pattern.format(source_id), directory / pattern.format(copy_id))
    (directory / "labels.csv").write_text("\n".join([header, *rows]))
