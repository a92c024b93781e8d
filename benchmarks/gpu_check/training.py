"""Checks of training. Each runs in a process of its own, so it imports JAX only when called."""

import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np

import mdjax
from benchmarks.train_step import HEAD, WIDTHS
from mdjax.benchmarking import harness
from mdjax.benchmarking.inputs import create_random_variables

MIN_DEMO_AUC = 0.9
STEP_COUNT = 60


def check_demo(output_directory: Path) -> dict[str, Any]:
    """Trains the demo, and passes if its test AUC reaches `MIN_DEMO_AUC`."""
    mdjax.demo(output_directory)
    auc = json.loads((output_directory / "metrics.json").read_text())["test"]["auc"]
    return {"passed": auc >= MIN_DEMO_AUC, "test_auc": auc}


def check_train_steps(name: str, is_reduced: bool) -> dict[str, Any]:
    """Takes bfloat16 steps of "unet" or "densenet" on one batch, and passes if the loss is finite and decreases."""
    import jax
    import optax

    from mdjax.system.devices import replicate, round_up_batch_size, shard_batch
    from mdjax.training import Batch, compile_train_step, create_trainer

    network, loss_fn, shape = create_network(name, is_reduced)
    trainer = create_trainer(network.apply, loss_fn, optax.adam(1e-3 if is_reduced else 1e-4))
    batch_size = round_up_batch_size(4 if is_reduced else 32)
    images, targets = create_examples(batch_size, shape, has_masks=name == "unet")
    batch = shard_batch(Batch(images, targets, np.ones(batch_size, np.float32)))
    key, state = jax.random.key(0), replicate(trainer.init(create_random_variables(network, shape)))
    step, compile_seconds = harness.call_timed(lambda: compile_train_step(trainer, key, state, batch))
    losses = []

    def run_step() -> None:
        nonlocal state
        state, metrics = step(key, state, batch)
        losses.append(float(metrics["loss"]))

    step_seconds = statistics.median(harness.measure_seconds(run_step) for _ in range(STEP_COUNT))
    final_loss = statistics.median(losses[-10:])
    return {
        "passed": bool(np.isfinite(losses).all() and final_loss < losses[0]),
        "batch_shape": images.shape,
        "first_loss": losses[0],
        "final_loss": final_loss,
        "compile_seconds": round(compile_seconds, 1),
        "images_per_second": round(batch_size / step_seconds, 1),
        "peak_bytes": harness.get_jax_peak_bytes(),
    }


def create_network(name: str, is_reduced: bool) -> tuple[Any, Any, tuple[int, int, int]]:
    """Returns the paper's network in bfloat16, its loss, and the shape of one input."""
    import optax
    from jax.numpy import bfloat16

    from mdjax.networks import create_classifier
    from mdjax.networks.unet import UNet
    from mdjax.training import compute_segmentation_loss

    if name == "unet":
        widths, shape = ((4, 4), (16, 16, 3)) if is_reduced else (WIDTHS, (192, 256, 3))
        return UNet(widths, dtype=bfloat16), compute_segmentation_loss, shape
    backbone, hidden, size = ("densenet_tiny", (32,), 32) if is_reduced else ("densenet201", HEAD, 256)
    classifier = create_classifier(backbone, num_classes=2, hidden=hidden, dropout=0.5, dtype=bfloat16)
    return classifier, optax.softmax_cross_entropy_with_integer_labels, (size, size, 3)


def create_examples(count: int, shape: tuple[int, int, int], *, has_masks: bool) -> tuple[np.ndarray, np.ndarray]:
    """Returns noise that is brighter where the target is 1, which a working network learns within a few steps."""
    rng = np.random.default_rng(0)
    targets = rng.random((count, *shape[:2])) < 0.5 if has_masks else np.arange(count) % 2
    brightness = 128 * (targets[..., None] if has_masks else targets[:, None, None, None])
    return (rng.integers(128, size=(count, *shape)) + brightness).astype(np.uint8), targets
