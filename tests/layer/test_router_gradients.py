"""Every preset's gradient against float64 autograd on a formula that never sees a masked logit."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from moelab.balancing import drop_over_capacity, switch_loss, z_loss
from torch.testing import assert_close

import moelab
from moelab.layer.presets import PRESETS

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered:RuntimeWarning")
SCORES = {"softmax": torch.exp, "sigmoid": torch.sigmoid, "sqrt_softplus": lambda z: F.softplus(z).sqrt()}
CASES = [
    (name, backend, None)
    for name, preset in PRESETS.items()
    for backend in {"top_k": ["reference", "triton"], "sparse_mixer": ["reference"]}.get(preset.method, [])
] + [("sqrt_softplus", backend, False) for backend in ("reference", "triton")]  # the form that no preset has


def weights_by_hand(router, z, chosen):
    """One token: `z` maps each expert with a finite logit to that logit, and `chosen` are among them."""
    if router.preset == "phimoe":
        weights = []
        for e in chosen:
            rivals = [v for v in z.values() if z[e] - v <= 0.02 * max(abs(v), z[e])]
            weights.append(z.pop(e).exp() / sum(v.exp() for v in rivals))
        return weights
    scores = {e: SCORES[router.score](v) for e, v in z.items()}
    among = chosen if router.normalize else z if router.score == "softmax" else ()
    return [router.scale * scores[e] / (sum(scores[f] for f in among) or 1) for e in chosen]


@pytest.mark.parametrize(("preset", "backend", "normalize"), CASES)
def test_gradients_with_masked_and_extreme_logits(preset, backend, normalize, device):
    router = moelab.Router(4, 8, 3, preset=preset, normalize=normalize, backend=backend, device=device)
    if router.selection_bias is not None:
        router.selection_bias.normal_(std=0.2)
    logits, grad = torch.randn(7, 8), torch.randn(7, 3)
    logits[1, ::2] = -inf
    logits[2, 2:] = -inf  # fewer than K are left
    logits[3], logits[4] = -inf, nan
    logits[5] -= 200  # every score underflows in fp32
    logits[6] = 5 + logits[6] / 20  # close rivals
    exact = logits.double().requires_grad_()

    ids, weights = router.select(logits.requires_grad_().to(device))
    weights.backward(grad.to(device))
    total = 0
    for row, chosen, factors in zip(exact, ids.tolist(), grad, strict=True):
        finite = {e: v for e, v in enumerate(row) if v.isfinite()}
        live = {e: factor for e, factor in zip(chosen, factors, strict=True) if e in finite}
        total += sum(w * f for w, f in zip(weights_by_hand(router, finite, live), live.values(), strict=True))
    total.backward()
    assert exact.grad.abs().max() > 0.01
    assert_close(logits.grad.double(), exact.grad, rtol=1e-4, atol=1e-5)


def test_round_robin_has_no_gradient():
    assert not moelab.Router(4, 8, 3, preset="round_robin")(torch.randn(2, 4)).weights.requires_grad


@pytest.mark.parametrize("preset", ["mixtral", "olmoe", "phimoe"])  # one for each way of weighing
def test_a_compiled_router_has_no_scatter_for_inductor_to_misplace(preset):
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func

    ops, router, logits = set(), moelab.Router(4, 4, 2, preset=preset), torch.randn(9, 4)
    logits[0, 1:] = -inf

    def note(graph, _):
        ops.update(str(node.target) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    def loss(z):
        return drop_over_capacity(router.select(z), 4).weights.square().sum()

    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend=aot_autograd(fw_compiler=note))
    assert_close(*(torch.autograd.grad(f(logits.requires_grad_()), logits) for f in (compiled, loss)))
    assert any("softmax_backward" in op for op in ops) and not any("scatter" in op for op in ops)


@pytest.mark.gpu  # CI has no time for Inductor
@pytest.mark.parametrize("where", ["cpu", "cuda"])
def test_inductor_keeps_the_tasks_gradient_beside_both_losses(where):
    layer, x = moelab.MoE(8, 4, 4, 2, device=where), torch.randn(64, 8, device=where)

    def loss():
        logits = layer.router.logits(x)
        routing = layer.router.select(logits)
        return layer(x, routing).square().sum() + switch_loss(logits, routing) + z_loss(logits)

    torch.compiler.reset()
    runs = torch.compile(loss, fullgraph=True), loss
    assert_close(*(torch.autograd.grad(run(), list(layer.parameters())) for run in runs))
