"""Quantised experts on every backend. In the interpreter the sizes are the least that take each path."""

import pytest
import torch

import moelab
from moelab import Quantized, Routing, quantize, run_experts
from moelab.experts.quantized_op import quantize_tokens
from moelab.kernels.experts.tiles import Tile, Tiling
from moelab.weights import ExpertWeights
from tests.quantized.oracles import RECIPES, assert_right, oracle, pack, quantized_problem

pytestmark = pytest.mark.usefixtures("poisoned_scratch")
backends = pytest.mark.parametrize("backend", ["reference", "triton", "dense"])
recipes = pytest.mark.parametrize("recipe", RECIPES)


@recipes
@pytest.mark.parametrize(("backend", "T"), [("reference", 40), ("triton", 3), ("triton", 33), ("dense", 3)])
def test_every_format_on_every_path(device, recipe, backend, T):
    args = quantized_problem(recipe, T, 2, 2, 160, 32, device=device, bias=True)
    args["routing"].ids[0, 0], args["routing"].ids[1] = -1, 1  # no expert, and one twice
    assert_right(run_experts(**args, backend=backend), args)


@recipes
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_the_reference_in_each_dtype(recipe, dtype):
    args = quantized_problem(recipe, 9, 3, 2, 64, 160, device="cpu", dtype=dtype)
    assert_right(run_experts(**args), args)


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8_block"])
def test_the_tolerance_fails_another_recipe(recipe):
    args = quantized_problem(recipe, 9, 2, 2, 64, 64, device="cpu", dtype=torch.bfloat16)
    other = args["down"].dequantize(torch.bfloat16)  # in FP8, with unquantised activations
    other = quantize(other, "mxfp4") if recipe == "nvfp4" else other
    with pytest.raises(AssertionError):
        assert_right(run_experts(**args | {"down": other}), args)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize(
    ("up", "down", "H", "I", "options"),
    [
        ("mxfp4", "mxfp4", 96, 96, {"activation": "swiglu_clamped", "interleaved": True, "bias": True}),
        ("fp8_block", "fp8_block", 32, 144, {"activation": "geglu", "interleaved": True}),
        ("fp8_block", "fp8_block", 131, 133, {}),  # a block holds gate and up rows, and nothing is aligned
        ("nvfp4", "nvfp4", 16, 256, {"activation": "relu2"}),  # the activations are stored shuffled
        ("", "nvfp4", 20, 256, {}),
        ("fp8+static", "", 32, 20, {}),
        ("mxfp4", "fp8_block", 32, 20, {}),
    ],
)
def test_layouts_and_mixtures(device, backend, up, down, H, I, options):
    args = quantized_problem(
        up, 3, 2, 1, H, I, down_recipe=down, device=device, dtype=torch.float16, **options
    )
    args["x"] = args["x"].T.contiguous().T
    assert_right(run_experts(**args, backend=backend), args)


@pytest.mark.parametrize(
    ("recipe", "tile", "I"),
    [
        ("fp8_block", Tile(128, 256, 128, 8, 4, half=True), 256),  # it quantises the activations itself
        ("fp8+static", Tile(128, 256, 128, 8, 4), 80),
        ("fp8_block", Tile(128, 128, 128, 8, 3, half=True, maxnreg=128), 80),
        ("nvfp4", Tile(128, 128, 128, 8, 3, half=True), 80),
    ],
)
def test_the_tiles_of_large_batches(device, recipe, tile, I, monkeypatch):
    kernels = pytest.importorskip("moelab.kernels.quantized.forward")
    args = quantized_problem(recipe, 70, 2, 1, 144, I, device=device, dtype=torch.float16)
    args["routing"].ids[:, 0] = torch.tensor([0] * 65 + [1] * 5)
    monkeypatch.setattr(kernels, "quantized_tiling", lambda *_: Tiling("sorted", tile, tile))
    assert_right(run_experts(**args, backend="triton"), args)


@backends
@pytest.mark.parametrize("recipe", ["nvfp4", "fp8"])
def test_gate_and_up_with_their_own_global_scales(device, backend, recipe):
    args = quantized_problem("", 3, 2, 2, 32, 16, device=device)
    args["gate_up"] = Quantized.stack(
        [(quantize(w[:16], recipe), quantize(9 * w[16:], recipe)) for w in args["gate_up"]]
    )
    assert_right(run_experts(**args, backend=backend), args)


