"""A classifier's initial variables: a pretrained backbone's, or those of the same classifier in a source model."""

from dataclasses import dataclass
from functools import cached_property

import jax

from mdjax.config import ClassifierConfig
from mdjax.errors import InputError
from mdjax.model.pipeline import Pipeline
from mdjax.model.trained_model import Model
from mdjax.networks.head import FrozenStages
from mdjax.networks.lora import merge_lora
from mdjax.networks.pretrained import load_initial_weights
from mdjax.networks.variables import (
    Variables,
    exclude_variables,
    get_child_variables,
    get_output_shapes,
    get_variable_shapes,
    inherit_variables,
    init_random_variables,
    merge_variables,
    nest_variables,
    select_variables,
)
from mdjax.runs.run import Run
from mdjax.runs.source_models import inherit_source_variables


@dataclass(frozen=True)
class ClassifierInitializer:
    run: Run
    pipeline: Pipeline
    settings: ClassifierConfig
    source_model: Model | None

    def matches_source(self, *keys: str) -> bool:
        """Returns whether the source model has this classifier, with the same values for the settings `keys`."""
        return bool(self._source_settings) and all(
            getattr(self._source_settings, key) == getattr(self.settings, key) for key in keys
        )

    @property
    def has_same_classes(self) -> bool:
        """Whether the source classifier's logits are for this config's classes."""
        return bool(
            self.source_model
            and self._source_settings
            and self.source_model.card.classes == self.pipeline.config.classes
        )

    @cached_property
    def source_variables(self) -> Variables:
        if not (self.source_model and self._source_settings):
            return {}
        name = self.settings.backbone
        stored, current = (
            config.get_architecture(name) for config in (self.source_model.card.config, self.pipeline.config)
        )
        if stored != current:
            raise InputError(
                f'The config of backbone "{name}" has changed since the source model was trained, from {stored!r} to '
                f"{current!r}. Restore it, or train without a config to use the source model's."
            )
        variables = jax.device_get(self.source_model.variables["classifiers"][self.settings.name])
        return variables if self.matches_source("rank", "frozen_stages") else merge_lora(variables)

    @cached_property
    def backbone_variables(self) -> Variables:
        if self.source_variables:
            return nest_variables("backbone", get_child_variables("backbone", self.source_variables))
        settings, key = self.settings, self.run.key(f"classifier-{self.settings.name}")
        network = self.pipeline.create_backbone(settings.backbone)
        return nest_variables("backbone", load_initial_weights(network, settings.weights, key, settings.shape))

    @cached_property
    def frozen_variables(self) -> Variables:
        return select_variables(self.backbone_variables, _get_frozen_shapes(self.pipeline, self.settings))

    def create_trainable_variables(self) -> Variables:
        network, shape = self.pipeline.create_classifier(self.settings), self.settings.shape
        key, backbone = self.run.key(f"head-{self.settings.name}"), self.backbone_variables
        if self.settings.rank:
            backbone = merge_variables(
                nest_variables("backbone", init_random_variables(key, network.backbone, shape)), backbone
            )
        head = init_random_variables(key, network.head, get_output_shapes(network, shape).embedding.shape[1:])
        variables = merge_variables(exclude_variables(backbone, self.frozen_variables), nest_variables("head", head))
        if self.source_model and self.settings.target == "label":
            return inherit_source_variables(variables, self.source_variables, self.source_model, self.pipeline.config)
        return inherit_variables(variables, self.source_variables)

    @cached_property
    def _source_settings(self) -> ClassifierConfig | None:
        """The settings of the source model's classifier with this name and backbone."""
        candidates = self.source_model.card.config.classifiers if self.source_model else ()
        identity = self.settings.name, self.settings.backbone
        return next((settings for settings in candidates if (settings.name, settings.backbone) == identity), None)


def get_trainable_shapes(pipeline: Pipeline, settings: ClassifierConfig) -> Variables:
    """Returns the shapes of the variables that training changes."""
    shapes = get_variable_shapes(pipeline.create_classifier(settings), settings.shape)
    return exclude_variables(shapes, _get_frozen_shapes(pipeline, settings))


def _get_frozen_shapes(pipeline: Pipeline, settings: ClassifierConfig) -> Variables:
    """Returns the shapes of the frozen stages or, under LoRA, of the whole base backbone."""
    stop = None if settings.rank else pipeline.count_frozen_stages(settings)
    return get_variable_shapes(
        FrozenStages(pipeline.create_backbone(settings.backbone).clone(stop=stop)), settings.shape
    )
