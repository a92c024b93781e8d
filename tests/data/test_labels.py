"""Parsing label text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mdjax.data.labels import parse_label
from mdjax.data.row_labels import IndeterminateDiagnosisError, parse_archive_label
from mdjax.errors import InputError


@pytest.mark.parametrize(
    ("words", "diagnosis", "melanoma"),
    [
        *[
            ([word], "MEL", True)
            for word in ("MEL", "melanoma.", "Melanoma, NOS", "melanoma (0.76 to 1.5 mm)", "lentigo maligna")
        ],
        *[([word], "", True) for word in ("1", "1.0", "1,0", "1.00E+00", "10E-1", "True")],
        *[
            ([word], "", False)
            for word in ("0", "FALSE", "0.0e+00", "Benign.", "melanosis", "non-melanoma", "not_melanoma")
        ],
        (["reed or spitz nevus"], "NV", False),
        (["AK"], "AKIEC", False),
        (["basal cell carcinoma", "malignant"], "BCC", False),
        (["unknown", "benign", "0"], "", False),
    ],
)
def test_parse_label_returns_diagnosis_and_melanoma(words, diagnosis, melanoma):
    assert parse_label(words)[:2] == (diagnosis, melanoma)


@pytest.mark.parametrize(
    "word",
    [
        *[
            "",
            "unknown",
            "UNK",
            "NA",
            "A",
            "x",
            "2",
            "0.5",
            "1e+01",
            "-1",
            "melanoma?",
            "melanoma ruled out",
            "melanom",
        ],
        *["Melanoma (-)", "melanoma-", "-melanoma", "MEL (\u2212)", "melanoma -ve", "Melanoma (BCC)", "no carcinoma"],
    ],
)
def test_parse_label_rejects_unknown_text(word):
    with pytest.raises(InputError, match=r"blank|not understood"):
        parse_label([word])


@pytest.mark.parametrize(
    "words",
    [
        ["mel", "0"],
        ["nv", "1"],
        ["nv", "bcc"],
        ["nevus", "malignant"],
        ["Kaposi sarcoma", "1"],
        ["Spitz tumour", "1"],
        ["not a melanoma", "1"],
        ["benign", "malignant"],
        ["nevus", "lymphoma"],
        ["Melanoma pT1a", "0"],
        ["Merkel cell carcinoma", "1"],
    ],
)
def test_parse_label_rejects_conflicting_or_ambiguous_words(words):
    with pytest.raises(InputError, match=words[0]):
        parse_label(words)


@pytest.mark.parametrize(
    "levels",
    [("", "", ""), ("Malignant", "", ""), ("Indeterminate", "Indeterminate melanocytic proliferations", "")],
)
def test_archive_diagnosis_that_may_be_melanoma_is_indeterminate(levels):
    with pytest.raises(IndeterminateDiagnosisError):
        parse_archive_label(dict(zip(["diagnosis1", "diagnosis2", "diagnosis3"], levels, strict=True)))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["Basal Cell Carcinoma (BCC)"], ("BCC", False, True)),
        (["bcc", "benign", "0"], ("BCC", False, True)),
        (["ACK"], ("AKIEC", False, True)),
        (["SEK"], ("BKL", False, False)),
        (["Merkel cell carcinoma", "malignant"], ("", False, True)),
        (["malignant", "0"], ("", False, True)),
        (["Melanoma pT1a", "1"], ("", True, True)),
        (["melanoma - in situ"], ("MEL", True, True)),
        (["benign"], ("", False, False)),
        (["0"], ("", False, None)),
        (["other"], ("", False, None)),
    ],
)
def test_parse_label_returns_malignancy(words, expected):
    assert parse_label(words) == expected


@pytest.mark.parametrize("words", [["malignant"], ["Malignant."], ["unknown", "malignant"]])
def test_parse_label_rejects_malignant_without_diagnosis(words):
    with pytest.raises(InputError, match="may mean melanoma or any skin cancer"):
        parse_label(words)


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["HIGH  risk"], ("High risk", True, None)),
        (["Spitz nevus"], ("spitz nevus", True, False)),
        (["blue nevus"], ("NV", False, False)),
        (["Malignant"], ("malignant", True, True)),
        (["bcc", "malignant"], ("BCC", False, True)),
        (["malignant", "high risk"], ("High risk", True, True)),
    ],
)
def test_custom_label_precedes_vocabulary_but_malignant_yields_to_diagnosis(words, expected):
    assert parse_label(words, {"High risk": True, "spitz nevus": True, "malignant": True}) == expected


MELANOMA_WORDS = ["melanoma", "MEL", "lentigo maligna", "1", "yes"]
OTHER_WORDS = ["nevus", "bcc", "Merkel cell carcinoma", "sarcoma", "eczema", "benign", "0", "not melanoma"]
FRAGMENTS = st.sampled_from([*MELANOMA_WORDS, *OTHER_WORDS, "malignant", "unknown", *"-()?. _\n"]) | st.text(max_size=4)


@pytest.mark.slow
@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(st.lists(FRAGMENTS, max_size=3).map("".join), max_size=3))
def test_parse_label_returns_consistent_label_or_raises_input_error(words):
    def parse_words(words):
        try:
            return parse_label(words)
        except InputError:
            return None

    label = parse_words(words)
    assert parse_words(words[::-1]) == label
    if label and label.melanoma:
        assert label.malignant and not set(words) & set(OTHER_WORDS)
    elif label:
        assert not set(words) & set(MELANOMA_WORDS)


MELANOMA_REPORTS = [
    *["Melanoma, no ulceration", "non-ulcerated melanoma", "melanoma, margins negative", "melanoma negative margins"],
    *["MM in situ", "SSM pT1a", "pT1 MM", "ssm_level_2", "BRAF negative melanoma", "melanoma, BRAF (-)"],
    *["melanoma without regression", "melanoma arising in a nevus", "melanoma in situ; no invasive melanoma"],
    *["Lentigo maligna, completely excised", "Mélanome nodulaire", "melanoma not otherwise specified"],
]
NEGATIVE_REPORTS = [
    *["not a melanoma", "melanoma ruled out", "no evidence of melanoma", "negative for malignant melanoma"],
    *["Melanoma (-)", "melanoma -ve", "melanoma: negative", "nevus, 6 mm", "nevus 3x4mm", "nevus; melanoma not seen"],
]
UNCERTAIN_REPORTS = [
    *["nevus mimicking melanoma", "melanoma mimic", "melanoma-like nevus", "cannot rule out melanoma"],
    *["melanoma not excluded", "no atypia or melanoma", "melanoma in situ was later ruled out"],
]


@pytest.mark.parametrize(
    ("label_text", "custom_labels", "is_melanoma"),
    [
        *[(text, None, True) for text in ("1", "melanoma")],
        *[(text, None, False) for text in ("0", "nevus")],
        *[(text, {"melanoma": True, "nevus": False}, text == "melanoma") for text in ("melanoma", "nevus")],
    ],
)
@pytest.mark.parametrize("report", [*MELANOMA_REPORTS, *NEGATIVE_REPORTS, *UNCERTAIN_REPORTS])
def test_free_text_is_accepted_only_beside_label_that_agrees(report, label_text, custom_labels, is_melanoma):
    if report in (MELANOMA_REPORTS if is_melanoma else NEGATIVE_REPORTS):
        assert parse_label([report, label_text], custom_labels).melanoma == is_melanoma
    else:
        with pytest.raises(InputError, match="disagree"):
            parse_label([report, label_text], custom_labels)
