"""Tiny data sets for the readers' tests."""

import zlib
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from mdjax.data.examples import read_examples_and_problems

REAL_DATA = Path(__file__).parents[3] / "shared" / "data"


def save_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write_images(directory, *names):
    """Writes a 12x8 noise image for each name, seeded by the name."""
    for name in names:
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        save_image(directory / name, rng.integers(0, 256, (8, 12, 3), dtype=np.uint8))


def create_skin_image(seed, shape=(150, 200), radius=0.25):
    """Returns a round lesion at the center of textured skin. All seeds look similar, as dermoscopy images do."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(shape) / shape[0]
    is_lesion = np.hypot(rows - 0.5, columns - 0.5 * shape[1] / shape[0]) < radius
    texture = Image.fromarray(rng.standard_normal((30, 40), np.float32)).resize(shape[::-1], Image.Resampling.BICUBIC)
    pixels = np.where(is_lesion[..., None], (130, 90, 60), (220, 180, 160)) + 6 * np.asarray(texture)[..., None]
    return Image.fromarray(pixels.astype(np.uint8))


def write_dicom(path, pixels, colours="YBR_FULL_422", *, jpeg=None, **tags):
    """Writes a DICOM file. The bytes in `jpeg` replace the pixel data, as in ISIC 2020."""
    import pydicom

    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.SOPInstanceUID = pydicom.uid.VLPhotographicImageStorage, "1.2.3"
    dataset.set_pixel_data(pixels, "RGB" if jpeg else colours, tags.pop("BitsStored", 8))
    if jpeg:
        dataset.PhotometricInterpretation = colours
        dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
        dataset.PixelData = pydicom.encaps.encapsulate([jpeg], fragments_per_frame=2)
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_masks(directory, *names):
    for name in names:
        save_image(directory / name, np.pad(np.full((4, 8), 255, np.uint8), 2))


def write_text_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def create_example_table(count, **columns):
    """Returns a table of examples that has no files. By default, no two rows share an id or a digest."""
    names = [f"photo{index:04}" for index in range(count)]
    defaults = {
        "diagnosis": "",
        "melanoma": None,
        "malignant": None,
        "veil": None,
        "lesion": "",
        "patient": "",
        "source": "",
    }
    table = pd.DataFrame({"image": names, "digest": names} | defaults | columns)
    return table.astype({"melanoma": "boolean", "malignant": "boolean", "veil": "boolean"})


def get_rows(examples, *columns):
    return examples[list(columns)].to_numpy().tolist()


def get_warnings(path):
    return "\n".join(
        problem.message for problem in read_examples_and_problems(path)[1] if problem.severity == "warning"
    )
