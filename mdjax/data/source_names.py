"""Infers from a file name which image it was derived from, as `mole_7` for `mole_7_jpg.rf.<hash>.jpg`."""

import re

import pandas as pd

from mdjax.data.file_discovery import get_name_key

PUBLIC_ID = r"(?:isic|ham|bcn|msk\w*|il|ip)_\d{7}|imd\d{3}|derm7pt_\d+"
"""Matches the case-folded ids that mean the same in every data set."""

_PUBLIC_IMAGE_ID = re.compile(r"(?<![a-z])isic_\d{7}(?!\d)")
_EXTENSION = r"(?:jpe?g|png|bmp|tiff?|webp|heic)"
_EXPORTS = (
    re.compile(rf"(.+?)(?:[_-]{_EXTENSION})*[._-]rf[._-][0-9a-f]{{16,}}"),  # Roboflow
    re.compile(rf".+?_original_(.+)\.{_EXTENSION}_[0-9a-f-]{{36}}"),  # Augmentor
)
_EDIT = (
    r"aug(?:mented|mentation)?|[hv]?flip(?:ped)?(?:[ _-]?(?:[hvxy]|lr|ud|tb|horizontal|vertical))?|mirror(?:ed)?"
    r"|crop(?:ped)?|zoom(?:ed)?|shear(?:ed)?|shift(?:ed)?|blur(?:red)?|nois[ey]|bright(?:ness)?|contrast|gr[ae]y(?:scale)?"
    r"|edit(?:ed)?|orig(?:inal)?|compressed|thumb(?:nail)?|small|dup(?:licate)?|copy|kopie|copie|copia"
)
_SIZED_EDIT = r"rot(?:ated?|ation)?|resized?|scaled|downsampled|downscaled"
# Longer counters number unrelated images, as in `set1_aug_0042`. So does the `(2)` of `nevus (2)`.
_AFFIX = re.compile(
    rf"(?:[ _.-]+(?:{_EDIT})(?:[ _-]?\d{{1,2}}| \(\d+\))?|[ _.-]+(?:{_SIZED_EDIT})(?:[ _-]{{0,2}}\d{{1,3}})?"
    rf"|[_-]\d{{2,4}}x\d{{2,4}}|(?<=\d{{3}}) ?\(\d\)|\.{_EXTENSION})$|^copy (?:\(\d+\) )?of "
)


def parse_source_name(stem: str) -> str:
    """Returns the case-folded `stem` without the affixes that exports, augmentation and copying add.

    >>> [parse_source_name(stem) for stem in ("img_7_rot90 - copy", "aug_isic_0024309_3", "img_7", "nevus_aug_7")]
    ['img_7', 'isic_0024309', 'img_7', 'nevus_aug_7']
    """
    if public_id := _PUBLIC_IMAGE_ID.search(stem):
        return public_id[0]
    for pattern in _EXPORTS:
        if export := pattern.fullmatch(stem):
            return parse_source_name(export[1])
    source = _AFFIX.sub("", stem)
    # A name without a digit is usually a class, which many images share.
    return parse_source_name(source) if source != stem and re.search(r"\d", source) else stem


def parse_file_names(examples: pd.DataFrame) -> pd.DataFrame:
    """Returns each row's `directory`, `stem`, `source`, `is_derived` and `is_public`, indexed by position."""
    paths = examples.get("path", examples["image"]).reset_index(drop=True).astype(str)
    stems = paths.map(get_name_key).astype(str)
    sources = stems.map(parse_source_name).astype(str)
    return pd.DataFrame(
        {
            "directory": paths.str.replace(r"[^/\\]*$", "", regex=True),
            "stem": stems,
            "source": sources,
            "is_derived": sources != stems,
            "is_public": sources.str.fullmatch(PUBLIC_ID),
        }
    )


def compute_source_keys(examples: pd.DataFrame) -> pd.Series:
    """Returns keys, indexed by position, that are equal for the rows whose names show one source image."""
    names = parse_file_names(examples)
    labels = examples[["diagnosis", "melanoma"]].reset_index(drop=True).astype(str).fillna("")
    keys = names["source"] + "/" + labels["diagnosis"] + "/" + labels["melanoma"]
    # If several directories hold a `1.jpg`, then `1_flipped.jpg` belongs to the one in its own directory.
    is_ambiguous = (keys + "/" + names["stem"]).duplicated().groupby(keys).transform("any")
    keys = keys.mask(is_ambiguous, keys + "/" + names["directory"]).mask(names["is_public"], names["source"])
    return keys[names["is_public"] | names["is_derived"].groupby(keys).transform("any")]
