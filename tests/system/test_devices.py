"""The code paths for accelerators and for several devices, checked on one CPU."""

import re
from dataclasses import replace
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy

import mdjax
from mdjax.config_files import get_packaged_config_path, read_config
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.model.attribution import ImageExplainer
from mdjax.model.evidence_maps import SweepSettings, compute_evidence_map
from mdjax.model.inference import NetworkApply, compile_inference
from mdjax.model.pipeline import Pipeline
from mdjax.networks.head import Classifier, Head
from mdjax.networks.variables import get_variable_shapes
from mdjax.training import committees
from mdjax.training.config_trainer import create_config_trainer
from mdjax.training.losses import compute_segmentation_loss
from mdjax.training.trainer import Batch, create_trainer
from mdjax.views import superpixel_average
from tests.support.backbones import TINY_BACKBONES, create_random_variables
from tests.support.processes import Child

IMAGE = create_synthetic_lesion(3, ("dots",)).image


def lower_for_accelerators(function, *arguments):
    """Returns the StableHLO text of `function` for TPU and CUDA."""
    return jax.export.export(jax.jit(function), platforms=("tpu", "cuda"))(*arguments).mlir_module()


def list_products(text, operations="convolution|dot_general"):
    """Returns the dtype of the first operand, and whether the precision is the highest, of each product in `text`."""
    lines = re.findall(rf"stablehlo\.(?:{operations})\b.*", text)
    return [(re.search(r" : \(tensor<(?:\d+x)*(\w+)>", line)[1], "HIGHEST" in line) for line in lines]


def assert_float32_at_highest_precision(function, *arguments):
    assert set(list_products(lower_for_accelerators(function, *arguments))) == {("f32", True)}


def assert_steps_lower_in_bfloat16(network, loss_fn, batch, **options):
    """2-D convolutions take bfloat16, while the state stays in 32 bits. The U-Net's 1-D attention is float32."""
    trainer = create_config_trainer(network, loss_fn, **options)
    state = jax.eval_shape(trainer.init, get_variable_shapes(network, batch.inputs.shape[1:]))
    for step in (partial(trainer.train_step, jax.random.key(0)), trainer.eval_step):
        convolutions = list_products(lower_for_accelerators(step, state, batch), r"convolution.*= \[[bf, ]*0, 1")
        assert {dtype for dtype, _ in convolutions} == {"bf16"}
        output_dtypes = {leaf.dtype.name for leaf in jax.tree.leaves(jax.eval_shape(step, state, batch))}
        assert output_dtypes <= {"float32", "int32", "bool"}


@pytest.fixture
def accelerator_backend(monkeypatch):
    """Some layers have a separate implementation for the CPU."""
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")


@pytest.mark.slow
@pytest.mark.usefixtures("accelerator_backend")
def test_training_steps_lower_in_bfloat16_for_tpu_and_cuda():
    pipeline = Pipeline(read_config(get_packaged_config_path("demo")), dtype=jnp.bfloat16)
    batch, augmentation = (
        Batch(np.zeros((2, 48, 64, 3), np.uint8), np.arange(2)),
        pipeline.segmenter_config.augmentation,
    )
    masked_batch = batch._replace(targets=batch.inputs[..., 0] > 0)
    assert_steps_lower_in_bfloat16(
        pipeline.create_segmenter(), compute_segmentation_loss, masked_batch, augmentation=augmentation
    )
    classifier = pipeline.create_classifier(pipeline.config.classifiers[0].model_copy(update={"rematerialize": True}))
    assert_steps_lower_in_bfloat16(classifier, cross_entropy, batch, augmentation=augmentation, micro_batches=2)
    for backbone, _ in TINY_BACKBONES.values():
        network = replace(classifier, backbone=backbone.clone(dtype=jnp.bfloat16))
        assert_steps_lower_in_bfloat16(network, cross_entropy, batch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["convnext", "xception"])
