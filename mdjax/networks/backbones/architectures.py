"""The architectures of timm that mdjax implements exactly, by timm's names. Any other name is an error."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from mdjax.networks.backbone import Backbone
from mdjax.networks.backbones.convnext import ConvNeXt
from mdjax.networks.backbones.densenet import DenseNet
from mdjax.networks.backbones.efficientnet_sizes import EFFICIENTNETS, EFFICIENTNETS_V2
from mdjax.networks.backbones.inception_resnet import InceptionResNetV2
from mdjax.networks.backbones.inception_v3 import InceptionV3
from mdjax.networks.backbones.resnet import ResNet
from mdjax.networks.backbones.vgg import VGG
from mdjax.networks.backbones.vision_transformer import VisionTransformer
from mdjax.networks.backbones.xception import Xception

_RESNET_SIZES = {
    10: ResNet(blocks=(1, 1, 1, 1), has_bottlenecks=False),
    14: ResNet(blocks=(1, 1, 1, 1)),
    18: ResNet(blocks=(2, 2, 2, 2), has_bottlenecks=False),
    26: ResNet(blocks=(2, 2, 2, 2)),
    34: ResNet(blocks=(3, 4, 6, 3), has_bottlenecks=False),
    50: ResNet(blocks=(3, 4, 6, 3)),
    101: ResNet(blocks=(3, 4, 23, 3)),
    152: ResNet(blocks=(3, 8, 36, 3)),
    200: ResNet(blocks=(3, 24, 36, 3)),
}
_RESNET_D: dict[str, Any] = {"deep_stem": (32, 32, 64), "has_pooled_shortcuts": True}
_RESNET_VARIANTS: list[tuple[str, tuple[int, ...], dict[str, Any]]] = [
    ("resnet{}", (18, 26, 34, 50, 101, 152, 200), {}),
    ("resnet{}c", (50, 101, 152), {"deep_stem": (32, 32, 64)}),
    ("resnet{}d", (18, 26, 34, 50, 101, 152, 200), _RESNET_D),
    ("resnet{}s", (50, 101, 152), {"deep_stem": (64, 64, 128)}),
    ("resnet{}t", (10, 14, 26, 50), _RESNET_D | {"deep_stem": (24, 32, 64)}),
    ("wide_resnet{}_2", (50, 101), {"bottleneck_width": 128}),
    ("resnext{}_32x4d", (50, 101), {"groups": 32, "bottleneck_width": 128}),
    ("resnext{}d_32x4d", (50,), _RESNET_D | {"groups": 32, "bottleneck_width": 128}),
    *((f"resnext{{}}_32x{width}d", (101,), {"groups": 32, "bottleneck_width": 32 * width}) for width in (8, 16, 32)),
    ("resnext{}_64x4d", (101,), {"groups": 64, "bottleneck_width": 256}),
]

_VGG_DEPTHS = {11: (1, 1, 2, 2, 2), 13: (2, 2, 2, 2, 2), 16: (2, 2, 3, 3, 3), 19: (2, 2, 4, 4, 4)}

_CONVNEXT_SIZES = {
    "atto": ConvNeXt(blocks=(2, 2, 6, 2), width=40, has_pointwise_convs=True),
    "femto": ConvNeXt(blocks=(2, 2, 6, 2), width=48, has_pointwise_convs=True),
    "pico": ConvNeXt(blocks=(2, 2, 6, 2), width=64, has_pointwise_convs=True),
    "nano": ConvNeXt(blocks=(2, 2, 8, 2), width=80, has_pointwise_convs=True),
    "tiny": ConvNeXt(blocks=(3, 3, 9, 3), width=96),
    "small": ConvNeXt(blocks=(3, 3, 27, 3), width=96),
    "base": ConvNeXt(blocks=(3, 3, 27, 3), width=128),
    "large": ConvNeXt(blocks=(3, 3, 27, 3), width=192),
}

_VIT_SIZES = {
    "tiny": VisionTransformer(depth=12, width=192, heads=3),
    "small": VisionTransformer(depth=12, width=384, heads=6),
    "medium": VisionTransformer(depth=12, width=512, heads=8),
    "base": VisionTransformer(depth=12, width=768, heads=12),
    "large": VisionTransformer(depth=24, width=1024, heads=16),
    "huge": VisionTransformer(depth=32, width=1280, heads=16),
    "giant": VisionTransformer(depth=40, width=1408, heads=16, mlp_ratio=48 / 11),
    "gigantic": VisionTransformer(depth=48, width=1664, heads=16, mlp_ratio=64 / 13),
}
_VIT_VARIANTS = [  # The prefix, the sizes, the patch sizes and the image sizes.
    ("vit", ("tiny",), (16,), (224, 384)),
    ("vit", ("small", "base", "large"), (16, 32), (224, 384)),
    ("vit", ("small", "base"), (8,), (224,)),
    ("vit", ("large", "huge", "giant", "gigantic"), (14,), (224,)),
    ("deit", ("tiny", "small"), (16,), (224,)),
    ("deit", ("base",), (16,), (224, 384)),
    ("deit3", ("small", "base", "large"), (16,), (224, 384)),
    ("deit3", ("medium",), (16,), (224,)),
    ("deit3", ("huge",), (14,), (224,)),
]
_DINOV2_SIZES = {size: _VIT_SIZES[size] for size in ("small", "base", "large")} | {
    "giant": VisionTransformer(depth=40, width=1536, heads=24, mlp_ratio=16 / 3, has_swiglu=True)
}

FAMILIES: Mapping[str, Mapping[str, Backbone]] = {
    "ResNet": {
        template.format(depth): _RESNET_SIZES[depth].clone(**options)
        for template, depths, options in _RESNET_VARIANTS
        for depth in depths
    },
    "DenseNet": {
        "densenet121": DenseNet(blocks=(6, 12, 24, 16)),
        "densenet161": DenseNet(blocks=(6, 12, 36, 24), growth=48),
        "densenet169": DenseNet(blocks=(6, 12, 32, 32)),
        "densenet201": DenseNet(blocks=(6, 12, 48, 32)),
        "densenet264d": DenseNet(blocks=(6, 12, 64, 48), growth=48, has_deep_stem=True),
    },
    "VGG": {
        f"vgg{size}{suffix}": VGG(depths=depths, has_batch_norm=bool(suffix))
        for size, depths in _VGG_DEPTHS.items()
        for suffix in ("", "_bn")
    },
    "ConvNeXt": {
        **{f"convnext_{size}": backbone for size, backbone in _CONVNEXT_SIZES.items()},
        "convnext_xlarge": ConvNeXt(blocks=(3, 3, 27, 3), width=256),
        "convnext_xxlarge": ConvNeXt(blocks=(3, 4, 30, 3), width=384, epsilon=1e-5),
        **{f"convnextv2_{size}": backbone.clone(has_response_norm=True) for size, backbone in _CONVNEXT_SIZES.items()},
        "convnextv2_huge": ConvNeXt(blocks=(3, 3, 27, 3), width=352, has_response_norm=True),
    },
    "EfficientNet": EFFICIENTNETS,
    "EfficientNetV2": EFFICIENTNETS_V2,
    "ViT": {
        f"{prefix}_{size}_patch{patch_size}_{image_size}": _VIT_SIZES[size].clone(
            patch_size=patch_size,
            native_grid=image_size // patch_size,
            has_layer_scale=prefix == "deit3",
            has_class_position=prefix != "deit3",
        )
        for prefix, sizes, patch_sizes, image_sizes in _VIT_VARIANTS
        for size in sizes
        for patch_size in patch_sizes
        for image_size in image_sizes
    },
    "DINOv2": {
        **{f"vit_{size}_patch14_dinov2": backbone for size, backbone in _DINOV2_SIZES.items()},
        **{
            f"vit_{size}_patch14_reg4_dinov2": backbone.clone(register_count=4, has_class_position=False)
            for size, backbone in _DINOV2_SIZES.items()
        },
    },
    "Inception": {"inception_v3": InceptionV3(), "inception_resnet_v2": InceptionResNetV2()},
    "Xception": {"legacy_xception": Xception()},
}

ARCHITECTURES: Mapping[str, Backbone] = {
    name: backbone for family in FAMILIES.values() for name, backbone in family.items()
}


def find_architecture(backbone: Backbone) -> str | None:
    """Returns the first name in `ARCHITECTURES` with the layers of `backbone`, whatever its dtype, stages or LoRA."""
    options = {field.name: getattr(backbone, field.name) for field in fields(Backbone) if field.name != "parent"}
    return next(
        (
            name
            for name, candidate in ARCHITECTURES.items()
            if type(candidate) is type(backbone) and candidate.clone(**options) == backbone.clone()
        ),
        None,
    )
