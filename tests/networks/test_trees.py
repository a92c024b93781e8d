import jax
import lightgbm
import numpy as np
import pytest
from scipy.special import softmax

from mdjax.errors import InputError
from mdjax.networks.trees import compute_forest_logits, convert_lightgbm_booster

RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(900, 6)).astype(np.float32)
FEATURES[:, :2] = np.maximum(FEATURES[:, :2], 0)  # As after a ReLU.
SCORES = FEATURES @ RNG.normal(size=(6, 7)) + RNG.normal(size=(900, 7))
TRAIN, TEST = np.s_[:600], np.s_[600:]


def train_booster(classes=2, rounds=20, features=FEATURES, stop_early=False, categorical="auto", **settings):
    labels = SCORES[:, :classes].argmax(axis=1)
    objective = {"objective": "binary"} if classes == 2 else {"objective": "multiclass", "num_class": classes}
    return lightgbm.train(
        objective | {"verbose": -1, "num_threads": 1, "seed": 0, "min_data_in_leaf": 5} | settings,
        lightgbm.Dataset(features[TRAIN], labels[TRAIN], categorical_feature=categorical),
        rounds,
        valid_sets=[lightgbm.Dataset(features[TEST], labels[TEST])] if stop_early else None,
        callbacks=[lightgbm.early_stopping(5, verbose=False)] if stop_early else None,
        keep_training_booster=True,
    )


def assert_matches_lightgbm(booster, features):
    logits = jax.jit(jax.vmap(compute_forest_logits, in_axes=(None, 0)))(convert_lightgbm_booster(booster), features)
    expected = booster.predict(features, num_threads=1)
    if expected.ndim == 1:
        expected = np.stack([1 - expected, expected], axis=1)
    np.testing.assert_allclose(softmax(np.asarray(logits), axis=1), expected, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"classes": 2, "sigmoid": 0.7},
        {"classes": 7, "rounds": 200},
        {"classes": 3, "num_leaves": 100, "min_data_in_leaf": 1},
        {"classes": 2, "boosting": "rf", "bagging_fraction": 0.5, "bagging_freq": 1},
    ],
)
def test_forest_probabilities_match_lightgbm(settings):
    assert_matches_lightgbm(train_booster(**settings), FEATURES[TEST])


def test_forest_matches_lightgbm_at_and_adjacent_to_thresholds():
    booster = train_booster(classes=3, rounds=5)
    splits = booster.trees_to_dataframe().dropna(subset="threshold")
    columns = splits.split_feature.str.removeprefix("Column_").astype(int).to_numpy()
    exact = splits.threshold.to_numpy(np.float64)
    nearest = exact.astype(np.float32)
    assert (nearest > exact).any()
    for values in (nearest, np.nextafter(nearest, np.float32(np.inf)), np.nextafter(nearest, np.float32(-np.inf))):
        features = FEATURES[: len(values)].copy()
        features[np.arange(len(values)), columns] = values
        assert_matches_lightgbm(booster, features)


def test_conversion_drops_trees_after_best_iteration():
    booster = train_booster(rounds=200, stop_early=True, learning_rate=0.5)
    assert len(convert_lightgbm_booster(booster).values) == booster.best_iteration < booster.current_iteration()
    assert_matches_lightgbm(booster, FEATURES[TEST])


@pytest.mark.parametrize("classes", [2, 3])
def test_forest_without_splits_returns_prior(classes):
    booster = train_booster(classes, min_data_in_leaf=1000)
    assert not convert_lightgbm_booster(booster).split_counts.any()
    assert_matches_lightgbm(booster, FEATURES[TEST])


def test_forest_routes_nan_like_lightgbm():
    features_with_nan = np.where(np.random.default_rng(1).random(FEATURES.shape) < 0.2, np.nan, FEATURES)
    assert_matches_lightgbm(train_booster(features=features_with_nan), features_with_nan[TEST])
    assert_matches_lightgbm(train_booster(), features_with_nan[TEST])


@pytest.mark.slow
def test_forest_logits_run_eagerly_on_one_example():
    booster = train_booster()
    logits = compute_forest_logits(convert_lightgbm_booster(booster), FEATURES[0])
    np.testing.assert_allclose(logits, [0, booster.predict(FEATURES[:1], raw_score=True)[0]], atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"objective": "regression"},
        {"linear_tree": True},
        {"zero_as_missing": True},
        {"features": np.abs(FEATURES * 2).round(), "categorical": [0, 1]},
    ],
)
def test_conversion_rejects_unsupported_models(settings):
    with pytest.raises(InputError, match="LightGBM"):
        convert_lightgbm_booster(train_booster(**settings))


def test_forest_rejects_gradients_and_wrong_feature_count():
    forest = convert_lightgbm_booster(train_booster())
    with pytest.raises(InputError, match="step functions"):
        jax.grad(jax.jit(lambda features: compute_forest_logits(forest, features)[1]))(FEATURES[0])
    with pytest.raises(InputError, match="shape"):
        compute_forest_logits(forest, FEATURES[0, :5])
