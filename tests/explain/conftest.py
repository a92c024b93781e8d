import jaxtyping
import pytest


@pytest.fixture
def disable_type_checks(monkeypatch):
    """Lets invalid shapes reach mdjax's validation, as they do for users, who run without jaxtyping's import hook."""
    monkeypatch.setattr(jaxtyping.config, "jaxtyping_disable", True)
