"""Plug in a Flax backbone, and the focal loss.

python examples/own_backbone_and_loss.py DATA RUN
"""

import sys

import flax.linen as nn
import jax

import mdjax


class ThreeConvolutions(mdjax.Backbone):
    """A backbone is a sequence of stages, so that the first ones can be frozen. Give each layer a name."""

    num_stages = 3

    def stage(self, index, x, train):
        return nn.relu(nn.Conv(8 << index, (3, 3), strides=2, dtype=self.dtype, name=f"conv{index}")(x))


def focal_loss(logits, label):
    log_probability = jax.nn.log_softmax(logits)[label]
    return -((1 - jax.numpy.exp(log_probability)) ** 2) * log_probability


extensions = mdjax.Extensions(backbones={"three": ThreeConvolutions}, loss=focal_loss)
classifier = {"view": "whole", "backbone": "three", "weights": "random", "size": 32, "hidden": [16], "epochs": 3}
config = {"classifiers": [classifier], "committee": {"epochs": 3, "fit_on": "train"}}

data_directory, run_directory = sys.argv[1:]
mdjax.train(mdjax.Config.model_validate(config), data_directory, run_directory, extensions=extensions)
model = mdjax.load(run_directory, extensions)
