"""A store key changes with everything that its result depends on."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mdjax
from mdjax.data import keys
from mdjax.data.checks import check_data
from mdjax.data.store import Store
from mdjax.data.synthetic import write_synthetic_dataset
from mdjax.model.pipeline import Pipeline
from mdjax.runs.caching import cache_views, select_view
from mdjax.runs.extension_keys import get_extension_keys
from mdjax.runs.run import open_run
from mdjax.views.frame import VIEWS

CLASSIFIER = {"view": "whole", "backbone": "densenet_tiny", "weights": "random", "size": 32}
CONFIG = mdjax.Config.model_validate({"classifiers": [CLASSIFIER], "committee": {}})
WRAPPERS = {
    "plain": lambda function: function,
    "jit": jax.jit,
    "remat": jax.checkpoint,
    "cond": lambda function: lambda x: jax.lax.cond(x > 0, function, jnp.negative, x),
    "scan": lambda function: lambda x: jax.lax.map(jax.jit(function), x[None]),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_program_key_covers_captured_arrays(wrap, convert):
    def compute_key(last_value):
        table = convert(np.append(np.ones(999), last_value).astype(np.float32))
        return keys.compute_identity_key(keys.compute_program_key(wrap(lambda x: jnp.sum(x * table)), np.float32(1)))

    assert compute_key(2) == compute_key(2) != compute_key(3)


def test_loss_key_covers_gradient_rule():
    def compute_key(slope):
        square = jax.custom_jvp(jnp.square)
        square.defjvps(lambda tangent, _, x: slope * x * tangent)
        return keys.compute_content_key(keys.compute_loss_key(lambda logits, label: square(logits[label]), 2))

    assert compute_key(2.0) == compute_key(2.0) != compute_key(3.0)


@pytest.mark.parametrize(("name", "value"), [("__version__", "9.0.0"), ("get_scoring_precision", lambda: "highest")])
def test_content_key_covers_version_and_precision(name, value, monkeypatch):
    earlier_key = keys.compute_content_key([])
    monkeypatch.setattr(keys, name, value)
    assert keys.compute_content_key([]) != earlier_key


def test_edited_built_in_view_is_recomputed(tmp_path, monkeypatch):
    write_synthetic_dataset(tmp_path / "data", 2, shape=(48, 64))
    examples, store = check_data(tmp_path / "data")[0], Store(tmp_path / "store")
    original = select_view(cache_views(store, examples, Pipeline(CONFIG), {}), "whole")
    monkeypatch.setitem(VIEWS, "whole", lambda frame: frame.overview * 0)
    edited = select_view(cache_views(store, examples, Pipeline(CONFIG, mdjax.Extensions()), {}), "whole")
    assert original.array.any() and not edited.array.any()
    assert keys.compute_content_key(edited.key) != keys.compute_content_key(original.key)


def test_run_records_name_and_key_of_loss(tmp_path):
    def record_loss(power):
        def focal_loss(logits, label):
            return (1 - jax.nn.softmax(logits)[label]) ** power

        extension_keys = get_extension_keys(Pipeline(CONFIG, mdjax.Extensions(loss=focal_loss)))
        with open_run(tmp_path, None, 0, {}, extension_keys=extension_keys):
            return json.loads((tmp_path / "run.json").read_text())["extensions"]["loss/focal_loss"]

    assert record_loss(2) == record_loss(2) != record_loss(3)
