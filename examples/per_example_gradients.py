"""Per-example gradient norms of the whole view's classifier, with every image labeled melanoma, by vmap(grad).

python examples/per_example_gradients.py MODEL IMAGE...
"""

import sys

import jax
import numpy as np
import optax

import mdjax

model, paths = mdjax.load(sys.argv[1]), sys.argv[2:]
variables = model.variables["classifiers"]["whole"]


def compute_loss(params, view):
    outputs = model.pipeline.classify(
        {"classifiers": {"whole": variables | {"params": params}}}, {"whole": view}, "whole"
    )
    return -jax.nn.log_softmax(outputs["whole"].logits)[model.pipeline.melanoma]


views = np.stack([model.prepare(mdjax.read_image(path)).views["whole"] for path in paths])
gradients = jax.jit(jax.vmap(jax.grad(compute_loss), in_axes=(None, 0)))(variables["params"], views)
norms = jax.jit(jax.vmap(optax.tree.norm))(gradients)
for path, norm in zip(paths, norms, strict=True):
    print(f"{norm:8.3f} {path}")
