"""Reads and embeds a reference data set, with a disk cache, so that only new or changed images are embedded."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd
import PIL

from mdjax.data.catalog import compute_stamp
from mdjax.data.checks import check_examples
from mdjax.data.datasets import report_problems
from mdjax.data.examples import read_examples_and_problems, resolve_data_path
from mdjax.data.file_errors import assign_file_errors
from mdjax.data.groups import find_groups
from mdjax.data.images import compute_mask_digest
from mdjax.data.label_sets import apply_label_set, get_custom_labels
from mdjax.data.problems import Problem, raise_first_error
from mdjax.errors import InputError
from mdjax.model.embeddings import Embeddings, select_embedding_classifiers
from mdjax.model.neighbors import Reference
from mdjax.model.pipeline import SEGMENTER_KEYS
from mdjax.model.scoring import iterate_example_lesions
from mdjax.model.trained_model import Model
from mdjax.networks.variables import hash_variables
from mdjax.system.console import track_progress
from mdjax.system.devices import get_scoring_precision
from mdjax.system.disk_cache import cache_value, get_cache_directory, read_entry, write_entry

logger = logging.getLogger(__name__)


def read_reference(
    data: str | Path, model: Model, *, columns: Mapping[str, str] | None = None, classifier: str | None = None
) -> Reference:
    """Returns the labeled images of the data set `data` with their embeddings. Unreadable ones are logged and skipped.

    `columns` is as in `read_examples`, and `classifier` as in `Model.compute_embeddings`.
    """
    classifier_names = [settings.name for settings in select_embedding_classifiers(model.card.config, classifier)]
    path = resolve_data_path(data).resolve()
    examples = _read_labeled_examples(path, model, columns)
    if model.pipeline.is_built_in:
        cache_key = "reference embeddings", path, _compute_model_key(model, classifier_names)
    else:  # No key covers the code of a custom view or backbone.
        cache_key = None
    return Reference(path.name, examples, _embed_examples(model, examples, classifier, cache_key))


def _read_labeled_examples(path: Path, model: Model, columns: Mapping[str, str] | None) -> pd.DataFrame:
    config = model.card.config
    examples, problems = read_examples_and_problems(path, columns=columns, custom_labels=get_custom_labels(config))
    report_problems(problems)
    if (examples := examples[examples["melanoma"].notna()].reset_index(drop=True)).empty:
        raise InputError(f"{path}: has no diagnoses. The reference must be a labeled data set.")
    if config.segmenter is not None or not config.needs_mask:
        examples = examples.assign(mask_path="")
    elif (examples := examples[examples["mask_path"] != ""].reset_index(drop=True)).empty:
        raise InputError(f"{path}: has no masks, and the model has no segmenter.")

    examples, problems = assign_file_errors(*_check_examples_with_cache(path, examples))
    raise_first_error(problems)  # The warnings are about training.
    if (examples["error"] != "").all():
        raise InputError(examples["error"].iloc[0])
    for error in filter(None, examples["error"]):
        logger.warning(f"Left out of the reference: {error}")
    # Another lesion of the same patient is a valid neighbor.
    examples = examples[examples["error"] == ""].reset_index(drop=True).assign(patient="")
    return apply_label_set(examples, config).assign(group=find_groups(examples))


def _check_examples_with_cache(path: Path, examples: pd.DataFrame) -> tuple[pd.DataFrame, list[Problem]]:
    """`check_examples`, which decodes every file, unless no file and no row has changed since it last ran."""

    def compute_added_columns() -> tuple[dict[str, list[Any]], list[Problem]]:
        checked, problems = check_examples(examples)
        return {name: checked[name].tolist() for name in checked.columns.difference(examples.columns)}, problems

    version = examples.to_csv(), compute_stamp(filter(None, [*examples["path"], *examples["mask_path"]]))
    added_columns, problems = cache_value(("reference check", path), version, compute_added_columns)
    return examples.assign(**added_columns), problems


def _compute_model_key(model: Model, classifier_names: list[str]) -> tuple[Any, ...]:
    """Returns all that an embedding depends on, other than the image and the code. `calibrate` changes none of it."""
    variables = {name: model.variables[name] for name in SEGMENTER_KEYS if name in model.variables}
    variables["classifiers"] = {name: model.variables["classifiers"][name] for name in classifier_names}
    fields = {"segmenter", "classifiers", "color_constancy", "architectures"}
    settings = model.pipeline.config.model_dump_json(include=fields)
    return settings, hash_variables(variables), jax.default_backend(), get_scoring_precision()


def _embed_examples(model: Model, examples: pd.DataFrame, classifier: str | None, cache_key: Any) -> Embeddings:
    """The cache entry maps the content of each image and mask to its embedding. A `cache_key` of None disables it."""
    mask_digests = [mask_path and compute_mask_digest(mask_path) for mask_path in examples["mask_path"]]
    examples = examples.assign(content=examples["digest"] + mask_digests)
    cached = (cache_key and read_entry(cache_key, PIL.__version__)) or {}
    rows = {content: cached[content] for content in examples["content"] if content in cached}
    if len(missing := examples[~examples["content"].isin(rows)].drop_duplicates("content")):
        logger.info(f"Embedding {len(missing):,} of {len(examples):,} reference images.")
        if cache_key and get_cache_directory() is None:
            logger.warning("Each call embeds the reference again. mdjax.configure_runtime() enables the cache.")
        try:
            rows.update(zip(missing["content"], _iterate_embeddings(model, missing, classifier), strict=True))
        finally:  # An interrupted call keeps the rows that it finished.
            if cache_key:
                write_entry(cache_key, PIL.__version__, rows)
    return np.stack([rows[content] for content in examples["content"]])


def _iterate_embeddings(model: Model, examples: pd.DataFrame, classifier: str | None) -> Iterator[np.ndarray]:
    model = model.for_photos(len(examples))
    pairs = iterate_example_lesions(model.preprocessor, list(examples["path"]), list(examples["mask_path"]))
    rows = model.embed_lesions((lesion for lesion, _ in pairs), classifier)
    return track_progress(rows, "Embedding", len(examples))
