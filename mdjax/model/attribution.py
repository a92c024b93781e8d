"""Adapts a model and an image to the interface of `mdjax.explain`: an array, and a function from it to logits."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Float
from PIL import Image

from mdjax.config import ClassifierConfig
from mdjax.data.images import ImageArray, Mask, resample_mask
from mdjax.explain.sampler import PatchGaussian
from mdjax.model.pipeline import FUSION_KEYS, Pipeline
from mdjax.model.preprocessing import Lesion
from mdjax.model.resampling import get_pixel_box
from mdjax.model.trained_model import Model
from mdjax.networks.committee import compute_vote_weights
from mdjax.networks.head import Outputs
from mdjax.networks.variables import Variables
from mdjax.system.devices import get_scoring_precision
from mdjax.views.clinical import VIEW_SIZE, Box
from mdjax.views.frame import Frame
from mdjax.views.geometry import create_pixel_grid, sample_bilinear

JOINT = "joint"
PHOTO = "photo"
"""The name of the views' summed maps."""
PHOTO_MAP_SIZE = 384


class AttributionTarget(NamedTuple):
    """An input, the function of it to explain, and the patch sampler that was fitted on such inputs."""

    image: np.ndarray
    logits: Callable[[Array], Float[Array, " classes"]]
    gaussian: PatchGaussian

    def predict(self, image: Array) -> Float[Array, " classes"]:
        return jax.nn.softmax(self.logits(image))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class FusedLogits:
    """Maps classifiers' outputs to the explained logits. The classifiers that are not given keep their outputs."""

    variables: Variables
    original_outputs: Mapping[str, Outputs]
    patient_features: np.ndarray
    pipeline: Pipeline = field(metadata={"static": True})
    classifier: str | None = field(metadata={"static": True})

    def __call__(self, updated_outputs: Mapping[str, Outputs]) -> Float[Array, " classes"]:
        outputs, pipeline = {**self.original_outputs, **updated_outputs}, self.pipeline
        if self.classifier:
            return outputs[self.classifier].logits
        logits = pipeline.compute_fused_logits(self.variables, outputs, self.patient_features)
        if pipeline.config.is_multiclass:
            return logits
        log_odds = pipeline.compute_calibrated_log_odds(self.variables, logits)
        return jnp.where(np.arange(2) == pipeline.melanoma, log_odds, 0)


