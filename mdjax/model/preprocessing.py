"""Runs the stages from an image of any size to its views, in batches, with one compilation for all sizes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt8

from mdjax.data.images import ImageLike, Mask, to_pillow_image
from mdjax.errors import InputError
from mdjax.model.batching import Sample, map_in_batches, raise_error
from mdjax.model.flags import Flags, compute_flags
from mdjax.model.inference import compile_inference
from mdjax.model.pipeline import FULL_SEGMENTATION, SEGMENTER_KEYS, Pipeline, check_mask_shape, create_frame
from mdjax.model.quality import Quality, measure_quality
from mdjax.model.resampling import get_image_shape, resize_image, resize_segmentation
from mdjax.networks.patient import UNKNOWN_PATIENT, Patient
from mdjax.networks.variables import Variables
from mdjax.system.devices import apply_to_examples, map_over_batch
from mdjax.views.clinical import Box
from mdjax.views.frame import Frame


@dataclass(frozen=True)
class Lesion:
    """A preprocessed image, in NumPy arrays."""

    views: dict[str, UInt8[np.ndarray, "size size 3"]]
    flags: Flags
    quality: Quality
    frame: Frame
    boxes: dict[str, Box]
    """The position in the image of each of `frame.crops`."""
    has_mask: bool
    """False for a model that uses no mask. `mask` then covers the whole image."""
    segmentation: Any
    """Probabilities or a boolean mask, at any resolution."""
    image_shape: tuple[int, ...]
    patient: Patient = UNKNOWN_PATIENT

    @property
    def measurements(self) -> dict[str, Any]:
        """The fields of `flags` and `quality`."""
        return self.flags._asdict() | self.quality._asdict()

    @cached_property
    def mask(self) -> Mask:
        """At the image's size. It is computed on first use, as prediction does not need it."""
        return np.asarray(resize_segmentation(self.segmentation, self.image_shape))


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """Computes the masks and views that training stores and prediction classifies. It is thread-safe."""

    pipeline: Pipeline
    variables: Variables
    folded: bool = False

    def segment(self, image: ImageLike) -> Mask:
        """Returns the segmenter's mask, at the size of `image`."""
        return next(self._compute_masks([_create_sample(image)]))

    def lesion(self, image: ImageLike, mask: Mask | None = None) -> Lesion:
        """Preprocesses one image. If `mask` is None, the segmenter provides it."""
        return self._compute_lesions([_create_sample(image, mask)])[0]

    def iterate_masks[Item, Result](
        self,
        items: Iterable[Item],
        read: Callable[[Item], ImageLike],
        finish: Callable[[Item, Mask], Result],
        on_error: Callable[[Item, InputError], Result] = raise_error,
    ) -> Iterator[Result]:
        """Yields `finish(item, self.segment(read(item)))` for each item, in order, in batches on all local devices.

        The callbacks run in threads. An item whose `read` raises an `InputError` yields `on_error(item, error)`.
        """
        return map_in_batches(items, lambda item: _create_sample(read(item)), self._compute_masks, finish, on_error)

    def iterate_lesions[Item, Result](
        self,
        items: Iterable[Item],
        read: Callable[[Item], tuple[ImageLike, Mask | None]],
        finish: Callable[[Item, Lesion], Result],
        on_error: Callable[[Item, InputError], Result] = raise_error,
    ) -> Iterator[Result]:
        """As `iterate_masks`, for `self.lesion(*read(item))`. A mask of the wrong shape also goes to `on_error`."""
        return map_in_batches(items, lambda item: _create_sample(*read(item)), self._compute_lesions, finish, on_error)

    def _compute_masks(self, samples: Sequence[Sample]) -> Iterator[Mask]:
        for sample, probabilities in zip(samples, self._segment_lesions(samples), strict=True):
            yield np.asarray(resize_segmentation(probabilities, get_image_shape(sample.image)))

    def _compute_lesions(self, samples: Sequence[Sample]) -> list[Lesion]:
        unmasked = [sample for sample in samples if self.pipeline.uses_mask and sample.mask is None]
        probabilities = iter(self._segment_lesions(unmasked) if unmasked else ())
        lesions = [
            self._create_lesion(image, next(probabilities, FULL_SEGMENTATION) if mask is None else mask)
            for image, mask in samples
        ]
        views = apply_to_examples(self._compute_views, [lesion.frame for lesion in lesions])
        return [
            replace(lesion, views={name: arrays[name] for name in self.pipeline.config.view_sizes})
            for lesion, arrays in zip(lesions, views, strict=True)
        ]

    def _create_lesion(self, image: ImageLike, segmentation: Any) -> Lesion:
        """Returns a lesion without its views."""
        image_shape, has_mask = get_image_shape(image), segmentation is not FULL_SEGMENTATION
        location = self.pipeline.locate_lesion(segmentation, image_shape)
        frame = create_frame(image, location)
        flags = Flags(*map(bool, compute_flags(frame.overview, frame.coverage)))
        return Lesion(
            views={},
            flags=flags._replace(full_mask=flags.full_mask and has_mask),
            quality=Quality(*map(float, measure_quality(frame.overview, frame.coverage, image_shape))),
            frame=frame,
            boxes=location.boxes,
            has_mask=has_mask,
            segmentation=location.mask if location.mask.shape == image_shape else segmentation,
            image_shape=image_shape,
        )

    def _segment_lesions(self, samples: Sequence[Sample]) -> list[Any]:
        """`Pipeline.segment_lesion`, with only the network compiled."""
        images = [resize_image(sample.image, self.pipeline.segmenter_config.input_size) for sample in samples]
        return list(map(self.pipeline.remove_vignette, images, apply_to_examples(self.compiled_segmenter, images)))

    @cached_property
    def compiled_segmenter(self) -> Callable[[Any], Array]:
        variables = {name: self.variables[name] for name in SEGMENTER_KEYS if name in self.variables}
        return compile_inference(
            _SegmenterApply(self.pipeline), variables, folded=self.folded, persistent=self.pipeline.is_built_in
        )

    @cached_property
    def _compute_views(self) -> Callable[[Frame], dict[str, Any]]:
        return compile_inference(_ViewsApply(self.pipeline), {})


@dataclass(frozen=True)
class _SegmenterApply:
    """The batched segmenter. Equal pipelines compare equal, and so share a compilation."""

    pipeline: Pipeline

    def __call__(self, variables: Variables, images: Array) -> Array:
        return map_over_batch(partial(self.pipeline.compute_lesion_probabilities, variables), images)


@dataclass(frozen=True)
class _ViewsApply:
    pipeline: Pipeline

    def __call__(self, _: Variables, frames: Frame) -> dict[str, Array]:
        views = map_over_batch(self.pipeline.compute_views, frames)
        return {name: view.astype(jnp.uint8) for name, view in views.items()}


def _create_sample(image: ImageLike, mask: Mask | None = None) -> Sample:
    if mask is None:
        return Sample(to_pillow_image(image))
    check_mask_shape(mask, image)
    return Sample(to_pillow_image(image), np.asarray(mask, bool))
