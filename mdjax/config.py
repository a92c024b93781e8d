"""Frozen, typed, hashable settings, read from TOML. Defaults are the committee paper's. An unknown key is an error."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from mdjax.errors import InputError
from mdjax.system.repositories import get_repository_weights, is_repository

UnitFraction = Annotated[float, Field(ge=0, lt=1)]
Probability = Annotated[float, Field(gt=0, lt=1)]
Window = Annotated[int, Field(ge=1, le=64)]
SegmenterSize = Annotated[int, Field(ge=1, le=4096)]
Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]
ClassName = Annotated[str, Field(pattern=r"^\S(.*\S)?$")]
Monitor = Literal["loss", "accuracy", "none"]
"""The validation metric that selects the best epoch. "none" selects the last, where a cosine schedule ends."""
FusionInputs = Literal["features", "softmax", "logits"]

BINARY_CLASSES = ("other", "MEL")
SEVEN_CLASSES = ("MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC")
OTHER_CANCERS = ("BCC", "SCC", "AKIEC")
"""A model that has any of these classes refers them, under a threshold of their own."""
TRAITS = ("sex", "age", "site", "source", "skin_type")
"""The optional metadata columns of an image, which define subgroups."""


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, serialize_by_alias=True)


def optional_field(default: Any, **constraints: Any) -> Any:
    """Returns a field that dumps omit at its default, so that adding it changes no stored run's config or keys."""
    return Field(default, exclude_if=lambda value: value == default, **constraints)


class Augmentation(Settings):
    """The range of each random augmentation, which is sampled uniformly."""

    flips: bool = False
    rotation: NonNegativeFloat = 0.0
    """In degrees."""
    zoom: tuple[PositiveFloat, PositiveFloat] = (1.0, 1.0)
    """The visible fraction of the image's side. Values below 1 crop."""
    shift: UnitFraction = 0.0
    brightness: UnitFraction = 0.0
    contrast: UnitFraction = 0.0
    color: UnitFraction = 0.0
    saturation: UnitFraction = 0.0
    gamma: UnitFraction = 0.0
    sharpness: float = Field(default=0.0, ge=0, le=1)
    """The maximum fraction of high-frequency detail that is removed or added."""
    noise: NonNegativeFloat = 0.0
    """The maximum standard deviation, in gray levels. Half of the images get no noise."""
    jpeg_quality: int = Field(default=100, ge=1, le=100)
    """The minimum quality. Half of the images are not compressed."""
    vignette: float = optional_field(0.0, ge=0, le=1)
    """The probability of adding a dermoscope's circular field of view, with black corners."""


class FitConfig(Settings):
    """The AdamW and early-stopping settings of one network."""

    learning_rate: PositiveFloat = 1e-5
    schedule: Literal["constant", "cosine"] = "constant"
    weight_decay: NonNegativeFloat = 0.0
    batch_size: PositiveInt = 32
    epochs: PositiveInt = 200
    patience: PositiveInt = 10
    monitor: Monitor = "loss"


class NetworkFitConfig(FitConfig):
    """`FitConfig` with a weight EMA, gradient accumulation and rematerialization."""

    averaging: UnitFraction = 0.0
    """The per-update decay of an EMA of the weights. If it is positive, the EMA is validated and saved."""
    micro_batches: PositiveInt = 1
    """Accumulate gradients over this many micro-batches. Batch norm statistics are per micro-batch."""
    bfloat16: bool = optional_field(False)
    """Train in bfloat16 on a CPU too, which is faster where it has such instructions. Accelerators always do."""
    rematerialize: bool = False
    """Store only the activations between stages, and recompute the others in the backward pass."""

    @model_validator(mode="after")
    def _check_micro_batches(self) -> Self:
        if self.batch_size % self.micro_batches:
            raise ValueError(f"micro_batches must divide batch_size; got {self.micro_batches} and {self.batch_size}")
        return self


class Architecture(Settings):
    """All that a model needs of a repository's config, so that it opens without the repository."""

    backbone: str
    """The repository, as the config names it."""
    name: str
    """timm's."""
    mean: tuple[float, float, float]
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    layer_norm_epsilon: PositiveFloat | None = optional_field(None)
    """In place of timm's, for a model of `transformers`."""


