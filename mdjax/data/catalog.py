"""Downloads, verifies and extracts the data sets named as in `--data tfds:isic2019`, in the directories of TFDS."""

import hashlib
import logging
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile, ZipFile

from mdjax.data.file_discovery import list_visible_files
from mdjax.data.problems import format_truncated_list
from mdjax.errors import InputError
from mdjax.system.checksums import hash_file
from mdjax.system.files import write_directory_atomically, write_file_atomically

logger = logging.getLogger(__name__)

PREFIX = "tfds:"
ISIC_URL = "https://isic-archive.s3.amazonaws.com/challenges"


class Source(NamedTuple):
    homepage: str
    downloads: tuple[str, ...] = ()
    """Paths relative to `ISIC_URL`."""
    table: str = ""
    """For a data set that the user must download: a pattern for the name of its label table."""


_ISIC_HOMEPAGE = "https://challenge.isic-archive.com/data/"
# The first config of a data set is its default.
SOURCES = {
    "isic2018/task3": Source(
        _ISIC_HOMEPAGE,
        (
            "2018/ISIC2018_Task3_Training_Input.zip",
            "2018/ISIC2018_Task3_Training_GroundTruth.zip",
            "2018/ISIC2018_Task3_Training_LesionGroupings.csv",
        ),
    ),
    "isic2018/task1": Source(
        _ISIC_HOMEPAGE, ("2018/ISIC2018_Task1-2_Training_Input.zip", "2018/ISIC2018_Task1_Training_GroundTruth.zip")
    ),
    "isic2019": Source(
        _ISIC_HOMEPAGE,
        (
            "2019/ISIC_2019_Training_Input.zip",
            "2019/ISIC_2019_Training_GroundTruth.csv",
            "2019/ISIC_2019_Training_Metadata.csv",
        ),
    ),
    "ham10000": Source("https://doi.org/10.7910/DVN/DBW86T", table=r"HAM10000_metadata(\.csv|\.tab)?"),
    "derm7pt": Source("https://derm.cs.sfu.ca", table=r"meta\.csv"),
    "ph2": Source("https://www.fc.up.pt/addi/ph2%20database.html", table=r"PH2_dataset\.xlsx"),
}

# Keyed by file name, so that they also apply to a mirror.
KNOWN_SHA256 = {
    "ISIC_2019_Training_GroundTruth.csv": "aa88e9638fe4df9ef330dc4ba22fa4bd475c44af692fffb870c73091ab25cdcd",
    "ISIC_2019_Training_Input.zip": "5075020b720c8f1b9b7f3ff85326c55ce0435e5906c41fbd338994feef886df1",
    "ISIC_2019_Training_Metadata.csv": "d93994a8ed201d474de9a7af7e17ec30929cbc4a5220659ecbde17cbe83e9316",
}

# Maps URLs to the paths of the downloaded files.
DownloadFunction = Callable[[list[str]], list[Path]]


def resolve_dataset(data: str | Path) -> Path:
    """Returns `data` as a path. `tfds:NAME` resolves to the publisher's original files, so no copy can go stale."""
    if not str(data).startswith(PREFIX):
        return Path(data)
    name = Path(data).as_posix().removeprefix(PREFIX).lower()
    key = next((key for key in SOURCES if name in (key, key.split("/")[0])), None)
    if key is None:
        raise InputError(f"{data}: is not a known data set. Choose from {', '.join(SOURCES)}.")
    _require_tfds()
    root = get_tfds_directory()
    return locate_dataset(key, root, lambda urls: _download_urls(urls, root / "downloads", key.split("/")[0]))


def locate_dataset(key: str, root: Path, download: DownloadFunction, manual_dir: Path | None = None) -> Path:
    """Returns the path that `read_examples` takes for a key of `SOURCES`. `manual_dir` is saved for later calls."""
    source, record_path = SOURCES[key], get_dataset_directory(root, key) / "manual_dir.txt"
    saved_directory = Path(record_path.read_text(encoding="utf-8")) if record_path.is_file() else None
    default_directory = (
        saved_directory if saved_directory and saved_directory.is_dir() else root / "downloads" / "manual"
    )
    directory = Path(manual_dir or default_directory).expanduser().absolute()
    path = (
        _stage_source(key, root, directory, download) if source.downloads else _find_label_table(source, directory, key)
    )
    if manual_dir and directory != saved_directory:
        with write_file_atomically(record_path) as temporary_path:
            temporary_path.write_text(str(directory), encoding="utf-8")
    return path


def get_tfds_directory() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def get_dataset_directory(root: Path, key: str) -> Path:
    return root / "mdjax" / key


