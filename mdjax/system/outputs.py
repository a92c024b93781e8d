"""The output guard: a command replaces only the files that it wrote itself and that nobody has edited since.

Each output directory has a hidden manifest, with a JSON line for each file that a command wrote there. Lines are only
appended, and before the files are renamed, so neither a crash nor a concurrent command invalidates the manifest.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from mdjax.errors import InputError
from mdjax.system.files import check_local_path, check_writable, write_directory_atomically

MANIFEST = ".mdjax-outputs.jsonl"
RESULT_FILES = ("metrics.json", "predictions.csv", "report.html")


class _Record(NamedTuple):
    name: str
    """Relative to the manifest's directory."""
    command: str
    digest: str
    source: list[str]
    """Digests of the path and the content of the one input that the file was computed from, if it has one."""


def check_output_path(path: Path, command: str, *, input_paths: Iterable[object] = ()) -> None:
    """`check_output_directory` for a single file."""
    check_output_directory(path.parent, command, [path.name], input_paths=input_paths)


def check_output_directory(
    directory: Path,
    command: str,
    names: Iterable[str] = (),
    *,
    input_paths: Iterable[object] = (),
    sources: Mapping[str, Path] | None = None,
) -> None:
    """Raises `InputError` unless `command` may write `names` in `directory`. Call it before computing anything.

    A name that ends in "/" matches every file in that subdirectory. No path among `input_paths` is replaced;
    other values there, such as None, are ignored. `sources` maps a name to the file that it will be computed from.
    """
    check_local_path(directory)
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file. Pass a directory as the output.")
    names = list(names)
    check_writable(directory / max([MANIFEST, *names], key=len))
    if command != "train" and (directory / "run.json").exists() and set(names) & set(RESULT_FILES):
        raise InputError(f"{directory}: is a run, whose results would be overwritten. Pass another output path.")
    paths = [
        path for name in names for path in (_list_files(directory / name) if name.endswith("/") else [directory / name])
    ]
    resolved_inputs = {Path(path).resolve() for path in input_paths if isinstance(path, str | Path)}
    records = _read_manifest(directory)
    for path in paths:
        name = path.relative_to(directory).as_posix()
        if resolved_inputs and path.resolve() in resolved_inputs:
            raise InputError(f"{path}: is also an input, and would be overwritten. Pass another output path.")
        if conflict := _find_conflict(path, command, records[name], (sources or {}).get(name)):
            raise InputError(
                f"{path}: {conflict}, so it is not replaced. Move or delete it, or pass another output path."
            )
    if (directory / MANIFEST).exists() and not os.access(directory / MANIFEST, os.R_OK | os.W_OK):
        raise InputError(f"{directory / MANIFEST}: is read-only. Make it writable, or pass another output path.")


@contextmanager
def write_outputs(
    directory: Path, command: str, *, stale_names: Iterable[str] = (), sources: Mapping[str, Path] | None = None
) -> Iterator[Path]:
    """Yields a temporary directory, whose files are recorded and moved into `directory` if the block succeeds.

    The guard runs again first, as a file may have changed meanwhile. Of `stale_names`, those that `command` could
    replace are deleted.
    """
    sources = sources or {}
    with write_directory_atomically(directory) as temporary_directory:
        yield temporary_directory
        paths = {path.relative_to(temporary_directory).as_posix(): path for path in _list_files(temporary_directory)}
        check_output_directory(directory, command, paths, sources=sources)
        records = _read_manifest(directory)
        for name in set(stale_names) - paths.keys():
            if records[name] and not _find_conflict(directory / name, command, records[name], sources.get(name)):
                (directory / name).unlink(missing_ok=True)
        new_records = [
            _Record(name, command, _compute_digest(path), _identify_source(sources.get(name)))
            for name, path in paths.items()
        ]
        _append_records(directory, [record for record in new_records if records[record.name][-1:] != [record]])


@contextmanager
def write_output(path: Path, command: str) -> Iterator[Path]:
    """`write_outputs` for a single file: yields the temporary path to write to."""
    with write_outputs(path.parent, command) as temporary_directory:
        yield temporary_directory / path.name


