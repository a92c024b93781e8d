from functools import partial

import numpy as np
import pytest
from scipy import special
from scipy.spatial.distance import jaccard
from sklearn.utils.class_weight import compute_sample_weight

from mdjax.training.losses import (
    compute_balancing_repeats,
    compute_balancing_weights,
    compute_biased_cross_entropy,
    compute_segmentation_loss,
    compute_soft_jaccard_loss,
)
from tests.support.modes import every_mode


@every_mode
def test_soft_jaccard_loss_matches_a_sum_over_pixels(mode):
    rng = np.random.default_rng(0)
    probabilities, mask = rng.random((13, 17)), rng.random((13, 17)) < 0.4
    intersection = sum(p for p, inside in zip(probabilities.flat, mask.flat, strict=True) if inside)
    union = sum(1 if inside else p for p, inside in zip(probabilities.flat, mask.flat, strict=True))
    assert mode(compute_soft_jaccard_loss)(probabilities, mask) == pytest.approx(
        1 - (intersection + 1) / (union + 1), rel=1e-5
    )


@every_mode
def test_segmentation_loss_adds_weighted_cross_entropy(mode):
    rng = np.random.default_rng(0)
    logits, mask = rng.normal(0, 2, (13, 17)).astype(np.float32), rng.random((13, 17)) < 0.4
    p = special.expit(logits)
    expected = float(compute_soft_jaccard_loss(p, mask)) - 0.5 * np.log(np.where(mask, p, 1 - p)).mean()
    assert mode(partial(compute_segmentation_loss, cross_entropy=0.5))(logits, mask) == pytest.approx(
        expected, rel=1e-5
    )


def test_soft_jaccard_loss_is_jaccard_distance_on_hard_masks_and_zero_on_empty_ones():
    first, second = np.random.default_rng(0).random((2, 192, 256)) < 0.5
    assert compute_soft_jaccard_loss(first * 1.0, second) == pytest.approx(
        jaccard(first.ravel(), second.ravel()), abs=1e-4
    )
    assert compute_soft_jaccard_loss(np.zeros((4, 5)), np.zeros((4, 5), bool)) == 0


@every_mode
@pytest.mark.parametrize("y", [0, 1])
@pytest.mark.parametrize("bias", [1, 10])
def test_biased_loss_matches_equation_1(mode, y, bias):
    logits = np.array([0.3, -1.2])
    p = special.softmax(logits)[1]
    loss = mode(partial(compute_biased_cross_entropy, bias=bias, melanoma=1))(logits, np.int32(y))
    assert loss == pytest.approx(-(bias * y * np.log(p) + (1 - y) * np.log(1 - p)), rel=1e-5)


def test_weights_and_repeats_both_balance_the_classes():
    labels = np.random.default_rng(0).choice([0, 2, 5], 200, p=[0.7, 0.25, 0.05])
    np.testing.assert_allclose(compute_balancing_weights(labels), compute_sample_weight("balanced", labels), rtol=1e-6)
    repeats = compute_balancing_repeats(labels)
    assert set(repeats) == set(range(200))
    assert set(np.unique_counts(labels[repeats]).counts) == {np.sum(labels == 0)}
