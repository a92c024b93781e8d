"""Runs the checks, and records their results."""

import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

from benchmarks import gpu_check
from benchmarks.arguments import create_argument_parser
from benchmarks.gpu_check.inference import check_evidence, check_predictions
from benchmarks.gpu_check.training import check_demo, check_train_steps
from mdjax.benchmarking import harness

Check = Callable[[], dict[str, Any]]
"""Returns its measurements, with a boolean under "passed"."""

# The checks of a group run in order, as the comparisons need the demo's model.
GROUPS = (("demo", "predictions", "evidence"), ("unet", "densenet"))


def run_check(check: Check) -> dict[str, Any]:
    """Returns the result of `check` with its duration. An exception counts as a failure."""
    start_time = time.perf_counter()
    try:
        result = check()
    except Exception:
        result = {"passed": False, "error": traceback.format_exc()}
    return result | {"seconds": round(time.perf_counter() - start_time, 1)}


def run_groups(groups: Sequence[Mapping[str, Check]], header: Mapping[str, Any], path: Path | None, jobs: int) -> bool:
    """Runs `jobs` groups at a time, and returns whether all checks passed. In `path`, an unfinished check is null."""
    results: dict[str, Any] = {name: None for group in groups for name in group}
    start_time, lock = time.perf_counter(), Lock()

    def have_all_passed() -> bool:
        return all(result and result["passed"] for result in results.values())

    def write_results() -> None:
        if path:
            summary = {"passed": have_all_passed(), "seconds": round(time.perf_counter() - start_time, 1)}
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({**summary, **header, "checks": results}, indent=2) + "\n")

    def run_group(group: Mapping[str, Check]) -> None:
        for name, check in group.items():
            result = run_check(check)
            with lock:
                results[name] = result
                write_results()
                print("PASSED" if result["passed"] else "FAILED", name, json.dumps(result), flush=True)

    write_results()
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run_group, groups))
    return have_all_passed()


def main() -> None:
    names = [name for group in GROUPS for name in group]
    parser = create_argument_parser(gpu_check.__doc__)
    parser.add_argument("--checks", nargs="+", choices=names, default=names)
    parser.add_argument("--model", type=Path, help="compare with this model instead of the demo's")
    parser.add_argument("--jobs", type=int, choices=(1, 2), default=2, help="1 for timings on an unshared device")
    parser.add_argument("--cpu", action="store_true", help="test this script without an accelerator, at reduced sizes")
    options = parser.parse_args()
    if {"predictions", "evidence"} & {*options.checks} and "demo" not in options.checks and not options.model:
        parser.error("predictions and evidence need either the demo check or --model")

    # By default the first JAX process reserves three quarters of the GPU's memory.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    machine = harness.run_in_fresh_process(harness.describe_machine)
    if machine["backend"] == "cpu" and not options.cpu:
        sys.exit("error: JAX found no accelerator. Check the driver, and install the cuda, cuda12 or tpu extra.")

    device = "cpu" if options.cpu else machine["backend"]
    with TemporaryDirectory() as directory:
        demo_directory = Path(directory, "demo")
        model_directory = options.model or demo_directory / "model"
        checks = {
            "demo": partial(harness.run_on_device, device, check_demo, demo_directory),
            "predictions": partial(check_predictions, device, model_directory),
            "evidence": partial(check_evidence, device, model_directory),
            "unet": partial(harness.run_on_device, device, check_train_steps, "unet", options.cpu),
            "densenet": partial(harness.run_on_device, device, check_train_steps, "densenet", options.cpu),
        }
        groups = [{name: checks[name] for name in group if name in options.checks} for group in GROUPS]
        header = {"machine": machine, "device": device, "jobs": options.jobs}
        if not run_groups(groups, header, options.json, options.jobs):
            sys.exit("error: at least one check failed.")


if __name__ == "__main__":
    main()
