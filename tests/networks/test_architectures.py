"""Compares each architecture, and its export, with timm's model of the same name."""

import numpy as np
import pytest

from mdjax.errors import InputError
from mdjax.networks.backbone import PixelScale
from mdjax.networks.backbones import BACKBONES
from mdjax.networks.backbones.architectures import ARCHITECTURES, find_architecture
from mdjax.networks.backbones.efficientnet import EfficientNet
from mdjax.networks.backbones.vision_transformer import VisionTransformer
from mdjax.networks.timm_weights import convert_to_timm
from mdjax.networks.torch_tensors import convert_torch_tensors, get_shapes_by_path, map_tensors
from tests.support.backbones import create_random_variables
from tests.support.timm_peers import assert_same_features, create_random_peer, create_synthetic_images

TRANSFORMER_OPTIONS = {"dynamic_img_size": True}


def get_tensors(peer):
    return {name: tensor.numpy() for name, tensor in peer.state_dict().items()}


def test_find_architecture_ignores_training_options_but_not_layers():
    assert find_architecture(BACKBONES["resnet101"](dtype="bfloat16", stop=2, resize_to=64)) == "resnet101"
    assert find_architecture(BACKBONES["dinov2_small"](lora_rank=4)) == "vit_small_patch14_dinov2"
    assert find_architecture(BACKBONES["dinov2_small"](epsilon=1e-12)) is None


def test_convert_to_timm_rejects_unknown_architecture_and_missing_stage():
    with pytest.raises(InputError, match="timm has no architecture that equals this DenseNet"):
        convert_to_timm(BACKBONES["densenet_tiny"](), {})
    backbone = ARCHITECTURES["resnet10t"].clone(stop=1)
    with pytest.raises(InputError, match=r'no array "batch_stats/layer1\.0/bn1/mean" of shape \(64,\)'):
        convert_to_timm(backbone, create_random_variables(backbone))


@pytest.mark.peers
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_tensor_shapes_and_layer_options_match_timm(name):
    timm, torch, backbone = pytest.importorskip("timm"), pytest.importorskip("torch"), ARCHITECTURES[name]
    with torch.device("meta"):
        peer = timm.create_model(name, num_classes=0)
    specs = map_tensors(get_shapes_by_path(backbone), backbone.tensor_layouts[0])
    expected = {key: tensor.shape for key, tensor in peer.state_dict().items() if "num_batches_tracked" not in key}
    assert {key: spec.shape for key, spec in specs.items()} == expected

    # No shape shows these options.
    epsilons = {module.eps for module in peer.modules() if isinstance(module, torch.nn.LayerNorm)}
    assert epsilons <= {getattr(backbone, "epsilon", None)}
    if isinstance(backbone, VisionTransformer):
        assert backbone.heads == peer.blocks[0].attn.num_heads
    if isinstance(backbone, EfficientNet):
        assert (
            backbone.is_from_tensorflow == isinstance(peer.conv_stem, timm.layers.Conv2dSame) == (peer.bn1.eps == 1e-3)
        )
        strides = [max(conv.stride[0] for conv in level.modules() if hasattr(conv, "stride")) for level in peer.blocks]
        assert [level.stride for level in backbone.levels] == strides


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:Mapping deprecated model name")
@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("resnet18", (97, 70)),
        ("resnet10t", (97, 70)),
        ("resnet101", (97, 70)),
        ("resnext50d_32x4d", (97, 70)),
        ("densenet169", (97, 70)),
        ("vgg11_bn", (224, 224)),
        ("convnext_atto", (97, 70)),
        ("convnextv2_atto", (97, 70)),
        ("efficientnet_b0", (97, 70)),
        ("tf_efficientnet_b0", (97, 70)),
        ("tf_efficientnetv2_b0", (97, 70)),
        ("efficientnetv2_rw_s", (97, 70)),
        ("vit_tiny_patch16_224", (96, 64)),
        ("deit3_small_patch16_224", (96, 64)),
        ("vit_small_patch14_dinov2", (98, 70)),
        ("vit_small_patch14_reg4_dinov2", (98, 42)),
        ("inception_v3", (160, 128)),
        ("legacy_xception", (97, 70)),
    ],
)
def test_random_weights_match_timm_and_export_loads_strictly(name, size):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    images, backbone = create_synthetic_images(*size), ARCHITECTURES[name]
    peer = create_random_peer(name, images, **TRANSFORMER_OPTIONS if isinstance(backbone, VisionTransformer) else {})
    scale = PixelScale(peer.pretrained_cfg["mean"], peer.pretrained_cfg["std"])
    backbone, tensors = backbone.clone(pixel_scale_override=scale), get_tensors(peer)
    variables = convert_torch_tensors(backbone, tensors, source=name)
    assert_same_features(backbone, variables, peer, images)

    checkpoint = convert_to_timm(backbone, variables)
    assert (checkpoint.architecture, checkpoint.mean, checkpoint.std) == (name, *scale)
    timm.create_model(checkpoint.architecture, num_classes=0).load_state_dict(
        {key: torch.tensor(tensor) for key, tensor in checkpoint.tensors.items()}, strict=True
    )
    for key, tensor in checkpoint.tensors.items():
        np.testing.assert_array_equal(tensor, tensors[key], err_msg=key)


@pytest.mark.peers
def test_swiglu_block_matches_timm():
    name, images = "vit_giant_patch14_dinov2", create_synthetic_images(56, 42)
    peer = create_random_peer(name, images, depth=2, embed_dim=48, **TRANSFORMER_OPTIONS)
    backbone = ARCHITECTURES[name].clone(depth=2, width=48)
    assert_same_features(backbone, convert_torch_tensors(backbone, get_tensors(peer), source=name), peer, images)


@pytest.mark.peers
@pytest.mark.parametrize(("name", "options"), [("vit_tiny_patch16_224", TRANSFORMER_OPTIONS), ("convnext_atto", {})])
def test_export_merges_lora(name, options):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    peer = timm.create_model(name, num_classes=0, **options)
    scale = PixelScale(peer.pretrained_cfg["mean"], peer.pretrained_cfg["std"])
    backbone = ARCHITECTURES[name].clone(lora_rank=2, lora_start_stage=11, pixel_scale_override=scale)
    variables = create_random_variables(backbone, (64, 64, 3))
    checkpoint = convert_to_timm(backbone, variables)
    peer.load_state_dict({key: torch.tensor(tensor) for key, tensor in checkpoint.tensors.items()}, strict=True)
    assert_same_features(backbone, variables, peer, create_synthetic_images(64, 64))
