"""What `moelab.testing` does not try: the shapes at which our kernels change path, and the options."""

import random

import pytest
import torch

import moelab
from moelab import Routing, run_experts
from tests.experts.problems import (
    TOLERANCE,
    assert_right,
    error,
    oracle,
    problem,
)

pytestmark = pytest.mark.parametrize("backend", ["reference", "triton", "dense"])
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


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
def test_invariant_bits_do_not_depend_on_the_chunks(backend, device, dtype):
    size, cap = ((256, 8, 8, 512, 256), 30) if device.type == "cuda" else ((5, 2, 2, 32, 16), 4)
    args = problem(*size, device=device, dtype=dtype, backend=backend, batch_invariant=True)
    assert torch.equal(run_experts(**args, max_tokens=cap), run_experts(**args))


def test_autocast_computes_in_its_dtype(backend, device):
    args = problem(5, 3, 2, 16, 16, device=device)
    with torch.autocast(device.type, torch.float16):
        got = moelab.run_experts(**args, backend=backend)
    assert got.dtype == torch.float16
    assert error(got, oracle(**args)) < 2 * TOLERANCE[torch.float16]  # the operands were rounded too
