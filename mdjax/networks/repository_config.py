"""Reads a backbone's architecture and input normalization from a repository of timm or of `transformers`."""

import json
import math
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from pydantic import ValidationError

from mdjax.config import Architecture
from mdjax.errors import InputError
from mdjax.networks.backbone import Backbone, PixelScale
from mdjax.networks.backbones.architectures import ARCHITECTURES, FAMILIES, find_architecture
from mdjax.networks.backbones.vision_transformer import VisionTransformer
from mdjax.system.repositories import locate_repository_file
from mdjax.system.settings_diagnostics import describe_validation_error

CONFIG_FILE, PREPROCESSOR_FILE = "config.json", "preprocessor_config.json"
REPOSITORY_ADVICE = 'a hub repository such as "timm/resnet18.a1_in1k", a directory such as "./tuned"'

_IGNORED_MODEL_ARGS = frozenset(
    {"num_classes", "in_chans", "img_size", "dynamic_img_size", "aux_logits"}
    | {"drop_rate", "drop_path_rate", "pos_drop_rate", "proj_drop_rate", "attn_drop_rate"}
)
"""They change only timm's classifier or regularization, or else a shape that loading the weights checks."""


def read_architecture(repository: str) -> Architecture:
    """Returns the architecture of a hub repository or a directory. Raises `InputError` unless mdjax implements it."""
    config = _read_json(repository, CONFIG_FILE)
    try:
        fields = (_parse_transformers_config if "model_type" in config else _parse_timm_config)(repository, config)
        return Architecture(backbone=repository, **fields)
    except ValidationError as error:
        raise InputError(f"{repository}: has an invalid config: {describe_validation_error(error)}.") from error
    except InputError:
        raise
    except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"{repository}: has no valid config of timm or transformers: {error!r}.") from error


def create_backbone(architecture: Architecture) -> Backbone:
    """Returns the backbone that `architecture` describes. It reads no file."""
    backbone = _get_implementation(architecture.backbone, architecture.name)
    if architecture.layer_norm_epsilon:
        backbone = backbone.clone(epsilon=architecture.layer_norm_epsilon)
    return backbone.clone(pixel_scale_override=PixelScale(architecture.mean, architecture.std))


def _read_json(repository: str, file_name: str) -> dict[str, Any]:
    path = locate_repository_file(repository, file_name)
    try:
        return dict(json.loads(path.read_bytes()))
    except OSError as error:
        raise InputError(f'{path}: cannot read the config of backbone "{repository}": {error.strerror}.') from error
    except (ValueError, TypeError) as error:
        raise InputError(f"{path}: is not a JSON object: {error}.") from error


def _parse_timm_config(repository: str, config: Mapping[str, Any]) -> dict[str, Any]:
    name = config["architecture"]
    _get_implementation(repository, name)
    for key, value in (config.get("model_args") or {}).items():
        if key not in _IGNORED_MODEL_ARGS and not (key == "global_pool" and value in ("", "avg", "token")):
            raise _create_unimplemented_error(repository, name, f"{name} with {key} = {json.dumps(value)}")
    preprocessing = config.get("pretrained_cfg", config)  # Before timm 0.8, the file was not nested.
    return {"name": name, "mean": preprocessing["mean"], "std": preprocessing["std"]}


def _parse_transformers_config(repository: str, config: Mapping[str, Any]) -> dict[str, Any]:
    model_type = config["model_type"]
    if model_type not in ("vit", "dinov2") or not (name := _find_transformer_architecture(config)):
        raise _create_unimplemented_error(repository, "", f'this "{model_type}" model of transformers')
    preprocessing = _read_json(repository, PREPROCESSOR_FILE)
    pixel_range = preprocessing.get("rescale_factor", 1 / 255) * 255 if preprocessing.get("do_rescale", True) else 255
    if not (preprocessing["do_normalize"] and math.isclose(pixel_range, 1)):
        raise InputError(f"{repository}: {PREPROCESSOR_FILE} must have do_normalize and a rescale_factor of 1/255.")
    mean, std = preprocessing["image_mean"], preprocessing["image_std"]
    return {"name": name, "mean": mean, "std": std, "layer_norm_epsilon": config["layer_norm_eps"]}


def _find_transformer_architecture(config: Mapping[str, Any]) -> str | None:
    """Returns timm's name for the ViT or DINOv2 of a `transformers` config, apart from the layer norm's epsilon."""
    width, is_dinov2 = config["hidden_size"], config["model_type"] == "dinov2"
    has_swiglu = config.get("use_swiglu_ffn", False)
    mlp_ratio = config["mlp_ratio"] if is_dinov2 else config["intermediate_size"] / width
    backbone = VisionTransformer(
        depth=config["num_hidden_layers"],
        width=width,
        heads=config["num_attention_heads"],
        mlp_ratio=mlp_ratio * 4 / 3 if has_swiglu else mlp_ratio,  # Gates and values, each 2/3 as wide.
        patch_size=config["patch_size"],
        native_grid=config["image_size"] // config["patch_size"],
        has_layer_scale=is_dinov2,
        has_swiglu=has_swiglu,
    )
    return find_architecture(backbone) if config["hidden_act"] == "gelu" and config.get("qkv_bias", True) else None


def _get_implementation(repository: str, name: str) -> Backbone:
    if name not in ARCHITECTURES:
        raise _create_unimplemented_error(repository, name, f'the architecture "{name}"')
    return ARCHITECTURES[name]


def _create_unimplemented_error(repository: str, name: str, description: str) -> InputError:
    """Returns an error that lists the families, and the members of the family of the nearest `name`."""
    families = ", ".join(f"{family} (such as {next(iter(members))})" for family, members in FAMILIES.items())
    sentences = [
        f"{repository}: mdjax does not implement {description}.",
        f"It loads timm's {families}, and the ViT and DINOv2 of transformers.",
    ]
    for nearest_name in get_close_matches(name, ARCHITECTURES, n=1, cutoff=0.7):
        family = next(family for family, members in FAMILIES.items() if nearest_name in members)
        sentences.append(f"Its {family} architectures are {', '.join(FAMILIES[family])}.")
    return InputError(" ".join(sentences))
