"""Committees trained together, against `fit` on one network."""

from functools import partial

import chex
import jax
import numpy as np
import pytest

from mdjax.config import FitConfig
from mdjax.errors import InputError
from mdjax.networks.head import Head
from mdjax.networks.variables import init_random_variables
from mdjax.training import committees
from mdjax.training.committees import Member
from mdjax.training.config_trainer import fit_with_config, get_config_trainer
from mdjax.training.datasets import ArrayDataset
from mdjax.training.losses import compute_balancing_weights, compute_biased_cross_entropy

NETWORK = Head((8,), 2, dropout=0.2)
SETTINGS = FitConfig(learning_rate=0.05, weight_decay=0.1, batch_size=16, epochs=25, patience=3)
BIASED_TRAINER = get_config_trainer(NETWORK, partial(compute_biased_cross_entropy, bias=5, melanoma=1))
RNG = np.random.default_rng(0)
LABELS = (RNG.random(120) < 0.3).astype(np.int32)
INPUTS = RNG.normal(0.6 * LABELS[:, None], 1, (120, 6)).astype(np.float32)
# More members than one `vmap` holds, with different row counts. None has the last ten rows.
MEMBERS = [
    Member(jax.random.key(n), np.arange(3 * n, 70), np.arange(70, 110 - 2 * n), 1 + 4 * (n % 2), np.arange(6) != n)
    for n in range(8)
]


def fit_together(settings=SETTINGS, inputs=INPUTS):
    return committees.fit_committees(NETWORK, inputs, LABELS, MEMBERS, settings, melanoma=1)


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"monitor": "accuracy", "schedule": "cosine", "epochs": 7}])
def test_vmapped_committee_matches_fit(changes):
    settings = SETTINGS.model_copy(update=changes)
    together = fit_together(settings)
    assert len({len(result.history) for result in together}) > 1
    for index in (1, 3, 7):
        member, inputs = MEMBERS[index], INPUTS * MEMBERS[index].columns
        splits = [ArrayDataset(inputs, LABELS, rows, compute_balancing_weights(LABELS[rows])) for rows in member[1:3]]
        variables = init_random_variables(member.key, NETWORK, (6,))
        alone = fit_with_config(member.key, BIASED_TRAINER, variables, *splits, settings, name="alone")
        chex.assert_trees_all_close(together[index].variables, alone.variables, atol=1e-4)
        chex.assert_trees_all_close(together[index].history, alone.history, atol=1e-4)


def test_committees_never_read_unused_rows():
    inputs_with_nan = np.where(np.arange(120)[:, None] < 110, INPUTS, np.nan)
    chex.assert_trees_all_equal(fit_together(inputs=inputs_with_nan), fit_together())


def test_committees_raise_when_loss_is_not_finite():
    with pytest.raises(InputError, match="Lower its learning_rate"):
        fit_together(SETTINGS.model_copy(update={"learning_rate": 1e30}))
