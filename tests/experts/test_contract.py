"""Argument checks, the choice of backend, users' own backends and the scheduler."""

import os
import subprocess
import sys

import pytest
import torch

import moelab
from moelab import Routing, run_experts
from tests.experts.problems import TOLERANCE, assert_right, error, oracle, problem


@pytest.fixture
def args():
    return problem(7, 4, 2, 16, 8, device="cpu")


class Spy(moelab.Backend):
    def __init__(self):
        self.chunks = []

    def run_moe(self, x, scales, routing, weights, *, out=None):
        self.chunks.append(len(x))
        *fields, dtype = weights
        assert dtype is None  # only quantised experts need it
        return oracle(x if scales is None else x * scales, routing, *fields)


def test_the_tolerance_fails_one_dropped_pair():
    args = problem(500, 4, 2, 16, 8, device="cpu")
    want = oracle(**args)
    args["routing"].ids[0, 0] = -1
    assert error(oracle(**args), want) > max(TOLERANCE.values())


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"x": [[1.0]]}, TypeError, "x must be a torch.Tensor, got list"),
        ({"x": torch.ones(1, 7, 16)}, ValueError, r"x must have shape \[T, H\], got \[1, 7, 16\]"),
        ({"x": torch.ones(6, 16)}, ValueError, r"routing.ids must have shape \[6, K\], got \[7, 2\]"),
        ({"x": torch.ones(7, 16).half()}, TypeError, "x must have the experts' dtype, torch.float32"),
        ({"down": torch.ones(4, 8, 16)}, ValueError, r"down must have shape \[E, 16, I\]"),
        ({"down": torch.ones(0, 16, 8)}, ValueError, "at least 1"),
        ({"down": torch.ones(4, 16, 8, device="meta")}, ValueError, "down must be on cpu"),
        ({"activation": "relu2"}, ValueError, r"gate_up must have shape \[4, 8, 16\], got \[4, 16, 16\]"),
        ({"activation": "gelu"}, ValueError, "activation must be one of .*'gelu'"),
        ({"down_bias": torch.ones(16)}, ValueError, r"down_bias must have shape \[4, 16\]"),
        ({"routing": (1, 2)}, TypeError, "routing must be a moelab.Routing"),
        ({"routing": Routing(torch.ones(7, 2), torch.ones(7, 2))}, TypeError, "routing.ids must have dtype"),
        ({"routing": Routing(torch.ones(7, 2).int(), torch.ones(7, 3))}, ValueError, "routing.weights"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
        ({"backend": Spy}, TypeError, "an instance of moelab.Backend"),
        ({"interleaved": "false"}, TypeError, "interleaved must be True or False, got str"),
        ({"max_tokens": 0}, ValueError, "max_tokens must be at least 1, got 0"),
        ({"backend": Spy(), "batch_invariant": True}, ValueError, "'Spy' cannot run .*batch_invariant"),
    ],
)
def test_bad_arguments(args, change, kind, message):
    with pytest.raises(kind, match=message):
        run_experts(**args | change)


@pytest.mark.parametrize("backend", ["triton", "dense"])
def test_a_named_backend_says_why_it_cannot_run(backend, device):
    with pytest.raises(ValueError, match="float64"):
        run_experts(**problem(2, 2, 1, 16, 16, device=device, dtype=torch.float64), backend=backend)
    if device.type == "cpu":
        with pytest.raises(ValueError, match="interpreter computes bf16 wrongly"):
            run_experts(**problem(2, 2, 1, 16, 16, device=device, dtype=torch.bfloat16), backend=backend)


@pytest.mark.parametrize("backend", ["triton", "dense"])
def test_too_many_pairs_are_refused_before_any_work(backend, device):
    args, T = problem(1, 2, 2, 16, 16, device=device), 1 << 29
    args |= {"x": args["x"].expand(T, -1), "routing": Routing(*(t.expand(T, -1) for t in args["routing"]))}
    with pytest.raises(ValueError, match=r"under 2\^30, got 1073741824: .*max_tokens"):
        run_experts(**args, backend=backend)


def test_import_is_light_and_a_cpu_user_is_told_about_the_interpreter():
    pytest.importorskip("triton")
    script = """
import sys, torch, moelab
print(sorted({"triton", "transformers", "matplotlib", "ipywidgets"} & set(sys.modules)))
routing = moelab.Routing(torch.zeros(1, 1).int(), torch.ones(1, 1))
moelab.run_experts(torch.ones(1, 1), routing, torch.ones(1, 2, 1), torch.ones(1, 1, 1), backend="triton")
"""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout == "[]\n"
    assert "ValueError" in done.stderr and "TRITON_INTERPRET=1" in done.stderr


@pytest.mark.parametrize(("cap", "chunks"), [(None, [7]), (7, [7]), (6, [4, 3]), (3, [3, 2, 2])])
def test_a_users_backend_gets_even_chunks(args, cap, chunks):
    spy = Spy()
    assert_right(run_experts(**args, backend=spy, max_tokens=cap), args)
    assert spy.chunks == chunks


def test_a_users_backend_gets_its_own_quantised_input(args):
    class Scaled(Spy):
        def quantize_input(self, x, weights):
            scales = x.abs().amax(1, keepdim=True)
            return x / scales, scales

    assert_right(run_experts(**args, backend=Scaled()), args)


def test_a_users_backend_without_gradients_runs_forward_and_refuses_backward(args):
    class Raw(Spy):
        run_moe = torch.no_grad()(Spy.run_moe)

    args["down"].requires_grad_()
    y = run_experts(**args, backend=Raw())
    assert_right(y, args)
    with pytest.raises(RuntimeError, match="'Raw' has no gradients"):
        y.sum().backward()


def test_a_users_backend_may_refuse_and_must_keep_the_shape(args):
    class Picky(Spy):
        def can_implement(self, x, weights):
            return "needs H = 4096"

    class Short(Spy):
        def run_moe(self, x, scales, routing, weights, *, out=None):
            return x[1:]

    with pytest.raises(ValueError, match="'Picky' cannot run this call: needs H = 4096"):
        run_experts(**args, backend=Picky())
    with pytest.raises(ValueError, match=r"run_moe must have shape \[7, 16\], got \[6, 16\]"):
        run_experts(**args, backend=Short())


def test_tile_schedule_by_hand():
    routing = Routing(torch.tensor([[2, 0], [2, -1], [0, 2]]), torch.ones(3, 2))
    schedule = moelab.tile_schedule(routing, num_experts=3, hidden=16, width=16, tile_rows=2)
    assert [part.tolist() for part in schedule] == [
        [1, 4, 0, 2, 5],
        [0, 2, 2],
        [0, 2, 4],
        [2, 4, 5],
        [2, 2, 2],
    ]


def test_tile_schedule_halves_a_short_last_tile():
    routing = Routing(torch.tensor([0] * 130 + [1] * 65)[:, None], torch.ones(195, 1))
    assert moelab.tile_schedule(routing, num_experts=2, hidden=16, width=16).height.tolist() == [128, 64, 128]
