"""The backbones that a config can name without a repository."""

from collections.abc import Callable, Mapping

from mdjax.networks.backbone import Backbone
from mdjax.networks.backbones.architectures import ARCHITECTURES
from mdjax.networks.backbones.densenet import DenseNet

BACKBONES: Mapping[str, Callable[..., Backbone]] = {
    "convnext_tiny": ARCHITECTURES["convnext_tiny"].clone,
    "densenet121": ARCHITECTURES["densenet121"].clone,
    "densenet169": ARCHITECTURES["densenet169"].clone,
    "densenet201": ARCHITECTURES["densenet201"].clone,
    "densenet_tiny": DenseNet(blocks=(1, 2), growth=12).clone,
    "dinov2_small": ARCHITECTURES["vit_small_patch14_dinov2"].clone,
    "inception_resnet_v2": ARCHITECTURES["inception_resnet_v2"].clone,
    "inception_v3": ARCHITECTURES["inception_v3"].clone,
    "resnet50": ARCHITECTURES["resnet50"].clone,
    "resnet101": ARCHITECTURES["resnet101"].clone,
    "resnet152": ARCHITECTURES["resnet152"].clone,
    "vgg16": ARCHITECTURES["vgg16"].clone,
    "xception": ARCHITECTURES["legacy_xception"].clone,
}

DEFAULT_WEIGHTS: Mapping[str, str] = {
    "convnext_tiny": "timm/convnext_tiny.fb_in22k",
    "densenet121": "timm/densenet121.tv_in1k",
    "densenet169": "timm/densenet169.tv_in1k",
    "densenet201": "timm/densenet201.tv_in1k",
    "dinov2_small": "facebook/dinov2-small",
    "inception_resnet_v2": "timm/inception_resnet_v2.tf_in1k",
    "inception_v3": "timm/inception_v3.tv_in1k",
    "resnet50": "timm/resnet50.tv_in1k",
    "resnet101": "timm/resnet101.tv_in1k",
    "resnet152": "timm/resnet152.tv_in1k",
    "vgg16": "timm/vgg16.tv_in1k",
}
"""Repositories on the Hugging Face hub. Other backbones need a weights file, or start from random weights."""
