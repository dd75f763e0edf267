"""What only a GPU shows: real shapes, races, graph capture and offsets past 2^31."""

import pytest
import torch
import torch.nn.functional as F

from moelab import Routing, run_experts
from tests.experts.problems import assert_right, error, oracle, problem, transposed

pytestmark = pytest.mark.gpu
BF16 = {"device": "cuda", "dtype": torch.bfloat16}
backends = pytest.mark.parametrize("backend", ["triton", "dense"])
TOKENS = [1, 2, 7, 32, 64, 90, 300, 600, 3001]  # with 32 experts and top-8, every path


def last_rows(args, count):
    return args | {"x": args["x"][-count:], "routing": Routing(*(part[-count:] for part in args["routing"]))}


def torch_loop(x, routing, gate_up, down, **_):
    """What torch alone gives in the same dtype, with an fp32 sum."""
    out = torch.zeros_like(x, dtype=torch.float32)
    for e in range(len(down)):
        token, k = (routing.ids == e).nonzero(as_tuple=True)
        gate, up = F.linear(x[token], gate_up[e]).chunk(2, dim=1)
        out[token] += F.linear(F.silu(gate) * up, down[e]) * routing.weights[token, k, None]
    return out.to(x.dtype)


@backends
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("T", TOKENS)
def test_error_is_no_more_than_torchs_own_and_bits_repeat(backend, dtype, T):
    args = problem(T, 32, 8, 1024, 512, device="cuda", dtype=dtype)
    got, want = run_experts(**args, backend=backend), oracle(**args)
    assert error(got, want) <= 1.1 * error(torch_loop(**args), want)
    assert all(torch.equal(run_experts(**args, backend=backend), got) for _ in range(50))


@pytest.mark.parametrize("T", [1, 32, 300, 600, 3001])
@pytest.mark.parametrize("kind", ["gpt-oss", "relu2", "geglu", "odd", "transposed", "narrow", "deep"])
def test_layouts_on_the_large_tiles(T, kind):
    H, I, options = {
        "gpt-oss": (720, 720, {"activation": "swiglu_clamped", "bias": True, "interleaved": True}),
        "relu2": (1024, 464, {"activation": "relu2", "bias": True}),
        "geglu": (1024, 512, {"activation": "geglu"}),
        "odd": (1001, 333, {}),
        "transposed": (1024, 512, {}),
        "deep": (2048, 1088, {"bias": True}),
        "narrow": (1040, 256, {"bias": True}),
    }[kind]
    args = problem(T, 32, 8, H, I, **BF16, **options)
    if kind in ("gpt-oss", "transposed"):
        args |= {name: transposed(args[name]) for name in ("gate_up", "down")}
    args["routing"].ids[1::3, 0] = -1
    args["routing"].ids[:, 1] = 5  # a hot expert, and repeats
    assert_right(run_experts(**args), args)


@backends
@pytest.mark.parametrize("T", [1, 32, 300, 3001])
def test_a_captured_graph_follows_new_inputs(backend, T):
    args = problem(T, 32, 8, 1024, 512, **BF16)
    run_experts(**args, backend=backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run_experts(**args, backend=backend)
    for _ in range(3):
        args["x"].normal_()
        args["routing"].ids.random_(-1, 32)
        graph.replay()
        assert_right(out, args)


@pytest.mark.parametrize("T", [1, 32, 300])
def test_layers_back_to_back_see_each_others_results(T, monkeypatch):
    """Kernels start before their predecessors end, so a missing wait shows only when nothing lies between."""
    monkeypatch.undo()
    args = problem(T, 32, 8, 1024, 512, **BF16, bias=True)

    def chain(pause):
        x = args["x"]
        for _ in range(8):
            x = run_experts(**args | {"x": x})
            pause()
        return x

    want, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(got, want)


@pytest.mark.parametrize(
    ("backend", "T", "E", "K", "H", "I"),
    [
        pytest.param("triton", 310_000, 2, 1, 7168, 16, id="x-and-result"),
        pytest.param("triton", 40_000, 8, 8, 64, 7168, id="activations"),
        pytest.param("dense", 40_000, 8, 2, 64, 7168, id="dense-activations"),
        pytest.param("dense", 310_000, 2, 1, 7168, 16, id="dense-x-and-result"),
    ],
)
def test_rows_past_2_to_the_31(backend, T, E, K, H, I):
    args = problem(T, E, K, H, I, **BF16)
    assert_right(run_experts(**args, backend=backend)[-64:], last_rows(args, 64))


@pytest.mark.parametrize("H", [4096, 4099], ids=["descriptors", "pointers"])
def test_weights_past_2_to_the_31(H):
    args = problem(70, 130, 2, H, 4096, **BF16)
    args["routing"].ids.copy_(torch.tensor([129, 128]))
    top = {"gate_up": args["gate_up"][128:], "down": args["down"][128:]}
    for T in (1, 5, 70):
        part = last_rows(args, T)
        local = part | top | {"routing": Routing(part["routing"].ids - 128, part["routing"].weights)}
        for backend in ("triton", "dense"):
            assert_right(run_experts(**part, backend=backend), local)


def test_the_widest_experts():
    args = problem(2001, 4, 2, 528, 8192, **BF16)
    args["routing"].ids[::7, 1] = -1
    assert_right(run_experts(**args), args)


def test_thousands_of_experts():
    args = problem(200, 3000, 4, 32, 16, **BF16)
    assert_right(run_experts(**args), args)


def test_auto_says_when_it_falls_back():
    args = problem(3, 2, 2, 16, 16, device="cuda", dtype=torch.float64)
    with pytest.warns(UserWarning, match="reference backend: .*float64"):
        assert_right(run_experts(**args), args)
