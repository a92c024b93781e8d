"""A trained model: the pipeline with its variables, thresholds, OOD detector and attribution statistics."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched, zip_longest
from operator import itemgetter, length_hint
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image

from mdjax.config import ClassifierConfig
from mdjax.data.images import ImageLike, Mask, is_mask_inverted, open_rgb_image
from mdjax.errors import InputError
from mdjax.evaluation.ood_detection import REJECTION_REASONS, OodDetector
from mdjax.evaluation.percentiles import compute_percentile
from mdjax.explain.sampler import PatchGaussian
from mdjax.model.batching import create_inference_batches, get_padded_batch_size
from mdjax.model.decisions import (
    DECISIONS,
    OTHER_CANCER_FLAG,
    OTHER_CANCER_REASON,
    compute_decision_codes,
    detect_other_cancer,
)
from mdjax.model.embeddings import Embeddings, concatenate_embeddings, select_embedding_classifiers
from mdjax.model.extensions import NO_EXTENSIONS, Extensions
from mdjax.model.inference import MIN_FOLDED_IMAGE_COUNT, CompiledInference, NetworkApply, compile_inference
from mdjax.model.loading import read_model
from mdjax.model.metadata import ModelMetadata
from mdjax.model.packing import strip_pretrained
from mdjax.model.pipeline import FUSION_KEYS, Pipeline, Scores, collect_flags, compute_assessability
from mdjax.model.preprocessing import Lesion, Preprocessor
from mdjax.model.serialization import locate_model, write_model_directory
from mdjax.networks.head import Outputs
from mdjax.networks.lora import merge_lora
from mdjax.networks.patient import UNKNOWN_PATIENT, Patient
from mdjax.networks.variables import Variables
from mdjax.system.devices import (
    apply_padded,
    bind_matmul_precision,
    get_concurrent_call_count,
    map_in_threads,
    round_up_batch_size,
)


class Prediction(NamedTuple):
    melanoma_probability: float
    decision: str
    """`refer`, `melanoma_unlikely` or `cannot_assess`."""
    indications: dict[str, float]
    """Each classifier's score as a percentile."""
    flags: tuple[str, ...]
    classes: dict[str, float]
    """The probability of each diagnosis, for a multiclass model."""
    scores: Scores
    other_cancer_probability: float | None = None
    """Of BCC, SCC or AKIEC, for a model that has such a class."""

    @property
    def reason(self) -> str:
        """Why the decision is `cannot_assess`, or why an image is referred as another cancer."""
        rejections = " ".join(REJECTION_REASONS[flag] for flag in self.flags if flag in REJECTION_REASONS)
        return rejections or (OTHER_CANCER_REASON if OTHER_CANCER_FLAG in self.flags else "")

    def as_row(self) -> dict[str, Any]:
        row = {"melanoma_probability": self.melanoma_probability, "decision": self.decision}
        row |= {f"{name}_percentile": value for name, value in self.indications.items()}
        row |= {"flags": " ".join(self.flags), "reason": self.reason}
        if self.other_cancer_probability is not None:
            row["other_cancer_probability"] = self.other_cancer_probability
        if self.classes:
            row["diagnosis"] = max(self.classes, key=self.classes.__getitem__)
        return row | {f"class_{name}": value for name, value in self.classes.items()}


