"""The targets, priors and inherited logits of a run under a label set."""

import numpy as np
import pandas as pd
import pytest

from mdjax.data.label_sets import apply_label_set, compute_class_fractions
from mdjax.runs.source_models import merge_to_binary
from mdjax.runs.targets import create_targets, describe_targets
from tests.support.training import create_config


def create_examples(config, diagnoses, malignant):
    examples = pd.DataFrame({"diagnosis": diagnoses, "malignant": pd.array(malignant, "boolean"), "source": ""})
    melanoma = (examples["diagnosis"] == "MEL").astype("boolean")
    return apply_label_set(examples.assign(image=examples.index.astype(str), melanoma=melanoma), config)


def test_class_that_a_partial_label_allows_is_not_masked():
    config = create_config(task="diagnosis")
    examples = create_examples(config, ["MEL", "", "", ""], [True, None, None, None])
    _, table = create_targets(examples, config, np.arange(4), 1, mask_absent_classes=True)
    np.testing.assert_allclose(table.logit_offsets, 0, atol=1e-6)


def test_few_exact_labels_do_not_claim_all_partial_ones():
    config = create_config(classes=["MEL", "NV", "BCC"])
    examples = create_examples(config, ["MEL"] * 10 + ["BCC"] * 2 + [""] * 88, [True] * 12 + [None] * 88)
    assert compute_class_fractions(examples, config).sum(axis=0) == pytest.approx([10, 43.02, 46.98], abs=0.01)
    counts = compute_class_fractions(examples, config, np.array([0.2, 0.7, 0.1])).sum(axis=0)
    assert counts == pytest.approx([10, 77, 13])


def test_corrected_malignancy_changes_the_store_key():
    config = create_config(classes=["MEL", "malignant", "benign"])
    before, after = (create_examples(config, ["", ""], flags) for flags in ([True, False], [False, True]))
    assert describe_targets(before, config) != describe_targets(after, config)


@pytest.mark.parametrize(
    ("positive_indices", "priors", "expected"),
    [((0,), [9, 5, 1, 1, 1, 1, 1], [2.5, 0]), ((0,), [1, 1], [1, 0]), ((0, 2), [1, 4, 3], [1, 1.5])],
)
def test_inherited_logits_become_negative_and_positive(positive_indices, priors, expected):
    kernel = np.arange(len(priors), dtype=np.float32)[None]
    np.testing.assert_allclose(merge_to_binary(kernel, positive_indices, np.array(priors)), [expected])
