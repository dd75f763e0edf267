"""Balancing against plain Python arithmetic, and its promises about padding, ranks and compilation."""

import math
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from fractions import Fraction
from math import inf, nan

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import moelab
from moelab import Routing
from moelab.layer.balancing import drop_over_capacity, switch_loss, update_bias, z_loss

SCORES = {"softmax": torch.exp, "sigmoid": torch.sigmoid, "sqrt_softplus": lambda z: F.softplus(z).sqrt()}
PRIORITIES = ["position", "choice", "weight"]


def routed(ids):
    ids = torch.as_tensor(ids)
    return Routing(ids, torch.ones(ids.shape, device=ids.device))


def everything(logits, routing, mask, bias):
    update_bias(bias, [routing, routing], mask=[mask, mask])
    kept = [
        drop_over_capacity(routing, len(bias), capacity_factor=0.8, mask=mask, priority=p) for p in PRIORITIES
    ]
    return switch_loss(logits, routing, mask=mask, score="sigmoid"), z_loss(logits, mask=mask), kept


def test_the_softmax_is_taken_once():
    logits = torch.tensor([[math.log(9), 0]] * 5)
    assert switch_loss(logits, moelab.route(logits, 1)).item() == pytest.approx(1.8)  # twice gives 1.38


def test_layers_are_never_pooled():
    layers = (torch.tensor([[30.0, 0]] * 4), torch.tensor([[0, 30.0]] * 4))
    assert [switch_loss(z, moelab.route(z, 1)).item() for z in layers] == [2.0, 2.0]  # pooled, they give 1.0
    for loss in (z_loss, lambda z: switch_loss(z, moelab.route(layers[0], 1))):
        with pytest.raises(TypeError, match="one layer's tensor, got a tuple of 2"):
            loss(layers)


@pytest.mark.parametrize("top_k", [1, 3, 6])
def test_an_even_load_gives_one(top_k):
    logits = torch.randn(12, 6)
    assert switch_loss(logits, moelab.reference.round_robin(logits, top_k)).item() == pytest.approx(1)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_losses_and_gradients_match_float64_on_the_real_tokens(score, dtype, device):
    logits, ids, mask = (
        (3 * torch.randn(40, 5)).to(dtype),
        torch.randint(-2, 7, (40, 3)),
        torch.rand(40) < 0.7,
    )
    z = logits[mask].double().requires_grad_()
    load = torch.stack([(ids[mask] == e).sum() for e in range(5)]).double()
    expected = (
        5 * (load / load.sum()) @ F.normalize(SCORES[score](z), p=1).mean(0),
        z.exp().sum(1).log().square().mean(),
    )

    logits[~mask] = torch.tensor([nan, inf, -inf, 1, nan], dtype=dtype)
    logits, real = logits.to(device).requires_grad_(), mask.to(device)
    with torch.autocast(device.type, torch.bfloat16):
        got = switch_loss(logits, routed(ids.to(device)), mask=real, score=score), z_loss(logits, mask=real)
    for ours, theirs in zip(got, expected, strict=True):
        assert_close(ours.cpu(), theirs.to(torch.promote_types(dtype, torch.float32)), rtol=2e-6, atol=0)
        grad, exact = torch.autograd.grad(ours, logits)[0].cpu(), torch.autograd.grad(theirs, z)[0]
        tolerance = max(torch.finfo(dtype).eps, 1e-5) * exact.abs().max().item()
        assert_close(grad[mask].double(), exact, rtol=0, atol=tolerance)
        assert grad[~mask].eq(0).all()


@pytest.mark.parametrize("score", SCORES)
def test_masked_experts_and_extreme_logits(score):
    logits = torch.tensor([[-inf, 0, 0], [-inf] * 3, [-inf, -900, -900]], requires_grad=True)
    losses = switch_loss(logits, routed([[1], [-1], [2]]), score=score), z_loss(logits)
    assert [loss.item() for loss in losses] == pytest.approx([1, (0.6931**2 + 899.3069**2) / 3])
    assert torch.autograd.grad(sum(losses), logits)[0].isfinite().all()


def test_nan_in_a_real_token_shows_in_the_z_loss():
    assert z_loss(torch.tensor([[nan, 0.0]])).isnan()


def test_every_form_of_the_arguments_gives_the_same_bits(device):
    logits, mask = torch.randn(6, 4, device=device), torch.tensor([1, 1, 0, 1, 0, 1], device=device)
    routing, bias = moelab.route(logits, 2), torch.zeros(4, device=device)
    expected = everything(logits, routing, mask.bool(), bias)
    for shape in [(6,), (2, 3)]:
        shaped = Routing(routing.ids.view(*shape, 2).to(torch.uint8), routing.weights.view(*shape, 2))
        for z in (logits, logits.view(2, 3, 4), logits.T.contiguous().T):
            for m in (mask, mask.view(2, 3).int(), mask.view(2, 3).bool()):
                *losses, kept = everything(z, shaped, m, moved := torch.zeros_like(bias))
                assert all(each.ids.shape == each.weights.shape == (*shape, 2) for each in kept)
                kept = [Routing(*(part.view(6, 2) for part in each)) for each in kept]
                assert_close((*losses, kept, moved), (*expected, bias), rtol=0, atol=0)


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_real_token(tokens, device):
    logits, bias = torch.full((tokens, 4), nan, device=device, requires_grad=True), torch.ones(4).to(device)
    mask = torch.zeros(tokens, dtype=torch.bool, device=device)
    *losses, kept = everything(logits, moelab.route(logits, 2), mask, bias)
    assert losses == [0, 0] and bias.eq(1).all()
    assert all(ids.eq(-1).all() and weights.eq(0).all() for ids, weights in kept)
    assert torch.autograd.grad(sum(losses), logits)[0].eq(0).all()


