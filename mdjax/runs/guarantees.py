"""Sets a model's thresholds on calibration examples, for `train` and `calibrate`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mdjax.config import Config
from mdjax.data.label_sets import is_other_cancer
from mdjax.evaluation.thresholds import Guarantee, compute_guarantee, compute_min_lesion_count
from mdjax.model.decisions import DECISIONS, compute_decision_codes, detect_other_cancer
from mdjax.model.metadata import (
    OtherCancerThreshold,
    SourceCalibration,
    create_unguaranteed_threshold,
)
from mdjax.model.pipeline import Scores
from mdjax.model.trained_model import Model, Prediction, stack_scores


class _DecisionRule(NamedTuple):
    guarantee: Guarantee
    guaranteed_sources: list[str]
    other_cancers: OtherCancerThreshold | None


def fit_thresholds(
    examples: pd.DataFrame, scores: Scores, config: Config, previous_other_cancers: OtherCancerThreshold | None = None
) -> dict[str, Any]:
    """Returns the fields of `ModelMetadata` that state its thresholds. `scores` has a row for each of `examples`.

    `previous_other_cancers` is the threshold of the model that this one derives from.
    """
    scored = examples[["group", "source"]].assign(
        melanoma=examples["melanoma"].to_numpy(bool), probability=np.asarray(scores.min_probability)
    )
    scored["other_cancer_probability"] = np.asarray(scores.other_cancer_probability)
    if config.other_cancer_indices:
        scored = scored.assign(other_cancer=is_other_cancer(examples))
    fit = partial(_fit_decision_rule, config=config, fallback=previous_other_cancers or create_unguaranteed_threshold())
    rule = fit(scored)
    fields = rule.guarantee._asdict() | {"sources": _describe_sources(scored, rule.guaranteed_sources, fit)}
    return fields | {"other_cancers": rule.other_cancers} if rule.other_cancers else fields


def record_specificity(model: Model, examples: pd.DataFrame, predictions: Sequence[Prediction]) -> Model:
    """Returns `model` with `card.specificity` set to the fraction of benign `examples` that it clears."""
    scores = stack_scores(predictions)
    is_benign = ~examples["melanoma"].to_numpy(bool) & ~is_other_cancer(examples)
    is_cleared = compute_decision_codes(model.card, scores) == DECISIONS.index("melanoma_unlikely")
    specificity = float(is_cleared[is_benign].mean()) if is_benign.any() else None
    return replace(model, card=model.card.model_copy(update={"specificity": specificity}))


def _fit_decision_rule(scored: pd.DataFrame, config: Config, fallback: OtherCancerThreshold) -> _DecisionRule:
    """Sets the threshold for other cancers, and then the melanoma threshold, which depends on it."""
    other_cancers, melanomas = None, scored[scored["melanoma"]]
    if config.other_cancer_indices:
        cancers = scored.assign(probability=scored["other_cancer_probability"])[scored["other_cancer"]]
        other_cancers = _fit_other_cancer_threshold(cancers, config, fallback)
    is_other_referral = detect_other_cancer(melanomas["other_cancer_probability"].to_numpy(), other_cancers)
    probabilities = _raise_referred_scores(melanomas["probability"].to_numpy(), is_other_referral)
    return _DecisionRule(
        *_compute_per_source_guarantee(melanomas.assign(probability=probabilities), config), other_cancers
    )


def _raise_referred_scores(probabilities: np.ndarray, is_other_referral: np.ndarray) -> np.ndarray:
    """Returns the melanomas' `probabilities`, with those referred as another cancer raised to at least the median.

    Amelanotic melanomas resemble carcinomas and have the lowest probabilities, yet no melanoma threshold misses them.
    Other lesions set the threshold for other cancers, so the order statistic's guarantee holds for the decision. A
    score of 1 would be valid too, but if most melanomas were such referrals, it would disable the melanoma threshold.
    """
    median = np.median(np.nan_to_num(probabilities, nan=1))
    return np.where(is_other_referral, np.maximum(probabilities, median), probabilities)


def _compute_pooled_guarantee(positives: pd.DataFrame, config: Config) -> Guarantee:
    return compute_guarantee(
        positives["probability"], positives["group"], seed=config.seed, **config.threshold.model_dump()
    )


def _compute_per_source_guarantee(positives: pd.DataFrame, config: Config) -> tuple[Guarantee, list[str]]:
    """Returns the pooled guarantee, and the names of the sources with enough lesions for a separate guarantee.

    The threshold is the minimum of the pooled threshold and those of the named sources.
    """
    pooled_guarantee = _compute_pooled_guarantee(positives, config)
    min_lesion_count = compute_min_lesion_count(**config.threshold.model_dump())
    thresholds = {
        str(name): _compute_pooled_guarantee(rows, config).threshold
        for name, rows in positives.groupby("source")
        if rows["group"].nunique() >= min_lesion_count
    }
    threshold = min([pooled_guarantee.threshold, *thresholds.values()])
    return pooled_guarantee._replace(threshold=threshold), list(thresholds)


def _describe_sources(
    scored: pd.DataFrame, guaranteed_names: list[str], fit: Callable[[pd.DataFrame], _DecisionRule]
) -> tuple[SourceCalibration, ...]:
    """Returns each source's leave-one-source-out sensitivity, which estimates the sensitivity on a new source.

    Both thresholds are set without the source, as its own carcinomas would otherwise help to refer its melanomas.
    """
    if (melanomas := scored[scored["melanoma"]])["source"].nunique() < 2:
        return ()
    sources = []
    for name, rows in melanomas.groupby("source"):
        rule = fit(scored[scored["source"] != name])
        is_other_referral = detect_other_cancer(rows["other_cancer_probability"].to_numpy(), rule.other_cancers)
        is_missed = (rows["probability"] < rule.guarantee.threshold) & ~is_other_referral
        sources.append(
            SourceCalibration(
                name=str(name) or "unknown",
                calibration_lesions=rows["group"].nunique(),
                is_guaranteed=name in guaranteed_names,
                left_out_sensitivity=float(1 - is_missed.mean()),
            )
        )
    return tuple(sources)


def _fit_other_cancer_threshold(
    cancers: pd.DataFrame, config: Config, fallback: OtherCancerThreshold
) -> OtherCancerThreshold:
    """Returns the threshold for other cancers, at most `fallback` if `cancers` has too few lesions."""
    if cancers["probability"].isna().all():
        return fallback
    cancer_guarantee, _ = _compute_per_source_guarantee(cancers, config)
    fitted = OtherCancerThreshold(**cancer_guarantee._asdict(), confidence=config.threshold.confidence)
    if fitted.promised_sensitivity >= config.threshold.sensitivity:
        return fitted
    return fitted.model_copy(update={"threshold": min(fitted.threshold, fallback.threshold)})
