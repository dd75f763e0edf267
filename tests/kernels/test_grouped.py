"""The tiles that only large batches get, forced onto a problem small enough for the interpreter."""

import pytest
import torch

import moelab
from moelab.kernels.device import properties
from moelab.kernels.experts import tiles
from moelab.kernels.experts.tiles import Tile, Tiling
from tests.experts.problems import assert_right, problem

pytest.importorskip("triton")


@pytest.mark.parametrize(("activation", "permute"), [("swiglu", False), ("relu2", False), ("swiglu", True)])
@pytest.mark.parametrize(
    "tile",
    [
        pytest.param(Tile(32, 32, 16, 4, 3, half=True), id="half"),
        pytest.param(Tile(32, 64, 16, 4, 3, swap_ab=True), id="swapped"),
        pytest.param(Tile(16, 32, 16, 4, 3, group_m=2), id="groups-with-a-short-last-one"),
        pytest.param(Tile(64, 256, 32, 8, 4, persistent=True), id="persistent-two-stores"),
        pytest.param(Tile(64, 256, 32, 8, 3, persistent=True), id="persistent-one-store"),
    ],
)
def test_tile(device, tile, activation, permute, monkeypatch):
    if tile.swap_ab and properties(device).capability != 90:
        pytest.skip("only Hopper gets this tile")
    H, I = (272, 144) if tile.persistent else (48, 48)
    args = problem(70, 3, 1, H, I, device=device, dtype=torch.float16, activation=activation)
    args["routing"].ids[:, 0] = torch.tensor([0] * 37 + [2] * 31 + [1, -1])[torch.randperm(70)]
    monkeypatch.setattr(tiles, "inference_tiling", lambda *_: Tiling("sorted", tile, tile, permute=permute))
    assert_right(moelab.run_experts(**args, backend="triton"), args)
