"""Traces for Perfetto and XProf. A whole run's would be too large to open, so each covers an activity's start."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

import jax

MAX_TRACE_SECONDS = 5.0
MAX_TRACE_STEPS = 50

_trace_directory: ContextVar[Path | None] = ContextVar("trace_directory", default=None)


@contextmanager
def profile(folder: Path | None) -> Iterator[None]:
    """Within the block, each activity that has a progress bar writes a trace under `folder`."""
    token = _trace_directory.set(folder)
    try:
        yield
    finally:
        _trace_directory.reset(token)


@contextmanager
def trace_activity(activity: str) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each step. The first step compiles, so the clock starts after it."""
    if (directory := _trace_directory.get()) is None:
        yield lambda: None
        return
    options, step_times = jax.profiler.ProfileOptions(), []
    options.python_tracer_level = 0

    def record_step() -> None:
        step_times.append(time.monotonic())
        if len(step_times) > MAX_TRACE_STEPS or step_times[-1] - step_times[0] > MAX_TRACE_SECONDS:
            tracing.close()

    with profile(None), ExitStack() as tracing:  # Traces do not nest.
        activity_directory = directory / re.sub(r"\W+", "-", activity.lower())
        tracing.enter_context(
            jax.profiler.trace(activity_directory, create_perfetto_trace=True, profiler_options=options)
        )
        yield record_step
