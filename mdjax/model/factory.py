"""Builds the networks and the view functions that a config names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from mdjax.config import ClassifierConfig, Config, SegmenterConfig
from mdjax.errors import InputError
from mdjax.model.extensions import NO_EXTENSIONS, Extensions
from mdjax.networks.backbone import Backbone
from mdjax.networks.backbones import BACKBONES
from mdjax.networks.committee import Vote
from mdjax.networks.guided_unet import Guide, GuidedUNet
from mdjax.networks.head import Classifier, FrozenStages, Head
from mdjax.networks.repository_config import REPOSITORY_ADVICE, create_backbone, read_architecture
from mdjax.networks.unet import UNet
from mdjax.system.repositories import is_repository
from mdjax.views.frame import VIEWS, Frame, wrap_custom_view


@dataclass(frozen=True)
class ComponentFactory:
    config: Config
    """The constructor completes its `architectures`. A model saves it, and so never reads a repository's config."""
    extensions: Extensions = NO_EXTENSIONS
    dtype: DTypeLike = jnp.float32

    def __post_init__(self) -> None:
        object.__setattr__(self, "config", _record_architectures(self.config, self.extensions))
        for settings in self.config.classifiers:
            self.get_view_function(settings.view)
            backbone = self.create_backbone(settings.backbone)
            limits = {"frozen_stages": backbone.num_stages, "pooled_stages": backbone.num_spatial_stages}
            for key, max_count in limits.items():
                if (count := getattr(settings, key)) != "all" and count > max_count:
                    raise InputError(f"{key} is {count}, but {settings.backbone} has {max_count}.")

    @property
    def segmenter_config(self) -> SegmenterConfig:
        if self.config.segmenter is None:
            raise InputError("This model has no segmenter. Supply masks, or train with a [segmenter] table.")
        return self.config.segmenter

    def create_backbone(self, name: str) -> Backbone:
        if architecture := self.config.get_architecture(name):
            return create_backbone(architecture).clone(dtype=self.dtype)
        registry = {**BACKBONES, **self.extensions.backbones}
        return _get_registered("backbone", name, registry, REPOSITORY_ADVICE)(dtype=self.dtype)

    def create_guide(self) -> Guide:
        settings = self.segmenter_config.guide
        assert settings
        return Guide(self.create_backbone(settings.backbone).clone(stop=settings.stages))

    def create_segmenter(self) -> UNet | GuidedUNet:
        settings = self.segmenter_config
        unet = UNet(settings.widths, settings.attention, self.dtype, settings.rematerialize)
        return GuidedUNet(unet) if settings.guide else unet

    def create_classifier(self, settings: ClassifierConfig, *, merged: bool = False) -> Classifier:
        """A `merged` network takes the variables that `merge_lora` returns."""
        rank = 0 if merged else settings.rank
        backbone = self.create_backbone(settings.backbone).clone(
            stop=settings.pooled_stages or None,
            rematerialize=settings.rematerialize,
            lora_rank=rank,
            lora_start_stage=settings.frozen_stages if rank else 0,
            resize_to=settings.size,
        )
        num_classes = 2 if settings.target == "veil" else len(self.config.classes)
        head = Head(settings.hidden, num_classes, settings.dropout, settings.normalize, self.dtype)
        return Classifier(backbone, head, settings.average_flips, pool_all_stages=settings.pooled_stages > 0)

    def split_classifier(self, settings: ClassifierConfig) -> tuple[FrozenStages, Classifier]:
        """Returns the frozen stages, and the classifier that follows them."""
        network, frozen_count = self.create_classifier(settings), self.count_frozen_stages(settings)
        frozen_backbone = network.backbone.clone(stop=network.backbone.stop or frozen_count)
        trained_backbone = network.backbone.clone(start=frozen_count)
        return FrozenStages(frozen_backbone, network.pool_all_stages), Classifier(trained_backbone, network.head)

    def count_frozen_stages(self, settings: ClassifierConfig) -> int:
        stages = settings.frozen_stages
        return self.create_backbone(settings.backbone).num_stages if stages == "all" else stages

    def create_committee(self) -> Head | Vote:
        assert self.config.committee
        if self.config.is_vote:
            return Vote(len(self.config.classifiers), len(self.config.classes))
        return Head(self.config.committee.hidden, len(self.config.classes), self.config.committee.dropout)

    def get_view_function(self, name: str) -> Callable[[Frame], Array]:
        custom_views = {name: wrap_custom_view(view) for name, view in self.extensions.views.items()}
        return _get_registered("view", name, VIEWS | custom_views)


def _record_architectures(config: Config, extensions: Extensions) -> Config:
    """Returns `config` with the architecture of each of its repositories. Only a missing one is read."""
    names = {settings.backbone for settings in config.backbone_settings} - extensions.backbones.keys()
    architectures = tuple(
        config.get_architecture(name) or read_architecture(name) for name in sorted(names) if is_repository(name)
    )
    return (
        config if architectures == config.architectures else config.model_copy(update={"architectures": architectures})
    )


def _get_registered[Value](kind: str, name: str, registry: Mapping[str, Value], *other_choices: str) -> Value:
    if name not in registry:
        choices = ", ".join([*registry, *other_choices])
        raise InputError(f'There is no {kind} "{name}". Use one of {choices}, or pass yours in Extensions.')
    return registry[name]
