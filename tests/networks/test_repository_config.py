"""Backbones that are named by a hub repository or a directory."""

import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import mdjax
from mdjax import networks
from mdjax.model.pipeline import Pipeline
from mdjax.networks.backbones import BACKBONES
from mdjax.networks.backbones.architectures import ARCHITECTURES, FAMILIES
from mdjax.networks.pretrained import load_pretrained, locate_weights
from mdjax.networks.repository_config import create_backbone, read_architecture
from mdjax.networks.timm_weights import convert_to_timm
from mdjax.networks.variables import get_child_variables
from tests.support.backbones import IMAGES, TINY_BACKBONES, create_random_variables
from tests.support.repositories import MEAN, STD, use_offline_hub_cache, write_repository
from tests.support.timm_peers import assert_same_features, create_pretrained_peer, create_synthetic_images
from tests.support.training import create_config

DINOV2_GIANT_CONFIG = {
    "model_type": "dinov2",
    "hidden_act": "gelu",
    "hidden_size": 1536,
    "image_size": 518,
    "layer_norm_eps": 1e-6,
    "mlp_ratio": 4,
    "num_attention_heads": 24,
    "num_hidden_layers": 40,
    "patch_size": 14,
    "use_swiglu_ffn": True,
}
PREPROCESSOR_CONFIG = {"do_normalize": True, "image_mean": MEAN, "image_std": STD}


def write_transformers_repository(directory, config, preprocessor_config):
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
    return str(directory)


def test_create_classifier_reads_weights_and_normalization_from_directory(tmp_path, monkeypatch):
    backbone, _ = TINY_BACKBONES["vit"]
    monkeypatch.setitem(ARCHITECTURES, "tiny", backbone)
    monkeypatch.chdir(tmp_path)
    stored = create_random_variables(backbone)
    write_repository(tmp_path / "exports" / "tuned", "tiny", backbone, stored)
    network = networks.create_classifier("exports/tuned", num_classes=2)
    variables = networks.init_variables(jax.random.key(0), network)
    chex.assert_trees_all_equal(get_child_variables("backbone", variables), stored)
    normalized = ((IMAGES / 255 - MEAN) / STD).astype(np.float32)
    equivalent_images = 255 * (normalized * backbone.pixel_scale.std + backbone.pixel_scale.mean)
    expected = jax.jit(backbone.apply)(stored, equivalent_images).mean(axis=(1, 2))
    np.testing.assert_allclose(jax.jit(network.apply)(variables, IMAGES).embedding, expected, atol=1e-4)


def test_config_defaults_weights_to_repository():
    guide = {"backbone": "./tuned", "stages": 2}
    classifiers = [
        {"view": "whole", "backbone": "lab/net@1234"},
        {"view": "center", "backbone": "lab/net", "weights": "random"},
    ]
    config = create_config(classifiers=classifiers, segmenter={"guide": guide})
    expected = ["lab/net@1234", "random", str(Path("tuned/model.safetensors"))]
    assert [settings.weights for settings in config.backbone_settings] == expected


def test_pipeline_records_only_repositories_in_use(tmp_path, monkeypatch):
    write_repository(use_offline_hub_cache(monkeypatch, tmp_path, "lab/net", "b" * 40), "resnet18")
    names = [f"lab/net@{'b' * 40}", "lab/custom"]
    classifiers = [{"view": view, "backbone": name} for view, name in zip(("whole", "center"), names, strict=True)]
    extensions = mdjax.Extensions(backbones={"lab/custom": BACKBONES["densenet_tiny"]})
    config = Pipeline(create_config(classifiers=classifiers), extensions).config
    expected = {"backbone": names[0], "name": "resnet18", "mean": MEAN, "std": STD}
    assert config.model_dump()["architectures"] == (expected,)
    built_in = config.model_copy(update={"classifiers": create_config().classifiers})
    assert "architectures" not in Pipeline(built_in).config.model_dump()


@pytest.mark.parametrize(
    ("architecture", "overrides", "message"),
    [
        ("swin_tiny_patch4_window7_224", {}, 'not implement the architecture "swin_tiny.*' + ".*".join(FAMILIES)),
        ("resnet50_gn", {}, '"resnet50_gn".*Its ResNet architectures are resnet18, resnet26'),
        ("resnet50", {"model_args": {"act_layer": "silu"}}, 'not implement resnet50 with act_layer = "silu"'),
        ("convnext_tiny", {"model_args": {"global_pool": "max"}}, 'with global_pool = "max"'),
        ("resnet50", {"pretrained_cfg": {"mean": [0.5], "std": [0.5]}}, "invalid config: mean"),
        ("resnet50", {"pretrained_cfg": {"mean": MEAN, "std": [1, 0, 1]}}, "std.1: Input should be greater than 0"),
        ("resnet50", {"pretrained_cfg": {}}, "no valid config of timm or transformers.*mean"),
        (["resnet50"], {}, "no valid config of timm or transformers"),
        ("resnet50", {"model_type": "resnet"}, 'not implement this "resnet" model of transformers'),
    ],
)
def test_read_architecture_rejects_unimplemented_or_invalid_config(tmp_path, architecture, overrides, message):
    with pytest.raises(mdjax.InputError, match=message):
        read_architecture(write_repository(tmp_path, architecture, **overrides))


