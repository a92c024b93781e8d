"""The schema of `model.json`, and the text of a model's sensitivity guarantee."""

import math
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from mdjax.config import Config, Settings, optional_field

UnitInterval = Annotated[float, Field(ge=0, le=1)]
Threshold = Annotated[float, Field(ge=0, lt=1)]

DEFAULT_OTHER_CANCER_THRESHOLD = 0.5


class SourceCalibration(Settings):
    """The calibration melanomas of one source, such as a clinic."""

    name: str
    calibration_lesions: PositiveInt
    is_guaranteed: bool
    """Whether it had enough lesions for a separate guarantee."""
    left_out_sensitivity: UnitInterval
    """At the threshold that the other sources would have set."""


class OtherCancerThreshold(Settings):
    """On the summed probability of BCC, SCC and AKIEC."""

    threshold: Threshold
    calibration_lesions: NonNegativeInt
    """0 if the threshold has no guarantee."""
    promised_sensitivity: UnitInterval
    confidence: UnitInterval


class ModelMetadata(Settings):
    """Everything that is saved with a model, other than arrays."""

    config: Config
    classes: tuple[str, ...]
    threshold: Threshold
    calibration_lesions: PositiveInt
    promised_sensitivity: UnitInterval
    sources: tuple[SourceCalibration, ...] = optional_field(())
    """Empty if the calibration melanomas had one source."""
    other_cancers: OtherCancerThreshold | None = optional_field(None)
    calibrated_on: str | None = None
    """The data that `calibrate` set the threshold on. None for the calibration split of the training data."""
    specificity: UnitInterval | None = None
    """The fraction of benign images that it clears: on that data, or else on validation."""
    prevalence: UnitInterval
    """The fraction of melanomas at which the probabilities are calibrated."""
    num_train: PositiveInt
    notes: tuple[str, ...]
    licence: str = ""
    extensions: tuple[tuple[str, str], ...] = optional_field(())
    """The name and the key of each custom view, backbone and loss that it was trained with."""
    training_fingerprints: tuple[str, ...] = Field(alias="seen", repr=False)
    """Fingerprints of the lesions that anything was fitted or calibrated on."""
    calibration_only_fingerprints: tuple[str, ...] = Field(default=(), alias="seen_in_calibration_only", repr=False)
    """The subset that only set a threshold. It did not affect the ranking, so it may set one again."""

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if self.classes != self.config.classes:
            raise ValueError(f"classes must be the config's, {list(self.config.classes)}; got {list(self.classes)}")
        return self

    @property
    def has_weaker_guarantee(self) -> bool:
        return self.promised_sensitivity < self.config.threshold.sensitivity

    @property
    def promise(self) -> str:
        """The sensitivity guarantee as text, with its calibration data and the specificity."""
        settings, source = self.config.threshold, self.calibrated_on or "the calibration part of its training data"
        refers = "it refers, as melanoma or as another cancer," if self.other_cancers else "that refers"
        sentences = [
            f"The model refers a lesion at a probability of {self.threshold:.5g} or more.",
            f"With {_format_percent(settings.confidence)} confidence, {refers} at least "
            f"{_format_percent(self.promised_sensitivity)} of melanomas like the {self.calibration_lesions:,} that set "
            f"the threshold, from {source}.",
        ]
        if self.config.positive_classes != ("MEL",):
            sentences.insert(0, f'"Melanoma" here stands for {" or ".join(self.config.positive_classes)}.')
        if self.has_weaker_guarantee:
            sentences.append(f"They were too few to promise {_format_percent(settings.sensitivity)}.")
        sentences += [*self._describe_sources(), *self._describe_other_cancers()]
        if self.specificity is not None:
            data_name = "that data" if self.calibrated_on else "validation"
            sentences.append(f"The cost is a specificity of {_format_percent(self.specificity)} on {data_name}.")
        sentences.append("Nothing is promised for other cameras or patients.")
        return " ".join(
            [*sentences, f"Probabilities assume that {100 * self.prevalence:.3g}% of lesions are melanomas."]
        )

    def _describe_sources(self) -> list[str]:
        sentences = []
        if names := [source.name for source in self.sources if source.is_guaranteed]:
            sentences.append(f"That holds for {'each of ' * (len(names) > 1)}{', '.join(names)} by itself.")
        if self.sources:
            worst = min(self.sources, key=lambda source: source.left_out_sensitivity)
            sentences.append(
                "When each source in turn is left out of calibration, the lowest sensitivity is "
                f"{_format_percent(worst.left_out_sensitivity)}, on {worst.name}."
            )
        return sentences

    def _describe_other_cancers(self) -> list[str]:
        if not (cancers := self.other_cancers):
            return []
        guarantee = (
            f"with {_format_percent(cancers.confidence)} confidence, at least "
            f"{_format_percent(cancers.promised_sensitivity)} of those like the {cancers.calibration_lesions:,} that "
            "set that threshold"
            if cancers.calibration_lesions
            else "no sensitivity is guaranteed for those"
        )
        return [f"It also refers other skin cancers, at a probability of {cancers.threshold:.5g} or more: {guarantee}."]


def _format_percent(fraction: float) -> str:
    """Rounds down, so that no guarantee is overstated."""
    return f"{math.floor(round(1000 * fraction, 6)) / 10:g}%"


def create_unguaranteed_threshold(threshold: float = DEFAULT_OTHER_CANCER_THRESHOLD) -> OtherCancerThreshold:
    return OtherCancerThreshold(threshold=threshold, calibration_lesions=0, promised_sensitivity=0, confidence=0)
