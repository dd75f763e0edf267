import pytest


@pytest.fixture(autouse=True)
def always_poisoned(poisoned_scratch):
    """Every test of the experts starts from poisoned buffers."""
