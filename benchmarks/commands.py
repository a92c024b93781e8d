"""End-to-end latency of commands, from the command line and from Python, on few images and on many.

"Cold" and "cached" are a command's wall time, in a new process, without and with the compilation cache. The rate is
that of the cached command line, or of a call in a Python process that has already made it once, on fewer images.

    python -m benchmarks.commands --json commands.json
    python -m benchmarks.commands --commands predict --photos 1000 --interfaces "command line"
"""

import os
import subprocess
import sys
import time
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import mdjax
from benchmarks.arguments import create_argument_parser
from mdjax.benchmarking import harness, inputs, reporting
from mdjax.benchmarking.harness import Measurement

COMMANDS, INTERFACES = ("predict", "segment", "embed", "evaluate", "explain"), ("command line", "Python")
BASELINE = "import jax, flax.linen; jax.numpy.ones(3).sum().block_until_ready()"
MIN_SINGLE_RUN_IMAGE_COUNT = 1000
"""From this image count on, compilation is too small a fraction of the time to justify a second run."""


def time_python(*arguments: object) -> tuple[float, int]:
    """Returns the wall time in seconds and the peak memory in bytes of `python ARGUMENTS`."""
    start_time = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"python {arguments} failed with exit status {os.waitstatus_to_exitcode(status)}.")
    return time.perf_counter() - start_time, harness.get_host_peak_bytes(usage)


time_command = partial(time_python, "-m", "mdjax")


def time_command_line(command: str, model: Path, data: Path) -> tuple[float, int]:
    with TemporaryDirectory() as output_directory:
        if command == "evaluate":
            return time_command(command, model, "--data", data, "-o", output_directory)
        output = Path(output_directory, "out.csv") if command in ("predict", "embed") else output_directory
        return time_command(command, data / "images", "--model", model, "-o", output)


def time_python_call(command: str, model_directory: Path, data: Path, warm_up_data: Path) -> tuple[float, int]:
    mdjax.configure_runtime()
    model = mdjax.load(model_directory).for_photos(len(list(data.glob("images/*"))))

    def call_command(data: Path) -> None:
        with TemporaryDirectory() as output_directory:
            if command == "evaluate":
                mdjax.evaluate(model, data, output_directory)
            elif command in ("predict", "embed"):
                getattr(mdjax, command)(data / "images", model)
            else:
                (mdjax.segment if command == "segment" else mdjax.explain_photos)(
                    data / "images", model, output_directory
                )

    call_command(warm_up_data)
    return harness.measure_seconds(partial(call_command, data)), harness.get_jax_peak_bytes()


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--model", default="starter")
    parser.add_argument(
        "--commands", nargs="*", choices=COMMANDS, default=COMMANDS[:-1], help="by default all but explain"
    )
    parser.add_argument("--interfaces", nargs="+", choices=INTERFACES, default=INTERFACES)
    parser.add_argument("--photos", type=int, nargs="+", default=[1, 20, 200])
    parser.add_argument("--large", action="store_true", help="images of 7 megapixels, not 0.3")
    options = parser.parse_args()
    measurements = []
    for case, arguments in {"--help": ("-m", "mdjax", "--help"), "import JAX and Flax": ("-c", BASELINE)}.items():
        seconds, peak_bytes = sorted(time_python(*arguments) for _ in range(5))[2]
        measurements.append(Measurement(case, "command line", seconds, 1 / seconds, peak_bytes, {}, seconds))
    with TemporaryDirectory() as temporary_directory:
        shape = inputs.LARGE_SHAPE if options.large else inputs.SMALL_SHAPE
        for image_count in {*options.photos, 2}:
            data = Path(temporary_directory, str(image_count))
            harness.run_in_fresh_process(inputs.write_dataset, data, image_count, shape)
        for command, image_count in product(options.commands, options.photos):
            measurements += measure_command(
                command, options.model, Path(temporary_directory), image_count, options.interfaces
            )
    reporting.report_measurements(
        measurements, harness.run_in_fresh_process(harness.describe_machine), unit="Photos", path=options.json
    )


def measure_command(
    command: str, model: Path, temporary_directory: Path, image_count: int, interfaces: list[str]
) -> list[Measurement]:
    case, data, measurements = f"{command}, {image_count:,} photos", temporary_directory / str(image_count), []
    with harness.use_empty_caches():
        if "command line" in interfaces:
            cold_seconds, peak_bytes = time_command_line(command, model, data)
            cached_seconds = (
                time_command_line(command, model, data)[0] if image_count < MIN_SINGLE_RUN_IMAGE_COUNT else None
            )
            rate = image_count / (cached_seconds or cold_seconds)
            measurements.append(Measurement(case, "command line", cold_seconds, rate, peak_bytes, {}, cached_seconds))
        if "Python" in interfaces:
            seconds, peak_bytes = harness.run_in_fresh_process(
                time_python_call, command, model, data, temporary_directory / str(min(image_count, 2))
            )
            measurements.append(
                Measurement(case, "Python", 0, image_count / seconds, peak_bytes, {"seconds": round(seconds, 2)})
            )
    return measurements


if __name__ == "__main__":
    main()
