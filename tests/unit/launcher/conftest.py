import pytest

from prime_rl.launcher import preflight


@pytest.fixture
def no_preflight(monkeypatch, tiny_model):
    """For tests of what comes before or after it: each preflight, and each new random model, takes a process."""
    monkeypatch.setattr(preflight, "_checks_for", lambda *_: [])
    monkeypatch.setattr("prime_rl.models.local._random_model", lambda *_: tiny_model)
