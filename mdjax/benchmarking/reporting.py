"""Reports measurements as a table and a JSON file."""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from mdjax.benchmarking.harness import Measurement, format_machine


def report_measurements(
    measurements: Sequence[Measurement], machine: Mapping[str, Any], *, unit: str, path: Path | None
) -> None:
    """Prints a table and writes JSON to `path`. Speedups compare each case's first measurement with the others."""
    baselines = {measurement.case: measurement for measurement in reversed(measurements)}
    speedups = [baselines[measurement.case].rate / measurement.rate for measurement in measurements]

    table = Table(caption=format_machine(machine))
    metric_names = "Cold, s", "Cached, s", f"{unit} a second", "Peak, GiB", "First is faster by"
    for column_name in ("Case", "Contender", *metric_names, "Details"):
        table.add_column(column_name, overflow="fold")
    for measurement, speedup in zip(measurements, speedups, strict=True):
        table.add_row(
            measurement.case,
            measurement.contender,
            f"{measurement.compile_seconds:.1f}",
            "" if measurement.cached_seconds is None else f"{measurement.cached_seconds:.1f}",
            f"{measurement.rate:,.2f}",
            f"{measurement.peak_bytes / 2**30:.2f}",
            "" if measurement is baselines[measurement.case] else f"{speedup:.2f}x",
            "\n".join(f"{name.replace('_', ' ')}: {value}" for name, value in measurement.details.items()),
        )
    Console(width=None if sys.stdout.isatty() else 160).print(table)

    if path:
        rows = [
            measurement._asdict() | {"first_is_faster_by": speedup}
            for measurement, speedup in zip(measurements, speedups, strict=True)
        ]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"machine": machine, "unit": unit, "measurements": rows}, indent=2) + "\n")
