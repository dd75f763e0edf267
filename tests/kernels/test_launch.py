"""A warm launch skips Triton's dispatch, so it must notice for itself whatever needs another variant."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

import moelab  # noqa: E402
from moelab.kernels.launch import Launcher  # noqa: E402
from tests.experts.problems import assert_right, problem, transposed  # noqa: E402

BF16 = {"device": "cuda", "dtype": torch.bfloat16}
PATHS = pytest.mark.parametrize("T", [1, 8, 300])


@triton.jit
def scaled_copy(source, out, stride, count, factor, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(source + at * stride, at < count) * factor, at < count)


def unaligned(t):
    return torch.empty(t.numel() + 1, dtype=t.dtype, device=t.device)[1:].view(t.shape).copy_(t)


@pytest.fixture
def slow_launches(monkeypatch):
    """The kernels that go through Triton's own dispatch."""
    seen, run = [], triton.JITFunction.run
    monkeypatch.setattr(
        triton.JITFunction, "run", lambda self, *a, **k: seen.append(self) or run(self, *a, **k)
    )
    return seen


def test_one_launcher_follows_address_alignment_stride_size_and_dtype(device):
    launch = Launcher(scaled_copy, torch.empty(0, device=device).device, factor=3, BLOCK=512)
    for _ in range(2):
        for dtype in (torch.float32, torch.float16, torch.int64):
            for start, stride, count in ((0, 1, 1024), (1, 1, 1024), (0, 2, 1024), (0, 1, 1001), (0, 16, 1)):
                source = torch.randint(100, (4096,), device=device).to(dtype)[start::stride][:count]
                out = torch.zeros(1024, dtype=dtype, device=device)
                launch(2, source, out, stride, count)
                assert torch.equal(out[:count], 3 * source) and not out[count:].any()


@pytest.mark.gpu
@PATHS
def test_warm_experts_follow_their_tensors(T):
    args = problem(T, 32, 4, 256, 128, **BF16, bias=True)
    ids, weights = args["routing"]
    changes = [{name: unaligned(t)} for name, t in args.items() if isinstance(t, torch.Tensor)]
    changes += [{name: transposed(args[name])} for name in ("x", "gate_up", "down")]
    changes += [{"x": torch.randn(T, 259, **BF16)[:, :256]}, {"gate_up": -args["gate_up"]}]
    changes += [{"routing": moelab.Routing(ids.int(), weights.bfloat16())}, {"down_bias": None}]
    changes += [{name: t.half() for name, t in args.items() if isinstance(t, torch.Tensor)}]
    for change in [{}, *changes, *changes]:
        assert_right(moelab.run_experts(**args | change), args | change)


@pytest.mark.gpu
@PATHS
def test_another_stream_and_other_threads(T):
    args = problem(T, 32, 4, 256, 128, **BF16)
    want, side = moelab.run_experts(**args), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        x = torch.zeros_like(args["x"])
        torch.cuda._sleep(10**8)  # a launch on the default stream would read the zeros
        got = moelab.run_experts(**args | {"x": x.copy_(args["x"])})
    side.synchronize()
    assert torch.equal(got, want)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, want) for y in pool.map(lambda _: moelab.run_experts(**args), range(200)))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_gpu_that_is_not_the_current_one():
    for index in (0, 1, 0, 1):
        args = problem(300, 32, 4, 256, 128, device=f"cuda:{index}", dtype=torch.bfloat16)
        assert_right(moelab.run_experts(**args), args)


@pytest.mark.gpu
def test_new_token_counts_stay_off_tritons_dispatch_and_nothing_is_held(slow_launches):
    layer = moelab.MoE(256, 128, 32, 4, **BF16)

    def step(tokens):
        y = layer(torch.randn(tokens, 256, **BF16, requires_grad=True))
        y.sum().backward()
        moelab.sample(y.detach().repeat(1, 20), top_p=0.9, seed=tokens, offset=tokens)

    for tokens in range(400, 416):  # every remainder, since Triton tells multiples of 16 apart
        step(tokens)
    slow_launches.clear()
    for tokens in range(416, 480):
        step(tokens)
    assert not slow_launches
    held = [weakref.ref(p) for p in layer.parameters()]
    layer = None
    gc.collect()
    assert not any(ref() is not None for ref in held)
