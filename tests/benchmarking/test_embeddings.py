"""The metrics of `benchmarks.embeddings`, against a worked example and a simulation."""

import numpy as np
import pandas as pd
import pytest

from benchmarks.embeddings import compute_chance_outcomes, compute_outcomes, summarize_outcomes
from mdjax.model.embeddings import normalize_rows

LESIONS = np.array(list("aabbbcdef"))
DIAGNOSES = np.array(["MEL", "MEL", "NV", "NV", "NV", "MEL", "NV", "NV", "BCC"])


def test_outcomes_match_worked_example():
    angles = np.radians([0, 90, 7, 12, 60, 85, 21, 31, 45])
    outcomes = compute_outcomes(np.stack([np.cos(angles), np.sin(angles)], axis=1), LESIONS, DIAGNOSES)
    np.testing.assert_equal(outcomes["same lesion, top 1"], [0, 0, 1, 1, 0, *[np.nan] * 4])
    np.testing.assert_equal(outcomes["same diagnosis"], [0, 1, 0, 1, 0, 1, 1, 1, 0])
    summary = summarize_outcomes(outcomes, LESIONS)
    assert summary["same lesion, top 1"]["mean"] == 2 / 5 and summary["same diagnosis, melanomas"]["mean"] == 2 / 3


def test_chance_equals_mean_outcome_of_random_embeddings():
    samples = np.random.default_rng(0).normal(size=(300, len(LESIONS), 8))
    outcomes = [pd.DataFrame(compute_outcomes(normalize_rows(rows), LESIONS, DIAGNOSES)) for rows in samples]
    expected = pd.DataFrame(compute_chance_outcomes(LESIONS, DIAGNOSES)).mean()
    assert pd.concat(outcomes).mean().to_dict() == pytest.approx(expected.to_dict(), abs=0.03)
