"""A backbone's variables as a checkpoint that timm loads."""

from typing import NamedTuple

import jax
import numpy as np

from mdjax.errors import InputError
from mdjax.networks.backbone import Backbone
from mdjax.networks.backbones.architectures import find_architecture
from mdjax.networks.lora import merge_lora
from mdjax.networks.torch_tensors import create_torch_tensors
from mdjax.networks.variables import Variables


class TimmCheckpoint(NamedTuple):
    architecture: str
    """The name for `timm.create_model(architecture, num_classes=0)`."""
    tensors: dict[str, np.ndarray]
    """That model's state dict, in float32."""
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    """With `mean`, the normalization of RGB values in 0..1."""


def convert_to_timm(backbone: Backbone, variables: Variables) -> TimmCheckpoint:
    """Returns every stage of `backbone` as timm stores it, with LoRA merged and without a classifier.

    `variables` are the backbone's own: `get_child_variables("backbone", ...)` of a classifier's. Raises `InputError`
    if timm has no model that computes the same function, or if `variables` lack a stage.
    """
    if (architecture := find_architecture(backbone)) is None:
        raise InputError(f"timm has no architecture that equals this {type(backbone).__name__} backbone.")
    full_backbone = backbone.clone(start=0, stop=None, lora_rank=0, resize_to=None)
    tensors = create_torch_tensors(full_backbone, merge_lora(jax.device_get(variables)))
    return TimmCheckpoint(architecture, tensors, *backbone.input_scale)