def test_accelerator_path_matches_cpu_path_in_loss_and_gradients(name, monkeypatch):
    network = Classifier(TINY_BACKBONES[name][0], Head((), 2))
    batch = Batch(np.random.default_rng(0).integers(0, 256, (4, 48, 64, 3), np.uint8), np.arange(4) % 2)
    variables, texts, results = create_random_variables(network, batch.inputs.shape[1:]), [], []
    for backend in ("cpu", "gpu"):
        monkeypatch.setattr(jax, "default_backend", lambda backend=backend: backend)
        # `optax.trace` keeps the gradients in its state.
        trainer = create_trainer(network.apply, cross_entropy, optax.trace(0.0))
        arguments = jax.random.key(0), trainer.init(variables), batch
        with jax.default_matmul_precision("highest"):
            lowered = jax.jit(trainer.train_step).lower(*arguments)
            state, metrics = lowered.compile()(*arguments)
        texts.append(lowered.as_text())
        results.append((metrics["loss"], np.concatenate(jax.tree.leaves(state.opt_state), axis=None)))
    (cpu_loss, cpu_gradient), (loss, gradient) = results
    assert texts[0] != texts[1]
    chex.assert_trees_all_close(loss, cpu_loss, rtol=1e-4)
    assert np.linalg.norm(gradient - cpu_gradient) < 1e-3 * np.linalg.norm(cpu_gradient)


@pytest.mark.slow
def test_committee_epoch_lowers_in_float32_for_tpu_and_cuda(monkeypatch):
    pipeline, run_epochs, dtypes = (
        Pipeline(read_config(get_packaged_config_path("demo"))),
        committees._run_epochs,
        set(),
    )

    def lower_and_run(network, melanoma, target_table, *arguments):
        text = lower_for_accelerators(partial(run_epochs, network, melanoma, target_table), *arguments)
        dtypes.update(dtype for dtype, _ in list_products(text))
        return run_epochs(network, melanoma, target_table, *arguments)

    monkeypatch.setattr(committees, "_run_epochs", lower_and_run)
    member = committees.Member(jax.random.key(0), np.arange(4), np.arange(4))
    settings = pipeline.config.committee.model_copy(update={"epochs": 1})
    inputs, labels = np.zeros((4, 3), np.float32), np.arange(4) % 2
    committees.fit_committees(pipeline.create_committee(), inputs, labels, [member], settings, melanoma=1)
    assert dtypes == {"f32"}


@pytest.mark.usefixtures("accelerator_backend")
def test_prediction_and_evidence_lower_in_float32_for_tpu_and_cuda(demo_model):
    assert_float32_at_highest_precision(demo_model.apply, demo_model.variables, IMAGE)
    network, views = demo_model.pipeline.create_classifier(demo_model.card.config.classifiers[0]), IMAGE[None, :64, :64]
    apply_folded = compile_inference(NetworkApply(network), demo_model.variables["classifiers"]["whole"], folded=True)
    assert_float32_at_highest_precision(apply_folded, views)
    assert "bf16" not in lower_for_accelerators(partial(superpixel_average, count=100), IMAGE[:64, :64])
    image, _, gaussian = target = ImageExplainer(demo_model, IMAGE, demo_model.prepare(IMAGE)).create_target("whole")
    sweep = partial(mdjax.weight_of_evidence, target=1, num_train=100, window=8, stride=8, samples=2)
    text = lower_for_accelerators(
        lambda image: sweep(jax.random.key(0), target.predict, image, gaussian).mean, image.astype(np.float32)
    )
    assert {dtype for dtype, _ in list_products(text)} == {"f32"}


def predict_and_explain(directory, device_count=None):
    if device_count:
        jax.config.update("jax_num_cpu_devices", device_count)
    model = mdjax.load(directory)
    lesions = [model.prepare(create_synthetic_lesion(seed).image) for seed in range(6)]
    log_odds = [prediction.scores.opinions["whole"] for prediction in model.predict_lesions(lesions)]
    explainer = ImageExplainer(model, IMAGE, model.prepare(IMAGE))
    evidence = [
        compute_evidence_map(explainer, "whole", SweepSettings(12, 12, 2, exact)).bits for exact in (True, False)
    ]
    return jax.device_count(), np.array(log_odds), evidence


def test_four_devices_match_one_device_in_prediction_and_evidence(demo_directory):
    child = Child(predict_and_explain, demo_directory, device_count=4)
    _, log_odds, evidence = predict_and_explain(demo_directory)
    device_count, sharded_log_odds, sharded_evidence = child.result()
    assert device_count == 4 and np.abs(evidence).max() > 1e-3
    np.testing.assert_allclose(sharded_log_odds, log_odds, atol=1e-4)
    np.testing.assert_allclose(sharded_evidence, evidence, atol=1e-4)