def test_the_bias_follows_the_sign_of_the_whole_step_s_load():
    first, second = routed([[0, 0], [0, 1], [2, 2]]), routed([[1, -1], [2, 3], [0, 0]])
    masks = [torch.tensor([1, 1, 0]), None]
    bias = torch.nn.Parameter(torch.ones(3))
    update_bias(bias, first, rate=0.25, mask=masks[0])  # loads 3, 1, 0
    assert bias.tolist() == [0.75, 1.25, 1.25]
    update_bias(bias, [first, second], rate=0.25)  # 5, 2, 3
    assert bias.tolist() == [0.5, 1.5, 1.5]
    update_bias(bias, [first, second], rate=0.25, mask=[None, torch.tensor([1, 0, 0])])  # 3, 2, 2
    assert bias.tolist() == [0.25, 1.75, 1.75]
    update_bias(bias, [routed([[0], [0], [0]]), routed([[1, 1, 2]])], rate=0.25)  # 3, 2, 1: one at the mean
    update_bias(bias, [])
    assert bias.tolist() == [0, 1.75, 2]


def test_each_method_evens_out_a_skewed_router():
    logits = torch.randn(256, 4) + torch.tensor([2.0, 0, 0, -2])
    bias, shift = torch.zeros(4), torch.zeros(4, requires_grad=True)
    assert moelab.route(logits, 1).ids.flatten().bincount().max() > 180
    for _ in range(60):
        by_bias = moelab.route(logits, 1, score="sigmoid", selection_bias=bias)
        update_bias(bias, by_bias, rate=0.01)
        by_loss = moelab.route(logits + shift, 1)
        shift.data -= torch.autograd.grad(switch_loss(logits + shift, by_loss), shift)[0]
    assert all(each.ids.flatten().bincount().max() < 80 for each in (by_bias, by_loss))


