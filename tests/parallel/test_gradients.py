"""Gradients through virtual ranks, against the single-rank layer's. Real ranks' are in trained.py."""

import copy
import gc
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moelab
from moelab import Routing
from moelab.experts.backends import Reference
from moelab.parallel import AllToAll, simulate
from tests.experts.problems import oracle
from tests.parallel.layers import (
    PLACEABLE,
    VALID,
    VARIANTS,
    Fp8,
    H,
    Lazy,
    Untracked,
    assert_same,
    draw_row,
    make_inputs,
    make_layer,
    poison,
)

pytestmark = pytest.mark.usefixtures("poisoned_scratch")
every_combination = pytest.mark.parametrize(("mode", "comm"), VALID)


@pytest.fixture(autouse=True)
def poisoned_workspace(monkeypatch):
    """Before every dispatch, those of the backward pass too."""
    dispatch = AllToAll.dispatch
    monkeypatch.setattr(AllToAll, "dispatch", lambda self, *a, **k: poison([self]) or dispatch(self, *a, **k))


def compare(layer, mode, comm, counts, wrap=lambda run: run, tolerance=2e-5, routings=None, **options):
    """Every rank's output gets a gradient of its own, in TEP and TTP too."""
    inputs = [x.requires_grad_() for x in make_inputs(layer, mode, counts)]
    seeds = [torch.randn_like(x) for x in inputs]
    leaves = [
        t for t in (*inputs, *layer.parameters(), *(r.weights for r in routings or ())) if t.requires_grad
    ]

    def gradients(outputs):
        for leaf in leaves:
            leaf.grad = None
        sum((y * seed).sum() for y, seed in zip(outputs, seeds, strict=True)).backward()
        return [leaf.grad for leaf in leaves]

    def run(*xs):
        return tuple(simulate(layer, xs, mode=mode, comm=comm, routings=routings, **options).outputs)

    wanted = gradients([layer(*own) for own in zip(inputs, routings or [None] * len(counts), strict=True)])
    for got, want in zip(gradients(wrap(run)(*inputs)), wanted, strict=True):
        if got is not None or want is not None:  # given routings leave the router unused
            assert_same(got, want, tolerance)


@every_combination
def test_kinds_of_layer_in_chunks_with_an_empty_rank(mode, comm, device):
    for options in VARIANTS:
        compare(make_layer(device=device, **options), mode, comm, [5, 0, 1], max_tokens=8)
    compare(make_layer(router="gpt_oss", shared_width=8, device=device), mode, comm, [0, 0])


@pytest.mark.parametrize(("mode", "comm"), PLACEABLE)
def test_replicas(mode, comm, device):
    compare(make_layer(bias=True, device=device), mode, comm, [9, 0, 4], placement=draw_row(12), max_tokens=5)


@pytest.mark.parametrize("backend", ["triton", pytest.param("dense", marks=pytest.mark.gpu)])
def test_the_kernels_leak_nothing_from_unwritten_rows(backend, device):
    """transformers #48205. The workspace and all scratch memory hold NaN."""
    compare(
        make_layer(
            backend, experts=2, top_k=1, router="llama4", weight_input=False, bias=True, device=device
        ),
        "DEP",
        "one_sided",
        [3, 1],
    )


def test_a_backend_that_multiplies_by_a_mask_gets_no_stale_rows(device):
    class Masking(moelab.Backend):
        def run_moe(self, x, scales, routing, weights, *, out=None):
            return oracle(x, routing, *weights[:5])

    compare(make_layer(Masking(), device=device), "DEP", "one_sided", [5, 1])


@every_combination
def test_a_rank_gives_gradients_to_its_own_routing_weights_only(mode, comm, device):
    """kernels-community #1056: each of two tokens has one expert on each rank, or one and none."""
    layer = make_layer(experts=4, top_k=2, device=device)
    for ids in ([[0, 2], [3, 1]], [[0, -1], [4, 1]]):
        routing = Routing(torch.tensor(ids, device=device), torch.rand(2, 2, device=device).requires_grad_())
        compare(layer, mode, comm, [2, 2], routings=[routing] * 2)
        assert torch.equal(routing.weights.grad != 0, (routing.ids >= 0) & (routing.ids < 4))


@pytest.mark.parametrize(("mode", "comm"), PLACEABLE)
@pytest.mark.parametrize("backend", ["reference", Lazy()], ids=["reference", "lazy"])
def test_a_rank_whose_experts_get_no_token(mode, comm, backend, device):
    """Megatron-LM #1877."""
    layer = make_layer(backend, experts=4, top_k=2, router="gpt_oss", device=device)
    layer.router.bias.data[:2] += 100
    compare(layer, mode, comm, [3, 3])
    assert layer.down.grad[:2].all() and not layer.down.grad[2:].any()


