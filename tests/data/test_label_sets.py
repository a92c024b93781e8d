"""Label sets, partial labels, and balancing within each source."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from optax import softmax_cross_entropy_with_integer_labels as cross_entropy
from pydantic import ValidationError
from scipy import special

import mdjax
from mdjax.data.examples import read_examples
from mdjax.data.label_sets import apply_label_set, get_allowed_classes, get_class_indices, get_custom_labels
from mdjax.networks.committee import compute_log_odds
from mdjax.training.targets import MarginalLoss, compute_source_offsets, encode_targets
from tests.support.datasets import write_images, write_text_file
from tests.support.training import create_config

EIGHT_CLASSES = ["MEL", "NV", "BCC", "AKIEC", "BKL", "DF", "VASC", "SCC"]
BENIGN_OR_MALIGNANT = {"classes": ["benign", "malignant"], "positive_classes": ["malignant"]}
MELANOMA_OR_NEVUS = {"classes": ["melanoma", "nevus", "other"], "positive_classes": ["melanoma"]}
HARMLESS_OR_MALIGNANT = {"classes": ["harmless", "malignant"], "positive_classes": ["malignant"]}
ROWS = {
    "melanoma": ("MEL", True, True),
    "melanoma flag": ("", True, True),
    "nevus": ("NV", False, False),
    "scc": ("SCC", False, True),
    "benign": ("", False, False),
    "merkel cell carcinoma": ("", False, True),
    "zero": ("", False, None),
}


def create_examples(*names):
    table = pd.DataFrame([ROWS[name] for name in names], columns=["diagnosis", "melanoma", "malignant"])
    return table.astype({"melanoma": "boolean", "malignant": "boolean"}).assign(image=names)


@pytest.mark.parametrize(
    ("label_set", "row", "expected_classes", "is_positive"),
    [
        ({}, "scc", ["other"], False),
        ({}, "melanoma flag", ["MEL"], True),
        ({"classes": EIGHT_CLASSES}, "scc", ["SCC"], False),
        ({"classes": EIGHT_CLASSES}, "benign", ["NV", "BKL", "DF", "VASC"], False),
        ({"classes": EIGHT_CLASSES}, "merkel cell carcinoma", ["BCC", "AKIEC", "SCC"], False),
        ({"classes": EIGHT_CLASSES}, "zero", EIGHT_CLASSES[1:], False),
        ({"classes": EIGHT_CLASSES, "positive_classes": ["MEL", "SCC"]}, "scc", ["SCC"], True),
        ({"task": "diagnosis"}, "scc", [], False),
        ({"task": "diagnosis", "label_map": {"SCC": "AKIEC"}}, "scc", ["AKIEC"], False),
        (BENIGN_OR_MALIGNANT, "scc", ["malignant"], True),
        (BENIGN_OR_MALIGNANT, "melanoma", ["malignant"], True),
        (BENIGN_OR_MALIGNANT, "merkel cell carcinoma", ["malignant"], True),
        (BENIGN_OR_MALIGNANT, "nevus", ["benign"], False),
        (MELANOMA_OR_NEVUS, "melanoma", ["melanoma"], True),
        ({"classes": ["MEL", "NV", "other"]}, "scc", ["other"], False),
        ({"classes": ["MEL", "NV", "other"]}, "zero", ["NV", "other"], False),
        ({"label_map": {"malignant": "MEL"}}, "scc", ["other"], False),
        ({"label_map": {"malignant": "MEL"}}, "merkel cell carcinoma", ["other"], False),
        (BENIGN_OR_MALIGNANT | {"label_map": {"spitz nevus": "malignant"}}, "nevus", ["benign"], False),
        (BENIGN_OR_MALIGNANT | {"label_map": {"melanoma in situ": "benign"}}, "melanoma", ["malignant"], True),
        (HARMLESS_OR_MALIGNANT | {"label_map": {"Melanocytic nevi": "harmless"}}, "nevus", ["harmless"], False),
        (HARMLESS_OR_MALIGNANT, "benign", [], False),
        ({"classes": ["MEL", "blue nevus", "other"]}, "nevus", ["blue nevus", "other"], False),
    ],
)
def test_label_allows_expected_classes(label_set, row, expected_classes, is_positive):
    config = create_config(**label_set)
    examples = apply_label_set(create_examples(row), config)
    assert list(np.array(config.classes)[get_allowed_classes(examples, config)[0]]) == expected_classes
    assert examples["melanoma"].tolist() == [is_positive]


@pytest.mark.parametrize("label_set", [BENIGN_OR_MALIGNANT, HARMLESS_OR_MALIGNANT])
def test_label_that_may_be_positive_or_negative_is_refused(label_set):
    with pytest.raises(mdjax.InputError, match="label of zero does not say"):
        apply_label_set(create_examples("nevus", "zero"), create_config(**label_set))


@pytest.mark.parametrize("has_table", [False, True])
def test_label_map_applies_to_tables_and_class_directories(tmp_path, has_table):
    config = create_config(**BENIGN_OR_MALIGNANT, label_map={"AKIEC": "benign", "spitz nevus": "malignant"})
    expected = {"Benign": False, "Malignant": True, "Spitz Nevus": True, "ak": False, "bcc": True, "nevus": False}
    write_images(tmp_path, *(f"{'images' if has_table else name}/{index}.jpg" for index, name in enumerate(expected)))
    if has_table:
        write_text_file(
            tmp_path / "t.csv", "image,label\n" + "".join(f"{index},{name}\n" for index, name in enumerate(expected))
        )
    examples = apply_label_set(read_examples(tmp_path, custom_labels=get_custom_labels(config)), config)
    assert examples["melanoma"].tolist() == list(expected.values())


@pytest.mark.parametrize("cells", ["mel,other", "nevus,melanoma", "nevus,1", "bcc,melanoma", "melanoma,benign"])
def test_custom_class_name_does_not_hide_a_conflicting_column(tmp_path, cells):
    write_images(tmp_path, "a.jpg")
    write_text_file(tmp_path / "labels.csv", f"image,dx,label\na,{cells}\n")
    with pytest.raises(mdjax.InputError, match="disagree"):
        read_examples(tmp_path, custom_labels=get_custom_labels(create_config(**MELANOMA_OR_NEVUS)))


def test_custom_class_name_does_not_hide_a_conflicting_directory(tmp_path):
    write_images(tmp_path, "melanoma/a.jpg", "nevus/b.jpg")
    write_text_file(tmp_path / "labels.csv", "image,label\na,nevus\nb,nevus\n")
    with pytest.raises(mdjax.InputError, match=r"disagree on melanoma/a\.jpg\."):
        read_examples(tmp_path, custom_labels=get_custom_labels(create_config(**MELANOMA_OR_NEVUS)))


def test_partial_label_is_balanced_as_its_most_frequent_class_other_than_a_cancer():
    config = create_config(classes=["MEL", "DF", "NV", "SCC"])
    examples = apply_label_set(create_examples("nevus", "scc", "scc", "benign", "zero"), config)
    assert get_class_indices(examples, config).tolist() == [2, 3, 3, 2, 2]


def test_custom_labels_are_the_names_beyond_the_diagnosis_codes():
    config = create_config(
        classes=["low", "high"], positive_classes=["high"], label_map={"MEL": "high", "spitz": "low"}
    )
    assert get_custom_labels(config) == {"low": False, "high": True, "spitz": False}


@pytest.mark.parametrize(
    ("label_set", "message"),
    [
        ({"classes": ["benign", "malignant"]}, "positive_classes must be some"),
        ({"classes": ["MEL"]}, "not all"),
        ({"classes": ["MEL", "nv", "NV"]}, "distinct"),
        ({"label_map": {"atypical": ["MEL", "other"]}}, "not to both"),
        ({"label_map": {"atypical": "NV"}}, "label_map must map"),
    ],
)
def test_inconsistent_label_set_is_refused(label_set, message):
    with pytest.raises(ValidationError, match=message):
        create_config(**label_set)


def test_label_set_survives_dump_and_default_config_dumps_no_new_key():
    config = create_config(**BENIGN_OR_MALIGNANT, label_map={"spitz": "benign"})
    assert mdjax.Config.model_validate(config.model_dump(mode="json")) == config
    assert not {"classes", "custom_classes", "positive_classes", "label_map"} & create_config().model_dump().keys()


def test_unknown_classifier_key_gives_one_error():
    with pytest.raises(ValidationError) as raised:
        create_config(classifiers=[{"view": "whole", "rnak": 2}])
    assert raised.value.error_count() == 1


@pytest.mark.slow
def test_log_odds_of_several_classes_is_logit_of_their_sum():
    assert compute_log_odds(np.log([0.5, 0.2, 0.3]), (1, 0)) == pytest.approx(special.logit(0.7), rel=1e-6)


@pytest.mark.slow
def test_marginal_loss_is_negative_log_of_allowed_probability():
    rng = np.random.default_rng(0)
    logits, offsets = rng.normal(size=(2, 20, 5)).astype(np.float32)
    allowed = (rng.random((20, 5)) < 0.3) | np.eye(5, dtype=bool)[rng.integers(5, size=20)]
    targets, table = encode_targets(allowed, offsets)
    expected = -np.log((special.softmax(logits + offsets, axis=1) * allowed).sum(axis=1))
    np.testing.assert_allclose(jax.vmap(MarginalLoss(cross_entropy, table))(logits, targets), expected, atol=1e-5)
    is_correct = jax.vmap(table.is_correct)(logits, targets)
    np.testing.assert_array_equal(is_correct, allowed[np.arange(20), logits.argmax(axis=1)])


def test_exact_labels_of_one_source_need_no_table():
    labels = np.array([2, 0, 0, 1, 0])
    offsets = compute_source_offsets(np.eye(4)[labels] * np.random.default_rng(0).random((5, 1)), np.zeros(5))
    targets, table = encode_targets(np.eye(4, dtype=bool)[labels], offsets)
    assert table is None and targets.tolist() == labels.tolist()


@pytest.mark.slow
def test_source_offsets_remove_the_reward_for_recognizing_the_source():
    """One clinic has 80% melanomas and the other 20%, and the only feature is the clinic."""
    sources, labels = np.repeat([0, 1], 100), np.repeat([1, 0, 1, 0], [80, 20, 20, 80])
    targets, table = encode_targets(np.eye(2, dtype=bool)[labels], compute_source_offsets(np.eye(2)[labels], sources))

    def compute_slope(loss, targets):
        logits = np.outer(1 - 2.0 * sources, [0, 1])
        return jax.grad(lambda weight: jax.vmap(loss)(weight * logits, targets).mean())(0.0)

    assert compute_slope(cross_entropy, labels) == pytest.approx(-0.3)
    assert abs(compute_slope(MarginalLoss(cross_entropy, table), targets)) < 0.02


@pytest.mark.slow
def test_masked_absent_class_gets_no_gradient():
    labels = np.array([0, 1])
    offsets = compute_source_offsets(np.eye(3)[labels], np.zeros(2), mask_absent_classes=True)
    targets, table = encode_targets(np.eye(3, dtype=bool)[labels], offsets)
    gradient = jax.grad(MarginalLoss(cross_entropy, table))(jnp.zeros(3), targets[0])
    np.testing.assert_allclose(gradient, [-0.5, 0.5, 0], atol=1e-6)
