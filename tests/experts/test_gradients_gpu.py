"""What only a GPU shows of the backward: the wide tiles, races, graph capture and offsets past 2^31."""

import pytest
import torch

from moelab import Routing, run_experts
from moelab.bench.timing import waits_for_host
from tests.experts.gradients import PER_EXPERT, assert_near, assert_same_bits, exact, gradients, with_leaves
from tests.experts.problems import error, problem, transposed

pytestmark = pytest.mark.gpu
BF16 = {"device": "cuda", "dtype": torch.bfloat16}
GPT_OSS = {"activation": "swiglu_clamped", "bias": True, "interleaved": True}


def rows(args, part):
    return args | {"x": args["x"][part], "routing": Routing(*(t[part] for t in args["routing"]))}


def usual(T, **options):
    """One shape for most tests, so that they share their compiled kernels."""
    args = problem(T, 32, 8, 2048, 768, **BF16 | options)
    return args, torch.randn_like(args["x"])


def skew(args):
    """Zipf's loads, with every fifth expert empty, one expert of one row, and skipped pairs."""
    ids, E = args["routing"].ids, len(args["down"])
    loads = 1 / torch.arange(1.0, E + 1, device="cuda")
    loads[::5] = 0
    ids.copy_(torch.multinomial(loads.expand(len(ids), E), ids.shape[1]))
    ids[1::7, 0] = -1
    ids[0, 0] = 5


@pytest.mark.parametrize(
    ("backend", "size", "options"),
    [
        pytest.param("triton", (4099, 32, 8, 2048, 768), {}, id="wide"),
        pytest.param("triton", (4099, 32, 8, 2048, 768), {"dtype": torch.float16}, id="fp16"),
        pytest.param("triton", (600, 32, 8, 2048, 768), {}, id="150-rows-an-expert"),
        pytest.param("triton", (32, 32, 8, 2048, 768), {}, id="8-rows-an-expert"),
        pytest.param("dense", (600, 32, 8, 2048, 768), {}, id="dense"),
        pytest.param("triton", (3001, 16, 4, 2880, 2880), GPT_OSS, id="gpt-oss"),
        pytest.param("triton", (3001, 16, 4, 1024, 1856), {"activation": "relu2", "bias": True}, id="relu2"),
        pytest.param("triton", (3001, 16, 4, 1001, 333), {"activation": "geglu"}, id="odd"),
        pytest.param("triton", (3001, 8, 2, 528, 8192), {}, id="widest-experts"),
    ],
)
def test_error_is_no_more_than_the_references_own_and_bits_repeat(backend, size, options):
    args = problem(*size, **BF16 | options)
    if options is GPT_OSS:
        args |= {name: transposed(args[name]) for name in ("gate_up", "down")}
    grad = torch.randn_like(args["x"])
    for skewed in (False, True):
        if skewed:
            skew(args)
        got, want = gradients(args, grad, backend=backend), exact(args, grad)
        theirs = gradients(args, grad, backend="reference")
        for name in want:
            assert error(got[name], want[name]) <= 1.1 * error(theirs[name], want[name]), (name, skewed)
        if options is GPT_OSS:  # a pre-activation that rounds across a clamp gains or loses its whole slope
            want = {name: want[name] for name in ("weights", "down", "down_bias")}
        assert_near({name: got[name] for name in want}, want, grad.dtype)
    for _ in range(50):
        assert_same_bits(gradients(args, grad, backend=backend), got)


@pytest.mark.parametrize("backend", ["triton", "dense"])
def test_a_tokens_invariant_gradients_do_not_depend_on_its_batch(backend):
    args, grad = usual(2000)
    options = {"names": ["x", "weights"], "backend": backend, "batch_invariant": True}
    whole = gradients(args, grad, **options)
    assert_near(whole, exact(args, grad, options["names"]))
    assert_same_bits(gradients(args, grad, **options, max_tokens=700), whole)
    for part in (slice(0, 1), slice(1744, 2000)):
        alone = gradients(rows(args, part), grad[part], **options)
        assert_same_bits(alone, {name: g[part] for name, g in whole.items()})


@pytest.mark.parametrize(("backend", "T"), [("triton", 32), ("triton", 4099), ("dense", 600)])
def test_a_step_never_waits_for_the_host_and_fits_one_graph(backend, T):
    args, grad = usual(T)
    gradients(args, grad, backend=backend)
    assert not waits_for_host(lambda: gradients(args, grad, backend=backend))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = gradients(args, grad, backend=backend)
    for experts in (32, 20, 32):  # experts fall empty, and fill again
        args["x"].normal_()
        args["routing"].ids.random_(-1, experts)
        graph.replay()
        assert_near(got, exact(args, grad), grad.dtype)


@pytest.mark.parametrize("T", [32, 4099])
def test_layers_back_to_back_see_each_others_gradients(T, monkeypatch):
    """Kernels start before their predecessors end, so a missing wait shows only when nothing lies between."""
    monkeypatch.undo()
    args, grad = usual(T)

    def chain(pause):
        given, leaves = with_leaves(args, ["x"])
        x = given["x"]
        for _ in range(3):
            x = run_experts(**given | {"x": x})
            x.register_hook(lambda _: pause())
        return torch.autograd.grad(x, leaves["x"], grad)[0]

    want, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = chain(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(got, want) and got.any()


@pytest.mark.parametrize(
    ("T", "K", "H", "I"),
    [
        pytest.param(40_000, 8, 7168, 64, id="rows-of-H"),
        pytest.param(40_000, 8, 64, 7168, id="pre-activations"),
        pytest.param(310_000, 1, 7168, 64, id="x-and-its-gradient"),
    ],
)
def test_rows_past_2_to_the_31(T, K, H, I):
    """Only the last tokens have a gradient, and only they use the last expert, so they sort last too."""
    args, last = problem(T, 16, K, H, I, **BF16, bias=True), slice(-64, None)
    args["routing"].ids.clamp_(max=14)[last, 0] = 15
    grad = torch.zeros_like(args["x"])
    grad[last].normal_()
    got = gradients(args, grad)
    assert not got["x"][:-64].any() and not got["weights"][:-64].any()
    got = {name: g if name in PER_EXPERT else g[last] for name, g in got.items()}
    assert_near(got, exact(rows(args, last), grad[last]))


def test_matrices_past_2_to_the_31():
    args = problem(70, 130, 2, 4096, 4096, **BF16)
    args["routing"].ids.copy_(torch.tensor([129, 128]))
    grad = torch.randn_like(args["x"])
    got, top = gradients(args, grad), {name: args[name][128:] for name in ("gate_up", "down")}
    assert not any(got[name][:128].any() for name in top)
    local = args | top | {"routing": Routing(args["routing"].ids - 128, args["routing"].weights)}
    assert_near(got | {name: got[name][128:] for name in top}, exact(local, grad))
