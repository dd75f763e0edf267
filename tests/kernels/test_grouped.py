"""The tiles that only large batches get, forced onto a problem small enough for the interpreter."""

import pytest
import torch

import moelab
from moelab.kernels.device import properties
from moelab.kernels.experts import tiles
from moelab.kernels.experts.tiles import Tile, Tiling
from tests.experts.problems import assert_right, problem

pytest.importorskip("triton")


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize(
    "tile",
    [
        pytest.param(Tile(32, 32, 16, 4, 3, half=True), id="half"),
        pytest.param(Tile(32, 64, 16, 4, 3, swap_ab=True), id="swapped"),
        pytest.param(Tile(16, 32, 16, 4, 3, group_m=2), id="groups-with-a-short-last-one"),
    ],
)
def test_tile(device, tile, activation, monkeypatch):
    if tile.swap_ab and properties(device).capability != 90:
        pytest.skip("only Hopper gets this tile")
    args = problem(70, 3, 1, 48, 48, device=device, dtype=torch.float16, activation=activation)
    args["routing"].ids[:, 0] = torch.tensor([0] * 37 + [2] * 31 + [1, -1])[torch.randperm(70)]
    monkeypatch.setattr(tiles, "inference_tiling", lambda *_: Tiling("sorted", tile, tile))
    assert_right(moelab.run_experts(**args, backend="triton"), args)
