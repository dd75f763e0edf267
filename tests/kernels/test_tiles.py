import random

import pytest

from moelab.kernels.device import H100, Device
from moelab.kernels.experts import tiles
from moelab.kernels.quantized.tiles import LOOPS, quantized_tiling

DEVICES = [H100, Device(80, 108, 166912), Device(89, 128, 101376)]


@pytest.mark.parametrize("plan", [tiles.inference_tiling, tiles.dense_tiling])
def test_token_counts_share_a_few_tiles(plan):
    plans = [plan(tiles.Shape(T, 8, 128, 2048, 768), H100) for T in [*range(1, 5000), 10**6]]
    assert len({(p.path, p.up, p.down) for p in plans}) <= 8


@pytest.mark.parametrize("plan", [tiles.inference_tiling, tiles.dense_tiling])
def test_an_invariant_plan_ignores_the_token_count(plan):
    assert len({plan(tiles.Shape(T, 8, 128, 2048, 768), H100, True) for T in range(1, 9000, 7)}) == 1


def test_only_deep_and_busy_gemms_keep_their_tiles_whole():
    def halves(*shape):
        plan = tiles.sorted_tiling(tiles.Shape(*shape), H100)
        assert plan.up.specialized and plan.down.specialized
        return plan.up.half, plan.down.half

    assert halves(8192, 2, 8, 4096, 14336) == (False, False)
    assert halves(1100, 2, 8, 4096, 14336) == halves(8192, 8, 64, 2048, 1024) == (True, True)
    assert halves(32768, 8, 256, 7168, 256) == (False, True)


def test_plans_are_consistent_for_any_shape():
    draw = random.Random(0)
    for _ in range(3000):
        T, E, H, I = (int(2 ** draw.uniform(0, 14)) for _ in range(4))
        shape, device = (
            tiles.Shape(T, draw.randint(1, 20), E, H, I, draw.choice([2, 4])),
            draw.choice(DEVICES),
        )
        plan = tiles.inference_tiling(shape, device)
        assert plan.up.block_m == plan.down.block_m  # both projections read one table of tiles
        assert plan.path != "unsorted" or plan.up.block_m >= T
        assert plan.path == "matvec" or min(plan.up.block_k, plan.down.block_k) >= 16
        assert 1 <= tiles.dense_tiling(shape, device).splits <= E


def test_quantised_plans_are_specialised_only_where_those_kernels_can_run():
    draw, seen = random.Random(0), set()
    for _ in range(3000):
        T, E, H, I = int(2 ** draw.uniform(0, 14)), *(2 ** draw.randint(3, 9) * n for n in (1, 24, 12))
        shape, tma = tiles.Shape(T, draw.randint(1, 8), E, H, I, draw.choice([2, 2, 4])), draw.random() < 0.8
        formats, invariant = draw.choices(["", *LOOPS], k=2), draw.random() < 0.2
        plan = quantized_tiling(shape, tuple(formats), H100, invariant, False, tma)
        assert plan.up.block_m == plan.down.block_m and plan.up.specialized == plan.down.specialized
        if plan.up.specialized:
            loop = LOOPS[formats[0]]
            assert tma and not invariant and shape.itemsize == 2 and loop == LOOPS[formats[1]]
            assert loop == "unpack" or I % 128 == 0  # or a piece would straddle two block scales
            assert loop == "fp8" or min(H, I) > 128  # or the loop has one step, and is miscompiled
            seen.add((loop, plan.up.block_m))
    assert seen == {("unpack", 16), ("unpack", 64), ("unpack", 128), ("fp8", 128)}
