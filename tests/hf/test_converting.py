"""`MoE.from_transformers`, against each installed family's own block."""

import copy

import pytest
import torch

import moelab
from moelab import MoE
from moelab.hf.blocks import find_blocks
from tests.hf.families import FAMILIES, tiny_model
from tests.hf.models import tiny_config, transformers

REFUSED = {  # by the start of a family's name. All others must convert.
    ("qwen2_moe", "qwen3_5_moe", "qwen3_next", "qwen4"): "no place for shared_expert_gate",
    ("axk1", "ergo", "gemma4", "inkling_", "muse_spark", "zaya"): "no place for",
    ("deepseek_v4",): "tid2eid|activation",
    ("hy_v4", "inkling2", "glm5_next"): "activation, with any clamp",
    ("longcat_flash",): "zero experts",
    ("axk2", "kolibri1"): "a rule that Router lacks",
}


def block_of(family, **settings):
    if not settings:
        return find_blocks(tiny_model(family))[-1].module
    model = transformers.AutoModel.from_config(tiny_config(family, initializer_range=0.2, **settings))
    return find_blocks(model.eval())[-1].module


def run(block, x):
    y = block(x.clone())
    return (y[0] if isinstance(y, tuple) else y).view_as(x)


def errors(layer, block, dtype=torch.float32):
    """For each of 200 tokens, of which some are loud enough to meet a clamp."""
    x = (torch.randn(2, 100, layer.hidden) * torch.logspace(-1, 0.7, 100)[:, None]).to(dtype)
    got, expected = layer(x), run(block, x)
    assert got.dtype == dtype
    return (got - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_right_or_refused(family):
    block = block_of(family)
    if reasons := [reason for names, reason in REFUSED.items() if family.startswith(names)]:
        with pytest.raises(ValueError, match=f"cannot express this {type(block).__name__}: .*({reasons[0]})"):
            MoE.from_transformers(block)
        return
    assert errors(MoE.from_transformers(block), block).max() < 1e-4
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        cast = copy.deepcopy(block).to(dtype)
        wrong = errors(MoE.from_transformers(cast), cast, dtype) > max(10 * torch.finfo(dtype).eps, 1e-4)
        assert wrong.float().mean() <= (0.05 if dtype.itemsize == 2 else 0)  # 16-bit scores have ties


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "gpt_oss", "llama4_text", "nemotron_h"])
def test_gradients_are_the_block_s(family):
    block = block_of(family)
    layer, x = MoE.from_transformers(block), torch.randn(1, 20, 32, requires_grad=True)
    ours, theirs = [x, *layer.parameters()], [x, *block.parameters()]
    got = torch.autograd.grad(layer(x).square().sum(), ours)
    expected = torch.autograd.grad(run(block, x).square().sum(), theirs)
    by_memory = {t.data_ptr(): (t, grad) for t, grad in zip(theirs, expected, strict=True)}
    for t, grad in zip(ours, got, strict=True):
        if t is layer.shared_gate_up and t.data_ptr() not in by_memory:
            halves = [p for name, p in block.named_parameters() if "shared" in name and "down" not in name]
            right = torch.cat([by_memory[half.data_ptr()][1] for half in halves])
        else:
            own, right = by_memory[t.data_ptr()]
            right = right if own.stride() == t.stride() else right.mT
        torch.testing.assert_close(grad, right, rtol=1e-4, atol=1e-5 * right.abs().max().item())


@pytest.mark.parametrize(
    ("family", "wide"), [("deepseek_v3", True), ("mixtral", False), ("granitemoe", False)]
)
def test_logits_have_the_block_s_precision(family, wide):
    router = MoE.from_transformers(block_of(family)).bfloat16().router
    assert router.logits(torch.randn(3, 32).bfloat16()).dtype == (torch.float32 if wide else torch.bfloat16)


GROUPED = dict(n_routed_experts=8, first_k_dense_replace=0, moe_intermediate_size=16, n_group=4, topk_group=3)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("deepseek_v2", GROUPED | dict(topk_method="group_limited_greedy"), "ranks groups by their best"),
        ("deepseek_v2", GROUPED | dict(topk_method="greedy", routed_scaling_factor=16.0), None),
        ("deepseek_v3", dict(n_shared_experts=0, norm_topk_prob=False), None),
        ("qwen3_moe", dict(norm_topk_prob=True, num_experts_per_tok=1, hidden_act="gelu_pytorch_tanh"), None),
        ("mixtral", dict(router_jitter_noise=0.5, num_experts_per_tok=4), None),
        ("mixtral", dict(hidden_act="relu"), "activation"),
        ("nemotron_h", dict(moe_latent_size=8), "no place for fc1_latent_proj"),
        ("phimoe", dict(router_jitter_noise=0.011), "a rule that Router lacks"),
        ("laguna", dict(num_experts=8, moe_router_logit_softcapping=50.0), "soft-caps"),
        ("cohere2_moe", dict(num_shared_experts=1, shared_expert_combination_strategy="average"), "scaled"),
        ("cohere2_moe", dict(num_shared_experts=1, shared_expert_combination_strategy="sum"), None),
        ("llama4_text", dict(hidden_act="gelu", head_dim=16), "activation"),
    ],
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_settings_that_change_the_function(family, settings, reason):
    block = block_of(family, **settings)
    if reason:
        with pytest.raises(ValueError, match=reason):
            MoE.from_transformers(block)
    else:
        assert errors(MoE.from_transformers(block), block).max() < 1e-4


def test_the_block_and_the_random_state_are_left_alone():
    model = tiny_model("deepseek_v3").train()
    block, calls = find_blocks(moelab.accelerate(model))[0].module, []
    for module in block.modules():
        module.register_forward_pre_hook(lambda *args: calls.append(args))
    block.experts.down_proj.requires_grad_(False)
    before, state = copy.deepcopy(block.state_dict()), torch.get_rng_state()
    with torch.no_grad(), torch.autocast("cpu"):
        layer = MoE.from_transformers(block)
    assert not calls and state.equal(torch.get_rng_state())
    assert all(module.training for module in (*block.modules(), layer))
    assert model.config._experts_implementation == "moelab"
    torch.testing.assert_close(block.state_dict(), before, rtol=0, atol=0)
    assert [name for name, p in layer.named_parameters() if not p.requires_grad] == ["down"]
    assert layer.gate_up is block.experts.gate_up_proj
    block.gate.e_score_correction_bias.neg_()
    assert errors(layer, block).max() < 1e-4


def test_a_block_that_a_device_map_has_hooked():
    block = block_of("mixtral")
    pytest.importorskip("accelerate.hooks").attach_align_device_hook(block, execution_device="cpu")
    assert errors(MoE.from_transformers(block), block).max() < 1e-4


def test_what_is_not_a_plain_block_is_refused():
    model = tiny_model("mixtral")
    block = model.layers[0].mlp
    for module in (model, model.layers[0], block.experts):
        with pytest.raises(ValueError, match="pass the module that holds one router and its experts"):
            MoE.from_transformers(module)
    with pytest.raises(ValueError, match="it has no experts"):
        MoE.from_transformers(model.layers[0].self_attn)
    with pytest.raises(TypeError, match="block must be a transformers MoE block, got str"):
        MoE.from_transformers("mixtral")
    with pytest.raises(ValueError, match="offloaded"):
        MoE.from_transformers(copy.deepcopy(block).to("meta"))
    moelab.quantize_experts(moelab.accelerate(model), "fp8")
    with pytest.raises(ValueError, match="no place for experts"):
        MoE.from_transformers(block)
