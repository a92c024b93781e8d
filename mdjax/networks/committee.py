"""The committee machine: a small network that fuses the outputs of the feature classifiers."""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mdjax.config import FusionInputs
from mdjax.networks.head import Outputs


class Vote(nn.Module):
    """A weighted mean of the classifiers' logits, with few enough parameters to fit on the validation split.

    Inputs after the logits are patient features. All parameters start at zero, so weight decay shrinks the result
    toward the unweighted mean.
    """

    classifier_count: int
    num_classes: int

    @nn.compact
    def __call__(self, x: Float[Array, "... inputs"], train: bool = False) -> Outputs:
        logits, patient_features = jnp.split(x, [self.classifier_count * self.num_classes], axis=-1)
        weights = compute_vote_weights(self.param("excess", nn.initializers.zeros, (self.classifier_count,)))
        mean = jnp.einsum(
            "...vk,v->...k", logits.reshape(*x.shape[:-1], self.classifier_count, -1), weights, precision="highest"
        )
        offset = nn.Dense(self.num_classes, kernel_init=nn.initializers.zeros, name="offset")(patient_features)
        return Outputs(mean + offset, features=x, embedding=x)


def compute_vote_weights(log_weights: Float[Array, " classifiers"]) -> Float[Array, " classifiers"]:
    """Returns positive weights, so that a classifier's higher melanoma logit never lowers the fused one."""
    return jnp.exp(log_weights) / len(log_weights)


def concatenate_committee_inputs(outputs: Sequence[Outputs], kind: FusionInputs) -> Float[Array, "... inputs"]:
    """Concatenates the `kind` of each output. "softmax" omits the first class, which the others determine."""
    inputs = [
        jax.nn.softmax(output.logits)[..., 1:] if kind == "softmax" else getattr(output, kind) for output in outputs
    ]
    return jnp.concatenate(inputs, axis=-1)


def compute_log_odds(
    logits: Float[Array | np.ndarray, "... classes"], target: int | Sequence[int]
) -> Float[Array, "..."]:
    """Returns the log odds of the class or classes in `target`. Unlike a probability, it does not saturate."""
    indices = np.atleast_1d(target)
    other_logits = jnp.delete(logits, indices, axis=-1)
    return jax.nn.logsumexp(logits[..., indices], axis=-1) - jax.nn.logsumexp(other_logits, axis=-1)
