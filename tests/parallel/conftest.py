import pytest
import torch


@pytest.fixture
def inference():
    """With gradients on, a trainable layer copies its rows out of the workspace, and builds a graph."""
    with torch.no_grad():
        yield