def is_replaceable(directory: Path, name: str, command: str) -> bool:
    """Returns whether `name` is absent from `directory`, or is an unedited output of `command`."""
    return _find_conflict(directory / name, command, _read_manifest(directory)[name], None) is None


def list_recorded_names(directory: Path) -> set[str]:
    """Returns the names of the files that any command has written in `directory`."""
    return set(_read_manifest(directory))


def create_source_check() -> Callable[[Path, Path], None]:
    """Returns `check_source(path, source)`, which raises `InputError` if `path` was computed from another file.

    An edited output keeps its source, and a file with no record passes. Each manifest is read once.
    """
    read_manifest = cache(_read_manifest)

    def check_source(path: Path, source: Path) -> None:
        real_path = path.resolve()
        if not real_path.is_file() or not (records := read_manifest(real_path.parent).get(real_path.name)):
            return
        if len(records) > 1:
            digest = _compute_digest(real_path)
            records = [record for record in records if record.digest == digest] or records
        if records[-1].source and not _has_source(records[-1], source):
            raise InputError(
                f"{path}: was computed from another file than {source}. Run `mdjax {records[-1].command}` on that "
                "file with a new output directory. To use this one anyway, copy it to another directory."
            )

    return check_source


def _has_source(record: _Record, source: Path) -> bool:
    return not set(record.source).isdisjoint(_identify_source(source))


def _find_conflict(path: Path, command: str, records: list[_Record], source: Path | None) -> str | None:
    """Returns the reason why `command` must not replace `path`, or None."""
    if path.is_symlink() or not path.is_file():
        return "is not a regular file" if os.path.lexists(path) else None
    if not os.access(path, os.W_OK):
        return "is read-only"
    if path.stat().st_size == 0:
        return None
    if not records:
        return f"has no record of being written by `mdjax {command}`"
    digest = _compute_digest(path)
    if not (matches := [record for record in records if record.digest == digest]):
        return f"was edited after `mdjax {records[-1].command}` wrote it"
    if matches[-1].command != command:
        return f"was written by `mdjax {matches[-1].command}`, not by `mdjax {command}`"
    if source and not _has_source(matches[-1], source):
        return f"was computed from another file than {source}"
    return None


def _list_files(path: Path) -> list[Path]:
    """Returns `path`, or for a directory every file below it, except the manifests of subdirectories."""
    if not path.is_dir():
        return [path]
    return sorted(entry for entry in path.rglob("*") if not entry.is_dir() and entry.name != MANIFEST)


def _compute_digest(path: Path) -> str:
    """Returns the SHA-256 of a PNG's pixels, which an editor keeps when it only saves again, or else of the bytes."""
    if path.suffix == ".png":
        with suppress(OSError, SyntaxError, ValueError, Image.DecompressionBombError), Image.open(path) as image:
            header = f"{image.mode}{image.size}{image.getpalette()}".encode()
            return hashlib.sha256(header + image.tobytes()).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _identify_source(source: Path | None) -> list[str]:
    """A source that was either moved or modified is still the same source. Paths are hashed, as they name patients."""
    if source is None:
        return []
    digests = [hashlib.sha256(bytes(source.resolve())).hexdigest()[:16]]
    with suppress(OSError), source.open("rb") as file:
        digests.append(hashlib.file_digest(file, "sha256").hexdigest()[:16])
    return digests


def _read_manifest(directory: Path) -> defaultdict[str, list[_Record]]:
    """Returns the records by name, oldest first. Skipping a corrupt line can only make the guard stricter."""
    records: defaultdict[str, list[_Record]] = defaultdict(list)
    for line in (directory / MANIFEST).read_bytes().splitlines() if (directory / MANIFEST).is_file() else ():
        with suppress(ValueError, TypeError):
            record = _Record(**json.loads(line))
            records[record.name].append(record)
    return records


def _append_records(directory: Path, records: list[_Record]) -> None:
    if records:
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / MANIFEST).open("ab") as file:
            # The leading newline terminates a line that a full disk truncated.
            file.write("".join(f"\n{json.dumps(record._asdict())}" for record in records).encode())
