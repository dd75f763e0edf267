"""Training and studying a model with packed experts, against transformers' eager experts, dequantised."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import moelab
from tests.hf.models import tiny_config

transformers = pytest.importorskip("transformers")
# Its successor is not in 5.17.
pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
CLOSE = {"rtol": 1e-3, "atol": 1e-4}


def build(family, format, device):
    """A packed model, and a float one with the same numbers."""
    wide = {"moe_intermediate_size" if family == "qwen3_moe" else "intermediate_size": 32}
    config = tiny_config(family, initializer_range=0.2, use_cache=False, **wide)
    plain = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").to(device)
    packed = moelab.quantize_experts(moelab.accelerate(copy.deepcopy(plain)), format)
    for name, module in packed.named_modules():
        if isinstance(module, moelab.Quantized):
            values = module.dequantize()
            plain.get_parameter(name).data.copy_(values.mT if family == "gpt_oss" else values)
    return packed, plain


@pytest.fixture(params=[("qwen3_moe", "nvfp4"), ("gpt_oss", "mxfp4")], ids=lambda param: param[0])
def models(request, device):
    return build(*request.param, device)


@pytest.fixture
def ids(device):
    return torch.randint(3, 64, (2, 7), device=device)


def gradients(model, ids):
    model.train()(ids, labels=ids).loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def logits_and_gradient(model, ids):
    output = model(ids, labels=ids)
    return output.logits, torch.autograd.grad(output.loss, model.get_input_embeddings().weight)


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_lora_on_attention(models, ids, reentrant):
    packed, plain = map(with_lora, models)
    if reentrant is not None:
        packed.gradient_checkpointing_enable({"use_reentrant": reentrant})
        packed.enable_input_require_grads()
    got, want = gradients(packed, ids), gradients(plain, ids)
    assert len(want) == 8 and all(grad.any() for grad in want.values())
    assert_close(got, want, **CLOSE)


def test_rounded_activations_leave_the_gradients_near(ids, device):
    packed, plain = map(with_lora, build("qwen3_moe", "fp8_block", device))
    with moelab.record(plain) as recording:
        want = gradients(plain, ids)
    with moelab.replay(packed, recording.trace):  # or the rounding may change a choice
        got = gradients(packed, ids)
    assert all((got[name] - grad).norm() < 0.2 * grad.norm() for name, grad in want.items())


def test_training_routers_and_biases(models, ids):
    trained = []
    for model in models:
        own = {
            name: p.requires_grad_()
            for name, p in model.requires_grad_(False).named_parameters()
            if ".mlp." in name and not name.endswith("_proj")
        }
        optimizer, before = torch.optim.SGD(own.values(), lr=0.1), copy.deepcopy(own)
        for _ in range(2):
            optimizer.zero_grad()
            gradients(model, ids)
            optimizer.step()
        assert own and not any(torch.allclose(own[name], before[name], **CLOSE) for name in own)
        trained.append(own)
    assert_close(*trained, **CLOSE)


def test_importance(models, ids):
    got, want = (moelab.importance(model, ids) for model in models)
    assert want.fisher.any(dim=1).all()
    for score in ("load", "reap", "max_output", "fisher"):
        assert_close(getattr(got, score), getattr(want, score), rtol=1e-3, atol=1e-7)


def test_record_and_replay(models, ids):
    traces = []
    for model in models:
        with moelab.record(model) as recording:
            model(ids)
        traces.append(recording.trace)
    assert torch.equal(traces[0].ids, traces[1].ids)
    other = replace(traces[0], ids=(traces[0].ids + 1) % 4)
    free, found = models[0](ids).logits, []
    for model in models:
        with moelab.replay(model, other):
            found.append(logits_and_gradient(model, ids))
    assert not torch.allclose(found[0][0], free, **CLOSE)
    assert_close(*found, **CLOSE)


@pytest.mark.parametrize(
    "change", [{"scale": {(0, 1): 0.0}}, {"ban": [(0, 2)]}, {"bias": {(1, 0): 5.0}}, {"top_k": 1}], ids=min
)
def test_intervene(models, ids, change):
    free, found = models[0](ids).logits, []
    for model in models:
        with moelab.intervene(model, **change):
            found.append(logits_and_gradient(model, ids))
    assert not torch.allclose(found[0][0], free, **CLOSE)
    assert_close(*found, **CLOSE)
