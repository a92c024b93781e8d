import subprocess
import sys

import pytest

from mdjax import explain
from mdjax.explain import deeplift, gradients, lime


def test_explain_exports_attribution_methods():
    assert {name: getattr(explain, name) for name in explain.__all__} == {
        "compute_deeplift": deeplift.compute_deeplift,
        "compute_grad_cam": gradients.compute_grad_cam,
        "compute_integrated_gradients": gradients.compute_integrated_gradients,
        "compute_lime": lime.compute_lime,
    }


@pytest.mark.slow
def test_importing_sampler_does_not_import_attribution_methods():
    """`predict` imports `PatchGaussian`, and would start more slowly with LIME's scikit-learn and scikit-image."""
    script = "import sys, mdjax.explain.sampler; print(*(name for name in sys.modules if 'mdjax.explain.' in name))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["mdjax.explain.sampler"]
