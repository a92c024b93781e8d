"""The forward pass, as five pure stages:

    image -> segment_lesion -> locate_lesion -> [create_frame] -> compute_views -> classify -> fuse_outputs -> Scores

`Pipeline.apply` composes them for one image. `Preprocessor` and `Model` run them in batches, and pass NumPy arrays to
the steps between the networks, so that a new image size compiles nothing.

The variables are a dictionary of `SEGMENTER_KEYS`, `FUSION_KEYS` and "classifiers", by name.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim, min_dim
from jaxtyping import Array, Bool, Float

from mdjax.errors import InputError
from mdjax.evaluation.ood_detection import REJECTION_REASONS, OodDetector
from mdjax.model.components import select_largest_lesion
from mdjax.model.factory import ComponentFactory
from mdjax.model.flags import Flags, compute_flags
from mdjax.model.quality import measure_quality
from mdjax.model.resampling import (
    AnyArray,
    AnyImage,
    compute_coverage,
    crop_views,
    get_image_shape,
    quantize_pixels,
    resize_image,
    resize_probabilities,
    resize_segmentation,
)
from mdjax.model.vignette import remove_vignette
from mdjax.networks.committee import compute_log_odds, concatenate_committee_inputs
from mdjax.networks.head import Outputs
from mdjax.networks.patient import FEATURE_MASKS
from mdjax.networks.trees import Forest, compute_forest_logits
from mdjax.networks.variables import Variables
from mdjax.system.devices import use_scoring_precision
from mdjax.views.clinical import VIEW_SHAPE, VIEW_SIZE, Box, ImageArray, Mask, compute_center_box
from mdjax.views.frame import Frame, apply_color_constancy
from mdjax.views.geometry import convert_shape_to_array, is_symbolic_shape, resize
from mdjax.views.zoom import Coverage, compute_crop_box, compute_fixed_center_box, get_standard_shape

SEGMENTER_KEYS = ("guide", "segmenter")
FUSION_KEYS = ("fusion", "priors", "details", "platt")
"""The committee or trees, the log class priors, the patient features that training had, and the Platt coefficients."""

FULL_SEGMENTATION = np.ones((1, 1), np.float32)
"""The segmentation of a model that needs no mask: a probability of 1 everywhere."""


class Location(NamedTuple):
    """Where the lesion is in an image."""

    mask: Mask
    """Boolean, at the image's size, or downsampled by an integer factor to a shorter side of at least 512."""
    coverage: Coverage
    probability: Coverage
    """As in `Frame`."""
    boxes: dict[str, Box]
    """By view, for those of `CROP_VIEWS` that the model uses."""


class Scores(NamedTuple):
    probability: Float[Array, "..."]
    """The calibrated probability of melanoma."""
    classes: Float[Array, "... classes"]
    """The softmax of the fused logits, before calibration."""
    opinions: dict[str, Float[Array, "..."]]
    """Each classifier's log odds of melanoma, or of a veil."""
    logits: dict[str, Float[Array, "... _"]]
    """By classifier."""
    score: Float[Array, "..."]
    """The log odds of melanoma, before calibration."""
    min_probability: Float[Array, "..."]
    """The minimum over all subsets of the patient features. A threshold on it holds whichever are missing."""
    other_cancer_probability: Float[Array, "..."]
    """Of BCC, SCC or AKIEC, the minimum over all subsets of the patient features. 0 without such a class."""
    is_assessable: Bool[Array, "..."]
    """False where the decision is `cannot_assess`. The other fields must not clear such an image."""