def compute_stamp(paths: Iterable[str | Path]) -> str:
    """Returns a hash that changes whenever one of `paths` is written, even by a tool that preserves its mtime."""
    stats = [(str(path), (stat := Path(path).stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in paths]
    return hashlib.sha256(repr(stats).encode()).hexdigest()[:16]


def import_tfds() -> Any:
    """Imports TFDS with its lookup of prepared copies disabled, as Google Cloud Storage has none of these."""
    _require_tfds()
    import tensorflow_datasets as tfds

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds


def _require_tfds() -> None:
    if find_spec("tensorflow_datasets") is None:
        raise InputError(
            f"{PREFIX}NAME needs tensorflow-datasets, which needs Python 3.14: TensorFlow has no build for 3.15. "
            "Install mdjax on Python 3.14, or download the data set and pass its directory."
        )


def _find_label_table(source: Source, directory: Path, key: str) -> Path:
    tables = [file for file in list_visible_files(directory) if re.fullmatch(source.table, file.name, re.IGNORECASE)]
    if not tables:
        raise InputError(
            f"{PREFIX}{key}: is not in {directory}. Download it from {source.homepage} and extract it there."
        )
    if len({table.parent for table in tables}) > 1:
        raise InputError(f"{PREFIX}{key}: could be any of {format_truncated_list(tables)}. Keep one, or give its path.")
    return tables[0]


def _stage_source(key: str, root: Path, manual_directory: Path, download: DownloadFunction) -> Path:
    """Downloads and verifies only the files that `manual_directory` lacks. The user may edit the others."""
    base_url, manual_files, urls = (os.environ.get("MDJAX_ISIC_URL") or ISIC_URL).rstrip("/"), {}, {}
    for relative_url in SOURCES[key].downloads:
        name = relative_url.split("/")[-1]
        candidates = manual_directory / name.removesuffix(".zip"), manual_directory / name
        if path := next(filter(Path.exists, candidates), None):
            manual_files[path.name] = path
        else:
            urls[name] = f"{base_url}/{relative_url}"
    downloads = dict(zip(urls, download(list(urls.values())) if urls else [], strict=True))

    def verify_file(name: str) -> None:
        if name in downloads:
            _verify_download(name, downloads[name], get_dataset_directory(root, key))

    return _stage_files(manual_files | downloads, root / "downloads" / "extracted", key.replace("/", "-"), verify_file)


def _download_urls(urls: list[str], directory: Path, name: str) -> list[Path]:
    tfds = import_tfds()
    try:
        return list(map(Path, tfds.download.DownloadManager(download_dir=directory, dataset_name=name).download(urls)))
    except (OSError, tfds.download.DownloadError) as error:
        raise InputError(
            f"{PREFIX}{name}: cannot be downloaded ({error}). Try again, or put its files in {directory / 'manual'}."
        ) from error


def _verify_download(name: str, path: Path, pin_directory: Path) -> None:
    """Raises `InputError` unless `path` has the SHA-256 of the published file `name`.

    For a name that is not in `KNOWN_SHA256`, the first download's checksum is pinned in `pin_directory`.
    """
    actual, pin_path = hash_file(path), pin_directory / f"{name}.sha256"
    if name not in KNOWN_SHA256 and not pin_path.is_file():
        with write_file_atomically(pin_path) as temporary_path:
            temporary_path.write_text(actual, encoding="ascii")
    expected = KNOWN_SHA256.get(name) or pin_path.read_text(encoding="ascii")
    if actual != expected:
        raise InputError(
            f"{path}: expected SHA-256 {expected}, got {actual}. Delete the file to download it again. "
            f"To use it as it is, put it in the manual directory as {name}."
        )


def _stage_files(files: Mapping[str, Path], parent: Path, prefix: str, verify_file: Callable[[str], None]) -> Path:
    """Returns a directory under `parent` with the current content of `files`, each under its name.

    `verify_file` is called with the name of each table, and of each archive that is new or has changed.
    """
    archives = {name: path for name, path in files.items() if name.endswith(".zip")}
    # TFDS would reuse its extracted files after the archive has changed.
    version = hashlib.sha256(repr([sorted(files.items()), compute_stamp(archives.values())]).encode()).hexdigest()[:16]
    if not (directory := parent / f"{prefix}-{version}").is_dir():
        with write_directory_atomically(directory) as temporary_directory:
            for name, path in archives.items():
                _extract_archive(name, path, temporary_directory)
                verify_file(name)  # After extraction, so that the checksum of a corrupt archive is never pinned.
    for name, path in files.items():
        if path.is_dir():
            _mirror_directory(path, directory / name)
        elif name not in archives:
            verify_file(name)
            _mirror_file(path, directory / name)
    return directory


def _extract_archive(name: str, path: Path, parent: Path) -> None:
    logger.info(f"Extracting {name}.")
    try:
        with ZipFile(path) as archive:
            archive.extractall(parent / name.removesuffix(".zip"))
    except BadZipFile as error:
        raise InputError(f"{path}: is corrupt: {error}. Delete it to download it again.") from error


def _mirror_file(source: Path, target: Path) -> None:
    content = source.read_bytes()
    if not target.is_file() or target.read_bytes() != content:
        with write_file_atomically(target) as temporary_path:
            temporary_path.write_bytes(content)


def _mirror_directory(source: Path, target: Path) -> None:
    """Links `target` to `source`, or keeps a copy without permission to link, as is usual on Windows."""
    with suppress(OSError):
        target.symlink_to(source.absolute(), target_is_directory=True)
    if target.is_symlink():
        return
    stamp_path = target / f".stamp-{compute_stamp(list_visible_files(source))}"
    if not stamp_path.exists():
        if target.exists():
            shutil.rmtree(target)
        shutil.copytree(source, target)
        stamp_path.touch()
