"""The refinement of a map that fails its check, and the sum of the views' maps on the photo."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import mdjax
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.explain.checked_evidence import CheckedEvidence
from mdjax.model.attribution import ImageExplainer
from mdjax.model.evidence_maps import create_sweep_settings, refine_evidence_map, sum_maps_on_photo

SIGNAL, NOISE = np.random.default_rng(0).normal(size=(2, 20, 20, 1))


def refine(is_exact_high=lambda settings: True, is_split_half_high=lambda settings: True, **options):
    calls = []

    def compute_map(settings):
        calls.append(settings)
        maps = np.stack([SIGNAL, SIGNAL, SIGNAL if is_split_half_high(settings) else NOISE])
        return CheckedEvidence(maps, np.stack([SIGNAL[0], (SIGNAL if is_exact_high(settings) else -SIGNAL)[0]]))

    return refine_evidence_map(compute_map, options.pop("settings", create_sweep_settings()), 0, **options), calls


def test_default_settings_are_fixed_and_exact_ones_are_papers():
    assert create_sweep_settings()[:4] == (15, 5, 2, False)
    assert create_sweep_settings(exact=True)[:4] == (15, 1, 10, True)


def test_reliable_map_is_computed_once():
    result, calls = refine()
    assert result.agreement.is_reliable and calls == [result.settings]


def test_low_exact_agreement_first_takes_more_checks_at_same_cut():
    result, calls = refine(is_exact_high=lambda settings: settings.check_count > 100)
    assert result.agreement.is_reliable and len(calls) == 2 and result.settings.cut_index == 0


def test_low_exact_agreement_takes_later_cut():
    result, _ = refine(is_exact_high=lambda settings: settings.cut_index > 0)
    assert result.agreement.is_reliable and (result.settings.cut_index, result.settings.samples) == (1, 2)


def test_low_exact_agreement_at_later_cut_takes_exact_sweep_with_same_windows():
    _, calls = refine(is_exact_high=lambda settings: settings.exact)
    assert [settings[3:5] for settings in calls] == [(False, 0), (False, 0), (False, 1), (True, 1)]
    assert {settings[:3] for settings in calls} == {(15, 5, 2)}


def test_refinement_starts_no_dense_exact_sweep():
    result, calls = refine(is_exact_high=lambda settings: False, settings=create_sweep_settings(stride=1))
    assert not result.agreement.is_reliable and not any(settings.exact for settings in calls)


def test_more_samples_make_no_exact_sweep_dense():
    _, calls = refine(is_exact_high=lambda settings: False, is_split_half_high=lambda settings: False)
    assert [(settings.samples, settings.exact) for settings in calls] == [(2, False), (4, False), (8, False), (8, True)]


def test_low_split_half_agreement_takes_more_samples():
    result, _ = refine(is_split_half_high=lambda settings: settings.samples > 10)
    assert result.agreement.is_reliable and (result.settings.cut_index, result.settings.samples) == (0, 16)


def test_refinement_keeps_given_samples_and_ends_unreliable():
    result, calls = refine(is_split_half_high=lambda settings: False, keep_samples=True)
    assert not result.agreement.is_reliable and [settings.samples for settings in calls] == [2, 2, 2, 2]


def test_sum_on_photo_puts_each_view_at_its_position_and_keeps_its_total():
    model, image = mdjax.load(Path(__file__).parents[1] / "models" / "format-1"), create_synthetic_lesion(0).image
    lesion = replace(model.prepare(image), boxes={"crop": np.array([[0.25, 0.5], [0.5, 0.25]])})
    crop = np.zeros((3, 32, 32, 1), np.float32)
    crop[:, :16] = 1
    maps = {"whole": np.full_like(crop, 0.5), "crop": crop}
    evidence = {view: CheckedEvidence(values, np.zeros((2, 0, 1))) for view, values in maps.items()}
    bits = sum_maps_on_photo(ImageExplainer(model, image, lesion), evidence, 0).evidence.bits[..., 0]
    assert bits.shape == image.shape[:2] == (288, 384)
    # The crop covers an eighth of the photo, so eight of its windows cover one window of the whole view.
    assert bits[72:140, 192:288] == pytest.approx(1 + 0.5 / 8) and bits.mean() == pytest.approx((0.5 + 0.5) / 8)
    assert bits[148:] == pytest.approx(0.5 / 8) and bits[:, :192] == pytest.approx(0.5 / 8)
