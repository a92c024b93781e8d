"""An experiment's settings: a training config, and an optional [experiment] table. Defaults are the paper's."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import Field, PositiveFloat, PositiveInt, ValidationError

from mdjax.config import (
    ClassifierConfig,
    Config,
    Probability,
    Settings,
)
from mdjax.config_files import read_config_tables
from mdjax.errors import InputError
from mdjax.experiments import paper
from mdjax.networks.backbones import DEFAULT_WEIGHTS
from mdjax.system.repositories import get_repository_weights, is_repository
from mdjax.system.settings_diagnostics import describe_validation_error

FoldCount = Annotated[int, Field(ge=2, le=100)]
Count = Annotated[int, Field(ge=1, le=100)]
Overrides = dict[str, Any]
ConfigSource = Config | Mapping[str, Any] | str | Path


class SegmentersDesign(Settings):
    small_images: PositiveInt = 150
    """With only one training dataset, the size of the subset that substitutes for PH2."""
    small_epochs: PositiveInt = 100
    held_out: Probability = 0.2
    """The fraction of each --segmentation-data that is scored."""
    scored_images: PositiveInt | None = None
    """The maximum per dataset."""


class BackbonesDesign(Settings):
    first_round: tuple[str, ...] = Field(default=tuple(paper.TABLE_2), min_length=1)
    second_round: tuple[str, ...] = Field(default=tuple(paper.TABLE_3), min_length=1)
    repeats: Count = 3
    scored: Probability = 0.1
    """The fraction of lesions that the first round scores."""
    classifier: Overrides = Field(default_factory=dict)


class CommitteesDesign(Settings):
    seeds: Count = 5
    biases: tuple[PositiveFloat, ...] = (5.0, 10.0, 20.0, 50.0, 100.0)
    softmax: Overrides = Field(default_factory=dict)
    """Overrides of [committee] for the committees with softmax inputs."""
    weaker_backbone: str = "densenet169"


class LeakDesign(Settings):
    folds: FoldCount | None = None
    frozen: Overrides = Field(default_factory=dict)
    tuned: Overrides = Field(default_factory=dict)


class Design(Settings):
    folds: FoldCount = 5
    set_aside: Probability = 0.15
    """The fraction of lesions with masks that trains the segmenter, if there is no --segmentation-data."""
    segmenters: SegmentersDesign = SegmentersDesign()
    backbones: BackbonesDesign = BackbonesDesign()
    committees: CommitteesDesign = CommitteesDesign()
    leak: LeakDesign = LeakDesign()


class _Tables(Settings):
    experiment: Design


class ExperimentConfig(NamedTuple):
    config: Config
    design: Design
    backbones: Sequence[str] = ()
    """Overrides of the config's backbones, each as NAME or NAME=WEIGHTS."""

    def get_whole_view_classifier(self, overrides: Overrides, table: str) -> ClassifierConfig:
        """Returns the config's whole-view classifier with `overrides`, which come from [experiment.`table`]."""
        for classifier in self.config.classifiers:
            if classifier.view == "whole" and classifier.target == "label":
                if "backbone" in overrides and "weights" not in overrides:
                    classifier = replace_backbone(classifier, str(overrides["backbone"]))
                return apply_overrides(classifier, overrides, table)
        raise InputError('This experiment needs a config with a classifier of view = "whole".')

    def apply_backbone_override(self, settings: ClassifierConfig) -> ClassifierConfig:
        """Returns `settings` with the backbone from --backbone, if there is one."""
        if len(self.backbones) > 1:
            raise InputError(
                f"This experiment takes one --backbone; got {len(self.backbones)}. To compare several, run `backbones`."
            )
        return replace_backbone(settings, self.backbones[0]) if self.backbones else settings


def read_experiment_config(source: ConfigSource, backbones: Sequence[str] = ()) -> ExperimentConfig:
    """Reads a TOML file, a packaged config by name, a mapping of TOML tables, or a training `Config`."""
    if isinstance(source, Config):
        source = source.model_dump()
    name = "The config" if isinstance(source, Mapping) else source
    tables = dict(source) if isinstance(source, Mapping) else read_config_tables(source)
    try:
        design = _Tables.model_validate({"experiment": tables.pop("experiment", {})}).experiment
        config = Config.model_validate(tables)
    except ValidationError as error:
        raise InputError(f"{name}: {describe_validation_error(error)}.") from error
    if config.has_label_set:
        raise InputError(f'{name}: the experiments need task = "melanoma".')
    if config.segmenter:  # The paper's segmenter trains on lesions only, and no experiment rejects images.
        config = config.model_copy(update={"segmenter": config.segmenter.model_copy(update={"bare_skin": 0.0})})
    return ExperimentConfig(config, design, tuple(backbones))


def apply_overrides[AnySettings: Settings](settings: AnySettings, overrides: Overrides, table: str) -> AnySettings:
    try:
        return settings.model_validate(settings.model_dump() | overrides)
    except ValidationError as error:
        raise InputError(f"The config's experiment.{table}.{describe_validation_error(error)}.") from error


def replace_backbone(settings: ClassifierConfig, specification: str) -> ClassifierConfig:
    """Returns `settings` with the backbone `specification`, NAME or NAME=WEIGHTS. Unknown weights become ""."""
    name, _, weights = specification.partition("=")
    known_weights = get_repository_weights(name) if is_repository(name) else DEFAULT_WEIGHTS.get(name, "")
    default_weights = settings.weights if name == settings.backbone else known_weights
    return settings.model_copy(update={"backbone": name, "weights": weights or default_weights})
