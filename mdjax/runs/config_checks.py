"""Resolves and validates a run's config before any data is read."""

import logging
from collections.abc import Mapping
from pathlib import Path

import jax

from mdjax.config import Config
from mdjax.config_files import read_config
from mdjax.errors import InputError
from mdjax.model.extensions import Extensions
from mdjax.model.pipeline import Pipeline
from mdjax.model.trained_model import Model
from mdjax.networks.lora import supports_lora
from mdjax.networks.pretrained import load_pretrained
from mdjax.networks.variables import get_child_variables, get_variable_shapes
from mdjax.runs.segmenter import init_segmenter_variables
from mdjax.runs.source_models import create_tuning_config
from mdjax.training.boosting import import_lightgbm
from mdjax.training.limits import require_config_memory

logger = logging.getLogger(__name__)


def resolve_config(config: Config | str | Path | None, source_model: Model | None, extensions: Extensions) -> Config:
    """Returns `config` as a `Config`, or the tuning config of `source_model` if it is None.

    Raises `InputError` for an invalid view, backbone, size or weights file.
    """
    if config is None:
        if source_model is None:
            raise InputError("Pass a config, such as configs/best.toml, or a source model with --from; got neither.")
        return create_tuning_config(source_model)
    resolved_config = config if isinstance(config, Config) else read_config(config)
    try:
        _check_config(resolved_config, extensions)
    except InputError as error:
        raise error if config is resolved_config else InputError(f"{config}: {error}") from None
    if source_model and _get_classifier_ids(resolved_config).isdisjoint(_get_classifier_ids(source_model.card.config)):
        logger.warning("No classifier matches one of the source model by name and backbone, so none is warm-started.")
    return resolved_config


def set_columns(config: Config, columns: Mapping[str, str] | None) -> Config:
    """Returns `config` with `columns` added to its own, which they override."""
    return config.model_copy(update={"columns": tuple(sorted({**dict(config.columns), **(columns or {})}.items()))})


def _check_config(config: Config, extensions: Extensions) -> None:
    require_config_memory(config)
    pipeline = Pipeline(config, extensions)
    distinct_classifiers = {
        (classifier.backbone, classifier.weights, classifier.size, classifier.rank): classifier
        for classifier in config.classifiers
    }
    for classifier in distinct_classifiers.values():
        variables = get_child_variables(
            "backbone", get_variable_shapes(pipeline.create_classifier(classifier), classifier.shape)
        )
        if classifier.rank and not supports_lora(variables):
            raise InputError(
                f'rank needs dense layers and no batch norm in the backbone; classifier "{classifier.name}" has '
                f'rank = {classifier.rank} and backbone = "{classifier.backbone}".'
            )
        if classifier.weights != "random":
            load_pretrained(pipeline.create_backbone(classifier.backbone), classifier.weights)
    if config.segmenter and config.segmenter.guide:
        init_segmenter_variables.eval_shape(jax.random.key(0), pipeline)
    if config.trees:
        import_lightgbm()


def _get_classifier_ids(config: Config) -> set[tuple[str, str]]:
    return {(classifier.name, classifier.backbone) for classifier in config.classifiers}
