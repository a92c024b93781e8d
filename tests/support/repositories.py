"""Model repositories on disk, in timm's layout."""

import json

from safetensors.numpy import save_file

from mdjax.networks.torch_tensors import create_torch_tensors

MEAN, STD = (0.1, 0.2, 0.3), (0.4, 0.5, 0.6)


def write_repository(directory, architecture, backbone=None, variables=None, **overrides):
    """Writes config.json and, if there is a `backbone`, its weights. Returns the name of the repository."""
    directory.mkdir(parents=True, exist_ok=True)
    config = {"architecture": architecture, "pretrained_cfg": {"mean": MEAN, "std": STD}} | overrides
    (directory / "config.json").write_text(json.dumps(config))
    if backbone:
        save_file(create_torch_tensors(backbone, variables), directory / "model.safetensors")
    return str(directory)


def use_offline_hub_cache(monkeypatch, directory, repository, commit="a" * 40):
    """Makes `directory` the hub's cache and every download fail. Returns the empty snapshot of `repository`."""

    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(directory))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", raise_connection_error)
    cached_repository = directory / f"models--{repository.replace('/', '--')}"
    (snapshot := cached_repository / "snapshots" / commit).mkdir(parents=True)
    (cached_repository / "refs").mkdir()
    (cached_repository / "refs" / "main").write_text(commit)
    return snapshot
