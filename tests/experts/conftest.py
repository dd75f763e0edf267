import pytest
import torch


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch):
    """Fresh buffers hold NaN or a wild index, so that reading what nothing wrote shows."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        t = new_empty(self, *args, **kwargs)
        return t.fill_(float("nan") if t.is_floating_point() else torch.iinfo(t.dtype).max // 2)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
