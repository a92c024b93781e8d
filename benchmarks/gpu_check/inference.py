"""Checks that one model gives the same results on the accelerator as on the CPU."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import mdjax
from mdjax.benchmarking import harness

IMAGE_COUNT = 40
MEDIAN_TOLERANCE = 1e-4
# Rounding can flip a pixel on a mask's boundary, which moves that image's views.
MAX_TOLERANCE = 1e-2
EVIDENCE_TOLERANCE = 0.02


def check_predictions(device: str, model_directory: Path) -> dict[str, Any]:
    return compare_devices(device, compute_predictions, compare_predictions, model_directory)


def check_evidence(device: str, model_directory: Path) -> dict[str, Any]:
    return compare_devices(device, compute_evidence, compare_evidence, model_directory)


def compare_devices(
    device: str, compute: Callable[[Path], Any], compare: Callable[[Any, Any], dict[str, Any]], model_directory: Path
) -> dict[str, Any]:
    """Runs `compute` in one process on `device` and in another on the CPU, and compares the two results."""
    task = partial(compute, model_directory)
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda name: harness.run_on_device(name, harness.call_timed, task), (device, "cpu"))
        (actual, device_seconds), (expected, cpu_seconds) = results
    return compare(actual, expected) | {
        "device_seconds": round(device_seconds, 1),
        "cpu_seconds": round(cpu_seconds, 1),
    }


def compare_predictions(actual: pd.DataFrame, expected: pd.DataFrame) -> dict[str, Any]:
    """Passes if all decisions are equal and the probabilities are within tolerance. NaN fails."""
    errors = np.abs(actual["melanoma_probability"].to_numpy() - expected["melanoma_probability"].to_numpy())
    median_error, max_error = float(np.median(errors)), float(errors.max())
    changed_count = int((actual["decision"] != expected["decision"]).sum())
    return {
        "passed": changed_count == 0 and median_error <= MEDIAN_TOLERANCE and max_error <= MAX_TOLERANCE,
        "decisions": expected["decision"].value_counts().to_dict(),
        "changed_decision_count": changed_count,
        "median_probability_error": median_error,
        "max_probability_error": max_error,
    }


def compare_evidence(actual: np.ndarray, expected: np.ndarray) -> dict[str, Any]:
    """Passes if the L2 error is within tolerance of the norm of `expected`. NaN or an all-zero map fails."""
    error, norm = float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected))
    return {"passed": error < EVIDENCE_TOLERANCE * norm, "l2_error_bits": error, "l2_norm_bits": norm}


def compute_predictions(model_directory: Path) -> pd.DataFrame:
    with TemporaryDirectory() as directory:
        return predict_synthetic_images(model_directory, Path(directory))


def compute_evidence(model_directory: Path) -> np.ndarray:
    """Explains the image whose probability is nearest 0.5, as the map of a saturated one is mostly rounding error."""
    with TemporaryDirectory() as directory:
        predictions = predict_synthetic_images(model_directory, Path(directory))
        image = predictions["path"][(predictions["melanoma_probability"] - 0.5).abs().idxmin()]
        sweep_options: dict[str, Any] = {
            "window": 8,
            "stride": 8,
            "samples": 4,
            "views": ["whole"],
            "method": "evidence",
        }
        return mdjax.explain_photo(image, model_directory, Path(directory, "case"), **sweep_options)["whole"]


def predict_synthetic_images(model_directory: Path, directory: Path) -> pd.DataFrame:
    from mdjax.data.synthetic import write_synthetic_dataset

    write_synthetic_dataset(directory / "data", IMAGE_COUNT, seed=1)  # The demo trains on seed 0.
    return mdjax.predict(directory / "data" / "images", model_directory)
