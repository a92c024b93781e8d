"""Backbones with few channels, and random variables for them."""

from functools import cache

import numpy as np

from mdjax.networks.backbones.convnext import ConvNeXt
from mdjax.networks.backbones.efficientnet import EfficientNet, Level
from mdjax.networks.backbones.vision_transformer import VisionTransformer
from mdjax.networks.backbones.xception import Xception
from mdjax.networks.variables import flatten_variables, get_variable_shapes, unflatten_variables

IMAGES = np.random.default_rng(0).uniform(0, 255, (3, 44, 31, 3)).astype(np.float32)
TINY_BACKBONES = {
    "convnext": (ConvNeXt(blocks=(0, 1), width=4), 2),
    "convnextv2": (ConvNeXt(blocks=(1,), width=4, has_response_norm=True), 2),
    "dinov2": (VisionTransformer(depth=2, width=8, heads=2, native_grid=5), 2),
    "efficientnet": (
        EfficientNet(
            levels=(
                Level("conv", 1, 4),
                Level("fused", 1, 8, 2, 2),
                Level("separable", 1, 8),
                Level("inverted", 1, 8, 2, 2),
            ),
            stem_width=4,
            final_width=8,
            is_from_tensorflow=True,
        ),
        3,
    ),
    "vit": (
        VisionTransformer(
            depth=2,
            width=8,
            heads=2,
            patch_size=8,
            native_grid=4,
            register_count=4,
            has_class_position=False,
            has_layer_scale=False,
        ),
        2,
    ),
    "xception": (Xception(stem=(4, 4), blocks=((8,), (8,)), exit_widths=(8,)), 2),
}
"""Pairs of a backbone and a stage index at which to split it."""


@cache
def create_random_variables(backbone, input_shape=IMAGES.shape[1:]):
    rng = np.random.default_rng(0)

    def sample_array(name, shape):
        if name.endswith("/kernel"):
            return rng.normal(0, np.prod(shape[:-1]) ** -0.5, shape)
        return rng.uniform(0.5, 1.5, shape) - (not name.endswith(("/scale", "/var")))

    shapes = flatten_variables(get_variable_shapes(backbone, input_shape))
    return unflatten_variables(
        {name: sample_array(name, abstract_array.shape).astype(np.float32) for name, abstract_array in shapes.items()}
    )
