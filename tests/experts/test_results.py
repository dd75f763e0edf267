"""Every backend against float64, at token counts that reach each of the grouped backend's paths."""

import random

import pytest
import torch

import moelab
from moelab import Routing, run_experts, tiles
from tests.experts.problems import (
    TOLERANCE,
    assert_right,
    error,
    every_other,
    oracle,
    problem,
    sliced,
    transposed,
)

pytestmark = pytest.mark.parametrize("backend", ["reference", "triton", "dense"])
paths = pytest.mark.parametrize("T", [1, 5, 70], ids=["matvec", "unsorted", "sorted"], indirect=True)
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


@pytest.fixture
def T(request, device, monkeypatch):
    """The interpreter pays by the token, so there 6 tokens take the path and the tiles of a larger batch."""
    tokens = request.param
    if device.type == "cuda" or tokens <= 6:
        return tokens
    for name in ("plan_grouped", "plan_dense"):
        plan = getattr(tiles, name)
        monkeypatch.setattr(
            tiles, name, lambda s, *a, plan=plan, **k: plan(s._replace(tokens=tokens), *a, **k)
        )
    return 6


@pytest.mark.parametrize("T", [1, 5, 70])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(backend, device, T, dtype):
    args = problem(T, 3, 2, 48, 32, device=device, dtype=dtype)
    assert_right(run_experts(**args, backend=backend), args)


@paths
@pytest.mark.parametrize("activation", ["swiglu", "geglu", "geglu_tanh", "swiglu_clamped", "relu2"])
def test_activations_with_biases(backend, device, T, activation):
    args = problem(T, 2, 2, 16, 16, device=device, activation=activation, bias=True)
    assert_right(run_experts(**args, backend=backend), args)


@pytest.mark.parametrize(
    ("T", "E", "K", "H", "I"),
    [
        pytest.param(1, 1, 1, 1, 1, id="all-ones"),
        pytest.param(2, 17, 3, 7, 5, id="two-tokens-odd-widths"),
        pytest.param(1, 2, 2, 3, 1100, id="matvec-takes-several-steps"),
        pytest.param(3, 11, 2, 33, 17, id="fewer-pairs-than-experts"),
        pytest.param(64, 3, 3, 33, 65, id="largest-unsorted-and-K-is-E"),
        pytest.param(65, 5, 2, 65, 33, id="smallest-sorted"),
        pytest.param(2, 19, 17, 8, 8, id="K-above-16"),
        pytest.param(129, 1, 1, 16, 16, id="one-row-past-a-tile"),
    ],
)
def test_shapes(backend, device, T, E, K, H, I):
    args = problem(T, E, K, H, I, device=device)
    assert_right(run_experts(**args, backend=backend), args)


@pytest.mark.parametrize("case", range(6))
def test_random_problems(backend, device, case):
    draw = random.Random(case)
    T, E, K = draw.choice([1, 2, 9, 40, 90]), draw.randint(1, 6), draw.randint(1, 4)
    args = problem(T, E, 1, draw.randint(4, 40), draw.randint(4, 40), device=device, bias=case % 2)
    ids = torch.randint(-1, E + 1, (T, K), device=device)
    ids[0, 0] = 0
    args["routing"] = Routing(ids, torch.rand(T, K, device=device))
    assert_right(run_experts(**args, backend=backend), args)


@pytest.mark.parametrize(("T", "K"), [(0, 2), (3, 0)])
def test_nothing_to_do(backend, device, T, K):
    args = problem(T, 4, K, 16, 16, device=device)
    assert torch.equal(run_experts(**args, backend=backend), torch.zeros(T, 16, device=device))


@paths
def test_ids_that_name_no_expert_are_skipped_whatever_their_weight(backend, device, T):
    args = problem(T, 4, 1, 16, 16, device=device, bias=True)
    ids = torch.tensor([2, -1, 4, (1 << 32) + 1], device=device).repeat(T, 1)
    shares = torch.tensor([1, 0, torch.nan, torch.inf], device=device).repeat(T, 1)
    args["routing"] = Routing(ids, shares)
    assert_right(run_experts(**args, backend=backend), args)
    args["routing"] = Routing(torch.full_like(ids, -1), shares)
    assert not run_experts(**args, backend=backend).any()


