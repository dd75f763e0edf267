"""A problem's gradients by name, and their check against float64 autograd on the reference."""

import pytest
import torch

from moelab import Routing, run_experts
from tests.experts.problems import TOLERANCE, error

PER_EXPERT = ("gate_up", "down", "gate_up_bias", "down_bias")
NAMES = ("x", "weights", *PER_EXPERT)

# "dense" has the backward of "triton" after one more product, so the slow interpreter runs it in few tests.
DENSE_ON_GPU = pytest.param("dense", marks=pytest.mark.gpu)
every_backend = pytest.mark.parametrize("backend", ["reference", "triton", "dense"])
backends = pytest.mark.parametrize("backend", ["reference", "triton", DENSE_ON_GPU])


def with_leaves(args, names=NAMES, dtype=None):
    """`args` on fresh tensors with the same strides, and those of them, by name, that require gradients."""
    given = args | {"weights": args["routing"].weights}
    tensors = {name: given[name].detach().to(dtype) for name in NAMES if given[name] is not None}
    leaves = {name: t.requires_grad_() for name, t in tensors.items() if name in names}
    routing = Routing(args["routing"].ids, tensors.pop("weights"))
    return args | tensors | {"routing": routing}, leaves


def gradients(args, grad, names=NAMES, run=run_experts, dtype=None, **options):
    args, leaves = with_leaves(args, names, dtype)
    y = run(**args | options)
    return dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad.to(y.dtype)), strict=True))


def exact(args, grad, names=NAMES):
    return gradients(args, grad, names, dtype=torch.float64, backend="reference")


def assert_near(got, want, dtype=None):
    """Each gradient is judged whole, and each expert's alone. What must be zero must be exactly so."""
    assert got.keys() == want.keys()
    tolerance = 2 * TOLERANCE[dtype or next(iter(got.values())).dtype]
    for name, ours in got.items():
        right = want[name]
        assert ours.shape == right.shape, name
        assert not ours[(right == 0) if name == "weights" else ~right.flatten(1).any(1)].any(), name
        parts = zip(ours, right, strict=True) if name in PER_EXPERT else [(ours, right)]
        for number, (part, right_part) in enumerate(parts):
            assert not right_part.any() or error(part, right_part) < tolerance, (name, number)


def check(args, backend, grad=None, names=NAMES):
    grad = torch.randn_like(args["x"]) if grad is None else grad
    got = gradients(args, grad, names, backend=backend)
    assert_near(got, exact(args, grad, names), args["x"].dtype)
    return got


def assert_same_bits(got, want):
    assert got.keys() == want.keys()
    for name in want:
        assert torch.equal(got[name], want[name]), name
