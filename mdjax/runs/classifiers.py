"""Trains a classifier. The outputs of its frozen stages are computed once for each view, and stored."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import optax
import pandas as pd

from mdjax.config import ClassifierConfig
from mdjax.data.keys import CodeKey, compute_loss_key
from mdjax.data.label_sets import get_class_indices
from mdjax.data.store import Entry
from mdjax.model.pipeline import Pipeline
from mdjax.model.trained_model import Model
from mdjax.networks.head import Classifier, Outputs
from mdjax.networks.variables import (
    Network,
    Variables,
    get_child_variables,
    hash_variables,
    merge_variables,
    nest_variables,
)
from mdjax.runs.caching import compute_backbone_key, select_view
from mdjax.runs.derived_arrays import (
    cache_augmented_copies,
    cache_network_outputs,
    cache_resized_copies,
    cache_superpixel_copies,
    is_pooled,
)
from mdjax.runs.extension_keys import compute_training_keys
from mdjax.runs.run import Run
from mdjax.runs.run_datasets import FITTING_SPLITS, get_split_indices, hash_examples
from mdjax.runs.targets import create_targets, describe_targets
from mdjax.runs.warm_start import ClassifierInitializer
from mdjax.system.devices import get_training_dtype
from mdjax.training.config_trainer import StageDirectories, fit_with_config, get_config_trainer
from mdjax.training.datasets import ArrayDataset, ConcatenatedArray
from mdjax.training.linear import solve_linear_head, standardize_head
from mdjax.training.loop import FitResult
from mdjax.training.losses import (
    compute_balancing_offsets,
    compute_balancing_repeats,
    compute_balancing_weights,
)
from mdjax.training.targets import MarginalLoss, TargetTable
from mdjax.training.trainer import LossFn, Trainer

_BALANCE_POWERS = {"weights": 1.0, "repeats": 1.0, "halfway": 0.5, "none": 0.0}


@dataclass(frozen=True)
class ClassifierStage:
    run: Run
    pipeline: Pipeline
    settings: ClassifierConfig
    source_model: Model | None = None
    """Training starts from its classifier of the same name, if it has one."""

    def fit(self, examples: pd.DataFrame, views: Entry) -> Variables:
        """Returns the variables of the whole classifier, frozen stages included."""
        custom_loss, num_classes = self.pipeline.extensions.loss, self._num_classes
        depends_on = {
            "settings": self.settings.model_dump(exclude={"average_flips"}),
            "classes": num_classes,
            "data": [hash_examples(examples), *(select_view(views, name).key for name in self.settings.training_views)],
            "backbone": [self._backbone_key, hash_variables(self._initializer.backbone_variables)],
            "loss": custom_loss and compute_loss_key(custom_loss, num_classes),
            "parent": hash_variables(self._initializer.source_variables),
        }
        depends_on |= describe_targets(examples, self.pipeline.config)
        depends_on |= compute_training_keys(self.pipeline, self.settings)
        trained = self.run.load_or_train_stage(self._name, depends_on, partial(self._train, examples, views))
        return merge_variables(self._initializer.frozen_variables, trained)

    def outputs(self, variables: Variables, views: Entry, indices: np.ndarray | None = None) -> Outputs:
        """Returns outputs for every row. Rows that are not in `indices` are zero, if that saves a backbone's work."""
        inputs = select_view(views, self.settings.view)
        network: Classifier = self.pipeline.create_classifier(self.settings)
        if self._stores_activations and not network.average_flips:
            inputs, network = self._cache_activations(inputs), self.pipeline.split_classifier(self.settings)[1]
        indices = None if is_pooled(inputs) else indices
        arrays = self._cache_outputs("outputs", network, variables, inputs, indices).arrays
        if indices is not None:
            arrays = {name: _scatter_rows(array, indices, len(inputs.array)) for name, array in arrays.items()}
        return Outputs._make(arrays[name] for name in Outputs._fields)

    def _train(self, examples: pd.DataFrame, views: Entry, directories: StageDirectories) -> FitResult:
        train_data, validation_data, labels, table = self._create_datasets(examples, views)
        variables, offsets = self._initializer.create_trainable_variables(), np.zeros(self._num_classes, np.float32)
        if self.settings.balance == "halfway":  # Fusion expects logits for equal priors, so the bias does the rest.
            offsets = compute_balancing_offsets(labels[train_data.indices], train_data.weights, self._num_classes)
        if self._initializer.source_variables:  # Its logits are for equal priors already.
            variables = _add_logit_offsets(variables, -offsets)
        if self.settings.penalty:
            result = self._solve_linear_head(variables, train_data, table)
        else:
            result = self._fit_network(variables, train_data, validation_data, table, directories)
        return result._replace(variables=_add_logit_offsets(result.variables, offsets))

    def _solve_linear_head(
        self, variables: Variables, train_data: ArrayDataset, table: TargetTable | None
    ) -> FitResult:
        assert self.settings.penalty
        head, variables = self.pipeline.create_classifier(self.settings).head, get_child_variables("head", variables)
        if not self._initializer.matches_source("hidden", "normalize", "pooled_stages", "view", "size"):
            variables = standardize_head(variables, train_data)
        loss_fn = _get_loss_fn(self.pipeline)
        loss_fn = MarginalLoss(loss_fn, table) if table else loss_fn
        variables = solve_linear_head(head, variables, train_data, loss_fn, self.settings.penalty)
        return FitResult(nest_variables("head", variables), [])

    def _fit_network(
        self,
        variables: Variables,
        train_data: ArrayDataset,
        validation_data: ArrayDataset,
        table: TargetTable | None,
        directories: StageDirectories,
    ) -> FitResult:
        settings, key = self.settings, self.run.key(self._name)
        runs_frozen_stages = self._frozen_stage_count > 0 and not self._stores_activations
        trainer = get_classifier_trainer(self.pipeline, settings, runs_frozen_stages, table)
        if runs_frozen_stages or settings.rank:
            variables = {**variables, "frozen": self._initializer.frozen_variables}
        return fit_with_config(
            key, trainer, variables, train_data, validation_data, settings, name=self._name, directories=directories
        )

    def _create_datasets(
        self, examples: pd.DataFrame, views: Entry
    ) -> tuple[ArrayDataset, ArrayDataset, np.ndarray, TargetTable | None]:
        """Returns the train and validation data, equally balanced, the class of each row, and the targets' table."""
        settings, power = self.settings, _BALANCE_POWERS[self.settings.balance]
        if settings.target == "veil":
            labels = examples["veil"].astype("Int32").to_numpy(np.int32, na_value=-1)
        else:
            labels = get_class_indices(examples, self.pipeline.config)
        train_indices, validation_indices = (
            indices[labels[indices] >= 0] for indices in (get_split_indices(examples, name) for name in FITTING_SPLITS)
        )
        targets, table = labels, None
        if settings.target == "label":
            mask_absent_classes = self._initializer.has_same_classes
            targets, table = create_targets(
                examples, self.pipeline.config, train_indices, power, mask_absent_classes=mask_absent_classes
            )
        entries = self._cache_training_inputs(views, train_indices)
        inputs = ConcatenatedArray([entry.array for entry in entries]) if len(entries) > 1 else entries[0].array
        copied_indices = np.tile(train_indices, len(entries) - 1)
        train_indices = np.append(train_indices, len(labels) + np.arange(len(copied_indices)))
        labels, targets = np.append(labels, labels[copied_indices]), np.append(targets, targets[copied_indices])
        train_data, validation_data = (
            ArrayDataset(inputs, targets, indices, compute_balancing_weights(labels[indices], power))
            for indices in (train_indices, validation_indices)
        )
        if settings.balance in ("repeats", "halfway") and not settings.penalty:
            repeats = train_indices[compute_balancing_repeats(labels[train_indices], power)]
            train_data = train_data._replace(indices=repeats, weights=np.ones(len(repeats), np.float32))
        return train_data, validation_data, labels, table

    @property
    def _num_classes(self) -> int:
        return self.pipeline.create_classifier(self.settings).head.num_classes

    @property
    def _name(self) -> str:
        return f"classifier-{self.settings.name}"

    @cached_property
    def _initializer(self) -> ClassifierInitializer:
        return ClassifierInitializer(self.run, self.pipeline, self.settings, self.source_model)

    @property
    def _frozen_stage_count(self) -> int:
        return self.pipeline.count_frozen_stages(self.settings)

    @property
    def _stores_activations(self) -> bool:
        """Augmentation in the step changes every image, so the frozen stages must then run in each step too."""
        settings = self.settings
        has_custom_augmentation = self.pipeline.extensions.augment_fn and not settings.penalty
        augments_in_step = has_custom_augmentation or (settings.augmentation and not settings.copies)
        return self._frozen_stage_count > 0 and not augments_in_step

    @cached_property
    def _backbone_key(self) -> CodeKey | str:
        return compute_backbone_key(self.pipeline, self.settings.backbone, self.settings.shape)

    def _cache_training_inputs(self, views: Entry, train_indices: np.ndarray) -> list[Entry]:
        """Returns the entries that training reads: one for all examples, then copies of those at `train_indices`."""
        settings, store = self.settings, self.run.store
        view, *other_views = (select_view(views, name) for name in settings.training_views)
        size = view.array.shape[1]
        entries = [view, *(cache_resized_copies(store, other_view, train_indices, size) for other_view in other_views)]
        if settings.superpixels:
            entries.append(cache_superpixel_copies(store, view, train_indices, settings.superpixels))
        if settings.augmentation:
            for seed in ((self.run.seed + index) % 2**32 for index in range(settings.copies)):
                entries.append(cache_augmented_copies(store, view, train_indices, settings.augmentation, seed))
        return [self._cache_activations(entry) for entry in entries] if self._stores_activations else entries

    def _cache_activations(self, view: Entry) -> Entry:
        frozen_network = self.pipeline.split_classifier(self.settings)[0]
        return self._cache_outputs("features", frozen_network, self._initializer.frozen_variables, view)

    def _cache_outputs(
        self, kind: str, network: Network, variables: Variables, inputs: Entry, indices: np.ndarray | None = None
    ) -> Entry:
        settings, title = self.settings, f"{self.settings.name} {kind}"
        flips = kind == "outputs" and settings.average_flips
        depends_on = [kind, self._backbone_key, self._frozen_stage_count, settings.size, settings.pooled_stages, flips]
        return cache_network_outputs(self.run.store, title, network, variables, inputs, depends_on, indices)


