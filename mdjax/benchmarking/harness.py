"""Runs each measurement in a fresh process.

A separate process gives each implementation its own peak memory, a cold compiler and the whole GPU.
"""

import multiprocessing
import os
import platform
import re
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module, metadata
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

import mdjax

MIN_MEASUREMENT_SECONDS = 6.0
_ROUND_COUNT, _MAX_OVERRUN = 6, 3


class Measurement(NamedTuple):
    """One implementation on one case. `rate` is in items per second, without compilation. Fields are JSON keys."""

    case: str
    contender: str
    compile_seconds: float
    rate: float
    peak_bytes: int
    details: Mapping[str, Any]
    cached_seconds: float | None = None
    """The compile time in a second process, with the compilation cache filled."""


class Work(NamedTuple):
    """`run` processes `item_count` items, and blocks until they are done."""

    run: Callable[[], Any]
    item_count: int
    clean_up: Callable[[], None] = lambda: None


class Contender(NamedTuple):
    """An implementation, whose work is `create_work(*arguments)`."""

    name: str
    create_work: Callable[..., Work]
    arguments: Sequence[Any]
    cached: bool = False
    """Whether to time its start with a filled compilation cache too."""


_process_state = threading.local()
"""In a contender's process, `work` is kept here between rounds."""


def _create_process_pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def run_in_fresh_process[Result](function: Callable[..., Result], *arguments: Any) -> Result:
    with _create_process_pool() as pool:
        return pool.submit(function, *arguments).result()


def run_on_device[Result](device: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Calls `function` in a fresh process, which fails unless JAX runs on `device`: "cpu", "gpu" or "tpu"."""
    return run_in_fresh_process(_call_on_device, device, function, arguments)


def _call_on_device[Result](device: Any, function: Callable[..., Result], arguments: Sequence[Any]) -> Result:
    mdjax.configure_runtime(device)
    return function(*arguments)


def create_workload(name: str, *arguments: Any) -> Work:
    """Calls the function `name` of `workloads`, whose imports must follow `configure_runtime` for malloc's settings."""
    mdjax.configure_runtime()
    return getattr(import_module("mdjax.benchmarking.workloads"), name)(*arguments)


@contextmanager
def use_empty_caches() -> Iterator[None]:
    """Gives empty compilation caches to the processes that start within the block."""
    names = "JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"
    cache_settings = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.05"}  # As in mdjax's own cache directory.
    with (
        TemporaryDirectory() as directory,
        mock.patch.dict(os.environ, dict.fromkeys(names, directory) | cache_settings),
    ):
        yield


def measure_throughput(
    case: str,
    contender: str,
    create_work: Callable[..., Work],
    *arguments: Any,
    cached: bool = False,
    seconds: float = MIN_MEASUREMENT_SECONDS,
) -> Measurement:
    """`compare_throughput` for one contender."""
    return compare_throughput(case, [Contender(contender, create_work, arguments, cached)], seconds=seconds)[0]


def compare_throughput(
    case: str, contenders: Sequence[Contender], *, alternate: bool = True, seconds: float = MIN_MEASUREMENT_SECONDS
) -> list[Measurement]:
    """Times each contender's work once, and then for about `seconds`, but at least once more.

    The contenders `alternate`, so that a change in a shared machine's speed affects all alike. On an accelerator they
    must not, as each takes its memory. Compile time is the first run's duration minus the median of the rest.
    """
    if not alternate:
        return [compare_throughput(case, [contender], seconds=seconds)[0] for contender in contenders]
    with ExitStack() as stack:
        pools, first_durations, environments = [], [], []
        for contender in contenders:
            stack.enter_context(use_empty_caches())
            environments.append(dict(os.environ))
            pools.append(stack.enter_context(_create_process_pool()))
            first_durations.append(pools[-1].submit(_start_work, contender).result())
        steady_durations = _alternate_work(pools, seconds)
        summaries = [pool.submit(_finish_work).result() for pool in pools]
        for pool in pools:
            pool.shutdown()
        measurements = []
        for contender, environment, first, steady, (item_count, peak_bytes) in zip(
            contenders, environments, first_durations, steady_durations, summaries, strict=True
        ):
            with mock.patch.dict(os.environ, environment):
                cached = max(run_in_fresh_process(_time_first_run, contender) - steady, 0) if contender.cached else None
            cold = max(first - steady, 0)
            measurements.append(Measurement(case, contender.name, cold, item_count / steady, peak_bytes, {}, cached))
    return measurements


def _alternate_work(pools: Sequence[ProcessPoolExecutor], seconds: float) -> list[float]:
    """Returns each pool's median duration. The second run can still incur page faults, so it takes several rounds."""
    durations: list[list[float]] = [[] for _ in pools]
    for _ in range(_ROUND_COUNT):
        for pool, pool_durations in zip(pools, durations, strict=True):
            pool_durations += pool.submit(_repeat_work, seconds / _ROUND_COUNT).result()
        if max(map(sum, durations)) > _MAX_OVERRUN * seconds:
            break
    return list(map(statistics.median, durations))


def _start_work(contender: Contender) -> float:
    _process_state.work = contender.create_work(*contender.arguments)
    return measure_seconds(_process_state.work.run)


def _repeat_work(seconds: float) -> list[float]:
    durations = [measure_seconds(_process_state.work.run)]
    while sum(durations) < seconds:
        durations.append(measure_seconds(_process_state.work.run))
    return durations


def _finish_work() -> tuple[int, int]:
    """Returns the item count and the peak memory in bytes."""
    (work := _process_state.work).clean_up()
    return work.item_count, get_torch_peak_bytes() if "torch" in sys.modules else get_jax_peak_bytes()


def _time_first_run(contender: Contender) -> float:
    seconds = _start_work(contender)
    _finish_work()
    return seconds


def measure_seconds(function: Callable[[], Any]) -> float:
    """Returns the duration of `function` in seconds."""
    return call_timed(function)[1]


def call_timed[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Returns the result of `function` and its duration in seconds."""
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def describe_machine() -> dict[str, Any]:
    """Returns the hardware and versions. Call it in a fresh process, as JAX preallocates most of a GPU's memory."""
    import jax

    versions = {package.name: package.version for package in metadata.distributions()}
    return {
        "backend": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "devices": jax.local_device_count(),
        "cores": os.cpu_count(),
        "python": platform.python_version(),
        "mdjax": mdjax.__version__,
        **{
            name: versions[name]
            for name in ("jax", "flax", "torch", "timm", "captum", "onnxruntime")
            if name in versions
        },
    }


def format_machine(machine: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value}" for name, value in machine.items())


def get_jax_peak_bytes() -> int:
    jax = sys.modules.get("jax")
    return ((jax and jax.local_devices()[0].memory_stats()) or {}).get("peak_bytes_in_use") or get_host_peak_bytes()


def get_torch_peak_bytes() -> int:
    torch = sys.modules["torch"]
    return torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else get_host_peak_bytes()


def get_host_peak_bytes(usage: Any = None) -> int:
    """Returns the peak resident memory in a child's resource `usage`, or else that of this process."""
    import resource

    if usage is None and sys.platform == "linux":  # There, `ru_maxrss` would start at the parent's peak.
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