@pytest.mark.parametrize("priority", PRIORITIES)
def test_dropping_matches_a_queue(priority, device):
    draw = random.Random(0)
    for _ in range(40):
        T, K, E = draw.randint(1, 30), draw.randint(1, 4), draw.randint(1, 6)
        factor = draw.choice([0, 0.1, 2 / 3, 1, 1.1, 1.25, 1e30])
        ids, mask = torch.randint(-1, E + 1, (T, K)), torch.rand(T) < 0.8
        weights = torch.tensor([nan, -1, -0.0, 0, 0.25, 0.5])[torch.randint(6, (T, K))]
        capacity = math.ceil(Fraction(factor).limit_denominator(100) * int(mask.sum()) * K / E)
        pairs = [(t, k) for t in range(T) for k in range(K) if mask[t] and 0 <= ids[t, k] < E]
        if priority != "position":
            rank = -weights.nan_to_num(9) if priority == "weight" else torch.arange(K).expand(T, K)
            pairs = [pair for _, pair in sorted((rank[pair].item(), pair) for pair in pairs)]
        stays, taken = torch.zeros(T, K, dtype=torch.bool), Counter()
        for pair in pairs:
            taken[int(ids[pair])] += 1
            stays[pair] = taken[int(ids[pair])] <= capacity

        given = Routing(ids.to(device), weights.requires_grad_().to(device))
        got = drop_over_capacity(given, E, capacity_factor=factor, mask=mask.to(device), priority=priority)
        expected = Routing(ids.where(stays, -1), weights.where(stays, 0))
        assert_close(got, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
        assert torch.equal(torch.autograd.grad(got.weights.sum(), weights)[0], stays.float())


def test_capacity_is_exact_and_needs_no_memory_for_each_expert():
    assert drop_over_capacity(routed([[0]] * 100), 2, capacity_factor=1.1).ids.eq(0).sum() == 55
    assert drop_over_capacity(routed([[7]] * 1000), 10**9).ids.eq(7).sum() == 1


def on_two_ranks(run):
    """Threads with a gloo group each, which start in milliseconds."""
    store = dist.HashStore()

    def rank(number):
        group, gloo = dist.ProcessGroup(store, number, 2), dist.ProcessGroup.BackendType.GLOO
        backend = dist.ProcessGroupGloo(store, number, 2, timedelta(seconds=30))
        group._register_backend(torch.device("cpu"), gloo, backend)
        return run(number, group), group

    with ThreadPoolExecutor(2) as pool:
        return [result for result, _ in pool.map(rank, range(2))]


@pytest.mark.parametrize("split", [0, 5])  # a rank with no tokens, and unequal ranks
def test_ranks_together_equal_one_rank(split):
    logits, mask = torch.randn(16, 6), torch.rand(16) < 0.8

    def run(rows, group):
        z, bias = logits[rows].clone().requires_grad_(), torch.zeros(6)
        routing = moelab.route(z, 2)
        update_bias(bias, routing if len(z) else [], mask=mask[rows] if len(z) else None, group=group)
        loss = switch_loss(z, routing, mask=mask[rows], group=group)
        return loss, torch.autograd.grad(loss, z)[0], bias

    parts = slice(split), slice(split, None)
    losses, grads, biases = zip(*on_two_ranks(lambda rank, group: run(parts[rank], group)), strict=True)
    loss, grad, bias = run(slice(None), None)
    assert_close((sum(losses) / 2, torch.cat(grads) / 2, biases), (loss, grad, (bias, bias)))


def test_one_graph(device):
    torch.compiler.reset()
    compiled = torch.compile(
        everything, fullgraph=True, backend="inductor" if device.type == "cuda" else "eager"
    )
    logits, mask = torch.randn(12, 4, device=device, requires_grad=True), torch.rand(3, 4).to(device) < 0.7
    routing, results = moelab.route(logits.detach(), 2), []
    for run in (everything, compiled):
        *losses, kept = run(logits, routing, mask, bias := torch.zeros(4, device=device))
        results.append((losses, kept, bias, torch.autograd.grad(sum(losses), logits)))
    assert_close(*results)


def test_no_value_is_read():
    with torch.device("meta"):
        loss, *_ = everything(torch.empty(6, 4), routed([[0, 1]] * 6), torch.ones(6).int(), torch.empty(4))
    assert loss.is_meta and loss.shape == ()


@pytest.mark.gpu
def test_no_host_sync_and_the_same_bits_at_a_real_size():
    logits = torch.randn(8192, 128, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    routing, mask = moelab.route(logits.detach(), 8), torch.rand(4, 2048, device="cuda") < 0.9
    results = []
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2):
            *losses, kept = everything(logits, routing, mask, bias := torch.zeros(128, device="cuda"))
            results.append((losses, kept, bias, torch.autograd.grad(sum(losses), logits)))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(*results, rtol=0, atol=0)


Z, R, BIAS, REAL = torch.zeros(2, 3, 4), routed([[0]] * 6), torch.zeros(4), torch.ones(6, dtype=torch.bool)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: z_loss(None), TypeError, "logits must be a torch.Tensor, got NoneType"),
        (lambda: z_loss(BIAS), ValueError, r"logits must have shape \[T, E\], got \[4\]"),
        (lambda: z_loss(Z[..., :0]), ValueError, "at least one expert"),
        (lambda: z_loss(Z, mask=REAL.float()), TypeError, "mask must be bool .*float32.*additive"),
        (lambda: switch_loss(R, Z), TypeError, "logits must be a torch.Tensor, got Routing"),
        (lambda: z_loss(Z, mask=[1] * 6), TypeError, "mask must be a torch.Tensor, got list"),
        (lambda: z_loss(Z, mask=REAL.view(3, 2)), ValueError, r"each of \[2, 3\] tokens, got \[3, 2\]"),
        (lambda: z_loss(Z, mask=REAL[:1]), ValueError, r"mask must .* got \[1\]"),
        (lambda: z_loss(Z, mask=REAL.to("meta")), ValueError, "mask must be on cpu"),
        (lambda: switch_loss(Z, R.ids), TypeError, "routing must be a moelab.Routing"),
        (lambda: switch_loss(Z, Routing(R.weights, R.ids)), TypeError, "routing.ids must have dtype"),
        (lambda: switch_loss(Z[0], R), ValueError, r"a row for each of \[3\] tokens, got \[6, 1\]"),
        (lambda: switch_loss(Z, R, score="relu"), ValueError, "score must be one of"),
        (lambda: switch_loss(Z, R, group=True), TypeError, "group must be .* got bool"),
        (lambda: update_bias(None, R), TypeError, "selection_bias=True"),
        (lambda: update_bias(BIAS.bfloat16(), R), TypeError, "selection_bias must have dtype torch.float32"),
        (lambda: update_bias(BIAS, R, rate=nan), ValueError, "rate must be finite"),
        (lambda: update_bias(BIAS, [R, None]), TypeError, "routing must be a moelab.Routing"),
        (lambda: update_bias(BIAS, [R], mask=REAL), TypeError, "mask must be a list"),
        (lambda: update_bias(BIAS, [R, R], mask=[REAL]), ValueError, "each of the 2 routings, got 1"),
        (lambda: drop_over_capacity(R, 0), ValueError, "num_experts must be at least 1"),
        (
            lambda: drop_over_capacity(R, 4, capacity_factor=-1),
            ValueError,
            "factor must be .* at least 0, got -1",
        ),
        (lambda: drop_over_capacity(R, 4, capacity_factor="1"), TypeError, "factor must be a number"),
        (lambda: drop_over_capacity(R, 4, priority="probs"), ValueError, "priority must be one of"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not BIAS.any()
