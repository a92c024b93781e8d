"""Trains a fold's networks. All folds and experiments share the segmenter, views and features through the store."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd

from mdjax.config import ClassifierConfig, Config
from mdjax.data.store import Entry
from mdjax.experiments.experiment_datasets import ExperimentDatasets
from mdjax.model.extensions import Extensions
from mdjax.model.pipeline import Pipeline
from mdjax.networks.committee import compute_log_odds
from mdjax.networks.head import Outputs
from mdjax.networks.variables import Variables
from mdjax.runs.caching import cache_views
from mdjax.runs.classifiers import ClassifierStage
from mdjax.runs.run import Run
from mdjax.runs.run_datasets import FITTING_SPLITS, get_split_indices
from mdjax.runs.segmenter import fit_segmenter


class FoldTrainer:
    def __init__(self, run: Run, config: Config, extensions: Extensions, datasets: ExperimentDatasets) -> None:
        self.run, self.config, self.extensions, self.datasets = run, config, extensions, datasets
        self._stage = lru_cache(len(config.classifiers))(ClassifierStage)  # Its constructor traces the backbone.

    def create_pipeline(self, **overrides: Any) -> Pipeline:
        return Pipeline(self.config.model_copy(update=overrides), self.extensions)

    def fit_segmenter(self, pipeline: Pipeline, examples: pd.DataFrame) -> Variables:
        return fit_segmenter(self.run, pipeline, examples[examples["split"].isin(FITTING_SPLITS)])

    def classify(self, settings: ClassifierConfig, examples: pd.DataFrame, *, repeat: int = 0) -> Outputs:
        """Trains a classifier on the train split, and returns its outputs for `examples`. `repeat` offsets the seed."""
        run = Run(self.run.directory, self.run.store, (self.run.seed + repeat) % 2**32)
        stage = self._stage(run, self.create_pipeline(classifiers=(settings,)), settings)
        training_examples, training_views = examples, (views := self._cache_views(examples, settings))
        if settings.target == "veil" and (veil := self.datasets.veil) is not None:
            training_examples, training_views = veil, self._cache_views(veil, settings)
        return stage.outputs(stage.fit(training_examples, training_views), views)

    def compute_scores(self, settings: ClassifierConfig, examples: pd.DataFrame, *, repeat: int = 0) -> pd.DataFrame:
        """Trains a classifier and returns its log odds for the scored split."""
        outputs = self.classify(settings, examples, repeat=repeat)
        return get_scored_rows(examples).assign(log_odds=get_log_odds(outputs)[get_split_indices(examples, "scored")])

    @cached_property
    def _segmenter_variables(self) -> Variables:
        if self.config.segmenter is None:
            return {}
        (mask_set,) = self.datasets.get_mask_sets()
        return self.fit_segmenter(self.create_pipeline(), mask_set.assign_splits(self.config))

    def _cache_views(self, examples: pd.DataFrame, settings: ClassifierConfig) -> Entry:
        """The whole view has a separate entry, so that experiments which need no mask train no segmenter."""
        if settings.training_views == ("whole",):
            return cache_views(
                self.run.store, examples, self.create_pipeline(segmenter=None, classifiers=(settings,)), {}
            )
        separate_views = {"whole"} - set(settings.training_views)
        classifiers = tuple(
            classifier for classifier in self.config.classifiers if classifier.view not in separate_views
        )
        return cache_views(
            self.run.store, examples, self.create_pipeline(classifiers=classifiers), self._segmenter_variables
        )


def get_log_odds(outputs: Outputs) -> np.ndarray:
    """Returns the log odds of melanoma, or of a veil."""
    return np.asarray(compute_log_odds(outputs.logits, 1))


def get_scored_rows(examples: pd.DataFrame) -> pd.DataFrame:
    return examples.loc[examples["split"] == "scored", ["image", "group", "melanoma"]].astype({"melanoma": bool})
