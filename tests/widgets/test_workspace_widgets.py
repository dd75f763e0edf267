import io

import pytest
import torch

import moelab
from moelab.layout import ROLES
from moelab.parallel import WorkspaceLayout, record_exchange, simulate

pytest.importorskip("ipywidgets")
exchange = pytest.importorskip("moelab.widgets.exchange")
workspace = pytest.importorskip("moelab.widgets.workspace")


def test_the_map_follows_its_controls_and_keeps_them_valid():
    shown = workspace.explore_workspace()
    assert shown.workspace.nbytes == 471_171_456
    shown.ranks.value = 64
    shown.model.value = "Mixtral 8x7B"
    assert (shown.workspace.ranks, shown.workspace.hidden, shown.workspace.top_k) == (8, 4096, 2)
    shown.top_k.value = 3
    assert (shown.model.value, shown.ranks.max, shown.workspace.top_k) == ("custom", 64, 3)
    shown.max_tokens.value = 16
    shown.dtype.value = torch.float32
    assert shown.workspace.dtype == torch.float32
    title = shown.map.data["title"]
    assert title == f"{shown.workspace.nbytes:,} bytes a rank; tokens a rank: T = 16 of M = 16"
    shown.tokens.value = 64
    assert (shown.tokens.value, shown.workspace.max_tokens) == (64, 64)


@pytest.mark.parametrize(
    ("format", "model"),
    [
        ("fp8_block", "gpt-oss-120b"),
        ("mxfp8", "DeepSeek-V3"),
        ("nvfp4", "DeepSeek-V3"),
    ],  # 2880 is 22.5 blocks
)
def test_a_quantised_payload_lies_where_a_real_exchange_puts_it(format, model):
    shown = workspace.explore_workspace()
    shown.model.value, shown.payload.value, shown.ranks.value, shown.max_tokens.value = model, format, 2, 2
    x = torch.randn(4, shown.hidden.value).bfloat16()
    layer = moelab.MoE(x.shape[1], 32, 8, shown.top_k.value).bfloat16().requires_grad_(False)
    options = {"calibration": x, "fp4_activations": True} if format == "nvfp4" else {}
    real = simulate(moelab.quantize_experts(layer, format, **options), x.split(2)).all_to_all
    shown.max_tokens.value = real.layout.max_tokens
    assert shown.regions == real.regions and "scales" in shown.map.data["strips"][0]["named"]


def test_every_region_has_one_label_and_a_role_that_agrees_with_its_writer():
    shown = workspace.explore_workspace()
    shown.payload.value = "nvfp4"
    assert sorted(name for strip in shown.map.data["strips"] for name in strip["named"]) == sorted(
        shown.regions
    )
    layout = WorkspaceLayout(ranks=2, max_tokens=2, hidden=512, top_k=2, dtype=torch.float32, eplb_experts=4)
    regions = layout.regions(activations=(512, torch.uint8), scales=(16, torch.uint8))
    assert list(regions) == list(ROLES)
    for name, region in regions.items():
        assert ROLES[name][1].startswith({"self": "this rank", "peers": "peers"}[region.writer])


def test_a_reader_with_no_kernel_gets_a_picture_of_the_settings():
    shown = workspace.explore_workspace()
    first = shown._repr_mimebundle_()
    assert first["application/vnd.jupyter.widget-view+json"]["model_id"] == shown.model_id
    assert pytest.importorskip("matplotlib.image").imread(io.BytesIO(first["image/png"])).std() > 0.1
    shown.payload.value = "nvfp4"
    assert shown._repr_mimebundle_()["image/png"] != first["image/png"]


def test_presets_have_the_sizes_of_transformers_configs():
    configs = pytest.importorskip("transformers").AutoConfig
    for name, family, experts in [
        ("DeepSeek-V3", "deepseek_v3", "n_routed_experts"),
        ("gpt-oss-120b", "gpt_oss", "num_local_experts"),
        ("Llama 4 Scout", "llama4_text", "num_local_experts"),
        ("Mixtral 8x7B", "mixtral", "num_local_experts"),
        ("Qwen3-30B-A3B", "qwen3_moe", "num_experts"),
        ("Qwen3-Next-80B-A3B", "qwen3_next", "num_experts"),
    ]:
        c = configs.for_model(family)
        assert workspace.MODELS[name] == (c.hidden_size, c.num_experts_per_tok, getattr(c, experts))


class ByHand(torch.nn.Module):
    def forward(self, x):
        return moelab.Routing(torch.tensor([[2, 3], [3, 0], [-1, -1]]), torch.full((3, 2), 0.5))


def test_the_stepper_tells_each_token_s_story():
    recording = record_exchange(moelab.MoE(8, 8, 4, 2, router=ByHand()), torch.randn(3, 8).split(2))
    stepper = exchange.explore_exchange(recording)
    assert stepper.back.disabled and "chose experts 2 and 3 on rank 1." in stepper.caption.value
    first = stepper.image.value
    stepper.next.click()
    assert stepper.image.value != first and "takes slot 0 on rank 1. A choice" in stepper.caption.value
    stepper.token.value = 1
    assert "takes slot 1 on rank 1 and slot 0 on rank 0.<" in stepper.caption.value
    stepper.phase.value = "pull"
    assert stepper.next.disabled and f"y[0] is {recording.y[1, 0]:.2f}" in stepper.caption.value
    stepper.back.click()
    assert "has the flag 2 from rank 1 and rank 0" in stepper.caption.value
    assert "goes nowhere" in exchange.tell(recording, "send", 2)
    assert list(exchange.EXPLANATIONS) == list(recording.workspaces)
    with pytest.raises(TypeError, match="recording must come from record_exchange"):
        exchange.explore_exchange(None)