@pytest.mark.parametrize(
    "recipe", ["nvfp4+activations", "mxfp4+activations", "mxfp8", "fp8+static", "fp8_block"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_kernel_quantises_tokens_to_the_codecs_bits(device, recipe, dtype):
    pytest.importorskip("triton")
    exponents = (-44, 37) if dtype == torch.float32 else (-8, 4)
    x = (torch.randn(41, 321) * torch.logspace(*exponents, 41)[:, None]).to(device, dtype)[:, 1:]
    x[0], x[1], x[2] = 0.0, -0.0, torch.arange(-160, 160) / 8  # the last has many ties
    matrices = pack(torch.ones(1, 320, device=device), recipe, 7.0)
    for ours, codecs in zip(*(quantize_tokens(x, matrices, kernel) for kernel in (True, False)), strict=True):
        assert ours is codecs is None or torch.equal(ours.view(torch.uint8), codecs.view(torch.uint8))


@backends
def test_a_dead_expert_with_tiny_scales_gives_finite_zeros(device, backend):
    """flashinfer #2595"""
    args = quantized_problem("fp8_block", 4, 2, 1, 32, 16, device=device)
    args["routing"].ids[:, 0] = torch.tensor([0, 1, 0, 1])
    args["gate_up"].scales[1] = args["down"].scales[1] = 1e-24
    got = run_experts(**args, backend=backend)
    assert got[1::2].abs().max() < 1e-30
    assert_right(got[::2], args, oracle(**args)[::2])


@backends
@pytest.mark.parametrize("recipe", ["fp8_block", "nvfp4+activations", "mxfp8"])
def test_stale_rows_and_their_scales_spoil_no_others(device, backend, recipe):
    """vllm #38148: 5 rows among 128, as in a workspace whose other slots are empty."""
    args = quantized_problem(recipe, 128 if backend != "dense" else 16, 2, 1, 32, 32, device=device)
    args["routing"].ids[5:] = -1
    weights = ExpertWeights(args["gate_up"], args["down"], dtype=torch.float32)
    chosen = moelab.experts.backends.BACKENDS[backend]()
    values, scales = chosen.quantize_input(args["x"], weights)
    values.view(torch.uint8)[5:] = scales.view(torch.uint8)[5:] = 255
    assert_right(chosen.run_moe(values, scales, args["routing"], weights), args)


@pytest.mark.parametrize("backend", ["reference", "triton"])
@recipes
def test_a_nan_stays_with_its_token_and_huge_tokens_stay_finite(device, backend, recipe):
    args = quantized_problem(recipe, 4, 1, 1, 32, 32, device=device)
    args["x"][2] = 0
    want = oracle(**args)
    args["x"][0, 3] = torch.nan
    args["x"][1] *= 1e6  # far past any static scale
    got = run_experts(**args, backend=backend)
    assert got[0].isnan().all() and got[1].isfinite().all()
    assert_right(got[2:], args, want[2:])


@backends
@pytest.mark.parametrize("recipe", ["fp8", "nvfp4+activations"])
def test_batches_and_chunks_change_no_token(device, backend, recipe):
    args = quantized_problem(recipe, 5, 2, 1, 32, 16, device=device)
    whole = run_experts(**args, backend=backend, batch_invariant=True)
    assert torch.equal(run_experts(**args, backend=backend, batch_invariant=True, max_tokens=3), whole)
    empty = args | {"x": args["x"][:0], "routing": Routing(*(part[:0] for part in args["routing"]))}
    assert run_experts(**empty, backend=backend).shape == (0, 32)


@pytest.mark.parametrize(
    ("backend", "recipe"), [("reference", "fp8+static"), ("triton", "nvfp4+activations")]
)
def test_it_compiles_whole(device, backend, recipe):
    args = quantized_problem(recipe, 3, 2, 1, 32, 16, device=device, bias=True)
    compiled = torch.compile(run_experts, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(**args, backend=backend), run_experts(**args, backend=backend))
    torch.compiler.reset()


def test_autocast_chooses_the_dtype():
    args = quantized_problem("mxfp4", 9, 2, 2, 32, 32, device="cpu", bias=True)
    with torch.autocast("cpu", torch.bfloat16):
        got = run_experts(**args)
    cast = {name: args[name].bfloat16() for name in ("x", "gate_up_bias", "down_bias")}
    assert torch.equal(got, run_experts(**args | cast))


def test_a_users_backend_gets_the_packed_matrices():
    class Unpacks(moelab.Backend):
        def run_moe(self, x, scales, routing, weights, *, out=None):
            return run_experts(x, routing, *(w.dequantize(weights.dtype) for w in weights[:2]))

    args = quantized_problem("nvfp4", 9, 2, 2, 32, 32, device="cpu")
    assert_right(run_experts(**args, backend=Unpacks()), args)


def test_bad_matrices():
    args = quantized_problem("fp8", 3, 2, 1, 32, 16, device="cpu")
    for change, message in [
        ({"down": args["down"].values}, "as a moelab.Quantized"),
        ({"gate_up": args["gate_up"][:1]}, r"gate_up must have shape \[2, 32, 32\]"),
        ({"down": args["down"][:].to("meta")}, "down must be on cpu"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            run_experts(**args | change)
