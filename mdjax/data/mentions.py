"""Searches free text, such as a pathology report or a directory name, for the diagnoses that it mentions.

A mention never gives a label. It only shows that the text contradicts one.
"""

import re
from typing import Literal

from mdjax.data.file_discovery import normalize_text

Polarity = Literal["affirmed", "negated", "uncertain"]


def _compile_names(stems: str, codes: str) -> re.Pattern[str]:
    """Returns a pattern for any of `stems` within a word, or any of `codes` as a whole word or before a number."""
    return re.compile(rf"(?:{stems})[a-z]*|(?<![a-z\d])(?:{codes})\d*(?![a-z\d])")


MELANOMA = _compile_names("m[eé]lanom|lentigo[ -]?malign", "mel|mm|mis|ssm|lm|lmm|alm")
OTHER_CANCER = _compile_names(
    "carcinom|karzinom|sar[ck]om|lymphom|basaliom|spinaliom|bowen|(?:basal|squamous|merkel)[ -]?cell", "c?scc|bcc|nmsc"
)
MALIGNANCY = _compile_names("malign|cancer|metasta", "invasive|in[ -]situ")
BENIGN = _compile_names("n(?:a?e|ä)v(?:us|i(?![a-z]))|dysplas|benign", "nv|nev|moles?|spitz")
OTHER_DIAGNOSIS = _compile_names(
    "(?<![a-z])keratos|seborrh|dermatitis|eczema|psoriasis|verruca|melanosis|angiom|fibrom|granulom|acanthom",
    "bkl|se?k|df|vasc|akiec|ac?k|warts?|lentigo(?![ -]?malign)",
)

# The unit in "6 mm" and the groups of a UUID would match the codes MM, BCC and DF.
_NOT_A_CODE = re.compile(r"(?<![a-z\d])(\d[\d.,x\u00d7 -]{0,20}mm|[\da-f]{8}(-[\da-f]{4}){3}-[\da-f]{12})")
_CLAUSE_SEPARATOR = re.compile(r"[,;]|\.(?!\d)")
_MIMIC = re.compile(r"mimic|simula|resembl|imitat|melanoma[ -]?like")
_ADJOINING_PREFIX = re.compile(
    r"(?:(?<![a-z])(?:no[nt]?|without|r/o|rule[ds]? out|excluded|negative for|free of|keine?)[ -]*"
    r"(?:(?:evidence|signs?) (?:of|for) )?(?:an? )?(?:malignant )?|^ ?- ?|\(-\) ?)$"
)
_ADJOINING_SUFFIX = re.compile(
    r"[ :(-]*(?:is |was )?(?:no|negative|absent|excluded|ruled out|not (?:found|seen|identified|detected|present))"
    r"(?: (?:by|on) .*|[ )]*)$| ?\( ?-| ?-(?:ve)?[ )]*$"
)
_DISTANT_PREFIX = re.compile(r"(?<![a-z])(?:no|not|cannot|without|r/o|rule[ds]? out|negative for|keine?)(?![a-z])")
_DISTANT_SUFFIX = re.compile(r"ruled out|excluded|unlikely|not (?:found|seen|identified|detected|present|confirmed)")
_MAX_NEGATION_DISTANCE = 80  # In characters. It keeps the cost linear in the length of the text.


def find_mentions(pattern: re.Pattern[str], text: str) -> set[Polarity]:
    """Returns the polarity of each match of `pattern` in `text`.

    A negation counts only where it adjoins the match. One elsewhere in the clause that may apply to the match makes
    it uncertain, as a word such as "mimicking" does for melanoma.

    >>> [find_mentions(MELANOMA, text) for text in ("SSM, no ulceration", "not a melanoma", "mimics melanoma", "6 mm")]
    [{'affirmed'}, {'negated'}, {'uncertain'}, set()]
    """
    text = normalize_text(re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", text))
    text = _NOT_A_CODE.sub(" ", re.sub(r"[\s_]+", " ", re.sub(r"[\u2010-\u2015\u2212]", "-", text)))
    polarities = {
        _get_polarity(match) for clause in _CLAUSE_SEPARATOR.split(text) for match in pattern.finditer(clause)
    }
    return {"uncertain"} if polarities and pattern is MELANOMA and _MIMIC.search(text) else polarities


def _get_polarity(match: re.Match[str]) -> Polarity:
    prefix = match.string[max(0, match.start() - _MAX_NEGATION_DISTANCE) : match.start()]
    suffix = match.string[match.end() : match.end() + _MAX_NEGATION_DISTANCE]
    if negation := _ADJOINING_PREFIX.search(prefix):
        # Two negations, as in "cannot rule out melanoma", do not negate.
        return "uncertain" if _DISTANT_PREFIX.search(prefix[: negation.start()]) else "negated"
    if _ADJOINING_SUFFIX.match(suffix):
        return "negated"
    return "uncertain" if _DISTANT_PREFIX.search(prefix) or _DISTANT_SUFFIX.search(suffix) else "affirmed"
