"""The recipes of docs/quantization.md, run as they are printed."""

import copy

import pytest
import safetensors.torch
import torch

import moelab
from tests.hf.test_experts import assert_near, experts_of, tiny
from tests.test_docs import run_examples


@pytest.fixture
def page():
    return run_examples("quantization.md")


def through_a_file(state):
    return safetensors.torch.load(safetensors.torch.save({key: t.clone() for key, t in state.items()}))


def test_a_saved_layer_loads(page):
    x = torch.randn(5, 256)
    assert torch.equal(page["fresh"](x), page["layer"](x))


def test_deepseek_s_layer(page):
    state, want = {}, moelab.quantize_experts(moelab.MoE(256, 128, 3, 2), "fp8_block")
    for name, packed, part in (("gate", want.gate_up, 0), ("up", want.gate_up, 1), ("down", want.down, None)):
        for e in range(3):
            for suffix, t in (("", packed.values[e]), ("_scale_inv", packed.scales[e])):
                state[f"mlp.{e}.{name}_proj.weight{suffix}"] = t if part is None else t.chunk(2)[part]
    layer, x = moelab.MoE(256, 128, 3, 2), torch.randn(5, 256)
    page["load_deepseek_experts"](layer, through_a_file(state), "mlp")
    assert torch.equal(layer(x, routing=want.router(x)), want(x))


@torch.no_grad()
def test_gpt_oss_s_layer_and_model_equal_transformers_on_its_own_unpacking(page):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    plain = tiny("gpt_oss", hidden_size=64, intermediate_size=32)
    state = plain.state_dict()
    for key in [key for key in state if key.endswith(("gate_up_proj", "down_proj"))]:
        weights = state.pop(key)
        E, width, rows = weights.shape
        blocks = torch.randint(256, (E, rows, width // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 125, blocks.shape[:-1], dtype=torch.uint8)
        weights.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
        state |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
    state, ids = through_a_file(state), torch.randint(2, 64, (2, 5))
    assert_near(page["load_gpt_oss"](copy.deepcopy(plain.config), state)(ids).logits, plain(ids).logits)

    layer, x = moelab.MoE(64, 32, E, 2, router="gpt_oss"), torch.randn(7, 64)
    page["load_gpt_oss_experts"](layer, state, "model.layers.0.mlp.experts")
    routing = layer.router(x)
    assert_near(layer(x), experts_of(plain)[0](x, routing.ids.long(), routing.weights))


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "deepseek_v3", "gpt_oss"])
@torch.no_grad()
def test_an_empty_model_takes_a_saved_one(page, family):
    ids = torch.randint(2, 64, (2, 5))
    model = moelab.quantize_experts(
        moelab.accelerate(tiny(family)), "nvfp4", calibration=ids, fp4_activations=True
    )
    fresh = page["empty_model"](model.config, "nvfp4")
    fresh.load_state_dict(through_a_file(model.state_dict()), assign=True)
    assert torch.equal(fresh(ids).logits, model(ids).logits)