@dataclass(frozen=True, eq=False)
class ImageExplainer:
    """Explains one model's fused output for one image or, if `classifier` is set, the output of that network."""

    model: Model
    image: ImageArray
    lesion: Lesion
    classifier: str | None = None
    dtype: DTypeLike = jnp.float32
    precision: str | None = field(default_factory=get_scoring_precision)
    """A map is a difference of nearly equal numbers, and accelerators round float32 products by default."""

    @cached_property
    def pipeline(self) -> Pipeline:
        return replace(self.model.pipeline, dtype=self.dtype)

    @property
    def classifiers(self) -> list[ClassifierConfig]:
        return self.pipeline.config.select_classifiers(self.classifier)

    @property
    def views(self) -> list[str]:
        """The views that the output depends on, by descending vote weight, or else with the whole view first."""
        views, config = dict.fromkeys(classifier.view for classifier in self.classifiers), self.pipeline.config
        if not config.is_vote:
            return sorted(views, key=lambda view: view != "whole")
        weights = np.asarray(compute_vote_weights(self.model.variables["fusion"]["params"]["excess"]))
        return sorted(views, key=lambda view: -weights @ [classifier.view == view for classifier in config.classifiers])

    @property
    def classes(self) -> tuple[str, ...]:
        is_veil = self.classifier and self.classifiers[0].target == "veil"
        return ("no veil", "veil") if is_veil else self.model.card.classes

    def create_target(self, name: str) -> AttributionTarget:
        """Returns the target for one view with the others fixed or, for `JOINT`, the image with its mask fixed."""
        view_functions = {view: self.create_view_function(name, view) for view in self.views if name in (view, JOINT)}

        def compute_logits(image: Array) -> Array:
            with jax.default_matmul_precision(self.precision):
                views = {view: compute_view(image) for view, compute_view in view_functions.items()}
                return self.fuse_logits(self.pipeline.classify(self.model.variables, views, only=self.classifier))

        if name == JOINT:
            return AttributionTarget(
                np.asarray(self.lesion.frame.overview), compute_logits, self.model.gaussians["photo"]
            )
        return AttributionTarget(self.lesion.views[name], compute_logits, self.model.gaussians[name])

    def create_view_function(self, name: str, view: str) -> Callable[[Array], Array]:
        """Returns the function, a pytree, from the image of the target `name` to the input of `view`'s classifiers."""
        if name == JOINT:
            return _JointView(self.lesion.frame, self.lesion.boxes, self.pipeline, view)
        return Partial(jnp.multiply, self.find_visible_pixels(name)[..., None])

    def find_visible_pixels(self, name: str) -> Mask:
        """Masked pixels of a view stay black: no image can change them, so noise there would be spurious evidence."""
        if name == JOINT:
            return np.ones((VIEW_SIZE, VIEW_SIZE), bool)
        return self.lesion.views[name].any(axis=-1) | (name == "whole")

    @cached_property
    def fuse_logits(self) -> FusedLogits:
        with jax.ensure_compile_time_eval():
            outputs = jax.tree.map(lambda array: array[0], self.model.classify([self.lesion], 1))
        variables = {name: self.model.variables[name] for name in FUSION_KEYS}
        return FusedLogits(variables, outputs, self.lesion.patient.encode_features(), self.pipeline, self.classifier)

    def get_background_image(self, name: str) -> ImageArray:
        """Returns the image to draw under the attribution map of the view `name`."""
        return self.image if name in ("whole", JOINT, PHOTO) else self.lesion.views[name]

    def get_map_shape(self, name: str) -> tuple[int, ...]:
        """Returns the (rows, columns) of the map of a view, `JOINT` or `PHOTO`."""
        if name != PHOTO:
            return (self.pipeline.config.view_sizes.get(name, VIEW_SIZE),) * 2
        scale = min(PHOTO_MAP_SIZE / max(self.image.shape[:2]), 1)
        return tuple(max(round(size * scale), 1) for size in self.image.shape[:2])

    def project(self, region: Mask, name: str) -> Mask:
        """Returns `region`, a mask of the image, on the pixel grid of the view `name`."""
        if name in self.lesion.boxes:
            region = np.asarray(Image.fromarray(region).crop(get_pixel_box(self.lesion.boxes[name], region.shape))) != 0
        return resample_mask(region, self.get_map_shape(name)) > 0


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _JointView:
    """Computes `view` from a changed overview. Its changed pixels are upsampled into the crops, which keep the rest."""

    frame: Frame
    boxes: Mapping[str, Box]
    pipeline: Pipeline = field(metadata={"static": True})
    view: str = field(metadata={"static": True})

    def __call__(self, overview: Array) -> Array:
        frame = self.frame
        is_changed = jnp.any(overview != frame.overview, axis=-1, keepdims=True).astype(jnp.float32)

        def update_crop(name: str) -> Array:
            axes = zip(create_pixel_grid((VIEW_SIZE, VIEW_SIZE)), *self.boxes[name], strict=True)
            points = [start * VIEW_SIZE + (index + 0.5) * scale - 0.5 for index, start, scale in axes]
            is_in_bounds = jnp.all(
                jnp.abs(jnp.stack(points, axis=-1) + 0.5 - VIEW_SIZE / 2) < VIEW_SIZE / 2, axis=-1, keepdims=True
            )
            return jnp.where(
                is_in_bounds & (sample_bilinear(is_changed, points) > 0.5),
                sample_bilinear(overview, points),
                frame.crops[name],
            )

        crops = {name: update_crop(name) for name in frame.crops}
        return self.pipeline.compute_views(frame._replace(overview=overview, crops=crops))[self.view]
