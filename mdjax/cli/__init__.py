"""The command line: options and dispatch. `mdjax` loads its names lazily, so `--help` does not import JAX."""

import atexit
import os
import sys
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer import Option

import mdjax
from mdjax.cli import deployment, evaluation, explanation, prediction, training
from mdjax.errors import InputError

app = typer.Typer(
    help="Melanoma detection research in functional JAX. Not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _module in (prediction, explanation, evaluation, training, deployment):
    app.add_typer(_module.app)


def run_process() -> None:
    """The entry point: `main`, without the interpreter's teardown, which takes a fifth of a short command."""
    status: Any = 1

    @atexit.register  # The first handler runs last, after threads have ended and the other handlers have run.
    def skip_teardown() -> None:
        with suppress(OSError, ValueError, AttributeError):  # The teardown reports output that cannot be written.
            sys.stdout.flush()
            os._exit(1 if isinstance(status, str) else status or 0)

    try:
        main()
    except SystemExit as error:
        status = error.code
        raise


def main() -> None:
    try:
        app()
    except (InputError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"mdjax {mdjax.__version__}")
        raise typer.Exit


@app.callback()
def _add_global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    mdjax.install_log_handler()
