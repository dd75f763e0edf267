"""Correct code that we did not write passes, and what it does not promise reads as a limit."""

import types

import pytest
import torch
import torch.nn.functional as F

from moelab.bench.contenders import torch_eager
from moelab.testing import check_experts, check_routing
from tests.testing import kernels as k

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


def limits(report):
    assert report and "not run" not in report.verdicts.values(), report
    return {name for name, verdict in report.verdicts.items() if verdict == "limit"} - {"batch invariance"}


@dtypes
def test_the_experts_of_transformers(dtype):
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    module = mixtral.MixtralExperts(mixtral.MixtralConfig(hidden_size=16, intermediate_size=32))

    def experts(x, gate_up, down, ids, weights):
        module.num_experts = len(down)
        return torch.func.functional_call(
            module, {"gate_up_proj": gate_up, "down_proj": down}, (x, ids, weights)
        )

    found = limits(check_experts(experts, dtype=dtype, **k.SMALL))
    assert "skipped ids" in found <= {"skipped ids", "gradients: skipped ids", "gradients: no tokens"}


def test_torchs_grouped_gemm_needs_aligned_widths():
    report = check_experts(torch_eager, dtype=torch.bfloat16, **k.SMALL)
    assert {"odd widths", "skipped ids"} <= limits(report)
    assert "multiple of 16 bytes" in report["odd widths"].detail


@dtypes
def test_torch_topk(dtype):
    report = check_routing(lambda z, top_k: z.softmax(dim=1).topk(top_k), normalize=False, dtype=dtype)
    assert "NaN order" in limits(report) and report["ties"] and report["NaN rows"]


@pytest.fixture
def on_logits(monkeypatch):
    """Lets a router's own `forward` take logits in place of hidden states."""

    def wrap(module, router, **fields):
        monkeypatch.setattr(module, "F", types.SimpleNamespace(linear=lambda logits, weight: logits))

        def run(logits, top_k, bias=None):
            sizes = {"top_k": top_k, "hidden_dim": logits.shape[1], "num_experts": logits.shape[1]}
            own = types.SimpleNamespace(weight=logits, e_score_correction_bias=bias, **sizes, **fields)
            return router.forward(own, logits)

        return run

    return wrap


@dtypes
def test_mixtrals_router(dtype, on_logits):
    mixtral = pytest.importorskip("transformers.models.mixtral.modeling_mixtral")
    report = check_routing(on_logits(mixtral, mixtral.MixtralTopKRouter), dtype=dtype)
    assert "NaN order" in limits(report) and report["odd counts"]  # where its logits have the weights' shape


def test_deepseeks_router(on_logits):
    deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    if "e_score_correction_bias" not in deepseek.DeepseekV3TopkRouter.forward.__code__.co_names:
        pytest.skip("this transformers chooses the experts outside the router")
    fields = {"num_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5}
    settings = {"groups": 8, "top_groups": 4, "scale": 2.5, "num_experts": 256, "top_k": 8}
    router = on_logits(deepseek, deepseek.DeepseekV3TopkRouter, **fields)
    report = check_routing(router, score="sigmoid", selection_bias=True, dtype=torch.bfloat16, **settings)
    assert {"best first", "exact weights"} <= limits(report)


def test_groups_that_tie_within_bf16s_rounding_may_fall_either_way():
    def all_in_bf16(logits, top_k):
        scores = logits.sigmoid()
        kept = scores.unflatten(1, (8, -1)).topk(2).values.sum(dim=2).topk(4).indices
        open_ = F.one_hot(kept, 8).any(dim=1).repeat_interleave(4, dim=1)
        return scores.where(open_, -1).topk(top_k)

    settings = {"groups": 8, "top_groups": 4, "num_experts": 32, "top_k": 4, "normalize": False}
    assert check_routing(all_in_bf16, score="sigmoid", dtype=torch.bfloat16, only="tile edges", **settings)
