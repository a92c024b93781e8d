from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import pytest

from mdjax.model.decisions import DECISIONS, compute_decision_codes
from mdjax.model.metadata import create_unguaranteed_threshold


def compute_decisions(xp, card, probabilities, other_cancer_probabilities=0, is_assessable=True):
    scores = SimpleNamespace(
        probability=xp.asarray(probabilities, xp.float32),
        other_cancer_probability=xp.full(len(probabilities), xp.asarray(other_cancer_probabilities), xp.float32),
        is_assessable=xp.asarray(is_assessable),
    )
    return [DECISIONS[code] for code in compute_decision_codes(card, scores).tolist()]


@pytest.mark.parametrize("xp", [np, jnp])
def test_threshold_is_compared_in_double_precision(xp):
    for threshold in [0.0, 0.25, *np.random.default_rng(0).uniform(size=20).tolist()]:
        nearest = np.float32(threshold)
        probabilities = [np.nextafter(nearest, np.float32(0)), nearest, np.nextafter(nearest, np.float32(1))]
        expected = ["refer" if float(value) >= threshold else "melanoma_unlikely" for value in probabilities]
        card = SimpleNamespace(threshold=threshold, other_cancers=None)
        assert compute_decisions(xp, card, probabilities) == expected


@pytest.mark.parametrize("xp", [np, jnp])
def test_other_cancers_rejections_and_nan_are_not_cleared(xp):
    card = SimpleNamespace(threshold=0.5, other_cancers=create_unguaranteed_threshold(0.25))
    actual = compute_decisions(xp, card, [0.1, 0.1, np.nan, 0.1, 0.9], [0.2, 0.25, 0, 0, 0], [True] * 3 + [False] * 2)
    assert actual == ["melanoma_unlikely", "refer", "refer", "cannot_assess", "cannot_assess"]
