"""Tests LoRA, heads that pool every stage, linear head solvers and `Vote`."""

import jax
import numpy as np
import optax
import pytest
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from mdjax.networks.backbones.convnext import ConvNeXt
from mdjax.networks.committee import Vote
from mdjax.networks.head import Classifier, Head
from mdjax.networks.lora import merge_lora
from mdjax.networks.pooling import pool_global_and_center
from mdjax.networks.variables import flatten_variables, init_random_variables
from mdjax.training.linear import solve_linear_head, standardize_head
from mdjax.training.loop import ArrayDataset
from mdjax.training.losses import (
    compute_balancing_offsets,
    compute_balancing_repeats,
    compute_balancing_weights,
)
from tests.support.backbones import create_random_variables

BACKBONE = ConvNeXt(blocks=(1, 2), width=4)
LORA_BACKBONE = BACKBONE.clone(lora_rank=2, lora_start_stage=2)
IMAGES = np.random.default_rng(0).uniform(0, 255, (3, 32, 32, 3)).astype(np.float32)


@pytest.mark.slow
def test_lora_starts_at_zero_and_only_in_requested_stages():
    variables = init_random_variables(jax.random.key(0), LORA_BACKBONE, IMAGES.shape[1:])
    layers = {name.rsplit("/", 1)[0] for name in flatten_variables(variables) if name.endswith("/up")}
    assert layers == {f"params/stages.1.blocks.{block}/mlp.fc{n}" for block in (0, 1) for n in (1, 2)}
    assert not any(array.any() for name, array in flatten_variables(variables).items() if name.endswith("/up"))


@pytest.mark.slow
@pytest.mark.parametrize("rematerialize", [False, True])
def test_lora_matches_merged_kernel_values_and_gradients(rematerialize):
    variables, backbone = create_random_variables(LORA_BACKBONE), LORA_BACKBONE.clone(rematerialize=rematerialize)
    weights = np.random.default_rng(1).normal(size=(3, 1, 1, 8))
    actual, reference = (
        jax.jit(jax.value_and_grad(lambda variables, f=f: (f(variables) * weights).sum()))(variables)
        for f in (lambda v: backbone.apply(v, IMAGES, True), lambda v: BACKBONE.apply(merge_lora(v), IMAGES))
    )
    assert abs(flatten_variables(reference[1])["params/stages.1.blocks.0/mlp.fc1/down"]).max() > 1e-3
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4), actual, reference)


def test_pool_global_and_center_weights_center_in_second_half():
    spots = np.zeros((1, 9, 9, 2), np.float32)
    spots[0, 4, 4, 0] = spots[0, 4, 8, 1] = 81
    means, center_means = np.asarray(pool_global_and_center([spots, np.full((1, 3, 3, 1), 5.0)])).reshape(2, 3)
    np.testing.assert_allclose([*means, center_means[2]], [1, 1, 5, 5], rtol=1e-5)
    assert center_means[1] / center_means[0] == pytest.approx(np.exp(-((4 / 9) ** 2) / (2 * 0.2**2)), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("stop", "features"), [(None, 8), (2, 2 * (4 + 16))])
def test_from_feature_map_reproduces_classifier_logits(stop, features):
    network = Classifier(BACKBONE.clone(stop=stop), Head((), 3), pool_all_stages=bool(stop))
    variables = create_random_variables(network)
    outputs, maps = network.apply(variables, IMAGES), network.apply(variables, IMAGES, method="feature_map")
    assert outputs.embedding.shape == (3, features) and maps.shape[1] > 1
    recomputed = network.apply(variables, maps, method="classify_feature_map")
    np.testing.assert_allclose(recomputed.logits, outputs.logits, atol=1e-5)


@pytest.fixture(scope="module")
def dataset():
    """Returns more features than rows, with very different scales. The first 70 rows are the training split."""
    rng = np.random.default_rng(0)
    labels = rng.choice(3, 90, p=[0.6, 0.3, 0.1]).astype(np.int32)
    inputs = (rng.normal(size=(90, 120)) + rng.normal(size=(3, 120))[labels] / 3 + 2) * rng.uniform(1, 30, 120)
    return ArrayDataset(inputs.astype(np.float32), labels, np.arange(70), compute_balancing_weights(labels[:70], 0.5))


def solve_head(dataset, penalty, start=None):
    head = Head((), 3, normalize=True)
    start = start or standardize_head(init_random_variables(jax.random.key(0), head, (120,)), dataset)
    variables = solve_linear_head(head, start, dataset, optax.softmax_cross_entropy_with_integer_labels, penalty)
    return variables, softmax(head.apply(variables, dataset.inputs).logits, axis=1)


@pytest.mark.slow
def test_solve_linear_head_matches_sklearn_logistic_regression(dataset):
    inputs = StandardScaler().fit(dataset.inputs[:70]).transform(dataset.inputs)
    reference = LogisticRegression(alpha=20, tol=1e-8).fit(inputs[:70], dataset.targets[:70], dataset.weights)
    np.testing.assert_allclose(solve_head(dataset, 20)[1], reference.predict_proba(inputs), atol=3e-3)


def test_l2_penalty_keeps_head_near_initial_weights(dataset):
    initial, _ = solve_head(dataset, 20)
    regularized, _ = solve_head(dataset._replace(targets=(dataset.targets + 1) % 3), 1e7, start=initial)
    before, after = (variables["params"]["logits"]["kernel"] for variables in (initial, regularized))
    assert np.abs(after - before).max() < 1e-3 * np.abs(before).max()


def test_balance_of_one_half_gives_geometric_mean_counts():
    labels = np.repeat([0, 1, 2], [100, 25, 1])
    assert np.bincount(labels[compute_balancing_repeats(labels, 0.5)]).tolist() == [100, 50, 10]
    np.testing.assert_allclose(
        np.bincount(labels, compute_balancing_weights(labels, 0.5)), np.array([10, 5, 1]) * 126 / 16, 1e-6
    )


def test_balancing_offsets_complete_weights_and_are_zero_for_absent_class():
    labels = np.repeat([0, 1, 3], [100, 25, 1])
    np.testing.assert_allclose(
        np.exp(compute_balancing_offsets(labels, compute_balancing_weights(labels, 0.5), 4)), [1, 2, 1, 10], 1e-5
    )


@pytest.mark.slow
def test_vote_starts_as_mean_and_is_monotonic_in_each_classifier():
    vote, logits = Vote(3, 2), np.random.default_rng(0).normal(size=(5, 3, 2)).astype(np.float32)
    variables = init_random_variables(jax.random.key(0), vote, (6,))
    np.testing.assert_allclose(vote.apply(variables, logits.reshape(5, 6)).logits, logits.mean(axis=1), atol=1e-6)
    variables["params"]["excess"] = np.array([-9.0, 0, 3])
    assert (jax.grad(lambda row: vote.apply(variables, row).logits[1])(logits[0].ravel())[1::2] > 0).all()
