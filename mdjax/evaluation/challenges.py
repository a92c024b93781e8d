"""Converts a table of predictions to the submission formats of the ISIC challenges."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from mdjax.errors import InputError
from mdjax.evaluation.summary import get_ranking_scores

_CLASS_COLUMNS = {
    "isic2018": ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC"),
    "isic2019": ("MEL", "NV", "BCC", "AK", "BKL", "DF", "VASC", "SCC", "UNK"),
}
_CLASS_ALIASES = {"isic2018": {"AK": "AKIEC", "SCC": "AKIEC"}, "isic2019": {"AKIEC": "AK"}}
"""In 2018, AKIEC is the only squamous class. Any other class that a challenge lacks is submitted as NV."""
FORMATS = (*_CLASS_COLUMNS, "isic2020")
_MARGIN = 1e-6
"""The ISIC scorer counts only values strictly above 0.5 as positive, and a tie between classes as no diagnosis."""


def require_format(name: str) -> None:
    if name not in FORMATS:
        raise InputError(f'There is no format "{name}". Use one of {", ".join(FORMATS)}.')


def isic_submission(predictions: pd.DataFrame, challenge: str, *, threshold: float) -> pd.DataFrame:
    """Returns the submission for `challenge`, one of `FORMATS`, from a table of `predict` or `evaluate`.

    ISIC 2020 only ranks, and gets the probability. ISIC 2018 Task 3 and 2019 count a value above 0.5 as positive, so
    MEL exceeds 0.5 exactly where the probability reaches the model's `threshold` or the image is rejected. They take a
    row's argmax as its diagnosis, which stays the model's. A binary model assigns the remaining probability to NV.

    An image that is referred only as another cancer is negative for MEL. The sensitivity guarantee counts such
    referrals, so for a model with those classes it does not cover the MEL column.

    >>> predictions = pd.DataFrame(
    ...     {"image": ["a", "b"], "melanoma_probability": [0.1, 0.6], "decision": ["melanoma_unlikely", "refer"]}
    ... )
    >>> isic_submission(predictions, "isic2018", threshold=0.2).round(2)
      image   MEL    NV  BCC  AKIEC  BKL   DF  VASC
    0     a  0.25  0.75  0.0    0.0  0.0  0.0   0.0
    1     b  0.75  0.25  0.0    0.0  0.0  0.0   0.0
    """
    require_format(challenge)
    images, probabilities = predictions["image"].to_numpy(), get_ranking_scores(predictions)
    if challenge == "isic2020":
        return pd.DataFrame({"image_name": images, "target": probabilities})
    is_rejected = predictions["decision"] == "cannot_assess"
    melanoma = _center_on_threshold(np.where(is_rejected, probabilities.clip(threshold), probabilities), threshold)
    columns = {"NV": 1 - melanoma}
    if "class_MEL" in predictions:
        columns = _preserve_argmax(melanoma, _map_classes(predictions, challenge))
    columns["MEL"] = melanoma
    return pd.DataFrame({"image": images} | {name: columns.get(name, 0.0) for name in _CLASS_COLUMNS[challenge]})


def _center_on_threshold(probabilities: Float[np.ndarray, " n"], threshold: float) -> Float[np.ndarray, " n"]:
    """Applies an increasing, piecewise linear map that jumps over 0.5 at `threshold`."""
    below = np.interp(probabilities, [0, threshold], [0, 0.5 - _MARGIN])
    above = np.interp(probabilities, [threshold, 1], [0.5 + _MARGIN, 1 - _MARGIN])
    return np.where(probabilities < threshold, below, above)


def _map_classes(predictions: pd.DataFrame, challenge: str) -> pd.DataFrame:
    """Returns the class probabilities by challenge column. Merged classes take their maximum, to keep the argmax."""
    classes = predictions.filter(regex="^class_(?!.*_percentile$)").fillna(0.0)
    mapping = _CLASS_ALIASES[challenge] | {name: name for name in _CLASS_COLUMNS[challenge]}
    columns = np.array([mapping.get(name.removeprefix("class_"), "NV") for name in classes.columns])
    return classes.T.groupby(columns, sort=False).max().T


def _preserve_argmax(melanoma: Float[np.ndarray, " n"], classes: pd.DataFrame) -> dict[str, np.ndarray]:
    """Returns the class probabilities, clipped so that the rescaled `melanoma` column does not change the argmax."""
    diagnosis = classes.idxmax(axis="columns").to_numpy()
    upper_bounds = np.where(diagnosis == "MEL", melanoma * (1 - _MARGIN), 1)
    return {
        name: classes[name].to_numpy(float).clip(np.where(diagnosis == name, melanoma * (1 + _MARGIN), 0), upper_bounds)
        for name in classes
    }
