"""Balancing against transformers' losses and its routers that have a capacity."""

import importlib

import pytest
import torch
from torch.testing import assert_close

import moelab
from moelab.layer.balancing import drop_over_capacity, switch_loss, z_loss

transformers = pytest.importorskip("transformers")


def modeling(family):
    return importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def assert_same_with_gradient(ours, theirs, logits):
    got, expected = ((loss, torch.autograd.grad(loss, logits)[0]) for loss in (ours, theirs))
    assert_close(got, expected, rtol=1e-5, atol=1e-7)


def spread(routing, experts):
    """[T,E] weights."""
    return torch.zeros(len(routing.ids), experts).scatter_add(1, routing.ids.clamp(min=0), routing.weights)


@pytest.mark.parametrize("top_k", [1, 3])
@pytest.mark.parametrize("padded", [False, True])
def test_the_switch_loss_is_mixtral_s_over_k(top_k, padded):
    logits = torch.randn(21, 8, requires_grad=True)
    mask = torch.randint(2, (3, 7)) if padded else None
    theirs = modeling("mixtral").load_balancing_loss_func((logits,), 8, top_k, mask)
    assert_same_with_gradient(
        top_k * switch_loss(logits, moelab.route(logits, top_k), mask=mask), theirs, logits
    )


def test_switch_transformers_losses():
    switch, logits = modeling("switch_transformers"), torch.randn(3, 7, 8, requires_grad=True)
    assert_same_with_gradient(z_loss(logits), switch.router_z_loss_func(logits), logits)
    each = torch.stack([switch_loss(z, moelab.route(z, 1)) for z in logits])  # it balances each sequence
    theirs = switch.load_balancing_loss_func(logits.softmax(-1), logits.argmax(-1))
    assert_same_with_gradient(each.mean(), theirs, logits)


def test_position_is_switch_s_priority():
    config = transformers.SwitchTransformersConfig(d_model=8, num_experts=4, expert_capacity=5)
    router, x = (
        modeling("switch_transformers").SwitchTransformersTop1Router(config).eval(),
        torch.randn(20, 8),
    )
    theirs = next(part for part in router(x[None]) if not part.is_floating_point())[0]
    if theirs.ndim == 3:
        pytest.skip("this version of transformers counts along an axis of size 1, and so drops nothing")
    ours = drop_over_capacity(moelab.route(router.classifier(x), 1), 4)
    assert ours.ids.eq(-1).any() and torch.equal(spread(ours, 4), theirs.float())


def test_choice_is_the_priority_of_nllb_s_gshard_router():
    settings = dict(second_expert_policy="all", normalize_router_prob_before_dropping=True)
    config = transformers.NllbMoeConfig(d_model=8, num_experts=4, expert_capacity=8, **settings)
    logits, mask = torch.randn(20, 4, requires_grad=True), torch.arange(20) % 5 > 0
    _, theirs = modeling("nllb_moe").NllbMoeTop2Router(config).route_tokens(logits, padding_mask=~mask)
    ours = drop_over_capacity(moelab.route(logits, 2), 4, mask=mask, priority="choice")
    assert ours.ids[mask].eq(-1).any()
    assert_close(spread(ours, 4), theirs)
    assert_same_with_gradient(spread(ours, 4).square().mean(), theirs.square().mean(), logits)
