"""The function that an explainer explains, split at a cut of each of its networks for the packed estimator."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
from jax.tree_util import Partial
from jaxtyping import Array, Float

from mdjax.model.attribution import JOINT, FusedLogits, ImageExplainer
from mdjax.model.pipeline import Pipeline
from mdjax.networks.backbone import Backbone
from mdjax.networks.classifier_cuts import ClassifierPrefix, ClassifierSuffix, find_cuts
from mdjax.system.disk_cache import cache_value
from mdjax.system.programs import BuiltIn
from mdjax.transforms.cuts import FULL_IMAGE_BOX, Branch, CutFunction


def create_cut_function(explainer: ImageExplainer, name: str, cut_index: int = 0) -> CutFunction | None:
    """Returns `explainer.create_target(name).predict` at each network's `cut_index`-th cut, or else its last.

    Returns None if a network has no cut. The fusion is the readout, which is evaluated exactly. Only a committee that
    reads features is part of the suffix, as those are thousands of outputs, and each would cost a backward pass.
    """
    pipeline = explainer.pipeline
    classifiers = [classifier for classifier in explainer.classifiers if name in (classifier.view, JOINT)]
    reads_features = pipeline.config.fusion.inputs == "features" and not explainer.classifier
    output_name, branches = "features" if reads_features else "logits", []
    for classifier in classifiers:
        network = pipeline.create_classifier(classifier, merged=True)
        variables = explainer.model.merged_variables[classifier.name]
        is_positioned = name != JOINT or classifier.view not in pipeline.extensions.views
        if not (is_positioned and (cuts := _find_cuts(pipeline, network.backbone, classifier.size))):
            return None
        cut = cuts[min(cut_index, len(cuts) - 1)]
        prefix = _Composition(
            explainer.create_view_function(name, classifier.view),
            ClassifierPrefix(variables, network, cut, output_name),
        )
        box = explainer.lesion.boxes.get(classifier.view, FULL_IMAGE_BOX) if name == JOINT else FULL_IMAGE_BOX
        branches.append(Branch(prefix, ClassifierSuffix(variables, network, cut, output_name), box))
    names = tuple(classifier.name for classifier in classifiers)
    fuse = _Fusion(explainer.fuse_logits, names, output_name)
    readout: Callable[..., Array] = _Composition(fuse, Partial(jax.nn.softmax))
    if reads_features and not pipeline.config.trees:
        prefixes, suffixes, boxes = map(list, zip(*branches, strict=True))
        branches = [Branch(Partial(_apply_prefixes, prefixes), Partial(_fuse_suffixes, fuse, suffixes), boxes)]
        readout = Partial(jax.nn.softmax)
    if pipeline.is_built_in:
        branches = [Branch(BuiltIn(prefix), BuiltIn(suffix), box) for prefix, suffix, box in branches]
    return CutFunction(branches, readout)


def _find_cuts(pipeline: Pipeline, backbone: Backbone, size: int) -> tuple[int, ...]:
    """`find_cuts` traces the backbone, so the cuts of a built-in one are kept on disk."""
    find = partial(find_cuts, backbone, size)
    return cache_value(("cuts", backbone, size), None, find) if pipeline.is_built_in else find()


def _apply_prefixes(prefixes: list[Callable], image: Array) -> list[Any]:
    return [prefix(image) for prefix in prefixes]


def _fuse_suffixes(fuse: Callable[..., Array], suffixes: list[Callable], features: list[Any]) -> Array:
    return fuse(*(suffix(maps) for suffix, maps in zip(suffixes, features, strict=True)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Composition:
    first: Callable[..., Array]
    second: Callable[[Array], Any]

    def __call__(self, *inputs: Array) -> Any:
        return self.second(self.first(*inputs))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Fusion:
    """Maps the field `output_name` of the classifiers `names` to the explained logits."""

    fuse_logits: FusedLogits
    names: tuple[str, ...] = field(metadata={"static": True})
    output_name: str = field(metadata={"static": True})

    def __call__(self, *outputs: Array) -> Float[Array, " classes"]:
        original: Mapping[str, Any] = self.fuse_logits.original_outputs
        updated = {
            name: original[name]._replace(**{self.output_name: output})
            for name, output in zip(self.names, outputs, strict=True)
        }
        return self.fuse_logits(updated)