def _default_weights_to_repository(table: Any) -> Any:
    """Returns `table` with the weights of its backbone's repository, if it has a repository and no other weights."""
    backbone = table.get("backbone") if isinstance(table, dict) else None
    if isinstance(backbone, str) and is_repository(backbone) and "weights" not in table:
        return {**table, "weights": get_repository_weights(backbone)}
    return table


class GuideConfig(Settings):
    """A frozen backbone's first stages, whose feature maps feed the U-Net. Their input is twice the U-Net's size."""

    backbone: str
    weights: str
    stages: PositiveInt

    _default_weights = model_validator(mode="before")(_default_weights_to_repository)


class SegmenterConfig(NetworkFitConfig):
    widths: tuple[PositiveInt, ...] = Field(default=(32, 64, 128, 256, 512, 1024), min_length=2, max_length=6)
    attention: bool = True
    size: tuple[SegmenterSize, SegmenterSize] = (192, 256)
    cross_entropy: NonNegativeFloat = 0.0
    """The weight of per-pixel cross-entropy beside the Jaccard loss. It speeds up a short run."""
    average_flips: bool = False
    """Average the prediction over the image's four flips."""
    guide: GuideConfig | None = None
    bare_skin: UnitFraction = 0.1
    """Also train on a lesion-free corner of this fraction of the images. At 0, it predicts a lesion in any image."""
    learning_rate: PositiveFloat = 3e-3
    monitor: Literal["loss"] = "loss"
    augmentation: Augmentation | None = Augmentation(
        flips=True, rotation=180, zoom=(0.7, 1.4), shift=0.1, brightness=0.25, contrast=0.3, color=0.12
    )

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        stride = 2 ** (len(self.widths) - 1)
        if any(side % stride for side in self.size):
            raise ValueError(f"both sides of size must be multiples of {stride}; got {list(self.size)}")
        return self

    @property
    def input_size(self) -> tuple[int, int]:
        return (2 * self.size[0], 2 * self.size[1]) if self.guide else self.size


class ClassifierConfig(NetworkFitConfig):
    name: Name
    view: Name
    target: Literal["label", "veil"] = "label"
    size: int = Field(default=256, ge=32, le=1024)
    backbone: str = "densenet201"
    """A built-in or custom name, or a repository: "OWNER/NAME" on the hub, or a directory with the same files."""
    weights: str = "timm/densenet201.tv_in1k"
    """A repository on the Hugging Face hub, a safetensors file, or "random". It defaults to `backbone`, if that is a
    repository."""
    frozen_stages: NonNegativeInt | Literal["all"] = 0
    rank: NonNegativeInt = 0
    """The LoRA rank of the dense layers after the frozen stages. 0 fine-tunes all their weights."""
    pooled_stages: NonNegativeInt = 0
    """The head pools the outputs of this many first stages, instead of the last feature map. Later stages never run."""
    clip: PositiveFloat | None = None
    """The maximum norm of an update's gradient."""
    hidden: tuple[PositiveInt, ...] = (4096, 4096)
    dropout: UnitFraction = 0.5
    normalize: bool = False
    """Put batch norm before the head, which helps on frozen features."""
    penalty: PositiveFloat | None = None
    """Solve for the best linear head under this L2 penalty, in place of Adam. It is scikit-learn's 1 / C."""
    balance: Literal["weights", "repeats", "halfway", "none"] = "weights"
    monitor: Monitor = "accuracy"
    augmentation: Augmentation | None = None
    copies: NonNegativeInt = 0
    """Augment each view only this many times, ahead of training, so that the frozen stages' output can be stored."""
    also_train_on: tuple[Name, ...] = ()
    """Other classifiers' views. The same lesions at other scales reduce overfitting."""
    average_flips: bool = False
    """Average the prediction over the view's four flips."""
    superpixels: NonNegativeInt = 0
    """Also train on a copy of each view that is averaged within this many superpixels."""

    _default_weights = model_validator(mode="before")(_default_weights_to_repository)

    @model_validator(mode="before")
    @classmethod
    def _default_name_to_view(cls, table: Any) -> Any:
        return {"name": table["view"], **table} if isinstance(table, dict) and "view" in table else table

    @model_validator(mode="after")
    def _check_dependent_keys(self) -> Self:
        if self.backbone != "densenet201" and "weights" not in self.model_fields_set:
            raise ValueError(f'backbone "{self.backbone}" needs weights: a hub repository, a file or "random"')
        if self.rank and self.frozen_stages == "all":
            raise ValueError('rank needs stages to tune, but frozen_stages is "all"')
        if self.pooled_stages and self.frozen_stages != "all":
            raise ValueError('pooled_stages needs frozen_stages = "all"')
        if self.penalty and (self.frozen_stages, self.hidden, self.normalize) != ("all", (), True):
            raise ValueError('penalty needs frozen_stages = "all", hidden = [] and normalize = true')
        if self.penalty and self.augmentation and not self.copies:
            raise ValueError("penalty needs stored features, so an augmentation needs copies")
        if self.copies and not self.augmentation:
            raise ValueError("copies needs an augmentation")
        return self

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, 3

    @property
    def training_views(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([self.view, *self.also_train_on]))