@dataclass(frozen=True)
class Pipeline(ComponentFactory):
    @use_scoring_precision(portable=True)
    def apply(
        self,
        variables: Variables,
        image: ImageArray,
        mask: Mask | None = None,
        patient_features: Any = None,
        *,
        ood_detector: OodDetector,
    ) -> tuple[Scores, dict[str, Bool[Array, ""]]]:
        """Returns the scores of one image in 0..255, and the flags of `collect_flags`.

        It supports `jit`, `vmap` and differentiation in both modes. The height and the width may be symbolic.
        """
        image = quantize_pixels(jnp.asarray(image, jnp.float32))
        if mask is not None:
            check_mask_shape(mask, image)
            segmentation = jnp.asarray(mask) > jnp.max(mask) / 2
        else:
            segmentation = self.segment_lesion(variables, image) if self.uses_mask else jnp.asarray(FULL_SEGMENTATION)
        # `predict` rounds sizes and boxes to pixels from float64. Symbolic sizes must round the same way.
        with jax.enable_x64(True) if is_symbolic_shape(image.shape) else nullcontext():
            frame = create_frame(image, self.locate_lesion(segmentation, image.shape[:2]))
        outputs = self.classify(variables, self.compute_views(frame))
        scores = self.fuse_outputs(variables, outputs, patient_features)

        overview, embedding = lax.stop_gradient((frame.overview, outputs[self.ood_classifier_name].embedding))
        measurements = compute_flags(overview, frame.coverage)._asdict()
        measurements |= measure_quality(overview, frame.coverage, image.shape[:2])._asdict()
        flags = collect_flags(ood_detector, measurements, embedding[None], scores.probability)
        flags = {name: jnp.squeeze(is_set) for name, is_set in flags.items()}
        flags["full_mask"] &= self.uses_mask or mask is not None
        return scores._replace(is_assessable=compute_assessability(flags)), flags

    @use_scoring_precision()
    def segment_lesion(self, variables: Variables, image: Array) -> Float[Array, "rows columns"]:
        """Returns the probability of lesion at the segmenter's input size, with 0 in a vignette."""
        resized = resize_image(image, self.segmenter_config.input_size)
        return jnp.asarray(self.remove_vignette(resized, self.compute_lesion_probabilities(variables, resized)))

    def locate_lesion(self, segmentation: AnyArray, image_shape: tuple[int, ...]) -> Location:
        """Returns the mask and the crop boxes, from `segment_lesion`'s probabilities or from a boolean mask.

        It computes in the array library of `segmentation`. Thresholding stops the gradient, except to `probability`.
        """
        view_names, standard_shape = self.config.view_sizes.keys(), get_standard_shape(image_shape)
        # The views need a mask of at most twice their resolution.
        stride = max_dim(min_dim(*image_shape) // (2 * VIEW_SIZE), 1)
        mask = resize_segmentation(segmentation, tuple(max_dim(size // stride, 1) for size in image_shape))
        probability = coverage = compute_coverage(mask)
        if "spotlight" in view_names and segmentation.dtype != bool:
            probability = resize_probabilities(segmentation, VIEW_SHAPE)
        boxes = {}
        # JAX cannot lower a 64-bit `argmax` outside of `enable_x64`, which `apply` may have entered.
        select_largest = jax.enable_x64(False)(select_largest_lesion)
        if "crop" in view_names:
            boxes["crop"] = compute_crop_box(coverage, standard_shape)
        if "fixed_center" in view_names:
            largest_coverage = coverage * select_largest(coverage > 0, coverage)
            boxes["fixed_center"] = compute_fixed_center_box(largest_coverage, standard_shape)
        if "center" in view_names:
            boxes["center"] = compute_center_box(select_largest(mask, coverage), image_shape)
        return Location(mask, coverage, probability, boxes)

    @use_scoring_precision()
    def compute_views(self, frame: Frame) -> dict[str, Float[Array, "size size 3"]]:
        """Returns each view at the input size of its classifiers, with integer values in 0..255."""
        frame = jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), frame)
        if self.config.color_constancy:
            frame = apply_color_constancy(frame)
        return {
            name: quantize_pixels(resize(self.get_view_function(name)(frame), (size, size)))
            for name, size in self.config.view_sizes.items()
        }

    @use_scoring_precision()
    def classify(self, variables: Variables, views: Mapping[str, Array], only: str | None = None) -> dict[str, Outputs]:
        """Returns the outputs, for one image, of the classifiers of `views`, or of the classifier named `only`."""
        outputs: dict[str, Any] = {
            settings.name: self.create_classifier(settings).apply(
                variables["classifiers"][settings.name], views[settings.view][None]
            )
            for settings in self.config.classifiers
            if settings.view in views and only in (None, settings.name)
        }
        return jax.tree.map(lambda array: array[0], outputs)

    @use_scoring_precision(portable=True)
    def fuse_outputs(self, variables: Variables, outputs: Mapping[str, Outputs], features: Any = None) -> Scores:
        """Returns the scores of one image or of a batch. `features` are the patient's.

        Here `is_assessable` only excludes NaN. `apply` and `Model.make_decisions` add the checks of the image.
        """
        subsets = list(FEATURE_MASKS) if features is not None and self.config.fusion.patient else []
        variants = [features * np.broadcast_to(subset, features.shape) for subset in subsets] or [None]
        logits = jnp.stack([self.compute_fused_logits(variables, outputs, variant) for variant in variants])
        probabilities = jax.nn.sigmoid(self.compute_calibrated_log_odds(variables, logits))
        log_odds = {
            settings.name: compute_log_odds(
                outputs[settings.name].logits, 1 if settings.target == "veil" else self.config.positive_indices
            )
            for settings in self.config.classifiers
        }
        return Scores(
            probabilities[0],
            jax.nn.softmax(logits[0]),
            log_odds,
            {name: output.logits for name, output in outputs.items()},
            self.score(variables["priors"], logits[0]),
            probabilities.min(0),
            self.compute_other_cancer_probability(variables["priors"], logits).min(0),
            is_assessable=~jnp.isnan(probabilities[0]),
        )

    @use_scoring_precision()
    def compute_lesion_probabilities(self, variables: Variables, image: ImageArray) -> Float[Array, "rows columns"]:
        """Returns the sigmoid of the segmenter's logits, at its input size."""
        resized = quantize_pixels(resize(image, self.segmenter_config.input_size))
        flips = [(), (0,), (1,), (0, 1)] if self.segmenter_config.average_flips else [()]
        inputs: Any = jnp.stack([jnp.flip(resized, axes) for axes in flips])
        if self.segmenter_config.guide:
            inputs = self.create_guide().apply(variables["guide"], inputs)
        logits = jnp.asarray(self.create_segmenter().apply(variables["segmenter"], inputs))
        unflipped = jnp.stack([jnp.flip(flipped, axes) for flipped, axes in zip(logits, flips, strict=True)])
        return jax.nn.sigmoid(unflipped).mean(axis=0)

    def remove_vignette(self, image: AnyArray, probabilities: AnyArray) -> AnyArray:
        """Zeroes the vignette, which the segmenter may mistake for a lesion, with a margin of one U-Net pixel."""
        return remove_vignette(image, probabilities, margin=len(image) // self.segmenter_config.size[0])

    def get_fusion_inputs(self, outputs: Mapping[str, Outputs], features: Any = None) -> Float[Array, "... inputs"]:
        """Concatenates the classifiers' outputs and, if the config uses them, the patient `features`."""
        inputs = concatenate_committee_inputs(
            [outputs[settings.name] for settings in self.config.classifiers], self.config.fusion.inputs
        )
        if not self.config.fusion.patient:
            return inputs
        features = jnp.zeros((*inputs.shape[:-1], FEATURE_MASKS.shape[1])) if features is None else features
        return jnp.concatenate([inputs, features], axis=-1)

    @use_scoring_precision()
    def apply_fusion(self, fusion: Variables, inputs: Float[Array, "... inputs"]) -> Float[Array, "... classes"]:
        """Returns the logits of the committee or the trees."""
        if self.config.trees:
            return jnp.vectorize(lambda row: compute_forest_logits(Forest(**fusion), row), signature="(f)->(k)")(inputs)
        outputs: Any = self.create_committee().apply(fusion, inputs)
        return outputs.logits

    def compute_fused_logits(self, variables: Variables, outputs: Mapping[str, Outputs], features: Any = None) -> Array:
        """Returns the fused logits. A patient feature that training never had is zeroed, as its weights are random."""
        features = None if features is None else features * jnp.broadcast_to(variables["details"], features.shape)
        return self.apply_fusion(variables["fusion"], self.get_fusion_inputs(outputs, features))

    def score(self, priors: Array, logits: Float[Array | np.ndarray, "... classes"]) -> Float[Array, "..."]:
        """Returns the log odds of melanoma. The log `priors` undo the class balancing of training."""
        return compute_log_odds(logits + jnp.broadcast_to(priors, logits.shape), self.config.positive_indices)

    def compute_other_cancer_probability(self, priors: Array, logits: Float[Array, "... classes"]) -> Array:
        """Returns the summed probability of the other cancers, at their prevalence in the train split."""
        probabilities = jax.nn.softmax(logits + jnp.broadcast_to(priors, logits.shape))
        return probabilities[..., np.array(self.config.other_cancer_indices, int)].sum(axis=-1)

    def compute_calibrated_log_odds(
        self, variables: Variables, logits: Float[Array, "... classes"]
    ) -> Float[Array, "..."]:
        """Returns `score` after Platt scaling."""
        slope, intercept = variables["platt"]
        return slope * self.score(variables["priors"], logits) + intercept

    @property
    def melanoma(self) -> int:
        """The index of the first positive class."""
        return self.config.positive_indices[0]

    @property
    def uses_mask(self) -> bool:
        """Whether a view needs a mask, or a segmenter provides one for the quality checks."""
        return self.config.needs_mask or self.config.segmenter is not None

    @property
    def is_built_in(self) -> bool:
        """Whether the forward pass runs only mdjax's code, so that its config identifies its programs."""
        return not (self.extensions.views or self.extensions.backbones)

    @property
    def ood_classifier_name(self) -> str:
        """The classifier whose embedding the OOD detector reads."""
        return min(self.config.classifiers, key=lambda settings: settings.view != "whole").name


def create_frame(image: AnyImage, location: Location) -> Frame:
    """Resizes and crops `image` to fixed shapes: in JAX if it is a JAX array, and otherwise with Pillow."""
    height, width = convert_shape_to_array(get_image_shape(image))
    overview, crops = resize_image(image, VIEW_SHAPE), crop_views(image, location.boxes)
    return Frame._make([overview, crops, location.coverage, location.probability, (width / height).astype(np.float32)])


def check_mask_shape(mask: Mask, image: AnyImage) -> None:
    """Raises `InputError` unless `mask` has the height and width of `image`."""
    if mask.shape != get_image_shape(image):
        raise InputError(f"The mask has shape {mask.shape}, but its image has {get_image_shape(image)}.")


def collect_flags(
    ood_detector: OodDetector, measurements: Mapping[str, Any], embeddings: Any, probability: Any
) -> dict[str, Any]:
    """Returns the flags of a batch, in NumPy or JAX. `measurements` has the fields of `Flags` and `Quality`."""
    flags = {name: measurements[name] for name in Flags._fields}
    flags |= ood_detector.compute_rejection_flags(measurements, embeddings)
    return flags | {"no_score": embeddings.__array_namespace__().isnan(probability)}


def compute_assessability(flags: Mapping[str, Any]) -> Any:
    """Returns whether each image of a batch has no flag of `REJECTION_REASONS`."""
    return sum(is_set for name, is_set in flags.items() if name in REJECTION_REASONS) == 0
