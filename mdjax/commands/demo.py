"""`mdjax demo`: every training stage, with small networks, on synthetic lesions."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from mdjax.commands.train import train
from mdjax.config_files import get_packaged_config_path
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.errors import InputError
from mdjax.model.trained_model import Model
from mdjax.system.outputs import check_output_directory, write_outputs

logger = logging.getLogger(__name__)

LESION_COUNT = 400
DATASET_NAME = "drawn-lesions"


def demo(output: str | Path) -> Model:
    """Writes `report.html`, `metrics.json`, `model/` and the synthetic data. The model is useless on real images."""
    output = Path(output)
    if any(output.glob("[!.]*")) and not (output / DATASET_NAME).is_dir():
        raise InputError(f"{output}: holds files that are not from the demo. Pass a new or empty directory.")
    check_output_directory(output, "demo", [f"{DATASET_NAME}/", "model/", "report.html", "metrics.json"])
    with (
        write_outputs(output, "demo") as temporary_directory,
        TemporaryDirectory(dir=temporary_directory) as run_directory,
    ):
        logger.info(f"Generating {LESION_COUNT} synthetic lesions.")
        write_synthetic_dataset(temporary_directory / DATASET_NAME, LESION_COUNT)
        model = train(get_packaged_config_path("demo"), temporary_directory / DATASET_NAME, run_directory)
        for name in ("model", "report.html", "metrics.json"):
            Path(run_directory, name).rename(temporary_directory / name)
    logger.warning(model.card.config.notice)
    return model