@dataclass(frozen=True, eq=False)
class Model:
    card: ModelMetadata
    variables: Variables
    percentiles: Mapping[str, np.ndarray]
    """By classifier."""
    gaussians: Mapping[str, PatchGaussian]
    """By view, and "photo" for the overview."""
    ood_detector: OodDetector
    extensions: Extensions = NO_EXTENSIONS
    folded: bool = False
    """Whether batch norm and LoRA are folded into the kernels. See `for_photos`."""

    def __repr__(self) -> str:
        names = [classifier.name for classifier in self.card.config.classifiers]
        return f"Model(classes={list(self.card.classes)}, classifiers={names}, threshold={self.card.threshold:.5g})"

    @cached_property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.card.config, self.extensions)

    @cached_property
    def preprocessor(self) -> Preprocessor:
        return Preprocessor(self.pipeline, self.variables, self.folded)

    def apply(self, variables: Variables, photo: Any, mask: Any = None, details: Any = None) -> Scores:
        """Returns the scores of `predict`, as a pure function for `jit`, `vmap`, `grad` and `jvp`.

        `photo` is [height, width, 3] in 0..255, and each size compiles separately. The values of `photo` are rounded,
        with a straight-through gradient. The mask, the crop boxes and `is_assessable` have no gradient.
        """
        return self.pipeline.apply(variables, photo, mask, details, ood_detector=self.ood_detector)[0]

    def for_photos(self, count: int) -> "Model":
        """Returns the faster model for `count` images: this one, or for many a `folded` copy."""
        return replace(self, folded=True) if count >= MIN_FOLDED_IMAGE_COUNT and not self.folded else self

    def segment(self, photo: ImageLike) -> Mask:
        """Returns the lesion's mask, as bool [height, width]."""
        return self.preprocessor.segment(_validate_image(photo))

    def prepare(self, photo: ImageLike, mask: Mask | None = None, patient: Patient = UNKNOWN_PATIENT) -> Lesion:
        """Returns the input of `predict_lesions`. A supplied `mask` is thresholded at half of its maximum."""
        mask = _validate_mask(mask)
        return replace(self.preprocessor.lesion(_validate_image(photo), mask), patient=patient)

    def predict(self, photo: ImageLike, mask: Mask | None = None, patient: Patient = UNKNOWN_PATIENT) -> Prediction:
        """Returns the decision and the scores for one image, [height, width, 3] in 0..255."""
        return self.predict_lesions([self.prepare(photo, mask, patient)])[0]

    def predict_lesions(self, lesions: Iterable[Lesion], batch_size: int | None = None) -> list[Prediction]:
        """Returns a prediction for each lesion, consuming `lesions` one batch at a time."""
        batches, size = create_inference_batches(lesions, batch_size, max(self.card.config.view_sizes.values()))
        predictions = []
        for batch, outputs in self._classify_batches(batches, size):
            patient_features = np.stack([lesion.patient.encode_features() for lesion in batch])
            scores = apply_padded(self._compiled_fusion, (outputs, patient_features), size)
            measurements = jax.tree.map(lambda *values: np.array(values), *(lesion.measurements for lesion in batch))
            embeddings = outputs[self.pipeline.ood_classifier_name].embedding
            predictions += self.make_decisions(scores, measurements, embeddings)
        return predictions

    @contextmanager
    def precompile_classifiers(self, image_count: int, batch_size: int | None = None) -> Iterator[None]:
        """Prepares the classifiers for `predict_lesions` in a thread, while the block compiles and runs the segmenter.

        An error in the thread is ignored, as the classifier's first call raises it again.
        """
        view_sizes = self.card.config.view_sizes
        row_count = round_up_batch_size(get_padded_batch_size(image_count, batch_size, max(view_sizes.values())))
        with ThreadPoolExecutor(1) as pool:
            for settings in self.card.config.classifiers:
                views = jax.ShapeDtypeStruct((row_count, *[view_sizes[settings.view]] * 2, 3), np.uint8)
                pool.submit(bind_matmul_precision(self.compiled_classifiers[settings.name].precompile), views)
            yield

    def compute_embeddings(
        self,
        images: Iterable[ImageLike | str | Path],
        masks: Iterable[Mask] | None = None,
        *,
        classifier: str | None = None,
        batch_size: int | None = None,
    ) -> Embeddings:
        """Returns float32 [images, features], with rows of unit length, so that a dot product is a cosine similarity.

        Args:
            images: Files, or images [height, width, 3] in 0..255, of any sizes. They are read one batch at a time, so
                this may be a generator. An unreadable one raises `InputError`.
            masks: An array for each image, which replaces the segmenter's mask.
            classifier: The classifier whose pooled backbone features to take. By default, those of all the fine-tuned
                classifiers are concatenated, with equal weights.
            batch_size: As in `predict_lesions`.
        """
        if isinstance(images, str | Path | Image.Image) or getattr(images, "ndim", None) == 3:
            raise InputError("images must be a sequence of images or files. For a single one, pass [image].")

        def read_inputs(pair: tuple[Any, Mask | None]) -> tuple[ImageLike, Mask | None]:
            image, mask = pair
            if masks is not None and (image is None or mask is None):
                raise InputError("masks must have exactly one mask for each image.")
            image = open_rgb_image(image) if isinstance(image, str | Path) else _validate_image(image)
            return image, _validate_mask(mask)

        model = self.for_photos(length_hint(images))
        pairs = ((image, None) for image in images) if masks is None else zip_longest(images, masks)
        lesions = model.preprocessor.iterate_lesions(pairs, read_inputs, lambda _, lesion: lesion)
        if not (rows := list(model.embed_lesions(lesions, classifier, batch_size))):
            raise InputError("images must hold at least one image; got none.")
        return np.stack(rows)

    def embed_lesions(
        self, lesions: Iterable[Lesion], classifier: str | None = None, batch_size: int | None = None
    ) -> Iterator[np.ndarray]:
        """Yields each lesion's row of `compute_embeddings`. Only the classifiers of the embedding run."""
        classifiers = select_embedding_classifiers(self.card.config, classifier)
        batches, size = create_inference_batches(lesions, batch_size, max(self.card.config.view_sizes.values()))
        for _, outputs in self._classify_batches(batches, size, classifiers):
            yield from concatenate_embeddings([np.asarray(output.embedding) for output in outputs.values()])

    def classify(self, lesions: Sequence[Lesion], batch_size: int) -> dict[str, Outputs]:
        """Returns each classifier's outputs for one batch of at most `batch_size` lesions."""
        return next(self._classify_batches([lesions], batch_size))[1]

    def make_decisions(
        self, scores: Scores, measurements: Mapping[str, np.ndarray], embeddings: Any
    ) -> list[Prediction]:
        """Applies the thresholds and the rejection rules to a batch, on the host.

        `measurements` are the stacked `Lesion.measurements`, and `embeddings` those of `ood_classifier_name`.
        """
        config = self.card.config
        batch_flags = collect_flags(self.ood_detector, measurements, embeddings, scores.probability)
        batch_flags[OTHER_CANCER_FLAG] = detect_other_cancer(scores.other_cancer_probability, self.card.other_cancers)
        scores = scores._replace(is_assessable=compute_assessability(batch_flags))
        decision_codes = compute_decision_codes(self.card, scores).tolist()
        percentiles = {
            settings.name: compute_percentile(
                np.asarray(scores.opinions[settings.name]), self.percentiles[settings.name]
            )
            for settings in config.classifiers
        }
        diagnoses = config.classes if config.is_multiclass else ()
        predictions = []
        for index, probability in enumerate(scores.probability.tolist()):
            flags = tuple(name for name, is_set in batch_flags.items() if is_set[index])
            predictions.append(
                Prediction(
                    probability,
                    DECISIONS[decision_codes[index]],
                    {name: float(values[index]) for name, values in percentiles.items()},
                    flags,
                    {name: float(scores.classes[index, column]) for column, name in enumerate(diagnoses)},
                    jax.tree.map(itemgetter(index), scores),
                    float(scores.other_cancer_probability[index]) if config.other_cancer_indices else None,
                )
            )
        return predictions

    def save(self, folder: str | Path, *, packed: bool = False) -> None:
        """Writes a model directory. A `packed` model refers to its pretrained weights and does not store them."""
        variables, pins = strip_pretrained(self.pipeline, self.variables) if packed else (self.variables, None)
        gaussians = {
            name: {field: array for field, array in gaussian._asdict().items() if array is not None}
            for name, gaussian in self.gaussians.items()
        }
        arrays = {"variables": variables, "percentiles": self.percentiles, "gaussians": gaussians}
        write_model_directory(Path(folder), self.card, arrays | {"screen": self.ood_detector._asdict()}, pins)

    def _classify_batches(
        self, batches: Iterable[Sequence[Lesion]], batch_size: int, classifiers: Sequence[ClassifierConfig] = ()
    ) -> Iterator[tuple[Sequence[Lesion], dict[str, Outputs]]]:
        """`Pipeline.classify` with one call per network, so that they run concurrently and share compilations."""
        classifiers, networks = classifiers or self.card.config.classifiers, self.compiled_classifiers
        names = [settings.name for settings in classifiers]

        def run_classifier(task: tuple[Sequence[Lesion], ClassifierConfig]) -> tuple[Sequence[Lesion], Outputs]:
            batch, settings = task
            views = np.stack([lesion.views[settings.view] for lesion in batch])
            return batch, apply_padded(networks[settings.name], views, batch_size)

        tasks = ((batch, settings) for batch in batches for settings in classifiers)
        for results in batched(map_in_threads(run_classifier, tasks, get_concurrent_call_count()), len(classifiers)):
            yield results[0][0], {name: outputs for name, (_, outputs) in zip(names, results, strict=True)}

    @cached_property
    def compiled_classifiers(self) -> dict[str, CompiledInference]:
        def compile_classifier(settings: ClassifierConfig) -> CompiledInference:
            network = self.pipeline.create_classifier(settings, merged=self.folded)
            variables = (self.merged_variables if self.folded else self.variables["classifiers"])[settings.name]
            return compile_inference(
                NetworkApply(network), variables, folded=self.folded, persistent=self.pipeline.is_built_in
            )

        return {settings.name: compile_classifier(settings) for settings in self.card.config.classifiers}

    @cached_property
    def merged_variables(self) -> dict[str, Variables]:
        """Each classifier's variables with LoRA merged into its kernels, which is faster after a few dozen passes."""
        variables = dict(self.variables["classifiers"])
        for settings in self.card.config.classifiers:
            if settings.rank:
                variables[settings.name] = jax.device_put(merge_lora(jax.device_get(variables[settings.name])))
        return variables

    @cached_property
    def _compiled_fusion(self) -> Callable[[Any], Scores]:
        variables = {name: self.variables[name] for name in FUSION_KEYS}
        return compile_inference(_FusionApply(self.pipeline), variables, persistent=self.pipeline.is_built_in)


