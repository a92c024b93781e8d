"""Custom views, backbones and training functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from jaxtyping import Array, PRNGKeyArray

from mdjax.networks.backbone import Backbone
from mdjax.views.frame import ViewFunction

if TYPE_CHECKING:  # Prediction never imports optax.
    from mdjax.training.trainer import Optimizer


@dataclass(frozen=True, eq=False)
class Extensions:
    """Custom code for `mdjax.train` and `mdjax.load`. A config names views and backbones by their keys here.

    The `repr` is part of the key of a cached program, so it omits the fields that only training reads.
    """

    views: Mapping[str, ViewFunction] = field(default_factory=dict)
    backbones: Mapping[str, Callable[..., Backbone]] = field(default_factory=dict)
    loss: Callable[[Array, Array], Array] | None = field(default=None, repr=False)
    """`loss(logits, label)` for one example. It replaces the classifiers' cross-entropy."""
    optimizer: "Optimizer | None" = field(default=None, repr=False)
    """It replaces the classifiers' AdamW, with the config's `learning_rate`, `schedule` and `weight_decay`."""
    augment_fn: Callable[[PRNGKeyArray, Array, Array], tuple[Array, Array]] | None = field(default=None, repr=False)
    """`augment_fn(key, image, label)` for one example. It runs in the classifiers' steps, after `augmentation`."""


NO_EXTENSIONS = Extensions()
