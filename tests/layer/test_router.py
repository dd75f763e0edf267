"""Each preset against transformers' own router, and the state that a router must keep."""

import importlib
from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

import moelab
from moelab.layer.presets import PRESETS

H, E = 16, 32
# Preset: transformers' router class. Its config's defaults apply, unless the checkpoints differ.
ROUTERS = {
    "mixtral": "MixtralTopKRouter",
    "qwen3_moe": "Qwen3MoeTopKRouter",
    "qwen2_moe": "Qwen2MoeTopKRouter",
    "olmoe": "OlmoeTopKRouter",
    "granitemoe": "GraniteMoeTopKRouter",
    "gpt_oss": "GptOssTopKRouter",
    "llama4": "Llama4Router",
    "sigmoid": "Cohere2MoeTopKRouter",
    "minimax_m2": "MiniMaxM2TopKRouter",
    "minimax_m3_vl": "MiniMaxM3VLTopKRouter",
    "deepseek_v3": "DeepseekV3TopkRouter",
    "glm4_moe": "Glm4MoeTopkRouter",
    "deepseek_v4": "DeepseekV4TopKRouter",
    "sqrt_softplus": "DeepseekV4TopKRouter",
    "phimoe": "PhimoeTopKRouter",
}
FAMILIES = {"sigmoid": "cohere2_moe", "sqrt_softplus": "deepseek_v4"}
SETTINGS = {
    "qwen3_moe": dict(norm_topk_prob=True),
    "sigmoid": dict(expert_selection_fn="sigmoid"),
    "sqrt_softplus": dict(routed_scaling_factor=1.0),
}


def their_router(preset, top_k):
    transformers = pytest.importorskip("transformers")
    family = FAMILIES.get(preset, preset)
    config = transformers.AutoConfig.for_model(family).get_text_config()
    sizes = dict(hidden_size=H, num_experts_per_tok=top_k, num_local_experts=E, num_experts=E)
    for name, value in (sizes | SETTINGS.get(preset, {})).items():
        setattr(config, name, value)
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return getattr(module, ROUTERS[preset])(config).eval(), config


def spread(ids, weights):
    """[T,E], so that the order within K does not matter."""
    return weights.new_zeros(len(ids), E).scatter(1, ids, weights)


def test_every_preset_has_an_oracle():
    assert set(PRESETS) == {*ROUTERS, "round_robin"}


@pytest.mark.parametrize("backend", ["reference", "triton"])
@pytest.mark.parametrize("preset", ROUTERS)
@torch.no_grad()
def test_preset_matches_transformers(preset, backend, device):
    top_k = 2 if preset == "phimoe" else 4
    if preset == "phimoe" and backend == "triton":
        with pytest.raises(ValueError, match="no kernel"):
            moelab.Router(H, E, top_k, preset=preset, backend=backend)
        return
    theirs, config = their_router(preset, top_k)
    ours = moelab.Router(H, E, top_k, preset=preset, backend=backend)
    state = {name: 0.3 * torch.randn_like(tensor) for name, tensor in ours.state_dict().items()}
    ours.load_state_dict(state)
    arguments = [state.pop("selection_bias")] if preset == "minimax_m2" else []  # its block holds the bias
    theirs.load_state_dict(
        {k.replace("selection_bias", "e_score_correction_bias"): v for k, v in state.items()}
    )

    x = torch.randn(200 if preset == "phimoe" else 16, H)
    result = theirs(x, *arguments)
    if preset == "llama4":
        expected = result[0]
    else:  # logits, ids and weights, in an order that varies
        (ids,) = (t for t in result if not t.is_floating_point())
        (weights,) = (t for t in result if t.is_floating_point() and t.shape == ids.shape)
        expected = spread(ids, weights)
    if preset == "minimax_m3_vl":  # its block applies the scale
        expected = expected * config.routed_scaling_factor
    if preset == "phimoe":
        assert (weights < 0.9).any()  # some round had a close rival
    assert_close(spread(*ours.to(device)(x.to(device))).cpu(), expected)


def test_sparse_mixer_with_three_rounds_and_special_values():
    router = moelab.Router(H, 4, 3, preset="phimoe")
    logits = torch.tensor([[5.0, 5, 1, 5], [-inf, 2, -inf, inf], [0, 0, 0, 0]], requires_grad=True)
    ids, weights = router.select(logits)
    assert ids.tolist() == [[0, 1, 3], [3, 1, 0], [0, 1, 2]]
    assert_close(weights, torch.tensor([[1 / 3, 1 / 2, 1], [1, 1, 0], [1 / 4, 1 / 3, 1 / 2]]))
    weights.sum().backward()
    assert logits.grad.isfinite().all() and logits.grad[0, 0] != 0
    assert router.select(torch.tensor([[nan, 2, 1, 0]])).weights.isnan().all()


