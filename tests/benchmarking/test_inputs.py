"""The synthetic inputs of the benchmarks."""

import pytest

import mdjax
from mdjax.benchmarking.inputs import write_random_model


@pytest.mark.slow
def test_random_model_loads(tmp_path):
    write_random_model("demo", tmp_path / "model")
    assert mdjax.load(tmp_path / "model").card.config == mdjax.read_config("demo")
