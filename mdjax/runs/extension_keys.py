"""Identifies custom views, backbones, training functions and weights files, for the store and for a run's records."""

from functools import partial
from typing import Any

import jax
import numpy as np

from mdjax.config import ClassifierConfig
from mdjax.data.keys import CodeKey, compute_loss_key, compute_program_key, hash_json
from mdjax.model.pipeline import Pipeline
from mdjax.networks.pretrained import locate_weights
from mdjax.runs.caching import compute_backbone_key, compute_view_key
from mdjax.runs.warm_start import get_trainable_shapes
from mdjax.system.checksums import compute_file_checksum


def get_extension_keys(pipeline: Pipeline) -> dict[str, str]:
    """Returns a hash of settings extension that the config uses, by a name such as "loss/focal_loss"."""
    config, extensions = pipeline.config, pipeline.extensions
    guide = config.segmenter and config.segmenter.guide
    sources = [settings.weights for settings in config.backbone_settings]
    input_shapes = {settings.backbone: settings.shape for settings in config.classifiers}
    if config.segmenter and guide:
        input_shapes[guide.backbone] = (*config.segmenter.input_size, 3)
    keys: dict[str, Any] = {
        f"view/{name}": compute_view_key(pipeline, name) for name in config.view_sizes if name in extensions.views
    }
    keys |= {
        f"backbone/{name}": compute_backbone_key(pipeline, name, shape)
        for name, shape in input_shapes.items()
        if name in extensions.backbones
    }
    if extensions.loss:
        keys[f"loss/{_get_name(extensions.loss)}"] = compute_loss_key(extensions.loss, len(config.classes))
    for settings in config.classifiers:
        keys |= {f"{kind}/{settings.name}": key for kind, key in compute_training_keys(pipeline, settings).items()}
    # A source model contains its weights, so the file need not exist.
    paths = {
        source: path
        for source in sources
        if source.endswith(".safetensors") and (path := locate_weights(source)).is_file()
    }
    checksums = {f"weights/{source}": compute_file_checksum(path) for source, path in paths.items()}
    return {name: hash_json(key) for name, key in keys.items()} | checksums


def compute_training_keys(pipeline: Pipeline, settings: ClassifierConfig) -> dict[str, CodeKey]:
    """Returns the keys of a custom "optimizer" and "augment_fn", traced on this classifier's parameters and images."""
    optimizer, augment_fn = pipeline.extensions.optimizer, pipeline.extensions.augment_fn
    keys: dict[str, CodeKey] = {}
    if settings.penalty:  # L-BFGS uses neither.
        return keys
    if optimizer:

        def init_and_update(gradients: Any, opt_state: Any, params: Any) -> Any:
            return optimizer.init(params), optimizer.update(gradients, opt_state, params)

        params = get_trainable_shapes(pipeline, settings)["params"]
        keys["optimizer"] = compute_program_key(init_and_update, params, jax.eval_shape(optimizer.init, params), params)
    if augment_fn:
        view_size = pipeline.config.view_sizes[settings.view]
        image = jax.ShapeDtypeStruct((view_size, view_size, 3), np.float32)
        keys["augment_fn"] = compute_program_key(augment_fn, jax.random.key(0), image, np.int32(0))
    return keys


def _get_name(function: Any) -> str:
    if isinstance(function, partial):
        return _get_name(function.func)
    return getattr(function, "__name__", type(function).__name__)
