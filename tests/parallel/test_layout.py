import itertools
import random

import numpy as np
import pytest
import torch

from moelab.parallel import WorkspaceLayout

DEEPSEEK = {"ranks": 8, "max_tokens": 2048, "hidden": 7168, "top_k": 8, "dtype": torch.bfloat16}


def test_offsets_are_tensorrt_llm_s():
    layout = WorkspaceLayout(**DEEPSEEK)
    assert layout.nbytes == 471_171_456
    assert {name: region.offset for name, region in layout.regions().items()} == {
        "epoch": 0,
        "local_token_counter": 4,
        "send_counters": 8,
        "recv_counters": 40,
        "dispatch_flags": 128,
        "combine_flags": 256,
        "topk_target_ranks": 384,
        "topk_send_indices": 180_608,
        "activations": 360_832,
        "expert_ids": 235_241_856,
        "weights": 235_766_144,
        "combine": 236_290_432,
    }
    assert WorkspaceLayout(**DEEPSEEK, eplb_experts=256).nbytes == 471_171_456 + 8 * 256 * 4
    assert WorkspaceLayout(**DEEPSEEK, extra_bytes=3).nbytes == 471_171_456 + 8 * 2048 * 3


def test_payloads_follow_the_step_and_metadata_stays():
    layout = WorkspaceLayout(**DEEPSEEK)
    one = layout.regions(1)
    assert [one[name].offset - 360_832 for name in ("activations", "expert_ids", "weights", "combine")] == [
        0,
        114_688,
        114_944,
        115_200,
    ]
    assert one["topk_send_indices"] == layout.regions()["topk_send_indices"]
    nvfp4 = layout.regions(1, activations=(3584, torch.uint8), scales=(448, torch.float8_e4m3fn))
    assert nvfp4["expert_ids"].offset - nvfp4["activations"].offset == 8 * 4032


def test_regions_never_overlap_and_views_share_memory():
    pick = random.Random(0)
    for _ in range(100):
        sizes = {name: pick.randint(1, 22) for name in ("ranks", "max_tokens", "hidden", "top_k")}
        dtype = pick.choice([torch.float16, torch.float32, torch.float64])
        layout = WorkspaceLayout(**sizes, dtype=dtype, extra_bytes=135, eplb_experts=pick.randint(0, 3))
        regions = layout.regions(pick.randint(0, layout.max_tokens), scales=(7, torch.uint8)).values()
        assert all(r.offset % 128 == 0 for r in regions if "counter" not in r.name)
        assert all(a.offset + a.nbytes <= b.offset for a, b in itertools.pairwise(regions))
        memory = torch.zeros(layout.nbytes, dtype=torch.uint8)
        for number, region in enumerate(regions, 1):
            region.view(memory).fill_(number)
        assert all((region.view(memory) == number).all() for number, region in enumerate(regions, 1))


def test_numpy_sizes_do_not_overflow():
    sizes = {"ranks": 64, "max_tokens": 8192, "hidden": 7168, "top_k": 8}
    narrow = WorkspaceLayout(**{name: np.int32(size) for name, size in sizes.items()}, dtype=torch.float32)
    assert narrow.nbytes == WorkspaceLayout(**sizes, dtype=torch.float32).nbytes > 2**34


def test_the_notebook_table_has_every_region():
    layout = WorkspaceLayout(**DEEPSEEK)
    table = layout._repr_html_()
    assert "471,171,456" in table
    assert all(f"<td>{r.name}</td><td>{r.offset:,}</td>" in table for r in layout.regions().values())


@pytest.mark.parametrize(
    "change", [{"ranks": 65}, {"top_k": 23}, {"max_tokens": 0}, {"hidden": 2.0}, {"dtype": "bf16"}], ids=str
)
def test_bad_sizes_are_named(change):
    with pytest.raises((ValueError, TypeError), match=f"{next(iter(change))} must"):
        WorkspaceLayout(**DEEPSEEK | change)


def test_a_step_that_cannot_fit_says_what_would():
    layout = WorkspaceLayout(**DEEPSEEK)
    with pytest.raises(ValueError, match="between 0 and 2048, got 2049"):
        layout.regions(2049)
    with pytest.raises(ValueError, match="extra_bytes=132"):
        layout.regions(1, scales=(1, torch.float32))
    assert "scales" in WorkspaceLayout(**DEEPSEEK, extra_bytes=132).regions(scales=(1, torch.float32))
