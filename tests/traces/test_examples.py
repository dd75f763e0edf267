import copy

import pytest
import torch

import moelab
from moelab.hf.example import measure_drift
from moelab.traces import example_drift


def test_the_long_trace():
    trace = moelab.example_trace("long")
    assert [trace.text(label).ids.shape for label in ("prose", "code")] == [(2048, 24, 8)] * 2
    assert (trace.counts().sum(1) == 4096 * 8).all()


def test_the_pair_flips_at_small_margins_and_its_outputs_are_stored():
    fp32 = moelab.example_trace()
    result, drift = moelab.diff(fp32, moelab.example_trace("bf16")), example_drift()
    assert 0.01 < result.share.mean() < 0.2
    assert result.margins_a.median() < fp32.margins().median() / 5
    assert drift.kl.shape == (3, len(fp32.ids)) and drift.kl[1].mean() < drift.kl[0].mean()
    assert len(drift.to_dict()["run"]) == drift.kl.numel() and drift.runs[2] in repr(drift)


def test_output_differences_against_torch():
    from tests.hf.models import tiny_config, transformers

    exact = transformers.AutoModelForCausalLM.from_config(tiny_config("granitemoe", initializer_range=0.3))
    rounded, text = copy.deepcopy(exact.eval()).bfloat16(), torch.randint(1, 64, (1, 40))
    found = measure_drift(exact, rounded, [text])
    a, b = (model(text).logits[0].detach().double() for model in (exact, rounded))
    p, q = (torch.distributions.Categorical(logits=logits) for logits in (a, b))
    wanted = [torch.distributions.kl_divergence(p, q).float(), (a - b).std(1, correction=0).float()]
    torch.testing.assert_close([found["kl"][0], found["logit_rms"][0]], wanted, rtol=0.05, atol=1e-6)
    assert found["top_changed"].shape == (3, 40)


def test_an_unknown_name():
    with pytest.raises(ValueError, match="name must be one of 'short'"):
        moelab.example_trace("fp16")