@every_combination
def test_the_router_s_gradient_against_float64(mode, comm, device):
    """transformers #48687, with a loss from one rank's output alone."""
    layer = make_layer(experts=4, top_k=2, device=device)
    inputs, wide = make_inputs(layer, mode, [5, 5]), copy.deepcopy(layer).double()
    simulate(layer, inputs, mode=mode, comm=comm).outputs[1].square().sum().backward()
    x = inputs[1].double()
    scores, ids = (x @ wide.router.weight.T).topk(2)
    oracle(
        x, Routing(ids, scores.softmax(1)), wide.gate_up, wide.down, "swiglu", None, None
    ).square().sum().backward()
    for got, want in zip(layer.parameters(), wide.parameters(), strict=True):
        assert_same(got.grad, want.grad.float(), 1e-5)


@pytest.mark.parametrize(("mode", "comm"), PLACEABLE)
def test_the_routing_weights_gradient_is_not_rounded_on_its_way_home(mode, comm, device):
    class Scaling(moelab.Backend):
        def run_moe(self, x, scales, routing, weights, *, out=None):
            own = (routing.ids >= 0) & (routing.ids < len(weights.down))
            return x * torch.where(own, routing.weights, 0).sum(dim=1, keepdim=True)

    layer = make_layer(Scaling(), device=device, dtype=torch.bfloat16)
    x, seed = make_inputs(layer, "DEP", [6, 6])
    routing = Routing(
        torch.randint(7, (6, 3), device=device), torch.rand(6, 3, device=device).requires_grad_()
    )
    simulate(layer, [x, x], mode=mode, comm=comm, routings=[routing] * 2).outputs[0].backward(seed)
    assert_same(routing.weights.grad, (x.float() * seed).sum(dim=1, keepdim=True).expand(6, 3))


@every_combination
def test_autocast_checkpoints_and_frozen_experts(mode, comm, device):
    layer = make_layer(shared_width=8, bias=True, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        compare(layer, mode, comm, [5, 3], tolerance=0.03)
    for reentrant in (False, True):
        wrap = lambda run, kind=reentrant: lambda *xs: checkpoint(run, *xs, use_reentrant=kind)  # noqa: E731
        compare(layer, mode, comm, [5, 0], wrap, max_tokens=3)
    for part in (layer.gate_up, layer.down, layer.gate_up_bias, layer.down_bias):
        part.requires_grad_(False).grad = None
    compare(layer, mode, comm, [5, 3])
    assert layer.down.grad is None


def test_fp8_combine_passes_gradients_straight_through(device):
    compare(make_layer(device=device), "DEP", "one_sided", [5, 3], fp8_combine=True)


@every_combination
def test_outputs_can_be_changed_in_place_and_a_kept_graph_runs_twice(mode, comm, device):
    layer = make_layer(device=device)
    inputs = make_inputs(layer, mode, [3, 2])
    loss = simulate(layer, inputs, mode=mode, comm=comm).outputs[0].mul_(2).sum()
    (want,) = torch.autograd.grad(2 * layer(inputs[0]).sum(), layer.gate_up)
    first, second = (torch.autograd.grad(loss, layer.gate_up, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert_same(first, want, 2e-5)


@every_combination
def test_the_graph_holds_no_rows_after_its_backward(mode, comm, device):
    seen = []

    class Watching(Reference):
        def quantize_input(self, x, weights):
            seen.append(weakref.ref(x := x.clone()))
            return x, None

        def run_moe(self, x, *args):
            y = super().run_moe(x, *args)
            seen.extend([weakref.ref(x), weakref.ref(y)])
            return y

    layer = make_layer(Watching(), device=device)
    gc.disable()
    try:
        y = simulate(layer, make_inputs(layer, mode, [3, 2]), mode=mode, comm=comm).outputs[0]
        y.sum().backward()
        assert len(seen) == 6 and not any(ref() is not None for ref in seen)
    finally:
        gc.enable()


@every_combination
def test_what_has_no_gradient_says_so(mode, comm, device):
    def loss(backend):
        layer = make_layer(backend, device=device)
        x = torch.randn(3, H, device=device)
        return simulate(layer, [x, x], mode=mode, comm=comm).outputs[0].sum(), layer.down

    class InPlace(Fp8):  # whose run_moe asserts that it gets no `out`
        def supports_moe_output_in_alltoall_workspace(self):
            return True

    for backend, message in [(InPlace(), "quantised tokens"), (Untracked(), "'Untracked' has no gradients")]:
        with pytest.raises(RuntimeError, match=message):
            torch.autograd.grad(*loss(backend))
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(*loss("reference"), create_graph=True)
