"""Arguments are checked once for each signature, so a warm call must still refuse what a cold one does."""

import gc
import weakref

import pytest
import torch

import moelab
from moelab import Routing, checks
from tests.experts.problems import problem


def test_a_warm_run_experts_refuses_each_bad_argument():
    args = problem(7, 4, 2, 16, 8, device="cpu", bias=True, interleaved=False, max_tokens=4)
    ids, weights = args["routing"]
    tensors = [name for name, t in args.items() if isinstance(t, torch.Tensor)]
    changes = [
        {name: bad} for name in tensors for bad in (args[name][1:], args[name].half(), args[name].to("meta"))
    ]
    routings = [
        (ids[1:], weights[1:]),
        (ids, weights[1:]),
        (ids.float(), weights),
        (ids, ids),
        (ids[0], weights[0]),
    ]
    changes += [{"routing": Routing(*parts)} for parts in routings] + [{"routing": (ids, weights)}]
    changes += [{"interleaved": 0}, {"max_tokens": 4.0}, {"backend": ["auto"]}, {"x": args["x"].numpy()}]
    moelab.run_experts(**args)
    for change in changes:
        with pytest.raises((TypeError, ValueError), match=" must "):
            moelab.run_experts(**args | change)


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (moelab.route, {"top_k": 1}, {"top_k": True}),
        (moelab.route, {"top_k": 2, "selection_bias": torch.zeros(8)}, {"selection_bias": torch.zeros(7)}),
        (moelab.sample, {"top_k": 2}, {"top_k": 2.0}),
        (moelab.sample, {"top_p": torch.ones(3)}, {"top_p": torch.ones(4)}),
        (moelab.sample, {"seed": 1}, {"offset": -1}),
    ],
)
def test_warm_routing_and_sampling_refuse_too(function, good, bad):
    function(torch.zeros(3, 8), **good)
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(bad))} must"):
        function(torch.zeros(3, 8), **good | bad)


def test_a_new_token_count_is_not_checked_again(monkeypatch):
    layer = moelab.MoE(16, 8, 4, 2)
    moelab.sample(layer(torch.randn(3, 16)), top_p=0.5)
    for module in ("experts.arguments", "layer.route", "sampling.draw"):
        monkeypatch.setattr(f"moelab.{module}.check_tensor", None)
    assert moelab.sample(layer(torch.randn(5, 16)), top_p=0.5).shape == (5,)


def test_the_cache_is_bounded():
    calls = []
    check = checks.once_per_signature(lambda n: n, calls.append)
    for n in (0, 0, *range(1, checks.MAX_SIGNATURES + 1), 0):
        check(n)
    assert calls.count(0) == 2


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_no_cache_holds_a_tensor(backend, format, device):
    layer = moelab.MoE(16, 16, 4, 2, router="glm4_moe", backend=backend, device=device)
    layer = moelab.quantize_experts(layer, format) if format else layer
    x, temperature = torch.randn(5, 16, device=device), torch.ones(5, device=device)
    moelab.sample(layer(x), temperature=temperature, backend=backend)
    held = [weakref.ref(t) for t in (x, temperature, *layer.parameters(), *layer.buffers())]
    del layer, x, temperature
    gc.collect()
    assert not any(ref() is not None for ref in held)
