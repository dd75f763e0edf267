import pytest
import torch

import moelab
from moelab.hf.example import compare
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
    exact, other = torch.randn(2, 5, 9, generator=torch.Generator().manual_seed(0))
    p, q = (torch.distributions.Categorical(logits=logits) for logits in (exact, other))
    torch.testing.assert_close(compare(exact, other)["kl"], torch.distributions.kl_divergence(p, q))
    shifted = compare(exact, exact + 3)
    assert shifted["logit_rms"].max() < 1e-6 and not shifted["top_changed"].any()


def test_an_unknown_name():
    with pytest.raises(ValueError, match="name must be one of 'short'"):
        moelab.example_trace("fp16")
