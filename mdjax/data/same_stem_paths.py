"""Selects among files of one name by their directories, with indexes that keep lookups fast."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache
from itertools import chain, takewhile
from pathlib import Path, PureWindowsPath

from mdjax.data.file_discovery import PUBLIC_ID, get_name_key, normalize_text

Directories = tuple[str, ...]

# Such a directory identifies no patient, class or split, so it may be renamed when data moves between machines.
_GENERIC_DIRECTORY = re.compile(
    r"((all|raw|jpe?g|png)[-_ ]?)?(images?|imgs?|photos?|pictures?|pics|files|data|dataset)([-_ ]part[-_ ]?\d+)?"
    r"|jpe?g|png|dicom|default|masks?"
)


class _DirectoryTree:
    """The directories of all indexed files. `root` defaults to their common ancestor."""

    def __init__(self, paths: list[Path], root: Path | None) -> None:
        self._paths, self._root = paths, root

    @cached_property
    def common_depth(self) -> int:
        return _count_common_prefix(self._directories)

    @cached_property
    def root_depth(self) -> int:
        return self.common_depth if self._root is None else len(_get_directories(self._root / "file"))

    @cached_property
    def names(self) -> set[str]:
        return {name for directories in self._directories for name in directories[self.root_depth :]}

    @cached_property
    def _directories(self) -> set[Directories]:
        return set(map(_get_directories, self._paths))


class SameStemPaths:
    """Files of one name. There may be thousands, as when each patient's directory has a 1.jpg."""

    def __init__(self, tree: _DirectoryTree) -> None:
        self.paths: list[Path] = []
        self._tree = tree
        self._nearest: dict[frozenset[str], list[Path]] = {}

    def match_path(self, name: str) -> list[Path]:
        """Returns the files that `name` may refer to. The list is shared, and must not be modified.

        A relative `name`, such as clinic-b/0007, must be a suffix of the file's path. An absolute one may come from
        another machine: the longest suffix matches, unless the rest of the file's path within the data set conflicts.
        """
        table_path = PureWindowsPath(name)  # Splits at both / and \.
        directories = tuple(map(normalize_text, table_path.parts[bool(table_path.anchor) : -1]))
        if not directories:
            return self.paths
        if (exact := self._by_suffix.get(directories, [])) or not table_path.anchor:
            return exact
        return self._match_foreign_path(directories) or (self.paths if PUBLIC_ID.match(table_path.name) else [])

    def find_nearest(self, other: Path) -> list[Path]:
        """Returns the files that share the most directory names with `other`."""
        if len(self.paths) < 2:
            return self.paths
        shared = frozenset(name for name in _get_directories(other) if name in self._by_directory)
        if shared not in self._nearest:
            self._nearest[shared] = self._find_max_overlap(shared)
        return self._nearest[shared]

    def _find_max_overlap(self, names: frozenset[str]) -> list[Path]:
        groups = sorted((paths for name in names if len(paths := self._by_directory[name]) < len(self.paths)), key=len)
        # A file that shares every name is among the few that share the rarest, which avoids counting over all files.
        if groups and (best := [path for path in groups[0] if names.issubset(_get_directories(path))]):
            return best
        counts = Counter(chain(*groups))
        max_count = max(counts.values(), default=0)
        return [path for path in self.paths if counts[path] == max_count]

    def _match_foreign_path(self, directories: Directories) -> list[Path]:
        specific = _remove_generic(directories)
        for start in range(len(specific) + 1):
            unmatched = specific[start - 1] if start else ""
            matches = self._by_relative_path.get(specific[start:], {})
            if compatible := [
                paths for parent, paths in matches.items() if not _differ_only_in_number(parent, unmatched)
            ]:
                # If the data set has the unmatched directory too, the row names a file that is missing from it.
                return [] if unmatched in self._tree.names else self._prefer_literal(compatible, directories)
        return []

    def _prefer_literal(self, groups: list[list[Path]], directories: Directories) -> list[Path]:
        """Breaks a tie between generic directories, such as images/ and masks/, by the longest literal suffix."""
        paths = list(chain(*groups)) if len(groups) > 1 else groups[0]
        lengths = [_count_common_prefix([_get_directories(path)[::-1], directories[::-1]]) for path in paths]
        longest = max(lengths)
        return [path for path, length in zip(paths, lengths, strict=True) if length == longest]

    @cached_property
    def _by_suffix(self) -> dict[Directories, list[Path]]:
        index = defaultdict(list)
        for path in self.paths:
            directories = _get_directories(path)
            for start in range(len(directories)):
                index[directories[start:]].append(path)
        return index

    @cached_property
    def _by_relative_path(self) -> dict[Directories, dict[str, list[Path]]]:
        """By the specific directories below the root, then by the directory above those.

        Directories that all files share may be left out of a key, as long as one remains.
        """
        index: dict[Directories, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for path in self.paths:
            directories, root_depth = _get_directories(path), self._tree.root_depth
            depths = range(root_depth, max(root_depth, self._tree.common_depth) + 1)
            keys = {_remove_generic(directories[depth:]): depth for depth in depths}
            for key, depth in keys.items():
                if key or len(keys) == 1:
                    index[key][("", *_remove_generic(directories[:depth]))[-1]].append(path)
        return index

    @cached_property
    def _by_directory(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in self.paths:
            for name in set(_get_directories(path)):
                index[name].append(path)
        return index


def group_by_name_key(
    paths: Iterable[Path],
    key: Callable[[Path], str] = lambda path: get_name_key(path.name),
    *,
    root: Path | None = None,
) -> dict[str, SameStemPaths]:
    """Indexes `paths` of the data set at `root` by `key`. A name that no file has gives no paths."""
    paths = list(paths)
    tree = _DirectoryTree(paths, root)
    index: dict[str, SameStemPaths] = defaultdict(lambda: SameStemPaths(tree))
    for path in paths:
        index[key(path)].paths.append(path)
    return index


def _get_directories(path: Path) -> Directories:
    return _normalize_directories(path.absolute().parts[1:-1])


@lru_cache(maxsize=2**16)
def _normalize_directories(parts: Directories) -> Directories:
    return tuple(map(normalize_text, parts))


def _count_common_prefix(paths: Iterable[Directories]) -> int:
    return len(list(takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))))


def _remove_generic(directories: Directories) -> Directories:
    return tuple(name for name in directories if not _GENERIC_DIRECTORY.fullmatch(name))


def _differ_only_in_number(first: str, second: str) -> bool:
    """Returns whether two directory names differ only in a number, as those of two patients do."""
    return first != second and re.sub(r"\d+", "0", first) == re.sub(r"\d+", "0", second)
