"""LightGBM's boosted trees as arrays, so that networks and trees compile into one function.

There is no tree traversal. All splits are evaluated at once, and a matrix product finds the leaf whose path agrees
with them. That has static shapes and no loop, which suits `vmap` and accelerators.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mdjax.errors import InputError

# LightGBM treats a feature with at most this magnitude as zero.
_ZERO_THRESHOLD = np.float32(1e-35)

Node = dict[str, Any]


class Forest(NamedTuple):
    """One tree per boosting round and output, padded to a common size. A binary forest has one output.

    `paths` is 1 where the path to a leaf goes left at a split, -1 where it goes right, and 0 at other splits.
    `split_counts` is the number of splits on each feature. The field names are keys in `weights.safetensors`.
    """

    features: Int[np.ndarray | Array, "rounds outputs splits"]
    thresholds: Float[np.ndarray | Array, "rounds outputs splits"]
    nan_goes_left: Bool[np.ndarray | Array, "rounds outputs splits"]
    paths: Int[np.ndarray | Array, "rounds outputs leaves splits"]
    values: Float[np.ndarray | Array, "rounds outputs leaves"]
    split_counts: Int[np.ndarray | Array, " features"]


@jax.custom_jvp
def compute_forest_logits(forest: Forest, features: Float[Array, " features"]) -> Float[Array, " classes"]:
    """Returns logits whose softmax is LightGBM's prediction. A binary forest gives two, of which the first is 0."""
    if features.shape != forest.split_counts.shape:
        raise InputError(f"features must have shape {forest.split_counts.shape}; got {features.shape}.")
    features = jnp.asarray(features, jnp.float32)
    split_values = jnp.where(jnp.abs(features) <= _ZERO_THRESHOLD, 0, features)[forest.features]
    goes_left = jnp.where(jnp.isnan(split_values), forest.nan_goes_left, split_values <= forest.thresholds)

    # Sums of ones are exact at any matmul precision.
    paths = jnp.asarray(forest.paths, jnp.float32)
    agreement = jnp.einsum("rols,ros->rol", paths, jnp.where(goes_left, 1.0, -1.0))
    is_reached = agreement == jnp.abs(paths).sum(axis=-1)
    scores = jnp.where(is_reached, forest.values, 0).sum(axis=-1).sum(axis=0)
    return jnp.pad(scores, (1, 0)) if len(scores) == 1 else scores


@compute_forest_logits.defjvp
def _raise_on_differentiation(primals: Any, tangents: Any) -> NoReturn:
    raise InputError(
        "Trees are step functions, so their gradient is zero everywhere: "
        "explain a network instead, or use weight of evidence or LIME."
    )


def convert_lightgbm_booster(booster: Any) -> Forest:
    """Converts a binary or multiclass `lightgbm.Booster`, up to its best iteration if it stopped early."""
    model = booster.dump_model()
    trees, outputs = model["tree_info"], model["num_tree_per_iteration"]
    if not trees:
        raise InputError("The LightGBM model has no trees: train it first.")
    rounds, leaves = len(trees) // outputs, max(2, *(tree["num_leaves"] for tree in trees))
    scale = _get_logit_scale(model) / (rounds if model["average_output"] else 1)

    forest = Forest(
        features=np.zeros((rounds, outputs, leaves - 1), np.int32),
        thresholds=np.zeros((rounds, outputs, leaves - 1), np.float32),
        nan_goes_left=np.zeros((rounds, outputs, leaves - 1), bool),
        paths=np.zeros((rounds, outputs, leaves, leaves - 1), np.int8),
        values=np.zeros((rounds, outputs, leaves), np.float32),
        split_counts=np.zeros(model["max_feature_idx"] + 1, np.int32),
    )
    features, thresholds, nan_goes_left, paths, values, split_counts = map(np.asarray, forest)
    for tree_index, tree in zip(np.ndindex(rounds, outputs), trees, strict=True):
        for node, path in _iterate_nodes(tree["tree_structure"], {}):
            _check_supported(node)
            if "split_index" in node:
                split = (*tree_index, node["split_index"])
                features[split] = node["split_feature"]
                thresholds[split] = _round_down(node["threshold"])
                # A model trained without NaN treats it as zero.
                nan_goes_left[split] = node["default_left"] if node["missing_type"] == "NaN" else node["threshold"] >= 0
                split_counts[node["split_feature"]] += 1
            else:
                leaf = (*tree_index, node.get("leaf_index", 0))  # A tree with no split has one leaf, and no index.
                paths[leaf][list(path)] = list(path.values())
                values[leaf] = scale * node["leaf_value"]
    return forest


def _iterate_nodes(node: Node, path: dict[int, int]) -> Iterator[tuple[Node, dict[int, int]]]:
    """Yields each node with its path: 1 (left) or -1 (right), keyed by the index of each ancestor split."""
    yield node, path
    if "split_index" in node:
        yield from _iterate_nodes(node["left_child"], path | {node["split_index"]: 1})
        yield from _iterate_nodes(node["right_child"], path | {node["split_index"]: -1})


def _round_down(threshold: float) -> np.float32:
    """Rounds down to float32. Rounding to nearest could send a feature just above `threshold` to the left."""
    nearest = np.float32(min(threshold, float(np.finfo(np.float32).max)))
    return np.nextafter(nearest, np.float32(-np.inf)) if float(nearest) > threshold else nearest


def _get_logit_scale(model: dict[str, Any]) -> float:
    match model.get("objective", "custom").split():
        case ["binary", sigmoid]:
            return float(sigmoid.removeprefix("sigmoid:"))
        case ["multiclass", _]:
            return 1.0
        case objective:
            raise InputError(f'LightGBM\'s objective must be "binary" or "multiclass"; got "{objective[0]}".')


def _check_supported(node: Node) -> None:
    if node.get("decision_type", "<=") != "<=" or node.get("missing_type") == "Zero" or "leaf_coeff" in node:
        raise InputError("Train LightGBM without categorical features, zero_as_missing or linear_tree.")