def test_round_robin():
    ids, weights = moelab.Router(H, 5, 2, preset="round_robin")(torch.randn(4, H))
    assert ids.tolist() == [[0, 1], [2, 3], [4, 0], [1, 2]]
    assert torch.equal(weights, torch.ones(4, 2))


def test_overrides_reach_route():
    options = dict(score="sigmoid", normalize=False, groups=4, top_groups=1, scale=3.0)
    router, logits = moelab.Router(H, E, 3, selection_bias=True, **options), torch.randn(9, E)
    bias = router.selection_bias.normal_()
    assert_close(router.select(logits), moelab.route(logits, 3, selection_bias=bias, **options))
    assert "groups=4, top_groups=1" in repr(router)


@pytest.mark.parametrize(
    ("experts", "top_k", "options", "expected"),
    [
        (256, 8, {}, (8, 4)),
        (16, 8, {}, (8, 4)),
        (8, 2, {}, (4, 2)),
        (8, 5, {}, (1, 1)),
        (7, 2, {}, (1, 1)),
        (32, 2, dict(groups=2), (2, 1)),
        (32, 2, dict(top_groups=3), (8, 3)),
    ],
)
def test_deepseek_groups_fit_the_experts(experts, top_k, options, expected):
    router = moelab.Router(H, experts, top_k, preset="deepseek_v3", **options)
    assert (router.groups, router.top_groups) == expected


@pytest.mark.parametrize(
    "cast",
    [
        lambda layer, device: layer.to(torch.bfloat16).to(device),
        lambda layer, device: layer.to(device, torch.bfloat16),
        lambda layer, device: layer.to(device).half().float(),
        lambda layer, device: layer.bfloat16().to(device).double(),
        lambda layer, device: layer.type(torch.float16).to(device),
    ],
)
def test_selection_bias_survives_a_cast(cast, device):
    layer = moelab.MoE(H, 4, 2, 1, router="minimax_m2").eval()
    bias = torch.tensor([7.00, 7.01])
    layer.router.selection_bias.copy_(bias)
    cast(layer, device)
    assert_close(layer.state_dict()["router.selection_bias"], bias.to(device), rtol=0, atol=0)
    assert layer.router(torch.zeros(1, H, dtype=layer.down.dtype, device=device)).ids.item() == 1


@pytest.mark.parametrize("assign", [False, True])
def test_selection_bias_survives_meta_and_loading(assign):
    source = moelab.Router(H, E, 2, preset="deepseek_v3", dtype=torch.bfloat16)
    source.selection_bias.normal_()
    router = moelab.Router(H, E, 2, preset="deepseek_v3").to("meta", torch.bfloat16)
    assert router.selection_bias.is_meta
    router.to_empty(device="cpu").load_state_dict(source.state_dict(), assign=assign)
    assert_close(router.selection_bias, source.selection_bias, rtol=0, atol=0)
    router.load_state_dict({k: v.bfloat16() for k, v in source.state_dict().items()}, assign=assign)
    assert router.selection_bias.dtype == torch.float32


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_logits_have_the_models_precision(autocast, batch_invariant, device):
    options = dict(batch_invariant=batch_invariant, device=device, dtype=None if autocast else torch.bfloat16)
    wide, narrow = (moelab.Router(H, E, 2, preset=name, **options) for name in ("deepseek_v3", "gpt_oss"))
    x = torch.randn(5, H).to(wide.weight)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        logits = wide.logits(x)
        assert narrow.logits(x).dtype == torch.bfloat16
    assert_close(logits, (x.double() @ wide.weight.double().T).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_invariant_logits_at_a_real_width(dtype, device):
    router = moelab.Router(2050, 60, 2, batch_invariant=True, device=device, dtype=dtype)
    x = torch.randn(256, 2050).to(router.weight)
    together = router.logits(x)
    for rows in (slice(0, 1), slice(77, 78), slice(255, 256), slice(31, 160)):
        assert torch.equal(router.logits(x[rows]), together[rows])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(preset="gpt2"), ValueError, "preset must be one of 'mixtral'"),
        (dict(preset="deepseek_v3", groups=E), ValueError, "at least 2 in each group"),
        (dict(preset="phimoe", groups=2), ValueError, "no use for groups"),
        (dict(preset="round_robin", batch_invariant=True), ValueError, "routes by position"),
        (dict(selection_bias=torch.zeros(E)), TypeError, "selection_bias must be True or False"),
        (dict(dtype=torch.int8), TypeError, "dtype must be"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        moelab.Router(H, E, 2, **options)


def test_select_checks_the_number_of_experts():
    with pytest.raises(ValueError, match=r"logits must have shape \[T, 32\]"):
        moelab.Router(H, E, 2).select(torch.zeros(3, 8))
