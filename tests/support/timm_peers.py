"""timm's models as references for the backbones."""

import jax
import numpy as np
import pytest

from mdjax.data.synthetic import SIGNS, create_synthetic_lesion
from mdjax.networks.pretrained import locate_weights


def convert_to_torch(images, peer):
    """Returns an NCHW tensor, normalized according to `peer.pretrained_cfg`."""
    torch, config = pytest.importorskip("torch"), peer.pretrained_cfg
    return torch.tensor((images / 255 - config["mean"]) / config["std"], dtype=torch.float32).permute(0, 3, 1, 2)


def create_synthetic_images(*size):
    return np.stack([create_synthetic_lesion(seed, SIGNS, size).image for seed in range(2)])


def create_pretrained_peer(repository, **options):
    """Returns timm's model with the cached weights of `repository`. Its config is timm's own, not the repository's."""
    overlay = {"file": str(locate_weights(repository)), "custom_load": False}
    return pytest.importorskip("timm").create_model(
        repository.removeprefix("timm/"), pretrained=True, pretrained_cfg_overlay=overlay, **options
    )


def create_random_peer(name, images, **options):
    """Returns timm's model `name` with random values in every tensor, so that each one affects the features."""
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    torch.manual_seed(0)
    peer = timm.create_model(name, **options)
    norms = [module for module in peer.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for key, parameter in peer.named_parameters():
            if parameter.ndim == 1 and not key.endswith("bias"):
                parameter.uniform_(0.2, 0.6)
            elif parameter.ndim == 1 or key.endswith("_token"):
                parameter.normal_(0, 0.05)
            elif key.endswith("weight"):
                parameter.normal_(0, parameter[0].numel() ** -0.5)
        for norm in norms:
            norm.momentum = 1.0
            norm.bias.normal_(0.2, 0.2)
        peer(convert_to_torch(images, peer))  # Running statistics that match the weights keep the features near 1.
        for norm in norms:
            norm.running_var *= torch.empty_like(norm.running_var).uniform_(0.9, 1.2)
    return peer.eval()


def compute_peer_features(peer, images):
    """Returns the pooled features. A transformer's are its class token, then its mean patch token."""
    with pytest.importorskip("torch").no_grad():
        outputs = peer.eval().forward_features(convert_to_torch(images, peer))
        if outputs.ndim == 4:
            return peer.forward_head(outputs, pre_logits=True).numpy()
        return np.hstack([outputs[:, 0].numpy(), outputs[:, peer.num_prefix_tokens :].mean(1).numpy()])


def assert_same_features(backbone, variables, peer, images):
    expected = compute_peer_features(peer, images)
    features = jax.jit(backbone.apply)(variables, images).mean(axis=(1, 2))
    assert (expected[0] - expected[1]).std() > 0.01
    np.testing.assert_allclose(features, expected, atol=1e-4, rtol=0)