def test_read_architecture_names_unavailable_or_corrupt_config(tmp_path, monkeypatch):
    use_offline_hub_cache(monkeypatch, tmp_path / "cache", "lab/net")
    with pytest.raises(mdjax.InputError, match=r'Cannot fetch "lab/net".*a directory with config\.json'):
        read_architecture("lab/net")
    with pytest.raises(mdjax.InputError, match=r"config\.json: cannot read the config of backbone"):
        read_architecture(str(tmp_path))
    (tmp_path / "config.json").write_text("[1]")
    with pytest.raises(mdjax.InputError, match=r"config\.json: is not a JSON object"):
        read_architecture(str(tmp_path))


def test_read_architecture_matches_transformers_config_exactly(tmp_path):
    architecture = read_architecture(write_transformers_repository(tmp_path, DINOV2_GIANT_CONFIG, PREPROCESSOR_CONFIG))
    assert (architecture.name, architecture.mean, architecture.std) == ("vit_giant_patch14_dinov2", MEAN, STD)
    for change in ({"hidden_act": "relu"}, {"num_attention_heads": 12}, {"model_type": "dinov2_with_registers"}):
        with pytest.raises(mdjax.InputError, match="does not implement"):
            read_architecture(write_transformers_repository(tmp_path, DINOV2_GIANT_CONFIG | change, {}))
    write_transformers_repository(tmp_path, DINOV2_GIANT_CONFIG, PREPROCESSOR_CONFIG | {"do_rescale": False})
    with pytest.raises(mdjax.InputError, match="rescale_factor of 1/255"):
        read_architecture(str(tmp_path))


@pytest.mark.peers
@pytest.mark.parametrize(
    "repository",
    [
        "timm/resnet18.a1_in1k",
        "timm/efficientnet_b0.ra_in1k",
        "timm/tf_efficientnetv2_s.in21k",
        "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    ],
)
def test_hub_backbone_matches_timm(repository):
    peer = create_pretrained_peer(repository)
    network = networks.create_classifier(repository, num_classes=2)
    variables = get_child_variables("backbone", networks.init_variables(jax.random.key(0), network))
    assert_same_features(network.backbone, variables, peer, create_synthetic_images(224, 224))


@pytest.mark.peers
def test_directory_that_timm_saves_matches_timm(tmp_path):
    timm = pytest.importorskip("timm")
    peer = create_pretrained_peer("timm/resnet18.a1_in1k", num_classes=7, drop_rate=0.1)
    timm.models.save_for_hf(peer, tmp_path, safe_serialization=True)
    backbone = networks.create_classifier(str(tmp_path), num_classes=2).backbone
    variables = load_pretrained(backbone, backbone.default_weights)
    assert_same_features(backbone, variables, peer, create_synthetic_images(64, 64))


@pytest.mark.peers
def test_dinov2_repositories_of_transformers_and_timm_have_same_tensors():
    repository = "facebook/dinov2-small"
    backbone = create_backbone(read_architecture(repository))
    checkpoint = convert_to_timm(backbone, load_pretrained(backbone, repository))
    assert (checkpoint.mean, checkpoint.std) == BACKBONES["dinov2_small"]().pixel_scale
    expected = load_file(locate_weights(f"timm/{checkpoint.architecture}.lvd142m"))
    chex.assert_trees_all_equal(checkpoint.tensors, expected)


@pytest.mark.peers
def test_vit_of_transformers_matches_timm():
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    repository = "google/vit-base-patch16-224"
    stored = {name.removeprefix("vit."): tensor for name, tensor in load_file(locate_weights(repository)).items()}
    layers = {"norm": ["layernorm"], "patch_embed.proj": ["embeddings.patch_embeddings.projection"]}
    for index in range(12):
        block_layers = {
            "norm1": ["layernorm_before"],
            "attn.qkv": [f"attention.attention.{projection}" for projection in ("query", "key", "value")],
            "attn.proj": ["attention.output.dense"],
            "norm2": ["layernorm_after"],
            "mlp.fc1": ["intermediate.dense"],
            "mlp.fc2": ["output.dense"],
        }
        for name, parts in block_layers.items():
            layers[f"blocks.{index}.{name}"] = [f"encoder.layer.{index}.{part}" for part in parts]
    tensors = {"cls_token": stored["embeddings.cls_token"], "pos_embed": stored["embeddings.position_embeddings"]}
    for leaf in ("weight", "bias"):
        for name, parts in layers.items():
            tensors[f"{name}.{leaf}"] = np.concatenate([stored[f"{part}.{leaf}"] for part in parts])
    peer = timm.create_model(
        "vit_base_patch16_224",
        num_classes=0,
        dynamic_img_size=True,
        norm_layer=lambda width, **options: torch.nn.LayerNorm(width, 1e-12, **options),
    )
    peer.load_state_dict({name: torch.tensor(tensor) for name, tensor in tensors.items()})
    backbone = create_backbone(read_architecture(repository))
    assert_same_features(backbone, load_pretrained(backbone, repository), peer, create_synthetic_images(64, 64))
