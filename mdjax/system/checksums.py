"""Checksums against accidental corruption. They are CRC-32, for speed, and do not authenticate anything.

An I/O error propagates as `OSError`: it is no evidence that a file is corrupt.
"""

import hashlib
import json
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from mdjax.errors import InputError
from mdjax.system.files import get_file_version, write_json

CHECKSUMS_FILE = "checksums.json"
CHUNK_BYTES = 2**25
"""Chunks are hashed in parallel. The size is part of the file formats."""
_BUFFER_BYTES = 2**20
_checksums_by_version: dict[tuple[int, ...], str] = {}


def compute_range_checksum(path: Path, start: int, stop: int) -> int:
    """Returns the CRC-32 of the bytes of `path` from `start` to `stop`, or to the end of a shorter file."""
    checksum = 0
    with path.open("rb") as file:
        file.seek(start)
        for offset in range(start, stop, _BUFFER_BYTES):
            checksum = zlib.crc32(file.read(min(_BUFFER_BYTES, stop - offset)), checksum)
    return checksum


def compute_file_checksum(path: Path) -> str:
    """Returns a checksum of the size of `path` and of the CRC-32 of each chunk."""
    size = path.stat().st_size
    with ThreadPoolExecutor() as pool:
        chunks = pool.map(
            lambda start: compute_range_checksum(path, start, min(start + CHUNK_BYTES, size)),
            range(0, size, CHUNK_BYTES),
        )
        return compute_json_checksum([size, *chunks])


def compute_json_checksum(content: Any) -> str:
    """Returns the CRC-32 of `content` as canonical JSON, so formatting and key order do not affect it."""
    return f"{zlib.crc32(json.dumps(content, sort_keys=True).encode()):08x}"


def add_checksum(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `fields` with the key "checksum", which covers all the others."""
    return {**fields, "checksum": compute_json_checksum(fields)}


def has_valid_checksum(fields: Mapping[str, Any]) -> bool:
    return fields == add_checksum({name: value for name, value in fields.items() if name != "checksum"})


def read_verified_json(path: Path) -> dict[str, Any] | None:
    """Returns the fields that were passed to `add_checksum`, or None if the file is missing or corrupt."""
    try:
        fields = dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return {name: value for name, value in fields.items() if name != "checksum"} if has_valid_checksum(fields) else None


def write_checksums(directory: Path, paths: Iterable[Path]) -> None:
    """Writes `checksums.json` in `directory`, for those of `paths` below it that are files."""
    checksums = {path.relative_to(directory).as_posix(): _get_cached_checksum(path) for path in paths if path.is_file()}
    write_json(directory / CHECKSUMS_FILE, add_checksum(checksums))


def find_corrupt_file(directory: Path) -> Path | None:
    """Returns a file that is missing or differs from `checksums.json`, which may be that file itself."""
    if (checksums := read_verified_json(directory / CHECKSUMS_FILE)) is None:
        return directory / CHECKSUMS_FILE
    for name, checksum in checksums.items():
        try:
            if _get_cached_checksum(directory / name) != checksum:
                return directory / name
        except FileNotFoundError:
            return directory / name
    return None


def _get_cached_checksum(path: Path) -> str:
    """`compute_file_checksum`, once per process while a large file is unchanged, even if its directory is renamed."""
    # A small file is cheap to hash, and could change within the resolution of its timestamps.
    if path.stat().st_size < _BUFFER_BYTES:
        return compute_file_checksum(path)
    if (version := get_file_version(path)) not in _checksums_by_version:
        _checksums_by_version[version] = compute_file_checksum(path)
    return _checksums_by_version[version]


def hash_file(path: str | Path) -> str:
    """Returns the SHA-256 of a file's bytes, in hex."""
    try:
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from error
