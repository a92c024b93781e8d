"""What a CPU training step does about the heap that `configure_runtime` retains."""

import platform
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mdjax.training import Batch, compilation, create_trainer

cpu_only = pytest.mark.skipif(jax.default_backend() != "cpu", reason="An accelerator has its own allocator.")
RELEASE_SCRIPT = """
import numpy as np, psutil
from mdjax.system import heap

def measure_retained_bytes():
    np.ones(2**28, np.uint8)
    return psutil.Process().memory_info().rss - initial_bytes

initial_bytes = psutil.Process().memory_info().rss
heap.retain_freed_memory()
assert measure_retained_bytes() > 2**27
heap.release_freed_memory()
assert measure_retained_bytes() < 2**27
"""


def compile_step():
    def apply(variables, inputs, train, **_):
        outputs = jnp.sort(inputs * variables["params"]["gains"][None], axis=1)[:, :2]
        return (outputs, {}) if train else outputs

    trainer = create_trainer(apply, optax.softmax_cross_entropy_with_integer_labels, optax.sgd(0.1))
    batch = Batch(
        np.arange(2048, dtype=np.float32).reshape(8, -1) / 2048, np.zeros(8, np.int32), np.ones(8, np.float32)
    )
    state = trainer.init({"params": {"gains": jnp.ones(256)}})
    return compilation.compile_train_step(trainer, jax.random.key(0), state, batch)


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has these settings.")
def test_freed_memory_stays_resident_until_released():
    result = subprocess.run([sys.executable, "-c", RELEASE_SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@cpu_only
@pytest.mark.parametrize(("buffer_count", "expected_calls"), [(5, 1), (7, 0)])
def test_step_releases_heap_if_several_buffers_would_not_fit(buffer_count, expected_calls, monkeypatch):
    calls, buffer_bytes = [], compile_step().memory_analysis().temp_size_in_bytes
    monkeypatch.setattr(compilation, "get_device_memory", lambda: buffer_count * buffer_bytes)
    monkeypatch.setattr(compilation, "release_freed_memory", lambda: calls.append(None))
    compile_step()
    assert len(calls) == expected_calls


@cpu_only
@pytest.mark.parametrize(("buffer_bytes", "expected_calls"), [(2**20, ["step"]), (2**30, ["step", "block", "sleep"])])
def test_step_with_large_buffer_blocks_and_then_sleeps(buffer_bytes, expected_calls, monkeypatch):
    calls = []
    results = SimpleNamespace(block_until_ready=lambda: calls.append("block"))
    step = Mock(side_effect=lambda _: calls.append("step") or results)
    step.memory_analysis.return_value.temp_size_in_bytes = buffer_bytes
    monkeypatch.setattr(compilation, "time", SimpleNamespace(sleep=lambda _: calls.append("sleep")))
    assert compilation.limit_heap_growth(step)("batch") is results and calls == expected_calls
