"""A backward that is missing is a limit. One that is broken is a failure."""

import pytest
import torch

from moelab.testing import check_experts, check_routing, experts_cases
from tests.testing import kernels as k
from tests.testing.test_reports import QUICK, Mine


@torch.library.custom_op("moelab_tests::opaque", mutates_args=())
def opaque(t: torch.Tensor) -> torch.Tensor:
    return t.clone()


class ForwardOnly(torch.autograd.Function):
    forward = staticmethod(lambda ctx, t: t.clone())


@pytest.mark.parametrize(
    "last_step",
    [
        opaque,
        ForwardOnly.apply,
        torch.Tensor.detach,
        lambda y: y + 0 * torch.heaviside(y, y),
        lambda y: torch.mul(y, 1, out=torch.empty_like(y)),
        lambda y: torch.from_numpy(y.numpy()),
        lambda y: torch.from_dlpack(y.__dlpack__()),
        lambda y: y * torch.inference_mode()(torch.ones_like)(y),
    ],
)
def test_code_that_was_not_written_for_autograd_is_at_a_limit(last_step):
    def forward_only(*inputs):
        return last_step(k.sound(*inputs))

    report = check_experts(forward_only, **QUICK, only=["plain", "gradients", "gradients: few tokens"])
    assert list(report.verdicts.values()) == ["pass", "limit", "not run"]
    (twin,) = experts_cases(**QUICK, only="gradients: few tokens")
    assert twin.run(forward_only).verdict == "limit"


@pytest.mark.parametrize("change", [lambda g: g.no_such_thing, lambda g: g.view(7, -1), lambda g: g[:, :1]])
def test_a_backward_that_raises_fails(change):
    def experts(*inputs):
        return k.with_gradient(k.sound(*inputs), change)

    only = ("gradients", "gradients: few tokens")
    for fn in (experts, Mine(experts)):
        report = check_experts(fn, **QUICK, only=only)
        assert report.failed == only and "skip='gradients*'" in report["gradients"].detail
    assert check_routing(
        lambda z, top_k: k.router(k.with_gradient(z, change), top_k), only="gradients"
    ).failed


@pytest.mark.parametrize("wrap", [lambda fn: fn, Mine], ids=["function", "backend"])
def test_a_missing_gradient_excuses_no_other(wrap):
    def frozen(x, gate_up, down, ids, weights):
        return k.sound(x, gate_up.detach(), down.detach(), ids, weights)

    def wrong_for_one_token(x, *rest):
        return frozen(k.with_gradient(x, lambda g: 2 * g if len(g) == 1 else g), *rest)

    def raises_for_one_token(x, *rest):
        return frozen(k.with_gradient(x, lambda g: g + 0 * g[1]), *rest)

    report = check_experts(wrap(frozen), **QUICK, only="gradients*")
    assert not report.failed and "not run" not in report.verdicts.values()
    for name in ("gradients", "gradients: tile edges", "gradients: held result"):
        assert report[name].detail == "The other gradients are right, but none reaches gate_up, down."
    for fn in (wrong_for_one_token, raises_for_one_token):
        report = check_experts(wrap(fn), **QUICK, only=["gradients", "gradients: few tokens"])
        assert list(report.verdicts.values()) == ["limit", "fail"]
