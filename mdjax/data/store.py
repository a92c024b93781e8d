"""A disk cache of arrays, keyed by a hash of everything that they depend on.

An entry is filled in blocks. They are sharded over hosts, and a killed process loses only its current block.
A complete entry has checksums, and is recomputed if they do not match.
"""

import logging
import mmap
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from filelock import FileLock

from mdjax.data.blocks import MARKER_SUFFIX, Row, is_block_intact, write_block
from mdjax.data.keys import compute_content_key
from mdjax.system import hosts
from mdjax.system.checksums import find_corrupt_file, write_checksums
from mdjax.system.console import track_progress
from mdjax.system.files import read_versioned_json, write_json

logger = logging.getLogger(__name__)

FORMAT = 1
BLOCK_SIZE = 256

Producer = Callable[[Sequence[int]], Iterable[Row]]
"""Maps row indices to those rows, in order."""


class Entry(NamedTuple):
    key: Any
    """Identifies the entry in the `depends_on` of another."""
    arrays: dict[str, np.ndarray]
    """Memory-mapped."""

    @property
    def array(self) -> np.ndarray:
        """The array of an entry that has exactly one."""
        (array,) = self.arrays.values()
        return array


def read_rows(array: np.ndarray, indices: Any) -> np.ndarray:
    """Returns a copy of `array[indices]`, and releases the mapped pages so that RSS does not grow to the file size."""
    rows = np.take(np.asarray(array), indices, axis=0)
    if isinstance(array.base, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        array.base.madvise(mmap.MADV_DONTNEED)
    return rows


@dataclass(frozen=True)
class Store:
    directory: Path

    def __post_init__(self) -> None:
        if (path := self.directory / "store.json").exists():
            read_versioned_json(path, FORMAT)
        elif hosts.is_primary_host():
            write_json(path, {"format": FORMAT})

    def get(self, kind: str, depends_on: Any, count: int, produce: Producer) -> Entry:
        """Returns the entry with `count` stacked rows, and calls `produce` for the missing ones. `kind` is for logs."""
        key = compute_content_key(depends_on)
        with self.lock_entry(key) as is_missing:
            if is_missing:
                self._write_entry(kind, self.directory / key, count, produce)
        return Entry(key, _load_arrays(self.directory / key))

    @contextmanager
    def lock_entry(self, key: str) -> Iterator[bool]:
        """Yields whether the entry is missing or corrupt. If so, the caller must write it with its checksums.

        Other runs that share the store block until the context exits.
        """
        entry = self.directory / key
        if not hosts.is_true_on_any_host(hosts.is_primary_host() and find_corrupt_file(entry) is not None):
            yield False
            return
        with FileLock(self.directory / ".locks" / key) if hosts.is_primary_host() else nullcontext():
            corrupt_file = find_corrupt_file(entry) if hosts.is_primary_host() else None
            if corrupt_file and entry.exists():
                logger.info(f"{corrupt_file} is corrupt or missing, so its store entry is computed again.")
                shutil.rmtree(entry)
            yield hosts.is_true_on_any_host(corrupt_file is not None)
            hosts.synchronize_hosts()

    def _write_entry(self, kind: str, entry: Path, count: int, produce: Producer) -> None:
        """Writes the entry. Each host has separate files, as network file systems lose concurrent writes."""
        temporary_directory = entry.with_suffix(".unfinished")
        (host_directory := temporary_directory / str(jax.process_index())).mkdir(parents=True, exist_ok=True)
        blocks = {start: range(start, min(start + BLOCK_SIZE, count)) for start in range(0, count, BLOCK_SIZE)}
        for marker in _list_markers(temporary_directory) if hosts.is_primary_host() else ():
            if not is_block_intact(marker):
                marker.unlink()
        hosts.synchronize_hosts()
        complete_starts = {int(marker.stem) for marker in _list_markers(temporary_directory)}
        missing_blocks = [blocks[start] for start in hosts.get_host_shard(list(blocks)) if start not in complete_starts]
        if indices := [index for block in missing_blocks for index in block]:
            prefix = "" if len(indices) == count else f"{len(indices):,} of "
            logger.info(f"Computing {kind} for {prefix}{count:,} images.")
            rows = (row for _, row in zip(indices, track_progress(produce(indices), kind, len(indices)), strict=True))
            for block in missing_blocks:
                write_block(host_directory, count, block, islice(rows, len(block)))
            next(rows, None)  # Exhausts the producer and its progress bar.
        hosts.synchronize_hosts()
        if hosts.is_primary_host():
            for marker in [path for path in _list_markers(temporary_directory) if path.parent != host_directory]:
                block = blocks[int(marker.stem)]
                write_block(host_directory, count, block, _read_block(marker.parent, block))
            write_checksums(host_directory, host_directory.glob("*.npy"))
            host_directory.rename(entry)
            shutil.rmtree(temporary_directory)
            for marker in list(entry.glob(f"*{MARKER_SUFFIX}")):
                marker.unlink()


def _list_markers(temporary_directory: Path) -> list[Path]:
    return list(temporary_directory.glob(f"*/*{MARKER_SUFFIX}"))


def _read_block(directory: Path, block: range) -> Iterator[Row]:
    arrays = _load_arrays(directory)
    return ({name: read_rows(array, index) for name, array in arrays.items()} for index in block)


def _load_arrays(directory: Path) -> dict[str, np.ndarray]:
    """Memory-maps the arrays in `directory`. Skips hidden files, which macOS adds on network shares."""
    return {file.stem: np.load(file, mmap_mode="r") for file in directory.glob("[!.]*.npy")}
