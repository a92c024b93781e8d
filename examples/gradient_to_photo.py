"""Differentiate the score with respect to the image, through the committee, the classifiers and the views.

python examples/gradient_to_photo.py MODEL IMAGE
"""

import sys

import jax

import mdjax

model, image = mdjax.load(sys.argv[1]), mdjax.read_image(sys.argv[2])


def compute_score(image, variables):
    return model.apply(variables, image).score  # The log odds, which do not saturate as a probability does.


gradient = jax.jit(jax.grad(compute_score))(image.astype("float32"), model.variables)
print(gradient.shape, f"{abs(gradient).max():.2g} per gray level, at most")
