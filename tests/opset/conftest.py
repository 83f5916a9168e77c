import pytest


@pytest.fixture
def draw_plans(monkeypatch):
    """With a seed, even the smallest convolution is tiled, in any way that is accurate enough."""
    return lambda seed: monkeypatch.setenv("ORTGRAD_PLAN_SEED", str(1 + seed))
