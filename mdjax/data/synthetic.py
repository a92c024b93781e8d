"""Synthetic lesions with known signs of melanoma, for the demo and the tests. They only resemble dermoscopy."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import Image
from scipy.special import expit

from mdjax.data.images import ImageArray, Mask, resample_image
from mdjax.system.devices import map_in_threads

SIGNS = ("asymmetry", "ragged_border", "dots", "veil")
SHAPE = (288, 384)


class SyntheticLesion(NamedTuple):
    image: ImageArray
    mask: Mask
    planted: dict[str, Mask]
    """The region of each sign."""


def create_synthetic_lesion(seed: int, signs: Collection[str] = (), shape: tuple[int, int] = SHAPE) -> SyntheticLesion:
    """Returns a lesion with `signs`, a subset of `SIGNS`. Two lesions of one `seed` differ only in their signs."""
    rng = np.random.default_rng(seed)
    radius = min(shape) * rng.uniform(0.22, 0.33)
    center = np.array(shape) * rng.uniform(0.44, 0.56, 2)
    rows, columns = np.indices(shape, np.float32)
    # Complex coordinates in which the lesion is the unit disk.
    z = (columns - center[1] + 1j * (rows - center[0])) * np.exp(-1j * rng.uniform(0, np.pi)) / radius
    z = (z.real + 1j * z.imag / rng.uniform(0.7, 0.95)).astype(np.complex64)

    smooth, ragged = _sample_radial_noise(rng, z, (2, 3), 0.025), _sample_radial_noise(rng, z, (7, 11, 16), 0.075)
    depth = 1 + smooth + ("ragged_border" in signs) * ragged - np.abs(z)
    dark_direction, veil_direction, dots_direction = (np.exp(2j * np.pi * fraction) for fraction in rng.random(3))
    dots = 0.15 * dots_direction + 0.45 * np.sqrt(rng.random(22)) * np.exp(2j * np.pi * rng.random(22))
    layers = {
        "asymmetry": ((48, 28, 26), lambda: 0.85 * expit(12 * ((z / dark_direction).real - 0.25))),
        "veil": ((150, 172, 205), lambda: 0.85 * expit(25 * (0.36 - np.abs(z - 0.42 * veil_direction)))),
        "dots": ((25, 16, 16), lambda: expit(120 * (0.05 - np.min([np.abs(z - dot) for dot in dots], axis=0)))),
    }

    skin = np.array([226, 184, 164]) * rng.uniform(0.88, 1.08) + rng.normal(0, 5, 3)
    pigment = np.array([142, 92, 62]) * rng.uniform(0.75, 1.15) + rng.normal(0, 5, 3)
    lesion = pigment * (1 - 0.2 * depth.clip(0, 1) + 0.05 * _sample_texture(rng, shape, 14))[..., None]
    planted = {"ragged_border": np.abs(depth) < 0.12} if "ragged_border" in signs else {}
    for sign, (color, compute_opacity) in layers.items():
        if sign in signs:
            opacity = compute_opacity()
            lesion = _blend(lesion, np.array(color), opacity)
            planted[sign] = (opacity > 0.4) & (depth > 0)
    image = _blend(skin * (1 + 0.02 * _sample_texture(rng, shape, 40))[..., None], lesion, expit(45 * depth))
    image += 2.5 * rng.standard_normal((*shape, 1), np.float32)
    return SyntheticLesion(image.clip(0, 255).round().astype(np.uint8), depth > 0, planted)


def write_synthetic_dataset(directory: Path, count: int, *, seed: int = 0, shape: tuple[int, int] = SHAPE) -> None:
    """Writes `labels.csv`, `images/` and `masks/`. 40% of the lesions are melanomas, with one to three signs."""
    for name in ("images", "masks"):
        (directory / name).mkdir(parents=True)

    def write_example(index: int) -> dict[str, str]:
        rng = np.random.default_rng([seed, index])
        signs = list(rng.choice(SIGNS, rng.integers(1, 4), replace=False)) if index % 5 < 2 else []
        lesion, name = create_synthetic_lesion(int(rng.integers(2**63)), signs, shape), f"drawn_{index:04}"
        Image.fromarray(lesion.image).save(directory / "images" / f"{name}.jpg", quality=92)
        Image.fromarray(lesion.mask).save(directory / "masks" / f"{name}_segmentation.png")
        diagnosis, veil = "melanoma" if signs else "nevus", "present" if "veil" in signs else "absent"
        return {"image": name, "diagnosis": diagnosis, "lesion_id": f"lesion_{index:04}", "veil": veil}

    pd.DataFrame(map_in_threads(write_example, range(count))).to_csv(directory / "labels.csv", index=False)


def _sample_radial_noise(
    rng: np.random.Generator, z: np.ndarray, frequencies: tuple[int, ...], amplitude: float
) -> np.ndarray:
    angle = np.angle(z)
    return amplitude * np.sum(
        [np.sin(frequency * angle + rng.uniform(0, 2 * np.pi)) for frequency in frequencies], axis=0
    )


def _sample_texture(rng: np.random.Generator, shape: tuple[int, int], cell_size: int) -> np.ndarray:
    return resample_image(
        rng.standard_normal((shape[0] // cell_size + 2, shape[1] // cell_size + 2), np.float32), shape
    )


def _blend(background: np.ndarray, foreground: np.ndarray, opacity: np.ndarray) -> np.ndarray:
    return background + opacity[..., None] * (foreground - background)
