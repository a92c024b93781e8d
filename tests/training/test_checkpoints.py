import errno
import threading
from contextlib import closing
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

from mdjax.errors import InputError
from mdjax.training import checkpoints
from mdjax.training.checkpoints import Checkpoint, CheckpointWriter, Progress, restore_checkpoint
from mdjax.training.config_trainer import create_optimizer
from mdjax.training.tensorboard import write_curves
from mdjax.training.trainer import TrainState

KERNEL = np.arange(12, dtype=np.float32).reshape(3, 4)
PROGRESS = Progress([], [0.5], 8)


def create_state(scale=1, **collections):
    return TrainState(np.int32(scale), {"params": {"kernel": KERNEL * scale}, **collections}, ())


def save_states(directory, *states):
    with closing(CheckpointWriter(directory)) as writer:
        for state in states:
            writer.save(Checkpoint(state, {"params": state.variables["params"]}, PROGRESS))


def raise_io_error(*arguments, **options):
    raise OSError(errno.EIO, "Input/output error")


@pytest.mark.parametrize("has_checksums", [True, False])
def test_checkpoint_is_skipped_for_corruption_but_not_for_io_error(has_checksums, tmp_path, monkeypatch):
    save_states(tmp_path, create_state(1), create_state(2))
    checksum_paths = list(tmp_path.rglob("checksums.json"))
    assert len(checksum_paths) == 2
    for path in [] if has_checksums else checksum_paths:
        path.unlink()
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Input/output error"):
        patch.setattr(ocp.Checkpointer, "restore", raise_io_error)
        restore_checkpoint(tmp_path, create_state(0))
    chex.assert_trees_all_equal(restore_checkpoint(tmp_path, create_state(0)).state, create_state(2))
    (metadata := tmp_path / "2" / "facts" / "metadata").write_bytes(metadata.read_bytes()[:20])
    chex.assert_trees_all_equal(restore_checkpoint(tmp_path, create_state(0)).state, create_state(1))


@pytest.mark.slow
def test_checkpoint_omits_frozen_collection_and_keeps_keys_and_bfloat16(tmp_path):
    optimizer = optax.chain(optax.add_noise(0.1, 0.5, key=7), optax.adam(0.1, mu_dtype=jnp.bfloat16))
    initial_opt_state = optimizer.init(KERNEL)
    state = create_state(2, frozen={"bias": np.ones(2)})._replace(
        opt_state=optimizer.update(KERNEL, initial_opt_state)[1]
    )
    save_states(tmp_path, state)
    template = create_state(0, frozen={"bias": np.zeros(5)})._replace(opt_state=initial_opt_state)
    restored = restore_checkpoint(tmp_path, template).state
    chex.assert_trees_all_equal(restored.variables, {**state.variables, "frozen": {"bias": np.zeros(5)}})
    chex.assert_trees_all_equal(*(optimizer.update(KERNEL, source.opt_state)[0] for source in (restored, state)))


def test_save_returns_before_the_write_ends_and_a_failure_is_raised_later(tmp_path, monkeypatch):
    has_returned = threading.Event()

    def fail_after_return(*arguments):
        assert has_returned.wait(60)
        raise_io_error()

    monkeypatch.setattr(checkpoints, "write_checksums", fail_after_return)
    writer = CheckpointWriter(tmp_path)
    writer.save(Checkpoint(create_state(), create_state().variables, PROGRESS))
    has_returned.set()
    with pytest.raises(OSError, match="Input/output error"):
        writer.close()


class ReleasedState(NamedTuple):
    step: Any
    variables: Any
    moments: Any
    average: Any


@pytest.mark.parametrize(("micro_batches", "clip"), [(1, None), (2, 100.0)])
def test_format_1_checkpoint_continues_the_same_updates(micro_batches, clip, tmp_path):
    released = optax.MultiSteps(optax.adamw(0.0), micro_batches) if micro_batches > 1 else optax.adamw(0.0)
    optimizer, variables = create_optimizer(micro_batches, clip, None), create_state().variables
    params = variables["params"]
    moments, expected = released.init(params), optimizer.init(params)
    for _ in range(3):
        moments, expected = released.update(params, moments, params)[1], optimizer.update(params, expected, params)[1]
    average, best = create_state(2).variables, create_state(3).variables
    arrays = checkpoints.copy_to_host((ReleasedState(np.int32(3), variables, moments, average), best))
    metadata = {"progress": PROGRESS._asdict(), "checksum": checkpoints._compute_checksums(arrays)}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(
            1, args=ocp.args.Composite(arrays=ocp.args.StandardSave(arrays), facts=ocp.args.JsonSave(metadata))
        )
    template = jax.tree.map(np.zeros_like, TrainState(np.int32(0), variables, optimizer.init(params), variables))
    state, best_variables, progress = restore_checkpoint(tmp_path, template)
    chex.assert_trees_all_equal(state.opt_state.inner_state, expected.inner_state)
    chex.assert_trees_all_equal((state.variables, state.ema_variables, best_variables), (variables, average, best))
    assert (state.step, progress) == (3, PROGRESS)


def test_tensorboard_reads_the_curves(tmp_path):
    tf = pytest.importorskip("tensorflow")
    write_curves(tmp_path, [{"train_loss": 0.5, "loss": 0.75}, {"train_loss": 0.25, "loss": 1.0}])
    (file,) = tmp_path.glob("events.out.tfevents.*")
    events = [tf.compat.v1.Event.FromString(record.numpy()) for record in tf.data.TFRecordDataset(str(file))]
    points = {(value.tag, event.step): value.simple_value for event in events for value in event.summary.value}
    assert points == {
        ("train/loss", 1): 0.5,
        ("validation/loss", 1): 0.75,
        ("train/loss", 2): 0.25,
        ("validation/loss", 2): 1,
    }
