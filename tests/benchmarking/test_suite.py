"""`mdjax benchmark`, and its harness."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat

import pytest

from mdjax.benchmarking import harness, suite


@pytest.fixture(autouse=True)
def use_threads_for_processes(monkeypatch):
    monkeypatch.setattr(harness, "_create_process_pool", lambda: ThreadPoolExecutor(1))


def test_harness_separates_start_from_steady_rate(monkeypatch):
    clock, durations = [0.0], chain([12, 3, 2, 2], repeat(2))

    def advance_clock():
        clock[0] += next(durations)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    measurement = harness.measure_throughput("case", "mdjax", lambda: harness.Work(advance_clock, 10), cached=True)
    assert (measurement.rate, measurement.compile_seconds, measurement.cached_seconds) == (5, 10, 0)


@pytest.mark.parametrize(("alternate", "expected_ratio"), [(True, 3), (False, 6)])
def test_alternating_contenders_share_a_slowdown_of_the_machine(alternate, expected_ratio, monkeypatch):
    clock = [0.0]

    def create_work(seconds):
        def advance_clock():
            clock[0] += seconds * (1 if clock[0] < 3.5 else 2)

        return harness.Work(advance_clock, 1)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    contenders = [harness.Contender("fast", create_work, (0.25,)), harness.Contender("slow", create_work, (0.75,))]
    fast, slow = harness.compare_throughput("case", contenders, alternate=alternate)
    assert fast.rate / slow.rate == expected_ratio


def test_benchmark_measures_each_kind_of_work(command, demo_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(harness, "MIN_MEASUREMENT_SECONDS", 0)
    monkeypatch.setattr(suite, "CPU_IMAGE_COUNT", 4)
    status, output = command("benchmark", "--model", demo_directory, "--batch-size", 2, "--json", tmp_path / "a.json")
    rows = json.loads((tmp_path / "a.json").read_text())["measurements"]
    assert status == 0 and "Cached start" in output and "backend cpu" in output
    assert [row["work"] for row in rows] == ["training step", "epoch", "views", "prediction", "evidence"]
    assert all(row["rate"] > 0 and row["peak_bytes"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [("--model", "missing", "not a model directory"), ("--data", "missing", "no such"), ("--json", "a.txt", ".json")],
)
def test_benchmark_rejects_bad_input_before_measuring(command, tmp_path, monkeypatch, option, value, message):
    monkeypatch.setattr(harness, "run_in_fresh_process", None)
    status, output = command("benchmark", option, tmp_path / value)
    assert status == 1 and message in output


def test_benchmark_keeps_a_file_that_it_did_not_write(command, tmp_path):
    (path := tmp_path / "notes.json").write_text("{}")
    assert command("benchmark", "--json", path)[0] == 1 and path.read_text() == "{}"
