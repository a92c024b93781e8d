"""Age, sex and body site as committee inputs. An unknown value is encoded as zeros."""

import re
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

# Patterns match whole words, and the first match wins. Datasets divide the body differently, so sites are coarse.
_SITE_PATTERNS = {
    "acral": r"acral|palm(ar|oplantar|ssoles)?|plantar|sole|(fore|mid|hind)?foot|feet|heel|hand|thumb"
    r"|(fore)?finger(tip)?|toe|(finger|thumb|toe)?nail(bed|fold)?|(sub|peri)ungual",
    "head": r"(fore)?head|(head)?neck|face|facial|scalp|ear(lobe)?|nose|cheek(bone)?|chin|temple|lip|eye(lid|brow)",
    "upper limb": r"upper ?(extremit(y|ies)|limb)|(fore)?arm|shoulder(blade)?|elbow|wrist",
    "lower limb": r"lower ?(extremit(y|ies)|limb)|leg|thigh|calf|calves|knee(cap)?|shin|ankle",
    "trunk": r"trunk|torso|back|chest|abdomen|buttock|breast|flank|armpit|axilla",
}
_SITE_PREFIX = "(left|right|upper|lower|mid|anterior|posterior|lateral)*"
_FIELD_INDEX_BY_FEATURE = np.repeat([0, 1, 2], [2, 1, len(_SITE_PATTERNS)])

FEATURE_MASKS: Bool[np.ndarray, "8 inputs"] = np.array(list(product([True, False], repeat=3)))[
    :, _FIELD_INDEX_BY_FEATURE
]
"""A feature mask for each subset of (age, sex, site). The first keeps all three."""

PatientFeatures = Float[np.ndarray, "... inputs"]


class Patient(NamedTuple):
    """A patient's metadata, for models trained with `fusion.patient`. Missing or unrecognized values count as unknown.

    Attributes:
        age: In years, from 0 to 130.
        sex: "female", "f", "male" or "m", in any case.
        site: Free text, mapped to acral, head, upper limb, lower limb or trunk.

    >>> Patient(age=70, sex="F", site="left forearm").encode_features().tolist()
    [1.0, 1.0, 1.0, 0.0, 0.0, 1.0, 0.0, 0.0]
    """

    age: float = np.nan
    sex: str = ""
    site: str = ""

    def encode_features(self) -> PatientFeatures:
        """Returns 8 float32 features: whether age is known, (age - 50) / 20, sex as 1 or -1, and a one-hot site."""
        age = [1, (self.age - 50) / 20] if 0 <= self.age <= 130 else [0, 0]
        sex = {"female": 1, "f": 1, "male": -1, "m": -1}.get(self.sex.strip().lower(), 0)
        site = _parse_site(self.site)
        return np.array([*age, sex, *(name == site for name in _SITE_PATTERNS)], np.float32)


UNKNOWN_PATIENT = Patient()


@lru_cache(1024)
def _parse_site(text: str) -> str | None:
    """Returns the key of `_SITE_PATTERNS` for `text`. "Surface" does not match face, nor "left-hand side" hand."""
    words = re.sub(r"\b(left|right) hand side\b", "", re.sub(r"[^a-z]+", " ", text.lower()))
    return next(
        (name for name, pattern in _SITE_PATTERNS.items() if re.search(rf"\b{_SITE_PREFIX}({pattern})s?\b", words)),
        None,
    )


def drop_random_features(features: PatientFeatures, seed: int) -> PatientFeatures:
    """Masks a random subset of fields in half of the rows, so that the committee learns to handle missing values."""
    rng = np.random.default_rng(seed)
    return (
        features
        * FEATURE_MASKS[rng.integers(len(FEATURE_MASKS), size=len(features)) * rng.integers(2, size=len(features))]
    )
