"""`mdjax benchmark`: the speed and memory of a model on this machine."""

import logging
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from mdjax.benchmarking import harness, inputs, workloads
from mdjax.commands.inputs import list_images
from mdjax.data.images import open_rgb_image
from mdjax.errors import InputError
from mdjax.model.serialization import contains_model, locate_model, read_model_directory
from mdjax.system.devices import translate_memory_errors
from mdjax.system.files import require_file_path, write_json
from mdjax.system.outputs import check_output_path, write_output

logger = logging.getLogger(__name__)

PAPER = "paper"
CPU_IMAGE_COUNT, ACCELERATOR_IMAGE_COUNT = 32, 1024
QUICK_FRACTION = 1 / 4


def benchmark(
    model: str | Path | None = None,
    output: str | Path | None = None,
    *,
    data: str | Path | None = None,
    batch_size: int | None = None,
    quick: bool = False,
) -> pd.DataFrame:
    """Returns a row for each kind of work, and writes them as JSON to `output` if it is set.

    `model` is a model directory, None for the starter model, or "paper" for the paper's config with random weights.
    `data` is a directory of images, of which 32 are used, or 1,024 on an accelerator.
    `quick` times one repeat on fewer images, and omits the epoch and the cached start.

    Each row is measured in new processes, so a script must call this under `if __name__ == "__main__"`, and before it
    uses an accelerator itself.
    """
    if output is not None:
        require_file_path(Path(output), suffix=".json")
        check_output_path(Path(output), "benchmark")
    if batch_size is not None and batch_size < 1:
        raise InputError(f"batch_size must be at least 1; got {batch_size}.")
    model_directory, paths = locate_model(model), [] if data is None else list_images(data)
    if not (is_paper := str(model) == PAPER and not contains_model(model_directory)):
        read_model_directory(model_directory)
    machine = harness.run_in_fresh_process(harness.describe_machine)
    logger.info(f"Measuring on {machine['devices']} x {machine['device']}.")
    image_count = CPU_IMAGE_COUNT if machine["backend"] == "cpu" else ACCELERATOR_IMAGE_COUNT
    image_count = round(image_count * QUICK_FRACTION) if quick else image_count
    with TemporaryDirectory() as directory:
        if is_paper:
            harness.run_in_fresh_process(inputs.write_random_model, PAPER, model_directory := Path(directory, "model"))
        if not paths:
            inputs.write_dataset(Path(directory, "data"), image_count)
            paths = list_images(Path(directory, "data", "images"))
        for path in (paths := paths[:image_count]):
            open_rgb_image(path)  # An unreadable image fails before any measurement.
        cases: dict[str, tuple[Any, ...]] = {
            "training step": ("images", workloads.create_model_step_work, batch_size),
            "epoch": ("images", workloads.create_model_epoch_work, batch_size),
            "views": ("images", workloads.create_views_work, paths),
            "prediction": ("images", workloads.create_prediction_work, paths, batch_size),
            "evidence": ("maps", workloads.create_evidence_work, paths[0]),
        }
        rows = [
            _measure_case(name, unit, create_work, model_directory, *arguments, quick=quick)
            for name, (unit, create_work, *arguments) in cases.items()
            if not (quick and name == "epoch")
        ]
    if output is not None:
        settings = {"model": str(model or "starter"), "images": len(paths), "batch_size": batch_size, "quick": quick}
        with write_output(Path(output), "benchmark") as temporary_path:
            write_json(temporary_path, {"machine": machine, "settings": settings, "measurements": rows})
    table = pd.DataFrame(rows)
    table.attrs["machine"] = machine
    return table


def format_results(table: pd.DataFrame) -> str:
    """Returns the result of `benchmark` as text."""
    columns = {
        "Work": table["work"],
        "Per second": [f"{rate:,.2f} {unit}" for rate, unit in zip(table["rate"], table["unit"], strict=True)],
        "Cold start, s": table["cold_seconds"].round(1),
        "Cached start, s": table["cached_seconds"].astype(float).round(1),
        "Peak memory, GiB": (table["peak_bytes"] / 2**30).round(2),
    }
    text = pd.DataFrame(columns).dropna(axis="columns").to_string(index=False, col_space=15)
    return f"{text}\n{harness.format_machine(table.attrs['machine'])}"


def _measure_case(
    name: str, unit: str, create_work: Callable[..., harness.Work], *arguments: Any, quick: bool
) -> dict[str, Any]:
    logger.info(f"Measuring: {name}.")
    seconds = 0 if quick else harness.MIN_MEASUREMENT_SECONDS
    try:
        with translate_memory_errors(f"The {name} ran out of memory. Lower batch_size."):
            result = harness.measure_throughput(
                name,
                "mdjax",
                harness.create_workload,
                create_work.__name__,
                *arguments,
                cached=not quick,
                seconds=seconds,
            )
    except BrokenProcessPool as error:
        raise InputError(
            f"The process that measures the {name} ended early. If memory ran out, lower batch_size."
        ) from error
    timings = {"cold_seconds": result.compile_seconds, "cached_seconds": result.cached_seconds}
    return {"work": name, "rate": result.rate, "unit": unit, **timings, "peak_bytes": result.peak_bytes}
