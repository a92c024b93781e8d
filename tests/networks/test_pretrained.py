import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mdjax.errors import InputError
from mdjax.networks.backbones import BACKBONES, DEFAULT_WEIGHTS
from mdjax.networks.backbones.densenet import DenseNet
from mdjax.networks.pretrained import load_pretrained, locate_weights
from mdjax.networks.torch_tensors import convert_torch_tensors
from mdjax.networks.variables import flatten_variables
from tests.support.repositories import use_offline_hub_cache
from tests.support.timm_peers import (
    assert_same_features,
    convert_to_torch,
    create_pretrained_peer,
    create_synthetic_images,
)

STEM = DenseNet(blocks=(1,), growth=2, stop=1)
TESTED_SEPARATELY = ("densenet169", "resnet101", "resnet152", "dinov2_small")


def create_stem_tensors():
    norm = {f"features.norm0.{name}": np.ones(4, "f4") for name in ("weight", "bias", "running_mean", "running_var")}
    ignored = {"features.norm0.num_batches_tracked": np.array(3), "classifier.weight": np.ones((10, 4), "f4")}
    return norm | ignored | {"features.conv0.weight": np.arange(4 * 3 * 49, dtype="f4").reshape(4, 3, 7, 7)}


def test_load_pretrained_transposes_kernels_from_torch_layout(tmp_path):
    save_file(create_stem_tensors(), tmp_path / "stem.safetensors")
    kernel = load_pretrained(STEM, str(tmp_path / "stem.safetensors"))["params"]["features.conv0"]["kernel"]
    assert kernel[5, 6, 2, 1] == create_stem_tensors()["features.conv0.weight"][1, 2, 5, 6]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"features.norm0.bias": None}, 'no tensor "features.norm0.bias"'),
        ({"features.extra.weight": np.ones(1)}, 'does not use, such as "features.extra.weight"'),
        ({"features.norm0.bias": np.ones(5)}, r"shape \(5,\), but the backbone needs \(4,\)"),
    ],
)
def test_convert_torch_tensors_rejects_missing_unused_or_mismatched_tensor(overrides, message):
    tensors = {name: tensor for name, tensor in (create_stem_tensors() | overrides).items() if tensor is not None}
    with pytest.raises(InputError, match=message):
        convert_torch_tensors(STEM, tensors, source="file")


def test_load_pretrained_caches_file_until_modified(tmp_path):
    path = tmp_path / "stem.safetensors"
    save_file(create_stem_tensors(), path)
    first = load_pretrained(STEM, str(path))
    bias = first["params"].pop("features.norm0")["bias"]
    assert load_pretrained(STEM, str(path))["params"]["features.norm0"]["bias"] is bias
    with pytest.raises(ValueError, match="read-only"):
        bias[0] = 5
    save_file(create_stem_tensors() | {"features.norm0.bias": np.full(4, 2, "f4")}, tmp_path / "new")
    (tmp_path / "new").replace(path)
    assert load_pretrained(STEM, str(path))["params"]["features.norm0"]["bias"].tolist() == [2] * 4
    with pytest.raises(InputError, match="the backbone needs"):
        load_pretrained(STEM.clone(growth=3), str(path))
    path.unlink()
    with pytest.raises(InputError, match="no such file"):
        load_pretrained(STEM, str(path))


def test_load_pretrained_downloads_only_on_cache_miss(tmp_path, monkeypatch):
    save_file(create_stem_tensors(), use_offline_hub_cache(monkeypatch, tmp_path, "lab/stem") / "model.safetensors")
    assert load_pretrained(STEM, "lab/stem")["params"]["features.conv0"]["kernel"].shape == (7, 7, 3, 4)
    with pytest.raises(InputError, match=r'Cannot fetch "lab/other" .*ConnectionError'):
        load_pretrained(STEM, "lab/other")