class FusionConfig(Settings):
    inputs: FusionInputs = "features"
    """With logits, a committee has no hidden layers: it is a weighted vote."""
    fit_on: Literal["best", "train", "validation"] = "best"
    folds: int = Field(default=5, ge=3)
    patient: bool = False
    """Also use age, sex and site as inputs, where they are known."""


class CommitteeConfig(FusionConfig, FitConfig):
    hidden: tuple[PositiveInt, ...] = (128, 64, 32)
    dropout: UnitFraction = 0.1
    bias: PositiveFloat = 1.0


class TreesConfig(FusionConfig):
    """LightGBM, in place of the committee."""

    rounds: PositiveInt = 300
    patience: PositiveInt = 20
    learning_rate: PositiveFloat = 0.05
    leaves: int = Field(default=15, ge=2)
    min_leaf_examples: PositiveInt = 20
    feature_fraction: float = Field(default=0.3, gt=0, le=1)


class SplitConfig(Settings):
    validation: Probability = 0.1
    test: UnitFraction = 0.2
    by: Literal["lesion", "image"] = "lesion"


class ThresholdConfig(Settings):
    sensitivity: Probability = 0.9
    confidence: Probability = 0.95


class ReportConfig(Settings):
    """The evidence maps in a run's report, made on validation lesions."""

    per_class: NonNegativeInt = 0
    window: Window = 15
    sweep: tuple[Window, ...] = ()
    """Window sizes to compare on one melanoma."""
    stride: PositiveInt = 1
    """It is capped at the window size."""
    samples: int = Field(default=10, ge=1, le=1000)


