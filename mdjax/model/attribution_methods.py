"""The methods other than weight of evidence, as functions from an explainer to a signed map of one view."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mdjax.errors import InputError
from mdjax.explain.deeplift import compute_deeplift
from mdjax.explain.gradients import compute_grad_cam, compute_integrated_gradients
from mdjax.explain.lime import compute_lime
from mdjax.model.attribution import ImageExplainer
from mdjax.model.inference import NetworkApply, compile_inference
from mdjax.networks.committee import compute_log_odds

INTEGRATION_STEPS = 32
LIME_SAMPLES = 500


class AttributionMethod(NamedTuple):
    title: str
    unit: str
    attribute: Callable[[ImageExplainer, str, int, int], Array]
    """Takes the explainer, the view name, the index of the target class and a seed."""


def _compute_log2_odds(logits: Array, target: int) -> Array:
    return compute_log_odds(logits, target) / np.log(2)


def _require_gradients(explainer: ImageExplainer) -> None:
    if explainer.pipeline.config.trees and not explainer.classifier:
        names = " or ".join(classifier.name for classifier in explainer.classifiers)
        raise InputError(
            "Trees are piecewise constant, so the fused output has no gradient. "
            f"Use evidence or lime, or explain one network with --classifier {names}."
        )


def _with_mean_color_baseline(
    method: Callable[..., Array], **options: int
) -> Callable[[ImageExplainer, str, int, int], Array]:
    """Wraps `method` with the view's mean training color as its baseline, as black would resemble pigment."""

    def attribute(explainer: ImageExplainer, view: str, target: int, seed: int) -> Array:
        _require_gradients(explainer)
        image, logits, gaussian = explainer.create_target(view)
        return method(lambda image: _compute_log2_odds(logits(image), target), image, baseline=gaussian.mean, **options)

    return attribute


def _attribute_lime(explainer: ImageExplainer, view: str, target: int, seed: int) -> Array:
    attribution_target = explainer.create_target(view)
    return compute_lime(
        jax.random.key(seed), attribution_target.predict, attribution_target.image, target=target, samples=LIME_SAMPLES
    )


def _attribute_grad_cam(explainer: ImageExplainer, view: str, target: int, seed: int) -> Array:
    _require_gradients(explainer)
    if sum(classifier.view == view for classifier in explainer.classifiers) != 1:
        raise InputError("Grad-CAM maps the last feature map of one network. Name it with --classifier.")
    (config,) = (classifier for classifier in explainer.classifiers if classifier.view == view)
    name, network = config.name, explainer.pipeline.create_classifier(config)
    variables = explainer.model.variables["classifiers"][name]
    # The backbone runs outside the gradient, to compile once for all views. With `one_hot`, so do all classes.
    compute_features = compile_inference(
        NetworkApply(network, "feature_map"), variables, folded=False, device_put=jax.device_put
    )
    features, one_hot = (
        compute_features(explainer.lesion.views[view][None])[0],
        jnp.asarray(np.eye(len(explainer.classes))[target]),
    )

    def compute_score(features: Array) -> Array:
        outputs = network.apply(variables, features[None], method="classify_feature_map")
        logits = explainer.fuse_logits({name: jax.tree.map(lambda array: array[0], outputs)})
        return jnp.sum(one_hot * jnp.stack([_compute_log2_odds(logits, index) for index in range(len(logits))]))

    return compute_grad_cam(lambda _: features, compute_score, explainer.lesion.views[view])


METHODS = {
    "integrated_gradients": AttributionMethod(
        "Integrated Gradients",
        "bits per pixel",
        _with_mean_color_baseline(compute_integrated_gradients, steps=INTEGRATION_STEPS),
    ),
    "deeplift": AttributionMethod("DeepLIFT", "bits per pixel", _with_mean_color_baseline(compute_deeplift)),
    "lime": AttributionMethod("LIME", "probability", _attribute_lime),
    "grad_cam": AttributionMethod("Grad-CAM", "bits per cell", _attribute_grad_cam),
}
