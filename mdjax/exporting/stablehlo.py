"""The program in `jax.export`'s serialization, and its weights as safetensors."""

from functools import partial
from pathlib import Path

import jax
from safetensors.numpy import load_file, save

from mdjax.exporting.program import Program, ProgramFunction

PROGRAM_FILE = "program.bin"
WEIGHTS_FILE = "weights.safetensors"
FILE_NAMES: tuple[str, ...] = (PROGRAM_FILE, WEIGHTS_FILE)


def write_stablehlo(directory: Path, program: Program) -> None:
    (directory / PROGRAM_FILE).write_bytes(program.exported.serialize())
    (directory / WEIGHTS_FILE).write_bytes(save(program.weights))


def load_stablehlo(directory: Path) -> ProgramFunction:
    exported = jax.export.deserialize(bytearray((directory / PROGRAM_FILE).read_bytes()))
    return partial(jax.jit(exported.call), jax.device_put(load_file(directory / WEIGHTS_FILE)))
