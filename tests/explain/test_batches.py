import chex
import jax
import numpy as np
import pytest

from mdjax.errors import InputError
from mdjax.explain.batches import broadcast_baseline, trace_function
from tests.support.small_network import IMAGE, compute_score


@pytest.mark.slow
def test_trace_function_turns_nested_closure_weights_into_pytree_leaves():
    def bind_weights(weights):
        project = jax.jit(lambda image: (image.ravel() @ weights).sum())
        return lambda image: project(image) + compute_score(image)

    chex.clear_trace_counter()
    call = jax.jit(chex.assert_max_traces(lambda f, image: f(image), n=1))
    for weights in np.random.default_rng(0).normal(size=(2, IMAGE.size, 50)).astype(np.float32):
        function = bind_weights(weights)
        traced = trace_function(function, IMAGE)
        assert any(np.array_equal(leaf, weights) for leaf in jax.tree.leaves(traced))
        assert len(call.lower(traced, IMAGE).as_text()) < weights.nbytes / 4
        np.testing.assert_allclose(call(traced, IMAGE), jax.jit(function)(IMAGE), rtol=1e-5)
        np.testing.assert_allclose(jax.jit(traced.__call__)(IMAGE), jax.jit(function)(IMAGE), rtol=1e-5)


def test_broadcast_baseline_rejects_mismatched_shape():
    with pytest.raises(InputError, match="baseline"):
        broadcast_baseline(IMAGE[:5], IMAGE)
