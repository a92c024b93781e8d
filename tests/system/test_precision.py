"""A CPU computes every precision alike, so these tests read the precision from the programs that JAX lowers."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import mdjax
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.model.inference import NetworkApply, compile_inference
from mdjax.networks.backbones.densenet import DenseNet
from mdjax.networks.head import Classifier, Head
from mdjax.networks.variables import init_random_variables
from mdjax.system import devices

NETWORK = Classifier(DenseNet(blocks=(1,), growth=4), Head((4,), 2))
IMAGES = np.zeros((2, 16, 16, 3), np.float32)


@pytest.fixture
def accelerator(monkeypatch):
    monkeypatch.setattr(devices, "is_on_accelerator", lambda: True)


def find_precisions(program_text):
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program_text)
    return {"HIGHEST" if "HIGHEST" in line else "DEFAULT" for line in products}


def lower_precisions(function, *arguments):
    return find_precisions(jax.jit(lambda *arrays: function(*arrays)).lower(*arguments).as_text())


@pytest.mark.slow
@pytest.mark.parametrize("folded", [False, True])
def test_networks_score_at_highest_precision_on_accelerator_unless_overridden(folded, accelerator):
    network = compile_inference(
        NetworkApply(NETWORK), init_random_variables(jax.random.key(0), NETWORK, IMAGES.shape[1:]), folded=folded
    )
    network(IMAGES)
    assert lower_precisions(network, IMAGES) == {"HIGHEST"}
    with jax.default_matmul_precision("default"):
        network(IMAGES)
        assert lower_precisions(network, IMAGES) == {"DEFAULT"}


@pytest.mark.slow
def test_model_apply_is_traced_at_highest_precision_on_a_cpu_too_for_export():
    model = mdjax.load(Path(__file__).parents[1] / "models" / "format-1")
    assert lower_precisions(model.apply, model.variables, create_synthetic_lesion(0).image) == {"HIGHEST"}


def test_worker_threads_inherit_the_precision_of_the_caller(accelerator):
    with jax.default_matmul_precision("default"):
        assert set(devices.map_in_threads(lambda _: devices.get_scoring_precision(), range(3))) == {"default"}
    assert set(devices.map_in_threads(lambda _: devices.get_scoring_precision(), range(3))) == {"highest"}
