"""Kernels run on the GPU where there is one, and in Triton's interpreter elsewhere."""

import os

import pytest
import torch

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not GPU:
        pytest.skip("needs a CUDA GPU")
    if item.get_closest_marker("download") and os.environ.get("MOELAB_TEST_DOWNLOADS") != "1":
        pytest.skip("downloads a 2.5 GB model; set MOELAB_TEST_DOWNLOADS=1 to run it")
    backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
    if backend in ("triton", "dense"):
        pytest.importorskip("triton", reason="Triton has no build for this platform")


@pytest.fixture
def device():
    return torch.device("cuda" if GPU else "cpu")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def poisoned_scratch(monkeypatch):
    """Fresh buffers hold NaN or a wild index, so that reading what nothing wrote shows."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        t = new_empty(self, *args, **kwargs)
        return t.fill_(float("nan") if t.is_floating_point() else torch.iinfo(t.dtype).max // 2)

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