@pytest.mark.peers
@pytest.mark.parametrize("name", [name for name in DEFAULT_WEIGHTS if name not in TESTED_SEPARATELY])
def test_pretrained_features_match_timm(name):
    peer = create_pretrained_peer(DEFAULT_WEIGHTS[name])
    backbone, images = (
        BACKBONES[name](),
        create_synthetic_images(224, 224) if name == "vgg16" else create_synthetic_images(256, 128),
    )
    assert_same_features(backbone, load_pretrained(backbone, DEFAULT_WEIGHTS[name]), peer, images)


def create_timm_dinov2(timm, torch):
    """Returns timm's DINOv2, loaded with the weights that are published in the `transformers` layout."""
    renamings = {
        "embeddings.position_embeddings": "pos_embed",
        "embeddings.patch_embeddings.projection": "patch_embed.proj",
        "embeddings.": "",
        "encoder.layer": "blocks",
        "attention.attention": "attn",
        "attention.output.dense": "attn.proj",
        "layer_scale": "ls",
        "lambda1": "gamma",
        "layernorm": "norm",
    }
    tensors = {}
    for name, tensor in load_file(locate_weights(DEFAULT_WEIGHTS["dinov2_small"])).items():
        for old, new in renamings.items():
            name = name.replace(old, new)
        tensors[name] = torch.tensor(tensor)
    del tensors["mask_token"]
    peer = timm.create_model("vit_small_patch14_dinov2", dynamic_img_size=True)
    for name in peer.state_dict():
        if "qkv" in name:
            tensors[name] = torch.cat(
                [tensors.pop(name.replace("qkv", projection)) for projection in ("query", "key", "value")]
            )
    peer.load_state_dict(tensors)
    return peer.eval()


@pytest.mark.peers
@pytest.mark.parametrize(("size", "resized"), [((224, 224), (224, 224)), ((256, 128), (252, 126))])
def test_dinov2_class_and_patch_tokens_match_timm(size, resized):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    peer, backbone, images = (
        create_timm_dinov2(timm, torch),
        BACKBONES["dinov2_small"](),
        create_synthetic_images(*size),
    )
    with torch.no_grad():
        pixels = torch.nn.functional.interpolate(
            convert_to_torch(images, peer), resized, mode="bicubic", antialias=True
        )
        tokens = peer.forward_features(pixels).numpy()
    features = jax.jit(backbone.apply)(load_pretrained(backbone, DEFAULT_WEIGHTS["dinov2_small"]), images)
    expected = np.concatenate([tokens[:, 0], tokens[:, 1:].mean(axis=1)], axis=-1)
    np.testing.assert_allclose(features.mean(axis=(1, 2)), expected, atol=1e-4, rtol=0)
    np.testing.assert_allclose(features[..., 384:].reshape(2, -1, 384), tokens[:, 1:], atol=2e-3, rtol=0)


@pytest.mark.peers
def test_training_gradients_and_batch_stats_match_timm():
    timm, backbone = pytest.importorskip("timm"), DenseNet(blocks=(2, 3, 2, 2), growth=8)
    pytest.importorskip("torch").manual_seed(0)
    peer = timm.create_model("densenet121", growth_rate=8, block_config=(2, 3, 2, 2))
    images = np.random.default_rng(0).uniform(0, 255, (8, 96, 96, 3))

    def convert_tensors(tensors):
        return convert_torch_tensors(
            backbone, {key: value.numpy().copy() for key, value in tensors.items()}, source="timm"
        )

    variables = convert_tensors(peer.state_dict())

    def compute_loss(params):
        features, statistics = backbone.apply({**variables, "params": params}, images, True, mutable="batch_stats")
        return jax.numpy.sin(features).mean(), statistics

    gradients, statistics = jax.jit(jax.grad(compute_loss, has_aux=True))(variables["params"])
    peer.forward_features(convert_to_torch(images, peer)).sin().mean().backward()
    expected = convert_tensors(
        peer.state_dict() | {key: p.grad for key, p in peer.features.named_parameters("features")}
    )
    for name, actual in flatten_variables({"params": gradients, **statistics}).items():
        reference = flatten_variables(expected)[name]
        # PyTorch's running variance has Bessel's correction, which Flax's lacks.
        assert np.linalg.norm(actual - reference) <= 5e-3 * np.linalg.norm(reference) + 1e-6, name
