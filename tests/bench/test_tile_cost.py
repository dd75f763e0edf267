import pytest
import torch

import moelab
from moelab import bench

RUN = {"device": "a card", "rates": {"bytes_per_s": 6e6, "flops_per_s": 96e6}}  # 1 µs an expert, or 16 rows


def cost(ids, rows):
    routing = moelab.Routing(ids, torch.ones(ids.shape))
    schedule = moelab.tile_schedule(routing, num_experts=4, hidden=1, width=1, tile_rows=rows)
    return bench.tile_cost(schedule, hidden=1, width=1, results=RUN)


def test_a_cost_by_hand():
    ids = torch.tensor([[0]] * 17 + [[2], [-1]])
    short, tall, nothing = cost(ids, 4), cost(ids, 32), cost(ids[-1:], 4)
    assert (short.tiles, short.padding, short.best_us, short.worst_us) == (6, 0.25, 2, 6)
    assert (tall.best_us, tall.worst_us) == (4, 4) and repr(tall) == "4 µs on a card, by the model"
    assert (nothing.padding, nothing.worst_us) == (0, 0)


@pytest.mark.parametrize("skew", [0, 0.5, 1])
def test_skewed_loads_follow_zipfs_law(skew):
    ids = bench.skewed_ids(20_000, num_experts=8, top_k=2, skew=skew)
    want = torch.arange(1.0, 9) ** -skew
    torch.testing.assert_close(ids.flatten().bincount() / ids.numel(), want / want.sum(), atol=0.006, rtol=0)
    assert (ids[:, 0] != ids[:, 1]).all()


def test_bad_arguments():
    for wrong in ({"skew": -1}, {"skew": "high"}, {"top_k": 9}):
        with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
            bench.skewed_ids(4, **{"num_experts": 8, "top_k": 2, "skew": 1} | wrong)
    with pytest.raises(TypeError, match="tile_schedule"):
        bench.tile_cost(RUN, hidden=1, width=1)
