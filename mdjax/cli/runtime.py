"""Decorators that give a command the options for devices and hosts, and start JAX."""

import gc
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, wraps
from importlib import import_module
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

import mdjax
from mdjax.errors import InputError

Command = Callable[..., None]


@cache
def _start_runtime(device: Literal["cpu", "gpu", "tpu"] | None) -> None:
    """Imports JAX and the model code, and exempts their objects from garbage collection, which would free little."""
    gc.disable()
    try:
        mdjax.configure_runtime(device)  # First, as threads that the imports start would create malloc arenas.
        import_module("mdjax.commands.predict")
        gc.freeze()
    finally:
        gc.enable()


def _add_options(create_context: Callable[..., AbstractContextManager]) -> Callable[[Command], Command]:
    """Returns a decorator that runs a command in a context, whose keyword-only parameters become options."""
    parameters = [
        parameter
        for parameter in signature(create_context).parameters.values()
        if parameter.kind is Parameter.KEYWORD_ONLY
    ]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run_command(**options: Any) -> None:
            context_options = {parameter.name: options.pop(parameter.name) for parameter in parameters}
            with create_context(options, **context_options):
                command(**options)

        original = signature(command)
        run_command.__dict__["__signature__"] = original.replace(
            parameters=[*original.parameters.values(), *parameters]
        )
        run_command.__annotations__ = command.__annotations__ | {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return run_command

    return decorate


@_add_options
@contextmanager
def add_device_options(
    options: dict[str, Any],
    *,
    device: Annotated[
        Literal["cpu", "gpu", "tpu"] | None, Option(help="Fail if JAX has no such device. [default: JAX's]")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="Write traces for Perfetto or XProf to OUTPUT.profile.")] = False,
    precision: Annotated[
        Literal["float32", "fast"], Option(help="fast: score in TF32 on a GPU and in bfloat16 on a TPU.")
    ] = "float32",
) -> Iterator[None]:
    _start_runtime(device)
    import jax

    from mdjax.system.devices import translate_memory_errors

    trace_directory = Path(f"{(options['output'] or options['model']).resolve()}.profile") if profile else None
    if trace_directory:
        print(f"Writing traces to {trace_directory}")
    advice = "The device ran out of memory. Lower --batch-size or --samples, if this command has one, or use the CPU."
    matmul_precision = jax.default_matmul_precision("default") if precision == "fast" else nullcontext()
    with mdjax.profile(trace_directory), translate_memory_errors(advice), matmul_precision:
        yield


@_add_options
@contextmanager
def add_host_options(
    _: dict[str, Any],
    *,
    distributed: Annotated[bool, Option("--distributed", help="Join the hosts of a TPU pod or a Slurm job.")] = False,
    coordinator: Annotated[str | None, Option(help="On other clusters: ADDRESS:PORT of host 0.")] = None,
    hosts: Annotated[int | None, Option(min=1, help="The number of hosts.")] = None,
    host: Annotated[int | None, Option(min=0, help="The index of this host, from 0.")] = None,
) -> Iterator[None]:
    if not distributed and (coordinator, hosts, host) == (None, None, None):
        yield
        return
    mdjax.join_hosts(coordinator, hosts, host)
    try:
        yield
    except Exception as error:
        # A normal exit would deadlock: it waits for the other hosts, which wait for this one in a collective.
        message = f"error: {error}" if isinstance(error, InputError | OSError) else traceback.format_exc()
        print(message, file=sys.stderr, flush=True)
        os._exit(1)
