"""Batches give the same results as single images, on one device or several."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import mdjax
from mdjax.config import Augmentation
from mdjax.data.store import Entry, Store
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.model import batching, preprocessing
from mdjax.model.batching import Sample, map_in_batches, raise_error
from mdjax.model.inference import NetworkApply
from mdjax.networks.backbones.densenet import DenseNet
from mdjax.networks.head import Classifier, Head
from mdjax.networks.variables import get_variable_shapes
from mdjax.runs.derived_arrays import cache_augmented_copies
from mdjax.system import devices
from tests.support.processes import Child

MODEL_DIRECTORY = Path(__file__).parents[1] / "models" / "format-1"


def simulate_accelerator(monkeypatch):
    monkeypatch.setattr(devices, "is_on_accelerator", lambda: True)


@pytest.mark.slow
def test_batched_lesions_and_masks_match_single_images_and_keep_errors_in_order(monkeypatch):
    preprocessor = mdjax.load(MODEL_DIRECTORY).preprocessor
    examples = [create_synthetic_lesion(seed) for seed in range(10)]
    inputs = [(example.image, example.mask if seed % 3 == 0 else None) for seed, example in enumerate(examples)]
    expected_lesions = [preprocessor.lesion(*pair) for pair in inputs]
    expected_masks = [preprocessor.segment(image) for image, _ in inputs]
    simulate_accelerator(monkeypatch)
    masks = list(preprocessor.iterate_masks(inputs, lambda pair: pair[0], lambda _, mask: mask))
    inputs.insert(7, (examples[0].image, np.ones((2, 2), bool)))
    lesions = list(
        preprocessor.iterate_lesions(inputs, lambda pair: pair, lambda _, lesion: lesion, lambda _, error: error)
    )
    assert "The mask has shape (2, 2)" in str(lesions.pop(7))
    for actual, expected in zip(masks, expected_masks, strict=True):
        assert np.count_nonzero(actual != expected) <= 2
    for actual, expected in zip(lesions, expected_lesions, strict=True):
        assert actual.flags == expected.flags and list(actual.views) == list(expected.views)
        for name, view in expected.views.items():
            assert np.abs(actual.views[name] - 1.0 * view).mean() < 0.01


@pytest.mark.parametrize(("max_pixels", "expected_sizes"), [(10**6, [2, 8]), (300, [2, 2, 3, 3])])
def test_batches_are_full_unless_they_reach_the_pixel_limit(max_pixels, expected_sizes, monkeypatch):
    simulate_accelerator(monkeypatch)
    monkeypatch.setattr(batching, "MAX_BATCH_PIXELS", max_pixels)
    sizes = []

    def process(samples):
        sizes.append(len(samples))
        return [sample.image.getpixel((0, 0)) for sample in samples]

    def read(value):
        return Sample(Image.new("L", (10, 10), value))

    results = list(map_in_batches(range(10), read, process, lambda *pair: pair, raise_error))
    assert results == [(value, value) for value in range(10)] and sorted(sizes) == expected_sizes


@pytest.mark.slow
def test_augmented_copies_do_not_depend_on_the_batch_size(tmp_path, monkeypatch):
    source = Entry("source", {"view": np.random.default_rng(0).integers(0, 256, (10, 16, 16, 3), np.uint8)})
    arguments = source, np.arange(10)[::-1], Augmentation(flips=True), 0
    expected = cache_augmented_copies(Store(tmp_path / "single"), *arguments).array
    simulate_accelerator(monkeypatch)
    np.testing.assert_array_equal(cache_augmented_copies(Store(tmp_path / "batched"), *arguments).array, expected)


def find_collectives_on_four_devices():
    jax.config.update("jax_num_cpu_devices", 4)
    model, images = mdjax.load(MODEL_DIRECTORY), np.zeros((8, 16, 16, 3), np.uint8)
    classifier = Classifier(DenseNet(blocks=(1,), growth=4), Head((4,), 2), average_flips=True)
    config = model.card.config
    segmenter_config = config.segmenter.model_copy(update={"average_flips": True})
    pipeline = type(model.pipeline)(config.model_copy(update={"segmenter": segmenter_config}))
    programs = [
        (NetworkApply(classifier), get_variable_shapes(classifier, images.shape[1:])),
        (preprocessing._SegmenterApply(pipeline), jax.device_get(model.variables)),
    ]
    texts = [jax.jit(f).lower(variables, devices.shard_batch(images)).compile().as_text() for f, variables in programs]
    lesion = model.prepare(create_synthetic_lesion(0).image)
    return re.findall("all-gather|all-to-all|all-reduce|collective-permute", "".join(texts)), lesion.mask


@pytest.mark.slow
def test_flip_averaging_on_four_devices_has_no_collectives_and_the_same_mask():
    collectives, mask = Child(find_collectives_on_four_devices).result()
    assert collectives == []
    assert np.count_nonzero(mask != mdjax.load(MODEL_DIRECTORY).segment(create_synthetic_lesion(0).image)) <= 2
