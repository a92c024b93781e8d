"""Hints change neither a transform's result nor a custom backbone's key."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mdjax
from mdjax.model.pipeline import Pipeline
from mdjax.networks.backbones import depthwise, token_layers
from mdjax.networks.backbones.convnext import ConvNeXt
from mdjax.networks.fusion_hints import insert_fusion_barrier
from mdjax.runs.caching import compute_backbone_key


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="Only a CPU gets hints.")
def test_incremental_keeps_patch_local_across_hint():
    prepared = mdjax.incremental(lambda image: jnp.sin(insert_fusion_barrier(2 * image))).prepare(
        jnp.ones((16, 16, 1)), (3, 3)
    )
    patches, corners = jnp.zeros((1, 3, 3, 1)), jnp.array([[2, 5]])
    text = jax.jit(prepared.__call__).lower(patches, corners).as_text()
    (sine,) = (line for line in text.splitlines() if "stablehlo.sine" in line)
    assert "optimization_barrier" in text and "1x3x3x1xf32" in sine
    expected = np.full((16, 16, 1), np.sin(2))
    expected[2:5, 5:8] = 0
    np.testing.assert_allclose(prepared(patches, corners)[0], expected, rtol=1e-6)


def test_custom_backbone_has_key_of_its_form_without_hints(monkeypatch):
    classifier = {"view": "whole", "backbone": "small", "weights": "random", "size": 32}
    config = mdjax.Config.model_validate({"classifiers": [classifier], "committee": {}})
    backbones = {"small": lambda **options: ConvNeXt(blocks=(1,), width=4, **options)}
    pipeline = Pipeline(config, mdjax.Extensions(backbones=backbones))
    key = compute_backbone_key(pipeline, "small", (32, 32, 3))
    for module in (depthwise, token_layers):
        monkeypatch.setattr(module, "insert_fusion_barrier", lambda x: x)
    assert compute_backbone_key(pipeline, "small", (32, 32, 3)) == key
