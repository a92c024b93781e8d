"""Atomic writes of files and directories, and the JSON and CSV formats."""

import csv
import json
import os
import re
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mdjax.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

TEMPORARY_PREFIX = ".partial-"
FORMULA_PATTERN = r"\s*[=+\-@\t\r]"
"""The start of a cell that a spreadsheet evaluates."""


def check_local_path(path: Path) -> None:
    """Raises `InputError` for a URL, which `Path` reads as a relative directory such as `gs:`."""
    if path.parts and re.fullmatch(r"[A-Za-z][A-Za-z0-9+.-]+:", scheme := path.parts[0]):
        raise InputError(
            f"{scheme}//{'/'.join(path.parts[1:])} is a URL, but mdjax needs a file system with memory mapping and "
            "locks. Mount the bucket, for example with gcsfuse, and pass the mounted path."
        )


def get_file_version(file: Path | int) -> tuple[int, ...]:
    """Returns a value that changes when `file`, a path or a descriptor, is modified or replaced."""
    status = os.stat(file)  # noqa: PTH116
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns


def check_writable(target: Path) -> None:
    """Raises `InputError` unless a file can be created at `target`. Leaves nothing on disk."""
    try:
        with _create_temporary_directory(target) as temporary_directory:
            # The same names as `target`, since the file system may reject one of them.
            missing_names = target.absolute().parts[len(temporary_directory.parts) - 1 :]
            probe = temporary_directory.joinpath(*(name for name in missing_names if name != ".."))
            probe.parent.mkdir(parents=True, exist_ok=True)
            probe.write_bytes(b"\0")
    except OSError as error:
        raise InputError(f"{target.parent}: cannot write there: {error.strerror}. Pass another output path.") from error


@contextmanager
def _exit_on_signals() -> Iterator[None]:
    """Raises `SystemExit` for termination signals that have no handler, so that context managers clean up."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP") and is_main_thread]
    unhandled = [member for member in signals if signal.getsignal(member) == signal.SIG_DFL]
    for signal_number in unhandled:
        signal.signal(signal_number, lambda received, _: sys.exit(128 + received))
    try:
        yield
    finally:
        for signal_number in unhandled:
            signal.signal(signal_number, signal.SIG_DFL)


@contextmanager
def _create_temporary_directory(target: Path) -> Iterator[Path]:
    """Yields a temporary directory on the file system of `target`, so that moving a file there is a rename."""
    check_local_path(target)
    parent = next(directory for directory in target.absolute().parents if os.path.lexists(directory))
    if not parent.is_dir():
        raise InputError(f"{target}: cannot write there, because {parent} is a file.")
    with _exit_on_signals(), tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=parent) as temporary_directory:
        yield Path(temporary_directory)


def require_file_path(target: Path, *, suffix: str) -> None:
    """Raises `InputError` unless `target` has `suffix`, so that a typo such as `-o *.jpg` overwrites no image."""
    if target.is_dir() or target.suffix.lower() != suffix.lower():
        raise InputError(f"{target}: the output must be a {suffix} file.")


@contextmanager
def write_file_atomically(target: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `target` if the block succeeds."""
    require_file_path(target, suffix=target.suffix)
    with _create_temporary_directory(target) as temporary_directory:
        yield temporary_directory / target.name
        with (temporary_directory / target.name).open("r+b") as file:
            os.fsync(file.fileno())  # After a power failure, a renamed file could otherwise be empty.
        target.parent.mkdir(parents=True, exist_ok=True)
        (temporary_directory / target.name).replace(target)


@contextmanager
def write_directory_atomically(target: Path, *, stale_names: Iterable[str] = ()) -> Iterator[Path]:
    """Yields a temporary directory, whose entries move into `target` if the block succeeds.

    Other entries of `target` are kept, except the files in `stale_names`.
    """
    if target.exists() and not target.is_dir():
        raise InputError(f"{target} is a file. Pass a directory as the output.")
    with _create_temporary_directory(target / "entry") as temporary_directory:
        (staging_directory := temporary_directory / "new").mkdir()
        yield staging_directory
        for name in stale_names:
            (target / name).unlink(missing_ok=True)
        target.parent.mkdir(parents=True, exist_ok=True)
        _merge_into(staging_directory, target)


def _merge_into(source: Path, target: Path) -> None:
    """Moves `source` to `target`. A directory that exists keeps its other entries."""
    if source.is_dir() and target.is_dir():
        for entry in list(source.iterdir()):
            _merge_into(entry, target / entry.name)
    else:
        source.replace(target)


def write_json(path: Path, content: Any) -> None:
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_versioned_json(path: Path, max_format: int) -> dict[str, Any]:
    """Returns the fields of a JSON file other than "format", which must be at most `max_format`."""
    try:
        fields = dict(json.loads(path.read_text(encoding="utf-8")))
        is_newer = (stored_format := fields.pop("format")) > max_format
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path}: is corrupt: {error!r}.") from error
    if is_newer:
        raise InputError(
            f"{path}: is from a newer mdjax: its format is {stored_format}, above {max_format}. Upgrade mdjax."
        )
    return fields


def write_csv(path: Path, table: "pd.DataFrame") -> None:
    """Writes `table` so that no spreadsheet evaluates its text.

    A cell that starts like a formula gets a leading apostrophe. A cell with any character that a reader may split at,
    such as a semicolon, is quoted.
    """
    text = table.replace(f"^({FORMULA_PATTERN})", r"'\1", regex=True).to_csv(index=False, lineterminator="\r\n")
    with (
        write_file_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        file.writelines(",".join(map(_quote_cell, row)) + "\n" for row in csv.reader(StringIO(text, newline="")))


def _quote_cell(cell: str) -> str:
    return cell if re.fullmatch(r"[\w./+-]*", cell) else '"' + cell.replace('"', '""') + '"'
