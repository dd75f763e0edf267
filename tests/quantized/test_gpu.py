"""What only a GPU shows: its FP8 and packed 16-bit instructions, real shapes, races and graph capture."""

import pytest
import torch

from moelab import Routing, run_experts
from moelab.experts.quantized_op import quantize_tokens
from tests.experts import problems
from tests.quantized.oracles import FORMATS, RECIPES, assert_right, oracle, pack, quantized_problem

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("poisoned_scratch")]
BF16 = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    ("backend", "T"), [*(("triton", T) for T in (1, 32, 70, 300, 3001)), ("dense", 7), ("dense", 150)]
)
def test_the_error_is_that_of_bf16_and_bits_repeat(recipe, backend, T):
    args = quantized_problem(recipe, T, 16, 4, 2048, 256, **BF16, bias=True)
    args["routing"].ids[1::3, 0] = -1
    got, want = run_experts(**args, backend=backend), oracle(**args)
    assert_right(got, args, want)
    plain = args | {name: args[name].dequantize(torch.bfloat16) for name in ("gate_up", "down")}
    if T > 1:  # one token's few changed codes are a matter of luck
        assert problems.error(got, want) < 1.7 * problems.error(
            run_experts(**plain), problems.oracle(**plain)
        )
    assert all(torch.equal(run_experts(**args, backend=backend), got) for _ in range(20))


@pytest.mark.parametrize("T", [5, 2000])
@pytest.mark.parametrize(
    ("recipe", "H", "I", "options"),
    [
        ("mxfp4", 2880, 2880, {"activation": "swiglu_clamped", "bias": True, "interleaved": True}),
        ("fp8_block", 2880, 2880, {"activation": "swiglu_clamped", "bias": True, "interleaved": True}),
        ("fp8_block", 1001, 333, {}),
        ("fp8_block", 2048, 8192, {}),
        ("fp8+static", 2048, 1280, {"activation": "relu2"}),
        ("nvfp4", 1040, 208, {"dtype": torch.float16}),
        ("mxfp4", 512, 512, {"dtype": torch.float16}),
        ("nvfp4", 1024, 512, {"dtype": torch.float32}),
        ("", 1024, 512, {"down_recipe": "fp8_block"}),
    ],
)
def test_layouts_and_dtypes_on_the_large_tiles(T, recipe, H, I, options):
    args = quantized_problem(recipe, T, 8, 2, H, I, **BF16 | options)
    args["routing"].ids[:, 1] = 5  # a hot expert, and repeats
    assert_right(run_experts(**args), args)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_every_code_and_scale_is_unpacked_exactly(format, dtype):
    """One-hot activations read `down` out, a column a token."""
    eye = torch.eye(256, device="cuda", dtype=dtype)
    down = pack(eye[None], format, None)
    down.values.random_(256)
    down.scales.view(torch.uint8).random_(*((0, 127) if format == "nvfp4" else (105, 140)))
    if format == "nvfp4":
        down.global_scale.fill_(0.5)
    routing = Routing(torch.zeros_like(eye[:, :1], dtype=torch.int32), torch.ones_like(eye[:, :1]))
    got = run_experts(eye, routing, eye[None], down, activation="relu2")
    assert torch.equal(got, down.dequantize(dtype)[0].T)


@pytest.mark.parametrize("recipe", ["nvfp4+activations", "mxfp8", "fp8+static", "fp8_block"])
def test_millions_of_tokens_codes_are_the_cpus(recipe):
    x = torch.randn(4096, 2048).mul_(torch.randn(4096, 1).exp()).bfloat16()
    matrices = pack(torch.ones(1, 2048), recipe, 7.0)
    want = quantize_tokens(x, matrices, False)
    for ours, codecs in zip(quantize_tokens(x.cuda(), matrices.cuda(), True), want, strict=True):
        assert ours is codecs is None or torch.equal(ours.view(torch.uint8).cpu(), codecs.view(torch.uint8))


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8_block", "nvfp4+activations"])
@pytest.mark.parametrize("T", [1, 32, 300])
def test_captured_layers_back_to_back_follow_new_inputs(recipe, T, monkeypatch):
    """Kernels start before their predecessors end, so a missing wait shows only when nothing lies between."""
    monkeypatch.undo()
    args = quantized_problem(recipe, T, 16, 4, 2048, 256, **BF16, bias=True)

    def chain(pause):
        x = args["x"]
        for _ in range(6):
            x = run_experts(**args | {"x": x})
            pause()
        return x

    chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = chain(lambda: None)
    for _ in range(10):
        args["x"].normal_()
        args["routing"].ids.random_(-1, 16)
        graph.replay()
        assert torch.equal(got, chain(torch.cuda.synchronize))


@pytest.mark.parametrize("backend", ["triton", "dense"])
@pytest.mark.parametrize("format", FORMATS)
def test_no_matrix_is_unpacked_into_memory(format, backend):
    args = quantized_problem(format, 7, 16, 4, 2048, 256, **BF16, bias=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run_experts(**args, backend=backend)
    assert torch.cuda.max_memory_allocated() - before < 2 * args["gate_up"].shape[1:].numel()  # one, in bf16


@pytest.mark.parametrize("recipe", ["mxfp4", "fp8_block"])
@pytest.mark.parametrize("T", [1500, 4000, 20_000])
@pytest.mark.parametrize(("H", "I"), [(128, 1024), (1024, 128), (256, 160), (256, 256)])
def test_products_of_one_or_two_steps_at_every_tile_height(recipe, T, H, I):
    """The compiler removes a loop of one step, so it builds a kernel of another form."""
    args = quantized_problem(recipe, T, 128, 2, H, I, **BF16)
    some = args | {
        "x": args["x"][:: T // 100],
        "routing": Routing(*(t[:: T // 100] for t in args["routing"])),
    }
    assert_right(run_experts(**args)[:: T // 100], some)


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8_block"])
def test_weights_past_2_to_the_31(recipe):
    args = quantized_problem(recipe, 70, 2, 2, 4096, 4096, **BF16)
    args |= {name: args[name][torch.arange(2 * 130) % 2] for name in ("gate_up", "down")}
    for backend, T in (("triton", 5), ("triton", 70), ("dense", 5)):
        routing = Routing(args["routing"].ids[:T] + 258, args["routing"].weights[:T])
        own = args | {"x": args["x"][:T], "routing": routing}
        assert_right(run_experts(**own, backend=backend), own)


@pytest.mark.parametrize("recipe", ["nvfp4", "fp8_block"])
@pytest.mark.parametrize(("T", "K", "H", "I"), [(310_000, 1, 7168, 128), (155_000, 2, 128, 7168)])
def test_rows_past_2_to_the_31(recipe, T, K, H, I):
    args = quantized_problem(recipe, T, 2, K, H, I, **BF16)
    last = args | {"x": args["x"][-64:], "routing": Routing(*(part[-64:] for part in args["routing"]))}
    assert_right(run_experts(**args)[-64:], last)