@paths
def test_repeated_ids_add(backend, device, T):
    args = problem(T, 3, 3, 16, 16, device=device, bias=True)
    args["routing"].ids[:, 2] = args["routing"].ids[:, 0]
    assert_right(run_experts(**args, backend=backend), args)


@paths
def test_an_unused_expert_may_hold_nan(backend, device, T):
    args = problem(T, 3, 2, 16, 16, device=device)
    args["routing"].ids.copy_(torch.tensor([2, 0]))
    want = oracle(**args)
    args["gate_up"][1] = args["down"][1] = torch.nan
    assert error(run_experts(**args, backend=backend), want) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("T", [2, 5, 70], indirect=True)
@pytest.mark.parametrize("activation", ["swiglu_clamped", "relu2"])
def test_a_nan_token_stays_nan_and_alone(backend, device, T, activation):
    args = problem(T, 16 if T == 2 else 2, 2, 16, 16, device=device, activation=activation)
    want = oracle(**args)
    args["x"][0, 3] = torch.nan
    got = run_experts(**args, backend=backend)
    assert got[0].isnan().all()
    assert error(got[1:], want[1:]) < TOLERANCE[torch.float32]


@paths
@pytest.mark.parametrize("dtype", [torch.int32, torch.uint8, torch.int8])
def test_narrow_ids_and_half_precision_routing_weights(backend, device, T, dtype):
    args = problem(T, 3, 2, 16, 16, device=device)
    args["routing"] = Routing(args["routing"].ids.to(dtype), args["routing"].weights.half())
    assert_right(run_experts(**args, backend=backend), args)


@paths
@pytest.mark.parametrize("view", [sliced, every_other, transposed])
def test_strided_inputs(backend, device, T, view):
    args = problem(T, 2, 2, 16, 16, device=device, bias=True)
    views = {name: view(t) for name, t in args.items() if isinstance(t, torch.Tensor)}
    views["routing"] = Routing(*map(view, args["routing"]))
    assert_right(run_experts(**views, backend=backend), args)


@paths
@pytest.mark.parametrize("view", [torch.clone, transposed, sliced])
def test_interleaved_rows_as_gpt_oss_stores_them(backend, device, T, view):
    args = problem(T, 2, 2, 16, 40, device=device, activation="swiglu_clamped", bias=True, interleaved=True)
    args |= {name: view(args[name]) for name in ("gate_up", "down")}
    assert_right(run_experts(**args, backend=backend), args)


@pytest.mark.parametrize("K", [1, 2])
def test_weighting_the_input(backend, device, K):
    args = problem(5, 3, K, 16, 16, device=device)
    ids, shares = args["routing"].ids, torch.rand(5, K, device=device)
    want = sum(
        oracle(
            **args | {"x": args["x"] * shares[:, [k]], "routing": Routing(ids[:, [k]], shares[:, :1] ** 0)}
        )
        for k in range(K)
    )
    got = run_experts(**args | {"routing": Routing(ids, shares)}, backend=backend, weight_input=True)
    assert error(got, want) < TOLERANCE[torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
def test_invariant_bits_do_not_depend_on_the_batch_or_the_chunks(backend, device, dtype):
    size = (256, 8, 8, 512, 256) if device.type == "cuda" else (70, 2, 2, 32, 16)
    args = problem(*size, device=device, dtype=dtype)
    options = {"backend": backend, "batch_invariant": True}
    whole = run_experts(**args, **options)
    assert_right(whole, args)
    assert torch.equal(run_experts(**args, **options, max_tokens=30), whole)
    for t in (0, 69):
        alone = {"x": args["x"][[t]], "routing": Routing(*(part[[t]] for part in args["routing"]))}
        assert torch.equal(run_experts(**args | alone, **options), whole[[t]])


def test_autocast_computes_in_its_dtype(backend, device):
    args = problem(5, 3, 2, 16, 16, device=device)
    with torch.autocast(device.type, torch.float16):
        got = moelab.run_experts(**args, backend=backend)
    assert got.dtype == torch.float16
    assert error(got, oracle(**args)) < 2 * TOLERANCE[torch.float16]  # the operands were rounded too