@dataclass(frozen=True)
class _FusionApply:
    pipeline: Pipeline

    def __call__(self, variables: Variables, inputs: tuple[Mapping[str, Outputs], Any]) -> Scores:
        return self.pipeline.fuse_outputs(variables, *inputs)


def stack_scores(predictions: Sequence[Prediction]) -> Scores:
    """Returns the scores of `predictions` as one batch."""
    return jax.tree.map(lambda *rows: np.stack(rows), *(prediction.scores for prediction in predictions))


def load(path: str | Path | None = None, extensions: Extensions = NO_EXTENSIONS) -> Model:
    """Loads a model directory, or the starter model. Custom views and backbones must be passed in `extensions`."""
    card, arrays = read_model(locate_model(path), extensions)
    gaussians = {name: PatchGaussian(**fields) for name, fields in arrays["gaussians"].items()}
    variables = jax.device_put(arrays["variables"])
    return Model(card, variables, arrays["percentiles"], gaussians, OodDetector(**arrays["screen"]), extensions)


def _validate_mask(mask: Any) -> Mask | None:
    """Returns `mask` thresholded at half of its maximum, or raises `InputError`."""
    if mask is not None:
        mask = np.asarray(mask) > np.max(mask) / 2
        if mask.ndim == 2 and is_mask_inverted(mask):
            raise InputError("The mask looks inverted. The lesion must be white on black.")
    return mask


def _validate_image(image: Any) -> ImageLike:
    """Returns `image` as an RGB Pillow image or uint8 array, or raises `InputError`."""
    if isinstance(image, Image.Image) and image.mode == "RGB":
        return image
    image = np.asarray(image)
    if image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise InputError(f"photo must have shape [height, width, 3], as from mdjax.read_image; got {image.shape}.")
    if image.dtype == np.uint8:
        return image
    if not (image.min() >= 0 and 1 < image.max() <= 255):
        raise InputError(f"photo must have values in 0..255, not 0..1; got {image.min()} to {image.max()}.")
    return image.round().astype(np.uint8)