def get_classifier_trainer(
    pipeline: Pipeline, settings: ClassifierConfig, runs_frozen_stages: bool, table: TargetTable | None = None
) -> Trainer:
    """Returns a trainer of views if it `runs_frozen_stages`, and else of the frozen stages' stored outputs."""
    dtype = get_training_dtype(force_bfloat16=settings.bfloat16)
    frozen_network, network = replace(pipeline, dtype=dtype).split_classifier(settings)
    return get_config_trainer(
        network,
        _get_loss_fn(pipeline),
        frozen_network=frozen_network if runs_frozen_stages else None,
        target_table=table,
        augmentation=None if settings.copies else settings.augmentation,
        micro_batches=settings.micro_batches,
        ema_decay=settings.averaging,
        clip=settings.clip,
        custom_optimizer=pipeline.extensions.optimizer,
        custom_augment_fn=pipeline.extensions.augment_fn,
    )


def _get_loss_fn(pipeline: Pipeline) -> LossFn:
    return pipeline.extensions.loss or optax.softmax_cross_entropy_with_integer_labels


def _add_logit_offsets(variables: Variables, offsets: np.ndarray) -> Variables:
    bias = variables["params"]["head"]["logits"]["bias"]
    return merge_variables(variables, {"params": {"head": {"logits": {"bias": bias + offsets}}}})


def _scatter_rows(values: np.ndarray, indices: np.ndarray, row_count: int) -> np.ndarray:
    rows = np.zeros((row_count, *values.shape[1:]), values.dtype)
    rows[indices] = values
    return rows
