"""Occlude each patch of an image for a custom network, recomputing only the activations that the patch affects.

python examples/incremental_network.py
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

import mdjax

network = nn.Sequential([nn.Conv(16, (3, 3)), nn.relu, nn.Conv(16, (3, 3), 2), nn.relu, lambda x: x.mean((0, 1))])
image = jax.random.uniform(jax.random.key(0), (64, 64, 3))
variables = network.init(jax.random.key(1), image)


def compute_features(image):
    return network.apply(variables, image)


corners = jnp.mgrid[0:64:8, 0:64:8].reshape(2, -1).T
occluded = mdjax.incremental(compute_features)(image, jnp.zeros((len(corners), 8, 8, 3)), corners)
print(jnp.linalg.norm(occluded - compute_features(image)[None], axis=1).reshape(8, 8).round(4))
