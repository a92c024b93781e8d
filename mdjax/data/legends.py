"""Reads the legends that annotation tools export beside their masks, and interprets class names."""

import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mdjax.errors import InputError

MAX_LEGEND_BYTES = 2**16
# Exports keep the legend in the masks' directory or up to two levels above it.
_SEARCH_DEPTH = 3
# An entry has a name and either a color or a pixel value. Without either, its value is its line index.
_ENTRY_PATTERNS = {
    "labelmap.txt": r"(?P<name>[^#:][^:]*):(?P<color>\d+, ?\d+, ?\d+)(:.*)?",  # CVAT, Pascal VOC
    "label_colors.txt": r"(?P<color>\d+\s+\d+\s+\d+)\s+(?P<name>.+)",  # CamVid
    "_classes.csv": r"(?P<value>\d+)\s*,\s*(?P<name>[^,]+)",  # Roboflow
    "class_names.txt": r"(?P<name>.+)",  # LabelMe
}
LEGEND_FILE_NAMES = frozenset(_ENTRY_PATTERNS)
_BACKGROUND = re.compile(
    r"background|bg|void|ignored?|unlabell?ed|((healthy|normal|perilesional) )?skin|no[nt]? ?lesion"
    r"|(.* )?(ruler|scale|hair|marker|marking|ink|pen|bubble|gel|patch|sticker|frame|vignette|art[ie]fact)s?( .*)?"
    r"|(.* )?(around|surrounding|outside|without)( the)? lesion|lesion free( .*)?"
)
_EXPLICIT_BACKGROUND = re.compile(r"no[nt]? ?lesion|art[ie]fact .*")
_LESION = re.compile(
    r"(.* )?((skin)?l[eä]si[oó]n|lésion|mole|na?ev(us|i)|melanoma|tumou?r|cancer|carcinoma|keratosis|dermatofibroma"
    r"|benign|malignant|foreground|mel|nv|bcc|scc|akiec|bkl|df|vasc)s?( .*)?"
)


class Legend(NamedTuple):
    path: Path
    names: dict[int, str]
    """Class names by packed 0xRRGGBB color if `is_by_color`, and otherwise by pixel value."""
    is_by_color: bool


def find_legend(mask_path: Path) -> Legend | None:
    """Returns the legend nearest to the mask at `mask_path`, if there is one."""
    for directory in mask_path.absolute().parents[:_SEARCH_DEPTH]:
        for name in _ENTRY_PATTERNS:
            if (path := directory / name).is_file() and (legend := _parse_legend(path, _read_prefix(path))):
                return legend
    return None


def is_lesion_class(name: str, all_names: frozenset[str], source: object) -> bool:
    """Returns whether the class `name` marks the lesion. A sole foreground class does, whatever it is called.

    Raises InputError for an unknown name among others: it may be a structure within the lesion, or lie outside it.
    Also raises for a name of both kinds: "lesion with hair" is lesion, but "lesion marker" is not.
    """
    words = _normalize_name(name)
    is_lesion = bool(_LESION.fullmatch(words))
    if _BACKGROUND.fullmatch(words):
        if not is_lesion or _EXPLICIT_BACKGROUND.fullmatch(words):
            return False
        new_names = '"lesion" or "artifact"'
    elif is_lesion or sum(not _BACKGROUND.fullmatch(_normalize_name(other)) for other in all_names) == 1:
        return True
    else:
        new_names = f'"lesion {name}" or "artifact {name}"'
    raise InputError(
        f'{source}: cannot tell whether the class "{name}" is part of the lesion. Rename it to {new_names}.'
    )


def _normalize_name(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", name.casefold()))


def _read_prefix(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_LEGEND_BYTES)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}. Check the path and its permissions.") from error


@lru_cache(maxsize=16)
def _parse_legend(path: Path, content: bytes) -> Legend | None:
    """Returns None for other files of these names, such as Roboflow's `_classes.csv` of image labels."""
    lines = [line.strip() for line in content.decode("utf-8-sig", "replace").splitlines() if line.strip()]
    if path.suffix == ".csv" and not (lines and lines[0].casefold().startswith("pixel value")):
        return None
    entries = [match.groupdict() for line in lines if (match := re.fullmatch(_ENTRY_PATTERNS[path.name], line))]
    names = {}
    for index, entry in enumerate(entries):
        if "color" in entry:
            red, green, blue = map(int, re.findall(r"\d{1,9}", entry["color"])[:3])
            names[red << 16 | green << 8 | blue] = entry["name"]
        else:
            names[int(entry.get("value", str(index))[:9])] = entry["name"]
    # A class_names.txt that does not start with LabelMe's background lists a classifier's labels.
    if not entries or (path.name == "class_names.txt" and not _BACKGROUND.fullmatch(_normalize_name(names[0]))):
        return None
    # 0 is the background whatever its name, unless the legend gives that role to another value.
    if not any(_normalize_name(name) == "background" for key, name in names.items() if key != 0):
        names[0] = "background"
    return Legend(path, names, "color" in entries[0])
