"""Parses label text from table cells and directory names. Text that is not understood is never benign."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from mdjax.data import mentions
from mdjax.data.file_discovery import normalize_text
from mdjax.errors import InputError

DIAGNOSES = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC", "SCC")
MALIGNANT_DIAGNOSES = ("MEL", "BCC", "AKIEC", "SCC")

CustomLabels = Mapping[str, bool]
"""The label texts that a config defines, and whether each counts as positive."""


class Label(NamedTuple):
    """`diagnosis` is one of `DIAGNOSES`, a custom label or "". `malignant` is None if the label does not say."""

    diagnosis: str
    melanoma: bool
    malignant: bool | None


def create_label(code: str) -> Label:
    """Returns the label of one of `DIAGNOSES`."""
    return Label(code, code == "MEL", code in MALIGNANT_DIAGNOSES)


OTHER_CANCER = Label("", melanoma=False, malignant=True)
OTHER_BENIGN = Label("", melanoma=False, malignant=False)
NOT_MELANOMA = Label("", melanoma=False, malignant=None)

# Whole phrases only: "melanosis", "non-melanoma" and "melanoma ruled out" would all match "melano".
LABEL_PATTERNS = {
    create_label("MEL"): r"mel|mm|ssm|lmm|alm|lentigo maligna|((malignant|invasive|in situ|nodular"
    r"|superficial spreading|acral( lentiginous)?|lentigo maligna|amelanotic|desmoplastic|metastatic|cutaneous) )*"
    r"melanomas?( (nos|in situ|invasive|metastasis|((less|more) than|[\d.]+ to) [\d.]+ mm))?",
    create_label("NV"): r"nv|nev|((common|atypical|dysplastic|benign|melanocytic|blue|clark|combined|congenital"
    r"|(intra)?dermal|compound|junctional|recurrent|reed|or|spitz) )*(na?ev(us|i)|moles?)",
    create_label("BCC"): r"bcc|basal cell carcinomas?",
    create_label("AKIEC"): r"akiec|ac?k|(solar or )?actinic keratos[ie]s|bowen['\u2019]?s? disease",
    create_label("BKL"): r"bkl|se?k|solar lentigo"
    r"|(seborrho?eic|lichenoid|(pigmented )?benign|lichen planus like) keratos[ie]s( like lesions)?",
    create_label("DF"): r"df|dermatofibromas?",
    create_label("VASC"): r"vasc|vascular( lesions?)?|(ha?em)?angioma|angiokeratoma|pyogenic granuloma",
    create_label("SCC"): r"scc|sccka|keratoacanthoma|(invasive )?squamous cell carcinomas?( (nos|in situ|invasive))?",
    OTHER_CANCER: r"mal oth|nmsc|non ?melanoma skin cancer|mycosis fungoides|atypical fibroxanthoma"
    r"|((merkel cell|sebaceous|adnexal|basosquamous|verrucous|keratinocyte) )?carcinomas?"
    r"|(kaposi['\u2019]?s? |angio|leiomyo|dermatofibro)?sarcoma( protuberans)?|(cutaneous )?([bt] cell )?lymphoma",
    OTHER_BENIGN: r"ben oth|inf|melanosis|lentigo( nos| simplex)?|caf[eé] au lait macule|scar|eczema|psoriasis"
    r"|(atopic |contact )?dermatitis|warts?|verruca|sebaceous hyperplasia",
    NOT_MELANOMA: r"(non|not|no) ?mel(anoma)?|others?|miscellaneous",
}
# The phrases that name the whole of a diagnosis. Any other, such as "spitz nevus", names a subtype.
_GENERIC_NAME = re.compile(
    r"mel|mm|(malignant |cutaneous )*melanomas?|nv|nev|(benign |melanocytic )*(na?ev(us|i)|moles?)|bcc|scc|sccka"
    r"|(basal|squamous) cell carcinomas?|akiec|ac?k|bkl|(actinic|(pigmented )?benign) keratos[ie]s( like lesions)?"
    r"|df|dermatofibromas?|vasc|vascular( lesions?)?"
)
_TRUE_PATTERN = r"1([.,]0*)?|true|yes|y|positive|present"
_FALSE_PATTERN = r"0([.,]0*)?|false|no|n|negative|absent"
_UNSPECIFIED = re.compile(r"unk(nown)?|indeterminate|n/?a|nan|none|null|\W*")
# A minus that joins no two words is a sign: "melanoma (-)" is the opposite of melanoma.
MINUS_SIGN = re.compile(r"\(\s*[-\u2010-\u2015\u2212]|[-\u2010-\u2015\u2212][\s_,.)]*$|^[\s_]*[-\u2010-\u2015\u2212]")
_MAX_LABEL_LENGTH = 200
_EXPECTED_LABELS = "Use melanoma or benign, 1 or 0, or one of " + ", ".join(DIAGNOSES) + "."


@lru_cache(4096)
def parse_diagnosis(text: str) -> Label | None:
    """Returns the label of a diagnosis such as "Basal Cell Carcinoma (BCC)", or None if it is not understood."""
    if len(text) > _MAX_LABEL_LENGTH or MINUS_SIGN.search(text := normalize_text(text)):
        return None
    phrase = re.sub(r"[\s_,()\u2010-\u2015-]+", " ", text).strip().removesuffix(".")
    label = next((label for label, pattern in LABEL_PATTERNS.items() if re.fullmatch(pattern, phrase)), None)
    if label is None and (match := re.fullmatch(r"(.+)\((.+)\)\s*", text)):
        name_label, code_label = map(parse_diagnosis, match.groups())
        return name_label if name_label == code_label else None
    return label


def parse_diagnosis_code(text: str) -> str | None:
    """Returns the code of a diagnosis, "" for one that has no code, or None if it is not understood."""
    return label.diagnosis if (label := parse_diagnosis(text)) else None


def is_subtype(diagnosis: str) -> bool:
    """Returns whether `diagnosis` covers only some of the lesions that have its code.

    >>> is_subtype("melanoma in situ"), is_subtype("Melanocytic Nevi (NV)")
    (True, False)
    """
    words = re.findall(r"[^\W_]+", normalize_text(diagnosis))
    has_suffix = len(words) > 1 and (words[-1] == "nos" or words[-1].upper() in DIAGNOSES)
    return not _GENERIC_NAME.fullmatch(" ".join(words[:-1] if has_suffix else words))


@lru_cache(4096)
def parse_flag(text: str) -> bool | None:
    """Returns the value of a boolean cell such as "1.0" or "no", or None for any other text."""
    if re.fullmatch(r"\d+([.,]\d*)?e[-+]?\d+", normalize_text(text)):
        return {1.0: True, 0.0: False}.get(float(normalize_text(text).replace(",", ".")))
    if re.fullmatch(_TRUE_PATTERN, normalize_text(text)):
        return True
    return False if re.fullmatch(_FALSE_PATTERN, normalize_text(text)) else None


def parse_malignancy(text: str) -> bool | None:
    """Returns True for "malignant", False for "benign" and None for any other text."""
    return {"malignant": True, "benign": False}.get(normalize_text(text).removesuffix("."))


def find_custom_key(text: str, custom_labels: CustomLabels) -> str | None:
    """Returns the key of `custom_labels` that equals `text` but for letter case and whitespace."""
    return next((key for key in custom_labels if normalize_text(key).split() == normalize_text(text).split()), None)


def is_diagnosis(text: str, custom_labels: CustomLabels) -> bool:
    """Returns whether `text` names a class, as opposed to a flag, a malignancy, "other" or unknown text."""
    if find_custom_key(text, custom_labels) is not None:
        return parse_malignancy(text) is None
    return parse_diagnosis(text) not in (None, NOT_MELANOMA)


def is_label(text: str, custom_labels: CustomLabels) -> bool:
    """Returns whether `text` is a diagnosis, a flag, a malignancy or a custom label."""
    parsed_values = (
        parse_diagnosis(text),
        parse_flag(text),
        parse_malignancy(text),
        find_custom_key(text, custom_labels),
    )
    return any(meaning is not None for meaning in parsed_values)


def parse_label(words: Sequence[str], custom_labels: CustomLabels | None = None) -> Label:
    """Returns the one label that all of `words`, such as ("unknown", "benign", "0"), agree on.

    The first word that is one of `custom_labels` decides, except that "benign" and "malignant" yield to a diagnosis.
    """
    words, custom_labels = [word for word in words if word], custom_labels or {}
    diagnoses = {label for word in words if (label := parse_diagnosis(word))}
    malignancies = {value for word in words if (value := parse_malignancy(word)) is not None}
    has_diagnosis = bool(custom_labels) and any(is_diagnosis(word, custom_labels) for word in words)
    keys = {
        word: key
        for word in words
        if (key := find_custom_key(word, custom_labels)) and not (has_diagnosis and parse_malignancy(word) is not None)
    }
    melanoma_values = _parse_melanoma_values(word for word in words if word not in keys)
    if keys:
        key = next(iter(keys.values()))
        is_positive = custom_labels[key]
        # The other words say whether the lesion is melanoma, which tells nothing about "spitz nevus" being positive.
        is_comparable = is_positive == (parse_diagnosis_code(key) == "MEL")
        if {*map(custom_labels.get, keys.values()), *(melanoma_values if is_comparable else ())} != {is_positive}:
            raise _create_conflict_error(words)
        known_values = {label.malignant for label in diagnoses if label.malignant is not None} or malignancies
        label = Label(key, is_positive, known_values.pop() if len(known_values) == 1 else None)
        check_context(label, [key], [word for word in words if not is_label(word, custom_labels)], custom_labels)
        return label

    if not melanoma_values:
        if malignancies and all(
            parse_malignancy(word) or _UNSPECIFIED.fullmatch(normalize_text(word)) for word in words
        ):
            raise InputError(
                'the label "malignant" may mean melanoma or any skin cancer. If it means melanoma, write "melanoma", '
                "or pass a table's column as --column melanoma=HEADING. Otherwise give diagnoses, or train with "
                'classes = ["benign", "malignant"].'
            )
        raise InputError(
            f"the label {f'{_quote_words(words)} is not understood' if words else 'is blank'}. {_EXPECTED_LABELS}"
        )

    is_melanoma = True in melanoma_values
    unknown_words = [word for word in words if not (is_label(word, {}) or _UNSPECIFIED.fullmatch(normalize_text(word)))]
    named_labels = sorted(diagnoses - {NOT_MELANOMA})
    label = named_labels[-1] if named_labels else Label("", is_melanoma, is_melanoma or max(malignancies, default=None))
    if (
        len(melanoma_values) > 1
        or len(malignancies) > 1
        or len({label.diagnosis for label in named_labels} - {""}) > 1
        or len({label.malignant for label in named_labels}) > 1
        # "benign" beside a carcinoma is no conflict: ISIC 2019 on Kaggle uses it for all that is not melanoma.
        or (True in malignancies and label.malignant is False)
        or any(_contradicts(word, label) for word in unknown_words)
        # A bare 1 may mean any cancer, so the text beside it must name melanoma, as "Melanoma pT1a" does.
        or (
            label.melanoma
            and not label.diagnosis
            and not all(mentions.find_mentions(mentions.MELANOMA, word) for word in unknown_words)
        )
    ):
        raise _create_conflict_error(words)
    return label


def resolve_custom_label(label: Label, custom_labels: CustomLabels) -> Label | None:
    """Returns `label` with `melanoma` meaning melanoma rather than positive, or None if a custom label does not say."""
    if label.diagnosis not in custom_labels:
        return label
    if parsed_label := parse_diagnosis(label.diagnosis):
        return parsed_label
    if mentions.find_mentions(mentions.MELANOMA, label.diagnosis) == {"affirmed"}:
        return create_label("MEL")
    if (is_malignant := parse_malignancy(label.diagnosis)) is False:
        return OTHER_BENIGN
    return None if label.melanoma or is_malignant else NOT_MELANOMA


def check_context(label: Label, words: Sequence[str], cells: Iterable[str], custom_labels: CustomLabels) -> None:
    """Raises `InputError` if one of `cells` contradicts `label`, which was parsed from `words`."""
    for cell in filter(None, cells):
        if (resolved_label := resolve_custom_label(label, custom_labels)) and _contradicts(cell, resolved_label):
            raise _create_conflict_error([*filter(None, words), cell])


def _parse_melanoma_values(words: Iterable[str]) -> set[bool]:
    """Returns the values of `Label.melanoma` that `words` state. "malignant" states none."""
    values = set()
    for word in words:
        if label := parse_diagnosis(word):
            values.add(label.melanoma)
        elif (flag := parse_flag(word)) is not None:
            values.add(flag)
        elif parse_malignancy(word) is False:
            values.add(False)
    return values


def _quote_words(words: Iterable[str]) -> str:
    return " and ".join(f'"{word}"' for word in words)


def _create_conflict_error(words: Iterable[str]) -> InputError:
    return InputError(
        f"the labels {_quote_words(words)} disagree. Correct one, or read one column alone: "
        "--column label=HEADING --column diagnosis=."
    )


@lru_cache(4096)
def _contradicts(text: str, label: Label) -> bool:
    """Returns whether `text` may contradict `label` on melanoma or malignancy. Unrelated text does not."""
    if parsed_label := parse_diagnosis(text):
        is_malignancy_disputed = {parsed_label.malignant, label.malignant} == {True, False}
        return parsed_label.melanoma != label.melanoma or (is_malignancy_disputed and bool(label.diagnosis))

    polarities = mentions.find_mentions(mentions.MELANOMA, text)
    cancer_polarities = mentions.find_mentions(mentions.OTHER_CANCER, text)
    if label.melanoma:
        if cancer_polarities:
            return True
        if polarities:  # A benign lesion may accompany it, as in "melanoma arising in a nevus".
            return "affirmed" not in polarities
        patterns = mentions.BENIGN, mentions.OTHER_DIAGNOSIS
        return any("affirmed" in mentions.find_mentions(pattern, text) for pattern in patterns)
    if polarities - {"negated"}:
        return True
    if "affirmed" in cancer_polarities:  # With no diagnosis, "benign" may mean any lesion that is not melanoma.
        return label.malignant is False and bool(label.diagnosis)
    return label.malignant is False and "affirmed" in mentions.find_mentions(mentions.MALIGNANCY, text)


def parse_veil_label(word: str) -> bool:
    """Returns whether `word` says that a blue-white veil is present. Raises `InputError` if it is not understood."""
    has_veil = {"a": False, "p": True}.get(word.casefold(), parse_flag(word))  # PH2 has A for absent and P for present.
    if has_veil is None:
        raise InputError(f'the veil label "{word}" is not understood. Use 1 or 0, or present or absent.')
    return has_veil
