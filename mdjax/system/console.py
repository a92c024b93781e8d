"""The log handler and progress bars, on standard error."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _ConsoleHandler(logging.Handler):
    """Prints through `console`, so that a message appears above a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        console.print(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


@cache
def install_log_handler() -> None:
    """Prints mdjax's log messages on standard error, from the level INFO up, as the command line does."""
    logger = logging.getLogger("mdjax")
    logger.addHandler(_ConsoleHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False


@contextmanager
def show_progress(description: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar. Without a terminal, no bar is shown."""
    from mdjax.system.profiling import trace_activity  # It imports JAX, which reading a table does not need.

    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with (
        Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress,
        trace_activity(description) as record_step,
    ):
        task = progress.add_task(description, total=total)

        def advance(step_count: int) -> None:
            progress.advance(task, step_count)
            if step_count:
                record_step()

        yield advance


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    with show_progress(description, total) as advance:
        for item in items:
            yield item
            advance(1)
