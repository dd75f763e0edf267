import pytest
import torch

from moelab.reference import schedule

kernel = pytest.importorskip("moelab.kernels.experts.forward")


@pytest.mark.parametrize(
    ("T", "K", "E", "height"),
    [
        pytest.param(1, 1, 1, 16, id="one-pair"),
        pytest.param(32, 2, 5, 4, id="one-full-chunk"),
        pytest.param(13, 5, 40, 2, id="one-pair-more"),
        pytest.param(40, 3, 700, 1, id="more-experts-than-bins"),
        pytest.param(2200, 4, 3, 128, id="several-chunks-a-span"),
        pytest.param(70_000, 8, 256, 128, id="large-chunks", marks=pytest.mark.gpu),
    ],
)
def test_the_kernel_equals_its_twin(device, T, K, E, height):
    ids = torch.randint(-1, E + 1, (T, K), device=device)
    ids[0, 0] = E - 1
    bounds = torch.full((E + 1,), -1, dtype=torch.int32, device=device)
    order, position, tiles = kernel.sort_by_expert(ids, E, height, bounds)
    below = torch.searchsorted(ids[ids >= 0].sort().values, torch.arange(E + 1, device=device))
    assert torch.equal(bounds.long(), below)
    right_order, right_tiles = schedule.sort_by_expert(ids, E, height)
    rows = torch.arange(len(right_order), device=device)
    assert torch.equal(order[rows].long(), right_order)
    assert torch.equal(position.flatten()[right_order].long(), rows)
    assert tiles[:2].tolist() == [len(right_tiles), 0]
    expert, first, begin, end = tiles[2:].view(-1, 4)[: len(right_tiles)].long().T
    start = begin + (rows[: len(right_tiles)] - first) * height
    assert torch.equal(torch.stack([expert, start, end.minimum(start + height)], dim=1), right_tiles)
