"""The warp-specialised kernels, forced onto small problems whose experts end at every edge of a tile."""

import pytest
import torch

from moelab import Routing, run_experts
from moelab.kernels.device import properties
from moelab.kernels.experts import tiles
from moelab.kernels.experts.tiles import BackwardTiling, Tile, Tiling
from tests.experts import gradients, problems
from tests.quantized import oracles

launch = pytest.importorskip("moelab.kernels.launch")
pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_scratch")]
LOADS = [0, 1, 16, 17, 32, 33, 63, 64, 65, 0, 128, 129, 192, 193] * 3 + [2600]  # more tiles than SMs
GPT_OSS = {"activation": "swiglu_clamped", "bias": True, "interleaved": True}
RELU2 = {"activation": "relu2", "bias": True}


@pytest.fixture
def launched(device, monkeypatch):
    """The names of the kernels that run."""
    if properties(device).capability != 90:
        pytest.skip("needs a Hopper GPU")
    names, call = [], launch.Launcher.__call__
    monkeypatch.setattr(
        launch.Launcher, "__call__", lambda own, *args: (names.append(own.kernel.__name__), call(own, *args))
    )
    return names


def loaded(make, H, I, **options):
    """A problem with those loads and a few skipped pairs, three pairs to a token."""
    ids = torch.repeat_interleave(torch.arange(len(LOADS)), torch.tensor(LOADS))
    ids = torch.cat([ids, torch.full((9 - len(ids) % 3,), -1)])
    ids = ids[torch.randperm(len(ids))].view(-1, 3).cuda()
    args = make(len(ids), len(LOADS), 3, H, I, **{"device": "cuda", "dtype": torch.bfloat16} | options)
    return args | {"routing": Routing(ids, args["routing"].weights)}


@pytest.fixture(params=[True, False], ids=["half", "whole"])
def plain_tiles(request, monkeypatch):
    tile = Tile(128, 256, 64, 8, 4, group_m=8, half=request.param, specialized=True)
    monkeypatch.setattr(tiles, "sorted_tiling", lambda *_: Tiling("sorted", tile, tile))
    monkeypatch.setattr(tiles, "inference_tiling", tiles.sorted_tiling)
    monkeypatch.setattr(tiles, "backward_tiling", lambda *_: BackwardTiling(*[tile] * 4))


@pytest.mark.usefixtures("plain_tiles")
@pytest.mark.parametrize(
    ("H", "I", "transposed", "options"),
    [
        pytest.param(336, 272, False, {"bias": True}, id="ragged-columns"),
        pytest.param(16, 16, False, {"dtype": torch.float16}, id="one-step"),
        pytest.param(336, 272, True, {"activation": "geglu"}, id="transposed-gate-first"),
        pytest.param(336, 272, True, GPT_OSS | {"activation": "swiglu"}, id="transposed-interleaved"),
        pytest.param(336, 272, False, RELU2, id="ungated"),
    ],
)
def test_results_and_gradients(H, I, transposed, options, launched):
    args = loaded(problems.problem, H, I, **options)
    if transposed:
        args |= {name: problems.transposed(args[name]) for name in ("gate_up", "down")}
    got, grad = run_experts(**args), torch.randn_like(args["x"])
    problems.assert_right(got, args)
    assert launched.count("hopper_gemm") == 2
    first = gradients.check(args, "triton", grad)
    assert launched.count("hopper_down_backward") == 1 and launched.count("hopper_weight_grad") == 2
    for _ in range(30):  # which SM draws a tile varies
        assert torch.equal(run_experts(**args), got)
        gradients.assert_same_bits(gradients.gradients(args, grad), first)


@pytest.mark.usefixtures("plain_tiles")
def test_rows_that_are_misaligned_or_all_one_and_some_gradients_alone(launched):
    args = loaded(problems.problem, 336, 272, bias=True)
    args["x"] = torch.nn.functional.pad(args["x"], (1, 2))[:, 1:-2]
    problems.assert_right(run_experts(**args), args)
    gradients.check(args, "triton", torch.randn_like(args["x"][:1]).expand_as(args["x"]))
    gradients.check(args, "triton", names=["weights", "down"])
    args["routing"].ids.fill_(-1)
    assert not any(g.any() for g in gradients.gradients(args, args["x"]).values())
    assert "grouped_gemm" not in launched


@pytest.mark.usefixtures("plain_tiles")
def test_matrices_that_tma_cannot_read_take_the_plain_kernel(launched):
    args = loaded(problems.problem, 336, 272)
    args["gate_up"] = torch.nn.functional.pad(args["gate_up"], (0, 4))[..., :-4]
    problems.assert_right(run_experts(**args), args)
    assert [name for name in launched if name.endswith("gemm")] == ["grouped_gemm", "hopper_gemm"]


@pytest.mark.parametrize(
    ("recipe", "tile", "H", "I", "options"),
    [
        ("mxfp4", Tile(16, 256, 128, 4, 4, maxnreg=80), 352, 384, {}),  # it permutes the activations
        ("nvfp4", Tile(64, 256, 128, 4, 4), 352, 384, {"dtype": torch.float16, "bias": True}),
        ("mxfp4", Tile(128, 256, 128, 4, 4), 352, 160, GPT_OSS),
        ("nvfp4", Tile(16, 256, 128, 4, 4), 352, 384, RELU2),
        ("nvfp4+activations", Tile(16, 256, 128, 4, 4, maxnreg=80), 352, 160, {}),
        ("mxfp4", Tile(16, 256, 128, 4, 4, maxnreg=80), 352, 160, GPT_OSS),
        ("mxfp8", Tile(64, 256, 128, 4, 4), 352, 160, {"down_recipe": "mxfp4"}),
        ("fp8_block", Tile(128, 256, 128, 4, 4), 336, 256, {"bias": True}),
        ("fp8_block", Tile(128, 256, 128, 4, 4), 336, 384, GPT_OSS),
        ("fp8+static", Tile(128, 256, 128, 4, 4), 336, 384, RELU2 | {"down_recipe": "fp8_block"}),
        ("fp8+static", Tile(128, 256, 128, 4, 4), 336, 256, {"dtype": torch.float16}),
    ],
)
def test_quantised_matrices(recipe, tile, H, I, options, launched, monkeypatch):
    args = loaded(lambda *sizes, **more: oracles.quantized_problem(recipe, *sizes, **more), H, I, **options)
    tiling = Tiling("sorted", *[tile._replace(specialized=True)] * 2)
    monkeypatch.setattr("moelab.kernels.quantized.forward.quantized_tiling", lambda *_: tiling)
    oracles.assert_right(got := run_experts(**args), args)
    assert sum(name.startswith("hopper") for name in launched) == 2
    assert all(torch.equal(run_experts(**args), got) for _ in range(30))
