"""Writes `.npy` arrays in blocks of rows. A marker file with checksums records each complete block."""

import os
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from mdjax.system.checksums import add_checksum, compute_range_checksum, read_verified_json
from mdjax.system.files import write_json

Row = Mapping[str, np.ndarray]
MARKER_SUFFIX = ".done"


def write_block(directory: Path, row_count: int, block: range, rows: Iterable[Row]) -> None:
    """Writes `rows` at the indices `block` of arrays with `row_count` rows, one for each name.

    It uses file writes, as a full disk would raise SIGBUS in a process that writes through a memory map.
    """
    files: dict[str, BinaryIO] = {}
    byte_ranges: dict[str, list[tuple[int, int]]] = {}
    with ExitStack() as stack:
        for _, row in zip(block, rows, strict=True):
            for name, value in row.items():
                array = np.asarray(value)
                if name not in files:
                    (path := directory / f"{name}.npy").touch()
                    files[name] = stack.enter_context(path.open("r+b"))
                    byte_ranges[path.name] = _seek_block(files[name], array, row_count, block)
                files[name].write(array.tobytes())
        for file in files.values():
            file.flush()
            os.fsync(file.fileno())
    checksums = {
        name: [(*byte_range, compute_range_checksum(directory / name, *byte_range)) for byte_range in ranges]
        for name, ranges in byte_ranges.items()
    }
    write_json(directory / f"{block.start}{MARKER_SUFFIX}", add_checksum(checksums))


def is_block_intact(marker: Path) -> bool:
    """Returns whether the arrays beside `marker` still have the header and the rows that it recorded."""
    checksums = read_verified_json(marker)
    try:
        return checksums is not None and all(
            compute_range_checksum(marker.with_name(name), start, stop) == checksum
            for name, ranges in checksums.items()
            for start, stop, checksum in ranges
        )
    except FileNotFoundError:
        return False


def _seek_block(file: BinaryIO, row: np.ndarray, row_count: int, block: range) -> list[tuple[int, int]]:
    """Writes the header, sizes the file and seeks to `block`. Returns the byte ranges of the header and the block."""
    fields = {"descr": row.dtype.str, "fortran_order": False, "shape": (row_count, *row.shape)}
    np.lib.format.write_array_header_1_0(header := BytesIO(), fields)
    offset = file.write(header.getvalue())
    file.truncate(offset + row_count * row.nbytes)
    start = file.seek(offset + block.start * row.nbytes)
    return [(0, offset), (start, start + len(block) * row.nbytes)]
