"""A packed model omits the pretrained weights that training did not change, and pins their files by checksum."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Annotated

import numpy as np
from pydantic import Field

from mdjax.config import Config, Settings
from mdjax.errors import InputError
from mdjax.model.pipeline import Pipeline
from mdjax.networks.pretrained import get_revision, is_on_hub, load_pretrained, locate_weights
from mdjax.networks.variables import (
    Variables,
    flatten_variables,
    get_variable_shapes,
    nest_variables,
    select_variables,
    unflatten_variables,
)
from mdjax.system.checksums import hash_file
from mdjax.system.disk_cache import cache_value
from mdjax.system.files import get_file_version


class Pin(Settings):
    """The file on the hub that a weights source resolved to when the model was packed."""

    sha256: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    revision: Annotated[str, Field(pattern="^[0-9a-f]{40}$")] | None = None
    """Format 1 has none, and uses the main branch."""


def list_hub_sources(config: Config) -> set[str]:
    """Returns the only repositories that a model with this config may fetch."""
    return {settings.weights for settings in config.backbone_settings if is_on_hub(settings.weights)}


def strip_pretrained(pipeline: Pipeline, variables: Variables) -> tuple[Variables, dict[str, Pin]]:
    """Returns the variables that differ from the pretrained ones, and a pin for each repository of the others."""
    trained_arrays = flatten_variables(variables)
    pins: dict[str, Pin] = {}
    for source, arrays in _iterate_pretrained(
        pipeline, {source: source for source in list_hub_sources(pipeline.config)}
    ):
        for name in [name for name, array in arrays.items() if np.array_equal(trained_arrays.get(name, ()), array)]:
            del trained_arrays[name]
            if source not in pins:
                pins[source] = Pin(sha256=hash_file(path := locate_weights(source)), revision=get_revision(path))
    return unflatten_variables(trained_arrays), pins


def restore_pretrained(pipeline: Pipeline, variables: Variables, pins: Mapping[str, Pin]) -> Variables:
    """Returns `variables` with the pinned pretrained arrays added. Raises `InputError` if a file fails its pin."""
    pinned_sources = {
        source: f"{source.partition('@')[0]}@{pin.revision}" if pin.revision else source for source, pin in pins.items()
    }
    for source, pin in pins.items():
        path = locate_weights(pinned_sources[source])
        if cache_value(("sha256", path), get_file_version(path), partial(hash_file, path)) != pin.sha256:
            raise InputError(
                f'{path}: is not the file of "{source}" that the model\'s pretrained.json pins, whose SHA-256 is '
                f"{pin.sha256}. If the download is corrupt, delete {path.resolve()} to fetch it again."
            )
    pretrained_arrays = {
        name: array for _, arrays in _iterate_pretrained(pipeline, pinned_sources) for name, array in arrays.items()
    }
    return unflatten_variables(pretrained_arrays | flatten_variables(variables))


def _iterate_pretrained(pipeline: Pipeline, sources: Mapping[str, str]) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
    """Yields each key of `sources` with the arrays that its value loads, under their names in the model."""
    config, load_cached = pipeline.config, cache(load_pretrained)
    for classifier in config.classifiers:
        if classifier.weights in sources:
            variables = nest_variables(
                "backbone", load_cached(pipeline.create_backbone(classifier.backbone), sources[classifier.weights])
            )
            yield classifier.weights, flatten_variables({"classifiers": {classifier.name: variables}})
    if config.segmenter and (guide := config.segmenter.guide) and guide.weights in sources:
        variables = nest_variables(
            "backbone", load_cached(pipeline.create_backbone(guide.backbone), sources[guide.weights])
        )
        get_shapes = partial(get_variable_shapes, pipeline.create_guide(), (*config.segmenter.input_size, 3))
        shapes = cache_value(get_shapes.args, None, get_shapes) if pipeline.is_built_in else get_shapes()
        yield guide.weights, flatten_variables({"guide": select_variables(variables, shapes)})
