import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import mdjax
from mdjax.data.synthetic import create_synthetic_lesion
from mdjax.model import cases
from mdjax.model.evidence_budget import choose_sweep_config

MODEL_DIRECTORY = Path(__file__).parents[1] / "models" / "format-1"
VIEWS = ["whole", "center", "border"]


def count_passes(config):
    return len(config.views) * config.samples * (225 // config.stride) ** 2


def choose_config(budget, stride=None, samples=None, keep_views=False):
    return choose_sweep_config(
        count_passes, budget, VIEWS, window=15, stride=stride, samples=samples, keep_views=keep_views
    )


def test_choose_sweep_config_spans_paper_settings_to_minimal_coverage():
    assert choose_config(1e9) == (VIEWS, 15, 1, 10)
    assert choose_config(0) == (["whole"], 15, 15, 1)


@pytest.mark.parametrize("budget", [225, 500, 700, 3_000, 20_000, 100_000])
def test_choose_sweep_config_uses_at_least_half_of_budget(budget):
    assert budget / 2 <= count_passes(choose_config(budget)) <= budget


def test_choose_sweep_config_keeps_given_settings():
    assert choose_config(0, stride=2, samples=7, keep_views=True) == (VIEWS, 15, 2, 7)


def test_choose_sweep_config_drops_views_before_samples_or_overlap():
    assert choose_config(25_000) == (["whole"], 15, 5, 10)


def test_choose_sweep_config_prefers_quality_when_compilation_exceeds_budget():
    def estimate_seconds(config):
        return 100 * len(config.views) + 1e-5 * count_passes(config)

    config = choose_sweep_config(estimate_seconds, 10, VIEWS, window=15, stride=None, samples=None, keep_views=False)
    assert config == (["whole"], 15, 1, 10)


@pytest.mark.slow
def test_explain_skips_cost_measurement_and_keeps_edited_report(tmp_path, monkeypatch):
    monkeypatch.setattr(cases, "_fit_time_budget", lambda *_: pytest.fail("The cost was measured."))
    Image.fromarray(create_synthetic_lesion(0).image).save(tmp_path / "lesion.png")
    arguments = tmp_path / "lesion.png", MODEL_DIRECTORY, tmp_path / "case"
    options = {"window": 8, "views": ["whole"]}
    assert np.isfinite(mdjax.explain_photo(*arguments, **options)["whole"]).all()
    (tmp_path / "case" / "report.html").write_text("My notes")
    with pytest.raises(mdjax.InputError, match=r"report\.html"):
        mdjax.explain_photo(*arguments, **options)


@pytest.mark.slow
@pytest.mark.parametrize("exact", [False, True])
def test_explain_takes_papers_settings_if_time_allows(tmp_path, exact):
    Image.fromarray(create_synthetic_lesion(0).image).save(tmp_path / "lesion.png")
    mdjax.explain_photo(
        tmp_path / "lesion.png", MODEL_DIRECTORY, tmp_path / "case", window=20, exact=exact, seconds=1e6
    )
    metadata = json.loads((tmp_path / "case" / "evidence.json").read_text())
    assert (metadata["stride"], metadata["samples"], metadata["exact"]) == (1, 10, exact)


def test_explain_reports_mask_that_predates_exif_rotation(tmp_path):
    lesion = create_synthetic_lesion(0)
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(lesion.image).save(tmp_path / "lesion.png", exif=exif)
    Image.fromarray(lesion.mask).save(tmp_path / "mask.png")
    with pytest.raises(mdjax.InputError, match=r"mask\.png.*EXIF orientation 6"):
        mdjax.explain_photo(tmp_path / "lesion.png", MODEL_DIRECTORY, tmp_path / "case", mask=tmp_path / "mask.png")
