"""Classification targets that carry more than a class: a partial label, and the class priors of a source.

A target stays one integer, which indexes a small table, so that every training loop takes it as it takes a class.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mdjax.training.trainer import LossFn

POOLED_PRIOR_FRACTION = 0.05
"""A source's class priors take this fraction of the pooled ones, so that a class which it lacks is still a negative."""
MASKED_LOGIT_OFFSET = -30.0


class TargetTable(NamedTuple):
    """One row for each target. It holds tuples, so that equal tables share a compilation."""

    allowed_classes: tuple[tuple[bool, ...], ...]
    logit_offsets: tuple[tuple[float, ...], ...]

    def is_correct(self, logits: Float[Array, " classes"], target: Int[Array, ""]) -> Bool[Array, ""]:
        return jnp.array(self.allowed_classes)[target, logits.argmax()]


@dataclass(frozen=True)
class MarginalLoss:
    """-log of the sum of exp(-class_loss) over the allowed classes, after the target's offsets are added to the logits.

    For cross-entropy that is -log of the summed probabilities, and for an exact label it is `class_loss` itself.
    """

    class_loss: LossFn
    table: TargetTable

    def __call__(self, logits: Float[Array, " classes"], target: Int[Array, ""]) -> Float[Array, ""]:
        logits += jnp.array(self.table.logit_offsets)[target]
        losses = jax.vmap(self.class_loss, (None, 0))(logits, jnp.arange(len(logits)))
        return -jax.nn.logsumexp(-losses, where=jnp.array(self.table.allowed_classes)[target])


def encode_targets(
    allowed_classes: Bool[np.ndarray, "examples classes"], logit_offsets: Float[np.ndarray, "examples classes"]
) -> tuple[Int[np.ndarray, " examples"], TargetTable | None]:
    """Returns the targets and their table, or class indices and None if all labels are exact and all offsets 0."""
    if (allowed_classes.sum(axis=1) == 1).all() and not logit_offsets.any():
        return allowed_classes.argmax(axis=1).astype(np.int32), None
    rows, targets = np.unique(np.hstack([allowed_classes, logit_offsets]), axis=0, return_inverse=True)
    allowed, offsets = np.hsplit(rows, 2)
    table = TargetTable(tuple(map(tuple, allowed.astype(bool).tolist())), tuple(map(tuple, offsets.tolist())))
    return targets.astype(np.int32), table


def compute_source_offsets(
    class_weights: Float[np.ndarray, "examples classes"],
    sources: np.ndarray,
    *,
    mask_absent_classes: bool = False,
) -> Float[np.ndarray, "examples classes"]:
    """Returns log p(class | source) - log p(class) for each example, from its training weight on each class.

    Added to the logits in the loss, this balances the classes within each source (logit adjustment): the offsets
    explain which classes are common at a clinic, so a network gains nothing by recognizing its camera.
    With `mask_absent_classes`, a class without any weight gets no gradient, and keeps what it had learned before.
    """
    source_names, source_indices = np.unique(sources, return_inverse=True)
    totals = np.zeros((len(source_names), class_weights.shape[1]))
    np.add.at(totals, source_indices, class_weights)
    pooled_totals = totals.sum(axis=0)
    expected_totals = totals.sum(axis=1, keepdims=True) / pooled_totals.sum() * pooled_totals
    ratios = np.divide(totals, expected_totals, out=np.ones_like(totals), where=expected_totals > 0)
    offsets = np.log1p((1 - POOLED_PRIOR_FRACTION) * (ratios - 1))
    if mask_absent_classes:
        offsets[:, pooled_totals == 0] = MASKED_LOGIT_OFFSET
    return offsets[source_indices].astype(np.float32)
