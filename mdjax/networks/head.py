"""Dense layers that end in class logits: a classifier's head, and the committee machine."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from mdjax.networks.backbone import Backbone
from mdjax.networks.layers import BatchNorm
from mdjax.networks.pooling import FeatureMaps, average_pool, pool_global_and_center

FLIP_AXES = ((), (1,), (2,), (1, 2))


class Outputs(NamedTuple):
    logits: Float[Array, "... classes"]
    features: Float[Array, "... features"]
    """The last hidden layer, which the paper calls the feature layer."""
    embedding: Float[Array, "... inputs"]
    """The head's input."""


class Head(nn.Module):
    hidden: tuple[int, ...]
    num_classes: int
    dropout: float = 0.0
    normalize: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: Float[Array, "batch inputs"], train: bool = False) -> Outputs:
        embedding = x
        if self.normalize:
            x = BatchNorm(x.shape[-1], name="norm")(x, train)
        features = x
        for index, width in enumerate(self.hidden):
            features = nn.relu(nn.Dense(width, dtype=self.dtype, name=f"hidden{index}")(x))
            x = nn.Dropout(self.dropout, deterministic=not train)(features)
        logits = nn.Dense(self.num_classes, dtype=jnp.float32, name="logits")(x)
        return Outputs(logits, features.astype(jnp.float32), embedding)


class Classifier(nn.Module):
    """A feature classifier: backbone, pooling, head."""

    backbone: Backbone
    head: Head
    average_flips: bool = False
    pool_all_stages: bool = False
    """Whether the head reads every stage's tap, instead of only the last output."""

    def __call__(self, images: Float[Array, "batch height width 3"], train: bool = False) -> Outputs:
        if train or not self.average_flips:
            return self.head(_compute_pooled_features(self.backbone, images, train, self.pool_all_stages), train)
        # An image's flips are adjacent, so a batch that is sharded over devices needs no collective.
        flipped = jnp.stack([jnp.flip(images, axes) for axes in FLIP_AXES], axis=1)
        outputs = self.head(
            _compute_pooled_features(self.backbone, flipped.reshape(-1, *images.shape[1:]), train, self.pool_all_stages)
        )
        return Outputs._make(output.reshape(len(images), 4, -1).mean(axis=1) for output in outputs)

    def feature_map(self, images: Float[Array, "batch height width 3"]) -> FeatureMaps:
        """Returns the last spatial feature map or, with `pool_all_stages`, all taps resized to its grid."""
        stages = self.backbone.stages(images)[: self.backbone.num_spatial_stages]
        if not self.pool_all_stages:
            return stages[-1].output
        grid = stages[-1].tap.shape[:3]
        return jnp.concatenate([jax.image.resize(tap, (*grid, tap.shape[-1]), "linear") for _, tap in stages], axis=-1)

    def classify_feature_map(self, x: FeatureMaps) -> Outputs:
        """Returns the outputs for `x`, a result of `feature_map`."""
        if self.pool_all_stages:
            return self.head(pool_global_and_center([x]))
        remaining_stages = self.backbone.clone(start=self.backbone.num_spatial_stages, parent=None)
        return self.head(average_pool(jnp.asarray(remaining_stages.apply(self.backbone.variables, x))))


class FrozenStages(nn.Module):
    """The leading stages of a classifier's backbone, with the same variable names. Pools if no stage remains."""

    backbone: Backbone
    pool_all_stages: bool = False

    def __call__(self, images: Float[Array, "batch height width 3"]) -> Float[Array, "batch rows columns channels"]:
        if self.pool_all_stages or self.backbone.stop == self.backbone.num_stages:
            return _compute_pooled_features(self.backbone, images, False, self.pool_all_stages)[:, None, None]
        return self.backbone(images)


def _compute_pooled_features(
    backbone: Backbone, images: Array, train: bool, pool_all_stages: bool
) -> Float[Array, "batch features"]:
    if pool_all_stages:
        return pool_global_and_center([stage.tap for stage in backbone.stages(images, train)])
    return average_pool(backbone(images, train))
