"""Training through `accelerate`, `record` and `replay`, against transformers' own eager experts."""

import copy
import re
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import moelab
from moelab.experts import backends
from tests.hf.models import tiny_config

transformers = pytest.importorskip("transformers")
# Its successor is not in 5.17.
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
both_backends = pytest.mark.parametrize("backend", ["reference", "triton"])


@pytest.fixture
def ran(monkeypatch):
    """The class of our backend, for each call that reaches one."""
    seen, run = [], backends.BuiltIn.run_moe

    def spy(self, *args, **kwargs):
        seen.append(type(self))
        return run(self, *args, **kwargs)

    monkeypatch.setattr(backends.BuiltIn, "run_moe", spy)
    return seen


@pytest.fixture
def build(device):
    def build(family):
        """One layer, for the interpreter's sake. The embedding's gradient checks its input's."""
        one = dict(layers_block_type=["moe"]) if family == "nemotron_h" else {}
        config = tiny_config(family, num_hidden_layers=1, initializer_range=0.2, use_cache=False, **one)
        model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
        for name, parameter in model.named_parameters():
            if ".experts." in name:  # biases too, and large enough to reach gpt-oss's clamp
                parameter.data.normal_(std=0.1 if "down" in name else 0.8)
        return model.to(device).train()

    return build


def loss_of(model, **options):
    ids = torch.arange(3, 13, device=model.device).view(2, 5)
    mask = (ids < 11).long()
    return model(ids, attention_mask=mask, labels=ids.where(mask.bool(), -100), **options).loss


def gradients(model, loss):
    loss.backward()
    found = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    return found


def assert_same(got, expected, tolerance=1e-4):
    assert got.keys() == expected.keys()
    for name, grad in expected.items():
        if grad is None:
            assert got[name] is None, name
        else:
            assert grad.any(), name
            atol = tolerance * grad.abs().max().item()
            assert_close({name: got[name]}, {name: grad}, rtol=0, atol=atol)


@both_backends
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_every_gradient(build, family, backend, ran):
    model = build(family)
    expected = gradients(model, loss_of(model))
    assert not ran
    assert_same(gradients(model, loss_of(moelab.accelerate(model, backend=backend))), expected)
    assert ran == [backends.BACKENDS[backend]]


@pytest.mark.parametrize(
    ("reentrant", "backend"), [(False, "reference"), (True, "reference"), (False, "triton")]
)
def test_checkpointing_with_the_auxiliary_loss(build, reentrant, backend, ran):
    model = build("mixtral")
    model.router_aux_loss_coef = 1.0
    model.gradient_checkpointing_enable(dict(use_reentrant=reentrant))
    expected = gradients(model, loss_of(model, output_router_logits=True))
    moelab.accelerate(model, backend=backend)
    assert_same(gradients(model, loss_of(model, output_router_logits=True)), expected)
    assert ran == [backends.BACKENDS[backend]] * 2


@both_backends
@pytest.mark.parametrize("frozen", [r"\.experts\.", "^(?!.*down_proj)"], ids=["experts", "all but down"])
def test_frozen_parameters(build, frozen, backend, ran):
    model = build("gpt_oss")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not re.search(frozen, name))
    expected = gradients(model, loss_of(model))
    assert_same(gradients(model, loss_of(moelab.accelerate(model, backend=backend))), expected)
    assert ran == [backends.BACKENDS[backend]]


@both_backends
def test_autocast_under_checkpointing(build, backend, ran, device):
    model = build("mixtral")
    model.gradient_checkpointing_enable()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16  # the interpreter has no bf16

    def step():
        with torch.autocast(device.type, dtype):
            loss = loss_of(model)
        return gradients(model, loss)

    expected = step()
    moelab.accelerate(model, backend=backend)
    assert_same(step(), expected, tolerance=8 * torch.finfo(dtype).eps)
    assert ran == [backends.BACKENDS[backend]] * 2


@pytest.mark.parametrize("positive", [False, True])  # logits with no minus sign might be probabilities
@pytest.mark.parametrize("backward_inside", [False, True])
def test_recording_a_checkpointed_step_changes_no_gradient(build, positive, backward_inside):
    model = moelab.accelerate(build("gpt_oss"))
    model.model.layers[0].mlp.router.bias.data += 10 * positive
    model.gradient_checkpointing_enable()
    expected = gradients(model, loss_of(model))
    with moelab.record(model) as recording:
        loss = loss_of(model)
        got = gradients(model, loss) if backward_inside else None
    assert_same(got or gradients(model, loss), expected, tolerance=1e-5)
    assert recording.trace.logits.shape == (8, 1, 4) and not recording.trace.logits.requires_grad


class Noisy(moelab.Router):
    def logits(self, x):
        return super().logits(x) + torch.randn(len(x), self.num_experts, device=x.device)


@pytest.mark.parametrize("selective", [False, True])
@pytest.mark.parametrize("router", [moelab.Router, Noisy])
def test_recording_does_not_run_a_router_again(router, selective, device):
    """A rerun would lack that call, and so get other random numbers or another call's saved product."""
    layers = [moelab.MoE(8, 4, 4, 2, router=router(8, 4, 2), backend="reference") for _ in range(2)]
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(6, 8, device=device)
    saved = [torch.ops.aten.mm.default] * selective
    options = dict(use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(saved))

    def step():
        torch.manual_seed(1)
        return gradients(model, checkpoint(model, x, **options).square().sum())

    expected = step()
    with moelab.record(model) as recording:
        assert_same(step(), expected, tolerance=1e-5)
    assert torch.equal(recording.trace.logits.topk(2).indices, recording.trace.ids.long())


@both_backends
def test_replay_trains_the_router_on_the_forced_experts(build, backend, ran, device):
    model = build("mixtral")
    with torch.no_grad(), moelab.record(model) as recording:
        loss_of(model)
    trace = replace(recording.trace, ids=(recording.trace.ids + 1) % 4, weights=None, logits=None)

    by_hand = copy.deepcopy(model)
    ids = torch.cat([trace.ids[:, 0].long(), torch.tensor([[0, 1]] * 2)]).to(device)  # the padding is last
    by_hand.model.layers[0].mlp.gate.register_forward_hook(
        lambda gate, args, output: (output[0], output[0].gather(1, ids).softmax(1), ids)
    )
    moelab.accelerate(model, backend=backend).gradient_checkpointing_enable()
    results = []
    for each, block in ((model, moelab.replay(model, trace)), (by_hand, nullcontext())):
        with block:
            results.append(gradients(each, loss_of(each, output_router_logits=True)))
    assert_same(*results)
    assert ran == [backends.BACKENDS[backend]] * 2
