import pytest


@pytest.fixture(autouse=True)
def _pages_at_any_size(monkeypatch):
    """These tests' models are so small that they would otherwise never leave tensors for pages."""
    monkeypatch.setattr("attnkit.hf._cache.layer.SMALL_KEY_BYTES", 0)
