"""The published sizes of EfficientNet and EfficientNetV2, by timm's names."""

from collections.abc import Mapping, Sequence

from mdjax.networks.backbones.efficientnet import EfficientNet, Level, scale_efficientnet

_B0 = EfficientNet(
    levels=(
        Level("separable", depth=1, width=16),
        Level("inverted", depth=2, width=24, stride=2, expansion=6),
        Level("inverted", depth=2, width=40, stride=2, expansion=6, size=5),
        Level("inverted", depth=3, width=80, stride=2, expansion=6),
        Level("inverted", depth=3, width=112, stride=1, expansion=6, size=5),
        Level("inverted", depth=4, width=192, stride=2, expansion=6, size=5),
        Level("inverted", depth=1, width=320, stride=1, expansion=6),
    )
)
_SCALING_FACTORS = {
    "b0": (1.0, 1.0),
    "b1": (1.0, 1.1),
    "b2": (1.1, 1.2),
    "b3": (1.2, 1.4),
    "b4": (1.4, 1.8),
    "b5": (1.6, 2.2),
    "b6": (1.8, 2.6),
    "b7": (2.0, 3.1),
    "b8": (2.2, 3.6),
    "l2": (4.3, 5.3),
}
"""Of the widths and of the depths."""

_V2_KINDS = ("conv", "fused", "fused", "inverted", "inverted", "inverted", "inverted")
_V2_STRIDES = (1, 2, 2, 2, 1, 2, 1)
_V2_EXPANSIONS = (1, 4, 4, 4, 6, 6, 6)


def _create_v2(stem_width: int, depths: Sequence[int], widths: Sequence[int]) -> EfficientNet:
    levels = map(Level._make, zip(_V2_KINDS, depths, widths, _V2_STRIDES, _V2_EXPANSIONS, [3] * 7, strict=False))
    return EfficientNet(levels=tuple(levels), stem_width=stem_width)


def _add_tensorflow_variants(backbones: Mapping[str, EfficientNet]) -> dict[str, EfficientNet]:
    return {
        **backbones,
        **{f"tf_{name}": backbone.clone(is_from_tensorflow=True) for name, backbone in backbones.items()},
    }


_V2_B0 = _create_v2(32, (1, 2, 2, 3, 5, 8), (16, 32, 48, 96, 112, 192)).clone(is_from_tensorflow=True)
_V2_S = _create_v2(24, (2, 4, 4, 6, 9, 15), (24, 48, 64, 128, 160, 256))
_V2_RW_S = _V2_S.clone(
    levels=(_V2_S.levels[0]._replace(kind="fused"), *_V2_S.levels[1:-1], _V2_S.levels[-1]._replace(width=272)),
    final_width=1792,
)

EFFICIENTNETS = _add_tensorflow_variants(
    {f"efficientnet_{size}": scale_efficientnet(_B0, *factors) for size, factors in _SCALING_FACTORS.items()}
)
EFFICIENTNETS_V2 = {
    **_add_tensorflow_variants(
        {
            "efficientnetv2_s": _V2_S,
            "efficientnetv2_m": _create_v2(24, (3, 5, 5, 7, 14, 18, 5), (24, 48, 80, 160, 176, 304, 512)),
            "efficientnetv2_l": _create_v2(32, (4, 7, 7, 10, 19, 25, 7), (32, 64, 96, 192, 224, 384, 640)),
            "efficientnetv2_xl": _create_v2(32, (4, 8, 8, 16, 24, 32, 8), (32, 64, 96, 192, 256, 512, 640)),
        }
    ),
    **{
        f"tf_efficientnetv2_{size}": scale_efficientnet(_V2_B0, *_SCALING_FACTORS[size], min_fraction=0)
        for size in ("b0", "b1", "b2", "b3")
    },
    "efficientnetv2_rw_t": scale_efficientnet(_V2_S, 0.8, 0.9),
    "efficientnetv2_rw_s": _V2_RW_S,
    "efficientnetv2_rw_m": scale_efficientnet(_V2_RW_S, 1.2, (1.2, 1.2, 1.2, 1.2, 1.6, 1.6)),
}