class Config(Settings):
    seed: int = Field(default=0, ge=0, lt=2**32)
    task: Literal["melanoma", "diagnosis"] = "melanoma"
    custom_classes: tuple[ClassName, ...] = optional_field((), alias="classes")
    """In place of those of `task`."""
    positive_classes: tuple[ClassName, ...] = optional_field(("MEL",), min_length=1)
    """The classes whose summed probability is thresholded, and reported as the probability of melanoma."""
    label_map: tuple[tuple[ClassName, tuple[ClassName, ...]], ...] = optional_field(())
    """From a label in the data to the classes that it allows."""
    notice: str = ""
    """A warning that commands log and that every HTML page shows."""
    columns: tuple[tuple[str, str], ...] = ()
    color_constancy: bool = False
    splits: SplitConfig = SplitConfig()
    segmenter: SegmenterConfig | None = None
    classifiers: tuple[ClassifierConfig, ...]
    committee: CommitteeConfig | None = None
    trees: TreesConfig | None = None
    threshold: ThresholdConfig = ThresholdConfig()
    report: ReportConfig = ReportConfig()
    architectures: tuple[Architecture, ...] = optional_field(())
    """`Pipeline` records one for each backbone that is a repository."""

    @model_validator(mode="before")
    @classmethod
    def _normalize_tables(cls, tables: dict[str, Any]) -> dict[str, Any]:
        tables = dict(tables)
        if "every_classifier" in tables:
            defaults = tables.pop("every_classifier")
            try:
                tables["classifiers"] = [defaults | overrides for overrides in tables.get("classifiers", ())]
            except TypeError:
                raise ValueError("write one [every_classifier] table, and [[classifiers]] for each") from None
        if isinstance(tables.get("columns"), dict):
            tables["columns"] = sorted(tables["columns"].items())
        if isinstance(label_map := tables.get("label_map"), dict):
            tables["label_map"] = [
                (label, [classes] if isinstance(classes, str) else classes)
                for label, classes in sorted(label_map.items())
            ]
        return tables

    @model_validator(mode="after")
    def _check_label_set(self) -> Self:
        classes, positives = set(self.classes), set(self.positive_classes)
        if len({name.casefold() for name in classes}) < len(self.classes):
            raise ValueError(f"classes must be distinct in any letter case; got {list(self.classes)}")
        if not positives < classes:
            raise ValueError(
                f"positive_classes must be some, not all, of {list(self.classes)}; got {sorted(positives)}"
            )
        for label, allowed in self.label_map:
            if not allowed or not (set(allowed) <= positives or set(allowed) <= classes - positives):
                raise ValueError(
                    f'label_map must map "{label}" to positive or to negative classes of {list(self.classes)}, '
                    f"not to both; got {list(allowed)}"
                )
        return self

    @model_validator(mode="after")
    def _check_components(self) -> Self:
        if (self.committee is None) == (self.trees is None):
            raise ValueError("exactly one fusion table is required: either [committee] or [trees]")
        if len(set(names := [classifier.name for classifier in self.classifiers])) < len(names):
            raise ValueError(f"classifiers need distinct names, and name defaults to view; got {names}")
        # Without veil labels, a veil classifier is dropped and its view is not computed.
        label_views = {classifier.view for classifier in self.classifiers if classifier.target == "label"}
        if missing := {view for classifier in self.classifiers for view in classifier.also_train_on} - label_views:
            raise ValueError(f'also_train_on names "{min(missing)}", the view of no classifier with target = "label"')
        if self.is_vote and any(classifier.target == "veil" for classifier in self.classifiers):
            raise ValueError('a veil classifier has no vote on the diagnosis, so inputs cannot be "logits"')
        if all(classifier.target == "veil" for classifier in self.classifiers):
            raise ValueError('at least one classifier needs target = "label"')
        windows = (*self.report.sweep, *[self.report.window] * bool(self.report.per_class))
        if max(windows, default=0) > (max_window := min(self.view_sizes.values()) - 4):
            raise ValueError(
                f"report.window and report.sweep must be at most {max_window}, 4 px below the smallest view's size; "
                f"got {max(windows)}"
            )
        if (held_out_fraction := self.splits.validation + self.splits.test) >= 1:
            raise ValueError(f"splits.validation + splits.test must be less than 1; got {held_out_fraction:g}")
        return self

    @property
    def classes(self) -> tuple[str, ...]:
        return self.custom_classes or (SEVEN_CLASSES if self.task == "diagnosis" else BINARY_CLASSES)

    @property
    def has_label_set(self) -> bool:
        """Whether the classes differ from the binary default, melanoma and other."""
        return self.classes != BINARY_CLASSES

    @property
    def is_multiclass(self) -> bool:
        return len(self.classes) > 2

    @property
    def positive_indices(self) -> tuple[int, ...]:
        return tuple(index for index, name in enumerate(self.classes) if name in self.positive_classes)

    @property
    def other_cancer_indices(self) -> tuple[int, ...]:
        return tuple(
            index
            for index, name in enumerate(self.classes)
            if name.upper() in OTHER_CANCERS and name not in self.positive_classes
        )

    @property
    def view_sizes(self) -> dict[str, int]:
        """The maximum `size` of each view's classifiers. Those with a smaller size resize the view."""
        return {
            view: max(classifier.size for classifier in self.classifiers if classifier.view == view)
            for view in (classifier.view for classifier in self.classifiers)
        }

    @property
    def backbone_settings(self) -> tuple[ClassifierConfig | GuideConfig, ...]:
        """The tables that have a `backbone` and `weights`."""
        guide = self.segmenter and self.segmenter.guide
        return (*self.classifiers, guide) if guide else self.classifiers

    def select_classifiers(self, name: str | None) -> list[ClassifierConfig]:
        """Returns the classifier called `name`, or all of them for None. An unknown `name` raises `InputError`."""
        if selected := [classifier for classifier in self.classifiers if name in (None, classifier.name)]:
            return selected
        names = ", ".join(classifier.name for classifier in self.classifiers)
        raise InputError(f'classifier must be one of {names}; got "{name}".')

    def get_architecture(self, backbone: str) -> Architecture | None:
        return next((architecture for architecture in self.architectures if architecture.backbone == backbone), None)

    @property
    def is_vote(self) -> bool:
        return self.committee is not None and self.committee.inputs == "logits"

    @property
    def needs_mask(self) -> bool:
        return self.view_sizes.keys() != {"whole"}

    @property
    def fusion(self) -> CommitteeConfig | TreesConfig:
        fusion = self.committee or self.trees
        assert fusion
        return fusion
