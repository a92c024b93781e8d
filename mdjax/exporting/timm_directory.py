"""A tuned backbone as a directory that `timm.create_model("local-dir:DIRECTORY", pretrained=True)` loads."""

from pathlib import Path
from typing import Any

from safetensors.numpy import save

from mdjax.config import ClassifierConfig
from mdjax.errors import InputError
from mdjax.model.pipeline import Pipeline
from mdjax.model.trained_model import Model
from mdjax.networks.backbone import Backbone
from mdjax.networks.backbones.vision_transformer import VisionTransformer
from mdjax.networks.timm_weights import TimmCheckpoint, convert_to_timm
from mdjax.networks.variables import get_child_variables
from mdjax.system.files import write_json

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
FILE_NAMES: tuple[str, ...] = (CONFIG_FILE, WEIGHTS_FILE)

HEAD_NAMES = {
    "ConvNeXt": "head.fc",
    "DenseNet": "classifier",
    "EfficientNet": "classifier",
    "InceptionResNetV2": "classif",
    "InceptionV3": "fc",
    "ResNet": "fc",
    "VGG": "head.fc",
    "VisionTransformer": "head",
    "Xception": "fc",
}
"""timm's classifier layer, by backbone class. Without it, timm refuses `num_classes`, as the weights have no head."""


def select_exported_classifiers(pipeline: Pipeline, name: str | None) -> list[ClassifierConfig]:
    """Returns the classifier called `name` or, for None, those whose backbone the model's own training changed.

    A frozen backbone can be named, as it may have been tuned in the model that training started from.
    """
    selected = [
        settings
        for settings in pipeline.config.select_classifiers(name)
        if name or pipeline.count_frozen_stages(settings) < pipeline.create_classifier(settings).backbone.num_stages
    ]
    if not selected:
        names = ", ".join(settings.name for settings in pipeline.config.classifiers)
        raise InputError(f"Every backbone of this model is frozen. To export one anyway, pass a classifier: {names}.")
    return selected


def write_timm_directory(directory: Path, model: Model, settings: ClassifierConfig) -> str:
    """Writes the backbone of the classifier `settings`, with LoRA merged. Returns timm's name of its architecture."""
    backbone = model.pipeline.create_classifier(settings).backbone
    try:
        checkpoint = convert_to_timm(
            backbone, get_child_variables("backbone", model.variables["classifiers"][settings.name])
        )
    except InputError as error:
        raise InputError(f'The classifier "{settings.name}" cannot be exported: {error}') from None
    directory.mkdir(exist_ok=True)
    (directory / WEIGHTS_FILE).write_bytes(save(checkpoint.tensors, metadata={"format": "pt"}))
    write_json(directory / CONFIG_FILE, _create_config(checkpoint, backbone, settings.size))
    return checkpoint.architecture


def _create_config(checkpoint: TimmCheckpoint, backbone: Backbone, size: int) -> dict[str, Any]:
    """With it, `timm.data.create_transform` resizes and normalizes a view as the classifier does."""
    model_args = {}
    if isinstance(backbone, VisionTransformer):
        size, model_args = round(size / backbone.patch_size) * backbone.patch_size, {"dynamic_img_size": True}
    return {
        "architecture": checkpoint.architecture,
        "num_classes": 0,
        "model_args": model_args,
        "pretrained_cfg": {
            "input_size": [3, size, size],
            "interpolation": "bilinear",
            "crop_pct": 1.0,
            "crop_mode": "squash",
            "mean": checkpoint.mean,
            "std": checkpoint.std,
            "classifier": HEAD_NAMES[type(backbone).__name__],
        },
    }
